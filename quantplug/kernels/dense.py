"""The dense kernel: unpacks once and keeps the result. Only ever chosen by name."""

from dataclasses import replace

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.base import Prepared, rounded_to_fp8
from quantplug.kernels.portable import TorchKernel
from quantplug.weight import QuantWeight


class DenseKernel(TorchKernel):
    """The packed weight stays too, so that the layer can be saved and moved with no loss."""

    name = "dense"

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        dense = weight.dequantize(dtype)
        if not dense.isfinite().all():
            raise KernelError(f"its weights are too large for {dtype}")
        return self._prepared(weight, dtype, {**super().prepare(weight, dtype).tensors, "unpacked": dense})

    def restore(self, prepared: Prepared) -> QuantWeight:
        packed = {name: tensor for name, tensor in prepared.tensors.items() if name != "unpacked"}
        return super().restore(replace(prepared, tensors=packed))

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        if prepared.spec.quantizes(len(x)):
            x = rounded_to_fp8(x, prepared.spec).to(x.dtype)
        return torch.nn.functional.linear(x, prepared.tensors["unpacked"], bias)

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        return prepared.tensors["unpacked"].index_select(0, ids)

    def dequantize(self, prepared: Prepared) -> Tensor:
        return prepared.tensors["unpacked"].clone()
