"""Prepares weights for their kernels, and calls them. The tensors live on a host module: ours, or a layer of vLLM.

A linear layer is a list of parts, dense or quantized, that stack by rows: q, k and v may differ in scheme.
A mixture-of-experts layer is two or three stacks, each of which holds one projection of all the experts.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from quantplug import kernels
from quantplug.errors import CheckpointError
from quantplug.weight import QuantWeight, concat_rows, split_gate_up

Weight = QuantWeight | Tensor
Experts = Sequence[QuantWeight]


@dataclass(frozen=True)
class Part:
    out_features: int
    attributes: tuple[str, ...]  # of the host
    spec: str | None  # None for a dense part
    description: str = "dense"

    def tensors(self, host: nn.Module) -> list[Tensor]:
        # Looked up on every call: offloading and compiling both swap a module's tensors.
        return [getattr(host, name) for name in self.attributes]

    def apply(self, host: nn.Module, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.spec is None:
            return nn.functional.linear(x, self.tensors(host)[0], bias)
        return kernels.linear(x, self.tensors(host), bias, self.spec)

    def lookup(self, host: nn.Module, ids: Tensor) -> Tensor:
        """`ids` has any shape."""
        if self.spec is None:
            return nn.functional.embedding(ids, self.tensors(host)[0])
        rows = kernels.lookup(ids.reshape(-1), self.tensors(host), self.spec)
        return rows.view(*ids.shape, rows.shape[1])

    def dequantize(self, host: nn.Module) -> Tensor:
        return self.tensors(host)[0] if self.spec is None else kernels.dequantize(self.tensors(host), self.spec)

    def restore(self, host: nn.Module) -> Weight:
        if self.spec is None:
            return self.tensors(host)[0]
        return kernels.restore(kernels.reassemble(self.tensors(host), self.spec))


def prepare_parts(
    host: nn.Module,
    weights: Sequence[Weight],
    dtype: torch.dtype,
    kernel: str | None = None,
    *,
    for_lookups: bool = False,
) -> tuple[Part, ...]:
    """Prepares weights that stack by rows, and registers the results as frozen parameters of `host`."""
    parts = []
    for index, weight in enumerate(_merge_like_neighbours(weights)):
        if isinstance(weight, QuantWeight):
            prepared = kernels.prepare(weight, dtype, kernel, for_lookups=for_lookups)
            tensors, spec = prepared.tensors, prepared.spec.serialize()
            description = weight.description + (", reordered" if "gather" in tensors else "")
        else:
            tensors, spec, description = {"weight": weight.to(dtype)}, None, "dense"
        names = _register_tensors(host, {f"{name}_{index}" if index else name: t for name, t in tensors.items()})
        parts.append(Part(weight.shape[0], names, spec, description))
    return tuple(parts)


def _register_tensors(host: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    for name, tensor in tensors.items():
        host.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return tuple(tensors)


def apply_parts(host: nn.Module, parts: Sequence[Part], x: Tensor, bias: Tensor | None) -> Tensor:
    """`x` has any leading dimensions and strides."""
    if len(parts) == 1:
        return parts[0].apply(host, x, bias)
    biases = [None] * len(parts) if bias is None else bias.split([part.out_features for part in parts])
    return torch.cat([part.apply(host, x, own) for part, own in zip(parts, biases, strict=True)], dim=-1)


def prepare_stacks(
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
        names = _register_tensors(host, {f"{prefix}_{name}": tensor for name, tensor in prepared.tensors.items()})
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
    return *(inputs if len(inputs) == 2 else split_gate_up(inputs[0])), down


def check_experts(gate: Experts, up: Experts, down: Experts) -> None:
    counts = len(gate), len(up), len(down)
    if not down or len(set(counts)) != 1 or not gate[0].shape == up[0].shape == down[0].shape[::-1]:
        shapes = [list(experts[0].shape) for experts in (gate, up, down) if experts]
        raise CheckpointError(f"gate, up and down have {counts} experts of shapes {shapes}, which do not fit together")


def _merge_like_neighbours(weights: Sequence[Weight]) -> Iterator[Weight]:
    if len({weight.shape[1] for weight in weights}) != 1:
        raise ValueError(f"a layer's parts need one input width, not shapes {[tuple(w.shape) for w in weights]}")
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and _are_like(runs[-1][0], weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    for run in runs:
        quantized = [weight for weight in run if isinstance(weight, QuantWeight)]
        yield concat_rows(quantized) if quantized else torch.cat([w for w in run if isinstance(w, Tensor)])


def _are_like(first: Weight, second: Weight) -> bool:
    if isinstance(first, QuantWeight) and isinstance(second, QuantWeight):
        return first.is_like(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)
