"""Quantizes dense matrices, with no calibration data."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.errors import CheckpointError
from quantplug.packing import ceil_div, pack, row_chunks, working_values
from quantplug.recipes import DEFAULT_RECIPE, Recipe
from quantplug.solver import fit_groups
from quantplug.weight import FP8, FP8_LARGEST, QuantWeight, Scheme, ZeroPoint


@torch.no_grad()
def quantize(dense: Tensor, recipe: str | Scheme = DEFAULT_RECIPE) -> QuantWeight:
    """A float `[out, in]` matrix, on its own device. Float zero-points (`-hqq`) are fitted; others, just rounded."""
    parsed = Recipe.parse(recipe)
    if parsed.embeddings or parsed.head:
        raise CheckpointError(f"recipe {recipe!r} names layers of a model; for one matrix, drop the part from the +")
    if (weights := quantize_alike([dense], parsed)) is None:
        raise CheckpointError(f"not even 8 bits keep the {parsed.least_decibels:g} dB that recipe {recipe!r} asks for")
    return weights[0]


@torch.no_grad()
def quantize_alike(
    matrices: Sequence[Tensor], recipe: Recipe, widths: Iterable[int] = range(1, 9)
) -> list[QuantWeight] | None:
    """All in one scheme. `auto` takes the first of `widths` that suits them all; None means that none does."""
    if (least := recipe.least_decibels) is None:
        return [_quantize(dense, recipe.scheme) for dense in matrices]
    for bits in (bits for bits in widths if bits > 1 or recipe.scheme.zero_point is ZeroPoint.FLOAT):
        weights = []
        for dense in matrices:
            weights.append(_quantize(dense, replace(recipe.scheme, bits=bits)))
            if signal_to_noise(dense, weights[-1]) < least:
                break
        else:
            return weights
    return None


def signal_to_noise(dense: Tensor, weight: QuantWeight) -> float:
    """In decibels."""
    signal = noise = 0.0
    for rows in _chunks(dense):
        exact, rounded = dense[rows].float(), weight.slice_rows(rows.start, rows.stop).dequantize(torch.float32)
        signal += exact.square().sum().item()
        noise += rounded.sub_(exact).square_().sum().item()
    return 10 * math.log10(signal / noise) if noise else math.inf


def _chunks(dense: Tensor) -> list[slice]:
    return list(row_chunks(*dense.shape, values=working_values(dense.device)))


def _quantize(dense: Tensor, scheme: Scheme) -> QuantWeight:
    if dense.dim() != 2 or not dense.numel() or not dense.is_floating_point() or dense.element_size() < 2:
        raise CheckpointError(
            f"only a float matrix of 16 bits or more can be quantized, not {dense.dtype} {list(dense.shape)}"
        )
    if scheme.fp8:
        return _quantize_to_fp8(dense, scheme)
    if scheme.zero_point is ZeroPoint.FLOAT:
        return _quantize_by_fitting(dense, scheme)
    if scheme.bits == 1:
        return _quantize_to_signs(dense, scheme)
    chunks = _chunks(dense)
    ranges = [_grouped(dense[rows], scheme).aminmax(dim=-1) for rows in chunks]
    # The range includes 0, so that the zero-point is a valid code.
    low = torch.cat([low for low, _ in ranges]).clamp(max=0)
    high = torch.cat([high for _, high in ranges]).clamp(min=0)
    exact_scales = _symmetric_scales(low, high, scheme) if scheme.symmetric else (high - low) / scheme.largest_code
    scales = _storable(exact_scales, dense.dtype)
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


def random_weight(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> QuantWeight:
    """Random codes under scales that keep activations near 1."""
    if scheme.fp8:
        return quantize(torch.randn(rows, columns, dtype=dtype, device=device) / columns**0.5, scheme)
    groups = (rows, scheme.group_count(columns))
    codes = torch.randint(256, (rows, ceil_div(columns * scheme.bits, 8)), dtype=torch.uint8, device=device)
    scales = (torch.rand(groups, device=device) + 0.5) / (scheme.middle_code * columns**0.5)
    zeros = {
        ZeroPoint.SYMMETRIC: None,
        ZeroPoint.INTEGER: torch.randint(1 << scheme.bits, groups, dtype=torch.uint8, device=device),
        ZeroPoint.FLOAT: (torch.rand(groups, device=device) * scheme.largest_code).to(dtype),
    }[scheme.zero_point]
    return QuantWeight(scheme, columns, codes, scales.to(dtype), zeros)


def _quantize_to_fp8(dense: Tensor, scheme: Scheme) -> QuantWeight:
    scales = torch.stack(dense.aminmax(dim=1), 1).abs().amax(1, keepdim=True).float() / FP8_LARGEST
    _check_finite(scales)
    divisors, codes = scales.masked_fill(scales == 0, 1), torch.empty(dense.shape, dtype=FP8, device=dense.device)
    for rows in _chunks(dense):
        codes[rows] = (dense[rows] / divisors[rows]).clamp_(-FP8_LARGEST, FP8_LARGEST)
    return QuantWeight(scheme, dense.shape[1], codes.view(torch.uint8), scales)


def _quantize_by_fitting(dense: Tensor, scheme: Scheme) -> QuantWeight:
    columns = dense.shape[1]
    size = min(scheme.group_size or columns, columns)
    whole = columns // size * size
    peak = torch.stack(dense.aminmax()).float().abs().max()
    table_dtype = _storable(2 * peak / scheme.largest_code, dense.dtype).dtype
    if dense.dtype == torch.bfloat16 and scheme.bits <= 4:
        table_dtype = dense.dtype  # fine enough for so few codes, and fastest in the model's own dtype
    results = []
    for rows in _chunks(dense):
        chunk = dense[rows].float()
        stretches = [chunk[:, :whole].unflatten(1, (-1, size)), *([chunk[:, None, whole:]] if whole < columns else ())]
        fits = [fit_groups(stretch, scheme.largest_code, table_dtype) for stretch in stretches]
        codes, scales, zeros = (torch.cat([part.flatten(1) for part in parts], 1) for parts in zip(*fits, strict=True))
        results.append((pack(codes, scheme.bits), scales, zeros))
    return QuantWeight(scheme, columns, *map(torch.cat, zip(*results, strict=True)))


def _quantize_to_signs(dense: Tensor, scheme: Scheme) -> QuantWeight:
    """With a whole zero-point, one of the two values would be 0, and nearly every weight would round to it."""
    chunks, columns = _chunks(dense), dense.shape[1]
    sizes = scheme.consecutive_groups(columns, dense.device).bincount()
    magnitudes = torch.cat([_grouped(dense[rows], scheme).abs().sum(-1) for rows in chunks]) / sizes
    scales = _storable(2 * magnitudes, dense.dtype)
    codes = torch.cat([pack((dense[rows] > 0).to(torch.uint8), 1) for rows in chunks])
    return QuantWeight(
        Scheme(1, scheme.group_size, ZeroPoint.FLOAT), columns, codes, scales, torch.full_like(scales, 0.5)
    )


def _grouped(dense: Tensor, scheme: Scheme) -> Tensor:
    size = min(scheme.group_size or dense.shape[1], dense.shape[1])
    return pad(dense.float(), (0, -dense.shape[1] % size)).unflatten(1, (-1, size))


def _symmetric_scales(low: Tensor, high: Tensor, scheme: Scheme) -> Tensor:
    # GPTQ's grid, with positive scales: some readers of these formats assume them.
    return torch.maximum(-low, high) / (scheme.largest_code / 2)


def _check_finite(scales: Tensor) -> None:
    if not scales.is_meta and not scales.isfinite().all():
        raise CheckpointError("the weight holds NaN or infinite values, so it cannot be quantized")


def _storable(scales: Tensor, dense_dtype: torch.dtype) -> Tensor:
    """float16, which every reader expects, unless the scales are outside its range."""
    _check_finite(scales)
    float16 = torch.finfo(torch.float16)
    if not float16.smallest_normal / 16 <= scales.max() <= float16.max / 2 and scales.any():
        return scales.to(torch.bfloat16)
    # Values that bfloat16 holds too lose nothing when the model is served in its own dtype.
    return (scales.to(dense_dtype) if dense_dtype == torch.bfloat16 else scales).to(torch.float16)
