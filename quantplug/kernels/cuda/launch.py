"""Runs one shape of layer at any batch size: builds its kernels ahead, then picks and launches one a call."""

import ctypes
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.choice import BATCH_BOUNDS, choose_tile
from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.layout import TILE_ROWS, Encoding
from quantplug.kernels.cuda.tiles import Gpu, Shape, Tile, WgmmaTile
from quantplug.kernels.cuda.tuning import tuned_tiles
from quantplug.packing import ceil_div, round_up, row_chunks

UNPACK_WARPS = 4
GATHER_THREADS = 512
GATHER_VECTORS = 4  # of 8 columns, a thread

_SOURCES = Path(__file__).parent / "csrc"
_SCRATCH_VALUES = 1 << 26  # the most that is unpacked at once for cuBLAS
_BOX_COLUMNS = 64
SHARES = 1
PAD = 0


class _Problem(ctypes.Structure):
    """Mirrors `Problem` in csrc/layout.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "groups", "x", "bias", "y")),
        ("x_stride", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("tokens", "rows", "columns", "steps", "row_tiles", "group_stride")),
    )


class _Gather(ctypes.Structure):
    """Mirrors `Gather` in csrc/gather.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "sources", "out")),
        ("x_stride", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("x_width", "out_width")),
    )


class Gemm:
    """Holds no weights, so all layers of one shape share one."""

    def __init__(self, shape: Shape, gathers: bool, gpu: Gpu, device_index: int) -> None:
        self.shape, self.gpu, self.device_index = shape, gpu, device_index
        self.bounds, tuned = BATCH_BOUNDS, tuned_tiles(shape, gpu)
        self.tiles = [tuned[tokens] if tokens in tuned else choose_tile(shape, tokens, gpu) for tokens in self.bounds]
        self._functions: dict[Tile | None, driver.Function] = {}
        self.load(self.tiles)
        if gathers:
            _gather_function(gpu, device_index)

    def load(self, tiles: Iterable[Tile | None]) -> None:
        distinct = list(dict.fromkeys(tiles))
        with ThreadPoolExecutor() as pool:
            functions = pool.map(
                lambda tile: _gemm_function(tile, self.shape.encoding, self.gpu, self.device_index), distinct
            )
            self._functions.update(zip(distinct, functions, strict=True))

    def __call__(self, x: Tensor, codes: Tensor, groups: Tensor, sources: Tensor | None, bias: Tensor | None) -> Tensor:
        tile = self.tiles[min(bisect_left(self.bounds, x.shape[0]), len(self.bounds) - 1)]
        return self.run(tile, self.arrange(x, sources), codes, groups, None if bias is None else bias.contiguous())

    def arrange(self, x: Tensor, sources: Tensor | None) -> Tensor:
        """`x` aligned, and in the weight's column order."""
        return _aligned(x) if sources is None else self._gather(_aligned(x), sources)

    def run(self, tile: Tile | None, x: Tensor, codes: Tensor, groups: Tensor, bias: Tensor | None) -> Tensor:
        """On a tile that is loaded, and an `x` that is arranged."""
        shape, function = self.shape, self._functions[tile]
        tokens, columns = x.shape
        y = x.new_empty(tokens, shape.rows)
        shares_scales = groups.numel() == shape.row_tiles * shape.encoding.group_tile_bytes
        problem = _Problem(
            *(None if tensor is None else tensor.data_ptr() for tensor in (codes, groups, x, bias, y)),
            *(x.stride(0), tokens, shape.rows, columns, shape.steps, shape.row_tiles),
            0 if shares_scales else shape.row_tiles,
        )
        if tile is None:
            self._unpack_and_multiply(function, problem, x, bias, y)
            return y
        arguments = [ctypes.addressof(problem)]
        if isinstance(tile, WgmmaTile):
            x_map = driver.tensor_map(x, tile.tokens, _BOX_COLUMNS)
            arguments.append(x_map.getPtr())
        grid = tile.grid(tokens, shape.row_tiles, self.gpu)
        function.launch(grid, tile.threads, tile.shared_bytes(shape.encoding), *arguments)
        return y

    def _unpack_and_multiply(
        self, unpack: driver.Function, problem: _Problem, x: Tensor, bias: Tensor | None, y: Tensor
    ) -> None:
        width = self.shape.steps * STEP_COLUMNS
        chunks = list(row_chunks(self.shape.rows, width, multiple=256, values=_SCRATCH_VALUES))
        scratch = x.new_empty(round_up(chunks[0].stop, TILE_ROWS), width)
        problem.y = scratch.data_ptr()
        for rows in chunks:
            tiles = ceil_div(rows.stop - rows.start, TILE_ROWS)
            grid = tiles, ceil_div(self.shape.steps, UNPACK_WARPS)
            unpack.launch(grid, 32 * UNPACK_WARPS, 0, ctypes.addressof(problem))
            problem.codes += tiles * self.shape.encoding.code_tile_bytes
            problem.groups += tiles * self.shape.encoding.group_tile_bytes
            dense = scratch[: rows.stop - rows.start, : x.shape[1]].T
            with _sums_in_float32():
                if bias is None:
                    torch.mm(x, dense, out=y[:, rows])
                else:
                    torch.addmm(bias[rows], x, dense, out=y[:, rows])

    def _gather(self, x: Tensor, sources: Tensor) -> Tensor:
        tokens, x_width, out_width = x.shape[0], x.shape[1] // 8, sources.numel() // 8
        out = x.new_empty(tokens, sources.numel())
        gather = _Gather(x.data_ptr(), sources.data_ptr(), out.data_ptr(), x.stride(0) // 8, x_width, out_width)
        shares = max(SHARES, ceil_div(out_width, GATHER_THREADS * GATHER_VECTORS))
        function = _gather_function(self.gpu, self.device_index)
        function.launch((tokens, shares), GATHER_THREADS, max(PAD, 16 * (x_width + 1)), ctypes.addressof(gather))
        return out


def build_gemm(tile: Tile | None, encoding: Encoding, gpu: Gpu) -> bytes:
    if tile is None:
        return jit.build(_SOURCES / "unpack.cu", encoding.defines() | {"WARPS": UNPACK_WARPS}, gpu.architecture)
    return jit.build(_SOURCES / f"{tile.source}.cu", tile.defines(encoding), gpu.architecture)


def build_gather(gpu: Gpu) -> bytes:
    return jit.build(
        _SOURCES / "gather.cu",
        {"THREADS": GATHER_THREADS, "VECTORS": GATHER_VECTORS, "ACTIVATION_TYPE": "Half"},
        gpu.architecture,
    )


@cache
def _gemm_function(tile: Tile | None, encoding: Encoding, gpu: Gpu, device_index: int) -> driver.Function:
    cubin = build_gemm(tile, encoding, gpu)
    if tile is None:
        return driver.Function(cubin, "unpack", device_index, shared_bytes=0, cluster=1, overlap=False)
    shared_bytes, overlap = tile.shared_bytes(encoding), gpu.capability >= (9, 0)
    return driver.Function(
        cubin, tile.source, device_index, shared_bytes=shared_bytes, cluster=tile.split, overlap=overlap
    )


@cache
def _gather_function(gpu: Gpu, device_index: int) -> driver.Function:
    shared_bytes, overlap = gpu.shared_bytes_of_block(), gpu.capability >= (9, 0)
    return driver.Function(
        build_gather(gpu), "gather", device_index, shared_bytes=shared_bytes, cluster=1, overlap=overlap
    )


def _aligned(x: Tensor) -> Tensor:
    """`x` in whole 16-byte vectors, as the kernels read it. Copies only if it must."""
    (tokens, columns), (row_stride, column_stride) = x.shape, x.stride()
    if column_stride == 1 and row_stride >= columns and not (columns % 8 or row_stride % 8 or x.data_ptr() % 16):
        return x
    padded = x.new_zeros(tokens, round_up(columns, 8))
    padded[:, :columns] = x
    return padded


@contextmanager
def _sums_in_float32() -> Iterator[None]:
    """By default cuBLAS may add its partial sums in 16 bits, where they can overflow."""
    options = torch.backends.cuda.matmul
    names = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    allowed = [name for name in names if getattr(options, name)]
    for name in allowed:
        setattr(options, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(options, name, True)
