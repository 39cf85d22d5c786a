"""The host side of a GEMM: builds the kernels of one shape ahead, then picks a tile and launches it on each call."""

import ctypes
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from quantplug.kernels.base import Prologue
from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.layout import TILE_ROWS, Encoding, Shape
from quantplug.kernels.cuda.prologue import Quantizing, aligned, gather, load_gather, run_prologue
from quantplug.kernels.cuda.tiles import BATCH_BOUNDS, MmaTile, Tile, WgmmaTile, choose_tile
from quantplug.kernels.cuda.tuning import tuned_tiles
from quantplug.kernels.cuda.unpacking import multiply_unpacked
from quantplug.packing import ceil_div, row_chunks
from quantplug.scheme import FP8

_UNPACK_WARPS = 4
_FP8_SCRATCH_BYTES = 1 << 27  # the most that is unpacked at once

# Mirrors `Problem` in csrc/layout.cuh.
_Problem = driver.structure(
    "codes groups x bias y sources blocks row_scales token_scales",
    "x_stride",
    "tokens rows columns steps row_tiles stored_tiles group_stride",
)

Tensors = Mapping[str, Tensor]  # of a `Prepared`


class Gemm:
    """Holds no weights, so all layers of one shape share one. With `shape.encoding.fp8_x`, it quantizes its input."""

    def __init__(self, shape: Shape, gpu: Gpu, device_index: int, batches: range, limit: float | None = None) -> None:
        """It is called with `batches` tokens only. `limit` is that of `ActivationQuant`."""
        self.shape, self.gpu, self.device_index = shape, gpu, device_index
        self._quantizing = Quantizing(shape.steps * STEP_COLUMNS, limit) if shape.encoding.fp8_x else None
        first, last = (min(bisect_left(BATCH_BOUNDS, batches[end]), len(BATCH_BOUNDS) - 1) for end in (0, -1))
        self.bounds, tuned = BATCH_BOUNDS[first : last + 1], tuned_tiles(shape, gpu)
        self.tiles = [tuned[tokens] if tokens in tuned else choose_tile(shape, tokens, gpu) for tokens in self.bounds]
        self._functions: dict[Tile | None, driver.Function] = {}
        self.load(self.tiles)
        if shape.gathers:
            load_gather(gpu, device_index)

    def load(self, tiles: Iterable[Tile | None]) -> None:
        encoding = self.shape.encoding
        needs_no_unpacking = encoding.fp8_x and encoding.is_row_major
        distinct = [tile for tile in dict.fromkeys(tiles) if tile or not needs_no_unpacking]
        with ThreadPoolExecutor() as pool:
            functions = pool.map(lambda tile: gemm_function(tile, encoding, self.gpu, self.device_index), distinct)
            self._functions.update(zip(distinct, functions, strict=True))

    def __call__(self, x: Tensor, tensors: Tensors, bias: Tensor | None, prologue: Prologue | None = None) -> Tensor:
        tile = self.tiles[min(bisect_left(self.bounds, x.shape[0]), len(self.bounds) - 1)]
        return self.run(tile, x, tensors, bias, prologue)

    def run(
        self, tile: Tile | None, x: Tensor, tensors: Tensors, bias: Tensor | None, prologue: Prologue | None = None
    ) -> Tensor:
        """Launches `tile`, which `load` has been given."""
        shape, function, dtype = self.shape, self._functions.get(tile), x.dtype
        gathers_itself = isinstance(tile, MmaTile) and tile.gathered_steps
        sources, token_scales = None if gathers_itself else tensors.get("gather"), None
        if prologue or self._quantizing:
            x, token_scales = run_prologue(x, prologue, sources, self._quantizing, self.gpu)
        elif sources is not None:
            x = gather(aligned(x), sources, self.gpu, function.shared_bytes if function else 0)
        else:
            x = aligned(x)
        bias = None if bias is None else bias.contiguous()
        if tile is None and token_scales is not None:
            y = self._multiply_by_library_in_fp8(x, token_scales, tensors)
            return y if bias is None else y.add_(bias)  # cuBLAS refuses a bias for some shapes, such as one long token
        y = x.new_empty(x.shape[0], shape.rows, dtype=dtype)
        problem = problem_of(shape, x, tensors, y, bias, token_scales)
        if tile is None or function is None:
            multiply_unpacked(x, bias, y, shape.steps * STEP_COLUMNS, partial(self._unpack, problem))
        else:
            launch_gemm(
                function, tile, shape, tile.grid(x.shape[0], shape.row_tiles, self.gpu), problem, self.device_index
            )
        return y

    def _multiply_by_library_in_fp8(self, x: Tensor, token_scales: Tensor, tensors: Tensors) -> Tensor:
        shape, width = self.shape, self.shape.steps * STEP_COLUMNS
        scales = _row_scales(tensors).view(torch.float32)[None]

        def multiply(weight: Tensor, scales: Tensor) -> Tensor:
            dtype = shape.encoding.activation_dtype
            return torch._scaled_mm(
                x.view(FP8), weight.T, token_scales[:, None], scales, out_dtype=dtype, use_fast_accum=True
            )

        if shape.encoding.is_row_major:
            y = multiply(tensors["qweight"].view(FP8).view(-1, width), scales)
        else:
            problem, results = problem_of(shape, x, tensors, x, None, None), []
            for rows in row_chunks(scales.shape[1], width, multiple=256, values=_FP8_SCRATCH_BYTES):
                self._unpack(problem, rows, scratch := x.new_empty(rows.stop - rows.start, width, dtype=FP8))
                results.append(multiply(scratch, scales[:, rows]))
            y = results[0] if len(results) == 1 else torch.cat(results, 1)
        return y[:, : shape.rows].contiguous()

    def _unpack(self, problem: ctypes.Structure, rows: slice, scratch: Tensor) -> None:
        """Leaves `problem` at the rows that follow."""
        tiles, problem.y = ceil_div(rows.stop - rows.start, TILE_ROWS), scratch.data_ptr()
        grid = tiles, ceil_div(self.shape.steps, _UNPACK_WARPS)
        self._functions[None].launch(grid, 32 * _UNPACK_WARPS, 0, ctypes.addressof(problem))
        encoding = self.shape.encoding
        problem.codes += tiles * encoding.code_tile_bytes * (self.shape.steps if encoding.is_row_major else 1)
        problem.groups += tiles * encoding.group_tile_bytes
        problem.row_scales += tiles * TILE_ROWS * 4


