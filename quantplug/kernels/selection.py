"""Picks the first kernel of an ordered list that can serve a weight, and says why."""

import logging
from functools import cache

import torch

from quantplug import settings
from quantplug.errors import CheckpointError, KernelError
from quantplug.kernels.base import Kernel, Prepared
from quantplug.kernels.cuda import CudaKernel, HopperKernel, UnpackingKernel
from quantplug.kernels.portable import TorchKernel
from quantplug.weight import FLOAT_DTYPES, QuantWeight

logger = logging.getLogger(__name__)

KERNELS: dict[str, Kernel] = {
    kernel.name: kernel for kernel in (HopperKernel(), CudaKernel(), UnpackingKernel(), TorchKernel())
}


def requested_kernel(name: str | None = None) -> str | None:
    """The kernel that the caller, or else QUANTPLUG_KERNEL, insists on."""
    name = name or settings.forced_kernel()
    if name is not None and name not in KERNELS:
        raise CheckpointError(f"unknown kernel {name!r}; the kernels are {', '.join(KERNELS)}")
    return name


def prepare(
    weight: QuantWeight, dtype: torch.dtype, kernel: str | None = None, *, for_lookups: bool = False
) -> Prepared:
    """Prepares `weight`, on its own device, for activations of `dtype`. An embedding is prepared `for_lookups`."""
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"activations are float16, bfloat16 or float32, not {dtype}")
    forced = requested_kernel(kernel)
    candidates = [each for each in KERNELS.values() if each.looks_up or not for_lookups]
    if forced and not kernel and KERNELS[forced] not in candidates:
        forced = None  # QUANTPLUG_KERNEL is meant for the linear layers
    refusals: dict[str, str] = {}
    level = logging.INFO
    for candidate in [KERNELS[forced]] if forced else candidates:
        if reason := candidate.rejects(weight, dtype):
            refusals[candidate.name] = reason
            continue
        try:
            prepared = candidate.prepare(weight, dtype)
        except KernelError as error:
            refusals[candidate.name], level = str(error), logging.WARNING
            continue
        if refusals and weight.device.type == "cuda" and candidate.name == TorchKernel.name:
            level = logging.WARNING
        why = "; ".join(f"not {name}: {reason}" for name, reason in refusals.items())
        why = why or ("as requested" if forced else "the fastest for this GPU")
        _log_once(level, f"Kernel {candidate.name} serves {weight.description} in {dtype} on {weight.device} ({why})")
        return prepared
    raise KernelError(f"kernel {forced} cannot serve {weight}: {'; '.join(refusals.values())}")


def restore(prepared: Prepared) -> QuantWeight:
    return KERNELS[prepared.spec.kernel].restore(prepared)


@cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
