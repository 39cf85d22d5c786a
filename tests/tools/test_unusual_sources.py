"""Models that transformers cannot build by itself: those with their own code, and drafters."""

import json

import pytest
import torch
from safetensors.torch import save_file

from quantplug import CheckpointError, decode, load_model, quantize, save_model
from tests.commands import as_json, command, failure
from tests.families import tensors_in
from tests.hf.test_architectures import edit_config
from tests.support import assert_same_weights, save_tiny_llama, tiny_llama

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save_tiny_llama(tmp_path / "source", max_position_embeddings=16)
    (folder / "modeling_own.py").write_text(OWN_CODE.format(ran=str(tmp_path / "ran")))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    return folder


def test_own_code_runs_only_when_it_is_trusted(own_model, tmp_path):
    assert "pass --trust-remote-code" in failure("quantize", own_model, tmp_path / "out")
    with pytest.raises(CheckpointError, match="trust_remote_code=True"):
        load_model(own_model)
    assert not (tmp_path / "ran").exists()

    command("quantize", own_model, tmp_path / "out", "--trust-remote-code", "--device", "cpu")
    model = load_model(own_model, device="cpu", recipe="int4-g64-sym", trust_remote_code=True)
    save_model(model, tmp_path / "saved")
    for result in (tmp_path / "out", tmp_path / "saved"):
        loaded = load_model(result, device="cpu", trust_remote_code=True)
        assert type(loaded).__name__ == "OwnForCausalLM"
        assert_same_weights(loaded.model, model.model)
        assert "--trust-remote-code" in (result / "README.md").read_text()
    assert as_json("quantize", own_model, tmp_path / "fitted", "--trust-remote-code", "--calibration", "self")["harm"]


def write_eagle3(folder):
    """As published: one block that takes the token beside the hidden state, and a head of fewer tokens."""
    config = tiny_llama(num_hidden_layers=1).config.to_dict()
    block = tiny_llama().model.layers[0].state_dict()
    block |= {key: torch.randn(len(each), 256) * 0.05 for key, each in block.items() if key[10] in "qkv"}
    tensors = {f"midlayer.{key}": each for key, each in (block | {"hidden_norm.weight": torch.ones(128)}).items()}
    tensors |= {"fc.weight": torch.randn(128, 384), "norm.weight": torch.ones(128)}
    tensors |= {"lm_head.weight": torch.randn(64, 128), "d2t": torch.arange(64), "t2d": torch.arange(208) < 64}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 64, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def test_an_eagle3_drafter_is_quantized(tmp_path):
    source = write_eagle3(tmp_path / "source")
    assert len(as_json("quantize", tmp_path / "source", tmp_path / "out")["schemes"]) == 7
    result = tensors_in(tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    for key, tensor in source.items():
        if not key.endswith("_proj.weight"):
            assert torch.equal(result[key], tensor)
            continue
        prefix = key.removesuffix("weight")
        stored = {name.removeprefix(prefix): each for name, each in result.items() if name.startswith(prefix)}
        assert torch.equal(decode(stored, config).dequantize(), quantize(tensor, "int4-g64-sym").dequantize())
    assert "--speculative-config" in (tmp_path / "out/README.md").read_text()
    assert "cannot be calibrated" in failure("quantize", tmp_path / "source", tmp_path / "b", "--calibration", "self")
