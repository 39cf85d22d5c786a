"""The parameters that stand in for a checkpoint's tensors until a layer is prepared, on first load and on reload."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.formats import Format, StoredTensor

_PROGRESS = "quantplug_progress"


def register_placeholders(
    layer: Any, receiver: Callable[[nn.Module, str], Callable[..., Any]], prefixes: Sequence[str] = ("",)
) -> None:
    """An empty one for each tensor that may come, a dense weight included."""
    stored_as, dense = layer.quantplug_loader.config.format, StoredTensor("weight", layer.quantplug_loader.dtype, 0)
    by_name = {each.name: each for each in (*stored_as.stored_tensors(), dense)}  # FP8's codes are `weight` too
    for prefix, stored in product(prefixes, by_name.values()):
        data, named = torch.empty(0, dtype=stored.usual_dtype), replace(stored, name=prefix + stored.name)
        register_placeholder(layer, named, data, receiver(layer, stored.name), stored_as)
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


class Delivery:
    """Takes the tensors of one name to a layer's loader."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        self._layer: Any = weakref.ref(layer)  # vLLM keeps a weight_loader for as long as its layer lives
        self._name = name

    @property
    def loader(self) -> Any:
        return self._layer().quantplug_loader

    def __call__(self, param: Tensor, tensor: Tensor, shard: Hashable) -> None:
        layer = self._layer()
        if not placeholders(layer):
            refuse_plain_reload()
        if not param.is_meta:
            self.loader.receive(layer, self._name, tensor, shard, param.device)
            return
        from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

        progress = get_layerwise_info(layer)
        # vLLM makes this list anew for each reload.
        progress.load_numel += self.loader.announce(self._name, tensor, shard, reload=progress.loaded_weights)


def refuse_plain_reload(*_: Any, **__: Any) -> None:
    raise NotImplementedError("this layer is already prepared; load new weights through vLLM's reload_weights")
