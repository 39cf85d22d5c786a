import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from quantplug import CheckpointError, Scheme
from quantplug.checkpoint.config import files_of, with_side_file
from quantplug.formats import Keys, describe, format_of, recognized_format
from quantplug.formats.patterns import Pattern
from tests.support import make_weight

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
LIKELY = st.integers(-2, 10) | st.sampled_from(
    [4.0, 4.5, "8", " 3 ", "-1", "True", "no", "gptq", "bitblas", "original"]
)
KEYS = [*CLEAN, "dynamic", "meta", "lm_head", "desc_act", "zeros_mode", "is_bitblas_format", "pack_dtype"]


def parse_config(raw):
    return format_of(raw).config


def read_quantization_config(folder, embedded):
    return with_side_file(embedded, files_of(folder))


@given(st.tuples(*map(st.sampled_from, SPELLINGS)))
def test_every_spelling_gives_the_same_config(pieces):
    assert parse_config({key: value for piece in pieces for key, value in piece.items()}) == parse_config(CLEAN)


def as_whole(value):
    """The number that a person meant, if any."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e9
    if isinstance(value, str) and value.isascii() and value.strip().removeprefix("-").isdigit():
        return int(value)
    return int(value) if is_number and value == int(value) else None


def as_flag(value):
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).strip().lower())


@settings(max_examples=300)
@given(st.sampled_from(["bits", "group_size", "sym", "desc_act", "lm_head"]), LIKELY | JSON)
def test_a_value_is_read_as_it_was_meant_or_refused_by_its_key(key, value):
    assume(value not in (None, ""))  # the same as no key
    number = as_whole(value)
    meant, read = {
        "bits": (number if number in range(1, 9) else None, lambda config: config.default.scheme.bits),
        "group_size": (number if number and number >= -1 else None, lambda c: c.default.scheme.group_size or -1),
        "sym": (as_flag(value), lambda config: config.default.scheme.symmetric),
        "desc_act": (as_flag(value), lambda config: config.default.act_order),
        "lm_head": (as_flag(value), lambda config: config.quantized_head),
    }[key]
    if meant is None:
        with pytest.raises(CheckpointError, match=f"'{key}' in quantization_config"):
            parse_config(CLEAN | {key: value})
    else:
        assert read(parse_config(CLEAN | {key: value})) == meant


@given(st.dictionaries(st.sampled_from(KEYS), LIKELY | JSON, max_size=2))
def test_any_value_is_read_or_refused(changes):
    """Whatever is read is claimed for the same layout, and differs from the clean config only where it was changed."""
    claimed = recognized_format(CLEAN | changes)
    try:
        config = parse_config(CLEAN | changes)
    except CheckpointError as error:
        assert any(key in str(error) for key in (*changes, "layout")), error
        return
    assert claimed.layout_of(Keys(CLEAN | changes, "quantization_config")) == config.layout
    scheme = config.default.scheme
    found = {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}
    assert all(found[key] == CLEAN[key] for key in found.keys() - changes.keys())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rotation": "givens"}, "'rotation'.*hadamard and random"),
        ({"rotation": "hadamard", "format": "bitblas"}, "'rotation'.*GPTQ's layouts"),
        ({"adapter": {"rank": 8}}, "EoRA.*Delete the key.*--lora-modules"),
        ({"is_marlin_format": True}, "Marlin"),
        ({"format": "marlin"}, "unknown checkpoint layout 'marlin'"),
        ({"quant_method": "awq"}, "'gptq_v2'.*AWQ"),
        ({"quant_method": "aqlm"}, "'aqlm'"),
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
    fmt = format_of(CLEAN | {"dynamic": rules})
    assert fmt.scheme_for("a.k_proj") is None  # exclusions come first
    assert fmt.scheme_for("a.v_proj") == Scheme(8, 128)  # hits never merge
    assert fmt.scheme_for("mlp.fc") == Scheme(2, 128)  # not anchored at the end
    assert fmt.scheme_for("a.mlp") == Scheme(4, 128)  # anchored at the start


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


def test_like_experts_share_a_rule_that_any_reader_matches():
    narrow, wide = make_weight(8, 64, 4, 32), make_weight(8, 64, 8, 32)
    names = {(layer, e): f"layers.{layer}.mlp.experts.{e}.up_proj" for layer in (1, 10, 11) for e in range(30)}
    weights = {name: wide if layer == 1 or e in (2, 21) else narrow for (layer, e), name in names.items() if e != 1}
    config = describe(weights, "gptq", [name for name in names.values() if name not in weights])
    assert len(config["dynamic"]) == 3 * 2
    for name in names.values():
        hits = [own.get("bits") for key, own in config["dynamic"].items() if re.match(key[2:], name)]
        scheme = weights[name].scheme if name in weights else None
        assert (hits or [4]) == [scheme and scheme.bits] and format_of(config).scheme_for(name) == scheme


def test_a_name_is_tried_only_against_the_rules_that_can_match_it(monkeypatch):
    rules = {rf"+:layers\.0\.experts\.{e}\.up$": {"bits": 8} for e in range(100)}
    fmt, tried, match = format_of(CLEAN | {"dynamic": rules | {r"a\.b|layers": {"bits": 2}}}), [], Pattern.match
    monkeypatch.setattr(Pattern, "match", lambda *arguments: tried.append(arguments) or match(*arguments))
    assert [fmt.scheme_for(f"layers.0.experts.99.{leaf}").bits for leaf in ("up", "down")] == [8, 2] and len(tried) == 3
