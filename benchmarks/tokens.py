"""Times what a user of vLLM feels, with quantplug beside stock vLLM, on random weights in the shape of a real model.

    python benchmarks/tokens.py [--model MODEL] [--load LOAD] [--mtp] [--sides SIDE ...] [--logs FOLDER]

The loads are:

    chat      64 requests of 1024 tokens in and 256 out, a long prompt, and decoding in batches of 1, 16 and 64
    requests  one request, and 16 of 1024 tokens in and 256 out
    long      64 requests of 1024 tokens in and 2048 out, to compare KV caches
    crowded   256 such requests, with each engine held to 24 GiB
    layers    the GPU's time for a layer, from a model of four

Every side serves the same model, in bfloat16: the 4-bit sides from one GPTQ file in symmetric groups of 128, and the
FP8 sides from that model rounded once more. They take turns alone on the GPU. A time is the median of the runs that
fill 3 s, up to 9. A side counts only if its logprobs are within 0.3 of the dequantized model's, by transformers in
float32. A side that fails or does not fit is named, and does not stop the others. The files go to TMPDIR.
"""

import argparse
import json
import os
import re
import tempfile
import textwrap
from dataclasses import replace
from pathlib import Path

import torch
from loads import CHECKED_TOKENS, FEW_LAYERS, random_prompts
from report import markdown
from shapes import SHAPES, Shape, reference_logprobs
from sides import FP8, ONLY_WITH_MTP, RECIPE, SIDES, SIDES_BY_LOAD, Side, for_model
from turns import free_memory, run_sides, sides_that_fit

TOLERANCE = 0.3  # of a logprob


def report_failure(side: Side, log: str) -> None:
    """Print the errors in a side's log, and its end. The cause is often far above the last traceback."""
    errors = list(dict.fromkeys(re.findall(r"\w+(?:Error|Exception): .{0,400}", log)))
    print(f"{side.title} cannot run to the end. Its log has:")
    print(textwrap.indent("\n".join([*errors[:5], "...", log[-2500:]]), "    "), flush=True)
    if "out of memory" in log:
        print(f"{side.title} does not fit: it ran out of memory.")


def compare(sides: dict[str, Side], model: Shape, load: str, work: Path, logs: Path) -> tuple[str, list[str]]:
    """Return the table of the sides whose logprobs are right, and the names of the sides that failed."""
    (checked,) = random_prompts(model, 1, CHECKED_TOKENS)
    reference = reference_logprobs(model, RECIPE, checked)
    free_memory()
    results = {}
    failed = []
    for name, status in run_sides(sides, model, load, work, logs):
        title = sides[name].title
        if status:
            report_failure(sides[name], (logs / f"{name}.log").read_text())
        if (file := work / name / "result.json").exists():
            result = json.loads(file.read_text())
            gap = (torch.tensor(result["logprobs"]) - reference).abs().max().item()
            print(name, result["figures"], flush=True)
            if gap <= TOLERANCE:
                results[title] = result["figures"] | {"Logprob gap": f"{gap:.3f}"}
            else:
                print(f"{title} cannot run correctly: a logprob is off by {gap:.2f}, so its figures do not count.")
        if status or title not in results:
            failed.append(name)
    labels = max(results.values(), key=len, default=())
    rows = [[title, *(own.get(label, "") for label in labels)] for title, own in results.items()]
    return markdown(["", *labels], rows) if rows else "", failed


def parse(arguments: list[str] | None = None) -> tuple[argparse.Namespace, Shape, dict[str, Side]]:
    """Return the command's options, and the model and the sides that they ask for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default=next(iter(SHAPES)))
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a trial")
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="by default, those that suit the load")
    parser.add_argument("--load", choices=SIDES_BY_LOAD, default="chat")
    parser.add_argument("--mtp", action="store_true", help="every side drafts 3 tokens, and gains 3 a round")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs, with their profiles, in this folder")
    options = parser.parse_args(arguments)
    model = SHAPES[options.model]
    names = options.sides or SIDES_BY_LOAD[options.load]
    if options.mtp and not (model.has_mtp and options.load == "requests"):
        parser.error("--mtp needs --load requests, and a model with an MTP layer")
    if not options.mtp and ONLY_WITH_MTP.keys() & names:
        parser.error(f"the sides {' and '.join(ONLY_WITH_MTP)} need --mtp")
    if model.is_hybrid and options.load in ("chat", "long"):
        parser.error("this load finds layers by their KV cache, so a hybrid model needs --load requests or layers")
    if model.model_type == "gpt_oss" and any(SIDES[name].files is FP8 for name in names):
        parser.error("gpt-oss has no FP8 files, so its FP8 side is fp8-online")
    if options.load == "layers":
        model = replace(model, **FEW_LAYERS)
    model = replace(model, layers=options.layers or model.layers)
    return options, model, {name: for_model(SIDES[name], model, options.mtp) for name in names}


def main() -> None:
    options, model, sides = parse()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        logs = options.logs or work
        logs.mkdir(parents=True, exist_ok=True)
        sides = sides_that_fit(sides, model, options.load, work)
        if not sides:
            return
        table, failed = compare(sides, model, options.load, work, logs)
    print(f"\n{options.model}, {model.layers} layers, {torch.cuda.get_device_name()}\n\n{table}")
    if failed:
        raise SystemExit(f"These sides failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
