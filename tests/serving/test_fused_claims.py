"""Checkpoints in which the parts of a layer that vLLM fuses are stored differently."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import ModelConfig

from quantplug import load_model, quantize_model, save_model
from quantplug.methods import register
from quantplug.module_names import fused_name
from tests.commands import command
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of
from tests.hub import running_hub
from tests.support import changed_fixture, save_tiny_llama, tiny_llama, tiny_model

IDS = list(range(3, 200, 7))
OURS = {"compressed-tensors": "quantplug", "gptq": "gptq_torch"}
EXPERT = "model.layers.1.mlp.experts.2"


def method_for(model, **options):
    register()
    return ModelConfig(str(model), skip_tokenizer_init=True, dtype="bfloat16", **options).quantization


def without_v_proj(folder, format="compressed-tensors"):
    source = save_tiny_llama(folder.with_name("dense"))
    command("quantize", source, folder, "--recipe", "int4-g64-sym", "--format", format, "--skip", "1.self_attn.v_proj")
    return folder


def with_two_widths(folder, format="compressed-tensors"):
    model = quantize_model(tiny_llama(), "int4-g64-sym", skip=["up_proj", "lm_head"])
    save_model(quantize_model(model, "int8-g64-sym"), folder, format)
    return folder


def with_one_expert_changed(folder, format, recipe):
    """Its other experts are in int4. With no recipe, it is dense."""
    model = tiny_model("qwen3_moe")
    model.save_pretrained(dense := folder.with_name("dense"))
    command("quantize", dense, folder, "--recipe", "int4-g64-sym", "--format", format)
    donor = dense
    if recipe:
        command("quantize", dense, donor := folder.with_name("donor"), "--recipe", recipe, "--format", format)
    tensors = {key: each for key, each in read_tensors(folder).items() if not key.startswith(EXPERT)}
    tensors |= {key: each for key, each in read_tensors(donor).items() if key.startswith(EXPERT)}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    stated = config["quantization_config"]
    names = [f"{EXPERT}.{name}_proj" for name in ("gate", "up", "down")]
    if recipe:
        group = json.loads((donor / "config.json").read_text())["quantization_config"]["config_groups"]["group_0"]
        stated["config_groups"]["group_1"] = group | {"targets": names}
    elif "ignore" in stated:
        stated["ignore"] += names
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_tensors(folder):
    return {key: each.clone() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def with_a_dense_expert(folder, format="compressed-tensors"):
    return with_one_expert_changed(folder, format, None)


def with_a_wider_expert(folder):
    return with_one_expert_changed(folder, "compressed-tensors", "int8-g64-sym")


@pytest.mark.engine
@pytest.mark.parametrize("write", [without_v_proj, with_two_widths, with_a_dense_expert, with_a_wider_expert])
def test_they_are_served_with_no_flag(engines, write, tmp_path):
    folder = write(tmp_path / "model")
    (served,) = engines.run(folder, IDS)
    assert "to be alike" in engines.log
    assert largest_gap(served, logits_of(load_model(folder, torch.float32, "cpu"), IDS)) <= LOGPROB_TOLERANCE


@pytest.mark.parametrize("write", [without_v_proj, with_two_widths, with_a_dense_expert])
@pytest.mark.parametrize("format", OURS)
def test_what_we_write_is_claimed(write, format, tmp_path):
    assert method_for(write(tmp_path / "model", format)) == OURS[format]


@pytest.mark.parametrize(
    "name", ["awq_gemm_g64", "fp8_block", "modelopt_fp8", "modelopt_nvfp4", "autoround_b4_g64_one_b8", "ct_nvfp4"]
)
@pytest.mark.parametrize(("layer", "is_claimed"), [("self_attn.v_proj", True), ("self_attn.o_proj", False)])
def test_a_dense_layer_in_other_writers_files_counts_only_if_it_is_fused(name, layer, is_claimed, tmp_path):
    def make_dense(tensors):
        module = f"model.layers.0.{layer}"
        for key in [key for key in tensors if key.startswith(module)]:
            del tensors[key]
        tensors[f"{module}.weight"] = torch.zeros(8, 8)

    folder = changed_fixture(name, tmp_path / "model", tensors=make_dense)
    assert (method_for(folder) == "quantplug") == is_claimed


def test_a_fused_layer_that_is_dense_as_a_whole_is_left_to_stock_vllm(tmp_path):
    model = quantize_model(tiny_llama(), "int4-g64-sym", skip=["0.self_attn.[qkv]_proj", "lm_head"])
    save_model(model, tmp_path, "compressed-tensors")
    assert method_for(tmp_path) == "compressed-tensors"


@pytest.mark.parametrize("has_index", [False, True])
def test_on_the_hub_the_requested_revision_decides_and_no_weight_is_downloaded(has_index, tmp_path, monkeypatch):
    save_model(quantize_model(tiny_llama(), "int4-g64-sym"), tmp_path / "main", "compressed-tensors")
    mixed = with_two_widths(tmp_path / "mixed")
    if has_index:
        index = {"weight_map": dict.fromkeys(read_tensors(mixed), "model.safetensors")}
        (mixed / "model.safetensors.index.json").write_text(json.dumps(index))
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        monkeypatch.setattr("vllm.transformers_utils.repo_utils._hf_api", None)  # it remembers the hub's address
        name = hub.publish(f"maker/indexed-{has_index}", tmp_path / "main")
        hub.publish(name, mixed, "mixed")
        assert method_for(name) == "compressed-tensors"
        assert method_for(name, revision="mixed") == "quantplug"
        assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("first", "second", "are_fused"),
    [
        ("self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa", True),
        ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z", True),
        ("linear_attn.in_proj_b", "linear_attn.in_proj_a", True),
        ("feed_forward.w1", "feed_forward.w3", True),
        ("mixer.experts.0.w1", "mixer.experts.11.w2", True),
        ("feed_forward.w1", "feed_forward.w2", False),
        ("linear_attn.in_proj_z", "linear_attn.in_proj_b", False),
        ("self_attn.q_proj", "self_attn.kv_a_proj_with_mqa", False),
        ("mlp.experts.0.up_proj", "mlp.shared_expert.up_proj", False),
    ],
)
def test_which_layers_are_fused(first, second, are_fused):
    assert (fused_name(first) == fused_name(second)) == are_fused
