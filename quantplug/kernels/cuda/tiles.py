"""The compile-time shapes of the GEMM kernels, and the resources that each needs."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import ClassVar

from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.layout import TILE_ROWS, Encoding
from quantplug.packing import ceil_div, round_up

SOURCES = Path(__file__).parent / "csrc"

_SHARED_BYTES_OF_SYSTEM = 1024  # in every block
_REGISTERS = 1 << 16  # of a multiprocessor
_PRODUCER_REGISTERS = 32


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    uses_hopper: bool = False  # may be false on a Hopper GPU, to run what other GPUs run

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.uses_hopper else "sm_{}{}".format(*self.capability)

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)

    def shared_bytes_of_block(self) -> int:
        return self.shared_bytes - _SHARED_BYTES_OF_SYSTEM

    def shared_bytes_beside(self, other_block: int) -> int:
        return self.shared_bytes_of_block() - round_up(other_block + _SHARED_BYTES_OF_SYSTEM, 1024)


@dataclass(frozen=True)
class Shape:
    """A layer as the kernels see it."""

    encoding: Encoding
    rows: int
    steps: int
    gathers: bool = False

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, TILE_ROWS)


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
        return self.warps * round_up(max(stage, sums) + 16, 128) + staged_token

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        return self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        return ceil_div(row_tiles, self.tiles), ceil_div(tokens, self.tokens)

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
        ring = stages * (self.block_tiles * encoding.tile_bytes + self.tokens * STEP_COLUMNS * 2)
        pieces = round_up(4 * self.warpgroups * self.tokens // 16, self.split)
        inbox = self.teams * pieces * self.tiles * TILE_ROWS * 16 * 4 if self.ways > 1 else 0
        staging = 4 * self.teams * self.warpgroups * 16 * (self.tiles * TILE_ROWS + 8) * 2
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
        d = ",".join(f"%{i}" for i in range(count))
        a = ",".join(f"%{count + i}" for i in range(4))
        return _defines(self, encoding) | {
            "LAUNCH_REGISTERS": registers[0],
            "CONSUMER_REGISTERS": registers[1],
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "WGMMA_SHAPE": f'"m64n{self.tokens}k16"',
            "WGMMA_OPERANDS": f'"{{{d}}},{{{a}}},%{count + 4}"',
            "WGMMA_ACCUMULATORS": ",".join(f'"+f"(d[{i}])' for i in range(count)),
        }


Tile = MmaTile | WgmmaTile


def _defines(tile: Tile, encoding: Encoding) -> dict[str, int | str]:
    own = {field.name.upper(): int(getattr(tile, field.name)) for field in fields(tile)}
    return encoding.defines() | own | {"SHARED_BYTES": tile.shared_bytes(encoding)}
