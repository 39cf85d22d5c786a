"""Reruns the published GPU figures, and writes them to a file with the hardware, the versions and the commit.

    python benchmarks/figures.py [NAME ...] [--text TEXT] [--out FILE]

With no NAME it runs all. Each result replaces its entry as soon as it is there, and the other entries stay.
publish.py makes the docs' tables from the file. docs/performance.md names the text.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import torch

HERE = Path(__file__).parent
FILE = HERE.parent / "docs/figures.json"
COMMANDS = {
    "serving": "tokens.py",
    "serving-32b": "tokens.py --model Qwen3-32B --sides quantplug quantplug-a8 humming humming-a8 fp8",
    "variants": "tokens.py --sides quantplug quantplug-awq awq quantplug-rotated quantplug-ngram",
    "gemm": "gemm.py --suite main",
    "widths": "gemm.py --suite widths models",
    **{suite: f"gemm.py --suite {suite}" for suite in ("w4a8", "fp8", "int8", "floats", "invariance")},
    **{name.replace("_", "-"): f"{name}.py" for name in ("experts", "float_experts", "decode", "loading", "startup")},
    "loading-mixture": "loading.py --mixture",
    "options": "options.py TEXT",
    "calibration-time": "calibration_time.py --layers 4",
}
PACKAGES = ("torch", "vllm", "humming-kernels", "torchao", "fbgemm-gpu-genai", "bitblas")


def tables_in(output):
    """The lines of each Markdown table, after its caption if it has one."""
    found = re.findall(r"^(?:(.*:)\n\n)?((?:\|.*\|\n)+)", output, re.MULTILINE)
    return [[caption] * bool(caption) + table.splitlines() for caption, table in found]


def run(command):
    """Its tables and the peers that it had to leave out, or None if it failed. The output is shown as it comes."""
    script, *arguments = command
    with subprocess.Popen(
        [sys.executable, "-u", HERE / script, *arguments], stdout=subprocess.PIPE, text=True
    ) as child:
        output = "".join(print(line, end="", flush=True) or line for line in child.stdout)
    absent = re.findall(r"^(Stock \w+) cannot run", output, re.MULTILINE)
    return None if child.returncode else {"tables": tables_in(output), "absent": sorted(set(absent))}


def commit():
    """With a mark if the code has changed since. The docs may have."""
    git = "git", "-C", HERE.parent
    changes = subprocess.check_output([*git, "status", "--porcelain", "quantplug", "benchmarks"])
    return subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip() + "-dirty" * bool(changes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMMANDS))
    parser.add_argument("--text", type=Path, help="for the figures of quality; without it they are left out")
    parser.add_argument("--out", type=Path, default=FILE)
    parser.add_argument("--commit", help="for a copy of the code that has no git history")
    options = parser.parse_args()
    names = options.names or [name for name, command in COMMANDS.items() if options.text or "TEXT" not in command]
    if unknown := set(names) - COMMANDS.keys():
        parser.error(f"unknown: {', '.join(unknown)}; the names are {', '.join(COMMANDS)}")
    if not options.text and any("TEXT" in COMMANDS[name] for name in names):
        parser.error("that needs --text")
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU.")

    installed = {each.name.replace("_", "-"): each.version for each in reversed(list(distributions()))}
    setting = {
        "hardware": f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} CPU cores",
        "versions": {"CUDA": torch.version.cuda} | {name: installed[name] for name in PACKAGES if name in installed},
        "commit": options.commit or commit(),
    }
    figures, failed = json.loads(options.out.read_text()) if options.out.exists() else {}, []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        if result := run([options.text if word == "TEXT" else word for word in COMMANDS[name].split()]):
            figures[name] = {"command": f"python benchmarks/{COMMANDS[name]}", **setting, **result}
            options.out.write_text(json.dumps(figures, indent=1) + "\n")
        else:
            failed.append(name)
    if failed:
        raise SystemExit(f"These failed, so their entries in {options.out} have not changed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
