"""The peak memory of `quantplug quantize` on a CPU, as the model grows. For Linux.

python benchmarks/converting.py
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from report import markdown
from transformers import LlamaConfig, LlamaForCausalLM

from quantplug.tools.quantize import Job, quantize_checkpoint

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 8192}  # 122 MB a layer
SHARD_BYTES = 250_000_000


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def write_dense(folder, layers, **sizes):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **SIZES | sizes)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.normal_(std=0.02)
    model.save_pretrained(folder, max_shard_size=SHARD_BYTES)


def growth(folder, source, out, recipe, format):
    """Of the resident size, in a process that has already imported all it needs."""
    quantize_checkpoint(folder / "tiny", folder / f"tiny-{out}", Job("int4-g64"))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status("VmRSS")
    outcome = quantize_checkpoint(folder / source, folder / out, Job(recipe, format))
    return outcome.source_bytes, outcome.card.written.bytes, status("VmHWM") - before


def main():
    rows = []
    for layers in (8, 32):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_dense(folder / "tiny", 1, hidden_size=64, intermediate_size=64)
            write_dense(folder / "dense", layers)
            for job in (
                ("dense", "gptq", "int4-g64-sym", "gptq"),
                ("dense", "fp8", "fp8", None),
                ("gptq", "hqq", None, "hqq"),
            ):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    sizes = pool.submit(growth, folder, *job).result()
                rows.append([f"{job[0]} to {job[1]}", layers, *(f"{size / 1e6:.0f}" for size in sizes)])
    print(markdown(["", "Layers", "Source, MB", "Output, MB", "Peak growth, MB"], sorted(rows)))


if __name__ == "__main__":
    main()
