"""The host side of csrc/column_scales.cu: small batches of weights whose groups run down the columns."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from quantplug.kernels.cuda.gemm import SOURCES
from quantplug.kernels.cuda.gemm.prologue import aligned
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.kernels.cuda.runtime.device import Gpu, gpu_of
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES, PTX_TYPES
from quantplug.packing import ceil_div
from quantplug.weight import QuantWeight

LARGEST_BATCH = 32  # Every 8 tokens read the weight again, so past this, unpacking once is faster.

_BLOCK_ROWS = 32
_BLOCK_TOKENS = 8
_RUN_COLUMNS = 32  # A lane reads a run of this many columns, so the width must be a multiple of it.
_RESIDENT_WARPS = 16  # the warps whose registers fit in one multiprocessor
_MAX_PADDING = 4  # as a multiple of the real rows

# This mirrors `Product` in csrc/column_scales.cu.
_Product = driver.structure(
    pointers="codes scales zeros row_group block_rows x bias y", longs="x_stride", ints="tokens rows columns"
)

Dtypes = tuple[torch.dtype, ...]  # the dtypes of the scales, the zero-points and the activations


def plan_blocks(weight: QuantWeight) -> Tensor | None:
    """Return the rows that each thread block computes, or None if the kernel cannot take the weight.

    All rows of a block belong to one row group. A block with too few rows is padded with -1.
    """
    scheme = weight.scheme
    groups = weight.row_group
    if groups is None or scheme.group_size != 1 or weight.column_group is not None:
        return None
    if scheme.bits == 8 or weight.in_features % _RUN_COLUMNS:
        return None
    sorted_groups, rows = groups.long().sort(stable=True)
    padding = -groups.bincount() % _BLOCK_ROWS
    padded_rows = len(rows) + int(padding.sum())
    if padded_rows > _MAX_PADDING * max(len(rows), _BLOCK_ROWS):
        return None
    padding_before = padding.cumsum(0) - padding
    positions = torch.arange(len(rows), device=rows.device) + padding_before[sorted_groups]
    return rows.new_full((padded_rows,), -1).index_copy(0, positions, rows).int().view(-1, _BLOCK_ROWS)


def multiply(x: Tensor, weight: QuantWeight, block_rows: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`, in one launch. All of the weight's tensors must be contiguous."""
    x = aligned(x)
    y = x.new_empty(len(x), weight.out_features)
    bias = None if bias is None else bias.contiguous()
    tensors = weight.codes, weight.scales, weight.zeros, weight.row_group, block_rows, x, bias, y
    arguments = _Product(*driver.addresses(*tensors), x.stride(0), len(x), *weight.shape)
    function, warps = load(weight, len(block_rows), x.dtype)
    function.launch((len(block_rows), ceil_div(len(x), _BLOCK_TOKENS)), 32 * warps, 0, ctypes.addressof(arguments))
    return y


def load(weight: QuantWeight, blocks: int, dtype: torch.dtype) -> tuple[driver.Function, int]:
    """Return the loaded kernel, and its warps per block: the most with which all blocks still run at once."""
    room = _RESIDENT_WARPS * gpu_of(weight.device).multiprocessors
    warps = next((warps for warps in (16, 8, 4) if blocks * warps <= room), 2)
    zero_dtype = torch.uint8 if weight.zeros is None else weight.zeros.dtype
    dtypes = (weight.scales.dtype, zero_dtype, dtype)
    return _load(weight.scheme.bits, dtypes, warps, weight.device), warps


def build(bits: int, dtypes: Dtypes, warps: int, gpu: Gpu) -> bytes:
    """Compile the kernel, and return its cubin."""
    scale_dtype, zero_dtype, activation_dtype = dtypes
    defines: dict[str, int | str] = {
        "SCALE_TYPE": CUDA_TYPES[scale_dtype],
        "ZERO_TYPE": CUDA_TYPES[zero_dtype],
        "ACTIVATION_TYPE": CUDA_TYPES[activation_dtype],
        "MMA_TYPE": f'"{PTX_TYPES[activation_dtype]}"',
        "BITS": bits,
        "ROWS": _BLOCK_ROWS,
        "WARPS": warps,
        "BLOCKS_PER_SM": _RESIDENT_WARPS // warps,
    }
    return jit.build(SOURCES / "column_scales.cu", defines, gpu.architecture)


@cache
def _load(bits: int, dtypes: Dtypes, warps: int, device: torch.device) -> driver.Function:
    """Compile the kernel, and return it loaded on the device."""
    gpu = gpu_of(device)
    cubin = build(bits, dtypes, warps, gpu)
    return driver.Function(cubin, "column_scales", device.index, overlap=gpu.overlaps_launches)
