"""How the decode kernel divides its work, and what that costs in shared memory."""

from dataclasses import dataclass, replace
from functools import cache

from quantplug.errors import KernelError
from quantplug.kernels.attention import RECENT_PAGES, page_bytes, recent_page_bytes
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.packing import ceil_div

TILE_QUERIES = 8  # the width of one `mma`

# By head size: how many warps a multiprocessor has registers for, with one tile of queries each, with two, and so on.
_RESIDENT_WARPS = {64: (20, 16, 12, 8), 128: (16, 12, 8), 256: (12, 8), 512: (8,)}
_BYTES_IN_FLIGHT = 96 * 1024  # for each multiprocessor: about three times its bandwidth times the memory's latency


@dataclass(frozen=True)
class DecodeTile:
    """The settings of csrc/decode.cu and csrc/merge.cu. Any that fit the GPU give right results."""

    tiles: int
    """The tiles of queries that a block takes. Further queries of a KV head go to other blocks."""
    warps: int
    blocks: int
    """The blocks that run at once on a multiprocessor."""
    stages: int
    """The pages that a warp has asked for at a time."""
    least_share: int = 4
    """The fewest pages that are worth a block."""
    full_share: int = 8
    """The pages that a block gets before its multiprocessor's other blocks get any."""
    request_cost: int = 8
    """What a block spends on starting and finishing a request, in pages."""
    prefetches: bool = True
    """Whether a block's first pages go to the L2 while the previous kernel still runs."""

    @property
    def queries(self) -> int:
        return TILE_QUERIES * self.tiles

    def shared_bytes(self, head_size: int) -> int:
        """Return the size of `Shared` in csrc/decode.cu."""
        of_warp = max(self.stages * page_bytes(head_size), self.queries * part_bytes(head_size))
        additions = page_bytes(head_size) + RECENT_PAGES * recent_page_bytes(head_size)
        return self.warps * of_warp + additions + self.queries * (2 * head_size + 16)

    def fits(self, head_size: int, gpu: Gpu) -> bool:
        """Return whether a multiprocessor has the shared memory for all its blocks."""
        return gpu.resident_blocks(self.shared_bytes(head_size)) >= self.blocks


def part_bytes(head_size: int) -> int:
    """Return the size of `Part` in csrc/parts.cuh."""
    return 4 * head_size + 16


@cache
def choose_tile(head_size: int, queries: int, gpu: Gpu) -> DecodeTile:
    """Return the settings for a request with this many queries for each KV head."""
    resident_warps = _RESIDENT_WARPS[head_size]
    all_tiles = ceil_div(queries, TILE_QUERIES)
    tiles = ceil_div(all_tiles, ceil_div(all_tiles, len(resident_warps)))
    shapes = [(4, blocks) for blocks in range(resident_warps[tiles - 1] // 4, 0, -1)]
    for warps, blocks in [*shapes, (3, 1)]:
        tile = DecodeTile(tiles, warps, blocks, ceil_div(_BYTES_IN_FLIGHT, warps * blocks * page_bytes(head_size)))
        for stages in range(max(tile.stages, 2), 1, -1):
            if replace(tile, stages=stages).fits(head_size, gpu):
                return replace(tile, stages=stages)
    raise KernelError(f"{gpu.name} has too little shared memory for attention with heads of size {head_size}")
