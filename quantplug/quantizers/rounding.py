"""Round-to-nearest: each group's range sets its scale."""

import logging
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.errors import CheckpointError
from quantplug.logs import warn_once
from quantplug.packing import ceil_div, pack, row_chunks, working_values
from quantplug.scheme import E8M0, FP8, FP8_MAX, MXFP4, NVFP4, Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_USUAL_GLOBAL_SCALE = 2.0**-7  # for matrices whose largest weight is from 0.005 to 21


def round_to_nearest(dense: Tensor, scheme: Scheme, absmax: bool = False) -> QuantWeight:
    """Quantize a matrix by rounding each weight to the nearest code.

    With `absmax`, a symmetric integer scheme gets GPTQ's positive scales, which are less accurate than signed ones.
    """
    if scheme.code is not Code.INTEGER:
        return _round_to_floats(dense, scheme)
    if scheme.bits == 1:
        return _round_to_signs(dense, scheme)
    chunks = working_chunks(dense)
    ranges = [_grouped(dense[rows], scheme).aminmax(dim=-1) for rows in chunks]
    # The range includes 0, so that the zero-point is a valid code.
    low = torch.cat([low for low, _ in ranges]).clamp(max=0)
    high = torch.cat([high for _, high in ranges]).clamp(min=0)
    exact_scales = torch.maximum(-low, high) / (scheme.largest_code / 2) if absmax else range_scales(low, high, scheme)
    scales = storable_scales(exact_scales, dense.dtype)
    divisors = scales.float().masked_fill(scales == 0, 1)
    zeros = (-low / divisors).round().clamp(0, scheme.largest_code)
    if scheme.symmetric:
        zeros.fill_(scheme.middle_code)
    columns = dense.shape[1]
    codes = dense.new_empty(len(dense), ceil_div(columns * scheme.bits, 8), dtype=torch.uint8)
    for rows in chunks:
        steps = (_grouped(dense[rows], scheme) / divisors[rows, :, None]).round_()
        nearest = steps.add_(zeros[rows, :, None]).clamp_(0, scheme.largest_code)
        codes[rows] = pack(nearest.to(torch.uint8).flatten(1)[:, :columns], scheme.bits)
    return QuantWeight(scheme, columns, codes, scales, None if scheme.symmetric else zeros.to(torch.uint8))


def _round_to_floats(dense: Tensor, scheme: Scheme) -> QuantWeight:
    """Round to a float code, under scales that map each group's peak to about the code's largest value."""
    chunks = working_chunks(dense)
    columns = dense.shape[1]
    peaks = torch.cat([_grouped(dense[rows], scheme).abs().amax(-1) for rows in chunks])
    _check_finite(peaks)
    blocks = pad(peaks, (0, 0, 0, -len(peaks) % scheme.block_rows)).unflatten(0, (-1, scheme.block_rows))
    block_peaks = blocks.amax(1, keepdim=True).expand_as(blocks).flatten(0, 1)[: len(peaks)]
    scales = block_peaks / scheme.code.largest
    row_scale = None
    if replace(scheme, activations=None) == NVFP4:
        row_scale = _global_scale(scales.max()).repeat(len(dense))
        scales = (scales / row_scale[:, None]).to(FP8)
    elif replace(scheme, activations=None) == MXFP4:
        # A scaled peak of up to 7 is nearer to E2M1's largest value, 6, than to the 8 that the next scale offers.
        exponents = (scales * 6 / 7).log2().ceil()
        scales = (exponents + 127).clamp(0, 254).byte().view(E8M0)
    elif scheme.block_rows > 1 and dense.dtype == torch.bfloat16:  # transformers casts the scales to this dtype
        scales = scales.to(dense.dtype).float()
    divisors = scales.float() if row_scale is None else scales.float() * row_scale[:, None]
    divisors = divisors.masked_fill(divisors == 0, 1)
    codes = dense.new_empty(len(dense), ceil_div(columns * scheme.bits, 8), dtype=torch.uint8)
    for rows in chunks:
        scaled = (_grouped(dense[rows], scheme) / divisors[rows, :, None]).flatten(1)[:, :columns]
        codes[rows] = pack(scheme.code.nearest(scaled), scheme.bits)
    return QuantWeight(scheme, columns, codes, scales, row_scale=row_scale)


