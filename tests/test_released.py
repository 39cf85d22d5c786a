"""Programs written for a release keep working, and what it stored still opens. See dev/pin_release.py."""

import functools
import json
from dataclasses import asdict, replace

import pin_release
import pytest
import torch
from pin_release import IDS, RECIPES
from safetensors.torch import load_file

import quantplug
from quantplug import Scheme
from tests.support import DATA

RELEASES = sorted((DATA / "released").iterdir())
releases = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def each_stored(names):
    """Earlier releases wrote fewer formats."""
    found = [(release, name) for release in RELEASES for name in names if (release / f"{name}.pt").exists()]
    return [pytest.param(release, name, id=f"{release.name}-{name}") for release, name in found]


def assert_logits(model, release, name):
    torch.testing.assert_close(model(IDS).logits, load_file(release / "logits.safetensors")[name], atol=1e-4, rtol=0)


def test_scheme_is_called_as_it_was():
    fp8 = Scheme(8, None, "symmetric", True, 30.0)
    assert fp8 == Scheme(bits=8, group_size=None, zero_point="symmetric", fp8=True, activation_limit=30)
    assert (fp8.fp8, fp8.activation_limit, str(fp8)) == (True, 30, "fp8") and fp8 == Scheme.of_fp8(30)
    assert replace(fp8, activation_limit=5) == Scheme.of_fp8(5)
    assert replace(fp8, activation_limit=None) == Scheme.of_fp8(None) == Scheme(8, None, "symmetric", True)
    assert replace(Scheme.of_fp8(None), fp8=False) == Scheme(8, zero_point="symmetric")
    plain = Scheme(4)
    assert (plain.group_size, plain.zero_point, plain.fp8, plain.activation_limit) == (None, "integer", False, None)
    assert replace(plain, bits=3, group_size=32) == Scheme(3, 32, "integer", False, None)
    assert all(Scheme(**json.loads(json.dumps(asdict(scheme)))) == scheme for scheme in (fp8, plain))
    for wrong in (functools.partial(Scheme, 8, 32, "symmetric", True), functools.partial(Scheme, 4, fp8=True)):
        with pytest.raises(ValueError, match="FP8 has 8 bits"):
            wrong()
    for wrong in (functools.partial(Scheme, 4, activation_limit=3), functools.partial(replace, fp8, fp8=False)):
        with pytest.raises(ValueError, match="activation limit"):
            wrong()


@releases
def test_every_flag_means_what_it_meant(release):
    present, released = pin_release.command_interface(), json.loads((release / "commands.json").read_text())
    for flag, old in released.items():
        assert set(old.pop("choices")) <= set(present[flag].pop("choices")) and present[flag] == old, flag
    commands = {flag.split()[0] for flag in released}
    assert not [f for f in present.keys() - released.keys() if f.split()[0] in commands and not present[f]["default"]]


@pytest.mark.parametrize(("release", "format"), each_stored(RECIPES))
def test_checkpoint_loads_and_is_written_again_as_it_was(release, format, tmp_path):
    model = quantplug.load_model(release / format, device="cpu")
    assert_logits(model, release, format)
    quantplug.save_model(model, tmp_path, format)
    old, new = (load_file(folder / "model.safetensors") for folder in (release / format, tmp_path))
    torch.testing.assert_close(new, old, rtol=0, atol=0)
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in (release / format).iterdir()}


@releases
def test_state_dict_loads_and_is_written_again_as_it_was(release):
    model, state = pin_release.mixed_moe(), load_file(release / "state_dict.safetensors")
    model.load_state_dict(state)
    assert_logits(model, release, "mixed")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(("release", "name"), each_stored([*RECIPES, "mixed"]))
def test_pickled_model_runs_saves_and_turns_dense(release, name, tmp_path):
    model = torch.load(release / f"{name}.pt", weights_only=False)
    assert_logits(model, release, name)
    if name in RECIPES:
        model.save_pretrained(tmp_path)
        assert_logits(quantplug.load_model(tmp_path, device="cpu"), release, name)
    assert_logits(quantplug.dequantize_model(model), release, name)
