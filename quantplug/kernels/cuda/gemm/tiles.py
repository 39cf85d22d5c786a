"""The tiles of the GEMM kernels: the resources that each needs, and the macros that it is compiled with.

A `Tile` is one configuration of a kernel. Its fields become the kernel's macros, and are stored in the tuning file.
tile_choice.py chooses among them.

A row tile is another thing: 16 rows of the weight. Heights count row tiles, and widths count steps of 128 columns.
"""

from dataclasses import dataclass, fields
from typing import ClassVar

from quantplug.kernels.cuda.gemm.columns import STEP_COLUMNS
from quantplug.kernels.cuda.gemm.layout import TILE_ROWS, Encoding
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.kernels.cuda.runtime.numbers import PTX_TYPES
from quantplug.packing import ceil_div, round_up

_REGISTERS = 1 << 16  # in one multiprocessor
_PRODUCER_REGISTERS = 32


@dataclass(frozen=True)
class MmaTile:
    """A configuration of csrc/mma_gemm.cu, the kernel for small batches."""

    source: ClassVar[str] = "mma_gemm"
    split: ClassVar[int] = 1

    tokens: int  # per block
    tiles: int  # the row tiles of a block
    warps: int  # the warps of a block, which take turns at the steps
    blocks_per_sm: int
    bulk: bool  # whether Hopper's copy engine (TMA) fetches the weights
    gathered_steps: int = 0  # the width of `x` if the kernel gathers its one token itself, or else 0

    @property
    def threads(self) -> int:
        """Return the threads of a block."""
        return 32 * self.warps

    @property
    def block_height(self) -> int:
        """Return the row tiles of a block."""
        return self.tiles

    def shared_bytes(self, encoding: Encoding) -> int:
        """Return the shared memory of a block. Each warp has one stage, which it reuses for its sums."""
        stage = self.tiles * encoding.tile_bytes + self.tokens * STEP_COLUMNS * 2
        sums = self.tokens * (self.tiles * TILE_ROWS + 4) * 4
        staged_token = self.gathered_steps * STEP_COLUMNS * 2 + 16 if self.gathered_steps else 0
        global_scales = self.tiles * TILE_ROWS * 4 if encoding.has_global_scales else 0
        return self.warps * round_up(max(stage, sums) + 16, 128) + staged_token + global_scales

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        """Return whether a block fits in shared memory."""
        return self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        """Return the launch grid, as blocks of rows by blocks of tokens."""
        return ceil_div(row_tiles, self.tiles), ceil_div(tokens, self.tokens)

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        """Return the macros that the kernel is compiled with."""
        return {"BY_PAIR": 0, "GATED": 0} | _defines(self, encoding)


@dataclass(frozen=True)
class PairTile(MmaTile):
    """An `MmaTile` for a stack, whose blocks find their tokens in the unsorted expert ids. See csrc/pairs.cuh."""

    gated: bool = False  # whether half of a block's row tiles are the gate's, and half the up projection's

    @property
    def run_height(self) -> int:
        """Return the row tiles that one copy fetches."""
        return self.tiles // 2 if self.gated else self.tiles

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        """Return the launch grid, as blocks of rows by pairs. `tokens` counts the pairs."""
        return ceil_div(row_tiles, self.tiles), tokens

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        """Return the macros that the kernel is compiled with."""
        return super().defines(encoding) | {"BY_PAIR": 1}


