"""Loads and launches the 4-bit KV cache's kernels."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.attention import MAX_QUERIES, Batch, Cache, CacheKernels, Scoring
from quantplug.kernels.cuda.attention.arguments import Decode, Tokens, batch_struct, cache_struct, rows_struct
from quantplug.kernels.cuda.attention.build import (
    MOST_WAYS,
    TOKEN_THREADS,
    Heads,
    build_decode,
    build_merge,
    build_tokens,
)
from quantplug.kernels.cuda.attention.tiles import DecodeTile, choose_tile, part_bytes
from quantplug.kernels.cuda.runtime import driver
from quantplug.kernels.cuda.runtime.device import Gpu, gpu_of
from quantplug.packing import ceil_div

_NO_WINDOW = 2**30
_LEAST_MERGE_WARPS = 4  # in a block
_RESIDENT_MERGE_WARPS = 32  # on a multiprocessor
_PARTS_AT_ONCE = 4  # that a merging warp loads

TileRule = Callable[[int, int, Gpu], DecodeTile]


class CudaCacheKernels(CacheKernels):
    """The operations for compute capability 8.0 and up. `tile_rule` lets a benchmark try other settings.

    The first call with a head size and a type loads kernels, so it must come before a CUDA graph is captured.
    """

    def __init__(self, tile_rule: TileRule = choose_tile) -> None:
        self._tile_rule = tile_rule

    def write(self, cache: Cache, batch: Batch, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        _move_tokens("write_tokens", cache, batch_struct(batch, batch.starts), keys, values, slots)

    def unpack(self, cache: Cache, batch: Batch, starts: Tensor, keys: Tensor, values: Tensor) -> None:
        _move_tokens("unpack_tokens", cache, batch_struct(batch, starts), keys, values, None)

    def decode(
        self, cache: Cache, batch: Batch, queries: Tensor, max_queries: int, scoring: Scoring, out: Tensor
    ) -> None:
        if max_queries > MAX_QUERIES:
            raise KernelError(f"decode attention takes up to {MAX_QUERIES} new tokens a request, not {max_queries}")
        requests = batch.lengths.shape[0]
        if not requests or not max_queries:
            return
        _, query_heads, size = queries.shape
        kv_heads = cache.pages.shape[1]
        group = query_heads // kv_heads
        heads = Heads(size, queries.dtype)
        gpu = gpu_of(queries.device)
        by_tokens = _decode_functions(heads, group, bool(scoring.softcap), self._tile_rule, queries.device)
        tile, attend = by_tokens[max_queries]

        columns = kv_heads * ceil_div(max_queries * group, tile.queries)
        workers = max(gpu.multiprocessors * tile.blocks // columns, 1)
        request_queries = max_queries * query_heads
        ways = _merge_ways(requests * request_queries, workers, gpu)
        parts_bytes = (workers + requests) * request_queries * part_bytes(size)
        scratch = queries.new_empty(parts_bytes + 8 * requests, dtype=torch.uint8)  # the parts, and then the spans
        decode = Decode(
            rows_struct(queries),
            rows_struct(out),
            scratch.data_ptr(),
            scratch.data_ptr() + parts_bytes,
            *driver.addresses(scoring.sinks),
            group,
            max_queries,
            min(scoring.window or _NO_WINDOW, _NO_WINDOW),
            ways,
            scoring.scale,
            scoring.softcap or 0,
        )
        structs = cache_struct(cache), batch_struct(batch, batch.starts), decode
        arguments = list(map(ctypes.addressof, structs))
        attend.launch((columns, workers), 32 * tile.warps, attend.shared_bytes, *arguments)
        warps = max(ways, _LEAST_MERGE_WARPS)
        grid = requests, ceil_div(request_queries * ways, warps)
        _merge_function(heads, queries.device).launch(grid, 32 * warps, warps * part_bytes(size), *arguments)


def _merge_ways(queries: int, workers: int, gpu: Gpu) -> int:
    """Return how many warps share a query's parts: a power of two, for which all warps still run at once."""
    room = gpu.multiprocessors * _RESIDENT_MERGE_WARPS // queries
    ways = max(min(room, 2 * workers // _PARTS_AT_ONCE, MOST_WAYS), 1)
    return 1 << ways.bit_length() - 1


def _move_tokens(
    name: str, cache: Cache, batch: ctypes.Structure, keys: Tensor, values: Tensor, slots: Tensor | None
) -> None:
    """Launch one of the kernels in csrc/tokens.cu."""
    rows, kv_heads, size = keys.shape
    if not rows:
        return
    structs = cache_struct(cache), batch, Tokens(rows_struct(keys), rows_struct(values), *driver.addresses(slots), rows)
    heads = Heads(size, keys.dtype)
    grid = ceil_div(rows * size // heads.lane_channels, TOKEN_THREADS), 2 * kv_heads
    function = _token_function(name, heads, keys.device)
    function.launch(grid, TOKEN_THREADS, 0, *map(ctypes.addressof, structs))


@cache
def _token_function(name: str, heads: Heads, device: torch.device) -> driver.Function:
    # It uses no shared memory. But by asking for some, the write lets the decode kernel start beside it.
    return _load(build_tokens(heads, gpu_of(device)), name, device, shared_bytes=16 if name == "write_tokens" else 0)


@cache
def _merge_function(heads: Heads, device: torch.device) -> driver.Function:
    return _load(build_merge(heads, gpu_of(device)), "merge_parts", device, MOST_WAYS * part_bytes(heads.size))


@cache
def _decode_functions(
    heads: Heads, group: int, has_softcap: bool, tile_rule: TileRule, device: torch.device
) -> dict[int, tuple[DecodeTile, driver.Function]]:
    """Return the tile and the kernel for each number of new tokens, so that none is compiled while serving."""
    tiles = {tokens: tile_rule(heads.size, tokens * group, gpu_of(device)) for tokens in range(1, MAX_QUERIES + 1)}
    return {tokens: (tile, _decode_function(heads, tile, has_softcap, device)) for tokens, tile in tiles.items()}


@cache
def _decode_function(heads: Heads, tile: DecodeTile, has_softcap: bool, device: torch.device) -> driver.Function:
    cubin = build_decode(heads, tile, has_softcap, gpu_of(device))
    return _load(cubin, "attend_pages", device, tile.shared_bytes(heads.size))


def _load(cubin: bytes, name: str, device: torch.device, shared_bytes: int) -> driver.Function:
    return driver.Function(cubin, name, device.index, shared_bytes, overlap=gpu_of(device).overlaps_launches)
