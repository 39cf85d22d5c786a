"""A mixture-of-experts layer as a module."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from quantplug.errors import OptionError
from quantplug.kernels.activations import FUSED_ACTIVATIONS, RELU_SQUARED
from quantplug.layers.base import PackedModule
from quantplug.layers.parts import Weight
from quantplug.layers.stacks import Experts, Stack, apply_stacks, check_experts, prepare_stacks, restore_expert
from quantplug.weight import QuantWeight, by_projection, split_gate_up


class QuantExperts(PackedModule):
    """Feed-forward experts that stay packed. It is called as transformers' own expert modules are.

    Experts may differ in scheme, or be dense matrices. Each kind then needs separate launches. So does an activation
    that is a function, which takes the results of gate and up side by side. Experts with no gate take such a one, or
    "relu2".
    """

    parts: tuple[Stack, ...]
    has_gate = True

    def __init__(
        self,
        gate: Experts,
        up: Experts,
        down: Experts,
        dtype: torch.dtype,
        kernel: str | None = None,
        activation: str | Callable[[Tensor], Tensor] = "silu",
    ) -> None:
        if not callable(activation) and activation not in FUSED_ACTIVATIONS:
            raise OptionError(f"unknown activation {activation!r}; the activations are {', '.join(FUSED_ACTIVATIONS)}")
        if gate and activation == RELU_SQUARED:
            raise OptionError(f"the activation {activation!r} is for experts with no gate")
        self.has_gate = bool(gate) or not (callable(activation) or activation == RELU_SQUARED)
        check_experts(gate if self.has_gate else up, up, down)
        super().__init__([*gate, *up, *down], dtype, kernel)
        self.activation = activation
        self.num_experts = len(down)
        self._gate_shape = (up[0].shape[0], up[0].shape[1])

    @classmethod
    def from_weights(
        cls,
        gate_up_proj: Sequence[QuantWeight],
        down_proj: Sequence[QuantWeight],
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str | None = None,
        activation: str = "silu",
        *,
        activations: str | None = None,
    ) -> Self:
        """Build the layer from what `decode_experts` returns, where each expert's gate lies above its up projection.

        `activation` names the gate's function, such as "silu". `activations="fp8"` is a different thing: it lets
        batches be quantized to FP8. That and the other arguments are as in `QuantLinear.from_weight`.
        """
        pairs = [
            split_gate_up(weight.with_activations(activations).to(device or weight.device)) for weight in gate_up_proj
        ]
        down = [weight.with_activations(activations).to(device or weight.device) for weight in down_proj]
        dtype = dtype or (down[0].dtype if down else torch.float32)
        return cls([gate for gate, _ in pairs], [up for _, up in pairs], down, dtype, kernel, activation)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the weighted sum of each token's experts. An id that names no expert, such as -1, adds nothing."""
        return apply_stacks(self, self.parts, self._autocast(x), expert_ids, weights, self.activation, self._biases())

    def weights(self, expert: int) -> tuple[Weight, ...]:
        """Return one expert's gate, if it has one, and its up and down projections, in canonical form."""
        expert = range(self.num_experts)[expert]  # As in a list, -1 is the last, and too large a number an IndexError.
        return restore_expert(self, self.parts, expert)

    def all_weights(self) -> list[Weight]:
        """Return every gate, then every up, then every down projection, in canonical form."""
        by_expert = [self.weights(expert) for expert in range(self.num_experts)]
        return [weight for projection in zip(*by_expert, strict=True) for weight in projection]

    def extra_repr(self) -> str:
        activation = self.activation if isinstance(self.activation, str) else "an activation of their own"
        return f"{self.num_experts} experts, {activation}{self._kernels_repr()}"

    def _biases(self) -> Sequence[Tensor]:
        """Return the biases as `kernels.experts` takes them. Only a subclass has any."""
        return ()

    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {"gate": self._gate_shape, "up": self._gate_shape, "down": self._gate_shape[::-1]}
        if not self.has_gate:
            del shapes["gate"]
        return {f"{expert}.{name}.": shape for name, shape in shapes.items() for expert in range(self.num_experts)}

    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Stack, ...]:
        gate, up, down = by_projection(weights, self.has_gate)
        return prepare_stacks(host, gate, up, down, dtype, kernel)