def problem_of(
    shape: Shape,
    x: Tensor,
    tensors: Tensors,
    y: Tensor,
    bias: Tensor | None,
    token_scales: Tensor | None,
    blocks: Tensor | None = None,
) -> ctypes.Structure:
    codes, groups, (tokens, columns) = tensors["qweight"], tensors["scales"], x.shape
    stored_tiles = codes.numel() // (shape.steps * shape.encoding.code_tile_bytes)
    shares_scales = groups.numel() == stored_tiles * shape.encoding.group_tile_bytes
    pointers = codes, groups, x, bias, y, tensors.get("gather"), blocks, _row_scales(tensors), token_scales
    return _Problem(
        *driver.addresses(*pointers),
        *(x.stride(0), tokens, shape.rows, columns, shape.steps, shape.row_tiles),
        *(stored_tiles, 0 if shares_scales else stored_tiles),
    )


def launch_gemm(
    function: driver.Function, tile: Tile, shape: Shape, grid: tuple[int, int], problem: ctypes.Structure, device: int
) -> None:
    maps, p = [], problem
    if isinstance(tile, WgmmaTile):  # only FP8 weights read the second
        maps = [driver.tensor_map(device, p.x, p.tokens, p.columns, p.x_stride, min(tile.tokens, p.tokens))] * 2
    if shape.encoding.is_row_major and tile.bulk:
        rows, pairs = p.stored_tiles * TILE_ROWS, shape.steps * STEP_COLUMNS // 2
        maps[1:] = [driver.tensor_map(device, p.codes, rows, pairs, pairs, tile.block_tiles * TILE_ROWS)]
    function.launch(grid, tile.threads, function.shared_bytes, ctypes.addressof(p), *[each.getPtr() for each in maps])


def build_gemm(tile: Tile | None, encoding: Encoding, gpu: Gpu) -> bytes:
    if tile is None:
        return jit.build(jit.SOURCES / "unpack.cu", encoding.defines() | {"WARPS": _UNPACK_WARPS}, gpu.architecture)
    return jit.build(jit.SOURCES / f"{tile.source}.cu", tile.defines(encoding), gpu.architecture)


@cache
def gemm_function(tile: Tile | None, encoding: Encoding, gpu: Gpu, device_index: int) -> driver.Function:
    cubin = build_gemm(tile, encoding, gpu)
    if tile is None:
        return driver.Function(cubin, "unpack", device_index)
    shared_bytes = tile.shared_bytes(encoding)
    return driver.Function(
        cubin, tile.source, device_index, shared_bytes, cluster=tile.split, overlap=gpu.overlaps_launches
    )


def _row_scales(tensors: Tensors) -> Tensor:
    """FP8 weights have no others."""
    return tensors.get("row_scales", tensors["scales"])
