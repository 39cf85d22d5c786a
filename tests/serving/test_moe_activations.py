"""The activations of experts, against vLLM's own plain-torch forms."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers import activation as vllm_forms

from quantplug.kernels.activations import gated
from quantplug.layers.stacks import apply_stacks, prepare_stacks
from quantplug.serving.moe_activations import activation_of
from tests.kernels.test_moe import inputs, make_experts
from tests.support import relative_error

SITU = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}


def ours(name, **swiglu):
    moe = SimpleNamespace(activation=SimpleNamespace(value=name), **SITU)
    swiglu = dict.fromkeys(("limit", "alpha", "beta")) | swiglu
    return activation_of(SimpleNamespace(moe_config=moe, **{f"swiglu_{key}": value for key, value in swiglu.items()}))


@pytest.mark.parametrize(
    ("name", "swiglu", "form", "attributes"),
    [
        ("silu", {"limit": 3.0}, "SiluAndMulWithClamp", {"swiglu_limit": 3.0, "alpha": 1.0, "beta": 0.0}),
        (
            "swigluoai_uninterleave",
            {"limit": 5.0, "alpha": 1.5, "beta": 1.0},
            "SiluAndMulWithClamp",
            {"swiglu_limit": 5.0, "alpha": 1.5, "beta": 1.0},
        ),
        ("swiglustep", {}, "SwigluStepAndMul", {"limit": 7.0}),
        ("situ", {}, "SituAndMul", {"beta": 4.0, "linear_beta": 25.0}),
    ],
)
def test_clamped_activations(name, swiglu, form, attributes):
    x = 8 * torch.randn(50, 64)
    expected = getattr(vllm_forms, form).forward_native(SimpleNamespace(**attributes), x)
    torch.testing.assert_close(ours(name, **swiglu)(x), expected)


def test_the_clamped_gate_of_gpt_oss():
    x = 8 * torch.randn(50, 64)
    expected = vllm_forms.SwigluOAIAndMul.forward_native(SimpleNamespace(limit=7.0, alpha=1.702), x)
    torch.testing.assert_close(gated(x[:, ::2], x[:, 1::2], ours("swigluoai")), expected)


def test_plain_gates_keep_the_fused_op_and_unknown_ones_have_no_form():
    assert [ours(name) for name in ("silu", "gelu_tanh", "mish", "mish_no_mul")] == ["silu", "gelu_tanh", None, None]


def test_experts_with_no_gate():
    (_, up, down), (x, ids, weights), host = make_experts("symmetric"), inputs(20, 264, 6), torch.nn.Module()
    y = apply_stacks(host, prepare_stacks(host, [], up, down, x.dtype), x, ids, weights, ours("relu2_no_mul"))
    expected = sum(
        (x.float() @ first.dequantize(torch.float32).T).relu().square()
        @ second.dequantize(torch.float32).T
        * (weights * (ids == expert)).sum(1, keepdim=True)
        for expert, (first, second) in enumerate(zip(up, down, strict=True))
    )
    assert relative_error(y, expected) <= 1e-2