def _global_scale(largest_scale: Tensor) -> Tensor:
    """Return NVFP4's global scale: a power of two, so that its reciprocal is exact too.

    Stock vLLM needs the same global scale in q, k and v, so every matrix that can take the usual value gets it. Warn of
    a matrix that needs another.
    """
    needed = (largest_scale / FP8_MAX).log2().ceil().clamp(min=-100).exp2()
    is_in_range = (needed <= _USUAL_GLOBAL_SCALE) & (needed > _USUAL_GLOBAL_SCALE / 4096)
    is_usual = is_in_range | (largest_scale == 0)
    if not is_usual.is_meta and not is_usual:
        warn_once(logger, "A layer's weights need an unusual NVFP4 global scale. Stock vLLM may misread it")
    return torch.where(is_usual, _USUAL_GLOBAL_SCALE, needed)


def _round_to_signs(dense: Tensor, scheme: Scheme) -> QuantWeight:
    """Quantize to 1 bit: each weight keeps its sign, and gets the mean magnitude of its group.

    The zero-point is 0.5. With an integer one, one of the two values would be 0, and nearly every weight would round
    to it.
    """
    chunks = working_chunks(dense)
    columns = dense.shape[1]
    group_sizes = scheme.consecutive_groups(columns, dense.device).bincount()
    magnitudes = torch.cat([_grouped(dense[rows], scheme).abs().sum(-1) for rows in chunks]) / group_sizes
    scales = storable_scales(2 * magnitudes, dense.dtype)
    zeros = torch.full_like(scales, 0.5)
    codes = torch.cat([pack((dense[rows] > 0).to(torch.uint8), 1) for rows in chunks])
    return QuantWeight(replace(scheme, zero_point=ZeroPoint.FLOAT), columns, codes, scales, zeros)


def _grouped(dense: Tensor, scheme: Scheme) -> Tensor:
    """Return the matrix as float32 `[rows, groups, group size]`. Zeros fill a short last group."""
    size = min(scheme.group_size or dense.shape[1], dense.shape[1])
    return pad(dense.float(), (0, -dense.shape[1] % size)).unflatten(1, (-1, size))


def range_scales(low: Tensor, high: Tensor, scheme: Scheme) -> Tensor:
    """Return the scales that spread the integer codes over groups with these ranges, which must include 0.

    A symmetric scheme has one more negative code than positive ones. The sign of the scale gives that code to the
    group's largest weight, which makes the step smaller and that weight exact.
    """
    if not scheme.symmetric:
        return (high - low) / scheme.largest_code
    extreme = high.where(high > -low, low)
    return -extreme / scheme.middle_code


def _check_finite(scales: Tensor) -> None:
    """Refuse a weight with NaN or infinite values, which show in its scales."""
    if not scales.is_meta and not scales.isfinite().all():
        raise CheckpointError("the weight holds NaN or infinite values, so it cannot be quantized")


def storable_scales(scales: Tensor, dense_dtype: torch.dtype) -> Tensor:
    """Cast scales to float16, which every reader expects, or to bfloat16 if they are outside float16's range."""
    _check_finite(scales)
    float16 = torch.finfo(torch.float16)
    fits_float16 = float16.smallest_normal / 16 <= scales.abs().max() <= float16.max / 2
    if not fits_float16 and scales.any():
        return scales.to(torch.bfloat16)
    if dense_dtype == torch.bfloat16:
        # Scales that bfloat16 holds too lose nothing when the model is served in that dtype.
        scales = scales.to(torch.bfloat16)
    return scales.to(torch.float16)


def working_chunks(dense: Tensor) -> list[slice]:
    """Return the slices of rows in which a quantizer should pass over this matrix."""
    return list(row_chunks(*dense.shape, values=working_values(dense.device)))
