"""The CPU time and peak memory of the commands, at one and ten times a size. For Linux.

python benchmarks/scaling.py TEXT [--suite models files vocabulary eval]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
import torch
from report import markdown
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORD_CHARACTERS = 1000
# A child's `ru_maxrss` starts at its parent's, so the child reports its own peak.
MEASURED_COMMAND = """
import atexit, re, time
from quantplug.cli import main
atexit.register(lambda: print(time.process_time(), re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]))
main()
"""
WRITERS = {
    "txt": lambda table, path: path.write_text("\n\n".join(table.text)),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records"),
    "csv": lambda table, path: table.to_csv(path),
    "parquet": lambda table, path: table.to_parquet(path, use_dictionary=False, compression=None),
}


def measure(*arguments, device=("--device", "cpu")):
    """Run a command on the CPU, and return its report and the cells for its seconds and megabytes."""
    command = [sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments), *device, "--json"]
    report, _, usage = subprocess.check_output(command, text=True).strip().rpartition("\n")
    seconds, kibibytes = map(float, usage.split())
    print(*arguments, usage, file=sys.stderr)
    return json.loads(report), [f"{seconds:.0f}", f"{kibibytes * 1024 / 1e6:.0f}"]


def calibrate(model, *options):
    with tempfile.TemporaryDirectory() as out:
        return measure("quantize", model, out, *options)[1]


def save_small_model(folder, vocabulary):
    """Save a random model of two blocks, which takes 20 MB with a vocabulary of 80,000."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes)).save_pretrained(folder)
    return folder


def files(text, folder):
    model = save_small_model(folder / "model", 80_000)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    prose = text.read_text()
    records = [prose[start : start + RECORD_CHARACTERS] for start in range(0, len(prose), RECORD_CHARACTERS)]
    for suffix, write in WRITERS.items():
        path = folder / f"text.{suffix}"
        row = [f"Calibrating on 20 and 200 MB of `.{suffix}`"]
        for characters in (20_000_000, 200_000_000):
            write(pandas.DataFrame({"text": records * round(characters / len(prose))}), path)
            row += calibrate(model, "--calibration", path)
        path.unlink()
        yield row


def vocabulary(_, folder):
    models = [save_small_model(folder / str(size), size) for size in (8_000, 80_000)]
    for options in (["--calibration", "self"], ["--size", "30MB"]):
        cells = [cell for model in models for cell in calibrate(model, *options)]
        yield [f"`{' '.join(options)}`, vocabularies of 8,000 and 80,000", *cells]


def evaluation(text, folder):
    saved = folder / "saved"
    measure("quantize", MODEL, saved, "--recipe", "int4-g64")
    copies = [folder / f"copy-{index}" for index in range(10)]
    for copy in copies:
        copy.symlink_to(saved)

    def score(checkpoints, tokens):
        options = "--text", text, "--max-tokens", tokens, "--dtype", "float32"
        report, cells = measure("eval", MODEL, *copies[:checkpoints], *options)
        divergences = [result["kl_divergence"] for result in report["results"][1:]]
        assert report["tokens"] == tokens and divergences == divergences[:1] * checkpoints and divergences[0] > 0
        return cells

    yield ["`eval` of one checkpoint on 2,048 and 20,480 tokens", *score(1, 2048), *score(1, 20480)]
    yield ["`eval` of 1 and 10 checkpoints on 512 tokens", *score(1, 512), *score(10, 512)]


def save_model_of(folder, model_type, **sizes):
    config = AutoConfig.for_model(model_type, vocab_size=8192, num_attention_heads=4, num_key_value_heads=4, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="250MB")
    return folder


def models(_, folder):
    def row(title, sources, *options):
        """Also return the results, which a later row may take for its sources."""
        results = [Path(tempfile.mkdtemp(dir=folder)) for _ in sources]
        runs = (measure("quantize", *pair, *options) for pair in zip(sources, results, strict=True))
        return [title, *(cell for _, cells in runs for cell in cells)], results

    wide = {"hidden_size": 1024, "intermediate_size": 4096}
    dense = [save_model_of(folder / f"dense-{n}", "llama", num_hidden_layers=n, **wide) for n in (4, 40)]
    cells, fp8 = row("Quantizing 0.17 and 1.4 GB to `fp8-block`", dense, "--recipe", "fp8-block")
    yield cells
    cells, int4 = row("Quantizing those FP8 files to 4 bits", fp8)
    yield cells
    yield row("Converting those to `hqq`", int4, "--format", "hqq")[0]
    yield ["`inspect` of those", *(cell for model in int4 for cell in measure("inspect", model, device=())[1])]
    generating = (measure("generate", model, "--prompt-length", 4, "--max-new-tokens", 2) for model in int4)
    yield ["`generate` of two tokens from those", *(cell for _, cells in generating for cell in cells)]

    narrow = {"hidden_size": 128, "moe_intermediate_size": 64, "num_hidden_layers": 4}
    mixtures = [save_model_of(folder / f"moe-{n}", "qwen3_moe", num_experts=n, **narrow) for n in (64, 640)]
    yield row("Quantizing four blocks of 64 and 640 experts", mixtures)[0]
    small = {"hidden_size": 256, "intermediate_size": 512}
    deep = [save_model_of(folder / f"deep-{n}", "llama", num_hidden_layers=n, **small) for n in (2, 20)]
    few_samples = "--calibration", "self", "--samples", 16, "--sample-length", 64
    yield row("Calibrating 2 and 20 blocks", deep, *few_samples)[0]


SUITES = {"models": models, "files": files, "vocabulary": vocabulary, "eval": evaluation}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="prose of at least 20,480 tokens")
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    rows = []
    for suite in options.suite:
        with tempfile.TemporaryDirectory() as folder:
            rows += SUITES[suite](options.text, Path(folder))
    print(markdown(["", "CPU seconds", "Peak, MB", "Ten times: CPU seconds", "Ten times: peak, MB"], rows))


if __name__ == "__main__":
    main()
