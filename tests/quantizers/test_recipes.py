"""Recipes, and the one that chooses its own width."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import CheckpointError, Scheme, quantize
from quantplug.quantizers.recipes import Recipe, parse_recipe


def decibels(dense, weight):
    return 20 * (dense.norm() / (dense - weight.dequantize(torch.float32)).norm()).log10()


@pytest.mark.parametrize(
    ("text", "recipe"),
    [
        ("int3-g32-hqq+head+embeddings", Recipe(Scheme(3, 32, "float"), None, True, True)),
        ("fp8+head", Recipe(Scheme.of_fp8(), head=True)),
        ("auto", Recipe(Scheme(8, 64), 20)),
        ("auto-27.5db-g128-sym+embeddings", Recipe(Scheme(8, 128, "symmetric"), 27.5, embeddings=True)),
    ],
)
def test_parse(text, recipe):
    assert Recipe.parse(text) == recipe
    with pytest.raises(CheckpointError, match="quantplug quantize"):
        parse_recipe(text)


@given(st.sampled_from(["int4-g64-hqq+embeddings", "auto-25db-sym", "fp8-weight-only"]), st.data())
def test_any_stray_letter_is_an_error(text, data):
    at, letter = (
        data.draw(st.integers(0, len(text))),
        data.draw(st.sampled_from("abdgi -+_\nQ\N{ARABIC-INDIC DIGIT ONE}")),
    )
    with pytest.raises(CheckpointError, match="unknown recipe"):
        Recipe.parse(text[:at] + letter + text[at:])


@pytest.mark.parametrize("text", ["", "none", "int4+", "int4+head+head", "auto-25", "+head", None])
def test_other_mistakes(text):
    with pytest.raises(CheckpointError, match="unknown recipe"):
        Recipe.parse(text)


@given(st.integers(8, 38), st.sampled_from(["", "-sym", "-hqq"]), st.integers(1, 2))
def test_auto_takes_the_fewest_bits_that_keep_the_ratio(least, ending, power):
    dense = torch.randn(16, 128, generator=torch.Generator().manual_seed(least))
    dense = dense * dense.abs() ** (power / 2 - 0.5)
    weight = quantize(dense, f"auto-{least}db{ending}")
    assert decibels(dense, weight) >= least
    assert (
        weight.scheme.bits == 2 or decibels(dense, quantize(dense, f"int{weight.scheme.bits - 1}-g64{ending}")) < least
    )


def one_of(*texts):
    return st.sampled_from(texts)


DECIBELS = st.from_regex(r"-[0-9]{1,2}(\.[0-9]{1,20})?db", fullmatch=True)
INTEGER_WORDS = st.tuples(
    st.integers(2, 8).map("int{}".format) | (one_of("") | DECIBELS).map("auto{}".format),
    one_of("", "-g1", "-g64", "-g128"),
    one_of("", "-sym", "-absmax", "-hqq"),
    one_of("", "-a8"),
).map("".join)
OTHER_WORDS = one_of("int1", "int1-g8-hqq", "fp8", "fp8-weight-only", "fp8-block", "fp8-block-weight-only", "nf4-a8")
OPTIONS = st.lists(one_of("+rotate", "+embeddings", "+head"), unique=True).map("".join)


@given(INTEGER_WORDS | OTHER_WORDS | one_of("nvfp4", "mxfp4-a8"), OPTIONS)
def test_a_recipe_spells_itself(word, options):
    recipe = Recipe.parse(word + options)
    assert Recipe.parse(str(recipe)) == recipe


@pytest.mark.parametrize("word", ["int4-g64-hqq-a8+rotate+embeddings+head", "auto-20db-g64-absmax", "int8-sym", "fp8"])
def test_a_word_in_its_usual_form_comes_back_unchanged(word):
    assert str(Recipe.parse(word)) == word


def test_what_one_matrix_cannot_follow():
    with pytest.raises(CheckpointError, match="not even 8 bits"):
        quantize(torch.randn(8, 64), "auto-70db")
    with pytest.raises(CheckpointError, match="layers of a model"):
        quantize(torch.randn(8, 64), "int4+head")
