"""Prepares weights for their kernels, and calls them. The tensors live on a host module: ours, or a layer of vLLM.

A linear layer is a list of parts, dense or quantized, that stack by rows: q, k and v may differ in scheme.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from quantplug import kernels
from quantplug.weight import QuantWeight, concat_rows

Weight = QuantWeight | Tensor
Join = Callable[[Tensor], Tensor]  # puts the columns of all ranks side by side, where `x` has only this rank's


@dataclass(frozen=True)
class Part:
    out_features: int
    attributes: tuple[str, ...]  # of the host
    spec: str | None  # None for a dense part
    description: str = "dense"
    int8_input: bool = field(default=False, kw_only=True)  # as in `Scheme`

    def tensors(self, host: nn.Module) -> list[Tensor]:
        # Looked up on every call: offloading and compiling both swap a module's tensors.
        return [getattr(host, name) for name in self.attributes]

    def apply(self, host: nn.Module, x: Tensor, bias: Tensor | None, join: Join | None = None) -> Tensor:
        if self.spec is None:
            return nn.functional.linear(x, self.tensors(host)[0], bias)
        return kernels.linear(rounded_to_int8(x, join) if self.int8_input else x, self.tensors(host), bias, self.spec)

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
        names = register_tensors(host, {f"{name}_{index}" if index else name: t for name, t in tensors.items()})
        parts.append(Part(weight.shape[0], names, spec, description, int8_input=has_int8_input(weight)))
    return tuple(parts)


def register_tensors(host: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    for name, tensor in tensors.items():
        host.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return tuple(tensors)


def apply_parts(
    host: nn.Module, parts: Sequence[Part], x: Tensor, bias: Tensor | None, join: Join | None = None
) -> Tensor:
    """`x` has any leading dimensions and strides."""
    if len(parts) == 1:
        return parts[0].apply(host, x, bias, join)
    biases = [None] * len(parts) if bias is None else bias.split([part.out_features for part in parts])
    return torch.cat([part.apply(host, x, own, join) for part, own in zip(parts, biases, strict=True)], dim=-1)


def has_int8_input(weight: Weight) -> bool:
    return isinstance(weight, QuantWeight) and weight.scheme.int8_input


def rounded_to_int8(x: Tensor, join: Join | None = None) -> Tensor:
    """Each token, as BitNet's training did it. Gradients pass straight through."""
    wide = x.detach().float()
    peaks = wide.abs().amax(-1, keepdim=True)
    factors = 127 / (join(peaks).amax(-1, keepdim=True) if join else peaks).clamp(min=1e-5)
    return ((wide * factors).round() / factors).to(x.dtype) + (x - x.detach())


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
