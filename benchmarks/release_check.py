"""Checks a release on a GPU: the tests that matter most, a short soak, and the headline figures.

    python benchmarks/release_check.py [STEP ...] [--out FILE]

Each step's result goes into the file as soon as it is there, with the GPU, the versions and a hash of the code that the
step runs. The same command goes on after an interruption: it skips a step that has a result from this GPU, these
versions and this code. A step that did not pass runs again only if it is named. The exit status is 0 only if every
chosen step has passed.

The file is meant to be sent, so tokens, passwords and the home folder's name are removed from the output that it keeps.
"""

import argparse
import os
import re
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import figures
import psutil
import torch
from figures import Entry

TESTED_CODE = (*figures.CODE, "dev", "tests")


class Step(NamedTuple):
    command: str  # Python's arguments
    code: tuple[str, ...] = TESTED_CODE  # the folders on which its result depends


HEADLINE = {
    "hybrid": (
        "tokens.py --model Qwen3.5-27B --load requests --mtp"
        " --sides quantplug-a8 quantplug-a8-stored fp8-head humming-head"
    ),
    "mixture": (
        "tokens.py --model Qwen3-30B-A3B --load requests --sides quantplug-a8 fp8-head humming-head fp8-head-triton"
    ),
    "long-answers": "tokens.py --load long --sides quantplug-a8-kv4 fp8-head-kv8 humming-head-kv8",
}
STEPS = {
    "kernels": Step("-m pytest tests/kernels -m gpu"),
    "engines": Step("-m pytest @tests/release.txt"),  # in this order, since its first test compiles for minutes
    "soak": Step("dev/soak.py --seconds 60"),
    **{name: Step(f"benchmarks/{command}", figures.CODE) for name, command in HEADLINE.items()},
}
PASSED = "passed"
FAILED = "failed"
UNFIT = "did not fit"
INTERRUPTED = "interrupted"

FILE = figures.ROOT / "build/release-check.json"
KEPT_CHARACTERS = 12_000  # of a step's output
FAILURE_CHARACTERS = 1500  # of each failed test's report
MAX_WORKERS = 12
WORKER_BYTES = 6 * 2**30  # of the GPU's memory and of the host's
SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSW|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s]+(?=@)|(?<=\?)\w[\w-]*=[^\s'\"]+")


def without_secrets(text: str) -> str:
    """Remove the values of secret variables, what looks like a token or a URL's credentials, and the home folder."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, "[removed]")
    return SECRET_TEXT.sub("[removed]", text).replace(f"{Path.home()}/", "~/")


def pytest_options(report: Path) -> list[str]:
    """Return the options that run as many tests at once as the machine has room for, and report them in a file."""
    memory = min(torch.cuda.get_device_properties(0).total_memory, psutil.virtual_memory().total)
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0)), memory // WORKER_BYTES)
    in_order = ["--dist", "load", "--maxschedchunk", "1"]
    parallel = ["--numprocesses", str(workers), *in_order] if workers > 1 else []
    return ["--verbose", "--tb=short", f"--junitxml={report}", *parallel]


def outcomes_in(report: Path, output: str) -> Entry:
    """Return how many tests passed, how many were skipped for each reason, and why each of the others failed."""
    if not report.exists():  # parallel workers that are stopped leave none
        names = re.findall(r"%\] (?:FAILED|ERROR) (.*\S)", output)
        return {"passed": output.count("%] PASSED "), "skipped": {}, "failed": dict.fromkeys(names, "")}
    passed = 0
    skipped = {}
    failed = {}
    for case in ElementTree.parse(report).iterfind(".//testcase[@name]"):
        if faults := case.findall("failure") + case.findall("error"):
            text = without_secrets(faults[0].text or faults[0].get("message", ""))
            failed[f"{case.get('classname')}::{case.get('name')}"] = text[-FAILURE_CHARACTERS:]
        elif (skip := case.find("skipped")) is not None:
            reason = without_secrets(skip.get("message", ""))
            skipped[reason] = skipped.get(reason, 0) + 1
        else:
            passed += 1
    return {"passed": passed, "skipped": skipped, "failed": failed}


def run_step(step: Step) -> Entry:
    """Run a step, and return its status with what it found. Unless it passed, that includes the end of its output."""
    arguments = shlex.split(step.command)
    is_pytest = "pytest" in arguments
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:  # it also takes the checkpoints that a killed step would leave
        log = Path(folder, "log")
        report = Path(folder, "report.xml")
        arguments += pytest_options(report) if is_pytest else []
        try:  # with more threads, the engines that start together would fight for the cores
            status = FAILED if figures.run(arguments, log, TMPDIR=folder, OMP_NUM_THREADS="1") else PASSED
        except KeyboardInterrupt:
            status = INTERRUPTED
        output = without_secrets(log.read_text(errors="replace"))
        results = {"tests": outcomes_in(report, output)} if is_pytest else figures.results_in(output)
    if status == PASSED and is_pytest and not results["tests"]["passed"]:
        status = FAILED
        output += "\nNo test ran, so this step has checked nothing.\n"
    if status == PASSED and results.get("unfit"):
        status = UNFIT
    if status != PASSED:
        results["output"] = output[-KEPT_CHARACTERS:].splitlines()
    return {"status": status, "seconds": round(time.monotonic() - began), **results}


def check(names: list[str], out: Path) -> bool:
    """Run the steps that still need it, which by default are all. Return whether every one of them has passed."""
    entries = {}
    for name in names or STEPS:
        step = STEPS[name]
        entry = {"command": f"python {step.command}", **figures.setting(step.code)}
        earlier = figures.read(out).get(name, {})
        final = (PASSED,) if names else (PASSED, FAILED, UNFIT)
        if earlier.get("status") in final and figures.is_same_setting(earlier, entry):
            entries[name] = earlier
            continue
        print(f"\n==== {name}: {entry['command']}", flush=True)
        figures.record(out, name, entry | {"status": INTERRUPTED})  # which stays if this process is killed
        entries[name] = entry | run_step(step)
        figures.record(out, name, entries[name])
        if entries[name]["status"] == INTERRUPTED:
            break
    print()
    for name in names or STEPS:
        print(f"{name}: {summary(entries[name]) if name in entries else 'not run'}")
    print(f"The results are in {out}.")
    return all(entry["status"] == PASSED for entry in entries.values())


def summary(entry: Entry) -> str:
    """Return a step's status, with the tests that failed and the sides that did not fit."""
    line = f"{entry['status']} ({entry['seconds']} s)"
    details = entry.get("unfit", [])
    if tests := entry.get("tests"):
        line += f"; tests: {tests['passed']} passed, {sum(tests['skipped'].values())} skipped"
        details = [f"{name} failed" for name in tests["failed"]]
    return "\n    ".join([line, *details])


def interrupt(*_: object) -> None:
    """Stop at the first signal, and ignore later ones, which would cut the cleaning up short."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--out", type=Path, default=FILE)
    options = parser.parse_args()
    if unknown := set(options.steps) - STEPS.keys():
        parser.error(f"unknown: {', '.join(unknown)}; the steps are {', '.join(STEPS)}")
    if not torch.cuda.is_available():
        raise SystemExit("The release check needs a CUDA GPU.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    sys.exit(not check(options.steps, options.out))


if __name__ == "__main__":
    main()
