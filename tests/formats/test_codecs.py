"""Each format against its writers' own bytes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import CheckpointError, OptionError, ZeroPoint, decode, encode
from quantplug.formats import format_of
from quantplug.logs import log_once
from tests.support import fixture_names, make_weight, read_fixture


def assert_same(weight, expected):
    assert torch.equal(weight.dequantize().float(), expected.float())


@pytest.mark.parametrize("name", fixture_names("bitblas") + fixture_names("gptq") + fixture_names("hqq"))
def test_fixture_decodes_to_the_writers_bits(name):
    tensors, config, module, expected = read_fixture(name)
    weight = decode(tensors, config, module)
    assert_same(weight, expected)
    assert weight.scheme.symmetric == ("_sym" in name or "lm_head" in name)


@pytest.mark.parametrize(("name", "cause"), [("gen1_b4_g32_asym_tiled", "tiled"), ("gen2_b1_g32_asym", "1-bit")])
def test_fixture_is_refused(name, cause):
    tensors, config, module, _ = read_fixture(f"bitblas/refuse/{name}")
    with pytest.raises(CheckpointError, match=f"{module}: .*{cause}"):
        decode(tensors, config, module)


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in fixture_names("bitblas") if "floatzeros" not in name),
        *(name for name in fixture_names("gptq") if "/v1" not in name and "int8" not in name and "embed" not in name),
        *("gptq/v1_b4_g128_sym", "gptq/v1_b8_gall_sym", "gptq/v1_b3_g32_asym_zero0"),
        "gptq/v1_autogptq_b3_g64_sym_actorder",
    ],
)
def test_encode_gives_the_writers_bytes(name):
    tensors, config, module, _ = read_fixture(name)
    encoded = format_of(config | {"meta": None}).encode(decode(tensors, config, module))
    for key, tensor in tensors.items():
        if key != "bias" and tensor.numel():
            assert torch.equal(encoded.get(key, encoded.get("zeros")), tensor), key


@given(st.data(), st.sampled_from(["bitblas", "gptq"]), st.sampled_from([torch.float16, torch.bfloat16]))
def test_round_trip(data, format, dtype):
    bits = data.draw(st.sampled_from([2, 4, 8]) if format == "bitblas" else st.integers(2, 8))
    ragged = format == "gptq" and bits not in (5, 6, 7)
    rows, columns = (data.draw(st.integers(1, 99) if ragged else st.sampled_from([64, 192])) for _ in range(2))
    group, zero = data.draw(st.sampled_from([None, 16, 64])), data.draw(st.sampled_from(["symmetric", "integer"]))
    shuffled = format == "gptq" and data.draw(st.booleans())
    weight = make_weight(rows, columns, bits, group, zero, dtype=dtype, shuffled=shuffled)
    decoded = decode(*encode(weight, format))
    assert decoded.scheme == weight.scheme
    assert_same(decoded, weight.dequantize())


@pytest.mark.parametrize(
    ("format", "weight", "cause"),
    [
        ("bitblas", make_weight(16, 192), "whole, consecutive groups"),
        ("bitblas", make_weight(16, 256, shuffled=True), "whole, consecutive groups"),
        ("bitblas", make_weight(10, 128), "multiples of 16"),
        ("bitblas", make_weight(16, 128, bits=3), "1, 2, 4 or 8 bits"),
        ("bitblas", make_weight(16, 128, bits=1), "1-bit"),
        ("gptq", make_weight(16, 128, zero="float"), "float zero-points"),
        ("gptq", make_weight(16, 128, bits=5), "multiples of 32"),
        ("gptq", make_weight(16, 256).slice_columns(64, 192), "cut short"),
    ],
)
def test_encode_refuses_what_it_would_lose(format, weight, cause):
    with pytest.raises(CheckpointError, match=cause):
        encode(weight, format)


@pytest.mark.parametrize(("format", "cause"), [("awq", "only reads awq files"), ("aqw", "unknown format 'aqw'")])
def test_encode_refuses_a_format_that_is_not_written(format, cause):
    with pytest.raises(OptionError, match=f"{cause}; the formats are gptq, hqq, fbgemm_fp8, bitblas"):
        encode(make_weight(16, 128), format)


class TestZerosModes:
    @pytest.fixture(autouse=True)
    def layer(self):
        self.tensors, self.config, _, _ = read_fixture("bitblas/gen1_b4_g32_asym_floatzeros")
        self.codes = decode(self.tensors, self.config).unpack_codes().float().unflatten(1, (-1, 32))
        self.tensors["zeros"] = self.tensors["zeros"] + 0.25

    def check(self, mode, formula):
        scales, zeros = (self.tensors[name].float()[..., None] for name in ("scales", "zeros"))
        weight = decode(self.tensors, self.config | {"zeros_mode": mode})
        assert weight.scheme.zero_point is ZeroPoint.FLOAT
        torch.testing.assert_close(weight.dequantize(torch.float32), formula(scales, zeros).flatten(1))

    def test_original(self):
        self.check("original", lambda scales, zeros: scales * (self.codes - zeros))

    def test_rescale_with_scales_of_zero(self):
        self.tensors["zeros"] *= self.tensors["scales"]
        self.tensors["scales"][:2, 0] = self.tensors["zeros"][0, 0] = 0
        self.check("rescale", lambda scales, zeros: scales * self.codes - zeros)

    @pytest.mark.parametrize(("mode", "cause"), [(None, "set 'zeros_mode'"), ("quantized", "contradicts zeros_mode")])
    def test_no_guess(self, mode, cause):
        with pytest.raises(CheckpointError, match=cause):
            decode(self.tensors, self.config | {"zeros_mode": mode})


def test_bitblas_file_cast_after_it_was_written():
    tensors, config, _, _ = read_fixture("bitblas/gen1_b4_g32_asym")
    original = decode(tensors, config)
    tensors["scales"] = tensors["scales"].bfloat16()
    expected = replace(original, scales=tensors["scales"]).dequantize()
    assert_same(decode(tensors, config | {"interleaved": True}), expected)


def test_v2_zero_points_labelled_v1(caplog):
    tensors, config, _, expected = read_fixture("gptq/v2_b2_g32_sym")
    log_once.cache_clear()
    assert_same(decode(tensors, config | {"format": "gptq"}), expected)
    assert "labelled v1" in caplog.text


def test_rules_in_the_wrong_order_yield_to_the_shapes():
    tensors, config, module, expected = read_fixture("gptq/v1_old_dynamic_b8_under_b4_asym")
    config["dynamic"] = {".*": {"bits": 2}} | config["dynamic"]
    assert_same(decode(tensors, config, module), expected)
    assert_same(decode(tensors, config), expected)


def without(name):
    return lambda tensors, config: tensors.pop(name)


def with_value(name, value):
    return lambda tensors, config: tensors[name].view(-1)[:1].fill_(value)


def configured(**keys):
    return lambda tensors, config: config.update(keys)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("gptq/v1_b4_g128_sym", without("qzeros"), "'qzeros' is missing"),
        ("gptq/v2_b3_g128_asym_actorder", without("g_idx"), "'g_idx' is missing"),
        ("gptq/v1_b4_g128_sym", with_value("g_idx", 99), "'g_idx' runs from"),
        ("gptq/v1_b4_g128_sym", with_value("g_idx", -1), "'g_idx' runs from"),
        ("gptq/v1_b4_g128_sym", lambda tensors, _: tensors["g_idx"].zero_(), "contradict"),
        ("gptq/v1_b4_g128_sym", with_value("scales", torch.inf), "NaN or infinite"),
        ("gptq/v1_b4_g128_sym", configured(bits=8), "contradict"),
        ("gptq/v1_b4_g128_sym", configured(group_size=32), "contradict"),
        ("gptq/v1_b4_g128_sym", configured(format="gptq_v2"), "must all be 8"),
        ("gptq/v1_b4_g128_sym", configured(format="bitblas"), "GPTQ tensor"),
        ("gptq/v1_b4_g128_sym", configured(meta={"quantizer": ["gptqmodel:new"]}), "version"),
        ("gptq/v1_old_b3_g128_sym", configured(meta=None), "must all be 4"),
        ("gptq/p_b5_g64_sym", configured(format="gptq_v2"), "no 5-bit form"),
        ("bitblas/gen1_b4_g32_asym", without("zeros"), "'zeros' is missing"),
        ("bitblas/gen1_b4_g32_asym", lambda t, config: (t.pop("zeros"), config.pop("sym")), "'zeros' is missing"),
        ("bitblas/gen1_b4_g32_asym", with_value("scales", torch.nan), "NaN or infinite"),
        ("bitblas/gen1_b4_g32_asym", configured(sym=True), "not all 8"),
        ("bitblas/gen1_b4_g32_asym", configured(bits=2), "contradict"),
        ("bitblas/gen1_b4_g32_asym", configured(zeros_mode="rescale"), "contradicts zeros_mode"),
        ("bitblas/gen1_b4_g32_asym", lambda t, _: t.update(scales=t["scales"].float()), "set 'interleaved'"),
        ("bitblas/gen2_b4_gall_asym", configured(format="gptq"), "contradict"),
    ],
)
def test_damage_is_named(name, damage, cause):
    tensors, config, module, _ = read_fixture(name)
    damage(tensors, config)
    with pytest.raises(CheckpointError, match=f"{module}: .*{cause}"):
        decode(tensors, config, module)
