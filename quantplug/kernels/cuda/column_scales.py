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

_ROWS, _WARPS, _TOKENS, _RUN_COLUMNS = 32, 16, 8, 32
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
    grid = len(block_rows), ceil_div(len(x), _TOKENS)
    load(weight, x.dtype).launch(grid, 32 * _WARPS, 0, ctypes.addressof(arguments))
    return y


def load(weight: QuantWeight, dtype: torch.dtype) -> driver.Function:
    dtypes = weight.scales.dtype, torch.uint8 if weight.zeros is None else weight.zeros.dtype, dtype
    return _load(weight.scheme.bits, dtypes, weight.device)


def build(bits: int, dtypes: Dtypes, gpu: Gpu) -> bytes:
    names = "SCALE_TYPE", "ZERO_TYPE", "ACTIVATION_TYPE"
    defines: dict[str, int | str] = {name: CUDA_TYPES[dtype] for name, dtype in zip(names, dtypes, strict=True)}
    defines |= {"BITS": bits, "ROWS": _ROWS, "WARPS": _WARPS, "ACTIVATION_PTX": f'"{PTX_TYPES[dtypes[-1]]}"'}
    return jit.build(jit.SOURCES / "column_scales.cu", defines, gpu.architecture)


@cache
def _load(bits: int, dtypes: Dtypes, device: torch.device) -> driver.Function:
    gpu = gpu_of(device)
    return driver.Function(build(bits, dtypes, gpu), "column_scales", device.index, overlap=gpu.overlaps_launches)
