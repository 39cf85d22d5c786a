"""Saves and loads a Qwen3-MoE of tiny experts at mixed widths, to show how the time grows with their number.

python benchmarks/many_experts.py [--sizes 15x512 60x128 60x512] [--format gptq]

Each size is layers x experts. Every expert has 4 or 8 bits, at random.
"""

import argparse
import logging
import random
import tempfile
import time

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.utils import logging as transformers_logging

import quantplug
from quantplug.hf.replace import packed_replacement

WIDTH = 32
IDS = torch.arange(8)[None]


def mixed_model(layers, experts):
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "vocab_size": WIDTH, "num_attention_heads": 4}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=layers, num_experts=experts, **sizes)).eval()
    kinds = [quantplug.quantize(torch.randn(WIDTH, WIDTH) * 0.1, f"int{bits}-g32") for bits in (4, 8)]
    for layer in model.model.layers:
        weights = random.choices(kinds, k=experts) * 3
        layer.mlp.experts = packed_replacement(layer.mlp.experts, weights, {}, torch.float32, None)
    return quantplug.quantize_model(model, "int4-g32")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=["15x512", "60x128", "60x512"])
    parser.add_argument("--format", default="gptq")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers_logging.disable_progress_bar()
    random.seed(0)
    print("| Layers x experts | Save, s | Load, s | Both, ms an expert |\n|---|---|---|---|")
    for size in options.sizes:
        layers, experts = map(int, size.split("x"))
        model = mixed_model(layers, experts)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            start = time.perf_counter()
            quantplug.save_model(model, folder, options.format)
            saved = time.perf_counter()
            loaded = quantplug.load_model(folder, device="cpu")
            end = time.perf_counter()
            assert torch.equal(loaded(IDS).logits, model(IDS).logits)
        each = 1e3 * (end - start) / (layers * experts)
        print(f"| {layers} x {experts} | {saved - start:.1f} | {end - saved:.1f} | {each:.2f} |", flush=True)


if __name__ == "__main__":
    main()
