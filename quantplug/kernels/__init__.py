"""Kernels: each multiplies by a `QuantWeight`, and knows nothing of checkpoints."""

from quantplug.kernels.activations import ACTIVATIONS, GATES
from quantplug.kernels.base import Kernel, Prepared, Spec
from quantplug.kernels.moe import experts, grouped_matmul
from quantplug.kernels.op import dequantize, linear, lookup, matmul, reassemble, run_step
from quantplug.kernels.selection import (
    KERNELS,
    likely_kernel,
    prepare,
    prepare_stack,
    requested_kernel,
    restore,
    restore_expert,
)

__all__ = [
    "ACTIVATIONS",
    "GATES",
    "KERNELS",
    "Kernel",
    "Prepared",
    "Spec",
    "dequantize",
    "experts",
    "grouped_matmul",
    "likely_kernel",
    "linear",
    "lookup",
    "matmul",
    "prepare",
    "prepare_stack",
    "reassemble",
    "requested_kernel",
    "restore",
    "restore_expert",
    "run_step",
]
