"""The part of a `LinearMethod` that all schemes share. It serves output heads and embeddings too."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantplug.errors import CheckpointError
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.loader import LayerLoader
from quantplug.methods.placeholders import (
    drop_placeholders,
    placeholders,
    refuse_plain_reload,
    register_placeholders,
)
from quantplug.parts import Weight, apply_parts, install_parts


class QuantplugLinearMethod(LinearMethodBase):
    """Keeps its state on the layer, so one instance may serve many."""

    def __init_subclass__(cls) -> None:
        register_weight_loader_v2_supported_method(cls)  # vLLM goes by the name of the class

    def __init__(self, quant_config: QuantplugConfig) -> None:
        self.quant_config = quant_config

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Registers a placeholder for each tensor that may come."""
        _refuse_direct_reload()
        config = self.quant_config
        is_embedding = isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
        prefix = getattr(layer, "prefix", "") or config.unnamed_layer(layer)
        layer.quantplug_loader = LayerLoader(
            config,
            prefix,
            list(output_partition_sizes),
            input_size_per_partition,
            input_size,
            params_dtype,
            extra_weight_attrs.get("weight_loader", _copy_into),
            is_embedding,
        )
        layer.quantplug_parts = None
        register_placeholders(layer, config.format, params_dtype)
        config.summary.expect(prefix)

    def process_weights_after_loading(self, layer: Any) -> None:
        if waiting := placeholders(layer):
            self._prepare(layer, next(iter(waiting.values())).device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, x.device)
        return apply_parts(layer, layer.quantplug_parts, x, bias)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, input_.device)
        (table,) = layer.quantplug_parts
        return table.lookup(layer, input_)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A quantized embedding is its own head."""
        self.quant_config.summary.forget(layer.quantplug_loader.prefix)
        embed_tokens.bias = getattr(layer, "bias", None)
        return embed_tokens

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        loader: LayerLoader = layer.quantplug_loader
        engine = get_current_vllm_config_or_none()
        if engine and engine.load_config.load_format == "dummy" and not loader.has_received:
            return loader.dummy_parts(device)
        return loader.finish(layer, device)

    def _prepare(self, layer: Any, device: torch.device) -> None:
        loader: LayerLoader = layer.quantplug_loader
        weights = [weight.to(device) for weight in self._loaded_parts(layer, device)]
        staged = nn.Module()  # so that a failure leaves the layer as it was
        parts = install_parts(staged, weights, loader.dtype, for_lookups=loader.is_embedding)
        if isinstance(layer, VocabParallelEmbedding) and not hasattr(staged, "weight"):
            # vLLM's LoRA layers ask it for its dtype and device.
            staged.weight = nn.Parameter(torch.empty(0, dtype=loader.dtype, device=device), requires_grad=False)
        form = repr((parts, [tuple(parameter.shape) for parameter in staged.parameters()]))
        loader.clear()
        if layer.quantplug_parts is None:
            _add_to_compile_cache_key(form)
            self.quant_config.summary.add(loader.prefix, parts)
        elif form != layer.quantplug_form:
            raise CheckpointError(
                f"{loader.prefix}: the new weights differ from the old in scheme, dtype or packed size, and compiled "
                f"graphs depend on those; restart the engine on them. Old: {layer.quantplug_form}. New: {form}"
            )
        drop_placeholders(layer)
        for name, parameter in staged.named_parameters():
            parameter.weight_loader = refuse_plain_reload  # type: ignore[attr-defined]
            layer.register_parameter(name, parameter)
        layer.quantplug_parts, layer.quantplug_form = parts, form


def _copy_into(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)


def _refuse_direct_reload() -> None:
    try:
        from vllm.model_executor.model_loader.reload.direct import direct_reload_enabled
    except ImportError:  # this version reloads by layers only
        return
    if direct_reload_enabled():
        raise CheckpointError("quantplug repacks weights, so it reloads them by layers; set VLLM_RELOAD_MODE=layerwise")


def _add_to_compile_cache_key(description: str) -> None:
    """A compiled graph has each layer's scheme and kernel built in, and vLLM's own key knows of neither."""
    engine = get_current_vllm_config_or_none()
    if engine and isinstance(extra := engine.additional_config, dict):
        extra["quantplug"] = hashlib.sha256((extra.get("quantplug", "") + description).encode()).hexdigest()
