"""FP8 and FP4 layers, which several formats store alike but for the names of their tensors."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import require, require_shape
from quantplug.packing import ceil_div
from quantplug.scheme import E8M0, FLOAT_DTYPES, FP8, ActivationQuant, Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight


def fp8_scheme(block: tuple[int, int] | None, activations: bool) -> Scheme:
    """Return the E4M3 scheme with one scale for each `(rows, columns)` block, or for each row if `block` is None."""
    rows, columns = block or (1, None)
    allowed = ActivationQuant() if activations else None
    return Scheme(8, columns, ZeroPoint.SYMMETRIC, code=Code.E4M3, activations=allowed, block_rows=rows)


def decode_fp8(tensors: Mapping[str, Tensor], scale_name: str, scheme: Scheme) -> QuantWeight:
    """Decode the E4M3 tensor `weight`, whose scales are by tensor, row, group or block."""
    codes = require(tensors, "weight", [FP8]).view(torch.uint8).contiguous()
    scales = _require_scales(tensors, scale_name, (*FLOAT_DTYPES, E8M0)).float()
    return QuantWeight(scheme, codes.shape[1], codes, by_row(scale_name, scales, scheme, *codes.shape))


def decode_fp4(
    tensors: Mapping[str, Tensor], code_name: str, scale_name: str, scheme: Scheme, global_scale: Tensor | None = None
) -> QuantWeight:
    """Decode an E2M1 layer: NVFP4 if there is a `global_scale`, which multiplies the scales, and otherwise MXFP4."""
    codes = require(tensors, code_name, [torch.uint8])
    rows = len(codes)
    columns = 2 * codes.shape[1]
    scale_dtype = E8M0 if global_scale is None else FP8
    scales = by_row(scale_name, _require_scales(tensors, scale_name, [scale_dtype]), scheme, rows, columns)
    row_scale = None if global_scale is None else global_scale.repeat(rows)
    return QuantWeight(scheme, columns, codes, scales, row_scale=row_scale)


def scalar(tensors: Mapping[str, Tensor], name: str, divides: bool = False) -> Tensor:
    """Return a layer's single scale as a float32 factor of shape `[1]`. With `divides`, the file holds its inverse.

    Refuse a factor that is not finite.
    """
    stored = require(tensors, name, FLOAT_DTYPES, None)
    require_shape(name, stored.flatten(), (1,), "one scale a layer")
    factor = stored.float().flatten().reciprocal() if divides else stored.float().flatten()
    if not factor.is_meta and not factor.isfinite():
        raise CheckpointError(f"{name!r} is {stored.item()}, but weights are divided by it; the checkpoint is damaged")
    return factor


def by_row(name: str, table: Tensor, scheme: Scheme, rows: int, columns: int) -> Tensor:
    """Check scales or zero-points that are by tensor, row, group or block, and return them as `[rows, groups]`."""
    if scheme.group_size is None and table.shape in ((), (1,), (1, 1), (rows,)):
        return table.reshape(-1, 1).expand(rows, 1).contiguous()
    shape = ceil_div(rows, scheme.block_rows), scheme.group_count(columns)
    require_shape(name, table, shape, f"{rows} x {columns} weights in {scheme}")
    if scheme.block_rows == 1:
        return table
    return table[torch.arange(rows, device=table.device) // scheme.block_rows]


def _require_scales(tensors: Mapping[str, Tensor], name: str, dtypes: Collection[torch.dtype]) -> Tensor:
    """Return checked scales. Where E8M0 is allowed, uint8 counts as E8M0, because most writers store it so."""
    if E8M0 in dtypes and name in tensors and tensors[name].dtype == torch.uint8:
        tensors = {name: tensors[name].view(E8M0)}
    return require(tensors, name, dtypes, None)
