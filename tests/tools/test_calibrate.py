"""`quantplug quantize --calibration` and `--size`."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantplug import load_model, quantize_model
from quantplug.hf import calibration
from quantplug.hf.calibration import sequential
from tests.checkpoints import change_tensors
from tests.commands import as_json, command, failure
from tests.families import tensors_in
from tests.support import assert_same_weights, save_tiny_llama, tiny_moe

TEXT = Path(__file__).parents[2] / "LICENSE"
SMALL = {"max_position_embeddings": 16, "hidden_size": 64, "intermediate_size": 128}
ON_CPU = "--device", "cpu"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    return save_tiny_llama(tmp_path_factory.mktemp("dense"), torch.bfloat16, **SMALL)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("kind", "recipe"), [("llama", "int4-g32-sym+head"), ("qwen3", "int3-g32"), ("llama", "nvfp4+rotate+head")]
)
def test_the_command_writes_what_quantize_model_gives(kind, recipe, source, tmp_path):
    if kind == "qwen3":
        tiny_moe(num_hidden_layers=1, **SMALL).save_pretrained(source := tmp_path / "dense")
    text = TEXT if kind == "llama" else "self"
    report = as_json("quantize", source, tmp_path / "out", "--recipe", recipe, "--calibration", text, *ON_CPU)
    expected = quantize_model(load_model(source, device="cpu"), recipe, calibration=text, kernel="torch")
    assert_same_weights(load_model(tmp_path / "out", device="cpu", kernel="torch"), expected)
    harm = list(report["harm"].values())
    assert len(harm) == (14 if kind == "llama" else 5) and harm == sorted(harm, reverse=True) and harm[-1] > 0


def test_a_size_is_filled_and_its_bits_go_where_they_matter(tmp_path):
    source = save_tiny_llama(tmp_path / "dense", max_position_embeddings=16)
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"] *= 0.01  # so that this MLP hardly matters
    save_file(tensors, source / "model.safetensors")
    report = as_json("quantize", source, tmp_path / "out", "--size", "0.41MB", *ON_CPU)
    schemes = report["schemes"]
    assert "stock vLLM" in report["readers"]
    assert 370_000 < sum(map(len, contents(tmp_path / "out").values())) <= 410_000
    bits = {name.removeprefix("model.layers."): int(scheme[3]) for name, scheme in schemes.items()}
    assert bits["1.mlp.up_proj"] == bits["1.mlp.gate_proj"] == bits["1.mlp.down_proj"] == 2 < bits["0.mlp.up_proj"]
    assert all(len({bits[f"{layer}.self_attn.{part}_proj"] for part in "qkv"}) == 1 for layer in (0, 1))


@pytest.mark.parametrize("is_there", [False, True])
def test_a_run_that_was_cut_off_resumes_to_the_same_bytes(is_there, source, tmp_path):
    def run(out, *options, stop_after=None):
        """How many inputs it calibrates."""

        def counted(*arguments):
            if spy.call_count == stop_after:
                raise KeyboardInterrupt
            return original(*arguments)

        original = sequential.quantize_calibrated
        with mock.patch.object(sequential, "quantize_calibrated", side_effect=counted) as spy:
            command(
                "quantize", source, out, "--calibration", "self", *options, *ON_CPU, status=130 if stop_after else 0
            )
        return spy.call_count

    whole, out = tmp_path / "whole", tmp_path / "out"
    if is_there:
        out.mkdir()
    assert run(whole) == 8
    run(out, stop_after=6)
    assert not (out / "config.json").exists()
    assert run(out, "--seed", 1, stop_after=6) == 6  # other settings take nothing over
    with mock.patch.object(calibration, "write_samples", side_effect=AssertionError):
        assert run(out) == 4
    assert (out / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert contents(out).keys() == contents(whole).keys() and sorted(tmp_path.iterdir()) == [out, whole]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--calibration absent.txt", "No such file or folder: absent.txt"),
        ("--calibration /dev/null", "holds no text"),
        ("--size 10kB", r"10,000 bytes cannot be met: with 2 bits, the model takes \d+,\d+"),
        ("--size 4.5", "is no size"),
        ("--size 1GB --recipe fp8", "needs a recipe such as"),
        ("--size 1GB --format fbgemm_fp8", "needs a recipe such as"),
        ("--size 1GB --recipe auto", "needs a recipe such as"),
        ("--calibration self --recipe int4-g32-hqq --format gptq", "float zero-points"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(options, cause, source, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "write_samples", None)
    assert re.search(cause, failure("quantize", source, tmp_path / "out", *options.split(), *ON_CPU))
    assert not list(tmp_path.iterdir())


def test_a_bad_folder_is_refused_before_the_long_work(source, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "write_samples", None)
    (tmp_path / "file").touch()
    assert str(tmp_path / "file") in failure("quantize", source, tmp_path / "file/out", "--calibration", "self")


def test_the_output_names_the_better_way_the_worst_layers_and_the_size_on_disk(source, tmp_path):
    assert "--calibration self" in command("quantize", source, tmp_path / "plain", *ON_CPU)
    assert "--calibration" not in command("quantize", tmp_path / "plain", tmp_path / "other", "--format", "bitblas")
    output = command("quantize", source, tmp_path / "out", "--calibration", TEXT, *ON_CPU)
    assert "--calibration" not in output and len(re.findall(r"model\.layers\.\S+ +[0-9.]+%", output)) == 5
    report = as_json("eval", tmp_path / "out", "--text", TEXT, "--max-tokens", 32, "--reference", source, *ON_CPU)
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (source, tmp_path / "out")]
    assert [result["disk_bytes"] for result in report["results"]] == sizes


def zero_a_kept_tensor(source, resume):
    path = max(resume.glob("*.pt"), key=lambda path: path.stat().st_size)
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 512] = bytes(512)
    path.write_bytes(content)


def truncate_every_step(source, resume):
    for path in resume.glob("*.pt"):
        path.write_bytes(path.read_bytes()[:100])


def change_the_source_unseen(source, resume):
    before = (source / "model.safetensors").stat()
    change_tensors(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].neg_())
    os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (source / "model.safetensors").stat().st_size == before.st_size


@pytest.mark.parametrize("spoil", [zero_a_kept_tensor, truncate_every_step, change_the_source_unseen])
def test_what_is_damaged_or_stale_is_computed_again(spoil, tmp_path):
    source = change_tensors(save_tiny_llama(tmp_path / "dense", **SMALL), lambda _: None)
    options = "--calibration", "self", *ON_CPU
    with mock.patch("quantplug.tools.quantize.write_result", side_effect=KeyboardInterrupt):
        command("quantize", source, tmp_path / "out", *options, status=130)
    spoil(source, tmp_path / ".out.resume")
    for out in ("out", "afresh"):
        command("quantize", source, tmp_path / out, *options)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "afresh"), rtol=0, atol=0)


def test_a_rotation_is_calibrated_unless_that_is_refused(source, tmp_path):
    options = "--recipe", "int4-g32+rotate", *ON_CPU
    assert as_json("quantize", source, tmp_path / "out", *options)["harm"]
    assert_same_weights(
        *(load_model(*each) for each in ((tmp_path / "out", None, "cpu"), (source, None, "cpu", options[1])))
    )
    assert not as_json("quantize", source, tmp_path / "plain", *options, "--calibration", "none")["harm"]


def test_the_samples_have_the_shape_that_is_asked_for(source, tmp_path):
    with mock.patch.object(calibration, "calibrate", side_effect=calibration.calibrate) as spy:
        command("quantize", source, tmp_path / "out", "--calibration", TEXT, "--samples", 3, "--sample-length", 9)
    assert spy.call_args.args[2].shape == (3, 9)
    assert "only to a calibration" in failure("quantize", source, tmp_path / "other", "--samples", 3)
