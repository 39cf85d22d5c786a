"""Tells which of our prologues a module computes, by running it on samples. Its class and its name do not count."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.kernels import GATES, Spec
from quantplug.kernels.prologues import Gate, Norm, Step
from quantplug.packing import ceil_div, round_up
from quantplug.rotation import is_fusible

FUSING_KERNELS = ("cuda", "cuda_hopper")  # for the others, vLLM's and inductor's own kernels are better

_SAMPLE_ROWS = 16
_LARGEST_PRODUCT = 2**14  # of a sample's gate and up, which float16 must hold

Arguments = Sequence[Any]  # those of a module's call: `x`, and for a norm perhaps a residual or None


def gains_by_fusion(spec: Spec) -> bool:
    """Return whether a weight's kernel has a prologue. With some widths and rotations, a step runs as plain ops."""
    takes_rotation = not spec.rotation or is_fusible(spec.rotation, spec.margins)
    return spec.kernel in FUSING_KERNELS and takes_rotation and spec.input_width % 8 == 0


@dataclass(frozen=True)
class NormForm:
    """How a module computes an RMSNorm of `x`, or of `x + residual`."""

    weight_name: str
    epsilon: float
    offset: float  # what is added to the weight: 1 in Gemma
    overwrites_residual: bool

    def __str__(self) -> str:
        return "norm"

    def step(self, module: nn.Module, arguments: Arguments) -> tuple[Step, Tensor]:
        """Return the step for one call of the module, and its `x`."""
        x, residual = _x_and_residual(arguments)
        residual_out = residual if residual is None or self.overwrites_residual else x.new_empty(x.shape)
        weight = getattr(module, self.weight_name)  # A reload may replace the parameter.
        return Norm(weight, self.epsilon, self.offset, residual, residual_out), x


@dataclass(frozen=True)
class GateForm:
    """How a module computes a gated activation from the two halves of `x`."""

    activation: str  # one of `GATES`
    gate_half: int

    def __str__(self) -> str:
        return f"{self.activation} gate"

    def step(self, module: nn.Module, arguments: Arguments) -> tuple[Step, Tensor]:
        """Return the step for one call of the module, and its `x`, which is the gate's half."""
        halves = arguments[0].chunk(2, 1)
        return Gate(halves[1 - self.gate_half], self.activation), halves[self.gate_half]


Form = NormForm | GateForm


def form_of_gate(module: nn.Module, width: int, dtype: torch.dtype, device: torch.device) -> GateForm | None:
    """Return how a module turns `2 * width` columns into `width`, or None if that is no gate that our kernel has.

    The sample covers the negative tail, where the GELUs differ, and large values, where a clamp would show.
    """
    large = 2.0 ** torch.arange(3, 14, device="cpu")
    values = torch.cat([torch.linspace(-4, 4, 17, device="cpu"), large, -large])
    pairs = torch.cartesian_prod(values, values)
    pairs = pairs[pairs.prod(1).abs() <= _LARGEST_PRODUCT]
    rows = round_up(ceil_div(len(pairs), width), _SAMPLE_ROWS)
    pairs = pairs.to(device).repeat(ceil_div(rows * width, len(pairs)), 1)[: rows * width]
    sample = torch.cat([half.reshape(rows, width) for half in pairs.T], 1)
    result = module(sample.to(dtype, copy=True))
    slack = 2e-5 * pairs.prod(1).abs().view(rows, width)  # float32's own error, where an activation is nearly 0
    for form in (GateForm(*each) for each in product(GATES, (0, 1))):
        step, gate = form.step(module, [sample])
        if _agrees(result, step(gate), slack):
            return form
    return None


def form_of_norm(module: nn.Module, argument_count: int, has_residual: bool) -> NormForm | None:
    """Return how a module with one parameter normalizes, or None if that is no norm that our kernel has.

    It runs under a weight of ours, since the one that it holds may be all ones until a reload.
    """
    ((weight_name, own_weight),) = module.named_parameters()
    weight, x, residual = (sample.to(own_weight) for sample in _norm_samples(len(own_weight)))
    arguments = (x.clone(), residual.clone() if has_residual else None)[:argument_count]
    result = torch.func.functional_call(module, {weight_name: weight}, arguments)
    total = x.float()
    overwrites_residual = False
    if has_residual:
        result, result_total = result
        total = total + residual
        if not _agrees(result_total, total):
            return None
        overwrites_residual = result_total.data_ptr() == _x_and_residual(arguments)[1].data_ptr()
    epsilons = [value for value in vars(module).values() if isinstance(value, float)]
    for epsilon, offset in product(epsilons, (0.0, 1.0)):
        if _agrees(result, Norm(weight, epsilon, offset)(total)):
            return NormForm(weight_name, epsilon, offset, overwrites_residual)
    return None


def _norm_samples(width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a weight, an `x` and a residual on which other norms differ from an RMSNorm of whole rows.

    The rows have a mean, grow from left to right, and range from far below any epsilon to far above. Each rank has
    other rows, so that a norm which reduces across ranks differs too.
    """
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        signs = torch.arange(width) % 2 * 2 - 1
        weight = signs * (torch.rand(width, generator=generator) / 2 + 0.25)
        row_sizes = torch.logspace(-4, 2, _SAMPLE_ROWS).roll(rank)
        sizes = row_sizes[:, None] * torch.linspace(0.25, 2, width)
        x, residual = (torch.rand(2, _SAMPLE_ROWS, width, generator=generator) * 3 - 1) * sizes
    return weight, x, residual


def _x_and_residual(arguments: Arguments) -> tuple[Tensor, Any]:
    return arguments[0], arguments[1] if len(arguments) > 1 else None


def _agrees(result: Tensor, expected: Tensor, slack: Tensor | float = 0.0) -> bool:
    """Return whether each value of `result` is within four roundings to its dtype of the float32 `expected`."""
    limits = torch.finfo(result.dtype)
    bounds = max(2 * limits.eps, 1e-5) * expected.abs() + limits.smallest_normal + slack
    return result.shape == expected.shape and bool(((result - expected).abs() <= bounds).all())
