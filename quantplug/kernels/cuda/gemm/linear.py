"""The host side of a GEMM: builds the kernels of one shape ahead, then picks a tile and launches it on each call.

`tensors` are a prepared weight's. `qweight` holds the codes, and `scales` the zero-points as well as the scales. If the
columns are reordered, as with act-order, the entry "gather" holds `sources`: the column of `x` for each stored column.
"""

import ctypes
from bisect import bisect_left
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from quantplug.kernels.base import FastPath, PendingMatmul, Prepared
from quantplug.kernels.cuda.gemm.columns import STEP_COLUMNS
from quantplug.kernels.cuda.gemm.launcher import UNPACK_WARPS, Launcher, Tensors, gemm_function, make_problem
from quantplug.kernels.cuda.gemm.layout import TILE_ROWS, Shape
from quantplug.kernels.cuda.gemm.prologue import InputQuantization, aligned, gather, load_gather, run_prologue
from quantplug.kernels.cuda.gemm.tile_choice import BATCH_BOUNDS, choose_tile
from quantplug.kernels.cuda.gemm.tiles import Tile
from quantplug.kernels.cuda.gemm.tuning import tuned_tiles
from quantplug.kernels.cuda.gemm.unpacking import multiply_unpacked
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.kernels.prologues import Prologue, Rotated, Step
from quantplug.packing import ceil_div, row_chunks
from quantplug.rotation import Rotation
from quantplug.scheme import FP8

_FP8_SCRATCH_BYTES = 1 << 27  # the most of a weight that is unpacked to FP8 at once


