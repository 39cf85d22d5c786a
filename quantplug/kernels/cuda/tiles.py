"""The tiles of the GEMM kernels: the resources that each needs, and which serves a shape and a batch size."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from itertools import product
from math import prod
from typing import ClassVar

from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.layout import PTX_TYPES, TILE_ROWS, Encoding, Shape
from quantplug.packing import ceil_div, round_up
from quantplug.scheme import Code, Scheme

_WGMMA_TOKENS = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
# A batch runs on the tile chosen for the first bound that it does not exceed, or else for the last.
BATCH_BOUNDS = (1, 4, 8, *_WGMMA_TOKENS, 320, 384, 448, *range(512, 2049, 128), 2560, 3072, 4096, 8192)

_LARGEST_MMA_BATCH, _LARGEST_BATCH_MMA_BATCH = 128, 320  # past them, unpacking for cuBLAS is faster
_LARGEST_MMA_BATCH_BESIDE_WGMMA = 8
_LARGEST_FP8_WEIGHT_BATCH = 256  # past it, cuBLAS is faster, and has nothing to unpack

_WGMMA_ROWS = ((1, 1), (2, 1), (3, 1), (2, 2))  # warpgroups, and tiles a warp
# The share of multiprocessors that clusters of each size can fill: a cluster cannot span two GPCs.
_CLUSTER_REACH = {1: 1.0, 2: 1.0, 3: 0.89, 4: 0.91, 8: 0.91}

_STEP_COSTS, _FP8_STEP_COSTS = (0.0714, 0.00147, 0.0022, 0.1156), (0.1, 0.0006, 0.00107, 0.123)  # microseconds

_REGISTERS = 1 << 16  # of a multiprocessor
_PRODUCER_REGISTERS = 32


def widest_gather(gpu: Gpu) -> int:
    """A row of `x` has to fit in shared memory, and its indices in 16 bits."""
    return min(gpu.shared_bytes_of_block() // 2, 1 << 16) - 8


@dataclass(frozen=True)
class MmaTile:
    """See csrc/mma_gemm.cu."""

    source: ClassVar[str] = "mma_gemm"
    split: ClassVar[int] = 1

    tokens: int
    tiles: int
    warps: int
    blocks_per_sm: int
    bulk: bool
    gathered_steps: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def block_tiles(self) -> int:
        return self.tiles

    def shared_bytes(self, encoding: Encoding) -> int:
        stage = self.tiles * encoding.tile_bytes + self.tokens * STEP_COLUMNS * 2
        sums = self.tokens * (self.tiles * TILE_ROWS + 4) * 4
        staged_token = self.gathered_steps and self.gathered_steps * STEP_COLUMNS * 2 + 16
        global_scales = self.tiles * TILE_ROWS * 4 * encoding.has_global_scales
        return self.warps * round_up(max(stage, sums) + 16, 128) + staged_token + global_scales

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        return self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        return ceil_div(row_tiles, self.tiles), ceil_div(tokens, self.tokens)

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        return _defines(self, encoding)


@dataclass(frozen=True)
class BatchMmaTile:
    """See csrc/batch_mma_gemm.cu."""

    source: ClassVar[str] = "batch_mma_gemm"
    split: ClassVar[int] = 1
    bulk: ClassVar[bool] = False

    tokens: int
    tiles: int
    warps: int
    teams: int
    depth: int

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

    @property
    def block_tiles(self) -> int:
        return self.warps * self.tiles

    def stage_bytes(self, encoding: Encoding) -> int:
        return round_up(self.block_tiles * encoding.tile_bytes + self.tokens * STEP_COLUMNS * 2, 128)

    def shared_bytes(self, encoding: Encoding) -> int:
        sums = self.tokens * (self.block_tiles * TILE_ROWS + 4) * 4
        return self.teams * max(self.depth * self.stage_bytes(encoding), sums)

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        registers = self.tiles * (self.tokens // 2 + 2 * encoding.bits + 12)  # sums, codes and unpacked weights
        return registers <= 208 and self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        return ceil_div(tokens, self.tokens), ceil_div(row_tiles, self.block_tiles)

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        return _defines(self, encoding)


@dataclass(frozen=True)
class WgmmaTile:
    """See csrc/wgmma_gemm.cu."""

    source: ClassVar[str] = "wgmma_gemm"
    bulk: ClassVar[bool] = True

    tokens: int
    warpgroups: int
    tiles: int
    split: int
    teams: int
    depth: int
    own_inbox: bool

    @property
    def threads(self) -> int:
        return 128 * (self.teams * self.warpgroups + 1)

    @property
    def ways(self) -> int:
        return self.split * self.teams

    @property
    def block_tiles(self) -> int:
        return 4 * self.warpgroups * self.tiles

    def registers(self) -> tuple[int, int] | None:
        """A thread's at launch, and a consumer's once the producers have given up theirs. None if too few."""
        consumers, accumulators = self.teams * self.warpgroups, self.tiles * self.tokens // 2
        # Where it costs nothing, a quarter stays free, so that the block starts while a gather still runs.
        for budget, unpacking in ((_REGISTERS * 3 // 4, 40), (_REGISTERS, 26)):
            launch = min(budget // self.threads // 8 * 8, 240)
            consumer = min(launch + (launch - _PRODUCER_REGISTERS) // consumers // 8 * 8, 240)
            if consumer >= accumulators + unpacking * (self.tiles + 1) and launch >= self.tokens // 2 + 32:
                return launch, consumer
        return None

    def shared_bytes(self, encoding: Encoding) -> int:
        stages = self.teams * self.depth
        ring = stages * (self.block_tiles * encoding.tile_bytes + self.tokens * STEP_COLUMNS * (2 - encoding.fp8_x))
        pieces = round_up(4 * self.warpgroups * self.tokens // 16, self.split)
        inbox = self.teams * pieces * self.tiles * TILE_ROWS * 16 * 4 if self.ways > 1 else 0
        warp_bytes = 16 * (self.tiles * TILE_ROWS + 8) * 2 + 4 * self.tokens * encoding.fp8_x
        staging = 4 * self.teams * self.warpgroups * warp_bytes
        return (ring + inbox if self.own_inbox else max(ring, inbox)) + staging + 16 * (stages + 2)

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        return self.registers() is not None and self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def patches(self, tokens: int, row_tiles: int) -> int:
        return ceil_div(row_tiles, self.block_tiles) * ceil_div(tokens, self.tokens)

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        patches = self.patches(tokens, row_tiles)
        return patches * self.split if self.ways > 1 else min(patches, gpu.multiprocessors), 1

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        count, registers = self.tokens // 2, self.registers()
        assert registers is not None
        if encoding.int8_x:
            kinds, signs, register = "k32.s32.s8.s8", "", "r"
        elif encoding.fp8_x:
            kinds, signs, register = "k32.f32.e4m3.e4m3", ",1,1", "f"
        else:
            kinds, signs, register = "k16.f32.{0}.{0}".format(PTX_TYPES[encoding.activation_dtype]), ",1,1,0", "f"
        d = ",".join(f"%{i}" for i in range(count))
        a_in_shared = encoding.fp8_x and encoding.fp8_groups and self.tiles == 1
        a = f"%{count + 1}" if a_in_shared else "{" + ",".join(f"%{count + i}" for i in range(1, 5)) + "}"
        return _defines(self, encoding) | {
            "A_IN_SHARED": int(a_in_shared),
            "LAUNCH_REGISTERS": registers[0],
            "CONSUMER_REGISTERS": registers[1],
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "WGMMA_SHAPE": f'"m64n{self.tokens}{kinds}"',
            "WGMMA_OPERANDS": f'"{{{d}}},{a},%{count},1{signs}"',
            "WGMMA_ACCUMULATORS": ",".join(f'"+{register}"(d[{i}])' for i in range(count)),
        }


Tile = MmaTile | BatchMmaTile | WgmmaTile


def _defines(tile: Tile, encoding: Encoding) -> dict[str, int | str]:
    own = {field.name.upper(): int(getattr(tile, field.name)) for field in fields(tile)}
    return encoding.defines() | own | {"SHARED_BYTES": tile.shared_bytes(encoding)}


def choose_tile(shape: Shape, tokens: int, gpu: Gpu) -> Tile | None:
    """None stands for the library's GEMM, after unpacking if need be."""
    if gpu.batch_invariant:
        in_order = (tile for tile in _wgmma_tiles(shape, tokens, gpu) if tile.ways == 1)
        return next(in_order, None) or _sized_mma_tile(shape, 32, gpu, _mma_heights(shape, 32)[-1], 4, 2)
    if shape.encoding.fp8_x:
        is_slower = shape.encoding.is_fp8_by_row and tokens > _LARGEST_FP8_WEIGHT_BATCH
        return None if is_slower else next(iter(_wgmma_tiles(shape, tokens, gpu)), None)
    if tokens > _LARGEST_MMA_BATCH_BESIDE_WGMMA and (tiles := _wgmma_tiles(shape, tokens, gpu)):
        return tiles[0]
    shares_x = shape.row_tiles * ceil_div(tokens, 32) > 3 * gpu.multiprocessors  # smaller problems need more blocks
    if shares_x and tokens <= _LARGEST_BATCH_MMA_BATCH and (sharing := _batch_mma_tiles(shape, tokens, gpu)):
        return sharing[0]
    return _mma_tile(shape, tokens, gpu) if tokens <= _LARGEST_MMA_BATCH else None


