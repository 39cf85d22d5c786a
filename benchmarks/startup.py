"""Times the building of all kernels for Llama-3.1-8B's four shapes, from a cold cache and from a warm one.

python benchmarks/startup.py
"""

import multiprocessing
import os
import tempfile
import time

import torch
from gemm import MAIN_MODEL, MODELS
from report import markdown

from quantplug import QuantLinear, quantize
from quantplug.kernels import KERNELS


def seconds_to_prepare():
    """Includes the packing of one layer of each shape."""
    weights = [quantize(torch.randn(shape, device="cuda"), "int4-g128-sym") for shape in MODELS[MAIN_MODEL]]
    for weight in weights:  # torch loads its own kernels on first use
        KERNELS["cuda"].rejects(weight, torch.bfloat16)
        KERNELS["cuda"].pack(weight, torch.bfloat16)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for weight in weights:
        QuantLinear.from_weight(weight, dtype=torch.bfloat16)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"QUANTPLUG_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC has a cache of its own
        rows = []
        for state in ("Cold", "Warm"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds = pool.apply(seconds_to_prepare)
            rows.append([state, len(os.listdir(f"{cache}/kernels")), f"{seconds:.2f}"])
    print(markdown(["Cache", "Kernels", "Seconds"], rows))
