"""A `QuantWeight` as tensors alone, for state dicts and our own format: its fields, and a header of JSON bytes."""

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

TABLES = ("scales", "zeros", "row_group", "column_group", "row_scale", "input_scales")  # all its tensors but the codes

_VERSIONS = (1, 2)
_VERSION_1_FIELDS = ("bits", "group_size", "zero_point", "fp8", "activation_limit")


def header_of(weight: QuantWeight) -> Tensor:
    """In the oldest version that can hold it, so that older releases read a state dict too."""
    scheme = weight.scheme
    if scheme in (Scheme(scheme.bits, scheme.group_size, scheme.zero_point), Scheme.of_fp8(scheme.activation_limit)):
        version, fields = 1, {name: getattr(scheme, name) for name in _VERSION_1_FIELDS}
    else:
        version, fields = 2, asdict(scheme) | {"margins": weight.margins}
    text = json.dumps({"version": version, "in_features": weight.in_features, **fields})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def weight_from(header: Tensor, codes: Tensor, tables: Mapping[str, Any], what: str) -> QuantWeight:
    """The codes may be flat. `what` names the tensors in an error."""
    try:
        fields = json.loads(bytes(header.tolist()))
        if (version := fields.pop("version")) not in _VERSIONS:
            raise ValueError(f"its layout is version {version}; upgrade quantplug")
        columns, margins = fields.pop("in_features"), tuple(fields.pop("margins", (0, 0)))
        scheme = Scheme(**fields)
        rows = codes.view(-1, ceil_div(columns * scheme.bits, 8)) if codes.dim() == 1 else codes
        weight = QuantWeight(scheme, columns, rows, **tables, margins=margins)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"{what} is no quantized weight: {error}") from error
    for index, count in zip((weight.row_group, weight.column_group), weight.scales.shape, strict=True):
        if index is not None and not index.is_meta and not 0 <= index.min() <= index.max() < count:
            raise CheckpointError(f"{what} names groups that its scales do not have")
    return weight
