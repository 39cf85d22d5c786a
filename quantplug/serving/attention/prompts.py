"""Attention for chunks of prompts: on the chunk's own exact keys, and on the cached tokens before it, unpacked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from quantplug.kernels.attention import Batch, Cache, CacheKernels, Scoring
from quantplug.serving.attention.dense import DenseAttention, Rows
from quantplug.serving.attention.owners import to_device


class _Pass(NamedTuple):
    """Adjacent requests whose keys and values fit the workspace together, or else one request."""

    batch: Batch
    tokens: slice
    query_rows: Rows
    key_rows: Rows
    keys: int
    new_rows: Tensor
    """Where the new tokens lie among the keys."""


class Prompts:
    """Adjacent requests that each have many new tokens. `starts` and `lengths` are the batch's, on the host."""

    def __init__(self, batch: Batch, starts: np.ndarray, lengths: np.ndarray):
        self.tokens = slice(int(starts[0]), int(starts[-1]))
        self._batch = batch
        self._starts = starts
        self._lengths = lengths
        self._plans: dict[tuple[int | None, int], list[_Pass]] = {}

    def passes(self, window: int | None, room: int) -> list[_Pass]:
        """Return the passes for a layer with this window and room for so many tokens. Like layers share them."""
        if (window, room) not in self._plans:
            counts = np.diff(self._starts)
            seen = np.minimum(self._lengths, counts + window - 1) if window else self._lengths
            runs = _runs(seen.tolist(), room)
            self._plans[window, room] = [self._pass(run, counts[run], seen[run]) for run in runs]
        return self._plans[window, room]

    def _pass(self, requests: slice, counts: np.ndarray, seen: np.ndarray) -> _Pass:
        device = self._batch.starts.device
        query_starts, key_starts = (np.append(0, each.cumsum()) for each in (counts, seen))
        new_rows = np.arange(query_starts[-1]) + np.repeat((key_starts - query_starts)[1:], counts)
        return _Pass(
            self._batch.of_requests(requests),
            slice(int(self._starts[requests.start]), int(self._starts[requests.stop])),
            Rows(to_device(query_starts.astype(np.int32), device), int(counts.max())),
            Rows(to_device(key_starts.astype(np.int32), device), int(seen.max())),
            int(key_starts[-1]),
            to_device(new_rows.astype(np.int64), device),
        )


@dataclass(frozen=True)
class PromptAttention:
    """One layer's attention for prompts."""

    kernels: CacheKernels
    dense: DenseAttention
    cache: Cache
    scoring: Scoring
    workspace: Tensor
    """Flat, in the model's type. It has room for one head's keys and values of the longest request, or for more."""

    def __call__(self, prompts: Prompts, queries: Tensor, new: tuple[Tensor, Tensor] | None, out: Tensor) -> None:
        """Fill the prompts' rows of `out`. `new` is the step's keys and values, which a layer that shares lacks."""
        room = len(self.workspace) // self.cache.statistics.means.numel()
        for each in prompts.passes(self.scoring.window, room):
            own = None if new is None else (new[0][each.tokens], new[1][each.tokens])
            if own is not None and each.keys == len(each.new_rows):
                self.dense(queries[each.tokens], *own, each.query_rows, each.key_rows, self.scoring, out[each.tokens])
            else:
                self._attend_unpacked(each, queries[each.tokens], own, out[each.tokens])

    def _attend_unpacked(self, each: _Pass, queries: Tensor, new: tuple[Tensor, Tensor] | None, out: Tensor) -> None:
        """Unpack as many KV heads at a time as the workspace holds, and attend to them."""
        kv_heads, _, size = self.cache.statistics.means.shape
        group = queries.shape[1] // kv_heads
        step = len(self.workspace) // (2 * each.keys * size)
        for start in range(0, kv_heads, step):
            heads = slice(start, min(start + step, kv_heads))
            readers = slice(heads.start * group, heads.stop * group)
            shape = torch.Size([2, each.keys, heads.stop - heads.start, size])
            keys, values = self.workspace[: shape.numel()].view(shape)
            self.kernels.unpack(self.cache.of_heads(heads), each.batch, each.key_rows.starts, keys, values)
            if new is not None:
                keys.index_copy_(0, each.new_rows, new[0][:, heads])
                values.index_copy_(0, each.new_rows, new[1][:, heads])
            sinks = self.scoring.sinks
            scoring = self.scoring if sinks is None else replace(self.scoring, sinks=sinks[readers])
            self.dense(queries[:, readers], keys, values, each.query_rows, each.key_rows, scoring, out[:, readers])


def _runs(sizes: list[int], room: int) -> Iterator[slice]:
    """Cut the indices into runs whose sizes add up to `room` at most, or that have one index."""
    first = 0
    total = 0
    for index, size in enumerate(sizes):
        if total and total + size > room:
            yield slice(first, index)
            first = index
            total = 0
        total += size
    yield slice(first, len(sizes))
