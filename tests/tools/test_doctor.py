"""`quantplug doctor`, on a sound installation and on broken ones."""

import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest

import quantplug
from quantplug import KernelError
from quantplug.kernels import KERNELS
from quantplug.tools import doctor, engine_check
from tests import children
from tests.checkpoints import change_tensors
from tests.commands import as_json, command, failure
from tests.support import DEVICE


@pytest.fixture
def forked_probe(monkeypatch, tmp_path):
    """Run the probe in a fork, with any variables that the test adds. One test starts a real interpreter."""
    variables = {}

    def run(command, env, **_):
        with suppress(Exception):  # the traceback is in the log
            own = {name: env[name] for name in engine_check._VARIABLES} | variables
            children.call(children.run_module, command[3], command[4:], own, log=tmp_path / "log")
        return subprocess.CompletedProcess(command, 0, *[(tmp_path / "log").read_text()] * 2)

    monkeypatch.setattr(engine_check, "subprocess", SimpleNamespace(run=run))
    return variables


@pytest.mark.engine
def test_sound_installation(monkeypatch):
    for name, value in children.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    report = as_json("doctor")
    results = {(trial["kernel"], trial["sample"]): trial for trial in report["trials"]}
    assert report["healthy"] and "vLLM gets bitblas" in report["plugin"] and report["versions"]["torch"]
    assert report["engine"].startswith("right on a tiny model")
    assert {kernel for kernel, _ in results} == set(KERNELS)
    assert results["torch", "int4 experts"]["result"] == "right"
    assert results["cuda", "fp8"]["reason"] == (None if DEVICE == "cuda" else "it needs an NVIDIA GPU")


def test_plugin_that_is_switched_off(forked_probe, monkeypatch):
    forked_probe["VLLM_PLUGINS"] = ""
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert "add quantplug to VLLM_PLUGINS" in command("doctor", "--device", "cpu", status=1)


def test_engine_that_does_not_start(forked_probe):
    forked_probe["QUANTPLUG_KERNEL"] = "bitblas" if DEVICE == "cuda" else "cuda"
    report = engine_check.check_engine()
    assert not report.is_healthy and report.engine.startswith("FAILED on a tiny model: KernelError: kernel")


@pytest.mark.skipif(DEVICE == "cuda", reason="the device makes no difference")
def test_engine_that_answers_wrongly(forked_probe, monkeypatch):
    def save_with_a_wrong_layer(model, folder):
        quantplug.save_model(model, folder)
        change_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight_scale"].mul_(1.5))

    monkeypatch.setattr(engine_check, "save_model", save_with_a_wrong_layer)
    report = engine_check.check_engine()
    assert not report.is_healthy and report.engine.startswith("WRONG")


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
