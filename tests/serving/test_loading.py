"""What the first load of an engine accepts and refuses: missing tensors, KV-cache scales, layouts and flags."""

import json
import re
import shutil

import pytest
import torch
from local_server import HAS_GPU
from safetensors.torch import load_file, save_file

import quantplug
from quantplug import CheckpointError, OptionError
from quantplug.serving.options import Options
from tests.checkpoints import change_tensors, in_layers, write_gptq
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of
from tests.support import DATA, changed_fixture, tiny_llama, tiny_model, writers_fixture

IDS = list(range(3, 200, 7))
OURS = {"quantization": "quantplug", "enforce_eager": True, "max_model_len": 64}
INT8_HEAD = {"additional_config": {"quantplug": {"head": "int8"}}}


def gptq_llama(folder, **overrides):
    return write_gptq(folder, tiny_llama(**overrides), in_layers("int4-g32"))


def without(pattern):
    def drop(tensors):
        keys = [key for key in tensors if re.search(pattern, key)]
        assert keys
        for key in keys:
            del tensors[key]

    return drop


def as_pytorch_bin(folder):
    """Such a file has no header to read before the model is built."""
    (file,) = folder.glob("*.safetensors")
    torch.save({key: tensor.clone() for key, tensor in load_file(file).items()}, folder / "pytorch_model.bin")
    file.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    return folder


@pytest.mark.engine
@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        (r"layers\.1\.input_layernorm", r"lacks tensors .*layers\.1\.input_layernorm\.weight"),
        ("lm_head", r"lacks tensors .*lm_head\.weight"),
        (r"layers\.0\.self_attn\.o_proj\.bias", r"lacks tensors .*o_proj\.bias"),
        (r"layers\.0\.self_attn\.k_proj\.bias", r"lacks tensors .*qkv_proj\.bias\.k"),
        (r"layers\.1\.mlp\.up_proj", r"gate_up_proj: .*no weights for its rows from 192 on"),
        (r"layers\.1\.mlp\.down_proj", r"down_proj: .*no weights for its rows from 0 on"),
    ],
)
def test_a_missing_tensor_is_refused(engines, missing, cause, tmp_path):
    folder = change_tensors(gptq_llama(tmp_path / "model", attention_bias=True), without(missing))
    with pytest.raises(CheckpointError, match=cause):
        engines.run(folder, IDS, **OURS)


@pytest.mark.engine
def test_a_bias_that_the_config_lacks_is_refused_unless_it_is_zero(engines, tmp_path):
    key = "model.layers.1.self_attn.v_proj.bias"
    folder = gptq_llama(tmp_path / "model")
    rows = tiny_llama().model.layers[1].self_attn.v_proj.out_features
    change_tensors(folder, lambda tensors: tensors.update({key: torch.zeros(rows)}))
    engines.run(folder, IDS, **OURS)
    change_tensors(folder, lambda tensors: tensors.update({key: torch.ones(rows)}))
    with pytest.raises(CheckpointError, match=f"{key} is not zero"):
        engines.run(folder, IDS, **OURS)


def test_a_dense_weight_beside_its_codes_is_refused(tmp_path):
    key = "model.layers.0.self_attn.o_proj.weight"
    stale = tiny_llama().get_parameter(key).detach()
    folder = change_tensors(gptq_llama(tmp_path / "model"), lambda tensors: tensors.update({key: stale}))
    with pytest.raises(CheckpointError, match=f"{key} is no tensor of any gptq layer"):
        quantplug.load_model(folder)


@pytest.mark.engine
def test_a_dense_model_with_no_head_is_refused_too(engines, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"lm_head\.weight"):
        engines.run(change_tensors(tmp_path, without("lm_head")), IDS, **OURS)


@pytest.mark.engine
def test_a_missing_expert_and_missing_expert_biases_are_refused(engines, tmp_path):
    folder = changed_fixture("ct_w4a16_g64_moe", tmp_path / "a", tensors=without(r"experts\.1\.up_proj"))
    with pytest.raises(CheckpointError, match=r"experts\.1\.up_proj: the checkpoint has no weights"):
        engines.run(folder, IDS, **OURS)
    folder = changed_fixture("gptoss_mxfp4_moe", tmp_path / "b", tensors=without("down_proj_bias"))
    with pytest.raises(CheckpointError, match="w2_bias"):
        engines.run(folder, IDS, **OURS, dtype="bfloat16")


@pytest.mark.engine
def test_a_damaged_shard_is_named(engines, tmp_path):
    folder = shutil.copytree(DATA / "models/hqq_b4_g64_axis1", tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])
    with pytest.raises(CheckpointError, match=r"model\.safetensors .*download it again"):
        engines.run(folder, IDS, **OURS)


