"""Damages the fixtures' configs and tensor headers. Each result must load, or raise CheckpointError. For Linux.

The commands get damaged folders and odd options too. Each must end with no traceback, print no control character, and
if it is `quantize`, write a model that loads or else nothing.

python dev/fuzz.py [--first SEED] [--cases N]

A case depends on its seed alone, so `--first SEED --cases 1` repeats it.
"""

import argparse
import io
import json
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from mutations import mutate_json, mutate_shard
from transformers.utils import logging as transformers_logging

import quantplug
from quantplug import cli
from quantplug.checkpoint.config import read_json
from quantplug.checkpoint.reader import Checkpoint
from quantplug.errors import printable
from quantplug.tools.inspect import inspect_checkpoint

DATA = Path(__file__).parent.parent / "tests/data"
LAYERS = sorted(path for path in DATA.rglob("*.safetensors") if path.with_suffix(".json").exists())
MODELS = sorted(path for path in DATA.glob("models*/*") if path.is_dir())
TOKENIZER = sorted((DATA / "models/bitblas_b4_g64_sym").glob("tokenizer*"))
MOST_SECONDS, MOST_BYTES = 20, 2 << 30  # of processor time, and of growth

NUMBERS, TEXTS = (0, 1, 2, 7, 10**14, 10**30), ("", "one two", "\udcff", "\x1b[2J", "a/b", "x" * 300)
RECIPES = ("int4-g32", "int3-g7-hqq", "int8+head", "fp8+embeddings", "auto-15db", "int1-sym", "nvfp4", "nf4", *TEXTS)
CONVERTED = ("hqq", "compressed-tensors")
COMMON = {"--dtype": ("float32", "float16", "bfloat16"), "--json": ()}
OPTIONS = {
    "inspect": COMMON | {"--all": ()},
    "quantize": {
        "--recipe": RECIPES,
        "--format": tuple(quantplug.formats.FORMATS),
        "--skip": ("mlp", "experts", *TEXTS),
    },
    "eval": COMMON | {"--recipe": RECIPES, "--context": NUMBERS, "--max-tokens": NUMBERS},
    "generate": COMMON
    | {
        "--recipe": RECIPES,
        "--prompt": TEXTS,
        "--chat": (),
        "--kv-cache": ("int8",),
        "--temperature": (0, "nan", 1e308),
    }
    | dict.fromkeys(("--prompt-length", "--batch-size", "--top-k", "--context", "--seed"), NUMBERS),
}
SIDE_FILES = {
    "generation_config.json": {"eos_token_id": [1, 2], "pad_token_id": 0, "do_sample": True, "temperature": 0.5},
    "model.safetensors.index.json": {"weight_map": {"model.norm.weight": "model.safetensors"}},
    "modules.json": [{"path": "1_Pooling"}],
}
TEMPLATES = ("{{ messages[0].content }}", "{{ 1/0 }}", "{{", "{{ messages[9].x.y }}", "", "{{ '\x1b[2J' + 1 }}")


class TooSlow(BaseException):
    """No `except Exception` may swallow it."""


def try_layer(rng, folder):
    source = rng.choice(LAYERS)
    config, shard = json.loads(source.with_suffix(".json").read_text()), source.read_bytes()
    for _ in range(rng.choice((1, 1, 2, 3))):
        if rng.random() < 0.5:
            config = mutate_json(rng, config)
        else:
            shard = mutate_shard(rng, shard)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "layer.safetensors").write_bytes(shard)

    checkpoint, config = Checkpoint.in_folder(folder), read_json(folder / "config.json")
    tensors = {name: checkpoint.read(name) for name in checkpoint.entries if not name.startswith("expected")}
    if "experts" in source.name:
        weights = [weight for stack in quantplug.decode_experts(tensors, config).values() for weight in stack]
    else:
        weights = [quantplug.decode(tensors, config, rng.choice((None, "model.layers.0.mlp.up_proj", "lm_head")))]
    for weight in weights:
        layer = quantplug.QuantLinear.from_weight(weight, dtype=torch.float32, device="cpu")
        assert layer(torch.ones(1, weight.in_features)).shape == (1, weight.out_features)


def try_model(rng, folder):
    shutil.copytree(rng.choice(MODELS), folder, dirs_exist_ok=True)
    for _ in range(rng.choice((1, 1, 2))):
        damage(rng, [*sorted(folder.glob("*quant*.json")), folder / "config.json", *folder.glob("model*")])
    inspect_checkpoint(folder, torch.device("cpu"))
    quantplug.load_model(folder, torch.float32, "cpu")


