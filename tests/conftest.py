import logging

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-half-cublas", action="store_true", help="for racecheck, which aborts in those kernels")


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    torch.manual_seed(0)
    # register() hands our log to vLLM, where caplog would not see it.
    monkeypatch.setattr(logging.getLogger("quantplug"), "parent", logging.root)
