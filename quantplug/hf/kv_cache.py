"""Make a transformers model attend as it would through a quantized KV cache, to measure what that costs.

One pass over a text gives what decoding it token by token would give. An engine does a little better with the 4-bit
cache, because it reads a prompt with exact keys.
"""

from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import OptionError
from quantplug.kernels.attention import HEAD_SIZES, PAGE_TOKENS, RECENT_PAGES, Scoring, Statistics
from quantplug.kernels.attention.calibration import Moments, random_prompts
from quantplug.kernels.attention.reference import QUERIES_AT_ONCE, attend, encode_tokens, is_recent, restore_tokens

_IMPLEMENTATION = "quantplug_kv_cache"
_UNSTATED_CONTEXT = 2048  # As in vLLM.
_STATE = "quantplug_kv_cache"  # On each attention module: its `Moments`, then its `Statistics`, or None for FP8.


class KVCache(StrEnum):
    """The caches that can be simulated."""

    INT4 = "int4"
    """`--kv-cache-dtype quantplug_int4`."""
    FP8 = "fp8"
    """Stock vLLM's `--kv-cache-dtype fp8` on Hopper, which rounds the queries too, with scales of 1."""


@torch.no_grad()
def simulate_kv_cache(model: Any, cache: KVCache) -> None:
    """Change a model in place, so that its attention reads keys and values as this cache holds them.

    The model then takes whole texts only, with `use_cache=False`. Raise an OptionError if it cannot have such a cache.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    config = model.config.get_text_config()
    if getattr(config, "kv_lora_rank", None):
        raise OptionError("--kv-cache does not support multi-head latent attention (MLA)")
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    model.set_attn_implementation(_IMPLEMENTATION)

    for module in model.modules():
        setattr(module, _STATE, Moments())
    bos = getattr(config, "bos_token_id", None)
    context = getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    for prompt in random_prompts(config.vocab_size, bos, context - 1):
        ids = torch.tensor([prompt.ids], device=model.device)
        positions = torch.arange(len(prompt.ids), device=model.device)
        positions[1:] += prompt.skip
        # Without a mask, transformers would take the jump in the positions for the start of another text.
        model(input_ids=ids, position_ids=positions[None], attention_mask=torch.ones_like(ids), use_cache=False)

    layers = [module for module in model.modules() if getattr(module, _STATE)]
    if not layers:
        raise OptionError(f"--kv-cache cannot reach the attention of a {type(model).__name__}")
    for module in model.modules():
        moments = getattr(module, _STATE)
        setattr(module, _STATE, _statistics(moments) if moments and cache == KVCache.INT4 else None)


def _statistics(moments: Moments) -> Statistics:
    if moments.head_size not in HEAD_SIZES:
        raise OptionError(f"the 4-bit KV cache does not support heads of size {moments.head_size}")
    return moments.statistics()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend as a function in transformers' `AttentionInterface` does, on `[texts, heads, tokens, size]` tensors."""
    if key.shape != value.shape:
        raise OptionError("--kv-cache does not support keys and values that differ in size")
    if query.shape[2] != key.shape[2]:
        raise OptionError("a model with a simulated KV cache takes whole texts only")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, softcap=softcap, sinks=None if s_aux is None else s_aux.float())
    state = getattr(module, _STATE)
    results = []
    for text in range(len(query)):
        queries = query[text].transpose(0, 1)
        tokens = torch.stack([key[text], value[text]], -2).transpose(0, 1)
        if isinstance(state, Moments):
            state.add(queries, *tokens.unbind(-2))
            old = recent = tokens
        elif state is None:
            queries = _as_fp8(queries)
            old = recent = _as_fp8(tokens)
        else:
            old, recent = _as_int4(state, tokens)
        mask = None if attention_mask is None else attention_mask.expand(len(query), -1, -1, -1)[text, 0]
        results.append(_attend_by_age(queries, old, recent, mask, scoring))
    return torch.stack(results).to(query.dtype), None


def _as_fp8(x: Tensor) -> Tensor:
    largest = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-largest, largest).to(torch.float8_e4m3fn).float()


def _as_int4(statistics: Statistics, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the tokens as the cache gives them back: without their corrections, and with them."""
    positions = torch.arange(len(tokens), device=tokens.device)
    coded, corrections = encode_tokens(statistics, tokens, positions)
    old = coded.decoded()
    recent = old + corrections.decoded()
    return restore_tokens(statistics, old, positions), restore_tokens(statistics, recent, positions)


def _attend_by_age(queries: Tensor, old: Tensor, recent: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """Return causal attention in which a query reads its last pages from `recent`, and all before them from `old`."""
    positions = torch.arange(len(queries), device=queries.device)
    results = []
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        end = start + QUERIES_AT_ONCE
        near = slice(max(start - RECENT_PAGES * PAGE_TOKENS, 0), end)
        own = positions[start:end, None]
        visible = positions[:end] <= own if mask is None else mask[start:end, :end]
        is_near = is_recent(positions[:end], own)
        visible = torch.cat([visible & ~is_near, (visible & is_near)[:, near]], 1)
        keys, values = torch.cat([old[:end], recent[near]]).unbind(-2)
        results.append(attend(queries[start:end], keys, values, visible, scoring))
    return torch.cat(results)
