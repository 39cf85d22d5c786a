"""The reference kernels, in plain torch: slow, but right for every weight on every device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.base import Kernel, Prepared, Spec
from quantplug.packing import row_chunks, working_values
from quantplug.scheme import FP8, FP8_MAX
from quantplug.weight import QuantWeight


class TorchKernel(Kernel):
    """Dequantizes a chunk of rows at a time on every call, and multiplies in float32."""

    name = "torch"
    supports_lookup = True

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        return None

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        # The tensors are copied, because a slice would keep the whole of its parent alive.
        tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weight.tensors().items()}
        codes = tensors.pop("codes")
        return self._make_prepared(weight, dtype, {"qweight": codes.view(-1), **tensors})

    def restore(self, prepared: Prepared) -> QuantWeight:
        spec = prepared.spec
        codes = prepared.tensors["qweight"].view(spec.out_features, -1)
        # A subclass may keep further tensors, which are no part of the weight.
        tables: dict[str, Any] = {
            name: tensor for name, tensor in prepared.tensors.items() if name in QuantWeight.__dataclass_fields__
        }
        return QuantWeight(spec.scheme, spec.in_features, codes, **tables)

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        weight = self.restore(prepared)
        wide_x = rounded_to_fp8(x, prepared.spec) if prepared.spec.quantizes(len(x)) else x.float()
        y = x.new_empty(len(x), weight.out_features)
        for rows in row_chunks(*weight.shape, values=working_values(x.device)):
            dense = weight.slice_rows(rows.start, rows.stop).dequantize(torch.float32)
            y[:, rows] = torch.nn.functional.linear(wide_x, dense, None if bias is None else bias[rows].float())
        return y

    def rejects_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> str | None:
        for expert in experts:
            if reason := self.rejects(expert, dtype):
                return reason
        return None

    def prepare_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        if any(expert.column_group is not None for expert in experts):
            groups = max(expert.scales.shape[1] for expert in experts)
            experts = [expert.with_column_groups(groups) for expert in experts]
        prepared = [self.prepare(expert, dtype) for expert in experts]
        tensors = {name: torch.stack([expert.tensors[name] for expert in prepared]) for name in prepared[0].tensors}
        return Prepared(replace(prepared[0].spec, experts=len(experts)), tensors)

    def restore_expert(self, prepared: Prepared, expert: int) -> QuantWeight:
        return self.restore(_one_expert(prepared, expert))

    def grouped_matmul(self, x: Tensor, prepared: Prepared, expert_ids: Tensor) -> Tensor:
        def multiply(rows: Tensor, expert: int) -> Tensor:
            return self.matmul(rows, _one_expert(prepared, expert), None)

        return expert_by_expert(x, expert_ids, prepared.spec.experts or 0, prepared.spec.out_features, multiply)


class DenseKernel(TorchKernel):
    """Dequantizes once. It keeps the packed weight too, so that the layer can be saved and moved with no loss."""

    name = "dense"

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        dense = weight.dequantize(dtype)
        if not dense.isfinite().all():
            raise KernelError(f"its weights are too large for {dtype}")
        return self._make_prepared(weight, dtype, {**super().prepare(weight, dtype).tensors, "unpacked": dense})

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        if prepared.spec.quantizes(len(x)):
            x = rounded_to_fp8(x, prepared.spec).to(x.dtype)
        return torch.nn.functional.linear(x, prepared.tensors["unpacked"], bias)

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        return prepared.tensors["unpacked"].index_select(0, ids)

    def dequantize(self, prepared: Prepared) -> Tensor:
        return prepared.tensors["unpacked"].clone()


def rounded_to_fp8(x: Tensor, spec: Spec) -> Tensor:
    """Round each token to FP8 as FBGEMM's quantizer does, and return the result in float32. It needs no FP8 units."""
    peaks = x.abs().amax(-1, keepdim=True).float().clamp(max=spec.scheme.activation_limit or math.inf)
    scales = (peaks / FP8_MAX).clamp(min=1 / (FP8_MAX * 512))
    return (x * scales.reciprocal()).clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scales


def expert_by_expert(
    x: Tensor, expert_ids: Tensor, experts: int, out_features: int, multiply: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Compute `Kernel.grouped_matmul` in a loop, where `multiply(rows, expert)` applies one expert."""
    y = x.new_zeros(*expert_ids.shape, out_features)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        for expert in range(experts):  # A graph cannot read the ids on the host, so every expert runs.
            y = torch.where(expert_ids[..., None] == expert, multiply(x, expert)[:, None], y)
        return y
    for expert in expert_ids.unique().tolist():
        if 0 <= expert < experts:
            tokens, slots = torch.where(expert_ids == expert)
            y[tokens, slots] = multiply(x[tokens], expert)
    return y


def _one_expert(stack: Prepared, expert: int) -> Prepared:
    """Return a view of one expert of a stack, as a prepared weight."""
    return Prepared(stack.spec, {name: tensor[expert] for name, tensor in stack.tensors.items()})
