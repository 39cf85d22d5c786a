"""Programs that follow a release's docs keep working, and what it stored still opens. See dev/pin_release.py."""

import inspect
import json
from pkgutil import resolve_name

import pin_release
import pytest
import torch
from pin_release import IDS, RECIPES
from safetensors.torch import load_file

import quantplug
from tests.support import DATA

RELEASES = sorted((DATA / "released").iterdir())
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)

# What the README, docs/ and examples/ of a release show, under `quantplug`. Nothing else is promised.
# `_` is an argument that they show only by position, `=` marks an optional one, and those after `*` go by keyword.
BITBLAS_ARGUMENTS = "weight_bits=, group_size=, desc_act=, is_sym=, quant_method=, lm_head_quantized=, *, interleaved="
DOCUMENTED_CALLS = {
    "load_model": "path_or_hub_id, dtype=, device=, recipe=, *, kernel=, activations=, revision=, token=",
    "quantize_model": "model, recipe=, skip=, *, device=, kernel=, calibration=, seed=",
    "dequantize_model": "model",
    "save_model": "model, folder, format=, tokenizer=",
    "hf.register": "_=, _=",
    "hf.unregister": "",
    "cli.main": "",
    # Weights.
    "quantize": "_, _",
    "encode": "_, _",
    "decode": "_, _, *, module=",
    "decode_experts": "_, _",
    "Scheme": "bits, group_size=, zero_point=",
    "Scheme.of_fp8": "_",
    "Scheme.group_count": "self, _",
    "QuantWeight": "_, _, _, _",
    "QuantWeight.dequantize": "self, _=",
    "QuantWeight.slice_columns": "self, _, _",
    # Layers.
    "QuantLinear.from_weight": "weight, bias=, dtype=, *, device=, kernel=, activations=",
    "QuantLinear.forward": "self, x",
    "QuantLinear.dequantize": "self",
    "QuantEmbedding.from_weight": "weight, *, dtype=, device=, kernel=",
    "QuantEmbedding.forward": "self, ids",
    "QuantExperts.from_weights": "gate_up_proj, down_proj, *, activation=, dtype=, device=, kernel=, activations=",
    "QuantExperts.forward": "self, x, expert_ids, weights",
    # A new format.
    "register_format": "_",
    "Format": "_",
    "Format.from_config": "_",
    "Format.describe": "_, _",
    "Format.stored_tensors": "self",
    "Format.decode": "self, _, module=",
    "Format.encode": "self, _",
    "formats.CheckpointConfig": "_, _, _, *, skipped=",
    "formats.LayerSettings": "_",
    "formats.StoredTensor": "_, _, output_axis",
    "formats.require": "_, _, _",
    "formats.Keys.whole": "self, _",
    "formats.Keys.names": "self, _",
    "formats.Keys.invalid": "self, _, _, _",
    # In the user's own server.
    "methods.BitBLASConfig": BITBLAS_ARGUMENTS,
    "methods.GPTQBitBLASConfig": BITBLAS_ARGUMENTS,
    "methods.GPTQTorchConfig": (
        "weight_bits=, group_size=, desc_act=, is_sym=, lm_head_quantized=, dynamic=, *, checkpoint_format="
    ),
    "methods.HQQConfig": "weight_bits=, group_size=, skip_modules=",
    "methods.FbgemmFp8Config": "ignore_list=, input_scale_ub=",
    "methods.BitBLASConfig.get_config_filenames": "",
}
for kind in ("BitBLAS", "GPTQTorch", "HQQ", "FbgemmFp8"):
    DOCUMENTED_CALLS |= {
        f"methods.{kind}Config.from_config": "_",
        f"methods.{kind}Config.linear_method": "self",
        f"methods.{kind}LinearMethod": "_",
        f"methods.{kind}LinearMethod.create_weights": "self, _, _, _, _, _, _",
        f"methods.{kind}LinearMethod.process_weights_after_loading": "self, _",
        f"methods.{kind}LinearMethod.apply": "self, _, _, _=",
    }
