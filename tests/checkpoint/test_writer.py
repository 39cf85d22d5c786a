"""Shards that we write, as the library safetensors reads them."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from quantplug.checkpoint.writer import ShardWriter, new_folder
from quantplug.scheme import FP8

DTYPES = st.sampled_from([torch.uint8, torch.bool, FP8, torch.bfloat16, torch.int32, torch.float32, torch.int64])
FORMS = st.tuples(DTYPES, st.lists(st.integers(0, 5), max_size=3))


def starts_in(shard):
    content = shard.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    return [(key, end + fields["data_offsets"][0]) for key, fields in header.items() if key != "__metadata__"]


@given(st.lists(FORMS, min_size=1, max_size=8), st.integers(1, 400))
def test_any_tensors_come_back_whole_and_aligned(forms, shard_bytes):
    tensors = {f"é{i}": (torch.rand(shape) * 9).to(dtype).transpose(0, -1) for i, (dtype, shape) in enumerate(forms)}
    with tempfile.TemporaryDirectory() as temporary:
        with ShardWriter(folder := Path(temporary), shard_bytes) as writer:
            for key, tensor in tensors.items():
                writer.add({key: tensor})
        shards = {shard.name: load_file(shard) for shard in folder.glob("*.safetensors")}
        read = {key: tensor for shard in shards.values() for key, tensor in shard.items()}
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)
        assert all(start % read[key].itemsize == 0 for name in shards for key, start in starts_in(folder / name))
        others = [path for path in folder.iterdir() if path.name not in shards]
        homes = {key: name for name, shard in shards.items() for key in shard}
        assert [json.loads(path.read_text())["weight_map"] for path in others] == [homes] * (len(shards) > 1)


def test_living_writer_keeps_its_draft(tmp_path):
    with new_folder(tmp_path / "out") as draft:
        (draft / "file").write_text("mine")
        with pytest.raises(InterruptedError), new_folder(tmp_path / "out"):
            raise InterruptedError
    assert (tmp_path / "out/file").read_text() == "mine"
