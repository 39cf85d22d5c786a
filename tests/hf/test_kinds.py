"""Models that are no causal language models, and layers that are quantized on one side only."""

import copy
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from quantplug import (
    OptionError,
    dequantize_model,
    hf,
    load_model,
    quantize,
    quantize_model,
    save_model,
)
from quantplug.formats import describe, format_of
from quantplug.logs import log_once
from tests.commands import as_json, command, failure
from tests.hf.test_architectures import IDS, SIZES, TEXT, VISION, assert_loads_as, edit_config, packed_names
from tests.hf.test_files import edit_tensors
from tests.support import assert_same_weights, tiny_llama, tiny_moe

QWEN_TEXT = TEXT | {"head_dim": 32, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
MODELS = {
    "LlamaForSequenceClassification": TEXT | {"num_labels": 1},
    "LlamaForTokenClassification": TEXT | {"tie_word_embeddings": True},
    "LlamaModel": TEXT | {"tie_word_embeddings": True},
    "BertModel": SIZES | {"vocab_size": 64},
    "BertForMaskedLM": SIZES | {"vocab_size": 64},
    "XLMRobertaForSequenceClassification": SIZES | {"vocab_size": 64, "num_labels": 1},
    "LlavaModel": {"text_config": TEXT, "vision_config": VISION},
    "Qwen3VLMoeForConditionalGeneration": {"text_config": QWEN_TEXT, "vision_config": QWEN_VISION},
}


def tiny(kind, **options):
    cls = getattr(transformers, kind)
    return cls(cls.config_class(**copy.deepcopy(MODELS[kind])), **options).eval()


@pytest.mark.parametrize("kind", MODELS)
def test_model_is_quantized_saved_and_loaded_as_what_it_is(kind, tmp_path):
    (model := tiny(kind)).save_pretrained(tmp_path / "dense")
    command("quantize", tmp_path / "dense", tmp_path / "out", "--recipe", "int4-g16", "--device", "cpu")
    save_model(quantize_model(model, "int4-g16"), tmp_path / "saved")
    assert all(re.search(r"(^|model\.|encoder\.)layers?\.0\.", name) for name in packed_names(model))
    assert not any(re.search("vision|visual", name) for name in packed_names(model))
    for folder in ("out", "saved"):
        assert_same_weights(loaded := load_model(tmp_path / folder, device="cpu"), model)
        # The last bit of a dense product depends on where the file has put the weight.
        torch.testing.assert_close(loaded(IDS)[0], model(IDS)[0], rtol=0, atol=1e-6)
        assert not as_json("inspect", tmp_path / folder)["faults"]


def test_experts_are_read_as_transformers_transposes_them(tmp_path):
    (model := tiny("Qwen3VLMoeForConditionalGeneration")).save_pretrained(tmp_path / "dense")
    fused = {key: t for key, t in model.state_dict().items() if ".experts." in key}
    edit_tensors(tmp_path / "dense", {key: tensor.mT.contiguous() for key, tensor in fused.items()})
    command("quantize", tmp_path / "dense", tmp_path / "out", "--recipe", "int8", "--device", "cpu")
    assert len(fused) == 2
    assert_loads_as(tmp_path / "out", quantize_model(model, "int8"))


def test_score_is_quantized_only_if_asked_for(tmp_path):
    assert "score" not in packed_names(quantize_model(tiny("LlamaForSequenceClassification"), skip=["mlp"]))
    save_model(model := quantize_model(tiny("LlamaForSequenceClassification"), "int8+head"), tmp_path)
    assert "score" in packed_names(model) and "no causal language model" in failure("generate", tmp_path)
    assert_loads_as(tmp_path, model)


def test_encoder_that_comes_without_its_pooler(tmp_path):
    (model := tiny("BertModel", add_pooling_layer=False)).save_pretrained(tmp_path / "dense")
    save_model(load_model(tmp_path / "dense", device="cpu", recipe="int8"), tmp_path / "saved")
    assert_same_weights(load_model(tmp_path / "saved", device="cpu"), quantize_model(model, "int8"))


def test_class_that_transformers_lacks_is_warned_of(tmp_path, caplog):
    tiny_llama().save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["LlamaForRewards"])
    load_model(tmp_path)
    assert "this LlamaForRewards as a LlamaForCausalLM" in caplog.text


