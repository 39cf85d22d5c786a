"""Unpacking for cuBLAS, and the kernel that keeps the plain layout, for embeddings and irregular groupings."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from quantplug import settings
from quantplug.kernels.base import Prepared
from quantplug.kernels.cuda.gemm import SOURCES, column_scales
from quantplug.kernels.cuda.gemm.layout import TILE_ROWS, rejects_dtypes_or_range
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu, gpu_of, rejects_device
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES
from quantplug.kernels.reference import TorchKernel
from quantplug.packing import ceil_div, round_up, row_chunks
from quantplug.scheme import Code
from quantplug.weight import QuantWeight

_SCRATCH_VALUES = 1 << 26  # the most values of a weight that are unpacked at once
# With few outputs, cuBLAS splits each sum, and adds the parts in the output's dtype, where they could overflow.
_MOST_SPLIT_OUTPUTS = 1 << 22
_THREADS = 128

Defines = tuple[tuple[str, int | str], ...]

# This mirrors `Rows` in csrc/unpack_rows.cu.
_Rows = driver.structure(
    pointers="codes scales zeros row_group column_group ids out", ints="first_row rows columns group_size groups"
)


class UnpackingKernel(TorchKernel):
    """Keeps the weight in the torch kernel's layout. One launch unpacks it, and cuBLAS multiplies.

    Small batches of a weight whose groups run down the columns take one fused launch instead.
    """

    name = "cuda_unpack"
    device_type = "cuda"

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        if weight.scheme.code is not Code.INTEGER:
            return "it unpacks integer codes only"
        return rejects_device(weight.device) or rejects_dtypes_or_range(weight, dtype)

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        load_unpack_rows(defines_for(weight, dtype), gpu_of(weight.device), weight.device.index)
        row_group = None if weight.row_group is None else weight.row_group.int()
        column_group = None if weight.column_group is None else weight.column_group.int()
        prepared = super().prepare(replace(weight, row_group=row_group, column_group=column_group), dtype)
        block_rows = None if settings.is_batch_invariant() else column_scales.plan_blocks(weight)
        if block_rows is None:
            return prepared
        column_scales.load(weight, len(block_rows), dtype)
        # The fused kernel reads the weights before it waits for earlier work on the stream.
        torch.cuda.current_stream(weight.device).synchronize()
        return self._make_prepared(weight, dtype, {**prepared.tensors, "block_rows": block_rows})

    def prepare_stack(self, experts: Sequence[QuantWeight], dtype: torch.dtype) -> Prepared:
        stack = super().prepare_stack(experts, dtype)
        torch.cuda.current_stream(experts[0].device).synchronize()
        return stack

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        weight = self.restore(prepared)
        if "block_rows" in prepared.tensors and len(x) <= column_scales.LARGEST_BATCH:
            return column_scales.multiply(x, weight, prepared.tensors["block_rows"], bias)
        y = x.new_empty(len(x), weight.out_features)
        multiply_unpacked(x, bias, y, round_up(weight.in_features, 8), partial(unpack_rows, weight))
        return y

    def lookup(self, ids: Tensor, prepared: Prepared) -> Tensor:
        columns = prepared.spec.in_features
        out = ids.new_empty(len(ids), round_up(columns, 8), dtype=prepared.spec.activation_dtype)
        unpack_rows(self.restore(prepared), ids.long().contiguous(), out)
        return out[:, :columns].contiguous()


def multiply_unpacked(
    x: Tensor, bias: Tensor | None, y: Tensor, width: int, unpack: Callable[[slice, Tensor], None]
) -> None:
    """Write `x @ weight.T + bias` to `y`, by unpacking one chunk of rows at a time for cuBLAS.

    `unpack(rows, scratch)` must write the chunk at the top of `scratch`, which is `width` wide and whole tiles high.
    """
    chunks = list(row_chunks(y.shape[1], width, multiple=256, values=_SCRATCH_VALUES))
    scratch = x.new_empty(round_up(chunks[0].stop, TILE_ROWS), width)
    for rows in chunks:
        unpack(rows, scratch)
        dense = scratch[: rows.stop - rows.start, : x.shape[1]].T
        chunk_bias = None if bias is None else bias[rows]
        if settings.is_batch_invariant():  # vLLM replaces this op with a batch-invariant one.
            y[:, rows] = torch.nn.functional.linear(x, dense.T, chunk_bias)
        elif len(x) * dense.shape[1] <= _MOST_SPLIT_OUTPUTS:
            sums = torch.mm(x, dense, out_dtype=torch.float32)
            y[:, rows] = sums if chunk_bias is None else sums.add_(chunk_bias)
        elif chunk_bias is None:
            torch.mm(x, dense, out=y[:, rows])
        else:
            torch.addmm(chunk_bias, x, dense, out=y[:, rows])


def unpack_rows(weight: QuantWeight, rows: slice | Tensor, out: Tensor) -> None:
    """Dequantize a slice of rows, or the rows that a tensor of int64 ids names, into `out`.

    `out` is as wide as the weight, rounded up to 8. All tensors must be contiguous.
    """
    if isinstance(rows, Tensor):
        ids = rows
        first_row = 0
        count = len(rows)
    else:
        ids = None
        first_row = rows.start
        count = rows.stop - rows.start
    tensors = weight.codes, weight.scales, weight.zeros, weight.row_group, weight.column_group, ids, out
    group_size = weight.scheme.group_size or weight.in_features
    arguments = _Rows(*driver.addresses(*tensors), first_row, *weight.shape, group_size, weight.scales.shape[1])
    function = load_unpack_rows(defines_for(weight, out.dtype), gpu_of(out.device), out.device.index)
    function.launch((count, ceil_div(weight.in_features, 8 * _THREADS)), _THREADS, 0, ctypes.addressof(arguments))


def defines_for(weight: QuantWeight, dtype: torch.dtype) -> Defines:
    """Return the macros that csrc/unpack_rows.cu needs for this weight, as pairs that can be a cache key."""
    scale_per_column = weight.scheme.group_size == 1 and weight.column_group is None and weight.in_features % 8 == 0
    return (
        ("BITS", weight.scheme.bits),
        ("SCALE_TYPE", CUDA_TYPES[weight.scales.dtype]),
        ("ZERO_TYPE", CUDA_TYPES[torch.uint8 if weight.zeros is None else weight.zeros.dtype]),
        ("ACTIVATION_TYPE", CUDA_TYPES[dtype]),
        ("SCALE_A_COLUMN", int(scale_per_column)),
        ("THREADS", _THREADS),
    )


def build_unpack_rows(defines: Defines, gpu: Gpu) -> bytes:
    """Compile the kernel that unpacks rows, and return its cubin."""
    return jit.build(SOURCES / "unpack_rows.cu", dict(defines), gpu.architecture)


@cache
def load_unpack_rows(defines: Defines, gpu: Gpu, device_index: int) -> driver.Function:
    """Return the kernel that unpacks rows, loaded on the device."""
    return driver.Function(build_unpack_rows(defines, gpu), "unpack_rows", device_index)
