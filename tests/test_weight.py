"""Packing, the canonical weight, and the quantizer."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import CheckpointError, QuantLinear, QuantWeight, Scheme, quantize
from quantplug.packing import pack, row_chunks, unpack
from quantplug.scheme import FLOAT_DTYPES
from quantplug.weight import concat_rows
from tests.support import assert_right, make_weight, weights


@given(st.integers(1, 8), st.lists(st.integers(0, 255), min_size=1, max_size=70))
def test_packing_is_one_little_endian_bit_string(bits, values):
    values = [value % 2**bits for value in values]
    number = sum(value << (index * bits) for index, value in enumerate(values))
    packed = pack(torch.tensor([values], dtype=torch.uint8), bits)
    assert bytes(packed[0].tolist()) == number.to_bytes(-(-len(values) * bits // 8), "little")
    assert unpack(packed, bits, len(values)).tolist() == [values]


@given(st.integers(1, 500), st.integers(1, 500), st.sampled_from([1, 16]))
def test_chunks_cover_every_row_once(rows, columns, multiple):
    chunks = list(row_chunks(rows, columns, multiple=multiple, values=1000))
    assert [row for chunk in chunks for row in range(chunk.start, chunk.stop)] == list(range(rows))
    assert all(chunk.start % multiple == 0 for chunk in chunks)


def test_meaning_with_both_indices():
    codes, scales = torch.tensor([[1, 2, 3], [0, 3, 1]], dtype=torch.uint8), torch.tensor([[1.0, 10], [100, 1000]])
    rows, columns = torch.tensor([1, 0], dtype=torch.int32), torch.tensor([1, 0, 1], dtype=torch.int32)
    zeros = torch.tensor([[0.5, 1], [2, 0]])
    weight = QuantWeight(Scheme(2, 2, "float"), 3, pack(codes, 2), scales, zeros, rows, columns)
    assert weight.dequantize().tolist() == [[1000, 0, 3000], [-10, 2.5, 0]]


@given(weights(), st.data(), st.booleans())
def test_slices_at_any_boundary(weight, data, shares_rows):
    if shares_rows:
        weight = replace(weight, row_group=torch.randint(weight.out_features, (weight.out_features,)).int())
    expected = weight.dequantize()
    for _ in range(2):
        top, left = (data.draw(st.integers(0, size - 1)) for size in weight.shape)
        bottom, right = (
            data.draw(st.integers(top + 1, weight.shape[0])),
            data.draw(st.integers(left + 1, weight.shape[1])),
        )
        weight, expected = weight.slice_rows(top, bottom).slice_columns(left, right), expected[top:bottom, left:right]
        assert torch.equal(weight.dequantize(), expected)


def test_slice_on_group_boundaries_stays_regular_and_drops_other_groups():
    part = make_weight(4, 512).slice_columns(128, 384)
    assert part.column_group is None and part.scales.shape == (4, 2)


@given(weights(), st.data(), st.booleans())
def test_parts_of_any_split_add_up_to_the_whole(weight, data, shares_rows):
    if shares_rows:
        weight = replace(weight, row_group=torch.randint(weight.out_features, (weight.out_features,)).int())
    row_cuts, column_cuts = (
        sorted({0, size, *data.draw(st.sets(st.integers(0, size), max_size=4))}) for size in weight.shape
    )
    x = torch.randn(3, weight.in_features)

    def product(rows, columns):
        part = weight.slice_rows(*rows).without_unused_scales().slice_columns(*columns)
        return QuantLinear.from_weight(part, dtype=torch.float32)(x[:, slice(*columns)])

    y = torch.cat([sum(product(rows, columns) for columns in pairwise(column_cuts)) for rows in pairwise(row_cuts)], 1)
    assert_right(y, x, weight)


@given(weights(), st.booleans())
def test_joining_taking_and_padding_rows(weight, shares_rows):
    if shares_rows:
        weight = replace(weight, row_group=torch.randint(weight.out_features, (weight.out_features,)).int())
    ids = torch.randint(weight.out_features, (5,))
    assert torch.equal(weight.take_rows(ids).dequantize(), weight.dequantize()[ids])
    dense = weight.dequantize()
    joined = concat_rows([weight, weight.slice_rows(0, 1)]).pad_rows(2)
    assert torch.equal(joined.dequantize(), torch.cat([dense, dense[:1], 0 * dense[:1], 0 * dense[:1]]))


def test_misuse_is_refused():
    weight = make_weight(4, 256)
    with pytest.raises(ValueError, match="same scheme and groups"):
        concat_rows([weight, make_weight(4, 256, shuffled=True)])
    with pytest.raises(ValueError, match="not within"):
        weight.slice_columns(200, 300)
    with pytest.raises(ValueError, match="scales have 1 columns"):
        replace(weight, scales=weight.scales[:, :1])
    with pytest.raises(ValueError, match="zero-points are missing"):
        replace(weight, zeros=None)


@given(st.integers(2, 8), st.sampled_from(["", "-g16", "-g50"]), st.sampled_from(["", "-absmax"]), st.integers(1, 130))
def test_quantizer_rounds_to_the_nearest_code(bits, group, symmetric, columns):
    dense = torch.randn(5, columns, generator=torch.Generator().manual_seed(columns))
    dense[0], dense[1] = 0, dense[1].abs()
    weight = quantize(dense, f"int{bits}{group}{symmetric}")
    assert str(weight.scheme) == f"int{bits}{group}{symmetric and '-sym'}"
    steps, error = weight.scales.float()[:, weight.column_groups()], (weight.dequantize(torch.float32) - dense).abs()
    assert (error <= steps * (0.5 + 2**bits * 2**-10)).all()  # half a step, and the rounding of the scale


def test_one_bit_keeps_signs_and_mean_magnitudes():
    assert quantize(torch.tensor([[1.0, -3, 0.5]]), "int1-g2").dequantize().tolist() == [[2, -2, 0.5]]
    with pytest.raises(CheckpointError, match="drop -sym"):
        quantize(torch.ones(2, 2), "int1-sym")


@given(st.integers(1, 8), st.sampled_from(["", "-g16", "-g50"]), st.integers(1, 130), st.sampled_from(FLOAT_DTYPES))
def test_fitting_keeps_zero_and_constant_rows(bits, group, columns, dtype):
    dense = torch.randn(6, columns, generator=torch.Generator().manual_seed(columns)).to(dtype)
    dense[0], dense[1], dense[2] = 0, 3, -0.25
    error = (quantize(dense, f"int{bits}{group}-hqq").dequantize(torch.float32) - dense).abs()
    assert not error[0].any() and (error[1:3] <= dense[1:3].abs() / 100).all()
    assert error.norm() <= dense.float().norm() * 2.5 / 2**bits


@pytest.mark.parametrize(("bits", "group_size"), [(1, 32), (2, 16), (3, 64), (4, 64), (8, 128)])
def test_fitting_beats_the_hqq_package(bits, group_size):
    from hqq.core.quantize import Quantizer

    dense = (torch.distributions.StudentT(6).sample((128, 512)) * 0.05).bfloat16()
    codes, meta = Quantizer.quantize(dense, bits, group_size=group_size, axis=1, bitpack=False, device="cpu")
    theirs = ((codes.float() - meta["zero"]) * meta["scale"]).view_as(dense)
    ours = quantize(dense, f"int{bits}-g{group_size}-hqq").dequantize(torch.float32)
    assert all((ours - dense).norm(p) <= (theirs - dense).norm(p) for p in (1, 2))


@pytest.mark.parametrize("recipe", ["int8-g32", "int8-g32-sym", "int8-g32-hqq"])
@pytest.mark.parametrize("magnitude", [1e-12, 1e-4, 1, 1e9])
def test_quantizer_at_any_magnitude(magnitude, recipe):
    dense = (torch.randn(8, 128) * magnitude).bfloat16()
    assert (quantize(dense, recipe).dequantize(torch.float32) - dense).norm() < 0.01 * dense.float().norm()


@pytest.mark.parametrize("recipe", ["int9", "int4-g0", "int4-sym-g64", "int4-128", "int4-sym-hqq", "INT4", "", None])
def test_unknown_recipe(recipe):
    with pytest.raises(CheckpointError, match="for example int4-g128"):
        quantize(torch.ones(2, 2), recipe)


@pytest.mark.parametrize("dense", [torch.tensor([[1, torch.nan]]), torch.tensor([[torch.inf]]), torch.ones(3)])
@pytest.mark.parametrize("recipe", ["int4", "int4-hqq"])
def test_unusable_matrix(dense, recipe):
    with pytest.raises(CheckpointError, match=r"NaN or infinite|float matrix"):
        quantize(dense, recipe)
