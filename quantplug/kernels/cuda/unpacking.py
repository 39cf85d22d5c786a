"""The CUDA kernel for groupings that the tuned ones refuse, and for embeddings."""

from dataclasses import replace

import torch
from torch import Tensor

from quantplug.kernels.base import Prepared
from quantplug.kernels.cuda.cublas import multiply_unpacked
from quantplug.kernels.cuda.support import gpu_of, needing_cuda_bindings, rejects_device, rejects_numbers
from quantplug.kernels.portable import TorchKernel
from quantplug.packing import round_up
from quantplug.weight import QuantWeight


class UnpackingKernel(TorchKernel):
    """Keeps the weight in the torch kernel's layout. One launch unpacks it, and cuBLAS multiplies."""

    name = "cuda_unpack"
    device_type = "cuda"

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        if weight.scheme.fp8:
            return "it unpacks integer codes only"
        return rejects_device(weight.device) or rejects_numbers(weight, dtype)

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        with needing_cuda_bindings():
            from quantplug.kernels.cuda import rows
        rows.load_unpack_rows(rows.defines_for(weight, dtype), gpu_of(weight.device), weight.device.index)
        row_group, column_group = (None if i is None else i.int() for i in (weight.row_group, weight.column_group))
        return super().prepare(replace(weight, row_group=row_group, column_group=column_group), dtype)

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        weight, y = self.restore(prepared), x.new_empty(len(x), prepared.spec.out_features)
        multiply_unpacked(x, bias, y, round_up(weight.in_features, 8), lambda rows, out: _unpack(weight, rows, out))
        return y

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        columns = prepared.spec.in_features
        out = ids.new_empty(len(ids), round_up(columns, 8), dtype=prepared.spec.activation_dtype)
        _unpack(self.restore(prepared), ids.long().contiguous(), out)
        return out[:, :columns].contiguous()


def _unpack(weight: QuantWeight, rows: slice | Tensor, out: Tensor) -> None:
    from quantplug.kernels.cuda.rows import unpack_rows

    unpack_rows(weight, rows, out, gpu_of(weight.device))
