"""Calibrates the experts of a layer, each on the tokens that are routed to it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantplug.hf.modules import matrices_of
from quantplug.packing import row_chunks
from quantplug.quantizers.calibrated import Rounded, Statistics, quantize_calibrated
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight, by_projection

_BATCH_VALUES = 1 << 27  # of the experts that share a column loop: about 4 GB in all its tables
_BORROWED = 4  # tokens a column


def calibrate_experts(module: Any, calls: Iterable[Sequence[Tensor]], scheme: Scheme, dtype: torch.dtype) -> Rounded:
    """`calls` has the module's arguments for each batch.

    Each expert also borrows tokens that went to others. Together they count as one routed token a column. So they
    decide for an expert that the samples never reach, and matter little to one that has many tokens of its own.
    """
    gate, up, down = by_projection(matrices_of(module))
    x, ids, shares = (torch.cat(each) for each in zip(*(_routes(len(gate), *call) for call in calls), strict=True))
    width = max(gate[0].shape)
    borrowed = torch.arange(0, len(x), max(len(x) // (_BORROWED * width), 1), device=x.device)
    borrowed_shares = (shares.square().mean() * width / len(borrowed)).sqrt().expand(len(borrowed))

    def tokens_of(expert: int) -> tuple[Tensor, Tensor, int]:
        """Their inputs, their weights, and how many of them, at the start, are its own."""
        rows, slots = torch.where(ids == expert)
        return x[torch.cat([rows, borrowed])], torch.cat([shares[rows, slots], borrowed_shares])[:, None], len(rows)

    def activations(inputs: Tensor, *matrices: Tensor) -> Tensor:
        return module.act_fn(inputs @ matrices[0].T) * (inputs @ matrices[1].T)

    results: list[tuple[QuantWeight, ...]] = []
    errors = x.new_zeros(len(down[0]))
    for chunk in row_chunks(len(gate), width * max(width, 2 * len(gate[0])), values=_BATCH_VALUES):
        experts = range(chunk.start, chunk.stop)
        batch = [Statistics([gate[expert], up[expert]], is_expert=True) for expert in experts]
        for expert, statistics in zip(experts, batch, strict=True):
            inputs, weights, _ = tokens_of(expert)
            statistics.add(inputs * weights)
        pairs = [[part.weights[0] for part in pair] for pair in quantize_calibrated(batch, scheme, dtype)]

        batch = [Statistics([down[expert]], is_expert=True) for expert in experts]
        for expert, statistics, pair in zip(experts, batch, pairs, strict=True):
            inputs, weights, own = tokens_of(expert)
            ours = activations(inputs, *(weight.dequantize(torch.float32) for weight in pair)) * weights
            missed = activations(inputs, gate[expert], up[expert]) * weights - ours
            statistics.add(ours, missed)
            errors += (missed[:own] @ down[expert].T).square().sum(0)
        for expert, pair, (last,) in zip(experts, pairs, quantize_calibrated(batch, scheme, dtype), strict=True):
            routed = shares[ids == expert].square().sum()
            errors += last.errors * routed / (routed + borrowed_shares.square().sum())
            results.append((*pair, *last.weights))
    matrices = [weight for projection in zip(*results, strict=True) for weight in projection]
    return Rounded(matrices, errors, x.new_zeros(0))


def _routes(count: int, x: Tensor, ids: Tensor | None = None, shares: Tensor | None = None) -> tuple[Tensor, ...]:
    """Tokens, the experts of each, and the weights of those."""
    if ids is not None and shares is not None:
        return x, ids, shares.float()
    # Llama 4 gives each expert a copy of every token, scaled to zero unless it is routed there.
    (rows,) = torch.where(x.any(-1))
    return x[rows], (rows // (len(x) // count))[:, None], x.new_ones(len(rows), 1)
