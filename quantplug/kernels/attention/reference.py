"""The cache's operations in plain torch. They serve on a CPU, and other implementations are tested against them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from quantplug.kernels.attention.base import Batch, Cache, CacheKernels, Scoring
from quantplug.kernels.attention.layout import (
    PAGE_TOKENS,
    RECENT_PAGES,
    pack_pages,
    pack_recent_pages,
    unpack_pages,
    unpack_recent_pages,
)
from quantplug.kernels.attention.rounding import Coded, encode
from quantplug.kernels.attention.statistics import Statistics

QUERIES_AT_ONCE = 128
"""This bounds the memory of the scores."""


class _Request(NamedTuple):
    rows: slice
    length: int
    blocks: Tensor
    recent_row: int
    ticket: int

    def positions(self) -> Tensor:
        """Return the positions of the tokens in `rows`."""
        return torch.arange(self.rows.start - self.rows.stop, 0, device=self.blocks.device) + self.length

    def tags(self, positions: Tensor) -> Tensor:
        """Return the tags of these positions, as `[tokens, 1, 2]`."""
        return torch.stack([torch.full_like(positions, self.ticket), positions], -1).int()[:, None]


class ReferenceKernels(CacheKernels):
    """One request at a time, in float32. Unlike a GPU's kernels, it reads the batch on the host, and takes float32."""

    def write(self, cache: Cache, batch: Batch, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        for request in _requests(batch, batch.starts):
            is_kept = slots[request.rows] >= 0
            if not is_kept.any():
                continue
            positions = request.positions()[is_kept]
            tokens = torch.stack([keys[request.rows], values[request.rows]], -2)[is_kept]
            coded, corrections = encode_tokens(cache.statistics, tokens, positions)
            _write_pages(cache.pages, slots[request.rows][is_kept], coded)
            if request.recent_row >= 0:
                _write_recent(cache.recent[request.recent_row], request, positions, corrections)

    def decode(
        self, cache: Cache, batch: Batch, queries: Tensor, max_queries: int, scoring: Scoring, out: Tensor
    ) -> None:
        for request in _requests(batch, batch.starts):
            if request.length == 0:
                out[request.rows] = 0
                continue
            count = request.rows.stop - request.rows.start
            first = max(request.length - count - scoring.window + 1, 0) if scoring.window else 0
            keys, values = _read(cache, request, first).unbind(-2)
            out[request.rows] = _saturated(attend_causally(queries[request.rows], keys, values, scoring), out.dtype)

    def unpack(self, cache: Cache, batch: Batch, starts: Tensor, keys: Tensor, values: Tensor) -> None:
        for request in _requests(batch, starts):
            tokens = _read(cache, request, int(request.positions()[0]))
            keys[request.rows], values[request.rows] = _saturated(tokens, keys.dtype).unbind(-2)


def encode_tokens(statistics: Statistics, tokens: Tensor, positions: Tensor) -> tuple[Coded, Coded]:
    """Return what the pages hold for `[tokens, KV heads, key or value, size]`, and the corrections to that."""
    y = statistics.transform(tokens)
    y[positions == 0] -= statistics.first_token()
    coded = encode(y)
    return coded, encode(y - coded.decoded())


def restore_tokens(statistics: Statistics, y: Tensor, positions: Tensor) -> Tensor:
    """Return the keys and values that the decoded results of `encode_tokens`, or their sum, stand for."""
    return statistics.restore(y + (positions == 0).view(-1, 1, 1, 1) * statistics.first_token())


def is_recent(positions: Tensor, last: Tensor | int) -> Tensor:
    """Return which positions may have corrections while a request's last token is at position `last`."""
    return positions // PAGE_TOKENS > last // PAGE_TOKENS - RECENT_PAGES


def attend_causally(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """Return the float32 attention of one request, whose last query and last key are the same token's."""
    positions = torch.arange(len(keys) - len(queries), len(keys), device=keys.device)
    results = []
    for some, own in zip(queries.split(QUERIES_AT_ONCE), positions.split(QUERIES_AT_ONCE), strict=True):
        ages = own[:, None] - torch.arange(len(keys), device=keys.device)
        visible = (ages >= 0) & (ages < (scoring.window or len(keys)))
        results.append(attend(some, keys, values, visible, scoring))
    return torch.cat(results)


def attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """Return the float32 attention of `[rows, heads, size]` tensors. `visible` stands in for `scoring.window`."""
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped * scoring.scale, keys.float())
    if scoring.softcap:
        scores = scoring.softcap * (scores / scoring.softcap).tanh()
    scores.masked_fill_(~visible, -torch.inf)
    if scoring.sinks is not None:
        sinks = scoring.sinks.view(*scores.shape[:2], 1, 1).expand(-1, -1, len(queries), 1)
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : len(keys)]
    out = torch.einsum("hgqk,khd->qhgd", weights, values.float()).flatten(1, 2)
    return torch.where(visible.any(-1)[:, None, None], out, 0)


def _requests(batch: Batch, starts: Tensor) -> Iterator[_Request]:
    """Yield the requests that have rows."""
    columns = pairwise(starts.tolist()), batch.lengths.tolist(), batch.table, batch.owners.tolist()
    for (start, end), length, blocks, (row, ticket) in zip(*columns, strict=True):
        if end > start:
            yield _Request(slice(start, end), length, blocks, row, ticket)


def _write_pages(pages: Tensor, slots: Tensor, tokens: Coded) -> None:
    blocks, block_of_token = (slots // PAGE_TOKENS).unique(return_inverse=True)
    held = unpack_pages(pages[blocks])
    for old, new in zip(held, tokens, strict=True):
        old[block_of_token, :, slots % PAGE_TOKENS] = new
    pages[blocks] = pack_pages(held)


def _write_recent(row: Tensor, request: _Request, positions: Tensor, corrections: Coded) -> None:
    chosen = is_recent(positions, request.length - 1)
    held, tags = unpack_recent_pages(row.transpose(0, 1))
    for old, new in zip((*held, tags), (*corrections, request.tags(positions)), strict=True):
        old[_recent_places(positions[chosen])] = new[chosen]
    row.copy_(pack_recent_pages(held, tags).transpose(0, 1))


def _recent_places(positions: Tensor) -> tuple[Tensor, slice, Tensor]:
    """Return the index of these positions into `[recent pages, KV heads, 16 tokens]`."""
    return positions // PAGE_TOKENS % RECENT_PAGES, slice(None), positions % PAGE_TOKENS


def _read(cache: Cache, request: _Request, first: int) -> Tensor:
    """Return a request's tokens from position `first` on, as float32 `[tokens, KV heads, key or value, size]`."""
    positions = torch.arange(first, request.length, device=cache.pages.device)
    blocks = request.blocks[first // PAGE_TOKENS : (request.length - 1) // PAGE_TOKENS + 1]
    y = unpack_pages(cache.pages[blocks]).decoded().transpose(1, 2).flatten(0, 1)
    y = y[first % PAGE_TOKENS :][: len(positions)]
    if request.recent_row >= 0:
        recent = positions[is_recent(positions, request.length - 1)]
        corrections, tags = unpack_recent_pages(cache.recent[request.recent_row].transpose(0, 1))
        places = _recent_places(recent)
        is_own = (tags[places] == request.tags(recent)).all(-1)
        y[-len(recent) :] += torch.where(is_own[..., None, None], corrections.decoded()[places], 0)
    return restore_tokens(cache.statistics, y, positions)


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
