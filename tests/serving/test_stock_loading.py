"""What we write, loaded by vLLM's own model classes: with our methods, and with stock's wherever we promise that."""

import architectures
import pytest
import stock_loading
import torch
from local_server import HAS_GPU

from quantplug import CheckpointError, dequantize_model, load_model
from quantplug.tools.quantize import Job, quantize_checkpoint
from tests import children
from tests.families import FAMILIES, build_family, save_as_published, write_family
from tests.support import tiny_moe

pytestmark = pytest.mark.skipif(HAS_GPU, reason="its GPU is only described")

CT = "compressed-tensors"
WITH_NO_MTP = ("qwen3_vl_moe", "gemma3", "gemma4", "gpt_oss", "qwen3_moe", "nemotron_h", "granitemoe", "llama")
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 128}


def write_twin(kind, folder, twin, sizes):
    """Write the dense model that `load_model` takes the folder for."""
    loaded = dequantize_model(load_model(folder, torch.float32, "cpu"))
    whole = build_family(kind, **sizes)
    state = loaded.state_dict()
    if type(whole) is not type(loaded):
        state = {key.replace("model.", "model.language_model.", 1): tensor for key, tensor in state.items()}
    assert not whole.load_state_dict(state, strict=False).unexpected_keys
    save_as_published(whole, twin)


def differences(kind, job, sizes, folder):
    """Return the format, and by reader the first weight that is not `load_model`'s. Unpromised, stock must fail."""
    torch.manual_seed(0)
    written = quantize_checkpoint(write_family(kind, folder / "source", **sizes), folder / "out", job).card.written
    write_twin(kind, folder / "out", folder / "twin", sizes)
    options = {"dtype": "bfloat16", "language_model_only": True}
    twin = dict(architectures.load(folder / "twin", 0, 1, **options).named_parameters())
    ours = architectures.load(folder / "out", 0, 1, quantization="quantplug", **options)
    found = {"quantplug": architectures.first_difference(architectures.held_weights(ours), twin)}
    if "stock vLLM" in written.readers:
        found["stock"] = architectures.first_difference(stock_loading.held_weights(folder / "out", twin), twin)
    else:
        with pytest.raises((ValueError, AssertionError, KeyError, NotImplementedError, AttributeError)):
            stock_loading.held_weights(folder / "out", twin)
    return written.format, found


def assert_opens(kind, job, format, in_stock, tmp_path, sizes=()):
    found = children.call(differences, kind, job, dict(sizes), tmp_path, log=tmp_path / "log")
    assert found == (format, dict.fromkeys(["quantplug", "stock"] if in_stock else ["quantplug"]))


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_with_no_option(kind, tmp_path):
    assert_opens(kind, Job(), "gptq" if kind in WITH_NO_MTP else CT, kind != "gpt_oss", tmp_path)


@pytest.mark.parametrize(
    ("kind", "recipe", "skip", "format", "in_stock"),
    [
        ("qwen3_5_moe", "int4-g32", "", CT, True),
        ("qwen3_5", "int4-g32+head", "", CT, True),
        ("glm4_moe", "int4-g32-sym+embeddings", "", "hqq", False),
        ("gemma4", "int4-g32-sym", "experts", CT, True),
        ("granitemoe", "int4-g32-sym", "experts", CT, True),
        ("nemotron_h", "nvfp4", "", CT, True),
        ("deepseek_v3", "fp8", "", CT, True),
        ("gpt_oss", "mxfp4", "self_attn", "mxfp4", True),
        ("qwen3_moe", "int4-g32-sym", "experts", CT, True),
        ("qwen3_moe", "int3-g32+head", "", CT, True),
        ("qwen3_moe", "int8-g32", "", "gptq", False),
        ("qwen3_moe", "fp8-weight-only", "", "fbgemm_fp8", False),
        ("qwen3_moe", "fp8-block", "", CT, False),
        ("qwen3_moe", "int4-g128-sym-a8", "", CT, False),
        ("llama", "mxfp4", "", CT, True),
        ("llama", "int4-g32-sym+embeddings", "", CT, True),
        ("llama", "int4-g32+embeddings", "", "hqq", False),
    ],
)
def test_the_default_format_is_one_that_stock_opens_if_any_is(kind, recipe, skip, format, in_stock, tmp_path):
    assert_opens(kind, Job(recipe, skip=skip.split()), format, in_stock, tmp_path)


@pytest.mark.parametrize("recipe", ["fp8-block", "int4-g128-sym-a8"])
def test_schemes_that_need_round_sizes(recipe, tmp_path):
    assert_opens("qwen3_moe", Job(recipe), CT, True, tmp_path, WIDE)


def test_zero_points_that_stock_would_misplace_are_not_written(tmp_path):
    source = write_family("qwen3_5", tmp_path / "source", linear_num_value_heads=4)
    with pytest.raises(CheckpointError, match=r"in_proj_[ab]: its 4 zero-points fill no whole words"):
        quantize_checkpoint(source, tmp_path / "out", Job("int4-g32", CT))
    assert quantize_checkpoint(source, tmp_path / "out", Job("int4-g32")).card.written.readers == []


@pytest.mark.parametrize(
    ("kind", "recipe", "refused", "default"),
    [
        ("llama4", "int4-g32-sym", "gptq", CT),
        ("llama4", "int4-g32", CT, "quantplug"),
        ("gpt_oss", "nvfp4", CT, "quantplug"),
    ],
)
def test_no_file_is_written_that_a_class_of_stocks_would_misread(kind, recipe, refused, default, tmp_path):
    tiny_moe(kind).save_pretrained(source := tmp_path / "source")
    with pytest.raises(CheckpointError, match="stock vLLM would"):
        quantize_checkpoint(source, tmp_path / "out", Job(recipe, refused))
    assert quantize_checkpoint(source, tmp_path / "out", Job(recipe)).card.written.format == default


def test_a_tied_embedding_is_not_promised(tmp_path):
    source = write_family("llama", tmp_path / "source", tie_word_embeddings=True)
    written = quantize_checkpoint(source, tmp_path / "out", Job("int4-g32-sym+embeddings", CT)).card.written
    assert "stock vLLM" not in written.readers
