"""The kernel that runs on the BitBLAS library."""

from quantplug.kernels.bitblas.kernel import USUAL_BATCHES, BitBLASKernel, tuning_for

__all__ = ["USUAL_BATCHES", "BitBLASKernel", "tuning_for"]
