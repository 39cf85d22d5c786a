"""Models in formats that quantplug does not read."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantplug import CheckpointError, formats, load_model
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import INDEX_FILE, SINGLE_FILE
from quantplug.tools.inspect import inspect_checkpoint
from tests.commands import as_json, failure
from tests.hub import running_hub
from tests.support import save_tiny_llama

MLX = {"group_size": 64, "bits": 4, "mode": "affine"}
# The keys that a format adds to config.json, or None for no config.json. Then its weight files, and the advice.
CASES = {
    "gguf": (None, ["tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"], "GGUF format.*llama.cpp"),
    "gguf in subfolders": (None, ["Q8_0/tiny-00001-of-00002.gguf"], "GGUF format"),
    "gguf with a config": ({}, ["tiny.GGUF"], "GGUF format"),
    "mlx": ({"quantization": MLX, "quantization_config": MLX}, [SINGLE_FILE], "MLX format.*mlx-lm"),
    "early mlx": ({"quantization": MLX}, [SINGLE_FILE], "MLX format"),
    "mlx with a stale index": ({"quantization": MLX}, ["model-1.safetensors", INDEX_FILE], "MLX format"),
    "exl2": (
        {"quantization_config": {"quant_method": "exl2", "bits": 4.25}},
        ["output.safetensors"],
        "EXL2.*ExLlamaV2",
    ),
    "exl3": ({"quantization_config": {"quant_method": "exl3", "bits": 4}}, [SINGLE_FILE], "EXL3.*ExLlamaV3"),
    "torchao": ({"quantization_config": {"quant_method": "torchao"}}, ["pytorch_model.bin"], "torchao format.*vLLM"),
    "pickle": ({}, ["pytorch_model-00001-of-00002.bin", "onnx/model.onnx"], "pickle format.*save_pretrained"),
    "onnx": ({}, ["onnx/model.onnx"], "ONNX format.*ONNX Runtime"),
    "openvino": ({}, ["openvino_model.xml", "openvino_model.bin"], "OpenVINO format"),
    "any other": ({"quantization_config": {"quant_method": "aqlm"}}, [SINGLE_FILE], "'aqlm'.*the dense model"),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


def write_model(folder, config, files):
    save_tiny_llama(folder)
    content = json.loads((folder / "config.json").read_text())
    weights = (folder / SINGLE_FILE).read_bytes()
    (folder / SINGLE_FILE).unlink()
    (folder / "config.json").unlink()
    if config is not None:
        (folder / "config.json").write_text(json.dumps(content | config))
    index = json.dumps({"weight_map": {"lm_head.weight": "gone.safetensors"}}).encode()
    for name in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(index if name == INDEX_FILE else weights)
    return folder


def assert_refused(model, message, out):
    with pytest.raises(CheckpointError, match=message):
        load_model(model)
    assert re.search(message, failure("quantize", model, out))
    try:
        found = inspect_checkpoint(model, torch.device("cpu")).faults[0]
    except CheckpointError as error:
        found = str(error)
    assert re.search(message, found)


@pytest.mark.parametrize("case", CASES)
def test_a_folder_or_a_repository_is_refused_by_name_before_any_download(case, hub, tmp_path):
    config, files, message = CASES[case]
    folder = write_model(tmp_path / "model", config, files)
    assert_refused(folder, message, tmp_path / "out")
    assert_refused(hub.publish("maker/tiny", folder), message, tmp_path / "out")
    assert not hub.downloaded & (set(files) - {INDEX_FILE})


def test_a_weight_file_is_refused_without_asking_the_hub(hub, tmp_path):
    (tmp_path / "tiny.gguf").write_bytes(b"GGUF")
    for name in (tmp_path / "tiny.gguf", "maker/tiny/tiny-Q4_0.gguf", "maker/tiny-GGUF:Q4_K_M"):
        assert_refused(name, "GGUF format", tmp_path / "out")
    assert not hub.requests


def test_an_early_exl2_file_is_known_by_its_tensors(tmp_path):
    folder = save_tiny_llama(tmp_path / "model")
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / SINGLE_FILE).items()}
    layer = "model.layers.0.mlp.up_proj"
    del tensors[f"{layer}.weight"]
    tensors |= {f"{layer}.{name}": torch.zeros(8, dtype=torch.int32) for name in ("q_weight", "q_invperm")}
    save_file(tensors, folder / SINGLE_FILE)
    assert_refused(folder, "EXL2 format", tmp_path / "out")


def test_exports_beside_safetensors_change_nothing(hub, tmp_path):
    folder = write_model(tmp_path / "model.gguf", {}, [SINGLE_FILE, "tiny.gguf", "pytorch_model.bin", "onnx/a.onnx"])
    for model in (folder, hub.publish("maker/tiny", folder)):
        assert as_json("inspect", model)["format"] == "dense"


def test_a_format_that_a_user_registers_is_not_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(formats.FORMATS, "exl3", type("Exl3", (formats.Format,), {"name": "exl3"}))
    folder = write_model(tmp_path / "model", *CASES["exl3"][:2])
    assert ModelFiles(folder).fetch_configs() == folder
