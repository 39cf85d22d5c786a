"""Routers and narrow dense layers on low-latency kernels."""

from unittest import mock

import architectures
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantplug import dequantize_model, quantize_model, save_model
from quantplug.serving.fusion import routers
from tests.engines import largest_gap, logits_of, rounding_gap
from tests.kernels.test_top_experts import reference

pytestmark = pytest.mark.engine

IDS = list(range(3, 200, 17))  # few enough for the low-latency GEMM
LINE = "Low-latency kernels serve the top-k of 2 routers, and 2 narrow dense layers"


def write_mixture(folder, renormalizes):
    """Write a mixture that is wide enough for that GEMM, and return its dense twin. No rounding changes a route."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 2, "vocab_size": 208, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "norm_topk_prob": renormalizes}
    sizes |= {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes)).bfloat16()
    save_model(quantize_model(model, "int4-g128", kernel="torch"), folder, "quantplug")
    return dequantize_model(model).float()


def compare_with_stock(model):
    """Check each block's logits against torch's, and its choice against that of vLLM's own kernel."""
    from vllm.model_executor.layers.fused_moe import MoERunner

    blocks = [module for module in model.modules() if isinstance(module, MoERunner)]
    for block in blocks:
        for tokens in (1, 3, 16, 17):
            x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device="cuda")
            logits, _ = block.gate(x)
            torch.testing.assert_close(
                logits, (x.double() @ block.gate.weight.double().T).bfloat16(), rtol=2**-7, atol=1e-2
            )
            stock = type(block.router)._compute_routing(block.router, x, logits, None)
            torch.testing.assert_close(block.router.select_experts(x, logits), stock)
    return len(blocks)


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_engine_serves_the_same(engines, is_compiled, tmp_path):
    twin = write_mixture(tmp_path / "model", renormalizes=is_compiled)
    options = {} if is_compiled else {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    steps = [{}, {"ask": compare_with_stock}]
    served, compared = engines.run(tmp_path / "model", IDS, steps, dtype="bfloat16", **options)
    assert LINE in engines.log and compared == 2
    assert largest_gap(served, logits_of(twin, IDS)) <= 2 * rounding_gap(twin, IDS, served, torch.bfloat16)


def choose_by_the_reference(folder):
    """Return what a router of the loaded model chooses, and the arguments with which it called our kernel."""
    from vllm.model_executor.layers.fused_moe import MoERunner
    from vllm.model_executor.layers.fused_moe.router import router_factory

    router_factory.current_platform = mock.Mock(is_cpu=lambda: False)  # a CPU has a router of its own
    kernel = mock.Mock(side_effect=lambda logits, _, **choice: reference(logits, **choice))
    with mock.patch.multiple(routers, top_experts=kernel, rejects_device=lambda _: None):
        model = architectures.load(folder, 0, 1, additional_config={"quantplug": {"fuse": True}})
    block = next(module for module in model.modules() if isinstance(module, MoERunner))
    _, ids = block.router.select_experts(None, torch.arange(8.0)[None], torch.int64)
    return ids.tolist(), kernel.call_args.kwargs


def test_a_softmax_router_of_our_experts_calls_our_kernel(engines, tmp_path):
    write_mixture(tmp_path, renormalizes=False)
    assert engines.call(choose_by_the_reference, tmp_path) == (
        [list(range(7, -1, -1))],
        {"slots": 8, "renormalizes": False},
    )
    assert "the top-k of 2 routers" in engines.log
