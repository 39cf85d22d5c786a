"""How close calibrated checkpoints stay to the dense model. It saves each, loads it again and scores it on TEXT.

    python benchmarks/calibration.py TEXT --calibration self --recipes int4-g64-sym int3-g64
    python benchmarks/calibration.py TEXT --calibration FILE --peers llm-compressor auto-round --peers-python PYTHON
    python benchmarks/calibration.py TEXT --calibration FILE --recipes --budget

The samples are made once, outside the times, and the peers get the same tokens. PYTHON needs the packages llmcompressor
and auto-round. --budget compares `--size` with giving 4 bits to one half of the blocks, and 3 to the other. The samples
and the checkpoints are in a new temporary folder, so no run scores another's files. It scores 4096 tokens in windows of
1024, in float32. docs/performance.md names the text.
"""

import argparse
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from calibration_peers import PEERS
from report import markdown

from quantplug import load_model, save_model
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.targets import Targets
from quantplug.hf.calibration.blocks import find_blocks
from quantplug.hf.calibration.samples import read_samples, write_samples
from quantplug.hf.calibration.sequential import calibrate
from quantplug.hf.corpus.tokens import leading_tokens
from quantplug.hf.load import default_device
from quantplug.hf.modules import choose_modules
from quantplug.hf.replace import quantize_modules
from quantplug.hf.request import SELF
from quantplug.hf.text import required_tokenizer
from quantplug.quantizers import Recipe
from quantplug.tools.evaluate import read_tokens
from quantplug.tools.quantize import Job, quantize_checkpoint
from quantplug.tools.score import score, windows_of

TOKENS, WINDOW = 4096, 1024
NARROW, WIDE = "int3-g64", "int4-g64"


def bytes_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


class Makers:
    """Each method writes one checkpoint."""

    def __init__(self, options, work):
        self.options = options
        self.device = torch.device(options.device)
        model = load_model(options.model, device="cpu")
        tokenizer = required_tokenizer(ModelFiles(options.model), model.config)
        if options.calibration == SELF:
            self.samples = write_samples(model, tokenizer, self.device, 0)
        else:
            self.samples = read_samples(Path(options.calibration), model, tokenizer)
        self.samples_file = work / "samples.pt"
        torch.save(self.samples, self.samples_file)

    def rounded(self, recipe, out):
        quantize_checkpoint(self.options.model, out, Job(recipe, calibration="none"), self.device)

    def calibrated(self, recipe, out, size=None):
        job = Job(recipe, "gptq" if size else None, calibration=self.options.calibration, size=size)
        with patch("quantplug.hf.calibration.write_samples", return_value=self.samples):
            quantize_checkpoint(self.options.model, out, job, self.device)

    def by_peer(self, peer, recipe, out):
        scheme, script = Recipe.parse(recipe).scheme, Path(__file__).with_name("calibration_peers.py")
        arguments = (
            script,
            peer,
            self.options.model,
            self.samples_file,
            out,
            self.device,
            scheme.bits,
            scheme.group_size,
        )
        command = [self.options.peers_python, *map(str, arguments), *["--symmetric"] * scheme.symmetric]
        subprocess.run(command, check=True, stdout=sys.stderr)

    def halves(self, half, out):
        model = load_model(self.options.model, device="cpu")
        blocks = find_blocks(model)
        middle = len(blocks) // 2
        wide = set(torch.nn.ModuleList(blocks[:middle] if half == "first" else blocks[-middle:]).modules())
        layers = choose_modules(model, Targets())
        recipes = {name: Recipe.parse(WIDE if layer in wide else NARROW) for name, layer in layers.items()}
        results = calibrate(model, {name: r.scheme for name, r in recipes.items()}, self.samples, self.device)
        quantize_modules(model, recipes, None, "torch", {name: result.weights for name, result in results.items()})
        save_model(model, out, "gptq")

    def sized(self, out):
        self.calibrated(WIDE, out, min(bytes_of(out.with_name(f"wide-{half}-half")) for half in ("first", "last")))

    def by_name(self):
        makers = {}
        for recipe in self.options.recipes:
            makers[f"rounded-{recipe}"] = partial(self.rounded, recipe)
            makers[f"calibrated-{recipe}"] = partial(self.calibrated, recipe)
            peers = () if Recipe.parse(recipe).scheme.rotation else self.options.peers
            makers |= {f"{peer}-{recipe}": partial(self.by_peer, peer, recipe) for peer in peers}
        if self.options.budget:
            makers |= {f"wide-{half}-half": partial(self.halves, half) for half in ("first", "last")}
            makers["same-size"] = self.sized
        return makers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibration", default=SELF)
    parser.add_argument("--recipes", nargs="*", default=["int4-g64-sym", "int3-g64", "int2-g64"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=[])
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--budget", action="store_true")
    parser.add_argument("--device", default=default_device())
    options = parser.parse_args()

    load = partial(load_model, dtype=torch.float32, device=options.device, kernel="dense")
    dense = load(options.model)
    tokenizer = required_tokenizer(ModelFiles(options.model), dense.config)
    parts = read_tokens(tokenizer, options.text, TOKENS).split(WINDOW)
    windows = [windows_of(part, WINDOW, leading_tokens(tokenizer))[0] for part in parts]
    reference = {"dense": lambda: dense}
    rows = [["dense", f"{score(reference, None, windows)['dense'].perplexity:.2f}", "", "", ""]]
    with TemporaryDirectory() as work:
        for name, make in Makers(options, Path(work)).by_name().items():
            out = Path(work, name)
            began = time.perf_counter()
            make(out)
            seconds = f"{time.perf_counter() - began:.0f}"
            result = score(reference | {name: partial(load, out)}, "dense", windows)[name]
            size = "" if name.startswith(tuple(PEERS)) else f"{bytes_of(out) / 1e6:.2f}"
            rows.append([name, f"{result.perplexity:.2f}", f"{result.kl_divergence:.4f}", size, seconds])
            print(*rows[-1], file=sys.stderr)
    print(f"{options.model} on {options.device}, calibrated on {options.calibration}\n")
    print(markdown(["Checkpoint", "Perplexity", "KL divergence", "MB", "Seconds"], rows))


if __name__ == "__main__":
    main()
