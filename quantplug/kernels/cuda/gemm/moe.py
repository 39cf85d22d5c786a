"""The host side of a mixture-of-experts layer: sorts the routed tokens by expert, and launches one grouped GEMM.

A pair is a token and one of its top-k slots. The kernels count widths and strides in vectors of 8 values.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from quantplug.kernels.activations import FUSED_ACTIVATIONS
from quantplug.kernels.base import Prepared
from quantplug.kernels.cuda.gemm import SOURCES
from quantplug.kernels.cuda.gemm.launcher import MAX_GRID_Y, Launcher, make_problem
from quantplug.kernels.cuda.gemm.layout import Shape
from quantplug.kernels.cuda.gemm.prologue import InputQuantization, aligned, run_prologue
from quantplug.kernels.cuda.gemm.tile_choice import choose_stack_tile, stack_block_sizes, stack_block_tokens
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES
from quantplug.kernels.prologues import Gate, Rotated
from quantplug.packing import ceil_div, round_up
from quantplug.rotation import Rotation

_THREADS = 256
_COMBINING_THREADS = 64

_Dispatch = driver.structure(
    pointers="x expert_ids positions sources out token_scales sorted_scales",
    longs="x_stride",
    ints="x_width out_width slots",
)
# The kernels of csrc/routing.cu, each with a mirror of its argument struct.
_ARGUMENTS = {
    "sort_pairs": driver.structure(
        pointers="expert_ids positions blocks", ints="pairs experts block_tokens most_blocks"
    ),
    "dispatch": _Dispatch,
    "dispatch_reordered": _Dispatch,
    "gate": driver.structure(pointers="gate up out", ints="stride width vectors activation"),
    "combine": driver.structure(pointers="rows positions expert_ids weights y", ints="slots width experts"),
}


class Routing:
    """Moves one batch's rows into and out of the order of their experts, with no host sync.

    A sorted tensor has `block_tokens` spare rows, so that no block reads past its end.
    """

    def __init__(self, expert_ids: Tensor, experts: int, block_tokens: int, dtype: torch.dtype, gpu: Gpu) -> None:
        """Launch the sort. It finds each pair's position, and cuts each expert's pairs into `blocks`."""
        self.block_tokens = block_tokens
        self._ids = expert_ids.int().contiguous()
        self._functions = load_routing(dtype, gpu, expert_ids.device.index)
        self._experts = experts
        self._gpu = gpu
        self._pairs = expert_ids.numel()
        # At worst, the last block of every expert holds only one pair.
        self.most_blocks = (self._pairs + (block_tokens - 1) * min(experts, self._pairs)) // block_tokens
        self.blocks = self._ids.new_empty(self.most_blocks, 4)  # Each row is a `TokenBlock` of csrc/layout.cuh.
        self._positions = self._ids.new_empty(self._pairs)
        threads = min(round_up(max(experts, self._pairs), 32), 1024)
        numbers = self._pairs, experts, block_tokens, self.most_blocks
        self._launch("sort_pairs", (1, 1), threads, (self._ids, self._positions, self.blocks), numbers)

    def dispatch(
        self, x: Tensor, token_scales: Tensor | None, sources: Tensor | None, is_sorted: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return one row for each pair, sorted by expert, and the scales of those rows if `x` is quantized.

        `x` has a row for each token, or if `is_sorted` for each pair. With `sources`, each row is also gathered into
        its expert's order of columns.
        """
        if is_sorted and sources is None:
            return x, token_scales
        slots = 0 if is_sorted else self._pairs // len(x)
        x = aligned(x)
        out_columns = x.shape[1] if sources is None else sources.shape[1]
        out = x.new_empty(self._pairs + self.block_tokens, out_columns)
        sorted_scales = None if token_scales is None else token_scales.new_empty(len(out))
        tensors = x, self._ids, self._positions, sources, out, token_scales, sorted_scales
        numbers = x.stride(0) // 8, x.shape[1] // 8, out_columns // 8, slots
        if sources is None:
            threads = min(round_up(out_columns // 8, 32), 1024)
            self._launch("dispatch", (len(x), 1), threads, tensors, numbers)
        else:
            shared_bytes = 2 * x.shape[1] + 16  # one row of `x`, and a vector of zeros for the padding
            self._launch("dispatch_reordered", (self._pairs, 1), _THREADS, tensors, numbers, shared_bytes)
        return out, sorted_scales

    def gate(self, gate: Tensor, step: Gate) -> Tensor:
        """Return `step(gate)`, for sorted rows."""
        out = gate.new_empty(gate.shape)
        width = gate.shape[1] // 8
        vectors = self._pairs * width
        numbers = gate.stride(0) // 8, width, vectors, FUSED_ACTIVATIONS.index(step.activation)
        self._launch("gate", (ceil_div(vectors, _THREADS), 1), _THREADS, (gate, step.up, out), numbers)
        return out

    def combine(self, sorted_rows: Tensor, routing_weights: Tensor | None, slots: int) -> Tensor:
        """Put sorted rows back in the order of the pairs, and return the weighted sum of each run of `slots` rows."""
        return combine(
            sorted_rows, self._ids.view(-1, slots), self._positions, routing_weights, self._experts, self._gpu
        )

    def _launch(
        self,
        name: str,
        grid: tuple[int, int],
        threads: int,
        tensors: tuple[Tensor | None, ...],
        numbers: tuple[int, ...],
        shared_bytes: int = 0,
    ) -> None:
        """Launch a routing kernel. `tensors` and then `numbers` fill its struct, in order."""
        arguments = _ARGUMENTS[name](*driver.addresses(*tensors), *numbers)
        self._functions[name].launch(grid, threads, shared_bytes, ctypes.addressof(arguments))


def combine(
    rows: Tensor, expert_ids: Tensor, positions: Tensor | None, routing_weights: Tensor | None, experts: int, gpu: Gpu
) -> Tensor:
    """Return the weighted sum of each token's rows. `expert_ids` is contiguous int32, `[tokens, slots]`.

    `positions` has each pair's row, or -1. Without it the rows are in the order of the pairs, and a pair counts only if
    its id is that of one of the `experts`.
    """
    tokens, slots = expert_ids.shape
    y = rows.new_empty(tokens, rows.shape[1])
    width = rows.shape[1] // 8
    if routing_weights is not None:
        routing_weights = routing_weights.float().contiguous()
    addresses = driver.addresses(rows, positions, expert_ids, routing_weights, y)
    arguments = _ARGUMENTS["combine"](*addresses, slots, width, experts)
    function = load_routing(rows.dtype, gpu, rows.device.index)["combine"]
    function.launch((tokens, ceil_div(width, _COMBINING_THREADS)), _COMBINING_THREADS, 0, ctypes.addressof(arguments))
    return y


class GroupedGemm:
    """Multiplies every routed token by its expert in one launch. It holds no weights, so like stacks share it."""

    def __init__(self, shape: Shape, experts: int, gpu: Gpu, device_index: int, limit: float | None = None) -> None:
        """Compile a tile for each block size, and the routing kernels. `limit` is `ActivationQuant.limit`."""
        self.shape = shape
        self.experts = experts
        self.gpu = gpu
        self._quantization = InputQuantization.of(shape, limit)
        tiles = {tokens: choose_stack_tile(shape, tokens, gpu) for tokens in stack_block_sizes(shape, gpu)}
        self.launchers = {tokens: Launcher(tile, shape, gpu, device_index) for tokens, tile in tiles.items()}
        load_routing(shape.encoding.activation_dtype, gpu, device_index)

    def load_rotation(self, stack: Prepared) -> None:
        """Compile the rotating prologue by running it, alone and after each gate activation."""
        assert stack.rotation
        x = stack.tensors["qweight"].new_zeros(1, stack.spec.input_width, dtype=stack.spec.activation_dtype)
        for gate in (None, *(Gate(x, activation) for activation in FUSED_ACTIVATIONS)):
            run_prologue(x, Rotated(stack.rotation, gate), None, None, self.gpu)

    def route(self, expert_ids: Tensor) -> Routing:
        """Choose the block size for this batch, and sort its pairs by expert."""
        block_tokens = stack_block_tokens(expert_ids.numel(), self.experts, list(self.launchers))
        return Routing(expert_ids, self.experts, block_tokens, self.shape.encoding.activation_dtype, self.gpu)

    def __call__(
        self,
        x: Tensor,
        stack: Prepared,
        routing: Routing,
        bias: Tensor | None = None,
        gate: Gate | None = None,
        rotation: Rotation | None = None,
    ) -> Tensor:
        """Apply any `gate` and `rotation` to `x`, multiply, and return a row for each pair, sorted by expert.

        `x` has a row for each token. With a `gate` it is the gate projection's result, and so is sorted already.
        `bias` is `[experts, out]`.
        """
        sources = stack.tensors.get("gather")
        is_sorted = gate is not None
        token_scales = None
        if rotation:
            x, _ = run_prologue(x, Rotated(rotation, gate), None, None, self.gpu)
            gate = None  # The prologue has applied it.
        if self._quantization and sources is None:  # With no gather, a token is quantized once for all its experts.
            x, token_scales = run_prologue(x, gate, None, self._quantization, self.gpu)
        elif gate:
            x = routing.gate(x, gate)
        x, token_scales = routing.dispatch(x, token_scales, sources, is_sorted)
        if self._quantization and sources is not None:
            x, token_scales = run_prologue(x, None, None, self._quantization, self.gpu)
        y = x.new_empty(len(x), self.shape.rows, dtype=self.shape.encoding.activation_dtype)
        bias = None if bias is None else bias.contiguous()
        problem = make_problem(
            self.shape, x, stack.tensors, y, bias=bias, token_scales=token_scales, blocks=routing.blocks
        )
        launcher = self.launchers[routing.block_tokens]
        blocks = routing.most_blocks
        if blocks <= MAX_GRID_Y:
            launcher(problem, blocks * routing.block_tokens)
        else:
            launcher.launch_in_pieces(problem, blocks)
        return y


def build_routing(dtype: torch.dtype, gpu: Gpu) -> bytes:
    """Compile the routing kernels, and return their cubin."""
    return jit.build(SOURCES / "routing.cu", {"ACTIVATION_TYPE": CUDA_TYPES[dtype]}, gpu.architecture)


@cache
def load_routing(dtype: torch.dtype, gpu: Gpu, device_index: int) -> dict[str, driver.Function]:
    """Return the routing kernels by name, loaded on the device."""
    cubin = build_routing(dtype, gpu)
    shared_bytes = dict.fromkeys(_ARGUMENTS, 16) | {"dispatch_reordered": gpu.shared_bytes_of_block()}
    return {
        name: driver.Function(cubin, name, device_index, size, overlap=gpu.overlaps_launches)
        for name, size in shared_bytes.items()
    }
