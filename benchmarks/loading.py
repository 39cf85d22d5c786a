"""The time and the peak of device memory that vLLM's loader takes on Llama-3.1-8B's shape, in each format.

    python benchmarks/loading.py

Files are in the page cache, and kernels are compiled by a first load that is not reported.
"""

import gc
import json
import tempfile
import time
from pathlib import Path

import torch
from report import markdown
from synthetic import LLAMA, write_checkpoint
from vllm_layers import configured

SOURCES = {  # recipe, format and --quantization
    "GPTQ file": ("int4-g128-sym", "gptq", "gptq_torch"),
    "HQQ file": ("int4-g64-hqq", "hqq", None),
    "Dense file, quantized to `int4-g64-hqq`": (None, None, "hqq"),
    **{
        f"{format}, `{recipe}`": (recipe, format, "quantplug")
        for format, recipes in {
            "awq": ["int4-g128"],
            "compressed-tensors": ["int4-g128", "fp8", "nvfp4", "mxfp4"],
            "auto-round": ["int4-g128-sym"],
            "fp8": ["fp8-block"],
            "modelopt": ["nvfp4"],
            "bitsandbytes": ["nf4"],
            "bitnet": ["ternary"],
        }.items()
        for recipe in recipes
    },
}


def first_layers(whole, depth):
    folder = whole / f"first-{depth}"
    folder.mkdir()
    for name in (*range(depth), "ends"):
        (folder / f"{name}.safetensors").symlink_to(whole / f"{name}.safetensors")
    config = json.loads((whole / "config.json").read_text()) | {"num_hidden_layers": depth}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder, flag):
    """Seconds, and the GiB held at the end, allocated at the peak and reserved at the peak."""
    from vllm.model_executor.model_loader import get_model

    with configured(folder, quantization=flag) as config:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, reserved, start = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), time.perf_counter()
        model = get_model(vllm_config=config)
        torch.cuda.synchronize()
    seconds, held = time.perf_counter() - start, sum(parameter.nbytes for parameter in model.parameters())
    peaks = torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved
    return f"{seconds:.1f}", *(f"{size / 2**30:.2f}" for size in (held, *peaks))


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    rows = []
    for source, (recipe, format, flag) in SOURCES.items():
        with tempfile.TemporaryDirectory() as temporary:
            write_checkpoint(Path(temporary), LLAMA, (recipe,) if recipe else (), format)
            *_, result = [load(first_layers(Path(temporary), depth), flag) for depth in (1, LLAMA.layers)]
            size = sum(file.stat().st_size for file in Path(temporary).glob("*.safetensors"))
        rows.append([source, f"{size / 2**30:.2f}", *result])
        print(rows[-1], flush=True)
    header = ["", "File, GiB", "Seconds", "Packed", "Peak allocated", "Peak reserved"]
    print(f"\n{torch.cuda.get_device_name()}\n\n{markdown(header, rows)}")


if __name__ == "__main__":
    main()
