"""A `QuantWeight` as plain tensors, for state dicts and quantplug's format: its fields, and a header of JSON bytes."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.packing import ceil_div
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

# All tensors of a weight except its codes.
TABLES = ("scales", "zeros", "row_group", "column_group", "row_scale", "input_scales")

_VERSIONS = (1, 2)
_VERSION_1_FIELDS = ("bits", "group_size", "zero_point", "fp8", "activation_limit")


def header_of(weight: QuantWeight) -> Tensor:
    """Return a weight's scheme and width as JSON in a uint8 tensor.

    The header has the oldest version that can hold the scheme, so that older releases read a state dict too.
    """
    scheme = weight.scheme
    plain_integer = Scheme(scheme.bits, scheme.group_size, scheme.zero_point)
    if scheme in (plain_integer, Scheme.of_fp8(scheme.activation_limit)):
        version = 1
        fields = {name: getattr(scheme, name) for name in _VERSION_1_FIELDS}
    else:
        version = 2
        fields = asdict(scheme) | {"margins": weight.margins}
    text = json.dumps({"version": version, "in_features": weight.in_features, **fields})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def weight_from(header: Tensor, codes: Tensor, tables: Mapping[str, Any], what: str) -> QuantWeight:
    """Build a weight from its stored tensors, and check it. The codes may be flat.

    `what` names the tensors in an error message.
    """
    try:
        fields = json.loads(bytes(header.tolist()))
        version = fields.pop("version")
        if version not in _VERSIONS:
            raise ValueError(f"its layout is version {version}; upgrade quantplug")
        columns = fields.pop("in_features")
        margins = tuple(fields.pop("margins", (0, 0)))
        scheme = Scheme.from_stored(fields)
        if codes.dim() == 1:
            codes = codes.view(-1, ceil_div(columns * scheme.bits, 8))
        weight = QuantWeight(scheme, columns, codes, **tables, margins=margins)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{what} is no quantized weight: {error}") from error
    for index, count in zip((weight.row_group, weight.column_group), weight.scales.shape, strict=True):
        if index is not None and not index.is_meta and not 0 <= index.min() <= index.max() < count:
            raise CheckpointError(f"{what} names groups that its scales do not have")
    return weight
