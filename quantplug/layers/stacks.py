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
from quantplug.kernels.moe import compose, stack_matmul
from quantplug.layers.parts import Part, Weight, has_int8_input, register_tensors, rounded_to_int8
from quantplug.weight import QuantWeight, concat_rows, split_gate_up

Experts = Sequence[Weight]
# Takes a projection's input and its result, `[tokens, slots, out]`, and gives the result with an adapter's added.
Addition = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Stack(Part):
    projection: str = ""  # gate, up, down or gate_up
    experts: tuple[int, ...] = ()  # if it has only some; its last tensor then gives each expert's place, or -1

    @property
    def is_whole(self) -> bool:
        """Whether the fused op can take it."""
        return bool(self.spec) and not (self.experts or self.int8_input)

    def multiply(self, host: nn.Module, x: Tensor, expert_ids: Tensor) -> Tensor:
        """`[tokens, slots, out]`, with zeros for the experts that it lacks."""
        tensors = self.tensors(host)
        if self.experts:
            places = tensors.pop()  # with a last entry of -1, for the ids that name no expert
            expert_ids = places[expert_ids.clamp(-1, len(places) - 1)]
        return stack_matmul(rounded_to_int8(x) if self.int8_input else x, expert_ids, tensors, self.spec)

    def restore_expert(self, host: nn.Module, expert: int) -> Weight:
        tensors = self.tensors(host)
        if self.experts:
            tensors, expert = tensors[:-1], self.experts.index(expert)
        if self.spec is None:
            return tensors[0][expert]
        return kernels.restore_expert(kernels.reassemble(tensors, self.spec), expert)


def prepare_stacks(
    host: nn.Module, gate: Experts, up: Experts, down: Experts, dtype: torch.dtype, kernel: str | None = None
) -> tuple[Stack, ...]:
    """Registers the results as frozen parameters of `host`. Experts with no gate have an empty `gate`."""
    check_experts(gate or up, up, down)
    projections = {"gate": gate, "up": up, "down": down}
    if gate and up[0].shape[0] % 8 == 0 and (joined := _joined(gate, up)):
        projections = {"gate_up": joined, "down": down}
    stacks = []
    for projection, weights in projections.items():
        kinds: defaultdict[object, list[int]] = defaultdict(list)
        for expert, weight in enumerate(weights):
            kinds[(weight.scheme, len(weight.scales)) if isinstance(weight, QuantWeight) else None].append(expert)
        for number, experts in enumerate(kinds.values()):
            tensors, spec, description = _prepare([weights[expert] for expert in experts], dtype, kernel)
            if len(kinds) > 1:
                places = torch.full((len(weights) + 1,), -1, dtype=torch.int32, device="cpu")
                places[experts] = torch.arange(len(experts), dtype=torch.int32, device="cpu")
                tensors["places"] = places.to(weights[0].device)
            prefix = f"{projection}_{number}" if number else projection
            names = register_tensors(host, {f"{prefix}_{name}": tensor for name, tensor in tensors.items()})
            own = tuple(experts) if len(kinds) > 1 else ()
            rows, int8_input = weights[0].shape[0], has_int8_input(weights[experts[0]])
            stacks.append(Stack(rows, names, spec, description, projection, own, int8_input=int8_input))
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
    """`x` is `[..., hidden]`; `expert_ids` and `weights` are `[..., slots]`.

    `activation` names a gate's, or takes the results of gate and up, side by side. `biases` and `additions`
    follow those and `down`.
    """
    tokens, ids = x.reshape(-1, x.shape[-1]), expert_ids.reshape(-1, expert_ids.shape[-1])
    weights = None if weights is None else weights.reshape(-1, weights.shape[-1])
    if isinstance(activation, str) and not additions and all(stack.is_whole for stack in stacks):
        tensors, specs = [t for stack in stacks for t in stack.tensors(host)], [stack.spec or "" for stack in stacks]
        return kernels.experts(tokens, ids, weights, tensors, specs, activation, biases).view(x.shape)

    first, second = additions or (None, None)
    gate_up = partial(_project, host, stacks, ("gate", "up", "gate_up"), first)
    down = partial(_project, host, stacks, ("down",), second)
    return compose(gate_up, down, activation, tokens, ids, weights, biases).view(x.shape)


def restore_expert(host: nn.Module, stacks: Sequence[Stack], expert: int) -> tuple[Weight, ...]:
    """Its gate, if it has one, and its up and down projections."""
    *inputs, down = (stack.restore_expert(host, expert) for stack in stacks if expert in (stack.experts or [expert]))
    if stacks[0].projection == "gate_up" and isinstance(inputs[0], QuantWeight):
        return *split_gate_up(inputs[0]), down
    return *inputs, down


def check_experts(gate: Experts, up: Experts, down: Experts) -> None:
    counts = len(gate), len(up), len(down)
    shapes = {tuple(weight.shape) for weight in (*gate, *up)} | {tuple(weight.shape)[::-1] for weight in down}
    if not down or len(set(counts)) != 1 or len(shapes) != 1:
        found = [sorted({tuple(weight.shape) for weight in experts}) for experts in (gate, up, down)]
        raise CheckpointError(f"gate, up and down have {counts} experts of shapes {found}, which do not fit together")


def _project(
    host: nn.Module, stacks: Sequence[Stack], names: Sequence[str], addition: Addition | None, x: Tensor, ids: Tensor
) -> Tensor:
    """The results of those projections, side by side."""
    results = [[stack.multiply(host, x, ids) for stack in stacks if stack.projection == name] for name in names]
    y = torch.cat([sum(each[1:], each[0]) for each in results if each], -1)
    return y if addition is None else addition(x, y)


def _joined(gate: Experts, up: Experts) -> list[QuantWeight] | None:
    """Each expert's gate above its up projection, if every pair is alike."""
    pairs = [[weight for weight in pair if isinstance(weight, QuantWeight)] for pair in zip(gate, up, strict=True)]
    are_alike = all(len(pair) == 2 and pair[0].is_like(pair[1]) for pair in pairs)
    return list(map(concat_rows, pairs)) if are_alike else None


def _prepare(experts: Experts, dtype: torch.dtype, kernel: str | None) -> tuple[dict[str, Tensor], str | None, str]:
    """The tensors, the spec and the description."""
    if quantized := [weight for weight in experts if isinstance(weight, QuantWeight)]:
        prepared = kernels.prepare_stack(quantized, dtype, kernel)
        return dict(prepared.tensors), prepared.spec.serialize(), quantized[0].description
    return (
        {"weight": torch.stack([weight.to(dtype) for weight in experts if isinstance(weight, Tensor)])},
        None,
        "dense",
    )
