"""The part of a `QuantizationConfig` that all schemes share: which layers are quantized, and from what."""

import json
import logging
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, ClassVar, Self

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from quantplug import formats, kernels, settings
from quantplug.errors import CheckpointError
from quantplug.formats.config import PER_CHANNEL, scheme_keys
from quantplug.formats.files import merge_side_file, parse_json
from quantplug.formats.keys import Keys
from quantplug.methods.census import Census
from quantplug.methods.quirks import check_attention_order, model_config, unsupported_in_experts
from quantplug.methods.summary import Summary
from quantplug.recipes import parse_recipe
from quantplug.stacks import ROUTERS
from quantplug.weight import FLOAT_DTYPES, Scheme, ZeroPoint

logger = logging.getLogger(__name__)


class QuantplugConfig(QuantizationConfig):
    formats_served: ClassVar[tuple[type[formats.Format], ...]] = (formats.Format,)

    def __init__(self, stored_config: Mapping[str, Any]) -> None:
        super().__init__()
        self.census, self.summary = Census(), Summary()
        self.in_engine = False
        self._source: str | None = None  # the checkpoint that `format` and `census` describe
        self._adopt(stored_config)
        scheme = self.format.config.default.scheme
        # What a dense weight is quantized to as it loads. None leaves it dense.
        self.recipe: Scheme | None = scheme if scheme.symmetric else replace(scheme, zero_point=ZeroPoint.FLOAT)

    def _adopt(self, stored_config: Mapping[str, Any]) -> None:
        self.format = formats.format_of(stored_config)
        config, default = self.format.config, self.format.config.default
        if not isinstance(self.format, self.formats_served):
            raise CheckpointError(f"{self.get_name()} does not serve {config.layout} checkpoints; bitblas serves all")
        self.stored_config = dict(stored_config)
        self.weight_bits, self.group_size = default.bits, default.group_size or PER_CHANNEL
        self.desc_act = bool(default.act_order) and self.group_size != PER_CHANNEL
        self.is_sym, self.lm_head_quantized = bool(default.symmetric), config.quantized_head

    def __repr__(self) -> str:
        names = ("weight_bits", "group_size", "desc_act", "is_sym")
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Mapping[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if (layout := formats.claimed_layout(hf_quant_cfg)) is None:
            return None
        asked = user_quant == cls.get_name()
        if reason := "it was asked for" if asked else cls.reason_to_claim(layout, hf_quant_cfg, user_quant, hf_config):
            cls._log_claim(layout, reason)
        return cls.get_name() if reason else None

    @classmethod
    @cache
    def _log_claim(cls, layout: str, reason: str) -> None:
        logger.info("quantplug claims this %s checkpoint for %s: %s", layout, cls.get_name(), reason)

    @classmethod
    def reason_to_claim(cls, layout: str, config: Mapping[str, Any], flag: str | None, hf_config: Any) -> str | None:
        """Why this method should serve a checkpoint of one of our layouts, though `flag` does not name it."""
        return None

    def check_dense_model(self, model_name: str) -> None:
        """Raises if this method cannot quantize a model as it loads."""

    def recipe_for(self, module: str) -> Scheme | None:
        return self.recipe if self.format.scheme_for(module) else None

    @abstractmethod
    def linear_method(self) -> Any:
        """A new instance of the scheme's own method class."""

    def format_for(self, names: Collection[str]) -> formats.Format:
        """The format of a layer that arrived as these tensors."""
        return self.format

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        self = cls()  # type: ignore[call-arg]
        self._adopt(config)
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
        self = cls()  # type: ignore[call-arg]
        self.recipe = parse_recipe(parsed.get("recipe", self.recipe))
        self._adopt(self._config_of_recipe(self.recipe, bool(Keys(parsed, "the options").flag("lm_head"))))
        return self

    def _config_of_recipe(self, recipe: Scheme, quantized_head: bool) -> dict[str, Any]:
        return self.stored_config | scheme_keys(recipe) | {"lm_head": quantized_head}

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOAT_DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 70  # the torch kernel serves what the others refuse

    @classmethod
    def get_config_filenames(cls) -> list[str]:
        # With any name here, vLLM refuses a model that lacks the file. maybe_update_config reads it instead.
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()  # the default drops g_idx, which turns an act-order model into noise

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        kernels.requested_kernel()  # a wrong setting should fail before any weight loads
        settings.always_quantizes_activations()
        self.in_engine, self._source = True, model_name
        embedded = self.stored_config if self.recipe is None else None
        stored_config = merge_side_file(embedded, lambda file: get_hf_file_bytes(file, model_name, revision))
        if stored_config is None:
            self.check_dense_model(model_name)
            logger.info("%s is dense: quantizing its linear layers to %s while they load", model_name, self.recipe)
            return
        self._adopt(stored_config)
        self.recipe = None
        self.census = Census.of_model(model_name, revision)

    def follow(self, model_name: str) -> None:
        """For a reload from another path. Files of the same shapes can differ in what their zero-points mean."""
        if self._source in (None, model_name):
            return
        read = partial(get_hf_file_bytes, model=model_name, revision=None)
        content = parse_json(read("config.json") or b"{}", f"config.json of {model_name}")
        embedded = content.get("quantization_config") or (content.get("text_config") or {}).get("quantization_config")
        stored_config = merge_side_file(embedded, read)
        old, new = None if self.recipe else self.format, stored_config and formats.format_of(stored_config)
        if type(old) is not type(new):
            raise CheckpointError(f"{model_name} is in another format than {self._source}; restart the engine on it")
        if stored_config:
            self.census.follow(model_name)
            self._adopt(stored_config)
        self._source = model_name

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.census.rename(hf_to_vllm_mapper.apply_dict)

    def unfused_names(self, prefix: str) -> list[str]:
        """The modules that vLLM joins into the layer `prefix`."""
        parent, dot, leaf = prefix.rpartition(".")
        if self.census.is_quantized(prefix) is not None:
            return [prefix]
        return [parent + dot + name for name in self.packed_modules_mapping.get(leaf, [leaf])]

    def unnamed_layer(self, layer: torch.nn.Module) -> str:
        """Some models give their embedding or their head no prefix."""
        if isinstance(layer, ParallelLMHead):
            return "lm_head"
        return (isinstance(layer, VocabParallelEmbedding) and self.census.quantized_embedding()) or type(layer).__name__

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        self.census.note_offered(prefix)
        if isinstance(layer, LinearBase):
            if not any(self._may_be_quantized(name) for name in self.unfused_names(prefix)):
                self.summary.add_dense(prefix)
                return UnquantizedLinearMethod()
            if self.recipe is None:
                check_attention_order(prefix, self.format)
            return self.linear_method()
        if isinstance(layer, VocabParallelEmbedding):
            name = prefix or self.unnamed_layer(layer)
            if self._head_is_quantized(name) if isinstance(layer, ParallelLMHead) else self.census.is_quantized(name):
                layer.prefix = name  # vLLM 0.26 does not keep it
                return self.linear_method()
            self.summary.add_dense(name)
        if any(kind.__name__ == "RoutedExperts" for kind in type(layer).__mro__):
            return self._moe_method(layer, prefix)
        return None

    def _moe_method(self, layer: Any, prefix: str) -> Any:
        from quantplug.methods.experts import QuantplugMoEMethod  # vLLM's MoE modules are slow to import

        quantized = self.census.has_quantized_experts(prefix)
        if quantized is None:
            quantized = self.format.scheme_for(f"{prefix}.0.{layer.ckpt_down_proj_name}") is not None
        if quantized and (feature := unsupported_in_experts(layer)):
            if self.recipe is None:
                raise CheckpointError(f"{prefix}: quantplug cannot serve quantized experts with {feature}")
            logger.warning("%s: the experts stay dense, since they have %s", prefix, feature)
        elif quantized:
            return QuantplugMoEMethod(self, layer.moe_config)
        self.summary.add_dense(prefix)
        return None

    def _may_be_quantized(self, name: str) -> bool:
        # The tensors outrank the config. A layer given our method can still turn out dense as it loads.
        if self.census.is_empty():
            # Routers are small, and a small error changes their choice.
            return self.format.scheme_for(name) is not None and not name.endswith(ROUTERS)
        return self.census.is_quantized(name) is not False

    def _head_is_quantized(self, prefix: str) -> bool:
        stored, model = self.census.is_quantized(prefix), model_config()
        quantized = self.format.config.quantized_head if stored is None else stored
        if not (model and getattr(model.hf_text_config, "tie_word_embeddings", False)):
            return quantized
        if self.census.quantized_embedding():
            return True  # so that vLLM asks our method to tie them
        if quantized:
            logger.warning("%s shares the embedding's weight, so it stays dense", prefix)
        return False
