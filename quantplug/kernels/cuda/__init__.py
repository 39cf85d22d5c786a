"""Our own CUDA kernels. No CUDA library is loaded until one of them prepares a weight."""

from quantplug.kernels.cuda.kernel import CudaKernel, HopperKernel

__all__ = ["CudaKernel", "HopperKernel"]
