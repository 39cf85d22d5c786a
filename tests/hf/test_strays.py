"""Each tensor of a checkpoint is used, or known to be unneeded, or the load fails by name."""

import json
import re
import shutil
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantplug import CheckpointError, load_model
from quantplug.tools.inspect import inspect_checkpoint
from tests.arrangements import FP8, arranged
from tests.checkpoints import change_tensors
from tests.engines import logits_of
from tests.support import DATA, changed_fixture, writers_fixture

CPU = torch.device("cpu")
FIXTURES = sorted(folder for kind in ("models", "models2") for folder in (DATA / kind).iterdir() if folder.is_dir())
CHANGES_EACH = 2
IDS = list(range(3, 40, 3))
NAMES = ("weight", "weight_scale", "weight_scale_inv", "scales", "qweight", "bias", "smooth", "lora_A.weight")


def logits_or_refusal(folder):
    """`inspect` must find a fault just if the load is refused."""
    faults = inspect_checkpoint(folder, CPU).faults
    try:
        logits = logits_of(load_model(folder, torch.float32, "cpu"), IDS)
    except CheckpointError as error:
        assert faults and "shard absent" not in str(error), error
        return error
    assert not faults
    return logits


# Each change returns whether the checkpoint must then be refused, or None if it may be either refused or right.
def drop(tensors, random):
    del tensors[random.choice(sorted(tensors))]


def rename(tensors, random):
    key = random.choice(sorted(tensors))
    module = key.rpartition(".")[0]
    free = [
        name
        for name in (f"{key}_2x", f"{module}_old.weight", f"{module}.{random.choice(NAMES)}")
        if name not in tensors
    ]
    tensors[random.choice(free)] = tensors.pop(key)


def rename_module(tensors, random):
    module = random.choice(sorted(tensors)).rpartition(".")[0]
    for key in [key for key in tensors if key.startswith(f"{module}.")]:
        tensors[key.replace(module, f"{module}_x")] = tensors.pop(key)
    return True


def add(tensors, random):
    """A table of scales in a layer, which nothing may drop."""
    module = random.choice(sorted(key for key in tensors if ".layers." in key)).rpartition(".")[0]
    name = random.choice([name for name in NAMES[1:] if f"{module}.{name}" not in tensors])
    tensors[f"{module}.{name}"] = torch.full((3, 5), 2.0)
    return True


def as_codes(tensors, random):
    key = random.choice(sorted(key for key, t in tensors.items() if t.is_floating_point() and t.itemsize > 1))
    if key.endswith((".weight", ".bias")):
        tensors[key] = tensors[key].to(random.choice([FP8, torch.float8_e5m2, torch.int8, torch.int32]))
        return True
    return False


def restack(tensors, random):
    """Stack the experts that are modules."""
    found = {}
    for key in sorted(tensors):
        if match := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)\.(.+)", key):
            layer, expert, projection, name = match.groups()
            found.setdefault((layer, projection), {}).setdefault(int(expert), {})[name] = tensors.pop(key)
    arrangement = random.choice(["stacked", "parameters"])
    for (layer, projection), experts in found.items():
        tensors |= arranged(layer, projection, [experts[n] for n in range(len(experts))], arrangement)
    return False


def restack_and_damage(tensors, random):
    restack(tensors, random)
    return random.choice([drop, rename, add])(tensors, random)


@pytest.mark.parametrize("source", FIXTURES, ids=lambda folder: folder.name)
def test_a_changed_checkpoint_is_right_or_refused(source, tmp_path):
    expected = logits_of(load_model(source, torch.float32, "cpu"), IDS)
    changes = Random(source.name).sample([drop, rename, rename_module, add, as_codes], CHANGES_EACH)
    if "moe" in source.name:
        changes += [restack, restack_and_damage, restack_and_damage]
    for number, change in enumerate(changes):
        folder = shutil.copytree(
            source, tmp_path / str(number), ignore=shutil.ignore_patterns("token*", "*.index.json")
        )
        (file,) = folder.glob("*.safetensors")
        tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
        is_refused = change(tensors, Random(f"{source.name} {number}"))
        save_file(tensors, file)
        result = logits_or_refusal(folder)
        what = change.__name__, tensors.keys() ^ load_file(source / file.name).keys(), result
        assert is_refused in (None, isinstance(result, CheckpointError)), what
        assert isinstance(result, CheckpointError) or torch.equal(result, expected), what


