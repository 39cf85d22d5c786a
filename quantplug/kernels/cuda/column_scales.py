"""The host side of csrc/column_scales.cu: small batches of weights whose groups run down the columns."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.device import Gpu, gpu_of
from quantplug.kernels.cuda.layout import CUDA_TYPES, PTX_TYPES
from quantplug.kernels.cuda.prologue import aligned
from quantplug.packing import ceil_div
from quantplug.weight import QuantWeight

LARGEST_BATCH = 32  # each 8 tokens read the weight again; past this, unpacking once is faster

_ROWS, _TOKENS, _RUN_COLUMNS = 32, 8, 32
_RESIDENT_WARPS = 16  # of a multiprocessor, by their registers
_MAX_PADDING = 4  # as a multiple of the real rows

# Mirrors `Product` in the source.
_Product = driver.structure("codes scales zeros row_group block_rows x bias y", "x_stride", "tokens rows columns")

Dtypes = tuple[torch.dtype, ...]  # of the scales, the zero-points and the activations


def plan_blocks(weight: QuantWeight) -> Tensor | None:
    """The rows of each block, all of one row group, and padded with -1. None if the kernel cannot take the weight."""
    scheme, groups = weight.scheme, weight.row_group
    if groups is None or scheme.group_size != 1 or weight.column_group is not None:
        return None
    if scheme.bits == 8 or weight.in_features % _RUN_COLUMNS:
        return None
    sorted_groups, rows = groups.long().sort(stable=True)
    padding = -groups.bincount() % _ROWS
    if (length := len(rows) + int(padding.sum())) > _MAX_PADDING * max(len(rows), _ROWS):
        return None
    places = torch.arange(len(rows), device=rows.device) + (padding.cumsum(0) - padding)[sorted_groups]
    return rows.new_full((length,), -1).index_copy(0, places, rows).int().view(-1, _ROWS)


def multiply(x: Tensor, weight: QuantWeight, block_rows: Tensor, bias: Tensor | None) -> Tensor:
    """All of the weight's tensors are contiguous."""
    x, y, bias = aligned(x), x.new_empty(len(x), weight.out_features), None if bias is None else bias.contiguous()
    tensors = weight.codes, weight.scales, weight.zeros, weight.row_group, block_rows, x, bias, y
    arguments = _Product(*driver.addresses(*tensors), x.stride(0), len(x), *weight.shape)
    function, warps = load(weight, len(block_rows), x.dtype)
    function.launch((len(block_rows), ceil_div(len(x), _TOKENS)), 32 * warps, 0, ctypes.addressof(arguments))
    return y


def load(weight: QuantWeight, blocks: int, dtype: torch.dtype) -> tuple[driver.Function, int]:
    """The kernel and the warps of its blocks: as many as leave room for all blocks at once."""
    room = _RESIDENT_WARPS * gpu_of(weight.device).multiprocessors
    warps = next((warps for warps in (16, 8, 4) if blocks * warps <= room), 2)
    dtypes = weight.scales.dtype, torch.uint8 if weight.zeros is None else weight.zeros.dtype, dtype
    return _load(weight.scheme.bits, dtypes, warps, weight.device), warps


def build(bits: int, dtypes: Dtypes, warps: int, gpu: Gpu) -> bytes:
    names = "SCALE_TYPE", "ZERO_TYPE", "ACTIVATION_TYPE"
    defines: dict[str, int | str] = {name: CUDA_TYPES[dtype] for name, dtype in zip(names, dtypes, strict=True)}
    defines |= {"BITS": bits, "ROWS": _ROWS, "WARPS": warps, "BLOCKS_PER_SM": _RESIDENT_WARPS // warps}
    defines["ACTIVATION_PTX"] = f'"{PTX_TYPES[dtypes[-1]]}"'
    return jit.build(jit.SOURCES / "column_scales.cu", defines, gpu.architecture)


@cache
def _load(bits: int, dtypes: Dtypes, warps: int, device: torch.device) -> driver.Function:
    gpu = gpu_of(device)
    cubin = build(bits, dtypes, warps, gpu)
    return driver.Function(cubin, "column_scales", device.index, overlap=gpu.overlaps_launches)
