"""Whole transformers models: quantize, save and load."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from quantplug import (
    CheckpointError,
    OptionError,
    QuantEmbedding,
    QuantLinear,
    dequantize_model,
    load_model,
    quantize,
    quantize_model,
    save_model,
)
from quantplug.hf.modules import matrices_of
from quantplug.layers import PackedModule
from quantplug.module_names import ROUTERS
from tests.checkpoints import with_act_order, write_gptq
from tests.support import DATA, DEVICE, MODEL_FIXTURES, assert_same_weights, tiny_llama, tiny_moe

IDS = torch.arange(3, 60, 3)[None]


_WITHOUT_VLLM = """
import sys
sys.modules |= dict.fromkeys(("vllm", "hqq", "gptqmodel", "bitblas", "fbgemm_gpu", "torchao", "accelerate"))
import quantplug, torch
from safetensors.torch import load_file

for folder in sys.argv[1:]:
    expected = load_file(f"{folder}.expected.safetensors")
    logits = quantplug.load_model(folder, dtype=torch.float32, device="cpu")(expected["input_ids"][None]).logits[0]
    print((logits - expected["logits"]).abs().max().item())
"""


def test_model_fixtures_with_no_vllm_and_no_library_of_their_makers():
    folders = [str(DATA / "models" / name) for name in MODEL_FIXTURES]
    gaps = subprocess.check_output([sys.executable, "-c", _WITHOUT_VLLM, *folders], text=True).split()
    assert len(gaps) == len(folders) and all(float(gap) <= 0.05 for gap in gaps)


@pytest.mark.parametrize(
    ("kind", "format", "recipe", "stored"),
    [
        ("qwen3", "gptq", "int4-g32", "mlp.experts.3.gate_proj.qweight"),
        ("qwen3", "fbgemm_fp8", "fp8", "mlp.experts.3.gate_proj.weight_scale"),
        ("mixtral", "bitblas", "int2-g32", "block_sparse_moe.experts.3.w3.qweight"),
        ("llama4", "fbgemm_fp8", "fp8", "feed_forward.experts.gate_up_proj_scale"),
        ("llama4", "hqq", "int4-g32-hqq", "feed_forward.experts.3.down_proj.W_q"),
    ],
)
def test_experts_are_quantized_saved_loaded_and_restored(kind, format, recipe, stored, tmp_path):
    dense = tiny_moe(kind)
    model = quantize_model(copy.deepcopy(dense), recipe)
    packed = [name for name, module in model.named_modules() if isinstance(module, PackedModule)]
    assert sum(name.endswith(".experts") for name in packed) == 2 and not any(name.endswith(ROUTERS) for name in packed)
    save_model(model, tmp_path / "saved", format)
    assert f"model.layers.1.{stored}" in load_file(tmp_path / "saved/model.safetensors")
    loaded = load_model(tmp_path / "saved", device="cpu")
    assert_same_weights(loaded, model)
    dequantize_model(loaded)
    assert [type(module) for module in loaded.modules()] == [type(module) for module in dense.modules()]
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    for name in packed:  # The only error is the recipe's rounding, so rounding the dense model must leave none.
        for matrix in matrices_of(dense.get_submodule(name)):
            matrix.detach().copy_(quantize(matrix.detach(), recipe).dequantize(torch.float32))
    torch.testing.assert_close(loaded.state_dict(), dense.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("format", "recipe"), [("bitblas", "int4-g32"), ("hqq", "int3-g32-hqq"), ("fbgemm_fp8", "fp8")]
)
def test_embeddings(format, recipe, tied, tmp_path):
    model = quantize_model(tiny_llama(tie_word_embeddings=tied), f"{recipe}+embeddings")
    assert isinstance(model.model.embed_tokens, QuantEmbedding) and isinstance(model.lm_head, QuantLinear) == tied
    model.tie_weights()
    save_model(model, tmp_path / "saved", format)
    assert any(key.startswith("lm_head") for key in load_file(tmp_path / "saved/model.safetensors")) != tied
    loaded = load_model(tmp_path / "saved", device="cpu")
    assert_same_weights(loaded, model)
    assert loaded.dtype == torch.float32
    dequantize_model(loaded).save_pretrained(tmp_path / "dense")
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    torch.testing.assert_close(
        load_model(tmp_path / "dense", device="cpu")(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("tied", [False, True])
def test_gptq_embedding_loads_and_is_saved_as_it_was(tied, tmp_path):
    model = tiny_llama(tie_word_embeddings=tied)
    folder = write_gptq(tmp_path / "model", model, lambda _, dense: with_act_order(dense, "int4-g16"))
    loaded = load_model(folder, torch.float32, "cpu")
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    save_model(loaded, tmp_path / "again", "gptq")
    first, second = (load_file(next(each.glob("*.safetensors"))) for each in (folder, tmp_path / "again"))
    torch.testing.assert_close(second, first, rtol=0, atol=0, check_dtype=False)


def test_auto_gives_a_harder_layer_more_bits():
    model = tiny_llama()
    model.model.layers[0].mlp.up_proj.weight.data[:, ::8] *= 10
    mlp = quantize_model(model, "auto-19db-sym").model.layers[0].mlp
    assert mlp.up_proj.all_weights()[0].scheme.bits > mlp.gate_proj.all_weights()[0].scheme.bits


def test_model_moves_and_copies_whole():
    model = quantize_model(tiny_moe(tie_word_embeddings=True), "int4-g32+embeddings")
    other = copy.deepcopy(model).to("meta").to_empty(device=DEVICE).half()
    other.load_state_dict(model.state_dict())
    other.model.rotary_emb = copy.deepcopy(model.model.rotary_emb).to(DEVICE)  # its table is in no state dict
    assert other.dtype == torch.float16 and (other(IDS.to(DEVICE)).logits.cpu() - model(IDS).logits).abs().max() <= 0.05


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
    model = quantize_model(tiny_llama(tie_word_embeddings=True), "int4-g64+head")
    save_model(model, tmp_path / "saved", "bitblas")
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
    with pytest.raises(OptionError, match="'lm_haed' matches no"):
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
    with pytest.raises(OptionError, match="already exists"):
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


def test_fp8_activations_are_asked_for_as_a_model_loads(tmp_path):
    tiny_moe().save_pretrained(tmp_path / "dense")
    save_model(quantize_model(tiny_moe(), "int4-g32+head"), tmp_path / "saved", "gptq")
    for folder, recipe in (("saved", None), ("dense", "int4-g32+head")):
        model = load_model(tmp_path / folder, device="cpu", recipe=recipe, activations="fp8")
        packed = {name: module for name, module in model.named_modules() if isinstance(module, PackedModule)}
        schemes = {(name == "lm_head", str(module.all_weights()[0].scheme)) for name, module in packed.items()}
        assert schemes == {(False, "int4-g32-a8"), (True, "int4-g32")}
    with pytest.raises(OptionError, match="add a recipe"):
        load_model(tmp_path / "dense", activations="fp8")