@dataclass(frozen=True)
class BatchMmaTile:
    """A configuration of csrc/batch_mma_gemm.cu, the kernel for medium batches on GPUs without `wgmma`."""

    source: ClassVar[str] = "batch_mma_gemm"
    split: ClassVar[int] = 1
    bulk: ClassVar[bool] = False

    tokens: int  # per block
    tiles: int  # the row tiles of a warp
    warps: int  # the warps of a team, which share `x`
    teams: int  # the teams of a block, which take turns at the steps
    depth: int  # the stages in a team's ring buffer

    @property
    def threads(self) -> int:
        """Return the threads of a block."""
        return 32 * self.warps * self.teams

    @property
    def block_height(self) -> int:
        """Return the row tiles of a block."""
        return self.warps * self.tiles

    def stage_bytes(self, encoding: Encoding) -> int:
        """Return the size of a stage, which holds one step of the block's weights and tokens."""
        return round_up(self.block_height * encoding.tile_bytes + self.tokens * STEP_COLUMNS * 2, 128)

    def shared_bytes(self, encoding: Encoding) -> int:
        """Return the shared memory of a block. The teams reuse their rings for their sums."""
        sums = self.tokens * (self.block_height * TILE_ROWS + 4) * 4
        return self.teams * max(self.depth * self.stage_bytes(encoding), sums)

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        """Return whether a block fits in registers and in shared memory."""
        registers = self.tiles * (self.tokens // 2 + 2 * encoding.bits + 12)  # sums, codes and unpacked weights
        return registers <= 208 and self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        """Return the launch grid, as blocks of tokens by blocks of rows."""
        return ceil_div(tokens, self.tokens), ceil_div(row_tiles, self.block_height)

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        """Return the macros that the kernel is compiled with."""
        return _defines(self, encoding)


@dataclass(frozen=True)
class WgmmaTile:
    """A configuration of csrc/wgmma_gemm.cu, the Hopper kernel. A patch is `block_height` by `tokens` of the output."""

    source: ClassVar[str] = "wgmma_gemm"
    bulk: ClassVar[bool] = True

    tokens: int  # per patch
    warpgroups: int  # the consumer warpgroups of a team
    tiles: int  # the row tiles of a warp
    split: int  # the blocks of a cluster, which share the steps of one patch
    teams: int  # the teams of a block, which share those steps further
    depth: int  # the stages in a team's ring buffer
    own_inbox: bool  # whether partial sums arrive in memory apart from the ring, which saves a cluster barrier

    @property
    def threads(self) -> int:
        """Return the threads of a block: the consumer warpgroups, and one warpgroup for the producers."""
        return 128 * (self.teams * self.warpgroups + 1)

    @property
    def ways(self) -> int:
        """Return the split-K factor: the number of teams, across the cluster, that share one patch."""
        return self.split * self.teams

    @property
    def block_height(self) -> int:
        """Return the row tiles of a block."""
        return 4 * self.warpgroups * self.tiles

    @property
    def has_big_blocks(self) -> bool:
        """Return whether a block has over 256 rows, or over three consumer warpgroups.

        Such blocks cover a tall layer in one round, and hide more of the latency of unpacking.
        """
        return self.block_height * TILE_ROWS > 256 or self.teams * self.warpgroups > 3

    def registers(self) -> tuple[int, int] | None:
        """Return a thread's registers at launch, and a consumer's once the producers have given up theirs.

        Return None if a multiprocessor has too few.
        """
        consumers = self.teams * self.warpgroups
        accumulators = self.tiles * self.tokens // 2
        # Where it costs nothing, a quarter stays free, so that the block starts while a gather still runs.
        for budget, unpacking in ((_REGISTERS * 3 // 4, 40), (_REGISTERS, 26)):
            launch = min(budget // self.threads // 8 * 8, 240)
            consumer = min(launch + (launch - _PRODUCER_REGISTERS) // consumers // 8 * 8, 240)
            if consumer >= accumulators + unpacking * (self.tiles + 1) and launch >= self.tokens // 2 + 32:
                return launch, consumer
        return None

    def shared_bytes(self, encoding: Encoding) -> int:
        """Return the shared memory of a block: the rings, the inbox of partial sums, staged outputs and barriers."""
        stages = self.teams * self.depth
        x_itemsize = 1 if encoding.quantized_x else 2
        ring = stages * (self.block_height * encoding.tile_bytes + self.tokens * STEP_COLUMNS * x_itemsize)
        pieces = round_up(4 * self.warpgroups * self.tokens // 16, self.split)
        inbox = self.teams * pieces * self.tiles * TILE_ROWS * 16 * 4 if self.ways > 1 else 0
        ring_and_inbox = ring + inbox if self.own_inbox else max(ring, inbox)
        token_scales = 4 * self.tokens if encoding.quantized_x else 0
        warp_bytes = 16 * (self.tiles * TILE_ROWS + 8) * 2 + token_scales
        staging = 4 * self.teams * self.warpgroups * warp_bytes
        barriers = 16 * (stages + 2)
        return ring_and_inbox + staging + barriers

    def fits(self, encoding: Encoding, gpu: Gpu) -> bool:
        """Return whether a block can read the codes, and fits in registers and in shared memory."""
        # FP8 codes come in one TMA box, of at most 256 rows. More warpgroups were not timed with them.
        if self.has_big_blocks and encoding.is_row_major:
            return False
        return self.registers() is not None and self.shared_bytes(encoding) <= gpu.shared_bytes_of_block()

    def patches(self, tokens: int, row_tiles: int) -> int:
        """Return the number of patches that cover the output."""
        return ceil_div(row_tiles, self.block_height) * ceil_div(tokens, self.tokens)

    def grid(self, tokens: int, row_tiles: int, gpu: Gpu) -> tuple[int, int]:
        """Return the launch grid: one cluster a patch with split-K, or else blocks that loop over the patches."""
        patches = self.patches(tokens, row_tiles)
        blocks = patches * self.split if self.ways > 1 else min(patches, gpu.multiprocessors)
        return blocks, 1

    def defines(self, encoding: Encoding) -> dict[str, int | str]:
        """Return the macros that the kernel is compiled with. They include the text of the `wgmma` instruction."""
        registers = self.registers()
        assert registers is not None
        launch_registers, consumer_registers = registers
        # The immediates are the signs of A and B, and whether B is transposed. Not every type takes them.
        if encoding.int8_x:
            depth_and_types = "k32.s32.s8.s8"
            immediates = ""
        elif encoding.quantized_x:
            depth_and_types = "k32.f32.e4m3.e4m3"
            immediates = ",1,1"
        else:
            ptx_type = PTX_TYPES[encoding.activation_dtype]
            depth_and_types = f"k16.f32.{ptx_type}.{ptx_type}"
            immediates = ",1,1,0"
        # The asm operands are the accumulators, the descriptor of B, and then A: a descriptor, or four registers.
        accumulators = self.tokens // 2
        constraint = "r" if encoding.int8_x else "f"
        a_in_shared = encoding.quantized_x and encoding.fp8_groups and self.tiles == 1
        d = _operand_vector(0, accumulators)
        b = f"%{accumulators}"
        a = f"%{accumulators + 1}" if a_in_shared else _operand_vector(accumulators + 1, 4)
        return _defines(self, encoding) | {
            "A_IN_SHARED": int(a_in_shared),
            "LAUNCH_REGISTERS": launch_registers,
            "CONSUMER_REGISTERS": consumer_registers,
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "WGMMA_SHAPE": f'"m64n{self.tokens}{depth_and_types}"',
            "WGMMA_OPERANDS": f'"{d},{a},{b},1{immediates}"',
            "WGMMA_ACCUMULATORS": ",".join(f'"+{constraint}"(d[{i}])' for i in range(accumulators)),
        }


Tile = MmaTile | BatchMmaTile | WgmmaTile
"""One configuration of a GEMM kernel.

Its field `tiles` is a height, in row tiles of 16 rows, and has that name in the tuning file and as the macro TILES.
Any other `tiles`, such as `Gemm.tiles`, holds configurations.
"""


def _operand_vector(first: int, count: int) -> str:
    """Return a PTX vector of consecutive asm operands, such as `{%4,%5}`."""
    return "{" + ",".join(f"%{first + i}" for i in range(count)) + "}"


def _defines(tile: Tile, encoding: Encoding) -> dict[str, int | str]:
    """Return the macros that all GEMM kernels take: the encoding, each field of the tile, and the shared memory."""
    tile_fields = {field.name.upper(): int(getattr(tile, field.name)) for field in fields(tile)}
    return encoding.defines() | tile_fields | {"SHARED_BYTES": tile.shared_bytes(encoding)}
