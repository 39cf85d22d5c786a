"""Prepares a layer's experts for their kernels, and calls them. As in parts.py, the tensors live on a host module.

A stack holds one projection of experts that are alike. Usually that is all of them, and one fused op serves the layer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from quantplug import kernels
from quantplug.errors import CheckpointError
from quantplug.kernels.moe import stack_matmul, unfused_experts
from quantplug.layers.parts import Part, Weight, has_int8_input, register_tensors, rounded_to_int8
from quantplug.weight import QuantWeight, concat_rows, split_gate_up

Experts = Sequence[Weight]
# The hook for LoRA. It takes a projection's input and its result, `[tokens, slots, out]`, and returns the new result.
Addition = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Stack(Part):
    """One projection of all experts, or of the experts that share a scheme."""

    projection: str = ""  # gate, up, down or gate_up
    # The experts that it holds, or nothing if it holds all. If it is set, the last tensor maps each expert id to a
    # place in the stack, or to -1.
    experts: tuple[int, ...] = ()

    @property
    def is_fusible(self) -> bool:
        """Return whether `kernels.experts` can take it: it is quantized, has all experts, and has no int8 input."""
        return bool(self.spec) and not (self.experts or self.int8_input)

    def multiply(self, host: nn.Module, x: Tensor, expert_ids: Tensor) -> Tensor:
        """Multiply each token by its experts. Return `[tokens, slots, out]`, with zeros for experts that it lacks."""
        tensors = self.tensors(host)
        if self.experts:
            places = tensors.pop()  # Its last entry is -1, for the ids that name no expert.
            expert_ids = places[expert_ids.clamp(-1, len(places) - 1)]
        if self.int8_input:
            x = rounded_to_int8(x)
        return stack_matmul(x, expert_ids, tensors, self.spec)

    def restore_expert(self, host: nn.Module, expert: int) -> Weight:
        """Return this projection of one expert, in canonical form."""
        tensors = self.tensors(host)
        place = expert
        if self.experts:
            tensors = tensors[:-1]
            place = self.experts.index(expert)
        if self.spec is None:
            return tensors[0][place]
        return kernels.restore_expert(kernels.reassemble(tensors, self.spec), place)


def prepare_stacks(
    host: nn.Module, gate: Experts, up: Experts, down: Experts, dtype: torch.dtype, kernel: str | None = None
) -> tuple[Stack, ...]:
    """Prepare a layer's experts, register the tensors as frozen parameters of `host`, and return the stacks.

    For experts with no gate, `gate` is empty.
    """
    check_experts(gate or up, up, down)
    gate_up = _join_gate_up(gate, up) if gate and up[0].shape[0] % 8 == 0 else None
    projections = {"gate_up": gate_up, "down": down} if gate_up else {"gate": gate, "up": up, "down": down}
    stacks = []
    for projection, weights in projections.items():
        groups = _group_like_experts(weights)
        is_mixed = len(groups) > 1
        for number, experts in enumerate(groups):
            tensors, spec, description = _prepare_stack([weights[expert] for expert in experts], dtype, kernel)
            if is_mixed:
                places = torch.full((len(weights) + 1,), -1, dtype=torch.int32, device="cpu")
                places[experts] = torch.arange(len(experts), dtype=torch.int32, device="cpu")
                tensors["places"] = places.to(weights[0].device)
            prefix = f"{projection}_{number}" if number else projection
            names = register_tensors(host, {f"{prefix}_{name}": tensor for name, tensor in tensors.items()})
            stack = Stack(
                out_features=weights[0].shape[0],
                attributes=names,
                spec=spec,
                description=description,
                projection=projection,
                experts=tuple(experts) if is_mixed else (),
                int8_input=has_int8_input(weights[experts[0]]),
            )
            stacks.append(stack)
    return tuple(stacks)


def apply_stacks(
    host: nn.Module,
    stacks: Sequence[Stack],
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None,
    activation: str | Callable[[Tensor], Tensor],
    biases: Sequence[Tensor] = (),
    additions: tuple[Addition, Addition] | None = None,
) -> Tensor:
    """Run a layer of experts, on the fused op if possible, and return the weighted sum of each token's experts.

    `x` is `[..., hidden]`; `expert_ids` and the routing `weights` are `[..., slots]`. `activation` is one of
    `FUSED_ACTIVATIONS`, or a function of the results of gate and up, side by side. `biases` and `additions` each have
    one entry for gate and up together, and one for down.
    """
    tokens = x.reshape(-1, x.shape[-1])
    ids = expert_ids.reshape(-1, expert_ids.shape[-1])
    weights = None if weights is None else weights.reshape(-1, weights.shape[-1])
    if isinstance(activation, str) and not additions and all(stack.is_fusible for stack in stacks):
        tensors = [tensor for stack in stacks for tensor in stack.tensors(host)]
        specs = [stack.spec or "" for stack in stacks]
        return kernels.experts(tokens, ids, weights, tensors, specs, activation, biases).view(x.shape)

    gate_up_addition, down_addition = additions or (None, None)
    gate_up = partial(_project, host, stacks, ("gate", "up", "gate_up"), gate_up_addition)
    down = partial(_project, host, stacks, ("down",), down_addition)
    return unfused_experts(gate_up, down, activation, tokens, ids, weights, biases).view(x.shape)


def restore_expert(host: nn.Module, stacks: Sequence[Stack], expert: int) -> tuple[Weight, ...]:
    """Return one expert's gate, if it has one, and its up and down projections, in canonical form."""
    holding = [stack for stack in stacks if not stack.experts or expert in stack.experts]
    *inputs, down = (stack.restore_expert(host, expert) for stack in holding)
    if stacks[0].projection == "gate_up" and isinstance(inputs[0], QuantWeight):
        return *split_gate_up(inputs[0]), down
    return *inputs, down


