"""The kernel that runs on the BitBLAS library.

kernel.py implements `Kernel`. library.py loads the library's compiled operators, and starts builder.py in a child
process to make any that the cache lacks.
"""

from quantplug.kernels.bitblas.kernel import DEFAULT_BATCHES, BitBLASKernel, tuning_for

__all__ = ["DEFAULT_BATCHES", "BitBLASKernel", "tuning_for"]
