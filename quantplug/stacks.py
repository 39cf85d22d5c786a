"""A mixture-of-experts layer as stacks of weights, whose tensors live on a host module."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from quantplug import kernels
from quantplug.errors import CheckpointError
from quantplug.parts import Part, register_tensors
from quantplug.weight import QuantWeight, concat_rows

ROUTERS = (".gate", ".router", ".shared_expert_gate")  # their names, beside a layer's experts

Experts = Sequence[QuantWeight]
Matrix = TypeVar("Matrix")


def install_stacks(
    host: nn.Module, gate: Experts, up: Experts, down: Experts, dtype: torch.dtype, kernel: str | None = None
) -> tuple[Part, ...]:
    """Prepares the experts' projections, and registers the results as frozen parameters of `host`."""
    check_experts(gate, up, down)
    stacks = {"gate": gate, "up": up, "down": down}
    if gate[0].out_features % 8 == 0 and all(map(QuantWeight.is_like, gate, up)):
        stacks = {"gate_up": [concat_rows(pair) for pair in zip(gate, up, strict=True)], "down": down}
    parts = []
    for prefix, experts in stacks.items():
        prepared = kernels.prepare_stack(experts, dtype, kernel)
        names = register_tensors(host, {f"{prefix}_{name}": tensor for name, tensor in prepared.tensors.items()})
        parts.append(Part(prepared.spec.out_features, names, prepared.spec.serialize(), experts[0].description))
    return tuple(parts)


def apply_stacks(
    host: nn.Module, stacks: Sequence[Part], x: Tensor, expert_ids: Tensor, weights: Tensor | None, activation: str
) -> Tensor:
    """`x` is `[..., hidden]`; `expert_ids` and `weights` are `[..., slots]`."""
    tensors, specs = [t for stack in stacks for t in stack.tensors(host)], [stack.spec or "" for stack in stacks]
    flat_weights = None if weights is None else weights.reshape(-1, weights.shape[-1])
    flat_ids = expert_ids.reshape(-1, expert_ids.shape[-1])
    return kernels.experts(x.reshape(-1, x.shape[-1]), flat_ids, flat_weights, tensors, specs, activation).view(x.shape)


def restore_expert(host: nn.Module, stacks: Sequence[Part], expert: int) -> tuple[QuantWeight, ...]:
    """Its gate, up and down projections."""
    prepared = (kernels.reassemble(stack.tensors(host), stack.spec or "") for stack in stacks)
    *inputs, down = (kernels.KERNELS[stack.spec.kernel].restore_expert(stack, expert) for stack in prepared)
    return *(inputs if len(inputs) == 2 else halves(inputs[0])), down


def halves(gate_up: QuantWeight) -> tuple[QuantWeight, QuantWeight]:
    middle, odd = divmod(gate_up.out_features, 2)
    if odd:
        raise CheckpointError(f"{gate_up} has no two halves for gate and up")
    gate, up = (gate_up.slice_rows(start, start + middle).without_unused_scales() for start in (0, middle))
    return gate, up


def check_experts(gate: Experts, up: Experts, down: Experts) -> None:
    counts = len(gate), len(up), len(down)
    if not down or len(set(counts)) != 1 or not gate[0].shape == up[0].shape == down[0].shape[::-1]:
        shapes = [list(experts[0].shape) for experts in (gate, up, down) if experts]
        raise CheckpointError(f"gate, up and down have {counts} experts of shapes {shapes}, which do not fit together")


def projections(matrices: Sequence[Matrix]) -> tuple[Sequence[Matrix], ...]:
    """Every gate, then every up, then every down projection -> those three runs."""
    count = len(matrices) // 3
    return matrices[:count], matrices[count : 2 * count], matrices[2 * count :]
