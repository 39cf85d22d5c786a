"""Chooses the tile that serves a shape and a batch size. A tile of None stands for cuBLAS."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from math import prod
from typing import NamedTuple

from quantplug.kernels.cuda.gemm.columns import STEP_COLUMNS
from quantplug.kernels.cuda.gemm.layout import TILE_ROWS, Encoding, Shape
from quantplug.kernels.cuda.gemm.tiles import BatchMmaTile, MmaTile, PairTile, Tile, WgmmaTile
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.packing import ceil_div
from quantplug.scheme import Code, Scheme

_WGMMA_TOKENS = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
# A batch runs on the tile chosen for the first bound that it does not exceed, or else for the last.
BATCH_BOUNDS = (1, 4, 8, *_WGMMA_TOKENS, 320, 384, 448, *range(512, 2049, 128), 2560, 3072, 4096, 8192)

# Past these batch sizes, unpacking for cuBLAS is faster than `MmaTile` and than `BatchMmaTile`.
_LARGEST_MMA_BATCH = 128
_LARGEST_BATCH_MMA_BATCH = 320
_LARGEST_MMA_BATCH_BESIDE_WGMMA = 8
_LARGEST_FP8_WEIGHT_BATCH = 256  # Past this, cuBLAS is faster, since it has nothing to unpack.
_PAIR_BLOCK_TOKENS = 8  # as in csrc/pairs.cuh

_WGMMA_HEIGHTS = ((1, 1), (2, 1), (3, 1), (2, 2), (5, 1), (3, 2), (4, 2))  # as (warpgroups, row tiles per warp)
_LARGEST_BIG_BLOCK_BATCH = 96  # Past this, the tiles with `has_big_blocks` lose as often as they win.
# The share of multiprocessors that clusters of each size can fill: a cluster cannot span two GPCs.
_CLUSTER_REACH = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.91}


class _StepCosts(NamedTuple):
    """The microseconds that one step of the `wgmma` kernel takes. All but `overhead` are for each slab of 64 rows."""

    unpacking: float
    per_token: float
    tensor_cores_per_token: float
    overhead: float


_STEP_COSTS = _StepCosts(0.0714, 0.00147, 0.0022, 0.1156)
_8BIT_STEP_COSTS = _StepCosts(0.1, 0.0006, 0.00107, 0.123)


def widest_gather(gpu: Gpu) -> int:
    """Return the most columns that can be gathered. A row of `x` must fit in shared memory, and an index in 16 bits."""
    return min(gpu.shared_bytes_of_block() // 2, 1 << 16) - 8


def choose_tile(shape: Shape, tokens: int, gpu: Gpu) -> Tile | None:
    """Return the built-in choice of tile for a batch size, or None for cuBLAS, after unpacking if need be."""
    if gpu.batch_invariant:
        # All batch sizes must add in one order: either with no split-K, or all on the same `mma` tile.
        for tile in _wgmma_tiles(shape, tokens, gpu):
            if tile.ways == 1:
                return tile
        mma_tile = _make_mma_tile(shape, 32, gpu, height=_mma_heights(shape, 32)[-1], warps=4, blocks_per_sm=2)
        return _with_resident_blocks(mma_tile, shape.encoding, gpu)
    if shape.encoding.quantized_x:
        if shape.encoding.is_fp8_by_row and tokens > _LARGEST_FP8_WEIGHT_BATCH:
            return None
        wgmma_tiles = _wgmma_tiles(shape, tokens, gpu)
        return wgmma_tiles[0] if wgmma_tiles else None
    if tokens > _LARGEST_MMA_BATCH_BESIDE_WGMMA:
        wgmma_tiles = _wgmma_tiles(shape, tokens, gpu)
        if wgmma_tiles:
            return wgmma_tiles[0]
    # A `BatchMmaTile` has large blocks, of which a smaller problem would have too few to fill the GPU.
    is_large = shape.row_tiles * ceil_div(tokens, 32) > 3 * gpu.multiprocessors
    if is_large and tokens <= _LARGEST_BATCH_MMA_BATCH:
        batch_tiles = _batch_mma_tiles(shape, tokens, gpu)
        if batch_tiles:
            return batch_tiles[0]
    return _choose_mma_tile(shape, tokens, gpu) if tokens <= _LARGEST_MMA_BATCH else None


def smallest_8bit_batch(scheme: Scheme, gpu: Gpu) -> int:
    """Return the batch size from which quantizing the activations for the 8-bit tensor cores is faster."""
    if gpu.uses_hopper:
        return 97 if scheme.bits == 8 else 49
    return 17 if scheme.fp8 else _LARGEST_MMA_BATCH + 1


def stack_block_tokens(pairs: int, experts: int, sizes: Sequence[int]) -> int:
    """Return the smallest of the block `sizes` with which most experts need only one block, or else the largest."""
    mean = pairs / experts
    likely_most = min(mean + 2 * mean**0.5, pairs)  # two standard deviations above the mean, under uniform routing
    return next((size for size in sizes if size >= likely_most), sizes[-1])


def stack_block_sizes(shape: Shape, gpu: Gpu) -> tuple[int, ...]:
    """Return the block sizes, in tokens, for which a stack's grouped GEMM is compiled."""
    encoding = shape.encoding
    if encoding.quantized_x:
        return (16, 64, 96, 128, 160) if encoding.fp8_groups else (16, 64, 96, 128)
    if gpu.uses_hopper:  # The sizes from 32 on all add in the same order.
        return (32, 64, 96) if gpu.batch_invariant else (8, 16, 32, 64, 96)
    if gpu.batch_invariant:
        return (32,)
    return (8, 16, 32, 48, 64) if _stack_batch_mma_tile(shape, 64, gpu) else (8, 16, 32)


