"""Reruns the manual's GPU tables, and writes them to a file with the hardware, the versions and the code's state.

    python benchmarks/figures.py [NAME ...] [--text TEXT] [--out FILE]

With no NAME it runs all. Each result replaces its entry as soon as it is there, and the other entries stay. If one side
of a benchmark fails, the entry has the other sides, and names that one. publish.py makes the docs' tables from the
file. docs/performance.md names the text. The headline's tables come from release_check.py.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch

from quantplug.atomic import write_atomically
from quantplug.version import __version__

Entry = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
FILE = ROOT / "docs/figures.json"
COMMANDS = {
    "serving": "tokens.py --sides quantplug quantplug-a8 quantplug-fp8 gptq fp8",
    "gemms": "gemm.py --suite w4a8 fp8 floats int8",
    "experts": "experts.py",
    "decode": "decode.py",
    "options": "options.py TEXT",
}
CODE = ("quantplug", "benchmarks")  # the folders on which a figure depends
PACKAGES = ("torch", "vllm", "transformers", "humming-kernels", "flashinfer-python", "torchao", "fbgemm-gpu-genai")
SETTING = ("hardware", "versions", "code")  # the keys in which two entries must agree to be of one run
SILENT_SECONDS = 1200  # after which a command counts as hung
GRACE_SECONDS = 10  # in which an interrupted command may still report


def results_in(output: str) -> Entry:
    """Return the Markdown tables in a benchmark's output, and the sides that could not run or did not fit.

    A table is a list of lines, of which the first may be its caption.
    """
    found = re.findall(r"^(?:(.*:)\n\n)?((?:\|.*\|\n)+)", output, re.MULTILINE)
    side = r"^((?:Stock|quantplug)[\w ,'-]*?)"
    return {
        "tables": [[caption, *table.splitlines()] if caption else table.splitlines() for caption, table in found],
        "absent": sorted(set(re.findall(f"{side} (?:cannot run|does not fit)", output, re.MULTILINE))),
        "unfit": [match[0] for match in re.finditer(f"{side} does not fit.*", output, re.MULTILINE)],
    }


def run(arguments: list[str], log: Path, **variables: str) -> int:
    """Run Python on this copy of the code, and return its exit status. Its output goes to `log`, and is shown."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | variables
    with log.open("a") as sink, log.open(errors="replace") as source:
        command = [sys.executable, *arguments]
        child = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=sink, stderr=sink, start_new_session=True)
        try:
            while child.poll() is None:
                print(source.read(), end="", flush=True)
                if time.time() - log.stat().st_mtime > SILENT_SECONDS:
                    print(f"\nStopped, since it printed nothing for {SILENT_SECONDS} s.", file=sink, flush=True)
                    break
                time.sleep(0.05)
        finally:
            stop(child)
            print(source.read(), end="", flush=True)
    return child.returncode


def stop(child: subprocess.Popen[bytes]) -> None:
    """End a child and all that it started, so that nothing keeps the GPU's memory."""
    descendants = []
    if child.poll() is None:
        descendants = psutil.Process(child.pid).children(recursive=True)  # a server has a session of its own
        os.killpg(child.pid, signal.SIGINT)  # as Ctrl-C does
        with suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    child.wait()


def digest(folders: tuple[str, ...]) -> str:
    """Return a hash of the files in these folders, which identifies the code with no need of git."""
    hashed = hashlib.sha256()
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*")):
        name = path.relative_to(ROOT)
        is_built = any(part in ("__pycache__", "build") or part.endswith(".egg-info") for part in name.parts)
        if path.is_file() and not is_built:
            hashed.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return hashed.hexdigest()[:12]


def output_of(*command: str) -> str:
    """Return a command's first line, or nothing if it is absent or fails."""
    try:
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).partition("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return ""


def setting(folders: tuple[str, ...] = CODE) -> Entry:
    """Return the hardware, the versions and the state of the code in these folders."""
    gpu = torch.cuda.get_device_properties(0)
    versions = {"quantplug": __version__, "CUDA": torch.version.cuda}
    if driver := output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"):
        versions["driver"] = driver
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    found = {
        "hardware": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {len(os.sched_getaffinity(0))} CPU cores",
        "versions": versions,
        "code": digest(folders),
    }
    if (ROOT / ".git").exists() and (commit := output_of("git", "describe", "--always", "--dirty")):
        found["commit"] = commit
    return found


def is_same_setting(one: Entry, other: Entry) -> bool:
    """Return whether two entries are from the same hardware, versions and code."""
    return all(one.get(key) == other.get(key) for key in SETTING)


def read(file: Path) -> dict[str, Entry]:
    """Return the entries of a results file, which need not exist yet."""
    return json.loads(file.read_text()) if file.exists() else {}


def record(file: Path, name: str, entry: Entry) -> None:
    """Replace one entry of a results file, so that no interruption can damage the others."""
    write_atomically(file, (json.dumps(read(file) | {name: entry}, indent=1) + "\n").encode())


def rerun(name: str, text: Path | None, out: Path) -> bool:
    """Run one benchmark, record whatever tables it gave, and return whether it succeeded."""
    entry = {"command": f"python benchmarks/{COMMANDS[name]}", **setting()}
    arguments = [str(text.resolve()) if word == "TEXT" else word for word in entry["command"].split()[1:]]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        status = run(arguments, log)
        results = results_in(log.read_text(errors="replace"))
    if results["tables"]:
        record(out, name, entry | results)
    return bool(results["tables"]) and not status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(COMMANDS))
    parser.add_argument("--text", type=Path, help="for the figures of quality; without it they are left out")
    parser.add_argument("--out", type=Path, default=FILE)
    options = parser.parse_args()
    names = options.names or [name for name, command in COMMANDS.items() if options.text or "TEXT" not in command]
    if unknown := set(names) - COMMANDS.keys():
        parser.error(f"unknown: {', '.join(unknown)}; the names are {', '.join(COMMANDS)}")
    if not options.text and any("TEXT" in COMMANDS[name] for name in names):
        parser.error("that needs --text")
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU.")
    if failed := [name for name in names if not rerun(name, options.text, options.out)]:
        raise SystemExit(f"These failed, wholly or in part: {', '.join(failed)}")


if __name__ == "__main__":
    main()
