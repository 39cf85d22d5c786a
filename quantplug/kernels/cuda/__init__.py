"""Our own CUDA kernels. No CUDA library is loaded until one of them prepares a weight."""

from quantplug.kernels.cuda.gemm.kernel import CudaKernel, HopperKernel
from quantplug.kernels.cuda.gemm.unpacking import UnpackingKernel

__all__ = ["CudaKernel", "HopperKernel", "UnpackingKernel"]
