"""A weight in a state dict: the tensors of its canonical form, and its scheme as JSON. docs/python.md lists them."""

from collections.abc import MutableMapping

from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.layers.parts import Weight
from quantplug.serialization import TABLES, header_of, weight_from

_LEAVES = ("scheme", "codes", *TABLES)


def state_of(weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {"weight": weight}
    return {"scheme": header_of(weight)} | {name: tensor.contiguous() for name, tensor in weight.tensors().items()}


def read_weight(state: MutableMapping[str, Tensor], prefix: str, shape: tuple[int, int]) -> Weight | None:
    """Removes the weight's entries. None if it has none.

    A trainer that resumes passes a checkpoint's tensors. Its `scales`, or its unscaled FP8 `weight`, are no state.
    """
    weight: Weight | None = None
    if prefix + "scheme" in state or prefix + "codes" in state:
        tensors = {leaf: state.pop(prefix + leaf) for leaf in _LEAVES if prefix + leaf in state}
        if absent := [leaf for leaf in _LEAVES[:3] if leaf not in tensors]:
            raise CheckpointError(f"{prefix}{absent[0]} is missing")
        weight = weight_from(tensors.pop("scheme"), tensors.pop("codes"), tensors, f"{prefix}*")
    elif prefix + "weight" in state and state[prefix + "weight"].element_size() > 1:
        weight = state.pop(prefix + "weight")
    if weight is not None and tuple(weight.shape) != shape:
        raise CheckpointError(f"size mismatch for {prefix}*: the state has {tuple(weight.shape)}, the module {shape}")
    return weight
