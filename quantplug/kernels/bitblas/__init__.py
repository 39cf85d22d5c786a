"""The kernel that runs on the BitBLAS library."""

from quantplug.kernels.bitblas.kernel import DEFAULT_BATCHES, BitBLASKernel, tuning_for

__all__ = ["DEFAULT_BATCHES", "BitBLASKernel", "tuning_for"]
