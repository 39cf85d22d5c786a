import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantplug import CheckpointError, Scheme
from quantplug.formats import claimed_layout, format_of
from quantplug.formats.config import parse_config
from quantplug.formats.files import read_quantization_config

CLEAN = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 128, "sym": False}

SPELLINGS = [
    [{"quant_method": "gptq"}, {"method": "GPTQ"}, {"quant_method": None}, {}],
    [{"checkpoint_format": "gptq_v2"}, {"format": "GPTQ_V2", "checkpoint_format": "gptq"}],
    [{"bits": 4}, {"wbits": "4"}, {"w_bit": 4.0}, {"BITS": 4}],
    [{"group_size": 128}, {"q_group_size": "128"}],
    [{"sym": False}, {"sym": "false"}, {"sym": 0}, {"zero_point": True}],
    [{}, {"rotation": None, "dynamic": None, "is_marlin_format": False}, {"damp_percent": 0.1, "meta": {}}],
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4) | st.just("bits"), inner, max_size=2)
    ),
    max_leaves=5,
)
KEYS = [*CLEAN, "dynamic", "meta", "lm_head", "desc_act", "zeros_mode", "is_bitblas_format", "pack_dtype"]


@given(st.tuples(*map(st.sampled_from, SPELLINGS)))
def test_every_spelling_gives_the_same_config(pieces):
    assert parse_config({key: value for piece in pieces for key, value in piece.items()}) == parse_config(CLEAN)


@given(st.dictionaries(st.sampled_from(KEYS), JSON, max_size=2))
def test_any_value_is_read_or_refused(changes):
    assert claimed_layout(CLEAN | changes) != "bitblas" or changes
    try:
        assert 1 <= parse_config(CLEAN | changes).default.bits <= 8
    except CheckpointError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rotation": "hadamard"}, "Hadamard"),
        ({"adapter": {"rank": 8}}, "low-rank"),
        ({"is_marlin_format": True}, "Marlin"),
        ({"format": "marlin"}, "unknown checkpoint layout 'marlin'"),
        ({"quant_method": "awq"}, "'awq'"),
        ({"bits": None}, "no 'bits'"),
        ({"bits": 4.5}, "whole number"),
        ({"bits": True}, "whole number"),
        ({"bits": 16}, "1 to 8"),
        ({"group_size": 0}, "positive"),
        ({"sym": "perhaps"}, "'sym'"),
        ({"zeros_mode": "scaled"}, "quantized, original, rescale"),
        ({"dynamic": {"+:(": {}}}, "not a valid regex"),
        ({"dynamic": {"((a{999}){999}){999}": {}}}, "repeats too often"),
        ({"dynamic": {str(index): {} for index in range(20_001)}}, "limit of 20000"),
        ({"notes": "x" * (17 << 20)}, "limit of 16 MiB"),
        ({"notes": json.loads("[" * 40 + "]" * 40)}, "32 levels"),
        ({"quant_method": "hqq"}, "no 'quant_config'"),
        ({"quant_method": "hqq", "quant_config": {"weight_quant_params": {"nbits": 9}}}, "'nbits'"),
    ],
)
def test_refusals_name_the_cause(changes, cause):
    with pytest.raises(CheckpointError, match=cause):
        format_of(CLEAN | changes)


def test_pattern_that_would_never_finish():
    with pytest.raises(CheckpointError, match="takes more than"):
        format_of(CLEAN | {"dynamic": {r"(.|.|..)*\1[!?]": {}}}).scheme_for("model.layers.10.self_attn.q_proj" * 2)


@pytest.mark.parametrize(
    ("content", "cause"), [(b" " * (17 << 20), "16 MiB"), (b"[" * 100_000, "cannot read")], ids=range(2)
)
def test_side_file_past_the_limits(content, cause, tmp_path):
    (tmp_path / "quantize_config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        read_quantization_config(tmp_path, CLEAN)


def test_dynamic_rules():
    rules = {"+:.*_proj": {"bits": 8}, r".*\.v_proj": {"group_size": 32}, "-:.*k_proj": {}, "mlp": {"bits": 2}}
    stored_as = format_of(CLEAN | {"dynamic": rules})
    assert stored_as.scheme_for("a.k_proj") is None  # exclusions come first
    assert stored_as.scheme_for("a.v_proj") == Scheme(8, 128)  # hits never merge
    assert stored_as.scheme_for("mlp.fc") == Scheme(2, 128)  # not anchored at the end
    assert stored_as.scheme_for("a.mlp") == Scheme(4, 128)  # anchored at the start


def test_side_file_from_windows_gives_the_order_of_the_rules(tmp_path):
    rules = {"b.*": {"bits": 8}, ".*": {"bits": 2}}
    text = json.dumps(CLEAN | {"dynamic": rules, "desc_act": True}, indent=1).replace("\n", "\r\n")
    (tmp_path / "quantize_config.json").write_bytes(text.encode("utf-8-sig"))
    merged = read_quantization_config(tmp_path, CLEAN | {"dynamic": dict(sorted(rules.items())), "sym": True})
    assert (list(merged["dynamic"]), merged["desc_act"], merged["sym"]) == (list(rules), True, True)


def test_side_file_fills_nulls_but_may_not_contradict_the_layout(tmp_path):
    (tmp_path / "quantize_config.json").write_text('{"format": "gptq_v2", "bits": 4}')
    assert parse_config(read_quantization_config(tmp_path, {"format": None})).layout == "gptq_v2"
    with pytest.raises(CheckpointError, match="disagree on the layout"):
        read_quantization_config(tmp_path, {"checkpoint_format": "gptq"})
