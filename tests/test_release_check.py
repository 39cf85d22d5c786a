"""The release check and the published tables, with small scripts for steps and a GPU that is only described."""

import json
import os
import re
import subprocess
import sys
import time
from types import SimpleNamespace

import figures
import psutil
import publish
import pytest
import release_check
import torch
from release_check import Step, check
from report import markdown

GPU = {"name": "Some GPU", "total_memory": 8 * 2**30}
TABLE = ["|  | a |", "| --- | --- |", "| quantplug | 1 |"]
PRINT_TABLE = f"print('\\n'.join({TABLE}))"
DRIVER = """
import sys, torch, release_check
from pathlib import Path
from types import SimpleNamespace
from release_check import Step
torch.cuda.is_available = lambda: True
torch.cuda.get_device_properties = lambda _: SimpleNamespace(**{gpu})
release_check.figures.ROOT = Path({root!r})
release_check.STEPS = {steps}
release_check.main()
"""
SERVE_ONCE = """
import pathlib, subprocess, sys, time
if not pathlib.Path("server").exists():
    server = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    print("half done")
    pathlib.Path("server").write_text(str(server.pid))
    time.sleep(60)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A copy of the code with no git history, and no steps yet."""
    (tmp_path / "quantplug").mkdir()
    (tmp_path / "quantplug/kernel.cu").write_text("old")
    monkeypatch.setattr(figures, "ROOT", tmp_path)
    monkeypatch.setattr(release_check, "STEPS", {})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(**GPU))
    return tmp_path


def add_steps(root, **scripts):
    for name, script in scripts.items():
        (root / f"{name}.py").write_text(f"print({name!r}, file=open('runs', 'a'))\n{script}")
        release_check.STEPS[name] = Step(f"{name}.py")


def runs(root):
    return (root / "runs").read_text().split()


def statuses(out):
    return {name: entry["status"] for name, entry in figures.read(out).items()}


def test_it_goes_on_after_an_interruption(root):
    add_steps(root, good=PRINT_TABLE, bad="raise SystemExit('the cause')", slow=SERVE_ONCE, last="")
    out = root / "out.json"
    script = DRIVER.format(gpu=GPU, root=str(root), steps=release_check.STEPS)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    server = root / "server"
    with subprocess.Popen([sys.executable, "-c", script, "--out", out], env=variables) as driver:
        while driver.poll() is None and not (server.exists() and server.read_text()):
            time.sleep(0.05)
        cut_short = {"good": "passed", "bad": "failed", "slow": "interrupted"}
        assert statuses(out) == cut_short  # as a kill would leave it
        left = psutil.Process(int(server.read_text()))
        driver.terminate()
    assert driver.returncode == 1
    assert not left.is_running() or left.status() == psutil.STATUS_ZOMBIE
    assert statuses(out) == cut_short and "half done" in figures.read(out)["slow"]["output"]

    assert not check([], out)
    assert runs(root) == ["good", "bad", "slow", "slow", "last"]
    entries = figures.read(out)
    assert entries["good"]["tables"] == [TABLE] and entries["bad"]["output"] == ["the cause"]
    assert entries["last"]["hardware"].startswith("Some GPU, 8 GiB") and "vllm" in entries["last"]["versions"]

    add_steps(root, bad="")
    assert check(["good", "bad"], out) and check([], out)
    assert runs(root)[5:] == ["bad"]


@pytest.mark.parametrize("change", ["code", "gpu", "versions", "bytecode", "docs"])
def test_a_result_counts_only_for_the_same_code_gpu_and_versions(root, monkeypatch, change):
    add_steps(root, good="")
    assert check([], root / "out.json")
    if change == "gpu":
        monkeypatch.setitem(GPU, "name", "Another GPU")
    elif change == "versions":
        monkeypatch.setattr(figures, "version", lambda _: "99")
    else:
        file = root / {"code": "quantplug/kernel.cu", "bytecode": "quantplug/__pycache__/a.pyc", "docs": "a.md"}[change]
        file.parent.mkdir(exist_ok=True)
        file.write_text("new")
    assert check([], root / "out.json")
    assert len(runs(root)) == (1 if change in ("bytecode", "docs") else 2)


@pytest.mark.parametrize(
    ("names", "status", "passed", "failed"),
    [("skips", "failed", 0, []), ("skips or passes", "passed", 1, []), ("test", "failed", 1, ["test_it::test_fails"])],
)
def test_a_step_of_tests_passes_only_if_some_ran_and_none_failed(root, monkeypatch, names, status, passed, failed):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # they take seconds to import
    bodies = {"skips": "pytest.skip('no GPU')", "passes": "assert True", "fails": "assert 1 == 2"}
    tests = [f"def test_{name}(): {body}" for name, body in bodies.items()]
    (root / "test_it.py").write_text("\n".join(["import pytest", *tests]))
    entry = release_check.run_step(Step(f"-m pytest test_it.py -k '{names}'"))
    found = entry["tests"]
    assert (entry["status"], found["passed"], found["skipped"]) == (status, passed, {"no GPU": 1})
    assert [name for name, report in found["failed"].items() if "assert 1 == 2" in report] == failed


