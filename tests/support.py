"""Helpers that several test files share."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st
from safetensors import safe_open

from quantplug.kernels.cuda.tiles import Gpu
from quantplug.quantizer import random_weight
from quantplug.weight import Scheme, ZeroPoint

DATA = Path(__file__).parent / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_needs_hopper = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="not Hopper"
)
MAIN_KERNELS = [
    pytest.param("cuda_hopper", marks=[pytest.mark.gpu, _needs_hopper]),
    pytest.param("cuda", marks=pytest.mark.gpu),
    "torch",
]

H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 228 << 10, uses_hopper=True)
GPUS = [
    Gpu("A100", (8, 0), 108, 164 << 10),
    Gpu("L4", (8, 9), 58, 100 << 10),
    replace(H100, uses_hopper=False),
    H100,
    Gpu("B200", (10, 0), 148, 228 << 10),
    Gpu("RTX 5090", (12, 0), 170, 100 << 10),
]


def make_weight(rows, columns, bits=4, group=128, zero="integer", *, dtype=torch.float16, device="cpu", shuffled=False):
    weight = random_weight(Scheme(bits, group, zero), rows, columns, dtype, torch.device(device))
    if shuffled:
        weight = replace(weight, column_group=weight.column_groups()[torch.randperm(columns, device=device)])
    return weight


def grouped_down_columns(rows, columns, bits=4, period=3, zero="float", **options):
    """As HQQ's axis 0 is."""
    weight = make_weight(rows, columns, bits, 1, zero, **options)
    return replace(weight, row_group=torch.arange(rows, device=weight.device).int() % period).without_unused_scales()


@st.composite
def weights(draw, most_rows=40, most_columns=300):
    torch.manual_seed(draw(st.integers(0, 1000)))
    return make_weight(
        draw(st.integers(1, most_rows)),
        draw(st.integers(1, most_columns)),
        draw(st.integers(1, 8)),
        draw(st.sampled_from([None, 7, 16, 32, 48, 64, 128, 256])),
        draw(st.sampled_from(ZeroPoint)),
        dtype=draw(st.sampled_from(list(TOLERANCE))),
        shuffled=draw(st.booleans()),
    )


def relative_error(result, reference):
    return ((result.double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-30)).item()


def assert_right(y, x, weight, bias=None):
    reference = x.double() @ weight.dequantize(torch.float32).double().T + (0 if bias is None else bias.double())
    assert y.shape == reference.shape and y.dtype == x.dtype
    error = relative_error(y, reference)
    assert error <= TOLERANCE[x.dtype], f"relative error {error} for x {list(x.shape)} and {weight}"


def read_fixture(name):
    """A layer's tensors, its config, its module name and the weight it should decode to."""
    with safe_open(DATA / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        module = file.metadata()["module"]
    expected = tensors.pop("expected_weight", None)
    return tensors, json.loads((DATA / f"{name}.json").read_text()), module, expected


def fixture_names(folder):
    return [f"{folder}/{path.stem}" for path in sorted((DATA / folder).glob("*.safetensors"))]


def tiny_llama(**overrides):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 208}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
    model = LlamaForCausalLM(LlamaConfig(**sizes | heads | {"initializer_range": 0.09} | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.3)
    return model.eval()
