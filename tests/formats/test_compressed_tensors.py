"""Against the compressed-tensors package: it reads what we write, and we read what it packs."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import quantplug
from quantplug import CheckpointError, decode, encode, quantize
from quantplug.formats import describe, format_of
from quantplug.packing import as_words, pack
from quantplug.weight import concat_rows
from tests.commands import command
from tests.engines import logits_of
from tests.support import make_weight, relative_error, tiny_llama, tiny_moe

FORMAT = "compressed-tensors"
RECIPES = [
    *(f"int{bits}-g32{kind}" for bits in range(2, 9) for kind in ("", "-sym")),
    *("int8", "int4-sym", "int4-g128-sym-a8", "int3-g64-a8", "fp8", "fp8-weight-only", "fp8-block", "nvfp4", "mxfp4"),
]


def their_side(config):
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    return BaseCompressor.get_value_from_registry(scheme.format), scheme


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_package_reads_our_layers_and_we_read_its(recipe):
    weight = quantize(torch.randn(200, 256, dtype=torch.bfloat16) / 50, recipe)
    tensors, config = encode(weight, FORMAT)
    compressor, scheme = their_side(config)
    theirs = compressor.decompress(dict(tensors), scheme)
    assert torch.equal(theirs["weight"], weight.dequantize().to(theirs["weight"].dtype))
    for stored in (tensors, compressor.compress(theirs, scheme)) if weight.scheme.bits < 8 else (tensors,):
        again = decode(stored, config)
        assert again.scheme == weight.scheme and torch.equal(again.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("recipe", "second"), [("int4-g64", None), ("int4-g32-sym-a8", "int8-g32-sym"), ("nvfp4", "mxfp4")]
)
def test_transformers_opens_our_models(recipe, second, tmp_path):
    model, ids = tiny_llama().bfloat16(), list(range(3, 60, 3))
    quantplug.quantize_model(model, recipe, skip=["lm_head", "o_proj", "layers.1.mlp"])
    quantplug.quantize_model(model, second or recipe, skip=["lm_head", "layers.1.mlp"])
    quantplug.save_model(model, tmp_path / "model", FORMAT)
    options = {} if second else {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    expected = logits_of(quantplug.dequantize_model(model), ids)
    assert relative_error(logits_of(theirs, ids), expected) <= 0.02  # it rounds twice. The dense model is 0.2 away


@given(
    st.integers(1, 40), st.integers(1, 9), st.integers(2, 8), st.sampled_from([None, 32]), st.booleans(), st.booleans()
)
def test_integers_of_any_shape_return(rows, runs, bits, group, symmetric, shuffled):
    weight = make_weight(rows, 32 * runs, bits, group, "symmetric" if symmetric else "integer", shuffled=shuffled)
    assert torch.equal(decode(*encode(weight, FORMAT)).dequantize(), weight.dequantize())


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_words_of_older_writers_hold_whole_codes(bits):
    def padded(fields):
        runs = torch.nn.functional.pad(fields, (0, -fields.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
        return as_words(pack(runs, bits), torch.int32).flatten(1)

    weight = make_weight(64, 128, bits, 32)
    tensors, config = encode(weight, FORMAT)
    tensors |= {"weight_packed": padded(weight.unpack_codes()), "weight_zero_point": padded(weight.zeros.T).T}
    assert torch.equal(decode(tensors, config).dequantize(), weight.dequantize())


def test_codes_and_zero_points_as_signed_bytes():
    weight = make_weight(24, 128, 4, 32)
    signed = {"weight": weight.unpack_codes().char() - 8, "weight_zero_point": weight.zeros.char() - 8}
    tensors = signed | {"weight_scale": weight.scales, "weight_g_idx": torch.full((128,), -1).int()}
    assert torch.equal(decode(tensors, encode(weight, FORMAT)[1]).dequantize(), weight.dequantize())


def test_ignore_outranks_a_name_a_name_a_regex_and_a_regex_a_class():
    targets = {2: ["Linear"], 3: ["re:.*mlp"], 4: ["layers.0.mlp.up", "layers.1.mlp.up"]}
    groups = {f"g{bits}": {"targets": own, "weights": {"num_bits": bits}} for bits, own in targets.items()}
    fmt = format_of({"quant_method": FORMAT, "config_groups": groups, "ignore": [r"re:layers\.1\."]})
    schemes = map(fmt.scheme_for, ("layers.0.q", "layers.0.mlp.down", "layers.0.mlp.up", "layers.1.mlp.up", "lm_head"))
    assert [scheme and scheme.bits for scheme in schemes] == [2, 3, 4, None, None]


def test_stock_vllm_is_told_only_of_fp8_activations_that_it_has_a_kernel_for():
    for recipe, is_told in {
        "int4-g128-sym-a8": True,
        "fp8-block": True,
        "int4-g128-a8": False,
        "nvfp4-a8": False,
    }.items():
        config = describe({"": (weight := quantize(torch.randn(128, 128), recipe))}, FORMAT)
        assert bool(config["config_groups"]["group_0"]["input_activations"]) == is_told
        assert format_of(config).scheme_for("layer") == weight.scheme


def test_what_a_file_would_change_is_refused():
    nvfp4, blocks = (quantize(torch.randn(256, 128), recipe) for recipe in ("nvfp4", "fp8-block"))
    inexact = next(scale for scale in torch.linspace(1, 2, 99) if scale.reciprocal().reciprocal() != scale)
    for weight, message in (
        (replace(nvfp4, row_scale=inexact.repeat(256)), "global scale"),
        (concat_rows([nvfp4, replace(nvfp4, row_scale=2 * nvfp4.row_scale)]), "global scale"),
        (blocks.slice_rows(64, 256), "blocks that were cut short"),
        (nvfp4.slice_columns(8, 128), "cannot hold"),
        (quantize(torch.randn(8, 64), "int4-g32-hqq"), "cannot hold"),
    ):
        with pytest.raises(CheckpointError, match=message):
            encode(weight, FORMAT)


def test_nvfp4_layers_share_a_global_scale_unless_it_would_spoil_them(caplog):
    dense = torch.randn(32, 64)
    assert len({quantize(dense * size, "nvfp4").row_scale[0].item() for size in (0.003, 0.02, 4)}) == 1
    for size in (1e-6, 1e4):
        assert ((quantize(dense * size, "nvfp4").dequantize() / size - dense).norm() / dense.norm()) < 0.11
    assert "unusual NVFP4 global scale" in caplog.text


@pytest.mark.parametrize(
    ("options", "format", "readers"),
    [
        (["--recipe", "int4-g64-sym"], "gptq", "quantplug; stock vLLM."),
        (["--recipe", "int4-g64-sym", "--skip", "k_proj"], "gptq", "quantplug alone."),
        (["--recipe", "int4-g64"], FORMAT, "quantplug; stock vLLM."),
        (["--recipe", "fp8"], FORMAT, "quantplug; stock vLLM; transformers with compressed-tensors."),
        (["--recipe", "int4-g48-a8"], FORMAT, "quantplug alone."),
        (["--recipe", "nf4", "--skip", "experts"], "bitsandbytes", "quantplug; transformers with bitsandbytes."),
    ],
)
def test_quantize_says_who_can_open_the_result(options, format, readers, tmp_path):
    tiny_moe().bfloat16().save_pretrained(tmp_path / "dense")
    output = command("quantize", tmp_path / "dense", tmp_path / "out", *options, "--device", "cpu")
    assert f" as {format}: " in output and f"It opens in {readers}" in output
    assert quantplug.load_model(tmp_path / "out", device="cpu").model.layers[0].mlp.experts.num_experts == 4
