"""Runs a small batch through a layer's experts in three launches: two GEMMs, and the weighted sum.

Each GEMM's blocks find their own tokens in the expert ids, and the first GEMM applies the activation. moe.py, which
serves all other cases, sorts the tokens first and takes six launches. The two give the same bits.
"""

from collections.abc import Sequence

from torch import Tensor

from quantplug.kernels.activations import FUSED_ACTIVATIONS, GATES
from quantplug.kernels.base import Prepared
from quantplug.kernels.cuda.gemm.launcher import Launcher, make_problem
from quantplug.kernels.cuda.gemm.layout import Shape
from quantplug.kernels.cuda.gemm.moe import combine
from quantplug.kernels.cuda.gemm.prologue import aligned
from quantplug.kernels.cuda.gemm.tile_choice import choose_pair_tile
from quantplug.kernels.cuda.runtime.device import Gpu

_MOST_PAIRS = 32  # as in csrc/pairs.cuh. With more, the blocks' search takes longer than a sort.


class PairGemm:
    """Multiplies each pair of a token and a slot by its expert. It holds no weights, so like stacks share it."""

    def __init__(self, shape: Shape, experts: int, gpu: Gpu, device_index: int) -> None:
        """Compile the kernel with and without a gate, since a stack does not know its place in the layer."""
        self.shape = shape
        self.experts = experts
        self.gpu = gpu
        tiles = {gated: choose_pair_tile(shape, gpu, gated) for gated in (False, True)}
        self._launchers = {gated: Launcher(tile, shape, gpu, device_index) for gated, tile in tiles.items() if tile}

    def takes(self, pairs: int, activation: str | None) -> bool:
        """Return whether to serve a batch. With more pairs than experts, a sort would save blocks that do nothing."""
        return pairs <= min(self.experts, _MOST_PAIRS) and (activation in GATES) in self._launchers

    def __call__(
        self, x: Tensor, stack: Prepared, expert_ids: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        """Return a row for each pair, after any `activation`. The row of an id that names no expert is left unset.

        `x` has a row for each token, or for each pair. `expert_ids` and `bias` are contiguous. A call without an
        activation reads the ids before earlier launches have ended, so it must come right after one with it.
        """
        pairs = expert_ids.numel()
        gated = activation in GATES
        y = x.new_empty(pairs, self.shape.rows // 2 if gated else self.shape.rows)
        x = aligned(x)
        problem = make_problem(self.shape, x, stack.tensors, y, bias=bias, blocks=expert_ids)
        problem.tokens = pairs
        problem.slots = pairs // len(x)
        problem.activation = FUSED_ACTIVATIONS.index(activation) if activation else -1
        self._launchers[gated](problem, pairs)
        return y


def experts_by_pair(
    gemms: Sequence[PairGemm],
    x: Tensor,
    stacks: Sequence[Prepared],
    expert_ids: Tensor,
    routing_weights: Tensor | None,
    activation: str,
    biases: Sequence[Tensor],
) -> Tensor:
    """Compute `kernels.experts` for two stacks, whose `gemms` both take the batch."""
    first, down = gemms
    first_bias, down_bias = [bias.contiguous() for bias in biases] or (None, None)
    ids = expert_ids.int().contiguous()
    hidden = first(x, stacks[0], ids, first_bias, activation)
    outputs = down(hidden, stacks[1], ids, down_bias, None)
    return combine(outputs, ids, None, routing_weights, down.experts, down.gpu)
