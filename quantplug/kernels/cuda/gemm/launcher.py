"""Launches one compiled GEMM kernel. This code limits an uncompiled model's speed, so it does all that it can ahead."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache

from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.base import FastPath
from quantplug.kernels.cuda.gemm import SOURCES
from quantplug.kernels.cuda.gemm.columns import STEP_COLUMNS
from quantplug.kernels.cuda.gemm.layout import TILE_ROWS, Encoding, Shape
from quantplug.kernels.cuda.gemm.tiles import MmaTile, PairTile, Tile, WgmmaTile
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu

UNPACK_WARPS = 4
MAX_GRID_Y = 65535  # CUDA's limit on the second dimension of a grid
_TOKEN_BLOCK_BYTES = 16  # the size of `TokenBlock` in csrc/layout.cuh

# This mirrors `Problem` in csrc/layout.cuh.
_Problem = driver.structure(
    pointers="codes groups x bias y sources blocks row_scales token_scales global_scales",
    longs="x_stride",
    ints="tokens rows columns steps row_tiles stored_tiles group_stride slots activation",
)

Tensors = Mapping[str, Tensor]  # the type of `Prepared.tensors`


class Launcher:
    """The loaded kernel of one tile, for one layer shape."""

    def __init__(self, tile: Tile, shape: Shape, gpu: Gpu, device_index: int) -> None:
        self.tile = tile
        self.function = gemm_function(tile, shape.encoding, gpu, device_index)
        self.gathers = isinstance(tile, MmaTile) and tile.gathered_steps > 0  # whether the kernel reorders `x` itself
        self._device_index = device_index
        self._grid = lru_cache(1024)(lambda tokens: tile.grid(tokens, shape.row_tiles, gpu))
        self._threads = tile.threads
        # These two say whether the kernel reads `x` and the codes through TMA tensor maps.
        self._x_box_tokens = tile.tokens if isinstance(tile, WgmmaTile) else 0
        self._maps_codes = shape.encoding.is_row_major and tile.bulk
        self._codes_box_rows = TILE_ROWS * (tile.run_height if isinstance(tile, PairTile) else tile.block_height)

    def __call__(self, problem: ctypes.Structure, tokens: int) -> None:
        """Launch the kernel on `problem`, with a grid that covers `tokens`."""
        device = self._device_index
        maps = []
        if self._x_box_tokens:
            box_tokens = min(self._x_box_tokens, problem.tokens)
            x_map = driver.tensor_map(device, problem.x, problem.tokens, problem.columns, problem.x_stride, box_tokens)
            maps = [x_map, x_map]  # The second argument is a placeholder, unless the codes are FP8.
        if self._maps_codes:
            rows = problem.stored_tiles * TILE_ROWS
            pairs = problem.steps * STEP_COLUMNS // 2  # A map counts 16-bit values, and each is a pair of codes.
            codes_map = driver.tensor_map(device, problem.codes, rows, pairs, pairs, self._codes_box_rows)
            maps = [maps[0], codes_map] if maps else [codes_map]
        addresses = [tensor_map.getPtr() for tensor_map in maps]
        self.function.launch(
            self._grid(tokens), self._threads, self.function.shared_bytes, ctypes.addressof(problem), *addresses
        )

    def launch_in_pieces(self, problem: ctypes.Structure, blocks: int) -> None:
        """Launch a stack's kernel on more than `MAX_GRID_Y` blocks of tokens. This advances `problem.blocks`."""
        if not isinstance(self.tile, MmaTile):  # The other kernels do not count their blocks in that dimension.
            self(problem, blocks * self.tile.tokens)
            return
        for first in range(0, blocks, MAX_GRID_Y):
            count = min(blocks - first, MAX_GRID_Y)
            self(problem, count * self.tile.tokens)
            problem.blocks += count * _TOKEN_BLOCK_BYTES

    def fast_path(
        self, template: ctypes.Structure, tensor_names: Sequence[str], out_shape: tuple[int, ...]
    ) -> FastPath:
        """Return a launch for problems that differ from `template` only in their addresses.

        It is given the prepared tensors in the order of `tensor_names`. It neither gathers nor quantizes `x`.
        """
        codes_index = tensor_names.index("qweight")
        scales_index = tensor_names.index("scales")
        global_scales_index = tensor_names.index("global_scales") if "global_scales" in tensor_names else None

        def run(x: Tensor, tensors: list[Tensor], bias: Tensor | None) -> Tensor:
            y = x.new_empty(out_shape)
            problem = _Problem.from_buffer_copy(template)
            problem.codes = tensors[codes_index].data_ptr()
            problem.x = x.data_ptr()
            problem.y = y.data_ptr()
            # With 16-bit activations, only FP8 weights read `row_scales`, and they store them as `scales`.
            problem.groups = problem.row_scales = tensors[scales_index].data_ptr()
            if global_scales_index is not None:
                problem.global_scales = tensors[global_scales_index].data_ptr()
            if bias is not None:
                problem.bias = bias.data_ptr()
            self(problem, problem.tokens)
            return y

        return run