class Gemm:
    """The compiled kernels for one layer shape. It holds no weights, so all layers of that shape share it.

    If `shape.encoding.quantized_x` is set, it quantizes its input. A tile or a launcher of None stands for cuBLAS.
    """

    def __init__(self, shape: Shape, gpu: Gpu, device_index: int, batches: range, limit: float | None = None) -> None:
        """Choose and compile the tiles for the batch sizes in `batches`. `limit` is `ActivationQuant.limit`."""
        self.shape = shape
        self.gpu = gpu
        self.device_index = device_index
        self._quantization = InputQuantization.of(shape, limit)
        self.bounds = _bounds_covering(batches)
        tuned = {} if gpu.batch_invariant else tuned_tiles(shape, gpu)
        self.tiles = [tuned[tokens] if tokens in tuned else choose_tile(shape, tokens, gpu) for tokens in self.bounds]
        self._launchers: dict[Tile | None, Launcher | None] = {}
        self.load(self.tiles)
        # The last tile appears twice, because it also serves the batches beyond the last bound.
        self._by_bound = [self._launchers[tile] for tile in (*self.tiles, self.tiles[-1])]
        if shape.gathers:
            load_gather(gpu, device_index)

    def load(self, tiles: Iterable[Tile | None]) -> None:
        """Compile and load the kernels of these tiles, in parallel."""
        distinct = list(dict.fromkeys(tiles))
        with ThreadPoolExecutor() as pool:
            self._launchers.update(zip(distinct, pool.map(self._load, distinct), strict=True))

    def load_rotation(self, prepared: Prepared) -> None:
        """Compile the rotating prologue by running it, both for tiles that gather `x` themselves and for the rest."""
        assert prepared.rotation
        x = prepared.tensors["qweight"].new_zeros(1, prepared.spec.input_width, dtype=prepared.spec.activation_dtype)
        for gathers in {bool(launcher and launcher.gathers) for launcher in self._by_bound}:
            early_sources = None if gathers else prepared.tensors.get("gather")
            run_prologue(x, Rotated(prepared.rotation), early_sources, self._quantization, self.gpu)

    def __call__(self, x: Tensor, tensors: Tensors, bias: Tensor | None, prologue: Prologue | None = None) -> Tensor:
        """Return `prologue(x) @ weight.T + bias`, on the tile for this batch size."""
        launcher = self._by_bound[bisect_left(self.bounds, x.shape[0])]
        return self._run(launcher, x, tensors, bias, prologue)

    def run(self, tile: Tile | None, x: Tensor, tensors: Tensors, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias` on the given tile, which must have been passed to `load`."""
        return self._run(self._launchers[tile], x, tensors, bias, None)

    def run_step(
        self, step: Step, x: Tensor, tensors: Tensors, rotation: Rotation | None
    ) -> tuple[Tensor, PendingMatmul | None]:
        """Return `step(x)`, and the rest of its matmul if the GEMM reads a copy of that. One launch writes both."""
        launcher = self._by_bound[bisect_left(self.bounds, x.shape[0])]
        early_sources = _early_sources(launcher, tensors)
        if not (rotation or self._quantization or early_sources is not None):
            return self.run_step_alone(step, x), None
        with torch.inference_mode(False):  # so that it has a version counter
            result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        prologue = Rotated(rotation, step) if rotation else step
        copy, token_scales = run_prologue(x, prologue, early_sources, self._quantization, self.gpu, step_out=result)
        return result, partial(self._multiply, launcher, copy, token_scales, tensors)

    def run_step_alone(self, step: Step, x: Tensor) -> Tensor:
        """Return `step(x)`, from a launch that lets the GEMM fetch its weights meanwhile."""
        padded, _ = run_prologue(x, step, None, None, self.gpu)
        return padded[:, : x.shape[1]]

    def fast_path(self, x: Tensor, tensors: Tensors) -> FastPath | None:
        """Return a pre-bound launch if the call needs only one launch, or else None. `x` must need no quantizing."""
        rows = x.view(-1, x.shape[-1])
        launcher = self._by_bound[bisect_left(self.bounds, len(rows))]
        if launcher is None or "gather" in tensors or aligned(rows) is not rows:
            return None
        template = make_problem(self.shape, rows, tensors, y=rows)  # Each call replaces the address of `y`.
        return launcher.fast_path(template, list(tensors), out_shape=(*x.shape[:-1], self.shape.rows))

    def _load(self, tile: Tile | None) -> Launcher | None:
        """Return the tile's launcher. For cuBLAS, load the unpacking kernel if it is needed, and return None."""
        if tile is not None:
            return Launcher(tile, self.shape, self.gpu, self.device_index)
        encoding = self.shape.encoding
        cublas_reads_codes = encoding.quantized_x and encoding.is_row_major
        if not cublas_reads_codes:
            self._unpacker = gemm_function(None, encoding, self.gpu, self.device_index)
        return None

    def _run(
        self, launcher: Launcher | None, x: Tensor, tensors: Tensors, bias: Tensor | None, prologue: Prologue | None
    ) -> Tensor:
        """Bring `x` into the form that the GEMM reads, and multiply with `launcher` or with cuBLAS."""
        early_sources = _early_sources(launcher, tensors)
        token_scales = None
        if prologue or self._quantization:
            x, token_scales = run_prologue(x, prologue, early_sources, self._quantization, self.gpu)
        elif early_sources is not None:
            x = gather(aligned(x), early_sources, self.gpu, launcher.function.shared_bytes if launcher else 0)
        else:
            x = aligned(x)
        return self._multiply(launcher, x, token_scales, tensors, bias)

    def _multiply(
        self, launcher: Launcher | None, x: Tensor, token_scales: Tensor | None, tensors: Tensors, bias: Tensor | None
    ) -> Tensor:
        """Multiply an `x` that has the form which the GEMM reads, with `launcher` or with cuBLAS."""
        shape = self.shape
        bias = None if bias is None else bias.contiguous()
        if launcher is None and token_scales is not None:
            y = self._cublas_fp8_matmul(x, token_scales, tensors)
            return y if bias is None else y.add_(bias)  # cuBLAS refuses a bias for some shapes, such as one long token.
        tokens = x.shape[0]
        y = x.new_empty(tokens, shape.rows, dtype=shape.encoding.activation_dtype)
        problem = make_problem(
            shape, x, tensors, y, bias=bias, sources=tensors.get("gather"), token_scales=token_scales
        )
        if launcher:
            launcher(problem, tokens)
        else:
            multiply_unpacked(x, bias, y, shape.steps * STEP_COLUMNS, partial(self._unpack, problem))
        return y

    def _cublas_fp8_matmul(self, x: Tensor, token_scales: Tensor, tensors: Tensors) -> Tensor:
        """Multiply FP8 activations with `torch._scaled_mm`. Other codes than FP8 are unpacked to FP8 in chunks."""
        shape = self.shape
        width = shape.steps * STEP_COLUMNS
        scales = tensors.get("row_scales", tensors["scales"]).view(torch.float32)[None]
        if shape.encoding.has_global_scales:
            scales = scales * tensors["global_scales"]

        def multiply(weight: Tensor, scales: Tensor) -> Tensor:
            dtype = shape.encoding.activation_dtype
            return torch._scaled_mm(
                x.view(FP8), weight.T, token_scales[:, None], scales, out_dtype=dtype, use_fast_accum=True
            )

        if shape.encoding.is_row_major:
            y = multiply(tensors["qweight"].view(FP8).view(-1, width), scales)
        else:
            problem = make_problem(shape, x, tensors, y=x)  # `_unpack` replaces the address of `y`.
            results = []
            for rows in row_chunks(scales.shape[1], width, multiple=256, values=_FP8_SCRATCH_BYTES):
                scratch = x.new_empty(rows.stop - rows.start, width, dtype=FP8)
                self._unpack(problem, rows, scratch)
                results.append(multiply(scratch, scales[:, rows]))
            y = results[0] if len(results) == 1 else torch.cat(results, 1)
        return y[:, : shape.rows].contiguous()

    def _unpack(self, problem: ctypes.Structure, rows: slice, scratch: Tensor) -> None:
        """Unpack the next chunk of rows into `scratch`, and advance the addresses in `problem` past that chunk."""
        row_tiles = ceil_div(rows.stop - rows.start, TILE_ROWS)
        problem.y = scratch.data_ptr()
        grid = row_tiles, ceil_div(self.shape.steps, UNPACK_WARPS)
        self._unpacker.launch(grid, 32 * UNPACK_WARPS, 0, ctypes.addressof(problem))
        encoding = self.shape.encoding
        problem.codes += row_tiles * encoding.code_tile_bytes * (self.shape.steps if encoding.is_row_major else 1)
        problem.groups += row_tiles * encoding.group_tile_bytes
        problem.row_scales += row_tiles * TILE_ROWS * 4
        if encoding.has_global_scales:
            problem.global_scales += row_tiles * TILE_ROWS * 4


def _early_sources(launcher: Launcher | None, tensors: Tensors) -> Tensor | None:
    """Return the sources for a gather ahead of the GEMM, or None if there are none or the GEMM gathers by itself."""
    return None if launcher and launcher.gathers else tensors.get("gather")


def _bounds_covering(batches: range) -> tuple[int, ...]:
    """Return the run of `BATCH_BOUNDS` whose tiles serve these batch sizes."""
    first = min(bisect_left(BATCH_BOUNDS, batches[0]), len(BATCH_BOUNDS) - 1)
    last = min(bisect_left(BATCH_BOUNDS, batches[-1]), len(BATCH_BOUNDS) - 1)
    return BATCH_BOUNDS[first : last + 1]
