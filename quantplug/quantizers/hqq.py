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

# The fit starts once from each of these: the number of steps by which a group's range exceeds the grid's range.
_OVERHANGS = (0.0, 0.5, 1.0)
_FARTHEST_ZERO = 1024  # bounds the zero-point of a group that is nearly constant


def fit_zero_points(dense: Tensor, scheme: Scheme) -> QuantWeight:
    """Quantize a matrix to integer codes, with each group's scale and float zero-point fitted by least squares."""
    columns = dense.shape[1]
    group_size = min(scheme.group_size or columns, columns)
    whole_columns = columns // group_size * group_size
    peak = torch.stack(dense.aminmax()).float().abs().max()
    table_dtype = storable_scales(2 * peak / scheme.largest_code, dense.dtype).dtype
    if dense.dtype == torch.bfloat16 and scheme.bits <= 4:
        table_dtype = dense.dtype  # precise enough for so few codes, and kernels are fastest in the model's dtype
    results = []
    for rows in working_chunks(dense):
        chunk = dense[rows].float()
        fits = [_fit_groups(chunk[:, :whole_columns].unflatten(1, (-1, group_size)), scheme.largest_code, table_dtype)]
        if whole_columns < columns:  # the last group is short
            fits.append(_fit_groups(chunk[:, None, whole_columns:], scheme.largest_code, table_dtype))
        codes, scales, zeros = (torch.cat([part.flatten(1) for part in parts], 1) for parts in zip(*fits, strict=True))
        results.append((pack(codes, scheme.bits), scales, zeros))
    codes, scales, zeros = map(torch.cat, zip(*results, strict=True))
    return QuantWeight(scheme, columns, codes, scales, zeros)


def _fit_groups(groups: Tensor, largest_code: int, table_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Fit float32 groups `[..., size]`. Return uint8 codes of that shape, and scales and zero-points `[..., 1]`."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    peak = torch.maximum(-low, high)
    unit = peak.masked_fill(peak == 0, 1)  # keeps products within float32's range
    values = groups / unit
    low = low / unit
    high = high / unit
    mean = values.mean(-1, keepdim=True)
    best_scale = torch.zeros_like(mean)
    best_zero = torch.zeros_like(mean)
    least_error = torch.full_like(mean, torch.inf)
    rounds = 3 if largest_code < 16 else 9  # on a fine grid, each round gains less
    for overhang in _OVERHANGS:
        scale = ((high - low) / (largest_code + overhang)).clamp(min=1 / _FARTHEST_ZERO)
        zero = (-low / scale - overhang / 2).round()
        for _ in range(rounds):
            codes = _nearest_codes(values, scale, zero, largest_code)
            mean_code = codes.mean(-1, keepdim=True)
            codes -= mean_code
            slope = _dot(codes, values) / _dot(codes, codes)
            scale = slope.where(slope >= 1 / _FARTHEST_ZERO, scale)
            zero = mean_code - mean / scale
        # Compare the candidates at the precision in which they will be stored.
        scale = (scale * peak).to(table_dtype).float()
        zero = zero.to(table_dtype).float()
        residual = _nearest_codes(groups, scale, zero, largest_code).sub_(zero).mul_(scale / unit).sub_(values)
        error = _dot(residual, residual)
        is_better = error < least_error
        best_scale = scale.where(is_better, best_scale)
        best_zero = zero.where(is_better, best_zero)
        least_error = torch.minimum(error, least_error)
    codes = _nearest_codes(groups, best_scale, best_zero, largest_code).to(torch.uint8)
    return codes, best_scale.to(table_dtype), best_zero.to(table_dtype)


def _nearest_codes(values: Tensor, scale: Tensor, zero: Tensor, largest_code: int) -> Tensor:
    """Round the values to codes, as floats. A scale of 0 counts as 1."""
    return torch.addcdiv(zero, values, scale.masked_fill(scale == 0, 1)).round_().clamp_(0, largest_code)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, keepdim=True)
