"""Which layers the entries of `skip` name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantplug import OptionError, QuantLinear, load_model, quantize_model
from quantplug.checkpoint.targets import Targets
from tests.commands import command, failure
from tests.support import save_tiny_llama, tiny_llama

LEAVES = "self_attn.q_proj", "mlp.down_proj", "mlp.shared_expert.down_proj", "mlp.fc1"
LAYERS = [f"model.layers.{index}.{leaf}" for index in range(13) for leaf in LEAVES]
NAMES = st.lists(st.sampled_from(["a", "ab", "1", "10", "a+", "(", "\\", ""]), min_size=1, max_size=4).map(".".join)


@pytest.mark.parametrize(
    ("entry", "indices", "leaves"),
    [
        ("layers.*.mlp.down_proj", range(13), LEAVES[1:2]),
        ("layers.1.*.down_proj", [1], LEAVES[1:3]),
        ("*_proj", range(13), LEAVES[:3]),
        ("layers.[0-3]", range(4), LEAVES),
        ("layers.1[0-1].mlp.fc?", [10, 11], LEAVES[3:]),
        ("layers.1?", [10, 11, 12], LEAVES),
        ("layers.1", [1], LEAVES),
    ],
)
def test_what_an_entry_skips(entry, indices, leaves):
    targets = Targets((entry,))
    targets.check_skip(LAYERS)
    skipped = [layer for layer in LAYERS if not targets.includes(layer)]
    assert skipped == [f"model.layers.{index}.{leaf}" for index in indices for leaf in leaves]


@given(NAMES, NAMES)
def test_an_entry_without_a_wildcard_is_a_run_of_whole_parts(module, entry):
    assert Targets((entry,)).includes(module) == (f".{entry}." not in f".{module}.")


@pytest.mark.parametrize("entry", ["*_prj", "layers.2?", "down*x", "proj*", "layers.[", "[z-a]", "", "*a" * 200 + "b"])
def test_an_entry_that_matches_nothing_is_refused(entry):
    """The last would never end in a matcher that backtracks."""
    with pytest.raises(OptionError, match="matches no linear layer"):
        Targets((entry,)).check_skip([*LAYERS, "a" * 400])


@pytest.mark.parametrize("entry", ["layers.[10-12]", "layers.[0-11].mlp"])
def test_a_range_of_numbers_is_not_taken_for_one_of_digits(entry):
    with pytest.raises(OptionError, match="one digit"):
        Targets((entry,)).check_skip(LAYERS)


def test_the_command_and_the_function_take_globs(tmp_path):
    skip = ["layers.*.mlp.*_proj", "layers.[1-9]", "[qk]_proj"]
    source = save_tiny_llama(tmp_path / "dense")
    command("quantize", source, tmp_path / "out", *(f"--skip={entry}" for entry in skip))
    for model in (load_model(tmp_path / "out"), quantize_model(tiny_llama(), skip=skip).model):
        packed = [name for name, module in model.named_modules() if isinstance(module, QuantLinear)]
        assert [name.partition("layers.")[2] for name in packed] == ["0.self_attn.v_proj", "0.self_attn.o_proj"]
    assert "matches no linear layer" in failure("quantize", source, tmp_path / "other", "--skip", "*.fc?")
