"""Damages the fixtures' configs and tensor headers. Each result must load, or raise CheckpointError. For Linux.

python dev/fuzz.py [--first SEED] [--cases N]

A case depends on its seed alone, so `--first SEED --cases 1` repeats it.
"""

import argparse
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
from contextlib import contextmanager
from pathlib import Path

import torch
from mutations import mutate_json, mutate_shard
from transformers.utils import logging as transformers_logging

import quantplug
from quantplug.checkpoint.config import read_json
from quantplug.checkpoint.reader import Checkpoint
from quantplug.tools.inspect import inspect_checkpoint

DATA = Path(__file__).parent.parent / "tests/data"
LAYERS = sorted(path for path in DATA.rglob("*.safetensors") if path.with_suffix(".json").exists())
MODELS = sorted(path for path in (DATA / "models").iterdir() if path.is_dir())
MODEL_SHARE = 0.25  # a model takes ten times as long as a layer
MOST_SECONDS, MOST_BYTES = 20, 2 << 30  # of processor time, and of growth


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
        path = rng.choice(
            [*sorted(folder.glob("quantize_config.json")), folder / "config.json", *folder.glob("model*")]
        )
        if path.suffix == ".safetensors":
            path.write_bytes(mutate_shard(rng, path.read_bytes()))
            continue
        config = json.loads(path.read_text())
        if isinstance(config, dict) and "quantization_config" in config and rng.random() < 0.7:
            config["quantization_config"] = mutate_json(rng, config["quantization_config"])
        else:
            config = mutate_json(rng, config)
        path.write_text(json.dumps(config))
    inspect_checkpoint(folder, torch.device("cpu"))
    quantplug.load_model(folder, torch.float32, "cpu")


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
                (try_model if rng.random() < MODEL_SHARE else try_layer)(rng, Path(folder))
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
