"""The cpu kernel: PyTorch's own ops for packed 4-bit and 8-bit weights."""

from functools import cache

import torch
from torch import Tensor

from quantplug import settings
from quantplug.kernels.base import Kernel, Prepared
from quantplug.kernels.reference import TorchKernel
from quantplug.packing import pack, row_chunks, unpack
from quantplug.scheme import Code
from quantplug.weight import QuantWeight

_GROUP_SIZES = (32, 64, 128, 256)
_BLOCK_ROWS = 64  # on no CPU does the 4-bit layout mix more rows
_LARGEST_BATCH = 256  # the ops unpack anew for every few tokens; past this, unpacking once is faster
_SIGN_BIT = 0x80


class CpuKernel(Kernel):
    name = "cpu"
    device_type = "cpu"

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        scheme, (rows, columns) = weight.scheme, weight.shape
        if weight.device.type != "cpu":
            return "it needs a CPU"
        if scheme.activations and settings.always_quantizes_activations():
            return "it never quantizes activations"
        if dtype != torch.bfloat16:
            return "PyTorch's packed ops are fast only in bfloat16"
        if weight.row_group is not None or weight.column_group is not None:
            return "it needs consecutive groups"
        is_integer = scheme.code is Code.INTEGER
        if is_integer and scheme.bits == 4 and scheme.group_size in _GROUP_SIZES:
            fits = rows % _BLOCK_ROWS == 0 and columns % scheme.group_size == 0
            return None if fits else f"it needs whole groups, and a multiple of {_BLOCK_ROWS} rows"
        if is_integer and (scheme.bits, scheme.group_size, scheme.symmetric) == (8, None, True):
            return "it needs a multiple of 32 columns" if columns % 32 else None
        return "it takes int4 in groups of 32, 64, 128 or 256, and int8-sym"

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        tables = {name: table.clone() for name, table in weight.tensors().items() if name != "codes"}
        if weight.scheme.bits == 8:
            codes, rounded = weight.codes ^ _SIGN_BIT, weight.scales.flatten()
        else:
            chunks = row_chunks(*weight.shape, multiple=_BLOCK_ROWS)
            codes = torch.cat([_pack_for_op(weight.unpack_codes(rows)) for rows in chunks])
            # The op computes (code - 8) * scale + offset.
            zeros, scales = 8 if weight.zeros is None else weight.zeros.float(), weight.scales.float()
            rounded = torch.stack([scales.T, ((8 - zeros) * scales).T], -1)
        rounded = rounded.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return self._prepared(weight, dtype, {"qweight": codes.reshape(-1), "rounded_scales": rounded, **tables})

    def restore(self, prepared: Prepared) -> QuantWeight:
        spec, tensors = prepared.spec, prepared.tensors
        codes = tensors["qweight"].view(spec.out_features, -1)
        if spec.scheme.bits == 8:
            codes = codes ^ _SIGN_BIT
        else:
            places = _places(spec.in_features)
            blocks = (unpack(block.view(1, -1), 4, len(places))[0] for block in codes.split(_BLOCK_ROWS))
            codes = torch.cat([pack(block.index_select(0, places).view(_BLOCK_ROWS, -1), 4) for block in blocks])
        return QuantWeight(spec.scheme, spec.in_features, codes, tensors["scales"], tensors.get("zeros"))

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        spec, scales = prepared.spec, prepared.tensors["rounded_scales"]
        if len(x) > _LARGEST_BATCH:
            reference = TorchKernel()
            return reference.matmul(x, reference.prepare(self.restore(prepared), x.dtype), bias)
        codes = prepared.tensors["qweight"].view(spec.out_features, -1)
        x = x.clone(memory_format=torch.contiguous_format)  # the ops assume aligned rows
        if spec.scheme.bits == 8:
            y = torch._weight_int8pack_mm(x, codes.view(torch.int8), scales)
        else:
            y = torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, spec.scheme.group_size, scales)
        return y if bias is None else y.add_(bias)


def _pack_for_op(codes: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)


@cache
def _places(columns: int) -> Tensor:
    """Where the op's layout puts each code of a block. That depends on the CPU, so we pack the codes' own numbers."""
    numbers = torch.arange(_BLOCK_ROWS * columns, device="cpu").view(_BLOCK_ROWS, columns)
    found = torch.zeros_like(numbers).view(-1)
    for shift in range(0, numbers.numel().bit_length(), 4):
        found |= unpack(_pack_for_op(numbers >> shift & 15).view(1, -1), 4, len(found))[0].long() << shift
    return found.argsort().int()
