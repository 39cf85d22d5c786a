"""The `QuantizationConfig` of every format: which checkpoints it claims, and which method serves each layer."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper

from quantplug import formats, kernels, settings
from quantplug.checkpoint.config import with_side_file
from quantplug.checkpoint.targets import Role, Targets
from quantplug.errors import CheckpointError, OptionError
from quantplug.logs import log_once
from quantplug.module_names import GROUPED_OUTPUT_PROJECTION, ROUTERS
from quantplug.quantizers.recipes import DEFAULT_RECIPE_ON_LOAD, parse_recipe
from quantplug.scheme import FLOAT_DTYPES, Scheme, ZeroPoint
from quantplug.serving import warn_if_untested
from quantplug.serving.claim import stock_refusal
from quantplug.serving.files import config_reader
from quantplug.serving.handover import warn_if_stock_is_faster
from quantplug.serving.linear import QuantplugLinearMethod
from quantplug.serving.moe import QuantplugMoEMethod, unsupported_feature
from quantplug.serving.state import ModelState, state_being_built, state_for

logger = logging.getLogger(__name__)

_MOST_EXPERTS = 1024  # a layer with a router's name and more outputs than this is no router
_OTHER_HEAD = re.compile(r"(^|\.)(score|classifier|pooler|\w*head)(\.|$)")  # a head that is a linear layer to vLLM

_owned_formats: set[type[formats.Format] | None] = set()  # the `own_format` of each subclass


class QuantplugConfig(QuantizationConfig):
    """`--quantization quantplug`. It is plain data: what a model needs while it loads is in its `ModelState`.

    The other method names are subclasses in `quantplug.methods`, each with the interface of one scheme.
    """

    formats_served: ClassVar[tuple[type[formats.Format], ...]] = (formats.Format,)
    own_format: ClassVar[type[formats.Format] | None] = None  # that it may claim with no --quantization flag
    stock_flags: ClassVar[tuple[str | None, ...]] = (None,)  # the values of --quantization that count as no flag

    def __init_subclass__(cls) -> None:
        _owned_formats.add(cls.own_format)

    def __init__(self, stored_config: Mapping[str, Any] | None = None) -> None:
        """Describe a dense model, or with `stored_config` layers that take both that format and dense weights."""
        super().__init__()
        self.stored_config: dict[str, Any] | None = None
        self.format: formats.Format | None = None  # None for a dense model
        self.targets = Targets()  # which layers are quantized, where no tensors tell
        self.recipe: Scheme | None = parse_recipe(DEFAULT_RECIPE_ON_LOAD)  # for dense weights. None leaves them dense
        self.source: str | None = None  # the model's name or path, in an engine
        if stored_config is not None:
            scheme = self._set_format(stored_config).config.default.scheme
            self.recipe = scheme if scheme.symmetric else replace(scheme, zero_point=ZeroPoint.FLOAT)

    def __repr__(self) -> str:
        scheme = self.format.config.default.scheme if self.format else self.recipe
        return f"{type(self).__name__}({self.format.name if self.format else 'dense'}, {scheme})"

    @property
    def kv_cache_scheme(self) -> dict[str, str] | None:
        """What vLLM's attention reads to learn that the checkpoint asks for an FP8 KV cache."""
        return {"strategy": "tensor"} if self.format and self.format.config.fp8_cache else None

    def linear_method(self) -> QuantplugLinearMethod:
        """Return a new instance of this config's own method class."""
        return QuantplugLinearMethod(self)

    @classmethod
    def get_name(cls) -> str:
        return "quantplug"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 70  # the torch kernel serves what the others refuse

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        """Return no name, since vLLM would refuse a model that lacks the file. `maybe_update_config` reads it."""
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """Return a mapper that changes nothing. vLLM's default drops `g_idx`, which turns act-order into noise."""
        return WeightsMapper()

    # Which checkpoints it claims.

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """Return this method's name if it is to serve a checkpoint with this `quantization_config`, and log why."""
        fmt = formats.recognized_format(hf_quant_cfg)
        if fmt is None:
            return None
        if user_quant == cls.get_name():
            reason: str | None = "it was asked for"
        elif user_quant in cls.stock_flags and cls._is_responsible_for(fmt):
            reason = cls.reason_to_claim(fmt, hf_quant_cfg, hf_config)
        else:
            reason = None
        if reason is None:
            return None
        cls._log_claim(fmt.layout_of(formats.Keys(hf_quant_cfg, "quantization_config")), reason)
        return cls.get_name()

    @classmethod
    def reason_to_claim(cls, fmt: type[formats.Format], config: Mapping[str, Any], hf_config: Any) -> str | None:
        """Return what would go wrong if stock vLLM served this checkpoint, or None if nothing would."""
        return fmt.stock_vllm_fault or stock_refusal(config, hf_config)

    @classmethod
    def _is_responsible_for(cls, fmt: type[formats.Format]) -> bool:
        """Return whether this class may claim a format's files unasked. The base takes those that no subclass owns."""
        return fmt not in _owned_formats if cls is QuantplugConfig else fmt is cls.own_format

    @classmethod
    def _log_claim(cls, layout: str | None, reason: str) -> None:
        log_once(logger, logging.INFO, f"quantplug claims this {layout} checkpoint for {cls.get_name()}: {reason}")

    # How vLLM makes it.

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Return the config of a checkpoint with this `quantization_config`."""
        self = cls()
        self._set_format(config)
        self.recipe = None
        return self

    @classmethod
    def from_config_dict_json(cls, options: str | Mapping[str, Any]) -> Self:
        """Return the config of a dense model, from `--hf-overrides`: a `recipe`, and `lm_head` to quantize the head."""
        try:
            parsed = json.loads(options) if isinstance(options, str) else options
        except ValueError as error:
            raise OptionError(f"quantization_config_dict_json is not valid JSON: {error}") from error
        if not isinstance(parsed, Mapping) or parsed.keys() - {"recipe", "lm_head"}:
            raise OptionError(
                f"quantization_config_dict_json takes the keys 'recipe' and 'lm_head' only, not {parsed!r:.200}"
            )
        self = cls()
        self.recipe = parse_recipe(parsed.get("recipe", self.recipe))
        self.targets = Targets(head=bool(formats.Keys(parsed, "the options").flag("lm_head")))
        return self

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """Complete the config from the file beside config.json, or find that the model is dense."""
        warn_if_untested()
        if getattr(hf_config, "model_type", None) == "deepseek_v41":
            raise OptionError(
                "quantplug cannot serve DeepSeek V4.1: vLLM's class hands its layers' codes and scales to kernels of "
                "its own. Serve it with no --quantization flag"
            )
        kernels.requested_kernel()  # a wrong variable should fail before any weight loads
        settings.always_quantizes_activations()
        self.source = model_name
        embedded = self.stored_config if self.recipe is None else None  # otherwise it is the constructor's default
        stored_config = with_side_file(embedded, config_reader(model_name, revision))
        if stored_config is None:
            self._set_dense(model_name)
            return
        self.recipe = None
        parsed = self._set_format(stored_config).config
        for note in parsed.notes:
            log_once(logger, logging.INFO, note)
        warn_if_stock_is_faster(parsed)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        """Teach the index the names that the model's class gives to the checkpoint's modules."""
        if state := state_being_built():
            state.index.rename(hf_to_vllm_mapper.apply_dict)

    def _set_format(self, stored_config: Mapping[str, Any]) -> formats.Format:
        """Read a `quantization_config`, and return its format."""
        fmt = formats.format_of(stored_config)
        if not isinstance(fmt, self.formats_served):
            raise CheckpointError(
                f"{self.get_name()} does not serve {fmt.config.layout} checkpoints; quantplug serves all"
            )
        self.stored_config = dict(stored_config)
        self.format = fmt
        self.targets = Targets.of_config(fmt.config)
        return fmt

    def _set_dense(self, model_name: str) -> None:
        """Describe a dense model, which `recipe` quantizes as it loads."""
        log_once(logger, logging.INFO, f"{model_name} is dense: quantizing its linear layers while they load")
        self.stored_config = None
        self.format = None
        self.targets = Targets(head=self.targets.head)

    # Which method serves a layer.

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """Return the method for a layer that is being built, or None to leave it to vLLM."""
        if isinstance(layer, AttentionLayerBase) and state_being_built() is None:
            # It asks again after every load, and resets its KV-cache scales to 1.0 if it then gets no method.
            return getattr(layer, "quant_method", None)
        state = state_for(self)
        vllm_config = get_current_vllm_config_or_none()
        if state.in_engine and not any(vllm_config is known for known in state.layer_configs):
            state.layer_configs.append(vllm_config)
        name = state.layer_name(layer, prefix)
        if isinstance(layer, LinearBase):
            modules = state.unfused_names(name, self.packed_modules_mapping)
            is_quantized = any(_may_be_quantized(state, module) or _is_draft_layer(state, module) for module in modules)
            must_be_dense = state.in_engine and _class_reads_weight(layer, name)
            return self.linear_method() if is_quantized and not must_be_dense else UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return self.linear_method() if _head_is_quantized(state, name, vllm_config) else None
        if isinstance(layer, VocabParallelEmbedding):
            return self.linear_method() if state.index.is_quantized(name) else None
        if isinstance(layer, RoutedExperts):
            return QuantplugMoEMethod(state, layer.moe_config) if _experts_are_quantized(state, layer, name) else None
        if isinstance(layer, AttentionLayerBase):
            return BaseKVCacheMethod(self) if self.kv_cache_scheme or _may_have_cache_scales(state, layer) else None
        return None


def _may_be_quantized(state: ModelState, module: str) -> bool:
    """Return whether a module needs our method. A layer that is given it can still turn out dense as it loads."""
    if state.format is None and state.recipe is None:
        return False
    if state.format is None or state.index.is_empty():
        return state.targets.includes(module) and not _OTHER_HEAD.search(module)
    return state.index.is_quantized(module) is not False  # the tensors outrank the config


def _is_draft_layer(state: ModelState, module: str) -> bool:
    """Return whether a module is quantized for being a drafter's, even if the checkpoint has it dense."""
    return state.draft_scheme is not None and not _OTHER_HEAD.search(module)


