"""What a layer knows of its keys and values before any request, and the transform that it makes of that."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from quantplug.hadamard import hadamard
from quantplug.kernels.attention.layout import PAGE_TOKENS, pack_pages, page_bytes, unpack_pages
from quantplug.kernels.attention.rounding import encode

KEY_LIMIT = 2.0**40
"""Transformed keys saturate here, so that their squares and their scores are finite in float32."""
VALUE_LIMIT = 2.0**14
"""Transformed values saturate here, at thousands of times their usual size, so that their sums are finite."""


@dataclass(frozen=True)
class Statistics:
    """The constants of one layer's cache. Each tensor is contiguous. Any values give right results, up to rounding."""

    means: Tensor
    """float32 `[KV heads, key or value, size]`."""
    gains: Tensor
    """float32, of the same shape, and never 0. They have random signs, and bring a usual vector's entries near 1."""
    first: Tensor
    """uint8 `[KV heads, page_bytes]`: a page whose token 0 is the usual first token of a request, transformed.

    Its other tokens are zero. Heads park their attention on the first token, so its error counts most. But it is
    nearly the same in every request, and the cache stores only its difference from this one.
    """

    @classmethod
    def neutral(cls, heads: int, size: int, device: torch.device | str) -> Self:
        """Return the statistics that assume nothing."""
        signs = torch.randint(2, (size,), generator=torch.Generator().manual_seed(1), device="cpu") * 2.0 - 1
        gains = signs.to(device, torch.float32).repeat(heads, 2, 1)
        first = torch.zeros(heads, page_bytes(size), dtype=torch.uint8, device=device)
        return cls(torch.zeros_like(gains), gains, first)

    def with_first_token(self, token: Tensor) -> Self:
        """Return these statistics with `token`, of the shape `[KV heads, key or value, size]`, as the usual first."""
        tokens = token.new_zeros(len(token), PAGE_TOKENS, *token.shape[1:], dtype=torch.float32)
        tokens[:, 0] = self.transform(token)
        return type(self)(self.means, self.gains, pack_pages(encode(tokens)))

    def copy_(self, other: Self) -> None:
        """Take over other statistics in place, so that CUDA graphs see them."""
        self.means.copy_(other.means)
        self.gains.copy_(other.gains)
        self.first.copy_(other.first)

    def first_token(self) -> Tensor:
        """Return token 0 of `first`, in float32."""
        return unpack_pages(self.first).decoded()[:, 0]

    def transform(self, x: Tensor) -> Tensor:
        """Return `saturate(H saturate((x - means) * gains))` for `x` of the shape `[..., KV heads, 2, size]`.

        H is Sylvester's Hadamard matrix over the square root of its order, so it is its own inverse.
        """
        return _saturate(hadamard(_saturate((x.float() - self.means) * self.gains), x.shape[-1]))

    def restore(self, y: Tensor) -> Tensor:
        """Undo `transform`, in float32."""
        return hadamard(y, y.shape[-1]) / self.gains + self.means


def _saturate(x: Tensor) -> Tensor:
    keys, values = x.unbind(-2)
    return torch.stack([keys.clamp(-KEY_LIMIT, KEY_LIMIT), values.clamp(-VALUE_LIMIT, VALUE_LIMIT)], -2)
