"""`quantplug quantize`."""

import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save

from quantplug import QuantExperts, cli, dequantize_model, load_model
from tests import children
from tests.commands import as_json, command, failure
from tests.support import DATA, SMOLLM, assert_same_weights, save_tiny_llama, tiny_moe

MODELS = DATA / "models"


def on_cpu(folder, recipe=None):
    return load_model(folder, device="cpu", recipe=recipe)


def quantize(source, out, *options):
    return as_json("quantize", source, out, "--device", "cpu", *options)


@pytest.mark.parametrize(
    ("format", "recipe"),
    [("gptq", "int4-g64-sym"), ("bitblas", "int4-g64"), ("hqq", "int4-g64-hqq"), ("fbgemm_fp8", "fp8")],
)
def test_real_model_reloads_to_the_same_weights_and_answers(format, recipe, tmp_path):
    assert set(quantize(SMOLLM, tmp_path, "--format", format)["schemes"]) > {"model.layers.29.mlp.up_proj"}
    as_stored = {"device": "cpu", "kernel": "torch"}  # which repacks nothing
    assert_same_weights(load_model(tmp_path, **as_stored), load_model(SMOLLM, recipe=recipe, **as_stored))
    options = "--chat", "--prompt", "What is the capital of France?", "--temperature", 0, "--max-new-tokens", 8
    assert "Paris" in command("generate", tmp_path, *options)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("format", "recipe"),
    [
        ("gptq", "int3-g32+head"),
        ("bitblas", "int4-g32+embeddings"),
        ("hqq", "auto-18db-hqq+embeddings+head"),
        ("fbgemm_fp8", "fp8+embeddings"),
    ],
)
def test_shards_give_what_quantizing_in_memory_gives(format, recipe, tied, tmp_path):
    source = save_tiny_llama(tmp_path / "dense", shard_size="60KB", tie_word_embeddings=tied, attention_bias=True)
    quantize(source, tmp_path / "out", "--recipe", recipe, "--format", format)
    assert_same_weights(on_cpu(tmp_path / "out"), on_cpu(source, recipe))
    sizes = [sum(t.nbytes for t in load_file(shard).values()) for shard in (tmp_path / "out").glob("*.safetensors")]
    assert len(sizes) > 1 and max(sizes) <= max(shard.stat().st_size for shard in source.glob("*.safetensors"))
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert not as_json("inspect", tmp_path / "out")["faults"]


@pytest.mark.parametrize(
    ("kind", "recipe"), [("qwen3", "auto-19db"), ("mixtral", "int4-g32-sym"), ("llama4", "fp8"), ("llama4", "int4-g32")]
)
def test_experts(kind, recipe, tmp_path):
    tiny_moe(kind).save_pretrained(tmp_path / "dense")
    quantize(tmp_path / "dense", tmp_path / "out", "--recipe", recipe)
    model = on_cpu(tmp_path / "out")
    assert sum(isinstance(module, QuantExperts) for module in model.modules()) == 2
    assert_same_weights(model, on_cpu(tmp_path / "dense", recipe))
    assert not as_json("inspect", tmp_path / "out")["faults"]


def test_skip_adds_to_the_head_and_auto_leaves_dense_what_it_must(tmp_path, caplog):
    source = save_tiny_llama(tmp_path / "dense")
    written = quantize(source, tmp_path / "out", "--skip", "mlp", "--skip", "layers.0")
    assert written["schemes"] == {f"model.layers.1.self_attn.{name}_proj": "int4-g64-sym" for name in "qkvo"}
    assert "no layer" in failure("quantize", source, tmp_path / "none", "--recipe", "auto-80db")
    assert "stays dense" in caplog.text


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("bitblas_b4_g64_sym", ["gptq", "hqq", "bitblas"]),
        ("gptq_qwen3_moe_b4_g32_asym_actorder", ["gptq"]),
        ("fp8_llama4_experts", ["fbgemm_fp8"]),
    ],
)
def test_conversion_loses_nothing(name, formats, tmp_path):
    source = MODELS / name
    expected = dequantize_model(load_model(source, torch.float32, "cpu")).state_dict()
    for format in formats:
        quantize(source, source := tmp_path / format, "--format", format)
        torch.testing.assert_close(
            dequantize_model(load_model(source, torch.float32, "cpu")).state_dict(), expected, rtol=0, atol=0
        )
    if name.startswith("fp8"):  # the very tensors that transformers wrote
        assert save(load_file(source / "model.safetensors")) == save(load_file(MODELS / name / "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("hqq_b4_g64_axis1", "--format gptq", "float zero-points"),
        ("gptq_v1_b3_g32_asym_actorder", "--format hqq", "consecutive groups"),
        ("fp8_llama", "--format bitblas", "BitBLAS files cannot hold fp8"),
        ("bitblas_b4_g64_sym", "--format fbgemm_fp8", "cannot hold"),
        ("bitblas_b4_g64_sym", "", "name a format"),
        ("bitblas_b4_g64_sym", "--format gptq --skip mlp", "or a recipe to apply anew"),
        ("bitblas_b4_g64_sym", "--calibration self", "or a recipe to apply anew"),
        ("hqq_b4_g64_axis1", "--format gptq --calibration none", "float zero-points"),
        ("bitblas_b4_g64_sym", "--format awq", "the formats are"),
        (None, "--recipe int4+embeddings --format gptq", "save as bitblas or hqq"),
        (None, "--skip mpl", "matches no"),
    ],
)
def test_refusal_leaves_nothing(name, options, cause, tmp_path):
    source, parent = MODELS / name if name else save_tiny_llama(tmp_path / "dense"), tmp_path / "parent"
    assert cause in failure("quantize", source, parent / "out", *options.split())
    assert not list(parent.glob("*"))


def _quantize_until_killed(source, out, moment, number):
    def watch(event, arguments):
        if event in ("open", "os.rename") and ".draft" in str(arguments[0]) and str(arguments[0]).endswith(moment):
            os.kill(os.getpid(), number)

    sys.addaudithook(watch)
    sys.argv = ["quantplug", "quantize", str(source), str(out), "--device", "cpu"]
    cli.main()


@pytest.mark.parametrize(
    ("moment", "number"), [("/1", signal.SIGKILL), ("/out", signal.SIGKILL), ("/config.json", signal.SIGTERM)]
)
def test_kill_leaves_no_output(moment, number, tmp_path):
    """Among the shards, before the last file, and with all written but not yet published."""
    source, out = save_tiny_llama(tmp_path / "dense", shard_size="60KB"), tmp_path / "parent/out"
    process, _ = children.start(_quantize_until_killed, source, out, moment, number)
    process.join()
    assert process.exitcode in (-number, 128 + number)
    assert not out.exists() and len(list(out.parent.iterdir())) == (number == signal.SIGKILL)
    quantize(source, out)
    assert list(out.parent.iterdir()) == [out]


def test_second_copy_of_the_weights_is_left_out(tmp_path):
    source = save_tiny_llama(tmp_path / "dense")
    (source / "consolidated.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    command("quantize", source, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").glob("*.safetensors")] == ["model.safetensors"]
