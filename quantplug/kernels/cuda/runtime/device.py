"""Describes a GPU, and checks that it can run a CUDA kernel."""

from dataclasses import dataclass
from functools import cache

import torch
from packaging.version import Version

from quantplug.errors import KernelError
from quantplug.packing import round_up

_RESERVED_SHARED_BYTES = 1024  # CUDA keeps this much shared memory in every block.


@dataclass(frozen=True)
class Gpu:
    """The facts about a GPU that decide which kernels are compiled, and with which tiles."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the shared memory of one multiprocessor
    uses_hopper: bool = False  # It may be false on a Hopper GPU, which then runs what other GPUs run.
    batch_invariant: bool = False  # If it is set, all batch sizes add up their products in the same order.

    @property
    def architecture(self) -> str:
        """Return the target for NVRTC, such as `sm_80`."""
        major, minor = self.capability
        return "sm_90a" if self.uses_hopper else f"sm_{major}{minor}"

    @property
    def overlaps_launches(self) -> bool:
        """Return whether a kernel can start before the previous one ends, by programmatic dependent launch."""
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Return whether FP8 activations can be used.

        Without `wgmma` they go to cuBLAS, whose order of adding is not batch invariant. On compute capability 8.9,
        torch before 2.12 runs that GEMM outside the current stream, so it may race or escape a CUDA graph.
        """
        if self.capability == (8, 9) and Version(torch.__version__) < Version("2.12"):
            return False
        return self.capability >= (8, 9) and (self.uses_hopper or not self.batch_invariant)

    def shared_bytes_of_block(self) -> int:
        """Return the most shared memory that one block can have."""
        return self.shared_bytes - _RESERVED_SHARED_BYTES

    def resident_blocks(self, block_bytes: int) -> int:
        """Return how many blocks, with this much shared memory each, fit in a multiprocessor at once."""
        return self.shared_bytes // (round_up(block_bytes, 128) + _RESERVED_SHARED_BYTES)

    def shared_bytes_beside(self, other_block: int) -> int:
        """Return the most shared memory that a block can have next to a block that takes `other_block` bytes."""
        return self.shared_bytes_of_block() - round_up(other_block + _RESERVED_SHARED_BYTES, 1024)


@cache
def gpu_of(device: torch.device, uses_hopper: bool = False) -> Gpu:
    """Return the description of a CUDA device. Raise KernelError for any other device."""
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
    """Return why the device cannot run a kernel that needs compute capability `oldest`, or Hopper, or else None."""
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU"
    if needs_hopper and gpu_of(device).capability != (9, 0):
        return "it needs compute capability 9.0"
    if gpu_of(device).capability < oldest:
        return f"it needs compute capability {oldest[0]}.{oldest[1]} or more"
    return None
