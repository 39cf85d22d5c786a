"""Decode tokens/s in plain PyTorch at batch 1, on Llama-3.1-8B's shape: quantplug beside torchao and bfloat16.

    python benchmarks/decode.py [--recipes RECIPE ...] [--layers N]

It times what `quantplug generate --compile` runs. The prompt is not compiled, so the host bounds the first token.
It needs 45 GB of GPU memory, and torchao.
"""

import argparse
import gc
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from report import markdown
from synthetic import LLAMA, write_checkpoint

from quantplug import dequantize_model
from quantplug.tools.decoding import Decoder, Sampling
from quantplug.tools.generate import summarize, timed_run
from quantplug.tools.loading import load_by_recipe

RECIPES = ("bfloat16", "torchao:int4wo-128", "int4-g128")
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 16, 240, 5
TOLERANCE = 0.3  # of a logit in bfloat16
FIGURES = {
    "decode_tokens_per_s": ("Decode tokens/s", ".0f"),
    "time_to_first_token_s": ("First token, s", ".3f"),
    "achieved_gb_per_s": ("GB/s", ".0f"),
    "model_size_gb": ("Model, GB", ".2f"),
}


class Side:
    """One to a process, since torchao changes the compiler's global settings."""

    @classmethod
    def start(cls, folder, recipe):
        cls.model = load_by_recipe(folder, None, torch.device("cuda"), None if recipe == "bfloat16" else recipe)
        torch.cuda.empty_cache()
        cls.decoder = Decoder(cls.model, 1, PROMPT_TOKENS + NEW_TOKENS, Sampling(), compile=True)
        cls.prompt = torch.randint(LLAMA.vocabulary, (1, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
        cls.runs = []
        cls.run()  # compiles

    @classmethod
    def run(cls):
        cls.runs.append(timed_run(cls.decoder.stream(cls.prompt, NEW_TOKENS)))

    @classmethod
    @torch.no_grad()
    def finish(cls):
        """The figures, and how far a chosen token falls short of the likeliest in one plain pass.

        For quantplug, that pass is over the dequantized model.
        """
        figures, tokens = summarize(cls.runs[1:], cls.model), torch.tensor(cls.runs[-1].tokens)
        logits = dequantize_model(cls.model)(torch.cat([cls.prompt, tokens[:, :-1]], 1).cuda()).logits
        steps = logits[0, PROMPT_TOKENS - 1 :].float().cpu()
        cls.model = cls.decoder = None
        gc.collect()
        torch.cuda.empty_cache()
        return figures, (steps.amax(1) - steps.gather(1, tokens.T)[:, 0]).max().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--layers", type=int, default=LLAMA.layers)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")

    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        sides = {recipe: stack.enter_context(ProcessPoolExecutor(1, context)) for recipe in options.recipes}
        for side in sides.values():
            side.submit(int)  # so that it imports while the checkpoint is written
        write_checkpoint(Path(folder), replace(LLAMA, layers=options.layers))
        torch.cuda.empty_cache()
        for started in [side.submit(Side.start, folder, recipe) for recipe, side in sides.items()]:
            started.result()
        for side in [*sides.values()] * ROUNDS:
            side.submit(Side.run).result()
        results = {recipe: side.submit(Side.finish).result() for recipe, side in sides.items()}

    header = ["Recipe", *(label for label, _ in FIGURES.values()), "Largest shortfall of a logit"]
    rows = [
        [recipe, *(format(figures[key], style) for key, (_, style) in FIGURES.items()), f"{shortfall:.2f}"]
        for recipe, (figures, shortfall) in results.items()
    ]
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{markdown(header, rows)}")
    if wrong := [recipe for recipe, (_, shortfall) in results.items() if not shortfall <= TOLERANCE]:
        raise SystemExit(f"These chose wrong tokens, so their figures do not count: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
