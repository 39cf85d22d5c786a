"""The activation functions of an MLP."""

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

# Every gate activation that the kernels implement.
GATES = (*ACTIVATIONS, CLAMPED_GATE)

# Nemotron-H's activation, for an MLP with no gate. Its one projection is passed as both `gate` and `up`.
RELU_SQUARED = "relu2"

# cuda/gemm/csrc/activations.cuh numbers the activations in this order.
FUSED_ACTIVATIONS = (*GATES, RELU_SQUARED)


def gated(gate: Tensor, up: Tensor, gate_activation: str) -> Tensor:
    """Return an MLP's hidden state, such as `silu(gate) * up`. `gate_activation` is one of `FUSED_ACTIVATIONS`."""
    if gate_activation == RELU_SQUARED:
        return gate.relu().square()
    if gate_activation == CLAMPED_GATE:
        return clamped_swiglu(gate, up, CLAMP_LIMIT, CLAMP_ALPHA, 1.0)
    return ACTIVATIONS[gate_activation](gate) * up


def gate_and_up(projected: Tensor, gate_activation: str) -> tuple[Tensor, Tensor]:
    """Split the result of an MLP's first GEMM into the two inputs of `gated`."""
    if gate_activation == RELU_SQUARED:
        return projected, projected
    gate, up = projected.chunk(2, -1)
    return gate, up


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float, alpha: float, beta: float) -> Tensor:
    """Return `gate * sigmoid(alpha * gate) * (up + beta)`, with `gate` capped at `limit` and `up` within ±`limit`."""
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)
