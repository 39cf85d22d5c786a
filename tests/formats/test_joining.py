"""Layers that are decoded together, against the same layers decoded one by one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug.formats import format_of
from quantplug.formats.joining import decode_together, layer_kind
from quantplug.weight import concat_rows
from tests.support import make_weight

CPU = torch.device("cpu")
MODULE = "model.layers.0.mlp.experts.0.down_proj"
COLUMNS = 64
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
CONFIGS = [
    *(GPTQ | {"bits": bits, "checkpoint_format": layout} for bits in (2, 3, 4, 8) for layout in ("gptq", "gptq_v2")),
    *(GPTQ | {"bits": bits, "meta": {"quantizer": ["gptqmodel:2.2.0"]}} for bits in (2, 3, 4, 8)),
    *(GPTQ | {"bits": bits, "checkpoint_format": "gptq_p"} for bits in (3, 5, 6, 7)),
    GPTQ | {"desc_act": True},
    AWQ,
]


def random_layers(config, rows, count=3):
    """Any bytes are valid codes and zero-points. With act-order, all layers have the same order."""

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    def layer():
        row_words = -(-rows * config["bits"] // 32)
        tables = {"qzeros": words(2, row_words), "scales": torch.randn(2, rows).half()}
        if config["quant_method"] == "awq":
            return tables | {"qweight": words(COLUMNS, row_words)}
        return tables | {"qweight": words(COLUMNS * config["bits"] // 32, rows), "g_idx": order.int() // 32}

    order = torch.randperm(COLUMNS) if config.get("desc_act") else torch.arange(COLUMNS)
    return [layer() for _ in range(count)]


@given(st.sampled_from(CONFIGS), st.sampled_from([32, 96]), st.integers(0, 1000))
def test_together_they_give_the_same_weights(config, rows, seed):
    torch.manual_seed(seed)
    fmt = format_of(config)
    layers = random_layers(config, rows)
    (kind,) = {layer_kind(fmt, layer, MODULE) for layer in layers}
    assert kind is not None
    joined = decode_together(fmt, layers, MODULE, rows, CPU)
    expected = concat_rows([fmt.decode(layer, MODULE) for layer in layers])
    assert joined.scheme == expected.scheme
    torch.testing.assert_close(joined.tensors(), expected.tensors(), rtol=0, atol=0)


def test_layers_that_cannot_be_joined_are_left_to_be_decoded_alone():
    torch.manual_seed(0)
    config = GPTQ | {"bits": 3, "desc_act": True}
    fmt = format_of(config)
    assert decode_together(fmt, random_layers(config, 40), MODULE, 40, CPU) is None  # zero-points end within a word
    in_two_orders = random_layers(config, 32) + random_layers(config, 32)
    assert decode_together(fmt, in_two_orders, MODULE, 32, CPU) is None


@pytest.mark.parametrize(
    "config",
    [
        {key: value for key, value in GPTQ.items() if key != "sym"},
        GPTQ | {"rotation": "hadamard"},
        AWQ | {"zero_point": False},
    ],
)
def test_no_kind_if_the_values_or_the_name_decide_the_scheme(config):
    assert layer_kind(format_of(config), random_layers(config, 32)[0], MODULE) is None


def test_the_kind_tells_settings_and_dtypes_apart():
    fmt = format_of(GPTQ | {"dynamic": {r"+:.*experts\.1\.": {"sym": True}}})
    tensors = fmt.encode(make_weight(32, COLUMNS, 4, 32))
    first, second, third = (layer_kind(fmt, tensors, MODULE.replace(".0.down", f".{n}.down")) for n in range(3))
    assert first == third != second
    assert layer_kind(fmt, tensors | {"scales": tensors["scales"].float()}, MODULE) != first
