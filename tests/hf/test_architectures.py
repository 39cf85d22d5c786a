"""Models that are unlike Llama, and files that are unlike their configs."""

import copy
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import quantplug
from quantplug import CheckpointError, OptionError, QuantLinear, load_model, quantize_model, save_model
from quantplug.layers import PackedModule
from tests.commands import as_json, command, failure
from tests.support import assert_same_weights, save_tiny_llama, tiny_llama

IDS = torch.arange(3, 60, 3)[None]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "pad_token_id": 0}
VISION = SIZES | {"image_size": 28, "patch_size": 14}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16, "attn_layer_indices": [1]}
MODELS = {
    "falcon": TEXT,  # its own linear class
    "ctrl": {"n_embd": 64, "dff": 64, "n_layer": 1, "n_head": 2, "vocab_size": 64},  # a tied head with a bias
    "bamba": TEXT | MAMBA | {"num_hidden_layers": 2},  # an infinite number in its config
    "gemma3": {"text_config": TEXT | {"head_dim": 32}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llava": {"text_config": TEXT, "vision_config": VISION},
    "gpt2": {"n_embd": 64, "n_layer": 1, "n_head": 2, "vocab_size": 64},
    "gpt_neo": TEXT | {"attention_types": [[["local"], 1]]},
    "hunyuan_v1_moe": TEXT | {"head_dim": 32, "num_experts": 2},
    "hrm_text": TEXT | {"head_dim": 32},  # its files join the projections
}


def tiny(kind):
    maker = AutoModelForImageTextToText if "vision_config" in MODELS[kind] else AutoModelForCausalLM
    model = maker.from_config(AutoConfig.for_model(kind, **copy.deepcopy(MODELS[kind]))).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.3)
    return model


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedModule)]


def assert_loads_as(folder, model):
    loaded = load_model(folder, device="cpu")
    assert packed_names(loaded) == packed_names(model) and torch.equal(loaded(IDS).logits, model(IDS).logits)
    assert not as_json("inspect", folder)["faults"]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("falcon", ""),
        ("bamba", ""),
        ("ctrl", ""),
        ("ctrl", "+head"),
        ("ctrl", "+embeddings"),
        ("gemma3", "+head"),
        ("llava", ""),
    ],
)
def test_command_and_functions_agree(kind, options, tmp_path):
    model, recipe = tiny(kind), f"int4-g32{options}"
    model.save_pretrained(tmp_path / "dense")
    command("quantize", tmp_path / "dense", tmp_path / "out", "--recipe", recipe, "--format", "hqq", "--device", "cpu")
    save_model(quantize_model(model, recipe), tmp_path / "saved", "hqq")
    assert not any("vision" in name or "projector" in name for name in packed_names(model))
    assert_loads_as(tmp_path / "out", model)
    assert_loads_as(tmp_path / "saved", model)


@pytest.mark.parametrize("save", [save_model, lambda model, folder: model.save_pretrained(folder)])
def test_tower_is_quantized_on_request(save, tmp_path):
    model = tiny("llava")
    quantize_model(model.model.vision_tower, "int8")
    save(model, tmp_path / "saved")
    assert_loads_as(tmp_path / "saved", model)


def test_quantized_layer_is_refused_only_if_the_model_needs_it(tmp_path):
    model = quantize_model(tiny_llama(), "int8+head")
    save_model(model, tmp_path / "llama", "gptq")
    quantplug.hf.register()
    try:
        assert torch.equal(AutoModel.from_pretrained(tmp_path / "llama")(IDS)[0], model.model(IDS)[0])
    finally:
        quantplug.hf.unregister()
    gpt2 = tiny("gpt2")
    gpt2.transformer.h[0].attn.c_proj = torch.nn.Linear(64, 64)
    with pytest.raises(CheckpointError, match=r"would not load: .*c_proj: it is quantized, but is no plain"):
        save_model(quantize_model(gpt2, "fp8"), tmp_path / "gpt2", "fbgemm_fp8")
    with mock.patch("quantplug.hf.encoding._check_fit"):
        save_model(gpt2, tmp_path / "gpt2", "fbgemm_fp8")
    with pytest.raises(CheckpointError, match="c_proj is quantized, but is no plain"):
        load_model(tmp_path / "gpt2", device="cpu")


def test_head_that_differs_from_the_embedding_outranks_the_tie(tmp_path):
    source, recipe = save_tiny_llama(tmp_path / "dense"), "int4-g32+embeddings"
    edit_config(source, tie_word_embeddings=True)
    model = load_model(source, device="cpu", recipe=recipe)
    save_model(model, tmp_path / "saved")
    command("quantize", source, tmp_path / "out", "--recipe", recipe, "--format", "bitblas", "--device", "cpu")
    assert_loads_as(tmp_path / "out", model)
    assert_loads_as(tmp_path / "saved", model)


def test_router_inside_a_module_stays_dense():
    assert not any(".gate." in name for name in packed_names(quantize_model(tiny("hunyuan_v1_moe"))))


def test_router_stays_dense_in_a_block_that_is_quantized_alone():
    assert packed_names(quantize_model(tiny("hunyuan_v1_moe").model.layers[0].mlp)) == [
        name.removeprefix("model.layers.0.mlp.")
        for name in packed_names(quantize_model(tiny("hunyuan_v1_moe")))
        if ".mlp." in name
    ]