def smallest_fp8_batch(scheme: Scheme, gpu: Gpu) -> int:
    """From this many tokens, quantizing them for the 8-bit tensor cores is faster."""
    if gpu.uses_hopper:
        return 97 if scheme.bits == 8 else 49
    return 17 if scheme.fp8 else _LARGEST_MMA_BATCH + 1


def stack_block_tokens(pairs: int, experts: int, sizes: Sequence[int]) -> int:
    """The tokens of a block, such that most experts need only one."""
    mean = pairs / experts
    return next((size for size in sizes if size >= min(mean + 2 * mean**0.5, pairs)), sizes[-1])


def stack_block_sizes(gpu: Gpu, encoding: Encoding) -> tuple[int, ...]:
    if encoding.fp8_x:
        return (16, 64, 96, 128, 160) if encoding.fp8_groups else (16, 64, 96, 128)
    sizes = (8, 16, 32, 64, 96) if gpu.uses_hopper else (8, 16, 32)
    return sizes[2:] if gpu.batch_invariant else sizes  # all on one kernel


def choose_stack_tile(shape: Shape, tokens: int, gpu: Gpu) -> Tile:
    """For blocks of that many tokens. The experts supply the parallelism, so no block shares its columns."""
    if gpu.uses_hopper and tokens > _LARGEST_MMA_BATCH_BESIDE_WGMMA:
        best = (2, 2) if not shape.encoding.fp8_groups else (3, 1) if shape.encoding.fp8_x else (2, 1)
        options = (WgmmaTile(tokens, *rows, 1, 1, depth, False) for rows in (best, (2, 1)) for depth in (4, 3))
        return next(tile for tile in options if tile.fits(shape.encoding, gpu))
    warps = next(warps for warps in (4, 2, 1) if 2 * warps <= shape.steps + 1)
    tiles = min(_mma_heights(shape, tokens)[-1], 4)
    return _sized_mma_tile(shape, tokens, gpu, tiles, warps, _resident_warps(tokens) // warps)


def tiles_to_try(shape: Shape, tokens: int, gpu: Gpu) -> list[Tile | None]:
    """What tuning searches: `choose_tile`'s own answer first, and no tile that is estimated to be far behind."""
    unlikely = *_wgmma_tiles(shape, tokens, gpu)[12 if tokens > 8 else 3 :], *_batch_mma_tiles(shape, tokens, gpu)[8:]
    return [tile for tile in valid_tiles(shape, tokens, gpu) if tile not in unlikely]


def valid_tiles(shape: Shape, tokens: int, gpu: Gpu) -> list[Tile | None]:
    """All that a tuning file may name. It must only ever grow, or stored files would lose entries."""
    tiles = [choose_tile(shape, tokens, gpu), *_wgmma_tiles(shape, tokens, gpu)]
    if shape.encoding.fp8_x:
        return list(dict.fromkeys(tiles if shape.encoding.fp8_groups or shape.encoding.int8_x else [*tiles, None]))
    if not gpu.uses_hopper and tokens <= _LARGEST_MMA_BATCH:
        tiles.append(_mma_tile(shape, tokens, gpu))
    if tokens <= (32 if gpu.uses_hopper else 2 * _LARGEST_MMA_BATCH):
        for height, warps in product(_mma_heights(shape, tokens), (4, 8, 16)):
            blocks_per_sm = _resident_warps(tokens) // warps
            tile = _sized_mma_tile(shape, tokens, gpu, height, warps, blocks_per_sm)
            if blocks_per_sm and tile.fits(shape.encoding, gpu):
                tiles.append(tile)
    if shape.encoding.code is Code.E4M3:  # its steps are short, so plain copies can win
        tiles += [replace(tile, bulk=False) for tile in tiles if isinstance(tile, MmaTile)]
    tiles += _batch_mma_tiles(shape, tokens, gpu)
    if tokens > _LARGEST_MMA_BATCH // 2:
        tiles.append(None)
    return list(dict.fromkeys(tiles))


def _resident_warps(tokens: int) -> int:
    return 16 if tokens <= 8 else 8  # more tokens need twice the registers


def _mma_heights(shape: Shape, tokens: int, registers: int = 49) -> range:
    """The numbers of row tiles whose codes and scales fit in that many registers of a lane."""
    encoding = shape.encoding
    scale_registers = ceil_div(encoding.scale_dtype.itemsize, 2) + (encoding.zero_dtype is not None)
    tile_registers = 2 * encoding.bits + encoding.step_granules * scale_registers
    return range(1, min(max(registers // tile_registers, 1), 7 if tokens <= 8 else 4, shape.row_tiles) + 1)


def _sized_mma_tile(shape: Shape, tokens: int, gpu: Gpu, tiles: int, warps: int, blocks_per_sm: int) -> MmaTile:
    # Every block would gather every token anew, which beats a launch of its own only for one token.
    gathers = shape.gathers and tokens == 1 and shape.steps * STEP_COLUMNS * 2 <= gpu.shared_bytes // 4
    gathered_steps = shape.steps if gathers and not shape.encoding.stacked else 0
    return MmaTile(min(tokens, 32), tiles, warps, blocks_per_sm, gpu.uses_hopper, gathered_steps)


def _mma_tile(shape: Shape, tokens: int, gpu: Gpu) -> MmaTile:
    tile = _sized_mma_tile(shape, tokens, gpu, *_mma_blocks(shape, tokens, gpu))
    while not tile.fits(shape.encoding, gpu):
        tile = replace(tile, warps=tile.warps // 2)
    return tile


def _mma_blocks(shape: Shape, tokens: int, gpu: Gpu) -> tuple[int, int, int]:
    """Row tiles and warps a block, and blocks a multiprocessor: one wave if possible, since each has a tail."""
    heights, warps = _mma_heights(shape, tokens), _resident_warps(tokens)

    def waves(tiles: int, blocks_per_sm: int) -> int:
        blocks = ceil_div(shape.row_tiles, tiles) * ceil_div(tokens, 32)
        return ceil_div(blocks, gpu.multiprocessors * blocks_per_sm)

    # FP8's tiles are large, so a short layer is served soonest by twice the warps, with one tile each.
    if shape.encoding.code is Code.E4M3 and tokens == 1 and warps // 2 < shape.steps <= 2 * warps and waves(1, 4) == 1:
        return (1, warps, 2) if waves(1, 2) == 1 else (1, warps // 2, 4)
    # Float codes of 4 bits take longer to unpack, so they gain from more and smaller blocks.
    if shape.encoding.code in (Code.E2M1, Code.NF4) and tokens <= 8 and shape.steps <= 2 * warps:
        single = next((tiles for tiles in heights if waves(tiles, 1) == 1), None)
        return (single, 8, 2) if single else (max(heights[-1] // 2, 1), 4, 4)
    for blocks_per_sm, tiles in product((1, 2) if shape.steps > warps // 2 else (2,), heights):
        if waves(tiles, blocks_per_sm) == 1:
            return tiles, warps // blocks_per_sm, blocks_per_sm
    # One token costs nothing to read again, so many small blocks keep the memory busiest. They leave no
    # registers for zero-points.
    if tokens == 1 and shape.encoding.zero_dtype is None:
        small = _mma_heights(shape, tokens, registers=20)
        return next((tiles for tiles in small if waves(tiles, 7) == 1), 1), 4, 7
    return min(heights, key=lambda tiles: waves(tiles, 2) * (tiles + 0.5 * ceil_div(tokens, 8))), warps // 2, 2


def _batch_mma_tiles(shape: Shape, tokens: int, gpu: Gpu) -> list[BatchMmaTile]:
    """All that can serve, the likely fastest first."""
    if gpu.uses_hopper or not 32 <= tokens <= 512:
        return []
    fitting = []
    for own_tokens, tiles, warps in product((32, 48, 64), (2, 3, 4), (2, 4, 8)):
        if own_tokens <= tokens and tiles * warps <= shape.row_tiles:
            options = (BatchMmaTile(own_tokens, tiles, warps, 8 // warps, depth) for depth in (4, 3, 2))
            fitting += [option for option in options if option.fits(shape.encoding, gpu)][:1]

    def nanoseconds(tile: BatchMmaTile) -> float:
        """Fitted to timings on an H100, within 5%."""
        step = tile.block_tiles * (0.83 * tile.tokens + 22) + 0.45 * tile.warps * tile.tokens
        waves = ceil_div(prod(tile.grid(tokens, shape.row_tiles, gpu)), gpu.multiprocessors)
        return waves * (shape.steps * step + 0.6 * tile.block_tiles * tile.tokens + 2200)

    return sorted(fitting, key=nanoseconds)


def _wgmma_tiles(shape: Shape, tokens: int, gpu: Gpu) -> list[WgmmaTile]:
    """All that can serve, the likely fastest first."""
    # The kernel stores 16 bytes at a time, so it needs rows of y that start on 16 bytes.
    if not gpu.uses_hopper or shape.rows % 8:
        return []

    def is_sensible(tile: WgmmaTile) -> bool:
        if not min(tokens // 4, 128) <= tile.tokens <= max(tokens, 16):
            return False
        blocks = tile.patches(tokens, shape.row_tiles) * tile.split
        one_wave = blocks <= gpu.multiprocessors * _CLUSTER_REACH[tile.split]
        return tile.ways == 1 or (one_wave and 2 * tile.ways <= shape.steps)

    tiles = filter(is_sensible, _fitting_wgmma_tiles(shape.encoding, gpu))
    return sorted(tiles, key=lambda tile: _microseconds(tile, shape, tokens, gpu))


@cache
def _fitting_wgmma_tiles(encoding: Encoding, gpu: Gpu) -> list[WgmmaTile]:
    fitting = []
    for tokens, (warpgroups, tiles), split, teams in product(_WGMMA_TOKENS, _WGMMA_ROWS, _CLUSTER_REACH, (1, 2, 3)):
        memory_plans: tuple[tuple[int, bool], ...] = (
            (4, split * teams > 1),
            (4, False),
            (3, False),
        )  # depth, own inbox
        if encoding.fp8_x:  # its stages are smaller, and pass sooner
            memory_plans = ((5, split * teams > 1), *memory_plans)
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

    unpacking, a_token, tensor_cores, a_step = _FP8_STEP_COSTS if shape.encoding.fp8_x else _STEP_COSTS
    arithmetic = slab_steps * max(unpacking + a_token * tile.tokens, tensor_cores * tile.tokens) + a_step * team_steps
    if tile.teams * tile.warpgroups == 1:  # nothing fills the tensor cores while it waits
        arithmetic *= 1.06
    own_reads = slab_steps * 4 * shape.encoding.tile_bytes / 44e3
    all_reads = shape.row_tiles * shape.steps * shape.encoding.tile_bytes / 3.43e6
    overlapped = (arithmetic**4 + own_reads**4 + all_reads**4) ** 0.25

    clustered = tile.split > 1
    ending = rounds * slabs * tile.tokens * (0.0048 + 0.0061 * clustered + 0.0082 * (tile.teams - 1))
    return overlapped + ending + 0.8 * clustered
