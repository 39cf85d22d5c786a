"""Static scales of activations and of the KV cache, as they go from a source to a result."""

import json

import pytest
import torch

from quantplug import load_model, save_model
from quantplug.formats import format_of
from quantplug.scheme import NVFP4
from quantplug.tools.quantize import Job, quantize_checkpoint
from tests.checkpoints import change_tensors
from tests.families import tensors_in
from tests.support import assert_same_weights, changed_fixture, save_tiny_llama, writers_fixture

CT = "compressed-tensors"
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}
each_way = pytest.mark.parametrize(
    "convert",
    [
        lambda source, out, format: quantize_checkpoint(source, out, Job(format=format)),
        lambda source, out, format: save_model(load_model(source, device="cpu"), out, format),
    ],
    ids=["command", "save_model"],
)


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def input_scales(folder):
    return {key: tensor for key, tensor in tensors_in(folder).items() if ".input_" in key and "scale" in key}


@each_way
@pytest.mark.parametrize("name", ["ct_nvfp4", "ct_mxfp4", "ct_fp8_tensor_static", "ct_fp8_block"])
def test_activations_stay_as_their_writer_described_them(name, convert, tmp_path, caplog):
    source = writers_fixture(name)[0]
    convert(source, tmp_path / "out", CT)
    torch.testing.assert_close(input_scales(tmp_path / "out"), input_scales(source), rtol=0, atol=0)
    ours, theirs = (quantization_config(each)["config_groups"]["group_0"] for each in (tmp_path / "out", source))
    for key in ("num_bits", "type", "strategy", "group_size", "dynamic", "symmetric"):
        assert ours["input_activations"].get(key) == theirs["input_activations"][key], key
    assert "cannot hold" not in caplog.text


def modelopt_file(folder, global_scale):
    def set_scales(tensors):
        tensors |= {key: torch.tensor(global_scale) for key in tensors if key.endswith("weight_scale_2")}

    return changed_fixture("modelopt_nvfp4", folder, tensors=set_scales)


def test_modelopts_input_scales_become_divisors(tmp_path):
    source = modelopt_file(tmp_path / "source", 2.0**-10)
    save_model(load_model(source, device="cpu"), tmp_path / "out")
    expected = {
        key.replace("input_", "input_global_"): 1 / each.reshape(1) for key, each in input_scales(source).items()
    }
    assert expected and format_of(quantization_config(tmp_path / "out")).config.matched_activations == (NVFP4,)
    torch.testing.assert_close(input_scales(tmp_path / "out"), expected, rtol=0, atol=0)


def test_a_global_scale_with_no_exact_reciprocal_is_saved(tmp_path, caplog):
    inexact = next(scale for scale in torch.linspace(1e-3, 2e-3, 99) if scale.reciprocal().reciprocal() != scale)
    model = load_model(modelopt_file(tmp_path / "source", inexact.item()), device="cpu")
    save_model(model, tmp_path / "out")
    assert_same_weights(load_model(tmp_path / "out", device="cpu"), model)
    assert "cannot hold the rounding of activations beside nvfp4" in caplog.text


@each_way
def test_another_format_names_what_it_loses(convert, tmp_path, caplog):
    convert(writers_fixture("ct_fp8_tensor_static")[0], tmp_path / "out", "quantplug")
    assert "static scales of activations, such as model.layers.0.mlp.down_proj.input_scale" in caplog.text


@each_way
@pytest.mark.parametrize("format", [CT, "quantplug"])
@pytest.mark.parametrize("leaf", ["{}_scale", "{}_proj.output_scale", "{0}_proj.{0}_scale"])
def test_cache_scales_survive(leaf, format, convert, tmp_path, caplog):
    values = {"k": torch.tensor([0.5]), "v": torch.tensor([0.25])}
    scales = {f"model.layers.0.self_attn.{leaf.format(side)}": value for side, value in values.items()}
    source = changed_fixture(
        "ct_fp8_tensor_static",
        tmp_path / "source",
        lambda config: config.update(kv_cache_scheme=FP8_CACHE),
        lambda tensors: tensors.update(scales),
    )
    convert(source, tmp_path / "out", format)
    kept = tensors_in(tmp_path / "out")
    assert {side: kept[f"model.layers.0.self_attn.{side}_scale"] for side in "kv"} == values
    assert quantization_config(tmp_path / "out").get("kv_cache_scheme") == (FP8_CACHE if format == CT else None)
    assert ("the request for an FP8 KV cache" in caplog.text) == (format != CT)


def test_a_new_recipe_keeps_the_caches_scales_and_names_the_others(tmp_path, caplog):
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor([0.5])}
    source = changed_fixture("ct_fp8_tensor_static", tmp_path / "source", tensors=lambda tensors: tensors.update(scale))
    quantize_checkpoint(source, tmp_path / "out", Job("int4-g32-sym"))
    assert scale.items() <= tensors_in(tmp_path / "out").items() and not input_scales(tmp_path / "out")
    assert "static scales of activations" in caplog.text


def test_a_dense_source_keeps_its_caches_scales(tmp_path):
    scale = {"model.layers.0.self_attn.k_scale": torch.tensor([0.5])}
    source = change_tensors(save_tiny_llama(tmp_path / "source"), lambda tensors: tensors.update(scale))
    quantize_checkpoint(source, tmp_path / "out", Job())
    save_model(load_model(source, device="cpu", recipe="int4-g64"), tmp_path / "saved")
    assert all(scale.items() <= tensors_in(tmp_path / result).items() for result in ("out", "saved"))
