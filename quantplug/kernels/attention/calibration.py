"""Measuring a layer's `Statistics` on seeded random tokens, so that a user needs no data."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from quantplug.kernels.attention.statistics import Statistics

_PROMPTS = 8
_PROMPT_TOKENS = 128
_VARIANCE_FLOOR = 0.01  # of the head's mean variance


class Prompt(NamedTuple):
    """Random tokens. The first has position 0, and token `i` of the others has position `i + skip`."""

    ids: list[int]
    skip: int


def random_prompts(vocabulary: int, bos: int | None, context: int, longest: int = _PROMPT_TOKENS) -> Iterator[Prompt]:
    """Yield the prompts to measure on, which are the same every time and have at most `longest` tokens.

    Rope turns the keys' mean with the position, so the prompts lie all over the context, and more of them early.
    Every second one starts with `bos`, since a request may or may not.
    """
    generator = torch.Generator().manual_seed(0)
    length = min(_PROMPT_TOKENS, longest, context)
    for index in range(_PROMPTS):
        # Tokenizers give the low numbers to the common tokens.
        ids = torch.randint(max(vocabulary // 4, 1), (length,), generator=generator, device="cpu").tolist()
        if index % 2 == 0 and bos is not None and 0 <= bos < vocabulary:
            ids[0] = bos
        yield Prompt(ids, (context - length) * index**2 // (_PROMPTS - 1) ** 2)


class Moments:
    """What one layer's queries, keys and values were on some prompts."""

    def __init__(self) -> None:
        self._prompts: list[tuple[Tensor, ...]] = []

    def __len__(self) -> int:
        return len(self._prompts)

    @property
    def head_size(self) -> int:
        """Return the size of the heads that were recorded."""
        return self._prompts[0][0].shape[-1]

    def add(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        """Record one prompt, whose tensors have the shape `[tokens, heads, size]`. All prompts have one length."""
        tokens = torch.stack([keys, values], -2).float()
        variances, means = torch.var_mean(tokens[1:], 0, correction=0)
        query_squares = queries.float().unflatten(1, (keys.shape[1], -1)).square().mean((0, 2))
        self._prompts.append((tokens[0].clone(), means, variances, query_squares))

    def statistics(self) -> Statistics:
        """Return the statistics that make the error of rounding smallest.

        A channel's gain is the fourth root of the queries' mean square over the channel's variance. That balances
        the error which a large channel causes in the others against the weight that queries give to its own.
        """
        firsts, means, variances, query_squares = map(torch.stack, zip(*self._prompts, strict=True))
        mean = means.mean(0)
        variance = _floored(variances.mean(0) + means.var(0, correction=0))
        key_weight = _floored(query_squares.mean(0))
        gains = (torch.stack([key_weight, torch.ones_like(key_weight)], -2) / variance) ** 0.25
        # The mean counts towards a vector's usual size, so that a head which hardly varies here gets no huge gains.
        gains /= ((variance + _VARIANCE_FLOOR * mean.square()) * gains.square()).mean(-1, keepdim=True).sqrt()

        # Keys, values or queries that are constant, or that overflow, give no gains. A constant's mean still counts.
        is_known = gains.isfinite().all(-1, keepdim=True) & (gains > 0).all(-1, keepdim=True)
        neutral = Statistics.neutral(len(mean), mean.shape[-1], mean.device)
        statistics = Statistics(mean.nan_to_num(0, 0, 0), neutral.gains * gains.where(is_known, 1), neutral.first)
        return statistics.with_first_token(firsts.mean(0).nan_to_num(0, 0, 0))


def _floored(variance: Tensor) -> Tensor:
    return variance + _VARIANCE_FLOOR * variance.mean(-1, keepdim=True)
