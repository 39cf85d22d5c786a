"""Quantized layers as plain torch modules."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError
from quantplug.kernels import ACTIVATIONS, Spec
from quantplug.parts import Weight, apply_parts, install_parts
from quantplug.stacks import Experts, apply_stacks, halves, install_stacks, restore_expert
from quantplug.weight import QuantWeight


class QuantLinear(nn.Module):
    """`x @ weight.T + bias`, where the weight is one or more parts, stacked by rows, that stay packed."""

    bias: Tensor | None

    def __init__(
        self, weights: Sequence[Weight], bias: Tensor | None, dtype: torch.dtype, kernel: str | None = None
    ) -> None:
        super().__init__()
        self.parts = install_parts(self, weights, dtype, kernel)
        self.dtype, self.in_features = dtype, weights[0].shape[1]
        self.out_features = sum(part.out_features for part in self.parts)
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias has shape {list(bias.shape)}, but the layer has {self.out_features} outputs")
        own_bias = None if bias is None else bias.detach().to(weights[0].device, dtype, copy=True)
        self.register_parameter("bias", None if own_bias is None else nn.Parameter(own_bias, requires_grad=False))

    @classmethod
    def from_weight(
        cls,
        weight: QuantWeight,
        bias: Tensor | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str | None = None,
    ) -> Self:
        """`dtype` is that of the activations. By default it is the scales', and the device is the weight's."""
        return cls([weight.to(device or weight.device)], bias, dtype or weight.scales.dtype, kernel)

    def forward(self, x: Tensor) -> Tensor:
        return apply_parts(self, self.parts, x, self.bias)

    @property
    def kernels(self) -> list[str]:
        """The name of the kernel that serves each quantized part."""
        return [Spec.parse(part.spec).kernel for part in self.parts if part.spec]

    def weights(self) -> list[Weight]:
        """The parts in canonical form, whatever layout their kernels hold them in."""
        return [part.restore(self) for part in self.parts]

    def extra_repr(self) -> str:
        specs = [Spec.parse(part.spec) for part in self.parts if part.spec]
        served = "".join(f", {spec.scheme} on {spec.kernel}" for spec in specs)
        return f"{self.in_features} -> {self.out_features}, bias={self.bias is not None}{served}"


class QuantExperts(nn.Module):
    """Gated feed-forward experts that stay packed. It is called as transformers' own expert modules are."""

    def __init__(
        self,
        gate: Experts,
        up: Experts,
        down: Experts,
        dtype: torch.dtype,
        kernel: str | None = None,
        activation: str = "silu",
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise CheckpointError(f"unknown activation {activation!r}; the activations are {', '.join(ACTIVATIONS)}")
        self.stacks = install_stacks(self, gate, up, down, dtype, kernel)
        self.dtype, self.activation, self.num_experts = dtype, activation, len(down)

    @classmethod
    def from_weights(
        cls,
        gate_up_proj: Experts,
        down_proj: Experts,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        kernel: str | None = None,
        activation: str = "silu",
    ) -> Self:
        """From what `decode_experts` gives: each expert's gate above its up projection, and its down projection."""
        pairs = [halves(weight.to(device or weight.device)) for weight in gate_up_proj]
        down = [weight.to(device or weight.device) for weight in down_proj]
        dtype = dtype or (down[0].scales.dtype if down else torch.float32)
        return cls([gate for gate, _ in pairs], [up for _, up in pairs], down, dtype, kernel, activation)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor | None = None) -> Tensor:
        """The weighted sum of the experts that each token names. An id that names none, such as -1, adds nothing."""
        return apply_stacks(self, self.stacks, x, expert_ids, weights, self.activation)

    @property
    def kernels(self) -> list[str]:
        return [Spec.parse(stack.spec).kernel for stack in self.stacks if stack.spec]

    def weights(self, expert: int) -> tuple[QuantWeight, ...]:
        """One expert's gate, up and down projections, in canonical form."""
        return restore_expert(self, self.stacks, range(self.num_experts)[expert])

    def extra_repr(self) -> str:
        served = "".join(
            f", {stack.description} on {name}" for stack, name in zip(self.stacks, self.kernels, strict=True)
        )
        return f"{self.num_experts} experts, {self.activation}{served}"
