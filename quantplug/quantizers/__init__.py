"""Quantizers: a dense matrix and a scheme in, a `QuantWeight` out."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.quantizers.dummy import random_weight
from quantplug.quantizers.hqq import fit_zero_points
from quantplug.quantizers.recipes import DEFAULT_RECIPE, Method, Recipe
from quantplug.quantizers.rotating import plain_rotation
from quantplug.quantizers.rounding import round_to_nearest, working_chunks
from quantplug.scheme import Scheme, ZeroPoint
from quantplug.weight import QuantWeight

__all__ = ["Recipe", "quantize", "quantize_alike", "random_weight", "signal_to_noise"]

_QUANTIZERS: dict[Method, Callable[[Tensor, Scheme], QuantWeight]] = {
    Method.ROUNDING: round_to_nearest,
    Method.HQQ: fit_zero_points,
}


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
    for dense in matrices:
        if dense.dim() != 2 or not dense.numel() or not dense.is_floating_point() or dense.element_size() < 2:
            raise CheckpointError(
                f"only a float matrix of 16 bits or more can be quantized, not {dense.dtype} {list(dense.shape)}"
            )
    quantizer = partial(_quantize_by, _QUANTIZERS[recipe.method])
    if (least := recipe.least_decibels) is None:
        return [quantizer(dense, recipe.scheme) for dense in matrices]
    for bits in (bits for bits in widths if bits > 1 or recipe.scheme.zero_point is ZeroPoint.FLOAT):
        weights = []
        for dense in matrices:
            weights.append(quantizer(dense, replace(recipe.scheme, bits=bits)))
            if signal_to_noise(dense, weights[-1]) < least:
                break
        else:
            return weights
    return None


def _quantize_by(quantizer: Callable[[Tensor, Scheme], QuantWeight], dense: Tensor, scheme: Scheme) -> QuantWeight:
    if not scheme.rotation:
        return quantizer(dense, scheme)
    rotation, rotated = plain_rotation(scheme.rotation, dense.shape[1], dense.device), torch.empty_like(dense)
    for rows in working_chunks(dense):
        rotated[rows] = rotation.of_weights(dense[rows])
    return quantizer(rotated, scheme.unrotated()).with_rotation(rotation)


def signal_to_noise(dense: Tensor, weight: QuantWeight) -> float:
    """In decibels."""
    signal = noise = 0.0
    for rows in working_chunks(dense):
        exact, rounded = dense[rows].float(), weight.slice_rows(rows.start, rows.stop).dequantize(torch.float32)
        signal += exact.square().sum().item()
        noise += rounded.sub_(exact).square_().sum().item()
    return 10 * math.log10(signal / noise) if noise else math.inf
