"""Causal attention on keys and values that are not quantized, for several requests at once."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from quantplug.kernels.attention import Scoring
from quantplug.kernels.attention.reference import attend_causally
from quantplug.serving.attention import internals

_TRITON_TILE = 128  # Its kernel reads the block table in whole tiles, of at most this many tokens.


class Rows(NamedTuple):
    """Request `r` has rows `starts[r]:starts[r + 1]` of a tensor. `starts` is int32, on the device."""

    starts: Tensor
    longest: int


DenseAttention = Callable[[Tensor, Tensor, Tensor, Rows, Rows, Scoring, Tensor], None]
"""Takes queries, keys, values, the queries' rows, the keys' rows, the scoring and the output."""


def dense_attention(device: torch.device, head_size: int, has_sinks: bool, has_softcap: bool) -> DenseAttention:
    """Return the attention that vLLM would use for such a layer: FlashAttention where it can, and else Triton's."""
    if device.type == "cpu":
        return reference_attention
    version = internals.flash_attention_version(head_size, has_sinks, has_softcap)
    return triton_attention if version is None else partial(flash_attention, version)


def reference_attention(
    queries: Tensor, keys: Tensor, values: Tensor, query_rows: Rows, key_rows: Rows, scoring: Scoring, out: Tensor
) -> None:
    """Attend in plain torch."""
    for new, seen in zip(pairwise(query_rows.starts.tolist()), pairwise(key_rows.starts.tolist()), strict=True):
        out[slice(*new)] = attend_causally(queries[slice(*new)], keys[slice(*seen)], values[slice(*seen)], scoring)


def flash_attention(
    version: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    query_rows: Rows,
    key_rows: Rows,
    scoring: Scoring,
    out: Tensor,
) -> None:
    """Attend with this version of vLLM's FlashAttention."""
    internals.flash_attention()(
        **_common_arguments(queries, query_rows, key_rows, scoring, out),
        k=keys,
        v=values,
        cu_seqlens_k=key_rows.starts,
        s_aux=None if scoring.sinks is None else scoring.sinks.to(queries.dtype),
        fa_version=version,
    )


def triton_attention(
    queries: Tensor, keys: Tensor, values: Tensor, query_rows: Rows, key_rows: Rows, scoring: Scoring, out: Tensor
) -> None:
    """Attend with vLLM's Triton kernel. It reads only pages, so each token is given to it as one."""
    places = torch.arange(key_rows.longest + _TRITON_TILE, dtype=torch.int32, device=keys.device)
    internals.triton_attention()(
        **_common_arguments(queries, query_rows, key_rows, scoring, out),
        k=keys[:, None],
        v=values[:, None],
        seqused_k=key_rows.starts.diff(),
        block_table=key_rows.starts[:-1, None] + places,
        sinks=scoring.sinks,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )


def _common_arguments(queries: Tensor, query_rows: Rows, key_rows: Rows, scoring: Scoring, out: Tensor) -> dict:
    return {
        "q": queries,
        "out": out,
        "cu_seqlens_q": query_rows.starts,
        "max_seqlen_q": query_rows.longest,
        "max_seqlen_k": key_rows.longest,
        "softmax_scale": scoring.scale,
        "causal": True,
        "window_size": [scoring.window - 1, 0] if scoring.window else [-1, -1],
        "softcap": scoring.softcap or 0.0,
    }
