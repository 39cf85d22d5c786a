"""The structs that the kernels in csrc/ take."""

import ctypes

from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.attention import Batch, Cache
from quantplug.kernels.cuda.runtime import driver

_Cache = driver.structure(
    pointers="pages recent means gains first", longs="head_stride recent_stride", ints="block_stride heads"
)
_Batch = driver.structure(pointers="starts lengths table owners", longs="table_stride", ints="requests")
_Rows = driver.structure(pointers="data", longs="row_stride head_stride")


class Tokens(ctypes.Structure):
    """Mirrors `Tokens` in csrc/tokens.cu."""

    _fields_ = (("keys", _Rows), ("values", _Rows), ("slots", ctypes.c_void_p), ("rows", ctypes.c_int))


class Decode(ctypes.Structure):
    """Mirrors `Decode` in csrc/parts.cuh."""

    _fields_ = (
        *((name, _Rows) for name in ("queries", "out")),
        *((name, ctypes.c_void_p) for name in ("parts", "spans", "sinks")),
        *((name, ctypes.c_int) for name in ("group", "max_queries", "window", "ways")),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


def cache_struct(cache: Cache) -> ctypes.Structure:
    """Return `Cache` of csrc/cache.cuh."""
    statistics = cache.statistics
    pointers = driver.addresses(cache.pages, cache.recent, statistics.means, statistics.gains, statistics.first)
    block_stride, head_stride, _ = cache.pages.stride()
    return _Cache(*pointers, head_stride, cache.recent.stride(0), block_stride, cache.pages.shape[1])


def batch_struct(batch: Batch, starts: Tensor) -> ctypes.Structure:
    """Return `Batch` of csrc/cache.cuh, with these `starts`."""
    pointers = driver.addresses(starts, batch.lengths, batch.table, batch.owners)
    return _Batch(*pointers, batch.table.stride(0), batch.lengths.shape[0])


def rows_struct(tensor: Tensor) -> ctypes.Structure:
    """Return `Rows` of csrc/vector.cuh. Refuse a tensor that 16-byte loads cannot read."""
    row_stride, head_stride, channel_stride = tensor.stride()
    address = tensor.data_ptr()
    if channel_stride != 1 or row_stride % 8 or head_stride % 8 or address % 16:
        raise KernelError(
            f"attention on the 4-bit KV cache needs contiguous heads that start at multiples of 16 bytes, but a tensor "
            f"has the strides {tensor.stride()} and the offset {tensor.storage_offset()}"
        )
    return _Rows(address, row_stride, head_stride)
