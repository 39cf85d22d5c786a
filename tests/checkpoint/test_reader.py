"""Reading a checkpoint's folder."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from quantplug import CheckpointError, load_model, quantize_model, save_model
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import Checkpoint, HubCheckpoint, fetch_model, hub_weight_files
from quantplug.checkpoint.targets import Role, Targets
from tests.support import SMOLLM, assert_same_weights, tiny_llama


@given(st.data())
def test_damaged_header_is_refused_or_read_as_safetensors_reads_it(data):
    tensors = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor(7, dtype=torch.int16), "c": torch.ones(0, 2)}
    content = bytearray(save(tensors))
    if data.draw(st.booleans()):
        content[data.draw(st.integers(0, len(content) - 27))] = data.draw(st.sampled_from(b'01289-,]"F\xff'))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.safetensors").write_bytes(content)
        try:
            checkpoint = Checkpoint.in_folder(Path(folder))
            read = {name: checkpoint.read(name) for name in checkpoint.entries}
        except CheckpointError:
            assert content != save(tensors)
        else:
            torch.testing.assert_close(read, load(bytes(content)))


def test_model_on_the_hub_reads_as_its_download_does():
    folder = fetch_model(files := ModelFiles(SMOLLM))
    local, remote = Checkpoint.in_folder(folder), HubCheckpoint(files, folder)
    for shard in hub_weight_files(files, folder):
        remote.add(shard)
    assert remote.dtypes == local.dtypes
    assert torch.equal(remote.read("model.norm.weight"), local.read("model.norm.weight"))


@pytest.mark.parametrize(
    ("module", "role", "all_modules", "included"),
    [
        ("layers.1.mlp.up_proj", Role.LINEAR, None, True),
        ("layers.0.mlp.up_proj", Role.LINEAR, None, False),
        ("lm_head", Role.HEAD, None, False),
        ("embed_tokens", Role.EMBEDDING, None, True),
        ("mlp.gate", Role.LINEAR, None, False),
        ("mlp.gate.wg", Role.LINEAR, ["mlp.experts"], False),
        ("mlp.gate", Role.LINEAR, ["mlp.experts"], False),
        ("mlp.gate", Role.LINEAR, ["mlp.up"], True),
    ],
)
def test_targets(module, role, all_modules, included):
    assert Targets(("layers.0",), embeddings=True).includes(module, role, all_modules) == included


def test_config_under_text_config_is_found(tmp_path):
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=tiny_llama().config)).eval()
    save_model(quantize_model(model, "int4-g32-hqq"), tmp_path, "hqq")
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_weights(load_model(tmp_path, device="cpu"), model)
