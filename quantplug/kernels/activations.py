"""The activation functions of a gated MLP."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

# The functions that apply to the gate projection alone.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}

# gpt-oss's activation, which also changes the up projection.
CLAMPED_GATE = "swigluoai"
CLAMP_LIMIT = 7.0
CLAMP_ALPHA = 1.702

# Every gate activation that the kernels implement. cuda/gemm/csrc/activations.cuh numbers them in this order.
GATES = (*ACTIVATIONS, CLAMPED_GATE)


def gated(gate: Tensor, up: Tensor, gate_activation: str) -> Tensor:
    """Return the hidden state of a gated MLP, such as `silu(gate) * up`. `gate_activation` is one of `GATES`."""
    if gate_activation == CLAMPED_GATE:
        return clamped_swiglu(gate, up, CLAMP_LIMIT, CLAMP_ALPHA, 1.0)
    return ACTIVATIONS[gate_activation](gate) * up


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    """Return `gate * sigmoid(alpha * gate) * (up + beta)`, with `gate` capped at `limit` and `up` within ±`limit`."""
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)
