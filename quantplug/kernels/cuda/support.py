"""What all CUDA kernels need of the machine and of a weight's numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from quantplug.errors import KernelError
from quantplug.kernels.cuda.layout import CUDA_TYPES, PTX_TYPES
from quantplug.kernels.cuda.tiles import Gpu
from quantplug.weight import FP8_LARGEST, QuantWeight


@cache
def gpu_of(device: torch.device, uses_hopper: bool = False) -> Gpu:
    if device.type != "cuda":
        raise KernelError(f"a layer prepared for a CUDA kernel cannot run on {device}; prepare it anew")
    properties = torch.cuda.get_device_properties(device)
    return Gpu(
        properties.name,
        (properties.major, properties.minor),
        properties.multi_processor_count,
        properties.shared_memory_per_multiprocessor,
        uses_hopper,
    )


def rejects_device(device: torch.device, needs_hopper: bool = False, oldest: tuple[int, int] = (8, 0)) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU"
    if needs_hopper and gpu_of(device).capability != (9, 0):
        return "it needs compute capability 9.0"
    return "it needs compute capability {}.{} or more".format(*oldest) if gpu_of(device).capability < oldest else None


def rejects_numbers(weight: QuantWeight, dtype: torch.dtype) -> str | None:
    if dtype not in PTX_TYPES:
        return f"it takes float16 or bfloat16 activations, not {dtype}"
    for table in (weight.scales, weight.zeros):
        if table is not None and table.dtype not in CUDA_TYPES:
            return f"it cannot read scales or zero-points of {table.dtype}"
    zeros = torch.tensor(weight.scheme.middle_code) if weight.zeros is None else weight.zeros.float()
    reach = torch.maximum(zeros, weight.scheme.largest_code - zeros).to(weight.device)
    if ((FP8_LARGEST if weight.scheme.fp8 else reach) * weight.scales.float().abs()).max() > torch.finfo(dtype).max:
        return f"its weights may be too large for {dtype}"
    return None


@contextmanager
def needing_cuda_bindings() -> Iterator[None]:
    """Around the first import of a module that loads CUDA libraries."""
    try:
        yield
    except ImportError as error:
        raise KernelError(f"it needs the package cuda-bindings ({error})") from error
