"""The quantizers, which turn a dense matrix and a scheme into a `QuantWeight`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.quantizers.dummy import random_weight
from quantplug.quantizers.hqq import fit_zero_points
from quantplug.quantizers.recipes import DEFAULT_RECIPE, Recipe
from quantplug.quantizers.rotating import plain_rotation
from quantplug.quantizers.rounding import round_to_nearest, working_chunks
from quantplug.scheme import Scheme, ZeroPoint
from quantplug.weight import QuantWeight

__all__ = ["Recipe", "quantize", "quantize_alike", "random_weight", "signal_to_noise"]


@torch.no_grad()
def quantize(dense: Tensor, recipe: str | Scheme = DEFAULT_RECIPE) -> QuantWeight:
    """Quantize a float `[out, in]` matrix, on the device that holds it.

    A scheme with float zero-points (`-hqq`) is fitted to the weights. Any other is rounded to nearest. Raise if an
    `auto` recipe finds no width that is good enough.
    """
    parsed = Recipe.parse(recipe)
    if parsed.embeddings or parsed.head:
        raise CheckpointError(f"recipe {recipe!r} names layers of a model; for one matrix, drop +embeddings and +head")
    weights = quantize_alike([dense], parsed)
    if weights is None:
        raise CheckpointError(f"not even 8 bits keep the {parsed.least_decibels:g} dB that recipe {recipe!r} asks for")
    return weights[0]


@torch.no_grad()
def quantize_alike(
    matrices: Sequence[Tensor], recipe: Recipe, widths: Iterable[int] = range(1, 9)
) -> list[QuantWeight] | None:
    """Quantize all the matrices in one scheme.

    An `auto` recipe takes the first of `widths` at which every matrix keeps the recipe's signal-to-noise ratio. If
    there is no such width, the result is None.
    """
    for dense in matrices:
        if dense.dim() != 2 or not dense.numel() or not dense.is_floating_point() or dense.element_size() < 2:
            raise CheckpointError(
                f"only a float matrix of 16 bits or more can be quantized, not {dense.dtype} {list(dense.shape)}"
            )
    if recipe.least_decibels is None:
        return [_quantize_matrix(dense, recipe.scheme, recipe.absmax) for dense in matrices]
    for bits in widths:
        if bits == 1 and recipe.scheme.zero_point is not ZeroPoint.FLOAT:
            continue  # 1-bit weights always get float zero-points, which this recipe does not ask for
        weights = []
        for dense in matrices:
            weights.append(_quantize_matrix(dense, replace(recipe.scheme, bits=bits), recipe.absmax))
            if signal_to_noise(dense, weights[-1]) < recipe.least_decibels:
                break
        else:
            return weights
    return None


def _quantize_matrix(dense: Tensor, scheme: Scheme, absmax: bool) -> QuantWeight:
    """Quantize one matrix with the quantizer that the scheme calls for, after any rotation."""
    quantizer = fit_zero_points if scheme.zero_point is ZeroPoint.FLOAT else partial(round_to_nearest, absmax=absmax)
    if not scheme.rotation:
        return quantizer(dense, scheme)
    rotation = plain_rotation(scheme.rotation, dense.shape[1], dense.device)
    rotated = torch.empty_like(dense)
    for rows in working_chunks(dense):
        rotated[rows] = rotation.rotate_weights(dense[rows])
    return quantizer(rotated, scheme.unrotated()).with_rotation(rotation)


def signal_to_noise(dense: Tensor, weight: QuantWeight) -> float:
    """Return the ratio of the dense matrix's energy to that of the quantization error, in decibels."""
    signal = noise = 0.0
    for rows in working_chunks(dense):
        exact = dense[rows].float()
        rounded = weight.slice_rows(rows.start, rows.stop).dequantize(torch.float32)
        signal += exact.square().sum().item()
        noise += rounded.sub_(exact).square_().sum().item()
    return 10 * math.log10(signal / noise) if noise else math.inf
