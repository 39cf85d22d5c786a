"""The `QuantizationConfig` of every format: which checkpoints it claims, and which method serves each layer."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantplug import formats
from quantplug.checkpoint.targets import Role, Targets
from quantplug.errors import CheckpointError
from quantplug.logs import log_once
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.methods.fusion import set_fusion
from quantplug.methods.linear import QuantplugLinearMethod, TiedHeadMethod
from quantplug.methods.model_loading import intercept_loading
from quantplug.methods.options import Options
from quantplug.methods.stock import stock_refusal
from quantplug.methods.unsupported import unsupported_in_experts
from quantplug.module_names import ROUTERS
from quantplug.quantizers import random_weight
from quantplug.quantizers.recipes import DEFAULT_RECIPE_ON_LOAD, parse_recipe
from quantplug.scheme import FLOAT_DTYPES, Scheme

logger = logging.getLogger(__name__)

_MOST_EXPERTS = 1024
_OTHER_HEAD = re.compile(r"(^|\.)(score|classifier|pooler|\w*head)(\.|$)")  # that is a linear layer to vLLM


class QuantplugConfig(CheckpointQuantConfig):
    """`--quantization quantplug`. The other names are thin subclasses, each with the interface of one scheme."""

    own_format: ClassVar[type[formats.Format] | None] = None  # that it may take over with no --quantization flag
    stock_flags: ClassVar[tuple[str | None, ...]] = (None,)  # the values of --quantization that count as no flag

    def __init__(self, stored_config: Mapping[str, Any] | None = None) -> None:
        super().__init__(stored_config or self._config_of_recipe(parse_recipe(DEFAULT_RECIPE_ON_LOAD), False))

    def __repr__(self) -> str:
        names = ("weight_bits", "group_size", "desc_act", "is_sym")
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    @classmethod
    def get_name(cls) -> str:
        return "quantplug"

    def linear_method(self) -> QuantplugLinearMethod:
        """A new instance of the scheme's own method class."""
        return QuantplugLinearMethod(self)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if (fmt := formats.recognized_format(hf_quant_cfg)) is None:
            return None
        layout = fmt.layout_of(formats.Keys(hf_quant_cfg, "quantization_config")) or fmt.name
        asked = user_quant == cls.get_name()
        if reason := "it was asked for" if asked else cls.reason_to_claim(layout, hf_quant_cfg, user_quant, hf_config):
            cls._log_claim(layout, reason)
        return cls.get_name() if reason else None

    @classmethod
    def _log_claim(cls, layout: str, reason: str) -> None:
        log_once(logger, logging.INFO, f"quantplug claims this {layout} checkpoint for {cls.get_name()}: {reason}")

    @classmethod
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> str | None:
        """Why this method should serve a checkpoint of one of our layouts, though `flag` does not name it."""
        fmt = formats.recognized_format(config)
        has_own_name = any(fmt is each.own_format for each in QuantplugConfig.__subclasses__())
        is_own = fmt is cls.own_format or (cls is QuantplugConfig and not has_own_name)
        if not (fmt and is_own and flag in cls.stock_flags):
            return None
        return fmt.stock_vllm_fault or stock_refusal(config, hf_config)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        self = cls()
        self._read_config(config)
        self.recipe = None
        return self

    @classmethod
    def from_config_dict_json(cls, options: str | Mapping[str, Any]) -> Self:
        """Options for a dense model, from `--hf-overrides`: `recipe`, and `lm_head` to quantize the head too."""
        try:
            parsed = json.loads(options) if isinstance(options, str) else options
        except ValueError as error:
            raise CheckpointError(f"quantization_config_dict_json is not valid JSON: {error}") from error
        if not isinstance(parsed, Mapping) or parsed.keys() - {"recipe", "lm_head"}:
            raise CheckpointError(
                f"quantization_config_dict_json takes the keys 'recipe' and 'lm_head' only, not {parsed!r:.200}"
            )
        self = cls()
        self.recipe = parse_recipe(parsed.get("recipe", self.recipe))
        self._read_config(
            self._config_of_recipe(self.recipe, bool(formats.Keys(parsed, "the options").flag("lm_head")))
        )
        return self

    def _config_of_recipe(self, recipe: Scheme, quantized_head: bool) -> dict[str, Any]:
        """A dense model loads as a checkpoint whose layers all turn out dense. Any will do: `recipe` is apart."""
        scheme = parse_recipe(DEFAULT_RECIPE_ON_LOAD)
        sample = random_weight(scheme, 1, scheme.group_size or 1, torch.float16, torch.device("meta"))
        layers = dict.fromkeys(("", "lm_head") if quantized_head else ("",), sample)
        return formats.describe(layers, formats.usual_format([scheme])) | {"lm_head": quantized_head}

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 70  # the torch kernel serves what the others refuse

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if engine := get_current_vllm_config_or_none():  # vLLM shows the options to no earlier hook
            self.options = Options.parse(engine.additional_config)
            set_fusion(self.options.fuse)
        intercept_loading(self)
        if isinstance(layer, LinearBase):
            if self._is_router(layer, prefix) or not any(map(self._may_be_quantized, self.unfused_names(prefix))):
                self.summary.add_dense(prefix)
                return UnquantizedLinearMethod()
            return self.linear_method()
        if isinstance(layer, VocabParallelEmbedding):
            return self._vocabulary_method(layer, prefix or self.unnamed_layer(layer))
        kinds = {kind.__name__ for kind in type(layer).__mro__}
        if "RoutedExperts" in kinds:
            return self._moe_method(layer, prefix)
        if kinds & {"Attention", "MLAAttention"} and (self.index.has_cache_scales or self.kv_cache_scheme):
            return BaseKVCacheMethod(self)
        return None

    @property
    def _targets(self) -> Targets:
        """They decide where no tensors tell: for a dense model, and for dummy weights."""
        return Targets.of_config(self.format.config)

    def _moe_method(self, layer: Any, prefix: str) -> Any:
        from quantplug.methods.moe import QuantplugMoEMethod  # vLLM's MoE modules are slow to import

        quantized = self.index.has_quantized_experts(prefix)
        if quantized is None:
            quantized = self._targets.includes(f"{prefix}.0.{layer.ckpt_down_proj_name}")
        if quantized and (feature := unsupported_in_experts(layer)):
            if self.recipe is None:
                raise CheckpointError(f"{prefix}: quantplug cannot serve quantized experts with {feature}")
            logger.warning("%s: the experts stay dense, since they have %s", prefix, feature)
        elif quantized:
            return QuantplugMoEMethod(self, layer.moe_config)
        self.summary.add_dense(prefix)
        return None

    def _is_router(self, layer: LinearBase, prefix: str) -> bool:
        """Classes read a router's `weight` as they run, so one that is stored quantized is unpacked."""
        is_named_so = any(f".{part}" in ROUTERS for part in prefix.split("."))
        return self.in_engine and is_named_so and layer.output_size <= _MOST_EXPERTS

    def _may_be_quantized(self, name: str) -> bool:
        # The tensors outrank the config. A layer given our method can still turn out dense as it loads.
        if self.index.is_empty():
            return self._targets.includes(name) and not _OTHER_HEAD.search(name)
        return self.index.is_quantized(name) is not False

    def _vocabulary_method(self, layer: Any, name: str) -> Any:
        """For a head or an embedding."""
        model = (engine := get_current_vllm_config_or_none()) and engine.model_config
        is_tied = bool(model and getattr(model.hf_text_config, "tie_word_embeddings", False))
        if (
            self._head_is_quantized(name, is_tied)
            if isinstance(layer, ParallelLMHead)
            else self.index.is_quantized(name)
        ):
            layer.prefix = name  # vLLM 0.26 does not keep it
            return self.linear_method()
        self.summary.add_dense(name)
        # Some models use the embedding itself as the head.
        return TiedHeadMethod(self, self.options.head) if is_tied and self.options.head else None

    def _head_is_quantized(self, prefix: str, is_tied: bool) -> bool:
        stored = self.index.is_quantized(prefix)
        quantized = self._targets.includes(prefix, Role.HEAD) if stored is None else stored
        if not is_tied:
            return quantized or bool(self.options.head)
        if self.index.quantized_embedding():
            return True  # so that vLLM asks our method to tie them
        if quantized and not self.options.head:
            logger.warning("%s shares the embedding's weight, so it stays dense", prefix)
        return False
