"""A code's meaning, its grouping and the activations' quantization, each apart from the others."""

import json
import pickle
from dataclasses import asdict, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import ActivationQuant, CheckpointError, Code, QuantLinear, Scheme, decode, encode, quantize
from quantplug.formats import written_formats
from tests.support import assert_right

BITS = {Code.INTEGER: 4, Code.E4M3: 8, Code.E2M1: 4, Code.NF4: 4}


def scheme_of(code, group_size=None, activations=None):
    return Scheme(BITS[code], group_size, "symmetric", code=code, activations=activations)


def values_of(code):
    return code.values(torch.arange(1 << BITS[code]).byte(), torch.float64)


def test_e2m1_values_follow_from_their_bits():
    for field, value in enumerate(values_of(Code.E2M1).tolist()):
        sign, exponent, mantissa = field >> 3, field >> 1 & 3, field & 1
        assert value == (-1) ** sign * (2.0 ** (exponent - 1) * (1 + mantissa / 2) if exponent else mantissa / 2)


def test_nf4_values_are_quantiles_of_the_normal_distribution():
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, count).double()) for count in (8, 9))
    torch.testing.assert_close(
        values_of(Code.NF4), torch.cat([-below.flip(0), above[1:]]) / above[-1], atol=1e-6, rtol=0
    )


@given(st.sampled_from([Code.E4M3, Code.E2M1, Code.NF4]), st.sampled_from([None, 7, 16, 32]), st.integers(1, 50))
def test_float_codes_are_the_nearest(code, group_size, columns):
    dense = torch.randn(3, columns)
    weight = quantize(dense, scheme_of(code, group_size))
    scales = weight.scales.float() * (1 if weight.row_scale is None else weight.row_scale[:, None])
    grid = scales[:, weight.column_groups(), None] * values_of(code).nan_to_num()
    least = (grid - dense[..., None]).abs().amin(-1)
    assert ((weight.dequantize(torch.float32) - dense).abs() <= least + 1e-6).all()


@given(
    st.sampled_from(Code), st.sampled_from([None, 16]), st.sampled_from([None, ActivationQuant(), ActivationQuant(9)])
)
def test_any_combination_is_served_sliced_and_stored(code, group_size, activations):
    whole = quantize(torch.randn(8, 48), scheme_of(code, group_size, activations))
    weight, x = whole.slice_columns(5, 41), torch.randn(3, 36)
    assert torch.equal(weight.dequantize(), whole.dequantize()[:, 5:41])
    layer, other = (QuantLinear.from_weight(w, dtype=x.dtype) for w in (weight, quantize(torch.ones(8, 36), "int8")))
    other.load_state_dict(layer.state_dict())
    for each in (layer, other, pickle.loads(pickle.dumps(layer))):
        assert each.all_weights()[0].scheme == whole.scheme
        assert_right(each(x), x, weight)


@pytest.mark.parametrize("recipe", ["nf4", "mxfp4", "nvfp4", "fp8-block"])
def test_no_format_takes_a_float_code_for_another(recipe):
    weight, holders = quantize(torch.randn(64, 128), recipe), []
    assert str(weight.scheme) == recipe
    for format in written_formats():
        try:
            tensors, config = encode(weight, format)
        except CheckpointError as error:
            assert "hold" in str(error)
        else:
            assert torch.equal(decode(tensors, config).dequantize(), weight.dequantize())
            holders.append(format)
    assert holders[0] == ("bitsandbytes" if recipe == "nf4" else "compressed-tensors")


@pytest.mark.parametrize("scheme", [Scheme(4), Scheme.of_fp8(30), scheme_of(Code.NF4, 64, ActivationQuant())], ids=str)
def test_a_scheme_survives_json(scheme):
    assert Scheme.from_stored(json.loads(json.dumps(asdict(scheme)))) == scheme


def test_version_1_keys_are_translated_and_checked():
    stored = {"bits": 8, "group_size": None, "zero_point": "symmetric", "fp8": True, "activation_limit": 30.0}
    assert Scheme.from_stored(stored) == scheme_of(Code.E4M3, activations=ActivationQuant(30))
    assert Scheme.from_stored(stored | {"activation_limit": None}) == scheme_of(Code.E4M3)
    assert Scheme.from_stored(stored | {"fp8": False, "activation_limit": None}) == Scheme(8, None, "symmetric")
    with pytest.raises(ValueError, match="FP8 has 8 bits"):
        Scheme.from_stored(stored | {"group_size": 32})
    with pytest.raises(ValueError, match="activation limit is for FP8 only"):
        Scheme.from_stored(stored | {"fp8": False})


def test_float_codes_have_their_own_width_and_no_zero_points():
    for wrong in ({"bits": 3}, {"zero_point": "integer"}):
        with pytest.raises(ValueError, match="nf4 codes have 4 bits and no zero-points"):
            replace(scheme_of(Code.NF4), **wrong)
