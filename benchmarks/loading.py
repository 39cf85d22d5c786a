"""The time and the peak of device memory that vLLM's loader takes on Llama-3.1-8B's shape, in each format.

    python benchmarks/loading.py [--mixture [--layers 48]]

With `--mixture`, it loads Qwen3-30B-A3B's shape from GPTQ files of 16 GiB, with quantplug and with stock vLLM in turn.
Files are in the page cache, and kernels are compiled by a first load that is not reported.
"""

import argparse
import gc
import json
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import shapes
import torch
from report import markdown
from safetensors.torch import load_file
from synthetic import LLAMA, write_checkpoint
from vllm_layers import configured

import quantplug
from quantplug.layers.stacks import restore_expert

MEMORY_HEADER = ["Packed", "Peak allocated", "Peak reserved"]
MIXTURE = shapes.SHAPES["Qwen3-30B-A3B"]
MIXTURE_SIDES = {"quantplug": "quantplug", "Stock vLLM": "gptq"}  # with their --quantization
ROUNDS = 3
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


def load(folder, flag, check=lambda model: None):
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
    check(model)
    return f"{seconds:.1f}", *(f"{size / 2**30:.2f}" for size in (held, *peaks))


def check_experts(folder, flag, model):
    """The side that was asked for must serve the experts. Ours must hold those of the last layer as the file does."""
    last = len(model.model.layers) - 1
    ours = [layer for layer in model.model.layers[last].mlp.experts.modules() if "quantplug" in vars(layer)]
    assert bool(ours) == (flag == "quantplug")
    if not ours:
        return
    stored = load_file(folder / f"{last}.safetensors")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    for expert in range(ours[0].local_num_experts):
        weights = restore_expert(ours[0], ours[0].quantplug.parts, expert)
        for name, held in zip(("gate", "up", "down"), weights, strict=True):
            prefix = f"model.layers.{last}.mlp.experts.{expert}.{name}_proj."
            tensors = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
            assert torch.equal(held.dequantize(), quantplug.decode(tensors, config).to(held.device).dequantize())


def mixture_table(shape):
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda", 0))  # stock's kernels for experts need it
    results = {side: [] for side in MIXTURE_SIDES}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shapes.write_checkpoint(folder, shape, ("int4-g128-sym",), "gptq")
        one_layer = first_layers(folder, 1)
        for flag in MIXTURE_SIDES.values():
            load(one_layer, flag)
        for _, (side, flag) in product(range(ROUNDS), MIXTURE_SIDES.items()):
            results[side].append(load(folder, flag, partial(check_experts, folder, flag)))
            print(side, results[side][-1], flush=True)
    seconds = {side: [float(each[0]) for each in loads] for side, loads in results.items()}
    rows = []
    for side, own in seconds.items():
        ratio = median(own) / median(seconds["Stock vLLM"])
        rows.append([side, ", ".join(map(str, own)), f"{ratio:.2f}", *results[side][-1][1:]])
    return markdown(["", "Seconds", "Median over stock's", *MEMORY_HEADER], rows)


def formats_table():
    rows = []
    for source, (recipe, format, flag) in SOURCES.items():
        with tempfile.TemporaryDirectory() as temporary:
            write_checkpoint(Path(temporary), LLAMA, (recipe,) if recipe else (), format)
            *_, result = [load(first_layers(Path(temporary), depth), flag) for depth in (1, LLAMA.layers)]
            size = sum(file.stat().st_size for file in Path(temporary).glob("*.safetensors"))
        rows.append([source, f"{size / 2**30:.2f}", *result])
        print(rows[-1], flush=True)
    return markdown(["", "File, GiB", "Seconds", *MEMORY_HEADER], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mixture", action="store_true")
    parser.add_argument("--layers", type=int, default=MIXTURE.layers, help="of the mixture")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    table = mixture_table(replace(MIXTURE, layers=options.layers)) if options.mixture else formats_table()
    print(f"\n{torch.cuda.get_device_name()}\n\n{table}")


if __name__ == "__main__":
    main()
