"""The start and the end of a layer's life in vLLM's loader, for linear layers and experts alike."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config_or_none

from quantplug.errors import CheckpointError
from quantplug.methods.collector import Collector
from quantplug.methods.placeholders import drop_placeholders, refuse_plain_reload
from quantplug.parts import Part

_MOST_IDLE_BYTES = 256 << 20


def begin_layer(layer: Any, loader: Collector[Any]) -> None:
    _refuse_direct_reload()
    layer.quantplug_loader, layer.quantplug_parts = loader, None
    loader.config.summary.expect(loader.prefix)


def install(layer: Any, staged: nn.Module, parts: Sequence[Part]) -> None:
    """Moves prepared tensors onto the layer. They are staged apart, so that a failure leaves the layer as it was."""
    loader: Collector[Any] = layer.quantplug_loader
    form = repr((parts, [tuple(parameter.shape) for parameter in staged.parameters()]))
    loader.clear()
    if layer.quantplug_parts is None:
        _add_to_compile_cache_key(form)
        loader.config.summary.add(loader.prefix, parts)
        _release_idle_memory(next(staged.parameters()).device)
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


def _release_idle_memory(device: torch.device) -> None:
    """The blocks that held the parts of fused layers are too small to hold the layers, and would pile up."""
    if (
        device.type == "cuda"
        and torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > _MOST_IDLE_BYTES
    ):
        torch.cuda.empty_cache()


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
