"""The host side of a GEMM: builds the kernels of one shape ahead, then picks a tile and launches it on each call."""

import ctypes
from bisect import bisect_left
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from quantplug.kernels.base import Prepared, Prologue, Rotated, Shortcut
from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.launcher import UNPACK_WARPS, Launcher, Tensors, gemm_function, problem_of
from quantplug.kernels.cuda.layout import TILE_ROWS, Shape
from quantplug.kernels.cuda.prologue import Quantizing, aligned, gather, load_gather, run_prologue
from quantplug.kernels.cuda.tiles import BATCH_BOUNDS, Tile, choose_tile
from quantplug.kernels.cuda.tuning import tuned_tiles
from quantplug.kernels.cuda.unpacking import multiply_unpacked
from quantplug.packing import ceil_div, row_chunks
from quantplug.scheme import FP8

_FP8_SCRATCH_BYTES = 1 << 27  # the most that is unpacked at once


class Gemm:
    """Holds no weights, so all layers of one shape share one. With `shape.encoding.fp8_x`, it quantizes its input."""

    def __init__(self, shape: Shape, gpu: Gpu, device_index: int, batches: range, limit: float | None = None) -> None:
        """It is called with `batches` tokens only. `limit` is that of `ActivationQuant`."""
        self.shape, self.gpu, self.device_index = shape, gpu, device_index
        self._quantizing = Quantizing.of(shape, limit)
        first, last = (min(bisect_left(BATCH_BOUNDS, batches[end]), len(BATCH_BOUNDS) - 1) for end in (0, -1))
        self.bounds, tuned = BATCH_BOUNDS[first : last + 1], {} if gpu.batch_invariant else tuned_tiles(shape, gpu)
        self.tiles = [tuned[tokens] if tokens in tuned else choose_tile(shape, tokens, gpu) for tokens in self.bounds]
        self._launchers: dict[Tile | None, Launcher | None] = {}
        self.load(self.tiles)
        self._by_bound = [self._launchers[tile] for tile in (*self.tiles, self.tiles[-1])]
        if shape.gathers:
            load_gather(gpu, device_index)

    def load(self, tiles: Iterable[Tile | None]) -> None:
        distinct = list(dict.fromkeys(tiles))
        with ThreadPoolExecutor() as pool:
            self._launchers.update(zip(distinct, pool.map(self._load, distinct), strict=True))

    def load_rotation(self, prepared: Prepared) -> None:
        """Compiles the prologues that rotate: some tiles put the columns in order themselves, and others do not."""
        assert prepared.rotation
        x = prepared.tensors["qweight"].new_zeros(1, prepared.spec.input_width, dtype=prepared.spec.activation_dtype)
        for gathers in {bool(launcher and launcher.gathers) for launcher in self._by_bound}:
            sources = None if gathers else prepared.tensors.get("gather")
            run_prologue(x, Rotated(prepared.rotation), sources, self._quantizing, self.gpu)

    def __call__(self, x: Tensor, tensors: Tensors, bias: Tensor | None, prologue: Prologue | None = None) -> Tensor:
        return self._run(self._by_bound[bisect_left(self.bounds, x.shape[0])], x, tensors, bias, prologue)

    def run(self, tile: Tile | None, x: Tensor, tensors: Tensors, bias: Tensor | None) -> Tensor:
        """Launches `tile`, which `load` has been given."""
        return self._run(self._launchers[tile], x, tensors, bias, None)

    def shortcut(self, x: Tensor, tensors: Tensors) -> Shortcut | None:
        """See `Kernel.shortcut`. Not for FP8 activations. There is one where a call is a single launch."""
        rows = x.view(-1, x.shape[-1])
        launcher = self._by_bound[bisect_left(self.bounds, len(rows))]
        if launcher is None or "gather" in tensors or aligned(rows) is not rows:
            return None
        return launcher.shortcut(problem_of(self.shape, rows, tensors, rows), (*x.shape[:-1], self.shape.rows))

    def _load(self, tile: Tile | None) -> Launcher | None:
        encoding = self.shape.encoding
        if tile is None and not (encoding.fp8_x and encoding.is_row_major):
            self._unpacker = gemm_function(None, encoding, self.gpu, self.device_index)
        return None if tile is None else Launcher(tile, self.shape, self.gpu, self.device_index)

    def _run(
        self, launcher: Launcher | None, x: Tensor, tensors: Tensors, bias: Tensor | None, prologue: Prologue | None
    ) -> Tensor:
        shape, dtype, order, token_scales = self.shape, x.dtype, tensors.get("gather"), None
        sources = None if launcher and launcher.gathers else order
        if prologue or self._quantizing:
            x, token_scales = run_prologue(x, prologue, sources, self._quantizing, self.gpu)
        elif sources is not None:
            x = gather(aligned(x), sources, self.gpu, launcher.function.shared_bytes if launcher else 0)
        else:
            x = aligned(x)
        bias = None if bias is None else bias.contiguous()
        if launcher is None and token_scales is not None:
            y = self._multiply_by_library_in_fp8(x, token_scales, tensors)
            return y if bias is None else y.add_(bias)  # cuBLAS refuses a bias for some shapes, such as one long token
        tokens = x.shape[0]
        y = x.new_empty(tokens, shape.rows, dtype=dtype)
        problem = problem_of(shape, x, tensors, y, bias=bias, sources=order, token_scales=token_scales)
        if launcher:
            launcher(problem, tokens)
        else:
            multiply_unpacked(x, bias, y, shape.steps * STEP_COLUMNS, partial(self._unpack, problem))
        return y

    def _multiply_by_library_in_fp8(self, x: Tensor, token_scales: Tensor, tensors: Tensors) -> Tensor:
        shape, width = self.shape, self.shape.steps * STEP_COLUMNS
        scales = tensors.get("row_scales", tensors["scales"]).view(torch.float32)[None]
        scales = scales * tensors["global_scales"] if shape.encoding.has_global_scales else scales

        def multiply(weight: Tensor, scales: Tensor) -> Tensor:
            dtype = shape.encoding.activation_dtype
            return torch._scaled_mm(
                x.view(FP8), weight.T, token_scales[:, None], scales, out_dtype=dtype, use_fast_accum=True
            )

        if shape.encoding.is_row_major:
            y = multiply(tensors["qweight"].view(FP8).view(-1, width), scales)
        else:
            problem, results = problem_of(shape, x, tensors, x), []
            for rows in row_chunks(scales.shape[1], width, multiple=256, values=_FP8_SCRATCH_BYTES):
                self._unpack(problem, rows, scratch := x.new_empty(rows.stop - rows.start, width, dtype=FP8))
                results.append(multiply(scratch, scales[:, rows]))
            y = results[0] if len(results) == 1 else torch.cat(results, 1)
        return y[:, : shape.rows].contiguous()

    def _unpack(self, problem: ctypes.Structure, rows: slice, scratch: Tensor) -> None:
        """Leaves `problem` at the rows that follow."""
        tiles, problem.y = ceil_div(rows.stop - rows.start, TILE_ROWS), scratch.data_ptr()
        grid = tiles, ceil_div(self.shape.steps, UNPACK_WARPS)
        self._unpacker.launch(grid, 32 * UNPACK_WARPS, 0, ctypes.addressof(problem))
        encoding = self.shape.encoding
        problem.codes += tiles * encoding.code_tile_bytes * (self.shape.steps if encoding.is_row_major else 1)
        problem.groups += tiles * encoding.group_tile_bytes
        problem.row_scales += tiles * TILE_ROWS * 4
        if encoding.has_global_scales:
            problem.global_scales += tiles * TILE_ROWS * 4
