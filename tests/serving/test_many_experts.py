"""Experts that vLLM's loader decodes together, against the same file decoded module by module."""

from unittest import mock

import architectures
import pytest
import torch
from safetensors.torch import load_file

from quantplug import CheckpointError, quantize
from quantplug.formats.gptq import GPTQFormat
from tests import children
from tests.checkpoints import change_tensors, with_act_order, write_quantized_twin
from tests.support import tiny_moe

EXPERTS = 12
WIDTH = 96  # so that two ranks cut a group
PLACES = [(0, 1, False), (1, 2, False), (1, 2, True)]  # rank, ranks, and whether they hold different experts
QUANTIZERS = {
    "alike": lambda name, dense: quantize(dense, "int4-g32-sym"),
    "two widths": lambda name, dense: quantize(dense, "int8-g32" if ".experts.1" in name else "int4-g32"),
    "act-order": lambda name, dense: with_act_order(dense, "int4-g32"),
}


def write(folder, kind):
    torch.manual_seed(0)
    tiny_moe(num_hidden_layers=1, num_experts=EXPERTS, moe_intermediate_size=WIDTH).save_pretrained(folder / "dense")
    tensors = load_file(folder / "dense/model.safetensors")
    matrices = {key.removesuffix(".weight"): tensor for key, tensor in tensors.items() if ".experts." in key}
    weights = {name: QUANTIZERS[kind](name, dense) for name, dense in matrices.items()}
    return write_quantized_twin(folder / "dense", folder / "gptq", weights)


def load(folder, rank=0, ranks=1, by_expert=False):
    """Return the model's parameters, and how often GPTQ's decoder ran."""
    with mock.patch.object(GPTQFormat, "decode", autospec=True, side_effect=GPTQFormat.decode) as decode:
        model = architectures.load(folder, rank, ranks, quantization="quantplug", enable_expert_parallel=by_expert)
    return dict(model.named_parameters()), decode.call_count


def decodings_at_each_place(folder):
    counts = []
    for place in PLACES:
        with mock.patch.object(GPTQFormat, "joining_key", return_value=None):
            expected, _ = load(folder, *place)
        with mock.patch("quantplug.serving.moe._BATCH_VALUES", 8 * WIDTH * 128):
            held, count = load(folder, *place)
        torch.testing.assert_close(held, expected, rtol=0, atol=0)
        counts.append(count)
    return counts


@pytest.mark.parametrize(
    ("kind", "batches"), [("alike", [2, 2, 1]), ("two widths", [3, 3, 2]), ("act-order", [12, 12, 6])]
)
def test_batches_of_eight_give_the_same_tensors(kind, batches, tmp_path):
    counts = children.call(decodings_at_each_place, write(tmp_path, kind), log=tmp_path / "log")
    assert counts == [3 * each for each in batches]


@pytest.mark.parametrize(
    ("leaf", "value", "cause"), [("scales", torch.nan, "NaN"), ("qzeros", 0, "zero-points"), ("g_idx", 9, "3 groups")]
)
def test_a_damaged_expert_is_named(leaf, value, cause, tmp_path):
    module = "model.layers.0.mlp.experts.5.down_proj"
    folder = change_tensors(write(tmp_path, "alike"), lambda tensors: tensors[f"{module}.{leaf}"][1].fill_(value))
    with pytest.raises(CheckpointError, match=f"^{module}: .*{cause}"):
        children.call(load, folder, log=tmp_path / "log")
