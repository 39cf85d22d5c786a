"""`from_pretrained` and `save_pretrained`, with quantplug registered."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FbgemmFp8Config, GPTQConfig, HqqConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

import quantplug
from quantplug import CheckpointError, QuantLinear
from tests.support import DATA, DEVICE, MODEL_FIXTURES, save_tiny_llama, tiny_llama

IDS = torch.arange(3, 60, 3)[None]


@pytest.fixture
def registered():
    quantplug.hf.register()
    yield
    quantplug.hf.unregister()


def test_registering_twice_is_undone_at_once():
    quantplug.load_model(DATA / "models/fp8_llama")
    before = dict(AUTO_QUANTIZER_MAPPING), dict(AUTO_QUANTIZATION_CONFIG_MAPPING)
    assert before[0]["gptq"].__module__.startswith("transformers")
    for _ in range(2):
        quantplug.hf.register()
    assert AUTO_QUANTIZER_MAPPING["gptq"].__module__.startswith("quantplug")
    quantplug.hf.unregister()
    assert before == (AUTO_QUANTIZER_MAPPING, AUTO_QUANTIZATION_CONFIG_MAPPING)


@pytest.mark.parametrize("name", MODEL_FIXTURES)
def test_loads_saves_and_loads_again(name, registered, tmp_path):
    expected = load_file(DATA / "models" / f"{name}.expected.safetensors", DEVICE)
    options = {"dtype": torch.float16, "device_map": DEVICE, "output_loading_info": True}
    model, report = AutoModelForCausalLM.from_pretrained(DATA / "models" / name, **options)
    logits = model(expected["input_ids"][None]).logits[0]
    assert not any(report.values()) and (logits - expected["logits"]).abs().max() <= 0.05
    assert (model.dtype, model.device.type) == (torch.float16, DEVICE)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    again = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert again.hf_quantizer.format == model.hf_quantizer.format
    assert torch.equal(again(expected["input_ids"][None]).logits[0], logits)
    dense = again.float().dequantize()
    assert not any(isinstance(module, QuantLinear) for module in dense.modules())
    assert (dense(expected["input_ids"][None]).logits[0] - expected["logits"]).abs().max() <= 0.05


@pytest.mark.parametrize("recipe", ["int4-g32", "int3-g32-hqq", "fp8"])
def test_save_pretrained_after_quantize_model(recipe, tmp_path):
    model = quantplug.quantize_model(tiny_llama(), recipe)
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(quantplug.load_model(tmp_path / "packed", device="cpu")(IDS).logits, model(IDS).logits)
    quantplug.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "dense")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp"])
def test_save_pretrained_after_quantizing_a_part(part, tmp_path):
    model, bystander = tiny_llama(), tiny_llama()
    quantplug.quantize_model(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    assert torch.equal(quantplug.load_model(tmp_path, device="cpu")(IDS).logits, model(IDS).logits)
    bystander.save_pretrained(tmp_path / "bystander")
    assert not hasattr(bystander, "hf_quantizer")


def test_save_pretrained_after_unpickling_a_model_with_a_quantized_part(tmp_path):
    model = tiny_llama()
    quantplug.quantize_model(model.model.layers[0].mlp)
    torch.save(model, tmp_path / "model.pt")
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False).save_pretrained(sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.pt", tmp_path / "saved"], check=True)
    assert torch.equal(quantplug.load_model(tmp_path / "saved", device="cpu")(IDS).logits, model(IDS).logits)


def test_state_dict_in_the_place_of_a_checkpoint_is_refused(tmp_path):
    save_file(quantplug.quantize_model(tiny_llama()).state_dict(), tmp_path / "model.safetensors")
    tiny_llama().config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"from a state dict.*save_model"):
        quantplug.load_model(tmp_path)


def test_transformers_own_configs_quantize_a_dense_model(registered, tmp_path):
    folder = save_tiny_llama(tmp_path)
    for config, recipe in ((FbgemmFp8Config(), "fp8"), (HqqConfig(3, 32), "int3-g32-hqq")):
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)
        assert torch.equal(model(IDS).logits, quantplug.load_model(folder, device="cpu", recipe=recipe)(IDS).logits)
    typo = HqqConfig(dynamic_config={"self_attn.qproj": {"nbits": 4, "group_size": 64}})
    for config, cause in ((GPTQConfig(4), "no calibration"), (HqqConfig(4, axis=0), "axis 1 only"), (typo, "none of")):
        with pytest.raises(CheckpointError, match=cause):
            AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize("recipe", ["int4-g32", "fp8"])
def test_resuming_as_a_trainer_does_keeps_the_packed_weights(recipe, tmp_path):
    model = quantplug.quantize_model(tiny_llama(), recipe)
    expected = model(IDS).logits
    model.save_pretrained(tmp_path)
    model.model.norm.weight.data.zero_()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(model(IDS).logits, expected)


def test_base_under_an_adapter_is_quantized_merged_and_saved(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"]))
    trainable = model.get_nb_trainable_parameters()[0]
    expected = quantplug.quantize_model(model, "int8")(IDS).logits
    assert model.get_nb_trainable_parameters()[0] == trainable
    assert sum(isinstance(module, QuantLinear) for module in model.modules()) == 14
    quantplug.dequantize_model(model).merge_and_unload().save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, expected, atol=1e-4, rtol=0)
