"""Kernels: each multiplies by a `QuantWeight`, and knows nothing of checkpoints."""

from quantplug.kernels.base import Kernel, Prepared, Spec
from quantplug.kernels.op import lookup, matmul, reassemble
from quantplug.kernels.selection import KERNELS, prepare, requested_kernel, restore

__all__ = [
    "KERNELS",
    "Kernel",
    "Prepared",
    "Spec",
    "lookup",
    "matmul",
    "prepare",
    "reassemble",
    "requested_kernel",
    "restore",
]
