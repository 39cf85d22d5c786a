"""The host side of a mixture-of-experts layer: sorts the routed tokens by expert, and launches one grouped GEMM."""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantplug.kernels.base import GATES, Gate, Prepared, Rotated
from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.launcher import Launcher, problem_of
from quantplug.kernels.cuda.layout import CUDA_TYPES, Shape
from quantplug.kernels.cuda.prologue import Quantizing, aligned, run_prologue
from quantplug.kernels.cuda.tiles import choose_stack_tile, stack_block_sizes, stack_block_tokens
from quantplug.packing import ceil_div, round_up
from quantplug.rotation import Rotation

_THREADS, _COPYING_THREADS = 256, 64

# The kernels of csrc/routing.cu, and their structs.
_ARGUMENTS = {
    "sort_pairs": driver.structure("expert_ids positions blocks", ints="pairs experts block_tokens most_blocks"),
    "dispatch": driver.structure(
        "x expert_ids positions sources out token_scales sorted_scales", "x_stride", "x_width out_width slots"
    ),
    "gate": driver.structure("gate up out", ints="stride width vectors activation"),
    "combine": driver.structure("sorted positions weights y", ints="slots width"),
}


class Routing:
    """Moves rows into and out of the order of their experts, with no host sync.

    A sorted tensor has `block_tokens` spare rows, so that no block reads past its end.
    """

    def __init__(self, expert_ids: Tensor, experts: int, block_tokens: int, dtype: torch.dtype, gpu: Gpu) -> None:
        self._ids, self._functions = expert_ids.int().contiguous(), load_routing(dtype, gpu, expert_ids.device.index)
        self.block_tokens, self._pairs = block_tokens, expert_ids.numel()
        most_blocks = (self._pairs + (block_tokens - 1) * min(experts, self._pairs)) // block_tokens
        self.blocks, self._positions = self._ids.new_empty(most_blocks, 4), self._ids.new_empty(self._pairs)
        threads = min(round_up(max(experts, self._pairs), 32), 1024)
        numbers = self._pairs, experts, block_tokens, most_blocks
        self._launch("sort_pairs", (1, 1), threads, (self._ids, self._positions, self.blocks), numbers)

    def dispatch(
        self, x: Tensor, token_scales: Tensor | None, sources: Tensor | None, is_sorted: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Sorted rows and their scales. With `sources`, each row is in its expert's order of columns."""
        if is_sorted and sources is None:
            return x, token_scales
        x, slots = aligned(x), 0 if is_sorted else self._pairs // len(x)
        out = x.new_empty(self._pairs + self.block_tokens, x.shape[1] if sources is None else sources.shape[1])
        sorted_scales = None if token_scales is None else token_scales.new_empty(len(out))
        tensors = x, self._ids, self._positions, sources, out, token_scales, sorted_scales
        numbers = x.stride(0) // 8, x.shape[1] // 8, out.shape[1] // 8, slots
        shared_bytes = 0 if sources is None else 2 * x.shape[1] + 16
        self._launch(
            "dispatch",
            (self._pairs, 1),
            _COPYING_THREADS if sources is None else _THREADS,
            tensors,
            numbers,
            shared_bytes,
        )
        return out, sorted_scales

    def gate(self, gate: Tensor, step: Gate) -> Tensor:
        out, width = gate.new_empty(gate.shape), gate.shape[1] // 8
        numbers = gate.stride(0) // 8, width, self._pairs * width, GATES.index(step.activation)
        self._launch("gate", (ceil_div(self._pairs * width, _THREADS), 1), _THREADS, (gate, step.up, out), numbers)
        return out

    def combine(self, sorted_rows: Tensor, weights: Tensor | None, slots: int) -> Tensor:
        """Back in the pairs' own order, with each run of `slots` summed."""
        y, width = sorted_rows.new_empty(self._pairs // slots, sorted_rows.shape[1]), sorted_rows.shape[1] // 8
        tensors = sorted_rows, self._positions, None if weights is None else weights.float().contiguous(), y
        self._launch("combine", (len(y), ceil_div(width, 64)), 64, tensors, (slots, width))
        return y

    def _launch(
        self, name: str, grid: tuple[int, int], threads: int, tensors: Any, numbers: Any, shared_bytes: int = 0
    ) -> None:
        arguments = _ARGUMENTS[name](*driver.addresses(*tensors), *numbers)
        self._functions[name].launch(grid, threads, shared_bytes, ctypes.addressof(arguments))


class GroupedGemm:
    """One launch multiplies every routed token by its expert. Holds no weights, so stacks of one shape share one."""

    def __init__(self, shape: Shape, experts: int, gpu: Gpu, device_index: int, limit: float | None = None) -> None:
        """As `Gemm`'s."""
        self.shape, self.experts, self.gpu = shape, experts, gpu
        self._quantizing = Quantizing.of(shape, limit)
        tiles = {tokens: choose_stack_tile(shape, tokens, gpu) for tokens in stack_block_sizes(gpu, shape.encoding)}
        self.kernels = {tokens: Launcher(tile, shape, gpu, device_index) for tokens, tile in tiles.items()}
        load_routing(shape.encoding.activation_dtype, gpu, device_index)

    def load_rotation(self, stack: Prepared) -> None:
        """Compiles the prologues that rotate, alone and after any gate."""
        assert stack.rotation
        x = stack.tensors["qweight"].new_zeros(1, stack.spec.input_width, dtype=stack.spec.activation_dtype)
        for gate in (None, *(Gate(x, activation) for activation in GATES)):
            run_prologue(x, Rotated(stack.rotation, gate), None, None, self.gpu)

    def route(self, expert_ids: Tensor) -> Routing:
        block_tokens = stack_block_tokens(expert_ids.numel(), self.experts, list(self.kernels))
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
        """The result is sorted. With a `gate`, so is `x`. `bias` is `[experts, out]`."""
        sources, is_sorted, token_scales = stack.tensors.get("gather"), gate is not None, None
        if rotation:
            x, gate = run_prologue(x, Rotated(rotation, gate), None, None, self.gpu)[0], None
        if self._quantizing and sources is None:  # once for all of a token's experts
            x, token_scales = run_prologue(x, gate, None, self._quantizing, self.gpu)
        elif gate:
            x = routing.gate(x, gate)
        x, token_scales = routing.dispatch(x, token_scales, sources, is_sorted)
        if self._quantizing and sources is not None:
            x, token_scales = run_prologue(x, None, None, self._quantizing, self.gpu)
        y = x.new_empty(len(x), self.shape.rows, dtype=self.shape.encoding.activation_dtype)
        bias = None if bias is None else bias.contiguous()
        problem = problem_of(
            self.shape, x, stack.tensors, y, bias=bias, token_scales=token_scales, blocks=routing.blocks
        )
        self.kernels[routing.block_tokens](problem, len(routing.blocks) * routing.block_tokens)
        return y


def build_routing(dtype: torch.dtype, gpu: Gpu) -> bytes:
    return jit.build(jit.SOURCES / "routing.cu", {"ACTIVATION_TYPE": CUDA_TYPES[dtype]}, gpu.architecture)


@cache
def load_routing(dtype: torch.dtype, gpu: Gpu, device_index: int) -> dict[str, driver.Function]:
    cubin = build_routing(dtype, gpu)
    shared_bytes = dict.fromkeys(_ARGUMENTS, 16) | {"dispatch": gpu.shared_bytes_of_block()}
    return {
        name: driver.Function(cubin, name, device_index, size, overlap=gpu.overlaps_launches)
        for name, size in shared_bytes.items()
    }
