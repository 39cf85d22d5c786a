"""Unpacks rows of a `QuantWeight` as it is, whatever its grouping, in one launch."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.layout import CUDA_TYPES
from quantplug.kernels.cuda.tiles import SOURCES, Gpu
from quantplug.packing import ceil_div
from quantplug.weight import QuantWeight

_THREADS = 128

Defines = tuple[tuple[str, int | str], ...]

# Mirrors `Rows` in csrc/unpack_rows.cu.
_Rows = driver.structure(
    "codes scales zeros row_group column_group ids out", ints="first_row rows columns group_size groups"
)


def unpack_rows(weight: QuantWeight, rows: slice | Tensor, out: Tensor, gpu: Gpu) -> None:
    """`rows` is a run, or int64 ids. `out` is as wide as the weight, rounded up to 8. All tensors are contiguous."""
    ids, first, count = (rows, 0, len(rows)) if isinstance(rows, Tensor) else (None, rows.start, rows.stop - rows.start)
    tensors = weight.codes, weight.scales, weight.zeros, weight.row_group, weight.column_group, ids, out
    arguments = _Rows(
        *driver.addresses(*tensors),
        *(first, *weight.shape, weight.scheme.group_size or weight.in_features, weight.scales.shape[1]),
    )
    function = load_unpack_rows(defines_for(weight, out.dtype), gpu, out.device.index)
    function.launch((count, ceil_div(weight.in_features, 8 * _THREADS)), _THREADS, 0, ctypes.addressof(arguments))


def defines_for(weight: QuantWeight, dtype: torch.dtype) -> Defines:
    scale_a_column = weight.scheme.group_size == 1 and weight.column_group is None and weight.in_features % 8 == 0
    return (
        ("BITS", weight.scheme.bits),
        ("SCALE_TYPE", CUDA_TYPES[weight.scales.dtype]),
        ("ZERO_TYPE", CUDA_TYPES[torch.uint8 if weight.zeros is None else weight.zeros.dtype]),
        ("ACTIVATION_TYPE", CUDA_TYPES[dtype]),
        ("SCALE_A_COLUMN", int(scale_a_column)),
        ("THREADS", _THREADS),
    )


def build_unpack_rows(defines: Defines, gpu: Gpu) -> bytes:
    return jit.build(SOURCES / "unpack_rows.cu", dict(defines), gpu.architecture)


@cache
def load_unpack_rows(defines: Defines, gpu: Gpu, device_index: int) -> driver.Function:
    return driver.Function(build_unpack_rows(defines, gpu), "unpack_rows", device_index)
