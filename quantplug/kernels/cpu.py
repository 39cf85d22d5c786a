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
_BLOCK_ROWS = 64  # The 4-bit op's layout mixes at most this many rows, on any CPU.
_LARGEST_BATCH = 256  # The ops unpack again for every few tokens, so past this, unpacking once is faster.
_SIGN_BIT = 0x80  # Flipping it turns a symmetric 8-bit code into the int8 value that it stands for.


class CpuKernel(Kernel):
    """Runs int4 and symmetric int8 weights in bfloat16. It keeps the exact scales beside the ops' rounded ones."""

    name = "cpu"
    device_type = "cpu"

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        scheme = weight.scheme
        rows, columns = weight.shape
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
            codes = weight.codes ^ _SIGN_BIT
            rounded = weight.scales.flatten()
        else:
            chunks = row_chunks(*weight.shape, multiple=_BLOCK_ROWS)
            codes = torch.cat([_pack_for_op(weight.unpack_codes(rows)) for rows in chunks])
            # The op computes (code - 8) * scale + offset.
            scales = weight.scales.float()
            zeros = 8 if weight.zeros is None else weight.zeros.float()
            offsets = (8 - zeros) * scales
            rounded = torch.stack([scales.T, offsets.T], -1)
        rounded = rounded.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return self._make_prepared(weight, dtype, {"qweight": codes.reshape(-1), "rounded_scales": rounded, **tables})

    def restore(self, prepared: Prepared) -> QuantWeight:
        spec = prepared.spec
        tensors = prepared.tensors
        codes = tensors["qweight"].view(spec.out_features, -1)
        if spec.scheme.bits == 8:
            codes = codes ^ _SIGN_BIT
        else:
            positions = _code_positions(spec.in_features)
            blocks = []
            for block in codes.split(_BLOCK_ROWS):
                in_op_order = unpack(block.view(1, -1), 4, len(positions))[0]
                blocks.append(pack(in_op_order.index_select(0, positions).view(_BLOCK_ROWS, -1), 4))
            codes = torch.cat(blocks)
        return QuantWeight(spec.scheme, spec.in_features, codes, tensors["scales"], tensors.get("zeros"))

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        spec = prepared.spec
        scales = prepared.tensors["rounded_scales"]
        if len(x) > _LARGEST_BATCH:
            reference = TorchKernel()
            return reference.matmul(x, reference.prepare(self.restore(prepared), x.dtype), bias)
        codes = prepared.tensors["qweight"].view(spec.out_features, -1)
        x = x.clone(memory_format=torch.contiguous_format)  # The ops assume aligned rows.
        if spec.scheme.bits == 8:
            y = torch._weight_int8pack_mm(x, codes.view(torch.int8), scales)
        else:
            y = torch.ops.aten._weight_int4pack_mm_for_cpu(x, codes, spec.scheme.group_size, scales)
        return y if bias is None else y.add_(bias)


def _pack_for_op(codes: Tensor) -> Tensor:
    """Pack 4-bit codes into the layout of torch's int4 matmul for the CPU."""
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)


@cache
def _code_positions(columns: int) -> Tensor:
    """Return where the 4-bit op's layout puts each code of a block of rows.

    The layout depends on the CPU, so we find it by packing each code's index, four bits at a time.
    """
    indices = torch.arange(_BLOCK_ROWS * columns, device="cpu").view(_BLOCK_ROWS, columns)
    packed_indices = torch.zeros_like(indices).view(-1)
    for shift in range(0, indices.numel().bit_length(), 4):
        packed = _pack_for_op((indices >> shift) & 15)
        nibbles = unpack(packed.view(1, -1), 4, len(packed_indices))[0]
        packed_indices |= nibbles.long() << shift
    return packed_indices.argsort().int()
