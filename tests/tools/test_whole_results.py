"""A result holds all that its source did, by the command and from Python alike."""

import json
import re
import weakref
from collections import Counter

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from quantplug import CheckpointError, QuantExperts, dequantize_model, load_model, quantize_model, save_model
from quantplug.hf.source_layers import SourceLayer
from tests.checkpoints import change_tensors
from tests.commands import as_json, command, failure
from tests.families import FAMILIES, tensors_in, write_family
from tests.support import assert_same_weights, relative_error

RECIPE = "int8-g32-sym"
STACK = re.compile(r"(?P<layer>.+?)\.(experts\.(gate_up|down)_proj(_bias)?|(in|out)put_linear\.weight)$")
FEW_SAMPLES = {"samples": 2, "sample_length": 8}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_accounted_for(source, result):
    """Each tensor is there bit for bit, or stands quantized under its own name, or as the modules of its experts."""
    quantized = {key.rpartition(".")[0] for key in result if key.endswith((".qweight", ".weight_packed"))}
    for key, tensor in source.items():
        module = key.rpartition(".")[0]
        stack = STACK.fullmatch(key)
        if key in result:
            assert torch.equal(result[key], tensor), key
        elif stack and "shared_mlp" not in key:
            last = f"{stack['layer']}.experts.{len(tensor) - 1}.down_proj"
            assert last in quantized and (f"{last}.bias" in result or not key.endswith("bias")), key
        else:
            assert module in quantized, key


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_is_whole_and_the_same_both_ways(kind, tmp_path):
    source = write_family(kind, tmp_path / "source")
    command("quantize", source, tmp_path / "out", "--recipe", RECIPE, "--device", "cpu")
    model = load_model(source, device="cpu", recipe=RECIPE)
    save_model(model, tmp_path / "saved")
    written = tensors_in(tmp_path / "out")
    torch.testing.assert_close(tensors_in(tmp_path / "saved"), written, rtol=0, atol=0)
    assert_accounted_for(tensors_in(source), written)
    assert not [key for key in written if re.search(r"\.experts\..*(weight|proj)$", key) and "qweight" not in key]
    for folder in (tmp_path / "out", tmp_path / "saved"):
        assert config_of(folder)["architectures"] == config_of(source)["architectures"]
        assert_same_weights(load_model(folder, device="cpu"), model)
    has_experts = any(isinstance(module, QuantExperts) for module in model.modules())
    assert has_experts == (kind not in ("qwen3_5", "gemma3", "llama"))
    ours, theirs = (dequantize_model(each).state_dict() for each in (model, load_model(source, device="cpu")))
    assert ours.keys() == theirs.keys() and max(relative_error(ours[key], theirs[key]) for key in ours) < 0.01


@pytest.mark.parametrize(("kind", "mtp"), [("glm4_moe", "model.layers.2"), ("qwen3_5_moe", "mtp.layers.0")])
def test_mtp_layers_take_the_recipe_unless_skipped(kind, mtp, tmp_path):
    source = write_family(kind, tmp_path / "source")
    command("quantize", source, tmp_path / "plain", "--recipe", RECIPE)
    packed = {f"{mtp}.{layer}.weight_packed" for layer in ("self_attn.q_proj", "mlp.experts.3.up_proj")}
    assert packed <= tensors_in(tmp_path / "plain").keys()

    command("quantize", source, tmp_path / "out", "--recipe", RECIPE, "--skip", mtp)
    save_model(quantize_model(load_model(source, device="cpu"), RECIPE, skip=[mtp]), tmp_path / "saved")
    dense = {key: tensor for key, tensor in tensors_in(source).items() if key.startswith(mtp)}
    for result in ("out", "saved"):
        kept = {key: tensor for key, tensor in tensors_in(tmp_path / result).items() if key.startswith(mtp)}
        torch.testing.assert_close(kept, dense, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["glm4_moe", "qwen3_5"])
def test_a_quantized_model_is_saved_again_whole(kind, tmp_path):
    command("quantize", write_family(kind, tmp_path / "source"), tmp_path / "out", "--recipe", RECIPE)
    save_model(load_model(tmp_path / "out", device="cpu"), tmp_path / "again")
    torch.testing.assert_close(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "out"), rtol=0, atol=0)


@pytest.mark.parametrize("save", [save_model, lambda model, folder: model.save_pretrained(folder)])
def test_a_model_from_transformers_keeps_its_mtp_layers_too(save, tmp_path):
    source = write_family("glm4_moe", tmp_path / "source")
    save(quantize_model(AutoModelForCausalLM.from_pretrained(source), RECIPE), tmp_path / "out")
    assert_accounted_for(tensors_in(source), tensors_in(tmp_path / "out"))