@pytest.mark.engine
@pytest.mark.parametrize("layout", [lambda folder: folder, as_pytorch_bin], ids=["safetensors", "bin"])
def test_an_fp8_weight_with_no_scale_is_refused(engines, layout, tmp_path):
    folder = changed_fixture("fp8_block", tmp_path / "model", tensors=without(r"o_proj\.weight_scale_inv"))
    with pytest.raises(CheckpointError, match=r"o_proj.*(weight_scale_inv is missing|float8)"):
        engines.run(layout(folder), IDS, **OURS)


@pytest.mark.engine
def test_the_tensors_outrank_the_config(engines, tmp_path):
    model = tiny_llama()
    quantizer = lambda name, dense: quantplug.quantize(dense, "int4-g32") if "mlp" in name else None  # noqa: E731
    folder = write_gptq(tmp_path / "model", model, quantizer, dynamic={"-:.*mlp.*": {}})
    (served,) = engines.run(folder, IDS, **OURS)
    assert largest_gap(served, logits_of(model, IDS)) <= LOGPROB_TOLERANCE
    assert re.search(r"\{0-1\}\.mlp\.down_proj +int4-g32", engines.log)
    assert re.search(r"\{0-1\}\.self_attn\.o_proj +dense +vLLM's", engines.log)


def cache_scales(model):
    layers = (module for module in model.modules() if hasattr(module, "_k_scale"))
    return [(layer.kv_cache_dtype, layer._k_scale.item(), layer._v_scale.item()) for layer in layers]


def with_cache_scales(name, folder, keys, config):
    scales = {f"model.layers.0.self_attn.{key}": torch.tensor([s]) for key, s in zip(keys, (0.25, 0.5), strict=True)}
    return changed_fixture(name, folder, lambda stated: stated.update(config), lambda tensors: tensors.update(scales))


@pytest.mark.engine
@pytest.mark.parametrize("layout", [lambda folder: folder, as_pytorch_bin], ids=["safetensors", "bin"])
@pytest.mark.parametrize(
    ("name", "keys", "config"),
    [
        ("ct_fp8_tensor_static", ("k_scale", "v_scale"), {"kv_cache_scheme": {"type": "float", "num_bits": 8}}),
        ("modelopt_fp8", ("k_proj.k_scale", "v_proj.v_scale"), {"kv_cache_quant_algo": "FP8"}),
        ("fp8_block", ("k_proj.output_scale", "v_proj.output_scale"), {}),
    ],
)
def test_cache_scales_reach_attention(engines, name, keys, config, layout, tmp_path):
    folder = layout(with_cache_scales(name, tmp_path / "model", keys, config))
    options = OURS | {"dtype": "bfloat16", "kv_cache_dtype": "auto" if config else "fp8"}
    steps = [{"ask": cache_scales}, {"reload": folder, "ask": cache_scales}]
    ((dtype, *found),), reloaded = engines.run(folder, IDS[:8], steps, **options)
    assert dtype.startswith("fp8") and found == [0.25, 0.5] and reloaded == [(dtype, *found)]


@pytest.mark.engine
def test_cache_scales_that_the_class_drops_are_refused(engines, tmp_path):
    folder = with_cache_scales("fp8_block", tmp_path / "model", ("other.k_scale", "other.v_scale"), {})
    with pytest.raises((CheckpointError, ValueError), match=r"other"):
        engines.run(folder, IDS, **OURS, dtype="bfloat16", kv_cache_dtype="fp8")


MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    **{f"self_attn.{name}_proj": f"attention.w{name}" for name in "qkvo"},
    **{f"mlp.{name}_proj": f"feed_forward.w{number}" for number, name in enumerate(("gate", "down", "up"), 1)},
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def write_static_fp8_mistral(folder, model, with_both_layouts):
    """Write Mistral's own layout, and perhaps transformers' beside it. The model becomes what the files mean."""
    usual, own = {}, {}
    for key, dense in model.state_dict().items():
        name = key
        for old, new in MISTRAL_NAMES.items():
            name = name.replace(old, new)
        if "_proj" not in key:
            usual[key] = own[name] = dense.copy_(dense.half()).half()
            continue
        scale = dense.abs().max() / 448
        codes = (dense / scale).to(torch.float8_e4m3fn)
        dense.copy_(codes.float() * scale)
        usual |= {key: codes, f"{key}_scale": scale, key.replace("weight", "input_scale"): torch.tensor(1.0)}
        if re.search("[qk]_proj", key):  # its rope pairs neighbouring rows
            codes = codes.view(-1, 2, model.config.head_dim // 2, codes.shape[1]).transpose(1, 2).flatten(0, 2)
        own |= {name: codes.contiguous(), name.replace(".weight", ".qscale_weight"): scale}
        own[name.replace(".weight", ".qscale_act")] = torch.tensor(1.0)
    folder.mkdir()
    sizes = {"dim": 128, "hidden_dim": 256, "n_layers": 2, "n_heads": 2, "n_kv_heads": 1, "head_dim": 64}
    others = {"vocab_size": 208, "norm_eps": model.config.rms_norm_eps, "rope_theta": 10000.0}
    quantization = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    (folder / "params.json").write_text(json.dumps(sizes | others | {"quantization": quantization}))
    save_file(own, folder / "consolidated.safetensors")
    if with_both_layouts:
        stated = {"quant_method": "fp8", "activation_scheme": "static"}
        config = model.config.to_dict() | {"architectures": ["MistralForCausalLM"], "quantization_config": stated}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(usual, folder / "model.safetensors")
    return folder


@pytest.mark.engine
@pytest.mark.parametrize("with_both_layouts", [False, True])
def test_mistrals_own_layout(engines, with_both_layouts, tmp_path):
    model = tiny_model("mistral")
    (served,) = engines.run(write_static_fp8_mistral(tmp_path / "model", model, with_both_layouts), IDS[:16], **OURS)
    assert largest_gap(served, logits_of(model, IDS[:16])) <= LOGPROB_TOLERANCE
    assert re.search(r"qkv_proj +fp8", engines.log)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("tied", "options", "cause"),
    [
        (True, INT8_HEAD | {"hf_overrides": {"head_dtype": "float32"}}, "head_dtype is torch.float32"),
        (False, INT8_HEAD | {"hf_overrides": {"head_dtype": "float32"}}, "head_dtype is torch.float32"),
        (True, INT8_HEAD | {"runner": "pooling"}, "'head' cannot apply"),
        (False, {"quantization_config": {"linear": "fp8_per_tensor"}}, "--quantization-config"),
        (False, {"quantization_config": {"linear": {"activation": "fp8_per_token"}}}, "--quantization-config"),
        (False, {"hf_overrides": {"quantization_config_dict_json": {"recipe": "int8"}}}, "for dense models"),
        (False, {"load_format": "sharded_state"}, "sharded_state, tensorizer, ipc_cache and model_share"),
        (False, {"weight_transfer_config": {"backend": "sparse_nccl"}}, "sparse_nccl"),
        (False, {"additional_config": {"quantplug": {"heads": "int8"}}}, "takes an object with the keys"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(engines, tied, options, cause, tmp_path):
    with pytest.raises(OptionError, match=cause):
        engines.run(gptq_llama(tmp_path / "model", tie_word_embeddings=tied), IDS, **OURS | options, dtype="float16")


@pytest.mark.engine
def test_a_tied_head_takes_no_recipe(engines, tmp_path):
    tiny_llama(tie_word_embeddings=True).save_pretrained(tmp_path)
    with pytest.raises(OptionError, match="'lm_head' cannot apply"):
        engines.run(tmp_path, IDS, **OURS, hf_overrides={"quantization_config_dict_json": {"lm_head": True}})


@pytest.mark.engine
def test_the_int8_head_reaches_a_class_that_builds_its_head_dense(engines):
    folder, ids, _ = writers_fixture("gptoss_mxfp4_moe")
    options = OURS | ({"dtype": "bfloat16"} if HAS_GPU else {})
    (dense,) = engines.run(folder, ids, **options)
    (served,) = engines.run(folder, ids, **options | INT8_HEAD)
    assert served != dense and max(abs(served[at] - dense[at]) for at in served.keys() & dense.keys()) <= 0.1
    assert "logits come from a copy in int8-g128-sym" in engines.log


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation": "fp8"}, "the keys activations, head, fuse, quantize_drafter, recipe"),
        ("fp8", "takes an object"),
        ({"activations": "int8"}, "'activations' .* must be fp8"),
        ({"head": ["int8"]}, "'head' .* must be int8"),
        ({"fuse": "no"}, "must be true or false"),
        ({"recipe": "int44"}, "unknown recipe"),
    ],
)
def test_bad_options_list_the_valid_ones(options, cause):
    with pytest.raises(ValueError, match=cause):
        Options.parse({"quantplug": options})


def compile_key(model):
    return model.quantplug_loading.state.vllm_config.additional_config["quantplug_digest"]


@pytest.mark.engine
def test_the_recipe_changes_the_key_of_vllms_compile_cache(engines, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    keys = []
    for recipe in ("int4-g32", "int4-g32", "int8"):
        overrides = {"quantization_config_dict_json": {"recipe": recipe}}
        keys += engines.run(tmp_path, IDS, [{"ask": compile_key}], **OURS, hf_overrides=overrides)
    assert keys[0] == keys[1] != keys[2]


def has_state(model):
    return any(name.startswith("quantplug") for module in model.modules() for name in vars(module))


@pytest.mark.engine
def test_a_model_that_quantplug_does_not_serve_loads_as_ever(engines, tmp_path):
    model = tiny_llama().half()
    model.save_pretrained(tmp_path)
    served, has_our_state = engines.run(tmp_path, IDS, [{}, {"ask": has_state}], enforce_eager=True)
    assert largest_gap(served, logits_of(model.float(), IDS)) <= LOGPROB_TOLERANCE
    assert not has_our_state and "already registered" not in engines.log
