"""Launches one compiled GEMM kernel. An uncompiled model is bound by this code, so all that can be is done ahead."""

import ctypes
from collections.abc import Mapping
from functools import cache, lru_cache

from torch import Tensor

from quantplug.kernels.base import Shortcut
from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.layout import TILE_ROWS, Encoding, Shape
from quantplug.kernels.cuda.tiles import MmaTile, Tile, WgmmaTile

UNPACK_WARPS = 4

# Mirrors `Problem` in csrc/layout.cuh.
_Problem = driver.structure(
    "codes groups x bias y sources blocks row_scales token_scales global_scales",
    "x_stride",
    "tokens rows columns steps row_tiles stored_tiles group_stride",
)

Tensors = Mapping[str, Tensor]  # of a `Prepared`


class Launcher:
    def __init__(self, tile: Tile, shape: Shape, gpu: Gpu, device_index: int) -> None:
        self.tile, self._device_index = tile, device_index
        self.function = gemm_function(tile, shape.encoding, gpu, device_index)
        self.gathers = isinstance(tile, MmaTile) and tile.gathered_steps > 0
        self._grid = lru_cache(1024)(lambda tokens: tile.grid(tokens, shape.row_tiles, gpu))
        self._threads, self._maps_codes = tile.threads, shape.encoding.is_row_major and tile.bulk
        self._box_tokens = tile.tokens if isinstance(tile, WgmmaTile) else 0

    def __call__(self, p: ctypes.Structure, tokens: int) -> None:
        """The grid covers `tokens`."""
        device, maps = self._device_index, []
        if self._box_tokens:  # only FP8 weights read the second
            maps = [
                driver.tensor_map(device, p.x, p.tokens, p.columns, p.x_stride, min(self._box_tokens, p.tokens))
            ] * 2
        if self._maps_codes:
            rows, pairs = p.stored_tiles * TILE_ROWS, p.steps * STEP_COLUMNS // 2
            maps[1:] = [driver.tensor_map(device, p.codes, rows, pairs, pairs, self.tile.block_tiles * TILE_ROWS)]
        addresses = [each.getPtr() for each in maps]
        self.function.launch(
            self._grid(tokens), self._threads, self.function.shared_bytes, ctypes.addressof(p), *addresses
        )

    def shortcut(self, sample: ctypes.Structure, out_shape: tuple[int, ...]) -> Shortcut:
        """For problems that differ from `sample` in their addresses alone, with no gather and no FP8 activations."""
        has_global_scales = bool(sample.global_scales)

        def run(x: Tensor, tensors: list[Tensor], bias: Tensor | None) -> Tensor:
            y, p = x.new_empty(out_shape), _Problem.from_buffer_copy(sample)
            p.codes, p.x, p.y = tensors[0].data_ptr(), x.data_ptr(), y.data_ptr()
            p.groups = p.row_scales = tensors[1].data_ptr()
            if has_global_scales:
                p.global_scales = tensors[3].data_ptr()
            if bias is not None:
                p.bias = bias.data_ptr()
            self(p, p.tokens)
            return y

        return run


def problem_of(shape: Shape, x: Tensor, tensors: Tensors, y: Tensor, **optional: Tensor | None) -> ctypes.Structure:
    """`optional` may hold `bias`, `sources`, `blocks` and `token_scales`."""
    codes, groups, (tokens, columns) = tensors["qweight"], tensors["scales"], x.shape
    stored_tiles = codes.numel() // (shape.steps * shape.encoding.code_tile_bytes)
    group_stride = 0 if groups.numel() == stored_tiles * shape.encoding.group_tile_bytes else stored_tiles
    problem = _Problem(
        *(codes.data_ptr(), groups.data_ptr(), x.data_ptr(), 0, y.data_ptr(), 0, 0, 0, 0, 0, x.stride(0)),
        *(tokens, shape.rows, columns, shape.steps, shape.row_tiles, stored_tiles, group_stride),
    )
    problem.row_scales = tensors["row_scales"].data_ptr() if "row_scales" in tensors else problem.groups  # FP8's own
    for name, tensor in (optional | {"global_scales": tensors.get("global_scales")}).items():
        if tensor is not None:
            setattr(problem, name, tensor.data_ptr())
    return problem


def build_gemm(tile: Tile | None, encoding: Encoding, gpu: Gpu) -> bytes:
    if tile is None:
        return jit.build(jit.SOURCES / "unpack.cu", encoding.defines() | {"WARPS": UNPACK_WARPS}, gpu.architecture)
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
