"""The part of a `QuantizationConfig` that all schemes share: which layers are quantized, and from what."""

import json
import logging
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from quantplug import formats, kernels
from quantplug.errors import CheckpointError
from quantplug.formats.config import scheme_keys
from quantplug.formats.files import merge_side_file
from quantplug.methods.census import Census
from quantplug.quantizer import parse_recipe
from quantplug.weight import FLOAT_DTYPES, Scheme

logger = logging.getLogger(__name__)


class QuantplugConfig(QuantizationConfig):
    def __init__(self, stored_config: Mapping[str, Any]) -> None:
        super().__init__()
        self.census = Census()
        self.in_engine = False
        self._adopt(stored_config)
        # What a dense weight is quantized to as it loads. None leaves it dense.
        self.recipe: Scheme | None = self.format.config.default.scheme

    def _adopt(self, stored_config: Mapping[str, Any]) -> None:
        self.format = formats.format_of(stored_config)
        self.stored_config = dict(stored_config)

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
        self.recipe = scheme = parse_recipe(parsed.get("recipe", self.recipe))
        self._adopt(self.stored_config | scheme_keys(scheme) | {"lm_head": parsed.get("lm_head")})
        return self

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
        kernels.requested_kernel()  # a wrong name should fail before any weight loads
        self.in_engine = True
        embedded = self.stored_config if self.recipe is None else None
        stored_config = merge_side_file(embedded, lambda file: get_hf_file_bytes(file, model_name, revision))
        if stored_config is None:
            logger.info("%s is dense: quantizing its linear layers to %s while they load", model_name, self.recipe)
            return
        self._adopt(stored_config)
        self.recipe = None
        self.census = Census.of_model(model_name, revision)
        logger.info("Serving %s, a %s checkpoint, as %s", model_name, self.format.config.layout, self.get_name())

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.census.rename(hf_to_vllm_mapper.apply_dict)

    def unfused_names(self, prefix: str) -> list[str]:
        """The modules that vLLM joins into the layer `prefix`."""
        parent, dot, leaf = prefix.rpartition(".")
        if self.census.is_quantized(prefix) is not None:
            return [prefix]
        return [parent + dot + name for name in self.packed_modules_mapping.get(leaf, [leaf])]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            quantized = any(self._may_be_quantized(name) for name in self.unfused_names(prefix))
            if quantized and self.recipe is None and prefix.endswith("query_key_value"):
                _check_qkv_order(prefix)
            return self.linear_method() if quantized else UnquantizedLinearMethod()
        if isinstance(layer, ParallelLMHead):
            return self.linear_method() if self._head_is_quantized(prefix) else None
        if isinstance(layer, VocabParallelEmbedding) and self.census.is_quantized(prefix):
            raise CheckpointError(f"{prefix}: quantplug cannot serve a quantized embedding in vLLM")
        if any(kind.__name__ in ("RoutedExperts", "FusedMoE") for kind in type(layer).__mro__):
            if self.recipe is None and self.census.has_quantized_experts() is not False:
                raise CheckpointError(f"{prefix}: quantplug cannot serve quantized experts")
            logger.warning("%s: experts stay dense", prefix)
        return None

    def _may_be_quantized(self, name: str) -> bool:
        # The tensors outrank the config. A layer given our method can still turn out dense as it loads.
        if self.census.is_empty():
            return self.format.scheme_for(name) is not None
        return self.census.is_quantized(name) is not False

    def _head_is_quantized(self, prefix: str) -> bool:
        stored = self.census.is_quantized(prefix)
        if not (self.format.config.quantized_head if stored is None else stored):
            return False
        model = _model_config()
        if model and getattr(model.hf_text_config, "tie_word_embeddings", False):
            logger.warning("%s shares the embedding's weight, so it stays dense", prefix)
            return False
        return True


def _model_config() -> Any:
    engine = get_current_vllm_config_or_none()
    return engine and engine.model_config


def _check_qkv_order(prefix: str) -> None:
    """vLLM's own classes for these models reorder axis 0 of every such tensor, whatever that axis means."""
    model = _model_config()
    if model and model.hf_text_config.model_type in ("bloom", "gpt_neox") and not model.using_transformers_backend():
        raise CheckpointError(f"{prefix}: vLLM's own class would scramble this layer; try --model-impl transformers")