def quantize_in_file(folder, recipe_for):
    """As a GPTQ tool that knows no model would. Gives the dense model that the file stands for."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    names = [key.removesuffix(".weight") for key, tensor in tensors.items() if ".layers." in key and tensor.dim() == 2]
    weights = {name: quantize(tensors[f"{name}.weight"], recipe_for(name)) for name in names if recipe_for(name)}
    edit_tensors(folder, {f"{name}.weight": weight.dequantize(torch.float32) for name, weight in weights.items()})
    twin = copy.deepcopy(load_model(folder, device="cpu"))
    config = describe(weights, "gptq", [name for name in names if name not in weights])
    encode = format_of(config).encode
    packed = {f"{name}.{leaf}": tensor for name, weight in weights.items() for leaf, tensor in encode(weight).items()}
    edit_tensors(folder, packed | {f"{name}.weight": None for name in weights})
    edit_config(folder, quantization_config=config)
    return twin


@pytest.mark.parametrize(
    ("kind", "recipe_for"),
    [
        ("qwen3", lambda name: "int4-g32"),
        ("mixtral", lambda name: "int8"),
        ("qwen3", lambda name: None if "experts.1." in name or name.endswith(".gate") else "int4-g32"),
        ("qwen3", lambda name: None if "0.down_proj" in name else "int8" if "experts.2." in name else "int4-g32"),
    ],
    ids=["router", "renamed router", "dense expert", "unlike experts"],
)
def test_router_and_experts_load_as_they_are_stored(kind, recipe_for, tmp_path):
    tiny_moe(kind).save_pretrained(source := tmp_path / "source")
    twin, model = quantize_in_file(source, recipe_for), load_model(source, device="cpu")
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits, atol=1e-4, rtol=0)
    save_model(model, tmp_path / "saved", "gptq")
    command("quantize", source, tmp_path / "converted", "--format", "gptq")
    for folder in (source, tmp_path / "saved", tmp_path / "converted"):
        assert_loads_as(folder, model)
    torch.testing.assert_close(dequantize_model(model).state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_from_pretrained_takes_a_quantized_router_and_a_dense_expert(tmp_path):
    tiny_moe().save_pretrained(tmp_path)
    twin = quantize_in_file(tmp_path, lambda name: None if "experts.1." in name else "int4-g32")
    hf.register()
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    finally:
        hf.unregister()
    assert not any(report.values())
    torch.testing.assert_close(model(IDS).logits, twin(IDS).logits, atol=1e-4, rtol=0)


def test_skipped_experts_take_a_rule_a_projection(tmp_path):
    tiny_moe(num_experts=32).save_pretrained(tmp_path / "dense")
    command(
        "quantize",
        tmp_path / "dense",
        tmp_path / "out",
        "--skip",
        "experts",
        "--recipe",
        "int8",
        "--format",
        "gptq",
        "--device",
        "cpu",
    )
    assert len(json.loads((tmp_path / "out/quantize_config.json").read_text())["dynamic"]) == 2 * (3 + 1)
    dense = load_model(tmp_path / "dense", device="cpu")
    assert_loads_as(tmp_path / "out", quantize_model(dense, "int8", ["experts", "lm_head"]))


@pytest.mark.parametrize("skip", [None, [], ["mlp"]])
def test_no_skip_quantizes_or_unties_the_head(skip):
    model = quantize_model(tiny_llama(tie_word_embeddings=True), skip=skip)
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.config.tie_word_embeddings


def test_skip_may_name_what_is_quantized_already():
    model = quantize_model(tiny_llama(), skip=["mlp"])
    assert len(packed_names(quantize_model(model, skip=["self_attn"]))) == 2 * 7


def test_what_was_frozen_is_frozen_again():
    model = tiny_moe(attention_bias=True).requires_grad_(False)
    model.model.layers[1].requires_grad_()
    before = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    dequantize_model(quantize_model(model, "int8+embeddings+head"))
    assert {name: parameter.requires_grad for name, parameter in model.named_parameters()} == before


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("make", [tiny_llama, tiny_moe])
def test_model_that_is_prepared_for_kbit_training_checkpoints_and_trains(make, is_loaded, tmp_path):
    peft = pytest.importorskip("peft")
    model = quantize_model(make().bfloat16())
    if is_loaded:
        save_model(model, tmp_path, "gptq")
        model = load_model(tmp_path, device="cpu")
    expected = model(IDS).logits
    calls = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).train()
    output = model(IDS, labels=IDS)
    output.loss.backward()
    assert len(calls) == 2  # the backward pass computed the block again
    assert output.logits.dtype == torch.bfloat16 and (output.logits - expected).abs().median() < 0.05
    assert all(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)
    torch.optim.Adam(model.parameters(), 1e-2).step()
    assert model(IDS, labels=IDS).loss < output.loss


def test_model_that_is_dense_again_is_prepared_as_any_dense_one():
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(dequantize_model(quantize_model(tiny_llama())))
    assert not model.model.layers[0].gradient_checkpointing


EXPERT_PARAMETERS = ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]
CURE = "skip=['experts']"


def test_lora_on_quantized_experts_alone_is_refused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=[], target_parameters=EXPERT_PARAMETERS)
    with pytest.raises(ValueError, match="no `target_parameters` found"):
        peft.get_peft_model(quantize_model(tiny_moe()), config)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("through_transformers", [False, True])
@pytest.mark.parametrize(("modules", "parameters"), [(["q_proj"], EXPERT_PARAMETERS), ("all-linear", None)])
def test_lora_that_passes_over_quantized_experts_is_warned_of(modules, parameters, through_transformers, caplog):
    peft = pytest.importorskip("peft")
    log_once.cache_clear()
    model = quantize_model(tiny_moe())
    config = peft.LoraConfig(target_modules=modules, target_parameters=parameters)
    if through_transformers:
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    loss = model(IDS, labels=IDS).loss
    assert CURE not in caplog.text
    loss.backward()
    assert caplog.text.count("cannot train quantized experts") == 1 and CURE in caplog.text
    attention = [each for name, each in model.named_parameters() if "self_attn" in name and "lora_B" in name]
    assert len(attention) == (8 if modules == "all-linear" else 2) and all(each.grad.any() for each in attention)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("modules", "parameters"), [(["q_proj"], EXPERT_PARAMETERS), ("all-linear", None)])
def test_adapter_that_was_trained_on_the_experts_is_refused_with_the_cure(modules, parameters, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=modules, target_parameters=parameters)
    peft.get_peft_model(tiny_moe(), config).save_pretrained(tmp_path)
    with pytest.raises(OptionError, match=re.escape(CURE)):
        peft.PeftModel.from_pretrained(quantize_model(tiny_moe()), tmp_path)
    cured = peft.PeftModel.from_pretrained(quantize_model(tiny_moe(), skip=["experts", "lm_head"]), tmp_path)
    assert any("experts.lora_A" in name for name, _ in cured.named_parameters())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_adapter_that_was_trained_beside_quantized_experts_loads(tmp_path):
    peft = pytest.importorskip("peft")
    base = quantize_model(tiny_moe())
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    trained.save_pretrained(tmp_path)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, trained(IDS).logits)