def make_problem(shape: Shape, x: Tensor, tensors: Tensors, y: Tensor, **optional: Tensor | None) -> ctypes.Structure:
    """Return the argument struct of a GEMM kernel. `optional` may hold `bias`, `sources`, `blocks`, `token_scales`."""
    codes = tensors["qweight"]
    groups = tensors["scales"]
    tokens, columns = x.shape
    stored_tiles = codes.numel() // (shape.steps * shape.encoding.code_tile_bytes)
    steps_share_scales = groups.numel() == stored_tiles * shape.encoding.group_tile_bytes
    # The fields are given by position, which ctypes fills faster than keywords.
    problem = _Problem(
        codes.data_ptr(),
        groups.data_ptr(),
        x.data_ptr(),
        0,  # bias
        y.data_ptr(),
        0,  # sources
        0,  # blocks
        0,  # row_scales
        0,  # token_scales
        0,  # global_scales
        x.stride(0),
        tokens,
        shape.rows,
        columns,
        shape.steps,
        shape.row_tiles,
        stored_tiles,
        0 if steps_share_scales else stored_tiles,  # group_stride
    )
    # FP8 weights with one scale a row store those scales as `scales`.
    problem.row_scales = tensors["row_scales"].data_ptr() if "row_scales" in tensors else problem.groups
    if "global_scales" in tensors:
        problem.global_scales = tensors["global_scales"].data_ptr()
    for name, tensor in optional.items():
        if tensor is not None:
            setattr(problem, name, tensor.data_ptr())
    return problem


def build_gemm(tile: Tile | None, encoding: Encoding, gpu: Gpu) -> bytes:
    """Compile the tile's kernel, or for None the kernel that unpacks weights for cuBLAS, and return the cubin."""
    if tile is None:
        return jit.build(SOURCES / "unpack.cu", encoding.defines() | {"WARPS": UNPACK_WARPS}, gpu.architecture)
    return jit.build(SOURCES / f"{tile.source}.cu", tile.defines(encoding), gpu.architecture)


@cache
def gemm_function(tile: Tile | None, encoding: Encoding, gpu: Gpu, device_index: int) -> driver.Function:
    """Return the kernel that `build_gemm` compiles, loaded on the device. Refuse one whose cluster cannot run."""
    cubin = build_gemm(tile, encoding, gpu)
    if tile is None:
        return driver.Function(cubin, "unpack", device_index)
    shared_bytes = tile.shared_bytes(encoding)
    function = driver.Function(
        cubin, tile.source, device_index, shared_bytes, cluster=tile.split, overlap=gpu.overlaps_launches
    )
    if tile.split > 1 and not function.resident_clusters(tile.split, tile.threads):
        raise KernelError(f"this process's share of the GPU cannot hold a cluster of {tile.split} blocks")
    return function
