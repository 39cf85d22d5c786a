"""The HQQ format against the `hqq` package itself. test_codecs.py decodes its stored fixtures."""

import pytest
import torch
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear
from hypothesis import assume, given
from hypothesis import strategies as st

from quantplug import CheckpointError, Scheme, decode, encode, packing, quantize
from quantplug.formats import format_of
from quantplug.logs import log_once
from tests.support import fixture_names, make_weight, read_fixture


def written_by_package(rows, columns, bits, group_size, axis, dtype=torch.float16, **options):
    settings = BaseQuantizeConfig(bits, group_size, axis=axis)
    config = {"quant_method": "hqq", "quant_config": settings}
    settings["weight_quant_params"] |= options
    layer = HQQLinear(torch.nn.Linear(columns, rows, bias=False), settings, compute_dtype=dtype, device="cpu")
    return layer.state_dict(), config, layer.dequantize()


@given(
    st.sampled_from([8, 24, 64]),
    st.sampled_from([24, 64, 80]),
    st.sampled_from([1, 1.58, 2, 3, 4, 5, 6, 8]),
    st.sampled_from([None, 8, 16, 64]),
    st.sampled_from([0, 1]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_any_setting_decodes_to_the_packages_bits(rows, columns, bits, group_size, axis, dtype):
    assume(rows * columns % (8 * (group_size or 1)) == 0)
    tensors, config, expected = written_by_package(rows, columns, bits, group_size, axis, dtype)
    assert torch.equal(decode(tensors, config).dequantize(), expected)


def test_chunks_that_cut_through_slabs(monkeypatch):
    monkeypatch.setitem(packing.row_chunks.__kwdefaults__, "values", 500)
    tensors, config, expected = written_by_package(64, 80, 3, 16, 1)
    assert torch.equal(decode(tensors, config).dequantize(), expected)


def test_one_scale_for_the_whole_layer():
    tensors, config, expected = written_by_package(16, 64, 4, 64, 1, channel_wise=False)
    assert torch.equal(decode(tensors, config).dequantize(), expected)


def test_axis_0_stays_packed_or_warns(caplog):
    log_once.cache_clear()
    assert decode(*written_by_package(64, 80, 4, 16, 0)[:2]).scales.shape == (4, 80) and not caplog.text
    assert decode(*written_by_package(24, 80, 4, 16, 0)[:2]).scales.shape == (3, 80) and "2x the memory" in caplog.text


@pytest.mark.parametrize("name", [name for name in fixture_names("hqq") if "viewfloat" not in name])
def test_encode_gives_the_writers_bytes(name):
    tensors, config, module, _ = read_fixture(name)
    encoded, _ = encode(decode(tensors, config, module), "hqq")
    assert encoded.keys() == tensors.keys() - {"bias"}
    for key in encoded.keys() - {"round_zero"}:  # how the writer started its search
        assert encoded[key].dtype == tensors[key].dtype and torch.equal(encoded[key], tensors[key]), key


@pytest.mark.parametrize("recipe", ["int3-g32-hqq", "int4-hqq", "int2-g16", "int8-g64-sym"])
def test_package_reads_what_we_write(recipe):
    weight = quantize(torch.randn(24, 128).half(), recipe)
    layer = HQQLinear(None, None, compute_dtype=torch.float16, device="cpu")
    layer.load_state_dict(encode(weight, "hqq")[0])
    assert torch.equal(layer.dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("weight", "cause"),
    [
        (make_weight(16, 128, bits=7), "not 7"),
        (make_weight(16, 192), "whole, consecutive groups"),
        (make_weight(16, 256, shuffled=True), "whole, consecutive groups"),
        (make_weight(3, 128), "cannot pack"),
    ],
)
def test_encode_refuses_what_it_would_lose(weight, cause):
    with pytest.raises(CheckpointError, match=cause):
        encode(weight, "hqq")


def test_tags_and_skipped_modules():
    stored_as = format_of(read_fixture("hqq/b4_g32_axis1_viewfloat_pertag")[1] | {"skip_modules": ["layers.1"]})
    assert stored_as.scheme_for("model.layers.10.self_attn.q_proj") == Scheme(8, 64, "float")
    assert stored_as.scheme_for("model.layers.1.self_attn.q_proj") is None
    assert stored_as.scheme_for("model.layers.0.self_attn.k_proj") is None


def test_config_as_people_save_it():
    config = read_fixture("hqq/b4_g64_axis1")[1]
    untidy = {"quant_method": "HQQ", "quant_config": {"weight_quant_params": {"nbits": "4", "group_size": 64.0}}}
    assert format_of(untidy | {"skip_modules": None, "extra": 1}).config == format_of(config).config


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("zero", None, "'zero' is missing"),
        ("nbits", None, "'nbits' is missing"),
        ("shape", torch.tensor([1 << 40, 1 << 20]), "contradicts the layer's own 'shape'"),
        ("shape", torch.tensor([-64, -128]), "not valid for an HQQ layer"),
        ("group_size", torch.tensor(0), "does not divide"),
        ("group_size", torch.tensor(torch.nan), "does not divide"),
        ("group_size", torch.tensor(32), "contradicts"),
        ("axis", torch.tensor(0), "contradicts"),
        ("nbits", torch.tensor(2), "'packing' contradicts"),
        ("packing", torch.tensor(list(b"__import__('os')"), dtype=torch.uint8), "'packing' contradicts"),
        ("W_q", torch.zeros(64, 64, dtype=torch.float16), "'W_q' is torch.float16"),
        ("scale", torch.full((128, 1), torch.inf), "NaN or infinite"),
        ("quant_zero", torch.tensor(1), "quantize again"),
    ],
)
def test_damage_is_named(name, value, cause):
    tensors, config, module, _ = read_fixture("hqq/b4_g64_axis1")
    damaged = {key: tensor for key, tensor in (tensors | {name: value}).items() if tensor is not None}
    with pytest.raises(CheckpointError, match=f"{module}: .*{cause}"):
        decode(damaged, config, module)
