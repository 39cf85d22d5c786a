"""What FP8 activations and an int8 head cost in quality, on the kernels that serve them.

    python benchmarks/options.py TEXT [--model MODEL]

docs/performance.md names the text.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from report import markdown

from quantplug import QuantLinear, load_model, quantize
from quantplug.checkpoint.hub import ModelFiles
from quantplug.hf.corpus.tokens import leading_tokens
from quantplug.hf.text import required_tokenizer
from quantplug.tools.evaluate import read_tokens
from quantplug.tools.score import score, windows_of

RECIPE, HEAD_RECIPE, TOKENS, WINDOW = "int4-g64", "int8-g128-sym", 16384, 2048
ROWS = {
    "None": (None, False),
    "An int8 head": (None, True),
    "FP8 activations": ("fp8", False),
    "Both": ("fp8", True),
}


def with_options(name, activations, int8_head):
    model = load_model(name, torch.bfloat16, "cuda", recipe=RECIPE, activations=activations)
    if int8_head:
        model.lm_head = QuantLinear.from_weight(quantize(model.lm_head.weight, HEAD_RECIPE), dtype=torch.bfloat16)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    dense = load_model(options.model, torch.float32, "cuda")
    tokenizer = required_tokenizer(ModelFiles(options.model), dense.config)
    windows = windows_of(read_tokens(tokenizer, options.text, TOKENS), WINDOW, leading_tokens(tokenizer))
    loaders = {row: partial(with_options, options.model, *asked) for row, asked in ROWS.items()}
    scores = score({"dense": lambda: dense} | loaders, "dense", windows)
    rows = [[row, f"{scores[row].perplexity:.2f}", f"{scores[row].kl_divergence:.4f}"] for row in ROWS]
    print(f"{options.model}, {torch.cuda.get_device_name()}\n")
    print(markdown(["Option", "Perplexity", "KL divergence"], rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