def test_tests_that_were_cut_short_still_name_their_failures(tmp_path):
    output = "[gw0] [ 10%] PASSED a.py::one \n[gw1] [ 20%] FAILED a.py::two[x y] \na.py::three"
    found = release_check.outcomes_in(tmp_path / "absent.xml", output)
    assert (found["passed"], list(found["failed"])) == (1, ["a.py::two[x y]"])


def test_every_listed_test_exists():
    listed = re.findall(r"(\S+)::(\w+)", (figures.ROOT / "tests/release.txt").read_text())
    assert listed and [name for file, name in listed if f"def {name}(" not in (figures.ROOT / file).read_text()] == []


def test_what_did_not_fit_is_named_and_is_no_pass(root):
    sentence = "Stock FP8 weights, int8 head does not fit: it needs more."
    add_steps(root, large=f"print({sentence!r}); {PRINT_TABLE}")
    assert not check([], root / "out.json")
    entry = figures.read(root / "out.json")["large"]
    assert (entry["status"], entry["unfit"], entry["tables"]) == ("did not fit", [sentence], [TABLE])


def test_a_silent_step_is_stopped_and_the_next_one_runs(root, monkeypatch):
    monkeypatch.setattr(figures, "SILENT_SECONDS", 1.5)
    add_steps(root, hung="import time; time.sleep(60)", good="")
    assert not check([], root / "out.json")
    assert statuses(root / "out.json") == {"hung": "failed", "good": "passed"}


def test_the_file_holds_no_secret(root, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "hush-one")
    monkeypatch.setenv("HOME", "/home/hush")
    texts = ["hush-one", "hf_" + "hush" * 8, "http://me:hush@127.0.0.1/a?signature=hush", "Bearer hush", "/home/hush/a"]
    add_steps(root, leaks=f"raise SystemExit('the cause: ' + ' '.join({texts}))")
    check([], root / "out.json")
    text = (root / "out.json").read_text()
    assert "the cause" in text and "hush" not in text


def test_figures_keeps_the_sides_that_worked_when_another_fails(root, monkeypatch):
    (root / "benchmarks").mkdir()
    (root / "benchmarks/part.py").write_text(f"print('Stock triton cannot run here'); {PRINT_TABLE}; exit(1)")
    monkeypatch.setattr(figures, "COMMANDS", {"part": "part.py", "none": "absent.py"})
    figures.record(root / "out.json", "none", {"tables": "old"})
    assert not figures.rerun("part", None, root / "out.json") and not figures.rerun("none", None, root / "out.json")
    entries = figures.read(root / "out.json")
    assert entries["none"] == {"tables": "old"}
    assert (entries["part"]["tables"], entries["part"]["absent"]) == ([TABLE], ["Stock triton"])


@pytest.fixture
def made_up(root, monkeypatch):
    """A release check's file with made-up figures. What is published goes to copies."""
    for page in (figures.FILE, *publish.PAGES):
        (root / page.name).write_text(page.read_text())
    monkeypatch.setattr(figures, "FILE", root / "figures.json")
    monkeypatch.setattr(publish, "PAGES", [root / "README.md", root / "performance.md"])
    monkeypatch.setattr(sys, "argv", ["publish.py", str(root / "out.json")])
    header = ["", publish.ONE_REQUEST, publish.FEW_REQUESTS, publish.LONG_ANSWERS]
    rows = [["quantplug", 444, 2222, 9999], ["Stock A", 222, 1111, 12345], ["Stock B", 111, 1777, ""]]
    script = f"print('Stock C cannot run'); print({markdown(header, rows)!r}); exit(1)"
    add_steps(root, **dict.fromkeys(release_check.HEADLINE, script))
    check([], root / "out.json")
    return root / "out.json"


def test_the_headline_is_made_from_the_release_checks_file(root, made_up):
    publish.main()
    readme = (root / "README.md").read_text()
    assert "MTP drafter | 440 against 220 (A): **2.0** | 2200 against 1800 (B): **1.3** |" in readme
    assert "long answers | 440 against 220 (A): **2.0** | 10000 against 12000 (A): **0.81** |" in readme
    assert "Some GPU" in readme and "Stock C could not run." in readme
    assert "| Stock B | 110 | 1800 |" in (root / "performance.md").read_text()
    assert publish.filled(readme, figures.read(figures.FILE)) == readme


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"code": "other"}, "different GPUs"),
        ({"tables": []}, "no figures for mixture"),
        ({"tables": [TABLE]}, "quantplug has no figure"),
    ],
)
def test_a_mixed_or_unfinished_check_is_not_published(root, made_up, change, message):
    figures.record(made_up, "mixture", json.loads(made_up.read_text())["mixture"] | change)
    before = [file.read_text() for file in (figures.FILE, *publish.PAGES)]
    with pytest.raises(SystemExit, match=message):
        publish.main()
    assert [file.read_text() for file in (figures.FILE, *publish.PAGES)] == before