def _class_reads_weight(layer: LinearBase, name: str) -> bool:
    """Return whether the model's class multiplies by a layer's `weight` itself, so that the layer must be dense.

    Classes do so with routers, and DeepSeek V4's with its grouped output projection.
    """
    if name.endswith(GROUPED_OUTPUT_PROJECTION):
        return True
    return any(f".{part}" in ROUTERS for part in name.split(".")) and layer.output_size <= _MOST_EXPERTS


def _head_is_quantized(state: ModelState, name: str, vllm_config: Any) -> bool:
    """Return whether the head needs our method. If the option `head` finds it dense, head.py makes a copy.

    A tied head stays dense: with a warning if the checkpoint's config says otherwise, and an error if the user does.
    With a quantized method on a tied head, vLLM would serve empty text.
    """
    stored = state.index.is_quantized(name) if state.format else None
    is_quantized = state.targets.includes(name, Role.HEAD) if stored is None else stored
    model_config = vllm_config and vllm_config.model_config
    if not (model_config and getattr(model_config.hf_text_config, "tie_word_embeddings", False)):
        speculation = vllm_config and vllm_config.speculative_config
        must_stay_dense = bool(speculation and speculation.draft_lm_head_quantization)  # vLLM quantizes a copy
        return is_quantized or (state.options.head is not None and not must_stay_dense)
    if state.index.quantized_embedding():
        return True  # so that vLLM asks our method to tie the two
    if is_quantized and state.format is None:
        raise OptionError("'lm_head' cannot apply: the head shares the embedding's weight. Use the option 'head'")
    if is_quantized and not state.options.head:
        logger.warning("%s shares the embedding's weight, so it stays dense", name)
    return False


def _experts_are_quantized(state: ModelState, layer: Any, name: str) -> bool:
    """Return whether a layer's experts need our method. Refuse stored ones that it cannot serve."""
    is_quantized = state.index.has_quantized_experts(name) if state.format else None
    if is_quantized is None:
        is_quantized = _may_be_quantized(state, f"{name}.0.{layer.ckpt_down_proj_name}")
    if not is_quantized and state.draft_scheme is None:
        return False
    feature = unsupported_feature(layer)
    if feature is None:
        return True
    if is_quantized and state.recipe is None:
        raise OptionError(f"{name}: quantplug cannot serve quantized experts with {feature}")
    logger.warning("%s: the experts stay dense, since they have %s", name, feature)
    return False


def _may_have_cache_scales(state: ModelState, attention: Any) -> bool:
    """Return whether an attention layer needs parameters for KV-cache scales, which vLLM would otherwise drop."""
    if not state.index.is_empty():
        return state.index.has_cache_scales
    # With no headers to read, there may be some. vLLM refuses such parameters beside an E5M2 cache.
    return state.format is not None and attention.kv_cache_dtype != "fp8_e5m2"