def test_mtp_layers_in_a_file_of_their_own_and_a_file_that_is_not_the_models(tmp_path, caplog):
    source = write_family("qwen3_5", tmp_path / "source")
    whole = tensors_in(source)
    mtp = {key: tensor for key, tensor in whole.items() if key.startswith("mtp.")}
    change_tensors(source, lambda tensors: [tensors.pop(key) for key in mtp])
    save_file(mtp, source / "mtp.safetensors")
    save_file({"weight": torch.ones(2)}, source / "value_head.safetensors")
    command("quantize", source, tmp_path / "out")
    assert_accounted_for(whole, tensors_in(tmp_path / "out"))
    assert "The source's value_head.safetensors is no part of its model" in caplog.text


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "gpt_oss", "granitemoe", "nemotron_h"])
def test_skipped_experts_stay_as_they_were_published(kind, tmp_path):
    source = write_family(kind, tmp_path / "source")
    save_model(quantize_model(load_model(source, device="cpu"), RECIPE, skip=["experts"]), tmp_path / "out")
    of_experts = re.compile(r"\.experts\.|put_linear")
    ours, theirs = (
        {key: each for key, each in tensors_in(folder).items() if of_experts.search(key)}
        for folder in (tmp_path / "out", source)
    )
    assert theirs
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def drop_a_block(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "edit",
    [
        drop_a_block,
        lambda model: model.resize_token_embeddings(320),
        lambda model: setattr(model.config, "num_nextn_predict_layers", 0),
    ],
)
def test_mtp_layers_that_no_longer_fit_are_left_out_with_a_warning(edit, tmp_path, caplog):
    model = load_model(write_family("glm4_moe", tmp_path / "source"), device="cpu")
    edit(model)
    save_model(quantize_model(model, RECIPE), tmp_path / "out")
    assert "and its like are left out" in caplog.text and not config_of(tmp_path / "out")["num_nextn_predict_layers"]
    assert not [key for key in tensors_in(tmp_path / "out") if "layers.2" in key]
    assert_same_weights(load_model(tmp_path / "out", device="cpu"), model)


def test_a_tower_stays_when_tokens_are_added_or_only_the_decoder_is_quantized(tmp_path):
    source = write_family("qwen3_5", tmp_path / "source")
    model = load_model(source, device="cpu")
    model.resize_token_embeddings(320)
    quantize_model(model.model, RECIPE)
    save_model(model, tmp_path / "out")
    rest = {key: tensor for key, tensor in tensors_in(source).items() if key.startswith(("mtp.", "model.visual."))}
    assert_accounted_for(rest, result := tensors_in(tmp_path / "out"))
    assert "mtp.layers.0.mlp.up_proj.weight_packed" in result and RECIPE in (tmp_path / "out/README.md").read_text()
    assert_same_weights(load_model(tmp_path / "out", device="cpu"), model)


def test_a_source_that_has_changed_is_not_mixed_in(tmp_path):
    source = write_family("qwen3_5", tmp_path / "source")
    model = load_model(source, device="cpu", recipe=RECIPE)
    (source / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="parts of the model are only in its source"):
        save_model(model, tmp_path / "out")
    write_family("qwen3_5", source)
    with pytest.raises(CheckpointError, match="has changed since"):
        save_model(model, tmp_path / "out")


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "nemotron_h", "granitemoe", "qwen3_5"])
def test_calibration_takes_each_source_and_warns_of_no_lost_part(kind, tmp_path, caplog):
    source = write_family(kind, tmp_path / "source")
    options = "--calibration", "self", "--samples", 2, "--sample-length", 8, "--device", "cpu"
    report = as_json("quantize", source, tmp_path / "out", "--recipe", RECIPE, *options)
    assert "Loading this" not in caplog.text and "no place" not in caplog.text
    assert any("experts" in name for name in report["harm"]) == (kind != "qwen3_5")
    assert_accounted_for(tensors_in(source), tensors_in(tmp_path / "out"))
    dense = dequantize_model(load_model(source, device="cpu"))
    expected = quantize_model(dense, RECIPE, calibration="self", **FEW_SAMPLES)
    assert_same_weights(load_model(tmp_path / "out", device="cpu"), expected)


@pytest.mark.parametrize("options", [(), ("--calibration", "self", "--samples", 2, "--sample-length", 8)])
def test_a_quantized_source_is_never_decoded_whole(options, tmp_path, monkeypatch):
    """Decoded layers of at most two blocks are alive together: the one at hand, and the latest layer before it."""
    live, peak = Counter(), []
    read = SourceLayer.read_matrices

    def counted(layer, *arguments):
        matrices = read(layer, *arguments)
        block = layer.target.name.split(".")[2]
        live[block] += 1
        weakref.finalize(matrices[0].untyped_storage(), live.subtract, [block])
        peak.append(len(+live))
        return matrices

    monkeypatch.setattr(SourceLayer, "read_matrices", counted)
    source = write_family("deepseek_v3", tmp_path / "source", num_hidden_layers=4)
    command("quantize", source, tmp_path / "out", *options, "--device", "cpu")
    assert peak and max(peak) <= 2


def test_a_narrow_source_needs_a_recipe_or_a_format(tmp_path):
    command("quantize", write_family("llama", tmp_path / "source"), tmp_path / "int4")
    assert "is already quantized" in failure("quantize", tmp_path / "int4", tmp_path / "out")
    assert set(as_json("quantize", tmp_path / "int4", tmp_path / "out", "--recipe", "int3")["schemes"].values()) == {
        "int3"
    }
