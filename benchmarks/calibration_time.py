"""Time and GPU memory of `quantplug quantize --calibration self`, on random weights in the shape of Llama-3.1-8B.

    python benchmarks/calibration_time.py [--layers 32] [--size GB]

torch may reserve no more than 16 GiB, less 1 GiB for the CUDA context. All 32 layers need 30 GB of temporary disk.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from report import markdown
from synthetic import LLAMA, write_checkpoint

from quantplug import load_model
from quantplug.tools.quantize import Job, quantize_checkpoint

RECIPE, MAX_BYTES = "int4-g128-sym", 15 << 30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LLAMA.layers)
    parser.add_argument("--size", type=float, help="also fit the model to this many GB")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    torch.cuda.set_per_process_memory_fraction(min(MAX_BYTES / torch.cuda.mem_get_info()[1], 1.0))
    with TemporaryDirectory() as folder:
        (dense := Path(folder, "dense")).mkdir()
        write_checkpoint(dense, replace(LLAMA, layers=options.layers))
        load_model(dense, device="cpu")  # imports transformers, which must not be scaled with the layers
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        job = Job(RECIPE, calibration="self", size=options.size and int(options.size * 1e9))
        began = time.perf_counter()
        quantize_checkpoint(dense, Path(folder, "out"), job, "cuda")
        seconds = time.perf_counter() - began
    allocated, reserved = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
    header = ["Layers", "Seconds", "Peak allocated, GiB", "Peak reserved"]
    print(markdown(header, [[options.layers, f"{seconds:.0f}", f"{allocated:.1f}", f"{reserved:.1f}"]]))


if __name__ == "__main__":
    main()