@pytest.mark.parametrize(
    ("key", "settings", "is_unneeded"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", {}, True),
        ("model.layers.0.mlp.up_proj.input_scale", {}, True),
        ("mtp.fc.weight", {}, True),
        ("model.layers.1.enorm.weight", {"num_nextn_predict_layers": 1}, True),
        ("model.layers.1.input_layernorm.weight", {}, False),
        ("model.layers.0.self_attn.v_norm.weight", {}, False),
        ("model.embedding_multiplier", {}, False),
        ("lm_head.bias", {}, False),
    ],
)
def test_only_what_is_known_to_be_unneeded_is_left_out(key, settings, is_unneeded, tmp_path):
    folder = changed_fixture("fp8_block", tmp_path / "model", tensors=lambda t: t.update({key: torch.ones(8)}))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    result = logits_or_refusal(folder)
    if is_unneeded:
        assert torch.equal(result, logits_or_refusal(writers_fixture("fp8_block")[0]))
    else:
        assert f"{key} has no place" in str(result)


@pytest.mark.parametrize("table", ["quant_map", "nested_absmax", "nested_quant_map"])
def test_inspect_misses_no_table_of_nf4(table, tmp_path):
    key = f"model.layers.0.mlp.up_proj.weight.{table}"
    folder = changed_fixture("bnb_nf4_double", tmp_path / "model", tensors=lambda tensors: tensors.pop(key))
    assert f"'weight.{table}' is missing" in str(logits_or_refusal(folder))


def test_a_shard_is_blamed_only_if_the_index_lists_what_is_not_there(tmp_path):
    folder = changed_fixture("fp8_block", tmp_path / "model")
    files = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    change_tensors(folder, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    assert "is missing, which a layer of a fp8 file has; found ['weight']" in str(logits_or_refusal(folder))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(CheckpointError, match=r"lists '.*up_proj.weight_scale_inv' .* Is a shard absent"):
        load_model(folder)
    assert "Is a shard absent?" in inspect_checkpoint(folder, CPU).faults[-1]


@pytest.mark.parametrize(
    ("quantization", "scales", "fault"),
    [
        ({"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}, (), None),
        (
            {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "block_size_out": 32, "block_size_in": 64},
            (2, 2),
            None,
        ),
        ({"qformat_weight": "fp8_e4m3"}, (2, 2), "contradicts"),
        ({"qformat_weight": "int3"}, (), "qformat_weight"),
    ],
)
def test_mistrals_own_layout_is_inspected_but_not_loaded(quantization, scales, fault, tmp_path):
    own = {"weight": torch.ones(64, 128).to(FP8), "qscale_weight": torch.ones(scales), "qscale_act": torch.ones(())}
    tensors = {f"layers.0.attention.wq.{name}": tensor for name, tensor in own.items()}
    save_file(tensors | {"output.weight": torch.ones(16, 128)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps({"dim": 128, "quantization": quantization}))
    report = inspect_checkpoint(tmp_path, CPU)
    if fault:
        assert fault in report.faults[0]
    else:
        assert not report.faults and report.format == "fp8"
        layers = {layer.name: (layer.shape, layer.kernel) for layer in report.layers}
        assert layers == {"layers.0.attention.wq": ((64, 128), "torch"), "output": ((16, 128), None)}
    with pytest.raises(CheckpointError, match="Mistral's own layout"):
        load_model(tmp_path)
