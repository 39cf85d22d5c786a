"""A full disk is one line, whichever library meets it."""

import io
import os
import resource
from errno import EFBIG, ENOSPC

import pytest
import torch

from quantplug import cli
from quantplug.tools import score
from tests.commands import failure
from tests.support import save_tiny_llama


class SmallDisk(io.BytesIO):
    def write(self, content):
        if self.tell() + memoryview(content).nbytes > 1000:
            raise OSError(ENOSPC, os.strerror(ENOSPC))
        return super().write(content)


@pytest.mark.parametrize("room", [1 << 10, 1 << 14, 1 << 17])
def test_calibration_on_a_full_disk(room, tmp_path, monkeypatch):
    dense = save_tiny_llama(tmp_path / "model")
    options = "--calibration", "self", "--samples", 4, "--sample-length", 8, "--device", "cpu"
    run = cli.app

    def run_with_little_room(*arguments, **settings):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            return run(*arguments, **settings)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python 3.11 would keep a file that the limit had cut.
    monkeypatch.setattr(cli, "app", run_with_little_room)
    assert os.strerror(EFBIG) in failure("quantize", dense, tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_other_faults_keep_their_traceback(monkeypatch):
    monkeypatch.setattr(cli, "app", lambda *_, **__: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError):
        failure("quantize")


def test_eval_names_the_folder_of_its_scratch_file(monkeypatch, tmp_path):
    (tmp_path / "text").write_text("one two three " * 9)
    monkeypatch.setattr(score.tempfile, "TemporaryFile", SmallDisk)
    message = failure("eval", save_tiny_llama(tmp_path / "model"), "--text", tmp_path / "text", "--recipe", "int8")
    assert "No space left on device" in message and "TMPDIR" in message
