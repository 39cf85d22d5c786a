"""The GPU, and what every CUDA kernel needs of it and of a weight's numbers."""

from dataclasses import dataclass
from functools import cache

import torch

from quantplug.errors import KernelError
from quantplug.kernels.cuda.layout import CUDA_TYPES, PTX_TYPES, reach_of_codes
from quantplug.packing import round_up
from quantplug.weight import QuantWeight

_SHARED_BYTES_OF_SYSTEM = 1024  # in every block


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    uses_hopper: bool = False  # may be false on a Hopper GPU, to run what other GPUs run
    batch_invariant: bool = False  # if so, all batch sizes add up their products in one order

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.uses_hopper else "sm_{}{}".format(*self.capability)

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Without `wgmma`, FP8 activations go to the library, whose order of adding is its own."""
        return self.capability >= (8, 9) and (self.uses_hopper or not self.batch_invariant)

    def shared_bytes_of_block(self) -> int:
        return self.shared_bytes - _SHARED_BYTES_OF_SYSTEM

    def shared_bytes_beside(self, other_block: int) -> int:
        return self.shared_bytes_of_block() - round_up(other_block + _SHARED_BYTES_OF_SYSTEM, 1024)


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
    global_scale = 1 if weight.row_scale is None else weight.row_scale.abs().max()
    if (reach_of_codes(weight) * weight.scales.float().abs()).max() * global_scale > torch.finfo(dtype).max:
        return f"its weights may be too large for {dtype}"
    return None
