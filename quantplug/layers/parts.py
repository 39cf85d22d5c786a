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
AllGather = Callable[[Tensor], Tensor]  # joins the ranks along the last dimension, for a layer whose input is sharded


@dataclass(frozen=True)
class Part:
    """A run of a layer's rows that one kernel call serves. It holds no tensors, only their names on the host."""

    out_features: int
    attributes: tuple[str, ...]  # the names of its tensors on the host
    spec: str | None  # a serialized `Spec`, or None for a dense part
    description: str = "dense"
    int8_input: bool = field(default=False, kw_only=True)  # whether the input is always rounded to int8, as in BitNet

    def tensors(self, host: nn.Module) -> list[Tensor]:
        """Return the part's tensors. They are looked up on every call, because offloading and compiling swap them."""
        return [getattr(host, name) for name in self.attributes]

    def apply(self, host: nn.Module, x: Tensor, bias: Tensor | None, all_gather: AllGather | None = None) -> Tensor:
        """Return `x @ weight.T + bias` for this part's rows. Only `int8_input` needs `all_gather`."""
        if self.spec is None:
            return nn.functional.linear(x, self.tensors(host)[0], bias)
        if self.int8_input:
            x = rounded_to_int8(x, all_gather)
        return kernels.linear(x, self.tensors(host), bias, self.spec)

    def lookup(self, host: nn.Module, ids: Tensor) -> Tensor:
        """Return the dequantized row for each id. `ids` may have any shape."""
        if self.spec is None:
            return nn.functional.embedding(ids, self.tensors(host)[0])
        rows = kernels.lookup(ids.reshape(-1), self.tensors(host), self.spec)
        return rows.view(*ids.shape, rows.shape[1])

    def dequantize(self, host: nn.Module) -> Tensor:
        """Return the part as a dense matrix, in the dtype of the activations."""
        return self.tensors(host)[0] if self.spec is None else kernels.dequantize(self.tensors(host), self.spec)

    def restore(self, host: nn.Module) -> Weight:
        """Return the part's weight in canonical form."""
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
    """Prepare weights that stack by rows, register the tensors as frozen parameters of `host`, and return the parts."""
    parts = []
    for index, weight in enumerate(_merge_like_neighbours(weights)):
        if isinstance(weight, QuantWeight):
            prepared = kernels.prepare(weight, dtype, kernel, for_lookups=for_lookups)
            tensors = prepared.tensors
            spec = prepared.spec.serialize()
            description = f"{weight.description}, reordered" if "gather" in tensors else weight.description
        else:
            tensors = {"weight": weight.to(dtype)}
            spec = None
            description = "dense"
        suffix = f"_{index}" if index else ""
        names = register_tensors(host, {name + suffix: tensor for name, tensor in tensors.items()})
        parts.append(Part(weight.shape[0], names, spec, description, int8_input=has_int8_input(weight)))
    return tuple(parts)


def register_tensors(host: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Register the tensors as frozen parameters of `host`, and return their names."""
    for name, tensor in tensors.items():
        host.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return tuple(tensors)


def apply_parts(
    host: nn.Module, parts: Sequence[Part], x: Tensor, bias: Tensor | None, all_gather: AllGather | None = None
) -> Tensor:
    """Return `x @ weight.T + bias` for a whole layer. `x` may have any leading dimensions and strides."""
    if len(parts) == 1:
        return parts[0].apply(host, x, bias, all_gather)
    biases = [None] * len(parts) if bias is None else bias.split([part.out_features for part in parts])
    results = [part.apply(host, x, part_bias, all_gather) for part, part_bias in zip(parts, biases, strict=True)]
    return torch.cat(results, dim=-1)


def has_int8_input(weight: Weight) -> bool:
    """Return whether the weight was trained with each token rounded to int8."""
    return isinstance(weight, QuantWeight) and weight.scheme.int8_input


def rounded_to_int8(x: Tensor, all_gather: AllGather | None = None) -> Tensor:
    """Round each token to int8 steps, as BitNet's training did, and keep its dtype. Gradients pass straight through.

    With `all_gather`, a token's scale comes from its columns on all ranks.
    """
    wide = x.detach().float()
    peaks = wide.abs().amax(-1, keepdim=True)
    if all_gather:
        peaks = all_gather(peaks).amax(-1, keepdim=True)
    factors = 127 / peaks.clamp(min=1e-5)
    return ((wide * factors).round() / factors).to(x.dtype) + (x - x.detach())


def _merge_like_neighbours(weights: Sequence[Weight]) -> Iterator[Weight]:
    """Concatenate each run of weights that one kernel call can serve, such as q, k and v of the same scheme.

    Raise ValueError if the weights differ in their input width.
    """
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
    """Return whether two weights can share one part: both are dense, or both are quantized alike."""
    if isinstance(first, QuantWeight) and isinstance(second, QuantWeight):
        return first.is_like(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)