def check_experts(gate: Experts, up: Experts, down: Experts) -> None:
    """Raise CheckpointError unless the three projections have the same number of experts, and matching shapes."""
    counts = len(gate), len(up), len(down)
    shapes = {tuple(weight.shape) for weight in (*gate, *up)} | {tuple(weight.shape)[::-1] for weight in down}
    if not down or len(set(counts)) != 1 or len(shapes) != 1:
        found = [sorted({tuple(weight.shape) for weight in experts}) for experts in (gate, up, down)]
        raise CheckpointError(f"gate, up and down have {counts} experts of shapes {found}, which do not fit together")


def _project(
    host: nn.Module, stacks: Sequence[Stack], names: Sequence[str], addition: Addition | None, x: Tensor, ids: Tensor
) -> Tensor:
    """Return the results of the projections in `names`, side by side, passed through any `addition`."""
    results = []
    for name in names:
        # Each stack gives zeros for the experts that it lacks, so the stacks of one projection add up.
        partial_results = [stack.multiply(host, x, ids) for stack in stacks if stack.projection == name]
        if partial_results:
            results.append(sum(partial_results[1:], start=partial_results[0]))
    y = torch.cat(results, -1)
    return y if addition is None else addition(x, y)


def _join_gate_up(gate: Experts, up: Experts) -> list[QuantWeight] | None:
    """Return each expert's gate above its up projection, or None unless every pair is quantized alike."""
    pairs = [[weight for weight in pair if isinstance(weight, QuantWeight)] for pair in zip(gate, up, strict=True)]
    are_alike = all(len(pair) == 2 and pair[0].is_like(pair[1]) for pair in pairs)
    return [concat_rows(pair) for pair in pairs] if are_alike else None


def _group_like_experts(weights: Experts) -> list[list[int]]:
    """Return the expert ids, in groups that can each be one stack. All dense experts form one group."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for expert, weight in enumerate(weights):
        kind = (weight.scheme, len(weight.scales)) if isinstance(weight, QuantWeight) else None
        groups[kind].append(expert)
    return list(groups.values())


def _prepare_stack(
    experts: Experts, dtype: torch.dtype, kernel: str | None
) -> tuple[dict[str, Tensor], str | None, str]:
    """Prepare experts that are all quantized or all dense, and return the tensors, the spec and the description."""
    quantized = [weight for weight in experts if isinstance(weight, QuantWeight)]
    if quantized:
        prepared = kernels.prepare_stack(quantized, dtype, kernel)
        return dict(prepared.tensors), prepared.spec.serialize(), quantized[0].description
    dense = torch.stack([weight.to(dtype) for weight in experts if isinstance(weight, Tensor)])
    return {"weight": dense}, None, "dense"
