"""The parameters that stand in for a checkpoint's tensors until a layer is prepared, on first load and on reload."""

import weakref
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.formats import Format, StoredTensor
from quantplug.methods.shares import ShardId

_PROGRESS = "quantplug_progress"


def register_placeholders(layer: nn.Module, stored_as: Format, dtype: torch.dtype) -> None:
    """An empty one for each tensor that may come, a dense weight included."""
    for stored in (*stored_as.stored_tensors(), StoredTensor("weight", dtype, 0)):
        data = torch.empty(0, dtype=stored.usual_dtype)
        register_placeholder(layer, stored, data, receiver(layer, stored.name), stored_as)
    # vLLM's reload gives a layer its placeholders back, on the meta device, and tries each loader once to count the
    # elements that it copies. When the count reaches the layer's size, it loads the layer for real. Ours copy
    # nothing, so this gives the layer two elements, "begun" and "complete", and we do the counting.
    layer.register_buffer(_PROGRESS, torch.zeros(2), persistent=False)


def register_placeholder(
    layer: nn.Module, stored: StoredTensor, data: Tensor, weight_loader: Callable[..., None], stored_as: Format
) -> None:
    parameter: Any = nn.Parameter(data, requires_grad=False)
    parameter.weight_loader, parameter.quantplug_placeholder = weight_loader, True
    # Some models reorder a tensor's rows before they load it, and go by these.
    if stored.output_axis is not None:
        parameter.output_dim, parameter.input_dim = stored.output_axis, 1 - stored.output_axis
    if stored.packed_axis is not None:
        parameter.packed_dim = stored.packed_axis
        parameter.packed_factor = Fraction(8 * stored.usual_dtype.itemsize, stored_as.config.default.bits)
    layer.register_parameter(stored.name, parameter)


def placeholders(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: held for name, held in layer.named_parameters(recurse=False) if hasattr(held, "quantplug_placeholder")
    }


def drop_placeholders(layer: nn.Module) -> None:
    for name in (*placeholders(layer), _PROGRESS):
        if hasattr(layer, name):
            delattr(layer, name)


def receiver(layer: nn.Module, name: str) -> Callable[..., None]:
    """A `weight_loader` that hands its tensor on whole."""
    owner = weakref.ref(layer)  # vLLM keeps the loader for as long as the layer lives

    def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        layer: Any = owner()
        if not placeholders(layer):
            refuse_plain_reload()
        if param.is_meta:
            _count_for_reload(layer, name, loaded_shard_id)
        else:
            layer.quantplug_loader.receive(layer, name, loaded_weight, loaded_shard_id, param.device)

    return weight_loader


def refuse_plain_reload(*_: Any, **__: Any) -> None:
    raise NotImplementedError("this layer is already prepared; load new weights through vLLM's reload_weights")


def _count_for_reload(layer: Any, name: str, shard_id: ShardId) -> None:
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    progress = get_layerwise_info(layer)
    # This call is among those that it has noted.
    begins = all(noted == "bias" for noted, _ in progress.loaded_weights[:-1])
    progress.load_numel += begins + layer.quantplug_loader.completes_layer(name, shard_id, begins)