DOCUMENTED_ATTRIBUTES = {
    "ZeroPoint": ["SYMMETRIC"],
    "Scheme": ["group_size"],
    "QuantWeight": ["scheme", "codes", "scales", "row_group", "column_group"],
    "QuantLinear": ["weight"],
    "Format": ["marker_name", "default_recipe"],
    "Kernel": ["rejects", "prepare", "restore", "matmul"],
    "formats.CheckpointConfig": ["default"],
    "formats.LayerSettings": ["scheme"],
    "methods.BitBLASLinearMethod": ["ENABLE_TUNING", "OPT_FEATURES"],
}


def each_stored(names):
    """Return the pairs of a release and a name for which it stored files. Earlier releases wrote fewer formats."""
    found = [(release, name) for release in RELEASES for name in names if (release / f"{name}.pt").exists()]
    return [pytest.param(release, name, id=f"{release.name}-{name}") for release, name in found]


def assert_logits(model, release, name):
    torch.testing.assert_close(model(IDS).logits, load_file(release / "logits.safetensors")[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", DOCUMENTED_CALLS)
def test_documented_call_is_taken(name):
    signature = inspect.signature(resolve_name(f"quantplug.{name}"))
    positional, _, keywords = (part.replace(",", " ").split() for part in DOCUMENTED_CALLS[name].partition("*"))
    signature.bind(*(argument for argument in positional if not argument.endswith("=")))

    # Each argument is passed with its own name for a value, to see which parameter receives it.
    positional = [argument.rstrip("=") for argument in positional]
    keywords = [argument.rstrip("=") for argument in keywords]
    received = signature.bind(*positional, **{keyword: keyword for keyword in keywords}).arguments
    for argument in {*positional, *keywords} - {"_", "self"}:
        assert received.get(argument) == argument
        assert signature.parameters[argument].kind is not inspect.Parameter.POSITIONAL_ONLY


@pytest.mark.parametrize("name", DOCUMENTED_ATTRIBUTES)
def test_documented_attributes_exist(name):
    cls = resolve_name(f"quantplug.{name}")
    assert set(DOCUMENTED_ATTRIBUTES[name]) <= {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}


def test_documented_base_classes_stay():
    assert issubclass(quantplug.CheckpointError, ValueError)
    assert issubclass(quantplug.KernelError, RuntimeError)
    assert issubclass(quantplug.QuantLinear, torch.nn.Linear)


@releases
def test_every_flag_means_what_it_meant(release):
    present = pin_release.command_interface()
    released = json.loads((release / "commands.json").read_text())
    for flag, old in released.items():
        assert set(old.pop("choices")) <= set(present[flag].pop("choices")) and present[flag] == old, flag
    commands = {flag.split()[0] for flag in released}
    assert not [f for f in present.keys() - released.keys() if f.split()[0] in commands and not present[f]["default"]]


@pytest.mark.parametrize(("release", "format"), each_stored(RECIPES))
def test_checkpoint_loads_and_survives_a_round_trip(release, format, tmp_path):
    model = quantplug.load_model(release / format, device="cpu")
    assert_logits(model, release, format)
    quantplug.save_model(model, tmp_path, format)
    assert_logits(quantplug.load_model(tmp_path, device="cpu"), release, format)


@releases
def test_state_dict_loads_and_survives_a_round_trip(release):
    model = pin_release.mixed_moe()
    model.load_state_dict(load_file(release / "state_dict.safetensors"))
    assert_logits(model, release, "mixed")
    other = pin_release.mixed_moe()  # with other random weights
    other.load_state_dict(model.state_dict())
    assert_logits(other, release, "mixed")


@pytest.mark.parametrize(("release", "name"), each_stored([*RECIPES, "mixed"]))
def test_pickled_model_runs_saves_and_turns_dense(release, name, tmp_path):
    model = torch.load(release / f"{name}.pt", weights_only=False)
    assert_logits(model, release, name)
    if name in RECIPES:
        model.save_pretrained(tmp_path)
        assert_logits(quantplug.load_model(tmp_path, device="cpu"), release, name)
    assert_logits(quantplug.dequantize_model(model), release, name)
