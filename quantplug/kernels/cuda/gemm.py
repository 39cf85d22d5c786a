"""The host side of a GEMM: builds the kernels of one shape ahead, then picks a tile and launches it on each call."""

import ctypes
from bisect import bisect_left
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.layout import TILE_ROWS, Encoding, Shape
from quantplug.kernels.cuda.tiles import BATCH_BOUNDS, MmaTile, Tile, WgmmaTile, choose_tile
from quantplug.kernels.cuda.tuning import tuned_tiles
from quantplug.kernels.cuda.unpacking import multiply_unpacked
from quantplug.packing import ceil_div, round_up

_UNPACK_WARPS = 4
_BOX_COLUMNS = 64
_GATHER_THREADS = 512
_GATHER_VECTORS = 4  # of 8 columns, a thread

# Mirrors `Problem` in csrc/layout.cuh.
_Problem = driver.structure(
    "codes groups x bias y sources blocks", "x_stride", "tokens rows columns steps row_tiles stored_tiles group_stride"
)
_Gather = driver.structure("x sources out", "x_stride", "x_width out_width")  # as in csrc/gather.cu


class Gemm:
    """Holds no weights, so all layers of one shape share one."""

    def __init__(self, shape: Shape, gpu: Gpu, device_index: int, max_tokens: int | None = None) -> None:
        self.shape, self.gpu, self.device_index = shape, gpu, device_index
        self.bounds = [bound for bound in BATCH_BOUNDS if bound <= (max_tokens or bound)]
        tuned = tuned_tiles(shape, gpu)
        self.tiles = [tuned[tokens] if tokens in tuned else choose_tile(shape, tokens, gpu) for tokens in self.bounds]
        self._functions: dict[Tile | None, driver.Function] = {}
        self.load(self.tiles)
        if shape.gathers:
            load_gather(gpu, device_index)

    def load(self, tiles: Iterable[Tile | None]) -> None:
        distinct = list(dict.fromkeys(tiles))
        with ThreadPoolExecutor() as pool:
            functions = pool.map(
                lambda tile: gemm_function(tile, self.shape.encoding, self.gpu, self.device_index), distinct
            )
            self._functions.update(zip(distinct, functions, strict=True))

    def __call__(self, x: Tensor, codes: Tensor, groups: Tensor, sources: Tensor | None, bias: Tensor | None) -> Tensor:
        tile = self.tiles[min(bisect_left(self.bounds, x.shape[0]), len(self.bounds) - 1)]
        return self.run(tile, x, codes, groups, sources, bias)

    def run(
        self, tile: Tile | None, x: Tensor, codes: Tensor, groups: Tensor, sources: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        """On a tile that is loaded."""
        shape, function = self.shape, self._functions[tile]
        x, bias = aligned(x), None if bias is None else bias.contiguous()
        if sources is not None and not (isinstance(tile, MmaTile) and tile.gathered_steps):
            x = gather(x, sources, self.gpu, tile.shared_bytes(shape.encoding) if tile else 0)
        y = x.new_empty(len(x), shape.rows)
        problem = problem_of(shape, x, codes, groups, y, bias=bias, sources=sources)
        if tile is None:
            multiply_unpacked(x, bias, y, shape.steps * STEP_COLUMNS, partial(self._unpack, function, problem))
        else:
            launch_gemm(function, tile, shape, tile.grid(len(x), shape.row_tiles, self.gpu), problem, x, codes)
        return y

    def _unpack(self, function: driver.Function, problem: ctypes.Structure, rows: slice, scratch: Tensor) -> None:
        """Leaves `problem` at the rows that follow."""
        tiles, problem.y = ceil_div(rows.stop - rows.start, TILE_ROWS), scratch.data_ptr()
        grid = tiles, ceil_div(self.shape.steps, _UNPACK_WARPS)
        function.launch(grid, 32 * _UNPACK_WARPS, 0, ctypes.addressof(problem))
        encoding = self.shape.encoding
        problem.codes += tiles * encoding.code_tile_bytes * (self.shape.steps if encoding.is_row_major else 1)
        problem.groups += tiles * encoding.group_tile_bytes


def problem_of(
    shape: Shape, x: Tensor, codes: Tensor, groups: Tensor, y: Tensor, **optional: Tensor | None
) -> ctypes.Structure:
    """`optional` may give `bias`, `sources` and `blocks`."""
    stored_tiles = codes.numel() // (shape.steps * shape.encoding.code_tile_bytes)
    shares_scales = groups.numel() == stored_tiles * shape.encoding.group_tile_bytes
    return _Problem(
        *driver.addresses(codes, groups, x, optional.get("bias"), y, optional.get("sources"), optional.get("blocks")),
        *(x.stride(0), len(x), shape.rows, x.shape[1], shape.steps, shape.row_tiles),
        *(stored_tiles, 0 if shares_scales else stored_tiles),
    )


def launch_gemm(
    function: driver.Function,
    tile: Tile,
    shape: Shape,
    grid: tuple[int, int],
    problem: ctypes.Structure,
    x: Tensor,
    codes: Tensor,
) -> None:
    maps = []
    if isinstance(tile, WgmmaTile):
        maps = [driver.tensor_map(x, min(tile.tokens, len(x)), _BOX_COLUMNS)] * 2  # only FP8 reads the second
    if shape.encoding.is_row_major and tile.bulk:
        pairs = codes.view(torch.int16).view(-1, shape.steps * _BOX_COLUMNS)
        maps[1:] = [driver.tensor_map(pairs, tile.block_tiles * TILE_ROWS, _BOX_COLUMNS)]
    arguments = ctypes.addressof(problem), *(each.getPtr() for each in maps)
    function.launch(grid, tile.threads, tile.shared_bytes(shape.encoding), *arguments)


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


def gather(x: Tensor, sources: Tensor, gpu: Gpu, gemm_shared_bytes: int) -> Tensor:
    """`x`, in the order of a weight's own columns.

    `x` must be in whole, aligned vectors of 8 values. `gemm_shared_bytes` is what a block of the GEMM needs.
    """
    tokens, x_width, out_width = x.shape[0], x.shape[1] // 8, sources.numel() // 8
    out = x.new_empty(tokens, sources.numel())
    arguments = _Gather(x.data_ptr(), sources.data_ptr(), out.data_ptr(), x.stride(0) // 8, x_width, out_width)
    # Blocks that share a token each read all of it, which pays only while multiprocessors are idle.
    shares = min(ceil_div(out_width, _GATHER_THREADS), ceil_div(gpu.multiprocessors - 4, tokens))
    shares = max(shares, ceil_div(out_width, _GATHER_THREADS * _GATHER_VECTORS))
    # Asking for more memory than they need keeps few blocks from piling onto the multiprocessors a GEMM left idle.
    # The next GEMM must still fit beside them, to fetch its weights meanwhile.
    plenty = min(gpu.shared_bytes // 3, gpu.shared_bytes_beside(gemm_shared_bytes))
    shared_bytes = max(16 * (x_width + 1), plenty if tokens <= gpu.multiprocessors else 0)
    load_gather(gpu, x.device.index).launch(
        (tokens, shares), _GATHER_THREADS, shared_bytes, ctypes.addressof(arguments)
    )
    return out


def build_gather(gpu: Gpu) -> bytes:
    defines: dict[str, int | str] = {"THREADS": _GATHER_THREADS, "VECTORS": _GATHER_VECTORS, "ACTIVATION_TYPE": "Half"}
    return jit.build(jit.SOURCES / "gather.cu", defines, gpu.architecture)


@cache
def load_gather(gpu: Gpu, device_index: int) -> driver.Function:
    shared_bytes = gpu.shared_bytes_of_block()
    return driver.Function(build_gather(gpu), "gather", device_index, shared_bytes, overlap=gpu.overlaps_launches)


def aligned(x: Tensor) -> Tensor:
    """`x` in whole 16-byte vectors, as the kernels read it. Copies only if it must."""
    (tokens, columns), (row_stride, column_stride) = x.shape, x.stride()
    if column_stride == 1 and row_stride >= columns and not (columns % 8 or row_stride % 8 or x.data_ptr() % 16):
        return x
    padded = x.new_zeros(tokens, round_up(columns, 8))
    padded[:, :columns] = x
    return padded
