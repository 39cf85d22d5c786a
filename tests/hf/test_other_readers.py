"""What we write, read by transformers' own code."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, CompressedTensorsConfig
from transformers.integrations import fbgemm_fp8
from transformers.quantizers.quantizer_fbgemm_fp8 import FbgemmFp8HfQuantizer

import quantplug
from quantplug.tools.quantize import Job, quantize_checkpoint
from tests.commands import as_json
from tests.families import FAMILIES, write_family
from tests.support import relative_error, tiny_llama, tiny_moe

CT = "compressed-tensors"
PLAIN, UNPACKED = "transformers with compressed-tensors", "transformers with CompressedTensorsConfig(dequantize=True)"
BNB = "transformers with bitsandbytes"
IDS = torch.arange(3, 60, 3)[None]


@pytest.fixture
def without_fbgemm(monkeypatch):
    """The loader asks for a GPU and for FBGEMM, which only its forward pass uses."""
    monkeypatch.setattr(FbgemmFp8HfQuantizer, "validate_environment", lambda *_, **__: None)
    monkeypatch.setattr(fbgemm_fp8, "get_quantize_fp8_per_row", lambda: None)


@pytest.mark.parametrize("writer", ["command", "save_model"])
@pytest.mark.parametrize(
    ("kind", "skip"), [("llama", "layers.0.mlp"), ("llama4", "o_proj"), ("llama4", "experts"), ("qwen3", "experts")]
)
def test_fp8_output_fills_every_parameter(kind, skip, writer, tmp_path, without_fbgemm):
    dense, out = (tiny_llama(attention_bias=True) if kind == "llama" else tiny_moe(kind)).bfloat16(), tmp_path / "out"
    if writer == "command":
        dense.save_pretrained(tmp_path / "dense")
        as_json("quantize", tmp_path / "dense", out, "--format", "fbgemm_fp8", "--skip", skip, "--device", "cpu")
    else:
        quantplug.save_model(quantplug.quantize_model(dense, "fp8", skip=[skip, "lm_head"]), out, "fbgemm_fp8")
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    stored = {key: tensor for shard in out.glob("*.safetensors") for key, tensor in load_file(shard).items()}
    scaled = {key for key in stored if f"{key}_scale" in stored}
    assert scaled == {key for key, tensor in theirs.state_dict().items() if tensor.dtype == torch.float8_e4m3fn}
    for key in [*scaled, *(f"{key}_scale" for key in scaled)]:
        assert torch.equal(theirs.state_dict()[key].float(), stored[key].float()), key


def outcome(folder, auto_class, expected, **options):
    """Return "right", "wrong" or the error. A tower is right if none of its parameters is missing."""
    try:
        model, report = auto_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
        with torch.no_grad():
            logits = model(IDS).logits
    except Exception as error:
        return repr(error)
    return "right" if relative_error(logits, expected) < 0.02 and not report["missing_keys"] else "wrong"


def assert_right_or_refused(folder, kind, promise):
    """Return the outcomes, by the promise that each way of opening the folder would keep."""
    with torch.no_grad():
        expected = quantplug.dequantize_model(quantplug.load_model(folder, torch.float32, "cpu"))(IDS).logits
    ways = {PLAIN: {}}
    if CT in (folder / "config.json").read_text():
        ways[UNPACKED] = {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    for auto_class in [AutoModelForCausalLM, *([AutoModelForImageTextToText] if FAMILIES[kind][1] else [])]:
        outcomes = {way: outcome(folder, auto_class, expected, **options) for way, options in ways.items()}
        assert "wrong" not in outcomes.values(), outcomes
        assert not promise or outcomes.get(promise, outcomes[PLAIN]) == "right", outcomes
    return outcomes


@pytest.mark.parametrize(
    ("kind", "recipe", "format", "skip", "promise"),
    [
        ("llama", "int4-g32-sym+head", CT, "", PLAIN),
        ("llama", "int4-g32", None, "", UNPACKED),
        ("llama", "int4-g32-sym+embeddings", None, "", UNPACKED),
        ("llama", "nvfp4", None, "", UNPACKED),
        ("llama", "fp8-weight-only", None, "", PLAIN),
        ("llama", "nf4+head", None, "", BNB),
        ("llama", "int4-g32-hqq", None, "", None),
        ("llama", "fp8+embeddings", "fbgemm_fp8", "", None),
        ("qwen3_moe", "int3-g32-sym", None, "", PLAIN),
        ("qwen3_moe", "mxfp4", None, "", UNPACKED),
        ("qwen3_moe", "fp8-block-weight-only", None, "", PLAIN),
        ("qwen3_moe", "nvfp4", None, "", None),
        ("qwen3_moe", "int4-g32", None, "", None),
        ("qwen3_moe", "int4-g32-sym", None, "experts", None),
        ("qwen3_moe", "nf4", None, "", None),
        ("qwen3_moe", "nf4", None, "experts", BNB),
        ("qwen3_moe", "fp8", "fbgemm_fp8", "", None),
        ("qwen3_5", "int4-g32-sym", CT, "", PLAIN),
        ("qwen3_5", "int4-g32+head", None, "", None),
        ("qwen3_5_moe", "int4-g32-sym", CT, "", PLAIN),
        ("qwen3_vl_moe", "int4-g32-sym", CT, "", None),
        ("gemma3", "int4-g32-sym", CT, "", PLAIN),
        ("gemma3", "nf4", None, "", BNB),
        ("gemma4", "int4-g32-sym", CT, "", None),
        ("gemma4", "int4-g32-sym", CT, "experts", PLAIN),
        ("gpt_oss", "nf4", None, "", None),
        ("gpt_oss", "int4-g32", "quantplug", "self_attn", None),
        ("gpt_oss", "mxfp4", None, "self_attn", "transformers"),
        ("deepseek_v3", "int4-g32-sym", CT, "", PLAIN),
        ("nemotron_h", "int4-g32-sym", CT, "", PLAIN),
        ("granitemoe", "int4-g32-sym", CT, "", None),
    ],
)
def test_a_file_is_right_in_transformers_if_promised_and_never_wrong(
    kind, recipe, format, skip, promise, tmp_path, without_fbgemm
):
    job = Job(recipe, format, skip.split())
    readers = quantize_checkpoint(write_family(kind, tmp_path / "source"), tmp_path / "out", job).card.written.readers
    assert [reader for reader in readers if reader != "stock vLLM"] == ([promise] if promise else [])
    assert_right_or_refused(tmp_path / "out", kind, promise)


@pytest.mark.parametrize(
    ("kind", "skip", "first", "second", "promise"),
    [
        ("gemma3", "layers.1", "int4-g32-sym", "int8-g32-sym", PLAIN),
        ("llama", "mlp", "int4-g32-sym", "int4-g32", None),
        ("qwen3_moe", "self_attn", "int4-g32-sym", "int8-g32-sym", PLAIN),
        ("qwen3_moe", "o_proj", "int8-g32-sym", "int4-g32-sym", PLAIN),
        ("qwen3_moe", "layers.1", "int4-g32-sym", "int8-g32-sym", None),
    ],
)
def test_layers_of_several_schemes(kind, skip, first, second, promise, tmp_path):
    model = quantplug.load_model(write_family(kind, tmp_path / "source"), device="cpu")
    quantplug.quantize_model(model, first, skip=[skip])
    quantplug.save_model(quantplug.quantize_model(model, second), tmp_path / "out")
    assert (PLAIN in (tmp_path / "out/README.md").read_text()) == bool(promise)
    assert_right_or_refused(tmp_path / "out", kind, promise)


def test_the_refusal_says_what_to_use(tmp_path):
    quantize_checkpoint(write_family("qwen3_moe", tmp_path / "source"), tmp_path / "out", Job("nvfp4"))
    assert "Use quantplug. transformers would" in assert_right_or_refused(tmp_path / "out", "qwen3_moe", None)[PLAIN]
