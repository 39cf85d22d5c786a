"""What we write, read by transformers' own code."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.integrations import fbgemm_fp8
from transformers.quantizers.quantizer_fbgemm_fp8 import FbgemmFp8HfQuantizer

import quantplug
from tests.commands import as_json
from tests.support import tiny_llama, tiny_moe


@pytest.fixture
def without_fbgemm(monkeypatch):
    """The loader asks for a GPU and for FBGEMM, which only its forward pass uses."""
    monkeypatch.setattr(FbgemmFp8HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(fbgemm_fp8, "get_quantize_fp8_per_row", lambda: None)


@pytest.mark.parametrize("writer", ["command", "save_model"])
@pytest.mark.parametrize(
    ("kind", "skip"), [("llama", "layers.0.mlp"), ("llama4", "o_proj"), ("llama4", "experts"), ("qwen3", "experts")]
)
def test_fp8_output_fills_every_parameter(kind, skip, writer, tmp_path, without_fbgemm):
    dense, out = (tiny_llama(attention_bias=True) if kind == "llama" else tiny_moe(kind)).bfloat16(), tmp_path / "out"
    if writer == "command":
        dense.save_pretrained(tmp_path / "dense")
        as_json("quantize", tmp_path / "dense", out, "--recipe", "fp8", "--skip", skip, "--device", "cpu")
    else:
        quantplug.save_model(quantplug.quantize_model(dense, "fp8", skip=[skip, "lm_head"]), out, "fbgemm_fp8")
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    stored = {key: tensor for shard in out.glob("*.safetensors") for key, tensor in load_file(shard).items()}
    scaled = {key for key in stored if f"{key}_scale" in stored}
    assert scaled == {key for key, tensor in theirs.state_dict().items() if tensor.dtype == torch.float8_e4m3fn}
    for key in [*scaled, *(f"{key}_scale" for key in scaled)]:
        assert torch.equal(theirs.state_dict()[key].float(), stored[key].float()), key
