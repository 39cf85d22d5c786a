"""The activations of vLLM's experts, by its names for them. Each takes all that an expert's first GEMM gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from quantplug.kernels import ACTIVATIONS, GATES
from quantplug.kernels.activations import CLAMP_LIMIT, RELU_SQUARED, clamped_swiglu


def activation_of(layer: Any) -> str | Callable[[Tensor], Tensor] | None:
    """Return a layer's activation: a name if the fused kernels have it, a function otherwise, and None if unknown."""
    moe = layer.moe_config
    name = moe.activation.value
    limit = layer.swiglu_limit
    if name == "relu2_no_mul":
        return RELU_SQUARED
    if name.endswith("_no_mul"):
        return ACTIVATIONS.get(name.removesuffix("_no_mul"))
    if name == "swigluoai_uninterleave" and limit is not None:
        alpha = 1.0 if layer.swiglu_alpha is None else layer.swiglu_alpha
        return partial(_clamped, limit=limit, alpha=alpha, beta=layer.swiglu_beta or 0.0)
    if name == "silu" and limit is not None:
        return partial(_clamped, limit=limit, alpha=1.0, beta=0.0)
    if name == "swiglustep":
        return partial(_clamped_after, limit=CLAMP_LIMIT if limit is None else limit)
    if name == "situ":
        return partial(_soft_clamped, gate_limit=moe.activation_situ_beta, up_limit=moe.activation_situ_linear_beta)
    return name if name in GATES else None


def _clamped(both: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    """Apply a SwiGLU whose inputs are clamped."""
    gate, up = both.chunk(2, -1)
    return clamped_swiglu(gate, up, limit, alpha, beta)


def _clamped_after(both: Tensor, limit: float) -> Tensor:
    """Apply a SwiGLU whose gate is clamped after its SiLU."""
    gate, up = both.chunk(2, -1)
    return ACTIVATIONS["silu"](gate).clamp(max=limit) * up.clamp(-limit, limit)


def _soft_clamped(both: Tensor, gate_limit: float, up_limit: float | None) -> Tensor:
    """Apply a SwiGLU whose inputs are bounded by a tanh."""
    gate, up = both.chunk(2, -1)
    if up_limit:
        up = up_limit * (up / up_limit).tanh()
    return gate_limit * (gate / gate_limit).tanh() * gate.sigmoid() * up