def choose_stack_tile(shape: Shape, tokens: int, gpu: Gpu) -> Tile:
    """Return the tile for a stack's blocks of this many tokens.

    The experts supply the parallelism, so no block shares its columns with another.
    """
    encoding = shape.encoding
    if gpu.uses_hopper and tokens > _LARGEST_MMA_BATCH_BESIDE_WGMMA:
        if not encoding.fp8_groups:
            best_height = (2, 2)
        elif encoding.quantized_x:
            best_height = (3, 1)
        else:
            best_height = (2, 1)
        options = (
            WgmmaTile(tokens, warpgroups, height, split=1, teams=1, depth=depth, own_inbox=False)
            for warpgroups, height in (best_height, (2, 1))
            for depth in (4, 3)
        )
        return next(tile for tile in options if tile.fits(encoding, gpu))
    if tokens > _PAIR_BLOCK_TOKENS and not gpu.batch_invariant:
        batch_tile = _stack_batch_mma_tile(shape, tokens, gpu)
        if batch_tile:
            return batch_tile
    warps = next(warps for warps in (4, 2, 1) if 2 * warps <= shape.steps + 1)
    height = min(_mma_heights(shape, tokens)[-1], 4)
    mma_tile = _make_mma_tile(shape, tokens, gpu, height, warps, _resident_warps(tokens) // warps)
    return _with_resident_blocks(mma_tile, encoding, gpu)


def choose_pair_tile(shape: Shape, gpu: Gpu, gated: bool) -> PairTile | None:
    """Return the tile for a stack's unsorted pairs, or None if a block cannot hold like runs of gate and up.

    It has the warps of the sorted path's smallest tile, and so adds in the same order.
    """
    tile = PairTile(**asdict(choose_stack_tile(shape, _PAIR_BLOCK_TOKENS, gpu)))
    if not gated:
        return tile
    if tile.tiles < 2 or shape.rows % (2 * TILE_ROWS):
        return None
    return replace(tile, tiles=tile.tiles - tile.tiles % 2, gated=True)


def tiles_to_try(shape: Shape, tokens: int, gpu: Gpu) -> list[Tile | None]:
    """Return the tiles that tuning measures: the built-in choice first, and none that is estimated to be far behind."""
    likely_wgmma_tiles = 12 if tokens > 8 else 3
    unlikely = [*_wgmma_tiles(shape, tokens, gpu)[likely_wgmma_tiles:], *_batch_mma_tiles(shape, tokens, gpu)[8:]]
    return [tile for tile in valid_tiles(shape, tokens, gpu) if tile not in unlikely]


def valid_tiles(shape: Shape, tokens: int, gpu: Gpu) -> list[Tile | None]:
    """Return every tile that a tuning file may name for this batch size, with the built-in choice first."""
    tiles = [choose_tile(shape, tokens, gpu), *_wgmma_tiles(shape, tokens, gpu)]
    if shape.encoding.quantized_x:
        needs_wgmma = shape.encoding.fp8_groups or shape.encoding.int8_x
        if not needs_wgmma:
            tiles.append(None)
        return list(dict.fromkeys(tiles))
    if not gpu.uses_hopper and tokens <= _LARGEST_MMA_BATCH:
        tiles.append(_choose_mma_tile(shape, tokens, gpu))
    if tokens <= (32 if gpu.uses_hopper else 2 * _LARGEST_MMA_BATCH):
        for height, warps in product(_mma_heights(shape, tokens), (4, 8, 16)):
            blocks_per_sm = _resident_warps(tokens) // warps
            tile = _make_mma_tile(shape, tokens, gpu, height, warps, blocks_per_sm)
            if blocks_per_sm and tile.fits(shape.encoding, gpu):
                tiles.append(tile)
    if tokens == 1 and shape.encoding.zero_dtype is None:  # Stored files name it where it is no longer built in.
        smallest = _make_mma_tile(shape, tokens, gpu, height=1, warps=4, blocks_per_sm=7)
        tiles.append(_with_resident_blocks(smallest, shape.encoding, gpu))
    if shape.encoding.code is Code.E4M3:  # FP8's steps are short, so plain copies can beat the copy engine.
        tiles += [replace(tile, bulk=False) for tile in tiles if isinstance(tile, MmaTile)]
    tiles += _batch_mma_tiles(shape, tokens, gpu)
    if tokens > _LARGEST_MMA_BATCH // 2:
        tiles.append(None)
    return list(dict.fromkeys(tiles))


def _resident_warps(tokens: int) -> int:
    """Return how many warps of the `mma` kernel fit in a multiprocessor. Over 8 tokens need twice the registers."""
    return 16 if tokens <= 8 else 8


def _mma_heights(shape: Shape, tokens: int, registers: int = 49) -> range:
    """Return the numbers of row tiles whose codes and scales fit in that many registers of a lane."""
    encoding = shape.encoding
    zero_registers = 0 if encoding.zero_dtype is None else 1
    granule_registers = ceil_div(encoding.scale_dtype.itemsize, 2) + zero_registers
    tile_registers = 2 * encoding.bits + encoding.step_granules * granule_registers
    fitting = max(registers // tile_registers, 1)
    tallest = min(fitting, 7 if tokens <= 8 else 4, shape.row_tiles)
    return range(1, tallest + 1)


def _make_mma_tile(shape: Shape, tokens: int, gpu: Gpu, height: int, warps: int, blocks_per_sm: int) -> MmaTile:
    """Return the `MmaTile` of these sizes, and decide whether it gathers `x` itself."""
    # Every block would gather every token anew, which beats a separate launch only for one token.
    gathers = shape.gathers and tokens == 1 and shape.steps * STEP_COLUMNS * 2 <= gpu.shared_bytes // 4
    gathered_steps = shape.steps if gathers and not shape.encoding.stacked else 0
    return MmaTile(min(tokens, 32), height, warps, blocks_per_sm, bulk=gpu.uses_hopper, gathered_steps=gathered_steps)


def _choose_mma_tile(shape: Shape, tokens: int, gpu: Gpu) -> MmaTile:
    """Return the likely fastest `MmaTile`, with its warps halved until it fits in shared memory."""
    tile = _make_mma_tile(shape, tokens, gpu, *_choose_mma_sizes(shape, tokens, gpu))
    while not tile.fits(shape.encoding, gpu):
        tile = replace(tile, warps=tile.warps // 2)
    return _with_resident_blocks(tile, shape.encoding, gpu)


def _with_resident_blocks(tile: MmaTile, encoding: Encoding, gpu: Gpu) -> MmaTile:
    """Return the tile, lowered until `blocks_per_sm` blocks fit in shared memory at once, or else with fewer blocks.

    The warps stay, and with them the order of adding. On Hopper the tile stays as it is, since it was measured there.
    """
    if gpu.capability == (9, 0):
        return tile
    for height in range(tile.tiles, 0, -1):
        lowered = replace(tile, tiles=height)
        if gpu.resident_blocks(lowered.shared_bytes(encoding)) >= tile.blocks_per_sm:
            return lowered
    return replace(tile, blocks_per_sm=gpu.resident_blocks(tile.shared_bytes(encoding)))


def _choose_mma_sizes(shape: Shape, tokens: int, gpu: Gpu) -> tuple[int, int, int]:
    """Return the row tiles per block, the warps per block, and the blocks per multiprocessor.

    It aims for a single wave of blocks, because every wave has a tail.
    """
    heights = _mma_heights(shape, tokens)
    warps = _resident_warps(tokens)

    def waves(height: int, blocks_per_sm: int) -> int:
        """Return how many rounds the GPU needs to run all blocks of this height."""
        blocks = ceil_div(shape.row_tiles, height) * ceil_div(tokens, 32)
        return ceil_div(blocks, gpu.multiprocessors * blocks_per_sm)

    # FP8's row tiles are large, so a short layer is served soonest by twice the warps, with one row tile each.
    if shape.encoding.code is Code.E4M3 and tokens == 1 and warps // 2 < shape.steps <= 2 * warps and waves(1, 4) == 1:
        return (1, warps, 2) if waves(1, 2) == 1 else (1, warps // 2, 4)
    # Float codes of 4 bits take longer to unpack, so they gain from more and smaller blocks.
    if shape.encoding.code in (Code.E2M1, Code.NF4) and tokens <= 8 and shape.steps <= 2 * warps:
        for height in heights:
            if waves(height, 1) == 1:
                return height, 8, 2
        return max(heights[-1] // 2, 1), 4, 4
    occupancies = (1, 2) if shape.steps > warps // 2 else (2,)
    candidates = [(height, warps // blocks, blocks) for blocks, height in product(occupancies, heights)]
    # One token costs nothing to read again, so many small blocks keep the memory busiest. They leave no
    # registers for zero-points.
    takes_small_blocks = tokens == 1 and shape.encoding.zero_dtype is None
    if takes_small_blocks:
        candidates += [(height, 4, 7) for height in _mma_heights(shape, tokens, registers=20)]
    if tokens <= 8 and shape.encoding.bits >= 4:  # Narrower codes take longer to unpack than to read.
        candidates += [(height, 4, 4) for height in heights]
    for height, block_warps, blocks_per_sm in candidates:
        if waves(height, blocks_per_sm) == 1:
            return height, block_warps, blocks_per_sm
    if takes_small_blocks:
        return 1, 4, 7
    cheapest = min(heights, key=lambda height: waves(height, 2) * (height + 0.5 * ceil_div(tokens, 8)))
    return cheapest, warps // 2, 2


def _batch_mma_tiles(shape: Shape, tokens: int, gpu: Gpu) -> list[BatchMmaTile]:
    """Return every `BatchMmaTile` that can serve, the likely fastest first."""
    if gpu.uses_hopper or not 32 <= tokens <= 512:
        return []

    def nanoseconds(tile: BatchMmaTile) -> float:
        """Estimate the tile's time. The constants are fitted to timings on an H100, within 5%."""
        waves = ceil_div(prod(tile.grid(tokens, shape.row_tiles, gpu)), gpu.multiprocessors)
        step = tile.block_height * (0.83 * tile.tokens + 22) + 0.45 * tile.warps * tile.tokens
        return waves * (shape.steps * step + 0.6 * tile.block_height * tile.tokens + 2200)

    fitting = []
    for block_tokens, height, warps in product((32, 48, 64), (2, 3, 4), (2, 4, 8)):
        if block_tokens > tokens or height * warps > shape.row_tiles:
            continue
        for depth in (4, 3, 2):
            tile = BatchMmaTile(block_tokens, height, warps, teams=8 // warps, depth=depth)
            if tile.fits(shape.encoding, gpu):
                fitting.append(tile)
                break
    return sorted(fitting, key=nanoseconds)


def _stack_batch_mma_tile(shape: Shape, tokens: int, gpu: Gpu) -> BatchMmaTile | None:
    """Return the tallest `BatchMmaTile` of which a multiprocessor holds two blocks, or None if there is none.

    An expert has few steps, so a lone block would spend much of its time on starting and on storing its sums.
    """
    for height in (4, 3, 2):
        tile = BatchMmaTile(tokens, height, warps=4, teams=1, depth=2)
        holds_two = gpu.resident_blocks(tile.shared_bytes(shape.encoding)) >= 2
        if holds_two and tile.block_height <= shape.row_tiles and tile.fits(shape.encoding, gpu):
            return tile
    return None


def _wgmma_tiles(shape: Shape, tokens: int, gpu: Gpu) -> list[WgmmaTile]:
    """Return every `WgmmaTile` that suits the shape and the batch size, the likely fastest first."""
    # The kernel stores 16 bytes at a time, so it needs rows of y that start on 16 bytes.
    if not gpu.uses_hopper or shape.rows % 8:
        return []

    def is_sensible(tile: WgmmaTile) -> bool:
        """Return whether the tile's tokens suit the batch, and any split-K fits one wave with 2 steps a team."""
        if not min(tokens // 4, 128) <= tile.tokens <= max(tokens, 16):
            return False
        if tile.has_big_blocks and tokens > _LARGEST_BIG_BLOCK_BATCH:
            return False
        blocks = tile.patches(tokens, shape.row_tiles) * tile.split
        one_wave = blocks <= gpu.multiprocessors * _CLUSTER_REACH[tile.split]
        return tile.ways == 1 or (one_wave and 2 * tile.ways <= shape.steps)

    tiles = filter(is_sensible, _fitting_wgmma_tiles(shape.encoding, gpu))
    return sorted(tiles, key=lambda tile: _wgmma_microseconds(tile, shape, tokens, gpu))


@cache
def _fitting_wgmma_tiles(encoding: Encoding, gpu: Gpu) -> list[WgmmaTile]:
    """Return every `WgmmaTile` that fits on the GPU, each with the best use of shared memory that does."""
    fitting = []
    for tokens, (warpgroups, height), split, teams in product(_WGMMA_TOKENS, _WGMMA_HEIGHTS, _CLUSTER_REACH, (1, 2, 3)):
        if teams > 1 and warpgroups * teams > 4:
            continue
        has_split_k = split * teams > 1
        memory_plans = [(4, has_split_k), (4, False), (3, False)]
        if encoding.quantized_x:  # Its stages are smaller and are used up sooner, so a deeper ring comes first.
            memory_plans.insert(0, (5, has_split_k))
        for depth, own_inbox in memory_plans:
            tile = WgmmaTile(tokens, warpgroups, height, split, teams, depth, own_inbox)
            if tile.fits(encoding, gpu):
                fitting.append(tile)
                break
    return fitting


def _wgmma_microseconds(tile: WgmmaTile, shape: Shape, tokens: int, gpu: Gpu) -> float:
    """Estimate the tile's time, less the cost that all tiles share. The constants are fitted to timings on an H100."""
    rounds = ceil_div(tile.patches(tokens, shape.row_tiles) * tile.split, gpu.multiprocessors)
    team_steps = rounds * ceil_div(shape.steps, tile.ways)
    slabs = tile.warpgroups * tile.tiles  # A slab is the 64 rows of one `wgmma` instruction.
    slab_steps = team_steps * tile.teams * slabs

    costs = _8BIT_STEP_COSTS if shape.encoding.quantized_x else _STEP_COSTS
    slab_step = max(costs.unpacking + costs.per_token * tile.tokens, costs.tensor_cores_per_token * tile.tokens)
    arithmetic = slab_steps * slab_step + costs.overhead * team_steps
    if tile.teams * tile.warpgroups == 1:  # While a lone warpgroup waits, no other one fills the tensor cores.
        arithmetic *= 1.06
    block_reads = slab_steps * 4 * shape.encoding.tile_bytes / 44e3
    all_reads = shape.row_tiles * shape.steps * shape.encoding.tile_bytes / 3.43e6
    overlapped = (arithmetic**4 + block_reads**4 + all_reads**4) ** 0.25  # a smooth maximum of the three

    clustered = 1 if tile.split > 1 else 0
    epilogue = rounds * slabs * tile.tokens * (0.0048 + 0.0061 * clustered + 0.0082 * (tile.teams - 1))
    return overlapped + epilogue + 0.8 * clustered
