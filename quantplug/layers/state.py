"""A weight in a state dict: the tensors of its canonical form, and its scheme as JSON. docs/python.md lists them."""

import json
from collections.abc import MutableMapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.layers.parts import Weight
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

_VERSIONS = (1, 2)
_VERSION_1_FIELDS = ("bits", "group_size", "zero_point", "fp8", "activation_limit")
_LEAVES = ("scheme", "codes", "scales", "zeros", "row_group", "column_group", "row_scale")


def state_of(weight: Weight) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {"weight": weight}
    version, fields = _scheme_fields(weight.scheme)
    text = json.dumps({"version": version, "in_features": weight.in_features, **fields})
    scheme = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
    return {"scheme": scheme} | {name: tensor.contiguous() for name, tensor in weight.tensors().items()}


def read_weight(state: MutableMapping[str, Tensor], prefix: str, shape: tuple[int, int]) -> Weight | None:
    """Removes the weight's entries. None if it has none.

    A trainer that resumes passes a checkpoint's tensors. Its `scales`, or its unscaled FP8 `weight`, are no state.
    """
    weight: Weight | None = None
    if prefix + "scheme" in state or prefix + "codes" in state:
        weight = _quantized({leaf: state.pop(prefix + leaf) for leaf in _LEAVES if prefix + leaf in state}, prefix)
    elif prefix + "weight" in state and state[prefix + "weight"].element_size() > 1:
        weight = state.pop(prefix + "weight")
    if weight is not None and tuple(weight.shape) != shape:
        raise CheckpointError(f"size mismatch for {prefix}*: the state has {tuple(weight.shape)}, the module {shape}")
    return weight


def _scheme_fields(scheme: Scheme) -> tuple[int, dict[str, Any]]:
    """In the oldest version that can hold them, so that older releases read the state too."""
    if scheme in (Scheme(scheme.bits, scheme.group_size, scheme.zero_point), Scheme.of_fp8(scheme.activation_limit)):
        return 1, {name: getattr(scheme, name) for name in _VERSION_1_FIELDS}
    return 2, asdict(scheme)


def _quantized(tensors: dict[str, Tensor], prefix: str) -> QuantWeight:
    if absent := [leaf for leaf in _LEAVES[:3] if leaf not in tensors]:
        raise CheckpointError(f"{prefix}{absent[0]} is missing")
    try:
        fields = json.loads(bytes(tensors.pop("scheme").tolist()))
        if (version := fields.pop("version")) not in _VERSIONS:
            raise ValueError(f"its layout is version {version}; upgrade quantplug")
        columns = fields.pop("in_features")
        weight = QuantWeight(Scheme(**fields), columns, **tensors)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CheckpointError(f"{prefix}* is no quantized weight: {error}") from error
    for index, count in zip((weight.row_group, weight.column_group), weight.scales.shape, strict=True):
        if index is not None and not index.is_meta and not 0 <= index.min() <= index.max() < count:
            raise CheckpointError(f"{prefix}* names groups that its scales do not have")
    return weight
