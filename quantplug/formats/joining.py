"""Decodes many small layers as one tall layer, so that their checks and conversions run once and not for each."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format
from quantplug.weight import QuantWeight

_WHOLE_WORDS = 32  # This many rows fill whole words, at any width of a code.


def layer_kind(fmt: Format, tensors: Mapping[str, Tensor], module: str) -> Hashable | None:
    """Return a value that is equal for layers with the same settings, shapes and dtypes.

    It is None for a layer that the format decodes only alone.
    """
    key = fmt.joining_key(module)
    if key is None:
        return None
    return key, frozenset((name, tensor.shape, tensor.dtype) for name, tensor in tensors.items())


def decode_together(
    fmt: Format, layers: Sequence[Mapping[str, Tensor]], module: str, rows: int, device: torch.device
) -> QuantWeight | None:
    """Decode layers of one `layer_kind` on the device, as one weight that has the `rows` of each in turn.

    `module` is the name of any of them. The result is None if they must be decoded one by one: if they differ in a
    tensor such as `g_idx`, or if one is damaged, which decoding it alone will report under its name.
    """
    first = layers[0]
    axes = {each.name: each.output_axis for each in fmt.stored_tensors() if each.name in first}
    shared = [name for name, axis in axes.items() if axis is None]
    if rows % _WHOLE_WORDS or not all(torch.equal(layer[name], first[name]) for name in shared for layer in layers):
        return None
    joined = {
        name: first[name].to(device) if axis is None else torch.cat([layer[name].to(device) for layer in layers], axis)
        for name, axis in axes.items()
    }
    try:
        return fmt.decode(joined, module)
    except CheckpointError:
        return None
