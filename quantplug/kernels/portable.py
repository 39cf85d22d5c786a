"""The torch kernel: slow, but right for every weight on every device."""

import torch
from torch import Tensor

from quantplug.kernels.base import Kernel, Prepared
from quantplug.packing import row_chunks, working_values
from quantplug.weight import QuantWeight


class TorchKernel(Kernel):
    name = "torch"
    looks_up = True

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        return None

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        # Copies, since a slice would keep the whole of its parent alive.
        tensors = {name: t.clone(memory_format=torch.contiguous_format) for name, t in weight.tensors().items()}
        return self._prepared(weight, dtype, {"qweight": tensors.pop("codes").view(-1), **tensors})

    def restore(self, prepared: Prepared) -> QuantWeight:
        spec, tensors = prepared.spec, dict(prepared.tensors)
        codes = tensors.pop("qweight").view(spec.out_features, -1)
        return QuantWeight(spec.scheme, spec.in_features, codes, **tensors)

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        weight, wide_x = self.restore(prepared), x.float()
        y = x.new_empty(len(x), weight.out_features)
        for rows in row_chunks(*weight.shape, values=working_values(x.device)):
            dense = weight.slice_rows(rows.start, rows.stop).dequantize(torch.float32)
            y[:, rows] = torch.nn.functional.linear(wide_x, dense, None if bias is None else bias[rows].float())
        return y
