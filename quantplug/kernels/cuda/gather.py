"""Puts the columns of `x` in a weight's own order, in a launch of its own."""

import ctypes
from functools import cache

from torch import Tensor

from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.tiles import SOURCES, Gpu
from quantplug.packing import ceil_div

_THREADS = 512
_VECTORS = 4  # of 8 columns, a thread

_Arguments = driver.structure("x sources out", "x_stride", "x_width out_width")  # `Gather` in csrc/gather.cu


def gather(x: Tensor, sources: Tensor, gpu: Gpu, gemm_shared_bytes: int) -> Tensor:
    """`x` must be in whole, aligned vectors of 8 values. `gemm_shared_bytes` is what a block of the GEMM needs."""
    tokens, x_width, out_width = x.shape[0], x.shape[1] // 8, sources.numel() // 8
    out = x.new_empty(tokens, sources.numel())
    arguments = _Arguments(x.data_ptr(), sources.data_ptr(), out.data_ptr(), x.stride(0) // 8, x_width, out_width)
    # Blocks that share a token each read all of it, which pays only while multiprocessors are idle.
    shares = min(ceil_div(out_width, _THREADS), ceil_div(gpu.multiprocessors - 4, tokens))
    shares = max(shares, ceil_div(out_width, _THREADS * _VECTORS))
    # Asking for more memory than they need keeps few blocks from piling onto the multiprocessors a GEMM left idle.
    # The next GEMM must still fit beside them, to fetch its weights meanwhile.
    plenty = min(gpu.shared_bytes // 3, gpu.shared_bytes_beside(gemm_shared_bytes))
    shared_bytes = max(16 * (x_width + 1), plenty if tokens <= gpu.multiprocessors else 0)
    load_gather(gpu, x.device.index).launch((tokens, shares), _THREADS, shared_bytes, ctypes.addressof(arguments))
    return out


def build_gather(gpu: Gpu) -> bytes:
    defines: dict[str, int | str] = {"THREADS": _THREADS, "VECTORS": _VECTORS, "ACTIVATION_TYPE": "Half"}
    return jit.build(SOURCES / "gather.cu", defines, gpu.architecture)


@cache
def load_gather(gpu: Gpu, device_index: int) -> driver.Function:
    shared_bytes = gpu.shared_bytes_of_block()
    return driver.Function(build_gather(gpu), "gather", device_index, shared_bytes, overlap=gpu.overlaps_launches)
