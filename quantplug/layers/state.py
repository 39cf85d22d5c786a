"""A weight in a state dict: the tensors of its canonical form, and its scheme as JSON.

Stored state dicts have these keys, so they must stay readable:

    scheme                   JSON in uint8: `version`, `in_features` and the fields of `Scheme`. See serialization.py
    codes                    uint8 [out, ceil(in * bits / 8)], from the lowest bit up
    scales, zeros            [row groups, column groups]
    row_group, column_group  int32, where groups are not consecutive
    row_scale                NVFP4's global scale, by row
    input_scales             a rotation's scales, by column

In a fused layer with several schemes, the second part has the prefix `1.`. Experts have `0.gate.`, `0.up.` and so on.
"""

from collections.abc import MutableMapping

from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.layers.parts import Weight
from quantplug.serialization import TABLES, header_of, weight_from

_KEYS = ("scheme", "codes", *TABLES)
_REQUIRED_KEYS = ("scheme", "codes", "scales")


def state_of(weight: Weight) -> dict[str, Tensor]:
    """Return the state dict entries of one weight, with no prefix."""
    if isinstance(weight, Tensor):
        return {"weight": weight}
    return {"scheme": header_of(weight)} | {name: tensor.contiguous() for name, tensor in weight.tensors().items()}


def read_weight(state: MutableMapping[str, Tensor], prefix: str, shape: tuple[int, int]) -> Weight | None:
    """Remove one weight's entries from `state` and return the weight, or return None if there are none.

    A trainer that resumes passes a checkpoint's tensors, and not a state dict. Those must not be taken for a weight, so
    `scales` alone is ignored, and so is a `weight` of one byte a value, such as unscaled FP8. Raise CheckpointError if
    an entry is missing or the shape differs.
    """
    weight: Weight | None = None
    if prefix + "scheme" in state or prefix + "codes" in state:
        tensors = {key: state.pop(prefix + key) for key in _KEYS if prefix + key in state}
        for key in _REQUIRED_KEYS:
            if key not in tensors:
                raise CheckpointError(f"{prefix}{key} is missing")
        weight = weight_from(tensors.pop("scheme"), tensors.pop("codes"), tensors, f"{prefix}*")
    elif prefix + "weight" in state and state[prefix + "weight"].element_size() > 1:
        weight = state.pop(prefix + "weight")
    if weight is not None and tuple(weight.shape) != shape:
        raise CheckpointError(f"size mismatch for {prefix}*: the state has {tuple(weight.shape)}, the module {shape}")
    return weight
