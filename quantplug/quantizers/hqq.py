"""Fits each group's scale and float zero-point to its weights alone: HQQ's aim, with no calibration data.

Like HQQ, it alternates between rounding to codes and refitting. It differs in three measured ways. It refits the
scale too. It starts from whole zero-points, since a grid that misses 0 biases all the small weights of a group that
has an outlier. And it has no shrinkage step, which took four times as long and brought a model no closer to dense.
"""

import torch
from torch import Tensor

from quantplug.packing import pack
from quantplug.quantizers.rounding import storable_scales, working_chunks
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

_OVERHANGS = (0.0, 0.5, 1.0)  # of the starts: the steps by which a group's range exceeds the grid's
_FARTHEST_ZERO = 1024  # for groups that are nearly constant


def fit_zero_points(dense: Tensor, scheme: Scheme) -> QuantWeight:
    columns = dense.shape[1]
    size = min(scheme.group_size or columns, columns)
    whole = columns // size * size
    peak = torch.stack(dense.aminmax()).float().abs().max()
    table_dtype = storable_scales(2 * peak / scheme.largest_code, dense.dtype).dtype
    if dense.dtype == torch.bfloat16 and scheme.bits <= 4:
        table_dtype = dense.dtype  # fine enough for so few codes, and fastest in the model's own dtype
    results = []
    for rows in working_chunks(dense):
        chunk = dense[rows].float()
        stretches = [chunk[:, :whole].unflatten(1, (-1, size)), *([chunk[:, None, whole:]] if whole < columns else ())]
        fits = [_fit_groups(stretch, scheme.largest_code, table_dtype) for stretch in stretches]
        codes, scales, zeros = (torch.cat([part.flatten(1) for part in parts], 1) for parts in zip(*fits, strict=True))
        results.append((pack(codes, scheme.bits), scales, zeros))
    codes, scales, zeros = map(torch.cat, zip(*results, strict=True))
    return QuantWeight(scheme, columns, codes, scales, zeros)


def _fit_groups(groups: Tensor, largest_code: int, table_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """float32 `[..., size]` -> uint8 codes of that shape, and scales and zero-points `[..., 1]`."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    peak = torch.maximum(-low, high)
    unit = peak.masked_fill(peak == 0, 1)  # keeps products within float32's range
    values, low, high = groups / unit, low / unit, high / unit
    mean = values.mean(-1, keepdim=True)
    best_scale, best_zero = torch.zeros_like(mean), torch.zeros_like(mean)
    least_error = torch.full_like(mean, torch.inf)
    rounds = 3 if largest_code < 16 else 9  # on a fine grid, each gains less
    for overhang in _OVERHANGS:
        scale = ((high - low) / (largest_code + overhang)).clamp(min=1 / _FARTHEST_ZERO)
        zero = (-low / scale - overhang / 2).round()
        for _ in range(rounds):
            codes = _nearest(values, scale, zero, largest_code)
            mean_code = codes.mean(-1, keepdim=True)
            codes -= mean_code
            slope = _dot(codes, values) / _dot(codes, codes)
            scale = slope.where(slope >= 1 / _FARTHEST_ZERO, scale)
            zero = mean_code - mean / scale
        # Candidates compete as they will be stored.
        scale, zero = (scale * peak).to(table_dtype).float(), zero.to(table_dtype).float()
        residual = _nearest(groups, scale, zero, largest_code).sub_(zero).mul_(scale / unit).sub_(values)
        error = _dot(residual, residual)
        best_scale, best_zero = scale.where(error < least_error, best_scale), zero.where(error < least_error, best_zero)
        least_error = torch.minimum(error, least_error)
    codes = _nearest(groups, best_scale, best_zero, largest_code).to(torch.uint8)
    return codes, best_scale.to(table_dtype), best_zero.to(table_dtype)


def _nearest(values: Tensor, scale: Tensor, zero: Tensor, largest_code: int) -> Tensor:
    return torch.addcdiv(zero, values, scale.masked_fill(scale == 0, 1)).round_().clamp_(0, largest_code)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)
