"""The operations on a 4-bit KV cache. These docstrings are their specification.

What a request reads for its token at position `p` is `Statistics.restore` of the sum of up to three vectors:

1. The token in its page, which is always there. Pages alone are a whole cache, so they may be shared and copied.
2. Token 0 of `Statistics.first`, if `p` is 0.
3. Its correction in `Cache.recent`, which brings it to 8 bits. That counts only if the token lies in the request's
   last two pages, and the tag beside the correction is the request's ticket and `p`. So a correction may be absent,
   but it is never another request's, and never that of a rejected draft.

All three are laid out as pages, so a kernel adds them up with the code that reads one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from quantplug.kernels.attention.statistics import Statistics

MAX_QUERIES = 8
"""The most new tokens that a request may have in `CacheKernels.decode`."""


@dataclass(frozen=True)
class Cache:
    """One layer's cache. Layers that share a cache share all of this."""

    pages: Tensor
    """uint8 `[blocks, KV heads, page_bytes]`. The first two strides are any multiples of 16.

    A place that holds no token of the request at hand may hold any bytes, such as scales that are NaN.
    """
    recent: Tensor
    """uint8 `[rows, KV heads, RECENT_PAGES, recent_page_bytes]`, zero at first. The first stride is any multiple of 16.

    The corrections for page `i` of a request lie in `recent[row, head, i % RECENT_PAGES]`.
    """
    statistics: Statistics

    def of_heads(self, heads: slice) -> Self:
        """Return a view of some adjacent KV heads."""
        statistics = Statistics(
            self.statistics.means[heads], self.statistics.gains[heads], self.statistics.first[heads]
        )
        return type(self)(self.pages[:, heads], self.recent[:, heads], statistics)


@dataclass(frozen=True)
class Batch:
    """The requests of one step. The tensors are on the cache's device, and the host never reads them.

    A CUDA graph is replayed with other numbers in them. It pads with requests that have a length of 0.
    """

    starts: Tensor
    """int32 `[requests + 1]`. Request `r` has its new tokens, which may be none, in rows `starts[r]:starts[r + 1]`."""
    lengths: Tensor
    """int32 `[requests]`. The tokens of each request, the new ones included, which are its last."""
    table: Tensor
    """int32 `[requests, width]`, with any first stride. Position `p` is token `p % 16` of block `table[r, p // 16]`.

    An entry that holds no token which the operation needs may be any number.
    """
    owners: Tensor
    """int32 `[requests, 2]`, contiguous: the request's row of `Cache.recent`, or -1 for none, and its ticket.

    No two requests of a batch have the same row. A ticket is not 0, and is new whenever a request starts or resumes.
    """

    def of_requests(self, requests: slice) -> Self:
        """Return a view of some adjacent requests. Their new tokens stay in the same rows."""
        starts = self.starts[requests.start : requests.stop + 1]
        return type(self)(starts, self.lengths[requests], self.table[requests], self.owners[requests])


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into weights."""

    scale: float
    """A score is `scale * query @ key`."""
    window: int | None = None
    """A query sees only this many tokens, its own included."""
    softcap: float | None = None
    """A score becomes `softcap * tanh(score / softcap)`."""
    sinks: Tensor | None = None
    """float32 `[query heads]`: one more score in each softmax, which is neither scaled nor capped, and has no value."""


class CacheKernels(ABC):
    """The operations. None waits for the device, and each can be captured in a CUDA graph.

    Queries, keys, values and results have the shape `[rows, heads, size]`, and are all float16 or all bfloat16. Their
    last stride is 1, and the others are any multiples of 8. The size is one of `HEAD_SIZES`.
    """

    @abstractmethod
    def write(self, cache: Cache, batch: Batch, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store the new tokens of each request, however many. No other token's bytes change.

        `slots` is int64 `[rows]`: 16 times a token's block, plus its place in the page. A row is skipped if its slot
        is negative, or if it belongs to no request.

        Let `y` be `Statistics.transform` of the token, less `Statistics.first_token` at position 0. The page gets
        `encode(y)`. If the request has a row and the token lies in its last two pages, `recent` gets the tag and
        `encode(y - encode(y).decoded())`. Implementations may differ where float32 sums round a code the other way.
        """

    @abstractmethod
    def decode(
        self, cache: Cache, batch: Batch, queries: Tensor, max_queries: int, scoring: Scoring, out: Tensor
    ) -> None:
        """Write into `out` the causal attention of each request's new tokens, which have been written already.

        No request has more than `max_queries` new tokens, which is at most `MAX_QUERIES`. Query head `h` reads KV
        head `h // (query heads // KV heads)`, for any such ratio. A query that sees no token, as in padding, gives
        zeros. Rows of `out` that belong to no request stay as they are.

        A GPU may read the batch and the statistics early, so they must not change after the step's first `write`.
        """

    @abstractmethod
    def unpack(self, cache: Cache, batch: Batch, starts: Tensor, keys: Tensor, values: Tensor) -> None:
        """Fill rows `starts[r]:starts[r + 1]` of `keys` and `values` with as many of request `r`'s last tokens.

        `starts` is int32 `[requests + 1]`, runs from 0 to `len(keys)`, and asks for no more than a request has.
        `batch.starts` is not used. A result beyond the range of the type saturates.
        """
