import gc
import logging

import pytest
import torch
from hypothesis import settings

from tests.engines import Engines

gc.set_threshold(100_000)  # the default walks the libraries' millions of objects over and over

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cublas-in-float64", action="store_true", help="for racecheck, which aborts in its other kernels"
    )


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture
def engines(tmp_path_factory):
    return Engines(tmp_path_factory.mktemp("engine") / "log")


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")  # torchao lowers it
    # register() hands our log to vLLM, where caplog would not see it.
    monkeypatch.setattr(logging.getLogger("quantplug"), "parent", logging.root)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Free the GPU memory that a test has left cached, since tests run side by side on one GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def cublas(request, monkeypatch):
    def scaled_mm(x, weight, x_scales, scales, out_dtype, use_fast_accum):
        return (x.double() @ weight.double() * x_scales * scales).to(out_dtype)

    def mm(x, dense, out=None, out_dtype=None):
        return (x.double() @ dense.double()).to(out_dtype) if out is None else out.copy_(x.double() @ dense.double())

    if request.config.getoption("--cublas-in-float64"):
        monkeypatch.setattr(torch, "mm", mm)
        monkeypatch.setattr(torch, "addmm", lambda bias, x, dense, out: out.copy_(bias + x.double() @ dense.double()))
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