def try_command(rng, folder):
    model, out, text, name = folder / "model", folder / "out", folder / "text", rng.choice(sorted(OPTIONS))
    source, is_dense = rng.choice(MODELS), rng.random() < 0.5
    if is_dense:
        dense_twin(source).save_pretrained(model)
    else:
        shutil.copytree(source, model)
    for path in TOKENIZER:
        shutil.copy(path, model)
    for file, content in SIDE_FILES.items():
        (model / file).write_text(json.dumps(content))
    (model / "chat_template.jinja").write_text(rng.choice(TEMPLATES))
    text.write_text("one two three " * rng.choice((0, 9, 9, 9)))
    for _ in range(rng.choice((0, 1, 1, 2))):
        damage(rng, [*sorted(model.glob("*.json")), *[model / "config.json"] * 4, *[model / "model.safetensors"] * 2])

    needed = {"quantize": [out], "eval": ["--text", text], "generate": ["--max-new-tokens", 2]}.get(name, [])
    words = [
        name,
        model,
        *needed,
        "--device",
        "cpu",
        *["--format", rng.choice(CONVERTED)] * (name == "quantize" and not is_dense),
    ]
    for flag in rng.sample(sorted(OPTIONS[name]), rng.choice((0, 1, 2))):
        words.append(f"{flag}={rng.choice(OPTIONS[name][flag])}" if OPTIONS[name][flag] else flag)
    if status := run_command(words):
        assert not out.exists(), "it failed, but wrote a folder"
        raise quantplug.CheckpointError(status)
    if name == "quantize":
        try:
            quantplug.load_model(out, device="cpu")
        except quantplug.CheckpointError as error:  # a model with code of its own is converted unseen
            assert not is_dense and "transformers cannot use" in str(error), f"its result does not load: {error}"


@cache
def dense_twin(source):
    return quantplug.dequantize_model(quantplug.load_model(source, device="cpu"))


def run_command(words):
    """Gives its exit status, or its error."""
    with (
        mock.patch.object(sys, "argv", ["quantplug", *map(str, words)]),
        mock.patch("signal.signal"),
        redirect_stdout(io.StringIO()) as output,
        redirect_stderr(output),
    ):
        try:
            cli.main()
        except SystemExit as end:
            printed = f"{output.getvalue()}{end.code}"
            assert printable(printed) == printed, "it printed a control character"
            return end.code


def damage(rng, paths):
    """One of them."""
    if (path := rng.choice(paths)).suffix == ".safetensors":
        path.write_bytes(mutate_shard(rng, path.read_bytes()))
        return
    config = json.loads(path.read_text())
    if isinstance(config, dict) and "quantization_config" in config and rng.random() < 0.7:
        config["quantization_config"] = mutate_json(rng, config["quantization_config"])
    else:
        config = mutate_json(rng, config)
    path.write_text(json.dumps(config))


SHARES = {try_layer: 0.7, try_model: 0.18, try_command: 0.12}  # the last two take ten times as long


@contextmanager
def capped():
    def interrupt(*_):
        raise TooSlow(f"it took more than {MOST_SECONDS} s")

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (size + MOST_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_case(seed):
    """Gives "loaded", "refused", or what went wrong and where."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        try:
            with capped():
                rng.choices(list(SHARES), list(SHARES.values()))[0](rng, Path(folder))
        except quantplug.CheckpointError as error:
            return "ran out of memory" if isinstance(error.__cause__, MemoryError) else "refused"
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [
                frame for frame in frames if "/quantplug/" in frame.filename and "site-packages" not in frame.filename
            ]
            place = (ours or frames)[-1]
            return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error!s:.150}"
    return "loaded"


def run_cases(seeds):
    logging.disable(logging.ERROR)
    transformers_logging.disable_progress_bar()
    torch.set_num_threads(1)  # each thread's stack would count against the cap
    quantplug.load_model(MODELS[0], torch.float32, "cpu")  # and so would the first imports

    counts = Counter()
    for seed in seeds:
        outcome = run_case(seed)
        if outcome not in ("loaded", "refused"):
            print(f"seed {seed}: {' '.join(outcome.split())}", flush=True)
            outcome = "failed"
        counts[outcome] += 1
    return {outcome: counts[outcome] for outcome in ("loaded", "refused", "failed")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--cases", type=int, default=50_000)
    options = parser.parse_args()
    print(json.dumps(counts := run_cases(range(options.first, options.first + options.cases))))
    sys.exit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
