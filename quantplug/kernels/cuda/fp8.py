"""FBGEMM's arithmetic: one launch quantizes each token, and torch's row-wise FP8 GEMM multiplies."""

import ctypes
import math
from functools import cache

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.base import Prepared
from quantplug.kernels.cuda import driver, jit
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.gemm import aligned
from quantplug.kernels.cuda.layout import CUDA_TYPES
from quantplug.packing import ceil_div, round_up
from quantplug.scheme import FP8

_FRAGMENTS = 2  # of 16 columns, a thread
_MAX_THREADS = 512

# Mirrors `Tokens` in csrc/quantize_tokens.cu.
_Tokens = driver.structure("x codes scales", "x_stride", "x_width codes_width", "limit")


def quantized_matmul(x: Tensor, prepared: Prepared, bias: Tensor | None, gpu: Gpu) -> Tensor:
    spec, scales = prepared.spec, prepared.tensors["scales"].view(torch.float32)
    weight = prepared.tensors["qweight"].view(FP8).view(len(scales), -1)
    codes, token_scales = quantize_tokens(x, weight.shape[1], spec.scheme.activation_limit or math.inf, gpu)
    y = torch._scaled_mm(codes, weight.T, token_scales, scales[None], out_dtype=x.dtype, use_fast_accum=True)
    y = y[:, : spec.out_features].contiguous()
    return y if bias is None else y.add_(bias)  # cuBLAS refuses a bias for some shapes, such as one long token


def check_library(prepared: Prepared, gpu: Gpu) -> None:
    """Which GPUs and dtypes torch's GEMM takes varies with its build. This also compiles the quantizer."""
    spec = prepared.spec
    x = prepared.tensors["qweight"].new_zeros(spec.quantizes_from or 1, spec.in_features, dtype=spec.activation_dtype)
    try:
        quantized_matmul(x, prepared, None, gpu)
    except torch.OutOfMemoryError:
        raise  # a slower kernel would be no cure
    except (RuntimeError, ValueError) as error:
        raise KernelError(f"torch's FP8 GEMM fails here ({error}); the recipe fp8-weight-only needs none") from error


def quantize_tokens(x: Tensor, width: int, limit: float, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """Codes `[tokens, width]`, in the packed weight's order of columns, and scales `[tokens, 1]`."""
    x = aligned(x)
    codes, scales = x.new_empty(len(x), width, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    arguments = _Tokens(*driver.addresses(x, codes, scales), x.stride(0) // 8, x.shape[1] // 8, width // 16, limit)
    threads = min(round_up(ceil_div(width, 16 * _FRAGMENTS), 32), _MAX_THREADS)
    _load_quantizer(x.dtype, gpu, x.device.index).launch((len(x), 1), threads, 0, ctypes.addressof(arguments))
    return codes, scales


def build_quantizer(dtype: torch.dtype, gpu: Gpu) -> bytes:
    defines: dict[str, int | str] = {"ACTIVATION_TYPE": CUDA_TYPES[dtype], "FRAGMENTS": _FRAGMENTS}
    return jit.build(jit.SOURCES / "quantize_tokens.cu", defines, gpu.architecture)


@cache
def _load_quantizer(dtype: torch.dtype, gpu: Gpu, device_index: int) -> driver.Function:
    return driver.Function(build_quantizer(dtype, gpu), "quantize_tokens", device_index, overlap=gpu.overlaps_launches)
