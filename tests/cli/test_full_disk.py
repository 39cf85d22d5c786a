"""A full disk is one line, whichever library meets it."""

import io
import os
from errno import ENOSPC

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


def test_torch_save_on_a_full_disk(monkeypatch):
    with pytest.raises(RuntimeError):
        torch.save(torch.zeros(1000), SmallDisk())
    monkeypatch.setattr(cli, "app", lambda *_, **__: torch.save(torch.zeros(1000), SmallDisk()))
    assert "No space left on device" in failure("quantize")


def test_other_faults_keep_their_traceback(monkeypatch):
    monkeypatch.setattr(cli, "app", lambda *_, **__: torch.zeros(2) @ torch.zeros(3))
    with pytest.raises(RuntimeError):
        failure("quantize")


def test_eval_names_the_folder_of_its_scratch_file(monkeypatch, tmp_path):
    (tmp_path / "text").write_text("one two three " * 9)
    monkeypatch.setattr(score.tempfile, "TemporaryFile", SmallDisk)
    message = failure("eval", save_tiny_llama(tmp_path / "model"), "--text", tmp_path / "text", "--recipe", "int8")
    assert "No space left on device" in message and "TMPDIR" in message
