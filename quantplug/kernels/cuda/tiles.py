"""The compile-time shapes of the GEMM kernels, and the resources that each needs."""

from dataclasses import dataclass, fields
from typing import ClassVar

from quantplug.kernels.cuda.columns import STEP_COLUMNS
from quantplug.kernels.cuda.layout import TILE_ROWS, Encoding
from quantplug.packing import ceil_div, round_up

_SHARED_BYTES_OF_SYSTEM = 1024  # in every block


@dataclass(frozen=True)
class Gpu:
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    uses_hopper: bool = False  # may be false on a Hopper GPU, to run what other GPUs run

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.uses_hopper else "sm_{}{}".format(*self.capability)

    def shared_bytes_of_block(self, blocks_per_sm: int = 1) -> int:
        return self.shared_bytes // blocks_per_sm - _SHARED_BYTES_OF_SYSTEM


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
    depth: int
    blocks_per_sm: int
    x_depth: int = 1
    bulk: int = 0
    early: int = 1
    subtract: int = 0
    trigger: int = 0

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def shared_bytes(self, encoding: Encoding) -> int:
        ring = self.depth * self.tiles * encoding.tile_bytes + self.x_depth * self.tokens * (STEP_COLUMNS + 8) * 2
        sums = self.tokens * (self.tiles * TILE_ROWS + 4) * 4
        return self.warps * (max(ring, sums) + round_up(8 * self.depth, 16))

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        return ceil_div(row_tiles, self.tiles), ceil_div(tokens, self.tokens)

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        return _defines(self, encoding)


@dataclass(frozen=True)
class WgmmaTile:
    """See csrc/wgmma_gemm.cu."""

    source: ClassVar[str] = "wgmma_gemm"

    tokens: int
    warpgroups: int
    tiles: int
    split: int
    depth: int
    blocks_per_sm: int
    own_inbox: bool = False
    batch: int = 2
    trigger: int = 0

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def block_tiles(self) -> int:
        return 4 * self.warpgroups * self.tiles

    def shared_bytes(self, encoding: Encoding) -> int:
        ring = self.depth * (self.block_tiles * encoding.tile_bytes + self.tokens * STEP_COLUMNS * 2)
        pieces = round_up(4 * self.warpgroups * self.tokens // 16, self.split)
        inbox = pieces * self.tiles * TILE_ROWS * 16 * 4 if self.split > 1 else 0
        staging = 4 * self.warpgroups * 16 * (self.tiles * TILE_ROWS + 8) * 2
        return (ring + inbox if self.own_inbox else max(ring, inbox)) + staging + 16 * (self.depth + 1)

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        patches = ceil_div(row_tiles, self.block_tiles) * ceil_div(tokens, self.tokens)
        return patches * self.split if self.split > 1 else min(patches, gpu.multiprocessors * self.blocks_per_sm), 1

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        count = self.tokens // 2
        d = ",".join(f"%{i}" for i in range(count))
        a = ",".join(f"%{count + i}" for i in range(4))
        return _defines(self, encoding) | {
            "WGMMA_SHAPE": f'"m64n{self.tokens}k16"',
            "WGMMA_OPERANDS": f'"{{{d}}},{{{a}}},%{count + 4}"',
            "WGMMA_ACCUMULATORS": ",".join(f'"+f"(d[{i}])' for i in range(count)),
        }


Tile = MmaTile | WgmmaTile


def _defines(tile: Tile, encoding: Encoding) -> dict[str, int | str]:
    own = {field.name.upper(): int(getattr(tile, field.name)) for field in fields(tile)}
    return encoding.defines() | own | {"SHARED_BYTES": tile.shared_bytes(encoding)}
