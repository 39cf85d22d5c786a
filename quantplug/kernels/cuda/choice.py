"""Which tile serves which problem: pure functions of the shape, the batch size and the GPU."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.layout import Encoding
from quantplug.kernels.cuda.tiles import Gpu, MmaTile, Tile, WgmmaTile
from quantplug.packing import ceil_div

# A batch runs on the tile chosen for the first bound that it does not exceed, or else for the last.
BATCH_BOUNDS = (1, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, *range(384, 2049, 128), 2560, 3072, 4096, 8192)

_LARGEST_MMA_BATCH = 128  # past it, unpacking for cuBLAS is faster
_LARGEST_MMA_BATCH_BESIDE_WGMMA = 8

_WGMMA_TOKENS = (16, 32, 48, 64, 96, 128, 192, 256)
_WGMMA_ROWS = ((1, 1), (2, 1), (3, 1), (2, 2))  # warpgroups, and tiles a warp
# The share of multiprocessors that clusters of each size can fill: a cluster cannot span two GPCs.
_CLUSTER_REACH = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.91}


@dataclass(frozen=True)
class Shape:
    """A layer as the kernels see it."""

    encoding: Encoding
    rows: int
    steps: int

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, 16)


def choose_tile(shape: Shape, tokens: int, gpu: Gpu) -> Tile | None:
    """None stands for unpacking, then cuBLAS."""
    if tokens > _LARGEST_MMA_BATCH_BESIDE_WGMMA and (tiles := list(wgmma_tiles(shape, tokens, gpu))):
        return min(tiles, key=lambda tile: _microseconds(tile, shape, tokens, gpu))
    return _mma_tile(shape, tokens, gpu) if tokens <= _LARGEST_MMA_BATCH else None


def _mma_tile(shape: Shape, tokens: int, gpu: Gpu) -> MmaTile:
    resident_warps = 16 if tokens <= 8 else 8  # more tokens need twice the registers
    tiles, blocks_per_sm = _mma_blocks(shape, tokens, gpu, resident_warps)
    tile = MmaTile(min(tokens, 32), tiles, resident_warps // blocks_per_sm, blocks_per_sm, gpu.uses_hopper)
    while not tile.fits(shape.encoding, gpu):
        tile = replace(tile, warps=tile.warps // 2)
    return tile


def _mma_blocks(shape: Shape, tokens: int, gpu: Gpu, resident_warps: int) -> tuple[int, int]:
    """Row tiles a block, and blocks a multiprocessor: a single wave if registers allow, since each has a tail."""
    encoding = shape.encoding
    scale_registers = encoding.scale_dtype.itemsize // 2 + (encoding.zero_dtype is not None)
    tile_registers = 2 * encoding.bits + STEP_COLUMNS // encoding.granule * scale_registers
    heights = range(1, min(max(42 // tile_registers, 1), 7 if tokens <= 8 else 4, shape.row_tiles) + 1)

    def waves(tiles: int, blocks_per_sm: int) -> int:
        blocks = ceil_div(shape.row_tiles, tiles) * ceil_div(tokens, 32)
        return ceil_div(blocks, gpu.multiprocessors * blocks_per_sm)

    for blocks_per_sm, tiles in product((1, 2) if shape.steps > resident_warps // 2 else (2,), heights):
        if waves(tiles, blocks_per_sm) == 1:
            return tiles, blocks_per_sm
    if tokens == 1:  # x costs nothing to read again, so many small blocks keep the memory busiest
        return min(8 // encoding.bits, heights[-1]), 4
    return min(heights, key=lambda tiles: waves(tiles, 2) * (tiles + 0.5 * ceil_div(tokens, 8))), 2


def wgmma_tiles(shape: Shape, tokens: int, gpu: Gpu) -> Iterator[WgmmaTile]:
    """All that are worth considering."""
    # The kernel stores 16 bytes at a time, so it needs rows of y that start on 16 bytes.
    if not gpu.uses_hopper or shape.rows % 8:
        return
    for tile in _fitting_wgmma_tiles(shape.encoding, gpu):
        reach = gpu.multiprocessors * _CLUSTER_REACH[tile.split]
        one_wave = tile.patches(tokens, shape.row_tiles) * tile.split <= reach
        if min(tokens // 4, 128) <= tile.tokens <= max(tokens, 16) and (
            tile.ways == 1 or (one_wave and 2 * tile.ways <= shape.steps)
        ):
            yield tile


@cache
def _fitting_wgmma_tiles(encoding: Encoding, gpu: Gpu) -> list[WgmmaTile]:
    fitting = []
    for tokens, (warpgroups, tiles), split, teams in product(_WGMMA_TOKENS, _WGMMA_ROWS, _CLUSTER_REACH, (1, 2, 3)):
        memory_plans = ((4, split * teams > 1), (4, False), (3, False))  # depth and own inbox, best first
        options = (WgmmaTile(tokens, warpgroups, tiles, split, teams, *plan) for plan in memory_plans)
        if warpgroups * teams <= 3:
            fitting += [option for option in options if option.fits(encoding, gpu)][:1]
    return fitting


def _microseconds(tile: WgmmaTile, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """An estimate, less the cost that all tiles share. The constants are fitted to timings on an H100."""
    rounds = ceil_div(tile.patches(tokens, shape.row_tiles) * tile.split, gpu.multiprocessors)
    team_steps = rounds * ceil_div(shape.steps, tile.ways)
    slabs = tile.warpgroups * tile.tiles  # of 64 rows
    slab_steps = team_steps * tile.teams * slabs

    arithmetic = slab_steps * max(0.0714 + 0.00147 * tile.tokens, 0.0022 * tile.tokens) + 0.1156 * team_steps
    if tile.teams * tile.warpgroups == 1:  # nothing fills the tensor cores while it waits
        arithmetic *= 1.06
    own_reads = slab_steps * 4 * shape.encoding.tile_bytes / 44e3
    all_reads = shape.row_tiles * shape.steps * shape.encoding.tile_bytes / 3.43e6
    overlapped = (arithmetic**4 + own_reads**4 + all_reads**4) ** 0.25

    clustered = tile.split > 1
    ending = rounds * slabs * tile.tokens * (0.0048 + 0.0061 * clustered + 0.0082 * (tile.teams - 1))
    return overlapped + ending + 0.8 * clustered
