"""Whole transformers models: quantize, save and load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA, tiny_llama
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from quantplug import CheckpointError, QuantLinear, dequantize_model, load_model, quantize_model, save_model

IDS = torch.arange(3, 60, 3)[None]


@pytest.mark.parametrize(
    "name", ["bitblas_b4_g64_sym", "gptq_v1_b3_g32_asym_actorder", "hqq_b4_g64_axis1", "fp8_llama"]
)
def test_model_fixture(name):
    expected = load_file(DATA / "models" / f"{name}.expected.safetensors")
    model = load_model(DATA / "models" / name, dtype=torch.float32, device="cpu")
    assert (model(expected["input_ids"][None]).logits[0] - expected["logits"]).abs().max() <= 0.05


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("format", "recipe"),
    [("bitblas", "int2-g32"), ("gptq", "int4-g128-sym"), ("gptq", "int5"), ("hqq", "int3-g32-hqq")],
)
def test_saved_model_loads_unchanged(format, recipe, tied, tmp_path):
    model = quantize_model(tiny_llama(attention_bias=True, tie_word_embeddings=tied), "int8", ["self_attn", "lm_head"])
    quantize_model(model, recipe, skip=["layers.0.self_attn.k_proj", "lm_head"])
    save_model(model, tmp_path / "saved", format)
    loaded = load_model(tmp_path / "saved", device="cpu")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert type(loaded.model.layers[0].self_attn.k_proj) is torch.nn.Linear
    dequantize_model(loaded)
    assert not any(isinstance(module, QuantLinear) for module in loaded.modules())
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_quantizing_a_tied_head_unties_it(tmp_path):
    model = quantize_model(tiny_llama(tie_word_embeddings=True), "int4-g64", skip=[])
    save_model(model, tmp_path / "saved")
    assert torch.equal(load_model(tmp_path / "saved", device="cpu")(IDS).logits, model(IDS).logits)
    assert json.loads((tmp_path / "saved/quantize_config.json").read_text())["lm_head"]


def test_head_whose_checkpoint_name_is_not_its_module_name(tmp_path):
    config = GPTNeoXConfig(
        vocab_size=64, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    model = quantize_model(GPTNeoXForCausalLM(config).eval(), "int4-g32", skip=[])
    save_model(model, tmp_path / "saved", "gptq")
    assert torch.equal(load_model(tmp_path / "saved", device="cpu")(IDS).logits, model(IDS).logits)


def test_failed_quantization_leaves_the_model_alone():
    model = tiny_llama()
    with pytest.raises(CheckpointError, match="'lm_haed' matches no"):
        quantize_model(model, skip=["lm_haed"])
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj: .*NaN"):
        quantize_model(model)
    assert not any(isinstance(module, QuantLinear) for module in model.modules())


def test_failed_save_leaves_nothing_and_harms_nothing(tmp_path):
    model = quantize_model(tiny_llama(), "int4-g128")
    with pytest.raises(CheckpointError, match=r"down_proj: .*save as gptq"):
        save_model(model, tmp_path / "saved", "bitblas")
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(CheckpointError, match="already exists"):
        save_model(model, tmp_path, "gptq")
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


@pytest.mark.parametrize(
    "lost", ["model.norm.weight", "model.layers.1.mlp.up_proj.qweight", "model.layers.1.mlp.up_proj.scales"]
)
def test_missing_tensor(lost, tmp_path):
    shard = shutil.copytree(DATA / "models/bitblas_b4_g64_sym", tmp_path / "model") / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(shard).items() if key != lost}, shard)
    with pytest.raises(CheckpointError, match=f"{lost.rpartition('.')[0]}.*missing"):
        load_model(shard.parent, device="cpu")


def test_truncated_shard(tmp_path):
    shard = shutil.copytree(DATA / "models/bitblas_b4_g64_sym", tmp_path / "model") / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        load_model(shard.parent, device="cpu")
