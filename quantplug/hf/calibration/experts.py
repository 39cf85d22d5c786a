"""Calibrate the experts of a layer, each on the tokens that are routed to it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from quantplug.hf.experts import bias_rows, expert_hidden_state, has_gate
from quantplug.hf.modules import matrices_of
from quantplug.packing import row_chunks
from quantplug.quantizers.calibrated import Rounded, Statistics, quantize_calibrated
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight, by_projection

_BATCH_VALUES = 1 << 27  # Experts with this many weights in all are rounded together, which takes about 4 GB.
_BORROWED_TOKENS_PER_COLUMN = 4


class _RoutedTokens:
    """The tokens that reach a layer of experts, and the share of them that calibrates each expert.

    Besides the tokens routed to it, each expert borrows an even sample of all tokens. Together, the borrowed ones weigh
    as much as one routed token a column. So they decide for an expert that the samples never reach, and matter little
    to one that has many routed tokens.
    """

    def __init__(self, calls: Iterable[Sequence[Tensor]], num_experts: int, columns: int) -> None:
        by_batch = [_routing_of_call(num_experts, *call) for call in calls]
        self.x, self._expert_ids, self._routing_weights = (torch.cat(parts) for parts in zip(*by_batch, strict=True))
        stride = max(len(self.x) // (_BORROWED_TOKENS_PER_COLUMN * columns), 1)
        self._borrowed_rows = torch.arange(0, len(self.x), stride, device=self.x.device)
        borrowed_count = len(self._borrowed_rows)
        borrowed_weight = (self._routing_weights.square().mean() * columns / borrowed_count).sqrt()
        self._borrowed_weights = borrowed_weight.expand(borrowed_count)

    def for_expert(self, expert: int) -> tuple[Tensor, Tensor, int]:
        """Return an expert's inputs, a column of their weights, and the number of routed tokens, which come first."""
        rows, slots = torch.where(self._expert_ids == expert)
        inputs = self.x[torch.cat([rows, self._borrowed_rows])]
        token_weights = torch.cat([self._routing_weights[rows, slots], self._borrowed_weights])
        return inputs, token_weights[:, None], len(rows)

    def routed_part(self, expert: int, errors: Tensor) -> Tensor:
        """Return the part of an expert's squared errors that falls on its routed tokens, going by their weights."""
        routed = self._routing_weights[self._expert_ids == expert].square().sum()
        return errors * routed / (routed + self._borrowed_weights.square().sum())


def calibrate_experts(module: Any, calls: Iterable[Sequence[Tensor]], scheme: Scheme, dtype: torch.dtype) -> Rounded:
    """Quantize all experts of a module. `calls` holds the module's tensor arguments for each batch.

    An expert's gate, if it has one, and its up projection are rounded first.
    Its down projection then makes up for their error.
    """
    gate, up, down = by_projection(matrices_of(module), has_gate(module))
    gate_biases, up_biases, _ = by_projection(bias_rows(module), has_gate(module))
    firsts = [gate, up] if gate else [up]
    first_biases = [biases for biases in (gate_biases, up_biases) if biases]
    intermediate_size, hidden_size = up[0].shape
    max_columns = max(intermediate_size, hidden_size)
    tokens = _RoutedTokens(calls, len(up), max_columns)

    def intermediate(expert: int, inputs: Tensor, matrices: Iterable[Tensor]) -> Tensor:
        results = [inputs @ matrix.T for matrix in matrices]
        for result, biases in zip(results, first_biases, strict=False):
            result += biases[expert]
        return expert_hidden_state(module, results)

    by_expert: list[tuple[QuantWeight, ...]] = []
    errors = tokens.x.new_zeros(hidden_size)
    values_per_expert = max_columns * max(max_columns, 2 * intermediate_size)
    for chunk in row_chunks(len(up), values_per_expert, values=_BATCH_VALUES):
        experts = range(chunk.start, chunk.stop)

        batch = [Statistics([matrices[expert] for matrices in firsts], is_expert=True) for expert in experts]
        for expert, statistics in zip(experts, batch, strict=True):
            inputs, token_weights, _ = tokens.for_expert(expert)
            statistics.add(inputs * token_weights)
        gate_up_pairs = [[part.weights[0] for part in pair] for pair in quantize_calibrated(batch, scheme, dtype)]

        batch = [Statistics([down[expert]], is_expert=True) for expert in experts]
        for expert, statistics, pair in zip(experts, batch, gate_up_pairs, strict=True):
            inputs, token_weights, routed_count = tokens.for_expert(expert)
            rounded = (weight.dequantize(torch.float32) for weight in pair)
            dense = (matrices[expert] for matrices in firsts)
            down_input = intermediate(expert, inputs, rounded) * token_weights
            input_error = intermediate(expert, inputs, dense) * token_weights - down_input
            statistics.add(down_input, input_error)
            errors += (input_error[:routed_count] @ down[expert].T).square().sum(0)
        rounded_downs = quantize_calibrated(batch, scheme, dtype)
        for expert, pair, (rounded_down,) in zip(experts, gate_up_pairs, rounded_downs, strict=True):
            errors += tokens.routed_part(expert, rounded_down.errors)
            by_expert.append((*pair, *rounded_down.weights))

    weights = [weight for projection in zip(*by_expert, strict=True) for weight in projection]
    return Rounded(weights, errors, tokens.x.new_zeros(0))


def _routing_of_call(
    num_experts: int, x: Tensor, expert_ids: Tensor | None = None, routing_weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return one call's tokens, each token's expert ids, and their routing weights."""
    if expert_ids is not None and routing_weights is not None:
        return x, expert_ids, routing_weights.float()
    # Llama 4 gives each expert a copy of every token, scaled to zero unless it is routed there.
    (rows,) = torch.where(x.any(-1))
    rows_per_expert = len(x) // num_experts
    return x[rows], (rows // rows_per_expert)[:, None], x.new_ones(len(rows), 1)
