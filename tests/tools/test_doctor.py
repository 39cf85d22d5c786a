"""`quantplug doctor`, on a sound installation and on broken ones."""

import subprocess
from types import SimpleNamespace

import pytest

from quantplug import KernelError
from quantplug.kernels import KERNELS
from quantplug.tools import doctor
from tests import children
from tests.commands import as_json, command, failure
from tests.support import DEVICE


def test_sound_installation():
    report = as_json("doctor")
    results = {(trial["kernel"], trial["sample"]): trial for trial in report["trials"]}
    assert report["healthy"] and "vLLM gets bitblas" in report["plugin"] and report["versions"]["torch"]
    assert {kernel for kernel, _ in results} == set(KERNELS)
    assert results["torch", "int4 experts"]["result"] == "right"
    assert results["cuda", "fp8"]["reason"] == (None if DEVICE == "cuda" else "it needs an NVIDIA GPU")


def test_plugin_that_is_switched_off(monkeypatch, tmp_path):
    def run_forked(command, **_):  # the test above starts a real interpreter
        children.call(children.run_module, command[-1], [], {"VLLM_PLUGINS": ""}, log=tmp_path / "log")
        return subprocess.CompletedProcess(command, 0, (tmp_path / "log").read_text())

    monkeypatch.setattr(doctor, "subprocess", SimpleNamespace(run=run_forked))
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert "add quantplug to VLLM_PLUGINS" in command("doctor", "--device", "cpu", status=1)


def test_unknown_kernel_in_the_settings(monkeypatch):
    monkeypatch.setenv("QUANTPLUG_KERNEL", "marlin")
    assert "unknown kernel 'marlin'" in failure("doctor", "--device", "cpu")


def wrong_on_large_batches(x, prepared, bias):
    return x @ prepared.tensors["unpacked"].T * (1 + 0.02 * (len(x) > 100))


def crashing(x, prepared, bias):
    raise KernelError("no such\ninstruction")


@pytest.mark.parametrize(
    ("matmul", "shown"),
    [
        (wrong_on_large_batches, "WRONG: relative error 2."),
        (crashing, "CRASHED: KernelError: no such instruction"),
    ],
)
def test_broken_kernel_without_vllm(matmul, shown, monkeypatch):
    monkeypatch.setattr(doctor, "_version", lambda package: None)
    monkeypatch.setattr(KERNELS["dense"], "matmul", matmul)
    output = command("doctor", "--device", "cpu", status=1)
    assert shown in output and "vLLM is not installed" in output and "bug report" in output