def test_head_that_came_to_differ_unties_the_text_config_too(tmp_path):
    config = AutoConfig.for_model("llava", text_config=TEXT | {"tie_word_embeddings": True}, vision_config=VISION)
    model = quantize_model(AutoModelForImageTextToText.from_config(config), "int4-g32+embeddings")
    assert model.lm_head.is_tied
    model.lm_head.load_state_dict(quantize_model(tiny("llava"), "int4-g32+head").lm_head.state_dict())
    save_model(model, tmp_path / "saved", "hqq")
    assert not json.loads((tmp_path / "saved/config.json").read_text())["text_config"]["tie_word_embeddings"]


def test_embedding_that_is_quantized_through_a_part_is_saved_untied(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    quantize_model(model.model, "int4-g32+embeddings")
    save_model(model, tmp_path / "saved")
    assert not json.loads((tmp_path / "saved/config.json").read_text())["tie_word_embeddings"]
    assert_loads_as(tmp_path / "saved", model)


@pytest.mark.parametrize("value", [0, 1])
def test_bias_that_the_config_lacks_is_refused_unless_it_is_zero(value, tmp_path):
    model = tiny_llama(attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.fill_(value if "layers.1.self_attn.o_proj" in name else 0)
    save_model(quantize_model(model), tmp_path / "saved", "gptq")
    edit_config(tmp_path / "saved", attention_bias=False)
    if value:
        with pytest.raises(CheckpointError, match=r"layers\.1\.self_attn\.o_proj\.bias is not zero"):
            load_model(tmp_path / "saved", device="cpu")
    else:
        assert load_model(tmp_path / "saved", device="cpu").model.layers[1].self_attn.o_proj.bias is None


def test_layer_with_two_names_has_one_twin():
    model = quantize_model(torch.nn.Sequential(*[torch.nn.Linear(64, 64)] * 2))
    assert isinstance(model[0], QuantLinear) and model[0] is model[1]
    assert type(quantplug.dequantize_model(model)[1]) is torch.nn.Linear


def test_models_that_cannot_be_served(tmp_path):
    for kind in ("gpt2", "gpt_neo", "hrm_text"):
        tiny(kind).save_pretrained(tmp_path / kind)
    assert "Conv1D cannot" in failure("quantize", tmp_path / "gpt2", tmp_path / "out")
    assert "kind local" in failure("generate", tmp_path / "gpt_neo", "--prompt-length", 4, "--kv-cache", "int8")
    assert not as_json("inspect", tmp_path / "hrm_text")["faults"]
    with pytest.raises(OptionError, match="offloaded"):
        quantize_model(tiny_llama().to("meta"))
    with pytest.raises(OptionError, match="no transformers model"):
        save_model(quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 64))), tmp_path / "out")


def test_model_that_torch_cannot_compile(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.LlamaForCausalLM.__call__", _branching_call)
    assert "run it uncompiled" in failure("generate", save_tiny_llama(tmp_path), "--compile", "--device", "cpu")


def _branching_call(model, input_ids, **options):
    """On a value, as OPT does."""
    return model.forward(input_ids, **options) if input_ids.sum() >= 0 else None


def test_files_that_contradict_their_config(tmp_path, caplog):
    dense = save_tiny_llama(tmp_path / "dense")
    command("quantize", dense, tmp_path / "fp8", "--recipe", "fp8", "--device", "cpu")
    edit_config(tmp_path / "fp8", quantization_config=None)
    assert "no quantization_config" in as_json("inspect", tmp_path / "fp8", status=1)["faults"][0]

    edit_config(dense, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 64})
    load_model(dense, device="cpu").save_pretrained(tmp_path / "again")
    assert "no layer in the files" in caplog.text and as_json("inspect", dense)["notes"]
    assert "quantization_config" not in (tmp_path / "again/config.json").read_text()

    shard = tmp_path / "again/model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(shard).items() if key != "model.norm.weight"}, shard)
    assert "model.norm.weight is missing" in failure("quantize", shard.parent, tmp_path / "out")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", {"hidden_act": "zork"}, "unknown 'zork'"),
        ("config.json", {"quantization_config": "gptq"}, "JSON object"),
        ("config.json", {"vocab_size": 16}, "has only 16"),
        ("generation_config.json", '{"max_new_tokens": -3}', "generation_config.json"),
        ("tokenizer.json", '{"a": 1}', "tokenizer"),
        ("chat_template.jinja", '{{ raise_exception("never") }}', "never"),
    ],
)
def test_damaged_file_is_one_line(file, content, cause, tmp_path):
    folder = save_tiny_llama(tmp_path)
    edit_config(folder, **content) if isinstance(content, dict) else (folder / file).write_text(content)
    assert cause in failure("generate", folder, "--prompt", "t200", *["--chat"] * file.startswith("chat"))


def test_device_that_holds_no_values():
    assert "--device" in failure("generate", "anything", "--device", "meta")


def test_quantized_embedding_gets_a_format_that_holds_it(tmp_path):
    source = save_tiny_llama(tmp_path / "dense")
    model = load_model(source, device="cpu", recipe="int4-g32+embeddings")
    model.save_pretrained(tmp_path / "saved")
    command("quantize", source, tmp_path / "written", "--recipe", "int4-g32+embeddings", "--device", "cpu")
    for folder in ("saved", "written"):
        assert_same_weights(load_model(tmp_path / folder, device="cpu"), model)
