"""Rounding a vector to 4-bit codes, with one scale and one offset."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_CODE = 15
CLIP = 0.94
"""The share of a vector's range that the codes span. Clipping the two ends makes the steps finer for all the rest."""


class Coded(NamedTuple):
    """Vectors that each stand for `codes * scale + offset`."""

    codes: Tensor
    """uint8 `[..., size]`, from 0 to 15."""
    scales: Tensor
    """bfloat16 `[..., 2]`: the scale, which is never negative, and the offset."""

    def decoded(self) -> Tensor:
        """Return the vectors in float32."""
        scale, offset = self.scales.float().split(1, -1)
        return self.codes * scale + offset


def encode(x: Tensor) -> Coded:
    """Round each float32 vector along the last axis. A constant vector gets a scale of 0.

    The scale is fitted after rounding, so that the error is orthogonal to the vector. The best fit in the sense of
    least squares would shrink every key, and so flatten every softmax.
    """
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low) * (CLIP / LARGEST_CODE)
    steps_from_middle = torch.where(step > 0, (x - (low + high) / 2) / step, 0)
    codes = (steps_from_middle + LARGEST_CODE / 2).round().clamp(0, LARGEST_CODE)

    mean = x.mean(-1, keepdim=True)
    mean_code = codes.mean(-1, keepdim=True)
    variance = (x - mean).square().sum(-1, keepdim=True)
    covariance = ((x - mean) * (codes - mean_code)).sum(-1, keepdim=True)
    scale = torch.where(covariance > 0, variance / covariance, 0).bfloat16()
    offset = (mean - scale * mean_code).bfloat16()
    return Coded(codes.to(torch.uint8), torch.cat([scale, offset], -1))
