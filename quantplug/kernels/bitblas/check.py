"""Compares an operator with the reference. The library builds some that are wrong, and says nothing."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.base import TOLERANCE
from quantplug.kernels.bitblas.operator import LARGEST_BATCH, Problem, operands
from quantplug.quantizers import random_weight
from quantplug.scheme import Scheme, ZeroPoint

_WORST_VALUE = 20  # in tolerances; one wrong value would hide in the norm of a large result
_AWKWARD_BATCHES = (2, 16, 17, 100, 256, LARGEST_BATCH - 1, LARGEST_BATCH)
_MARGIN_TOKENS = 256


def check(run: Callable[[Tensor, Mapping[str, Tensor], Tensor], None], problem: Problem, device: torch.device) -> None:
    """Raises KernelError if the operator gives wrong values, or writes past its result."""
    scheme = Scheme(problem.bits, problem.group_size, ZeroPoint.FLOAT)
    weight = random_weight(scheme, problem.rows, problem.columns, problem.torch_dtype, device)
    tensors, dense = operands(weight, problem.torch_dtype, problem.interleaved), weight.dequantize(torch.float32)
    limit = TOLERANCE[problem.torch_dtype]
    for tokens in _batches(problem):
        # NaN all around shows any value that is read from outside, written outside, or never written.
        x, out = (
            torch.full((tokens + 2 * _MARGIN_TOKENS, width), torch.nan, dtype=problem.torch_dtype, device=device)
            for width in (problem.columns, problem.rows)
        )
        inside = slice(_MARGIN_TOKENS, -_MARGIN_TOKENS)
        run(x[inside].normal_(), tensors, out[inside])
        expected = x[inside].float() @ dense.T
        errors = (out[inside] - expected) / expected.square().mean().sqrt()
        error, worst = errors.square().mean().sqrt().item(), errors.abs().max().item()
        if not (error <= limit and worst <= _WORST_VALUE * limit):
            raise KernelError(
                f"it is wrong at {tokens} tokens: the relative error is {error:.2g}, and {worst:.2g} at worst"
            )
        out[inside] = torch.nan
        if not out.isnan().all():
            raise KernelError(f"it writes outside its result at {tokens} tokens")


def _batches(problem: Problem) -> list[int]:
    """A tuned operator has one kernel for each range that ends at one of its batch sizes."""
    if problem.is_single:
        return [1]
    edges = {size + step for size in problem.batches for step in (0, 1)}
    return sorted(size for size in edges.union(_AWKWARD_BATCHES) if size <= LARGEST_BATCH)
