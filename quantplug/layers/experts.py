"""A mixture-of-experts layer as a module."""

from collections.abc import Sequence
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError
from quantplug.kernels import GATES
from quantplug.layers.base import PackedModule
from quantplug.layers.parts import Weight
from quantplug.layers.stacks import Experts, Stack, apply_stacks, check_experts, prepare_stacks, restore_expert
from quantplug.weight import QuantWeight, by_projection, split_gate_up


class QuantExperts(PackedModule):
    """Gated feed-forward experts that stay packed. It is called as transformers' own expert modules are.

    Experts may differ in scheme, or be dense matrices. Each kind then takes launches of its own.
    """

    parts: tuple[Stack, ...]

    def __init__(
        self,
        gate: Experts,
        up: Experts,
        down: Experts,
        dtype: torch.dtype,
        kernel: str | None = None,
        activation: str = "silu",
    ) -> None:
        if activation not in GATES:
            raise CheckpointError(f"unknown activation {activation!r}; the activations are {', '.join(GATES)}")
        check_experts(gate, up, down)
        super().__init__([*gate, *up, *down], dtype, kernel)
        self.activation, self.num_experts, self._gate_shape = (
            activation,
            len(down),
            (gate[0].shape[0], gate[0].shape[1]),
        )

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
        """From what `decode_experts` gives: each expert's gate above its up projection, and its down projection."""
        pairs = [
            split_gate_up(weight.with_activations(activations).to(device or weight.device)) for weight in gate_up_proj
        ]
        down = [weight.with_activations(activations).to(device or weight.device) for weight in down_proj]
        dtype = dtype or (down[0].dtype if down else torch.float32)
        return cls([gate for gate, _ in pairs], [up for _, up in pairs], down, dtype, kernel, activation)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted sum of the experts that each token names. An id that names none, such as -1, adds nothing."""
        return apply_stacks(self, self.parts, self._autocast(x), expert_ids, weights, self.activation, self._biases())

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return self.parts

    def weights(self, expert: int) -> tuple[Weight, ...]:
        """One expert's gate, up and down projections, in canonical form."""
        return restore_expert(self, self.parts, range(self.num_experts)[expert])

    def all_weights(self) -> list[Weight]:
        """Every gate, then every up, then every down projection."""
        return list(chain.from_iterable(zip(*map(self.weights, range(self.num_experts)), strict=True)))

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.activation}{self._served()}"

    def _biases(self) -> Sequence[Tensor]:
        """As `kernels.experts` takes them."""
        return ()

    def _weight_shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {"gate": self._gate_shape, "up": self._gate_shape, "down": self._gate_shape[::-1]}
        return {f"{expert}.{name}.": shape for name, shape in shapes.items() for expert in range(self.num_experts)}

    def _prepare(
        self, host: nn.Module, weights: Sequence[Weight], dtype: torch.dtype, kernel: str | None
    ) -> tuple[Stack, ...]:
        gate, up, down = by_projection(weights)
        return prepare_stacks(host, gate, up, down, dtype, kernel)
