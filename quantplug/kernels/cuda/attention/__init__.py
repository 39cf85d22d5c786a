"""The 4-bit KV cache's kernels. `quantplug.kernels.attention` specifies what they do."""

from quantplug.kernels.cuda.attention.kernels import CudaCacheKernels

__all__ = ["CudaCacheKernels"]
