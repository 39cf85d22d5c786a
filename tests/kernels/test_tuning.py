"""The tuning file, and `quantplug tune`."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig
from typer.testing import CliRunner

from quantplug import OptionError, QuantLinear, Scheme, cli, kernels
from quantplug.kernels.cuda import CudaKernel
from quantplug.kernels.cuda.gemm.columns import plan_columns
from quantplug.kernels.cuda.gemm.layout import Encoding, Shape
from quantplug.kernels.cuda.gemm.tile_choice import tiles_to_try, valid_tiles
from quantplug.kernels.cuda.gemm.tiles import MmaTile, WgmmaTile
from quantplug.kernels.cuda.gemm.tuning import save_tiles, tuned_tiles
from quantplug.tools.tune import LayerShape, layer_shapes
from tests.support import DATA, H100, assert_right, make_weight, tiny_llama

SHAPE = Shape(Encoding(4, 128, torch.float16, None, torch.bfloat16), 4096, 32)
MODEL = DATA / "models/bitblas_b4_g64_sym"


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_TUNING_FILE", str(tmp_path / "tuning.json"))
    return tmp_path / "tuning.json"


def test_file_of_version_1(file):
    file.write_bytes((DATA / "tuning_v1.json").read_bytes())
    expected = {1: MmaTile(1, 1, 16, 1, True), 64: WgmmaTile(64, 1, 1, 2, 1, 4, True), 4096: None}
    assert tuned_tiles(SHAPE, H100) == expected
    assert tuned_tiles(SHAPE, replace(H100, name="NVIDIA H200")) == tuned_tiles(replace(SHAPE, steps=31), H100) == {}


def test_entry_outlives_a_change_in_the_estimates():
    unlikely = next(tile for tile in valid_tiles(SHAPE, 64, H100) if tile not in tiles_to_try(SHAPE, 64, H100))
    save_tiles(SHAPE, H100, {64: unlikely})
    assert tuned_tiles(SHAPE, H100) == {64: unlikely}


def test_entry_outlives_a_change_in_the_built_in_choice():
    tall = replace(SHAPE, rows=34816, steps=40)
    released = {1: MmaTile(1, 1, 4, 7, True), 16: WgmmaTile(16, 3, 1, 1, 1, 4, False)}
    save_tiles(tall, H100, released)
    assert tuned_tiles(tall, H100) == released


def test_saving_keeps_other_entries():
    other = replace(SHAPE, rows=512)
    tiles = tiles_to_try(SHAPE, 64, H100)
    save_tiles(other, H100, {4096: None})
    save_tiles(SHAPE, H100, {64: tiles[1], 4096: None})
    save_tiles(SHAPE, H100, {64: tiles[2]})
    assert (tuned_tiles(SHAPE, H100), tuned_tiles(other, H100)) == ({64: tiles[2], 4096: None}, {4096: None})


@pytest.mark.parametrize("change", [{"split": 7}, {"tokens": "64; }"}, {"kernel": "other"}])
def test_entry_that_cannot_serve_is_ignored(file, change, caplog):
    save_tiles(SHAPE, H100, {64: tiles_to_try(SHAPE, 64, H100)[1]})
    content = json.loads(file.read_text())
    content["entries"][0]["tile"] |= change
    file.write_text(json.dumps(content))
    assert tuned_tiles(SHAPE, H100) == {} and "cannot serve" in caplog.text


@pytest.mark.parametrize("text", ['{"version": 1, "entr', '{"version": 2, "entries": []}', "[]"])
def test_unreadable_file_is_reported_and_never_overwritten(file, text, caplog):
    file.write_text(text)
    assert tuned_tiles(SHAPE, H100) == {} and str(file) in caplog.text
    with pytest.raises(OptionError, match="remove it"):
        save_tiles(SHAPE, H100, {4096: None})
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("ranks", "fused", "expected"),
    [
        (1, True, [(256, 128), (128, 128), (512, 128), (128, 256)]),
        (2, True, [(192, 128), (128, 64), (256, 128), (128, 128)]),
        (1, False, [(128, 128), (64, 128), (256, 128), (128, 256)]),
    ],
)
def test_shapes_of_a_checkpoint(ranks, fused, expected):
    shapes, dtype = layer_shapes(MODEL, None, ranks, fused)
    assert [(shape.rows, shape.columns) for shape in shapes] == expected
    assert {shape.scheme for shape in shapes} == {Scheme(4, 64, "symmetric")} and dtype == torch.float16


def test_shapes_of_a_model_whose_heads_vary_by_layer(tmp_path):
    heads = {"num_key_value_heads": 4, "head_dim": 32, "num_global_key_value_heads": 1, "global_head_dim": 96}
    AutoConfig.for_model("gemma4_text", num_hidden_layers=6, attention_k_eq_v=True, **heads).save_pretrained(tmp_path)
    shapes, _ = layer_shapes(tmp_path, None, 2, False)
    assert {64, 96} <= {shape.rows for shape in shapes}  # two of four heads, and a copy of the only one


def test_samples_fall_into_groups_as_the_real_layers_do():
    def plans(shape):
        return {
            (plan.granule, plan.needs_gather)
            for plan in map(plan_columns, shape.samples(torch.float16, torch.device("cpu")))
        }

    assert (
        plans(LayerShape(Scheme(4, 128), 16, 448, column_cuts=2))
        == {
            (plan.granule, plan.needs_gather)
            for plan in (plan_columns(make_weight(16, 896).slice_columns(at, at + 448)) for at in (0, 448))
        }
        != plans(LayerShape(Scheme(4, 128), 16, 448))
    )
    shapes, _ = layer_shapes(MODEL.with_name("gptq_v1_b3_g32_asym_actorder"), None, 1, True)
    assert all(plans(shape) == {(32, True)} for shape in shapes)


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--recipe", "int9"], "unknown recipe"), (["-tp", "3"], "does not divide")]
)
def test_command_fails_in_one_line(arguments, cause, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["quantplug", "tune", str(MODEL), *arguments])
    with pytest.raises(SystemExit, match=f"^error: .*{cause}[^\n]*$"):
        cli.main()


@pytest.mark.gpu
def test_later_starts_pick_up_what_tune_found(file, tmp_path):
    tiny_llama(hidden_size=1024, intermediate_size=1024, num_hidden_layers=1).config.save_pretrained(tmp_path)
    result = CliRunner().invoke(cli.app, ["tune", str(tmp_path), "--recipe", "int4-g128", "--max-batch", "10"])
    assert result.exit_code == 0 and "of 8 tiles beat" in result.output, (result.output, result.exception)
    weight = make_weight(1024, 1024, device="cuda")

    def restarted():
        CudaKernel._build_gemm.cache_clear()
        prepared = kernels.prepare(weight, torch.float16)
        return kernels.KERNELS[prepared.spec.kernel].gemm_for(prepared, 1)

    gemm = restarted()
    assert dict(zip((1, 4, 8, 16), gemm.tiles, strict=False)) == tuned_tiles(gemm.shape, gemm.gpu)
    unusual = tiles_to_try(gemm.shape, 1, gemm.gpu)[-1]
    save_tiles(gemm.shape, gemm.gpu, {1: unusual})
    assert restarted().tiles[0] == unusual
    x = torch.randn(1, 1024, dtype=torch.float16, device="cuda")
    assert_right(QuantLinear.from_weight(weight)(x), x, weight)
