"""The fixtures of tests/hf/test_writers.py on the real engine, and what we write on stock vLLM."""

import re

import pytest
import torch
from local_server import HAS_GPU
from vllm.config import ModelConfig

import quantplug
from quantplug.methods import register
from tests.engines import LOGPROB_TOLERANCE, inherent_gap, largest_gap, logits_of, several_ranks, use_stock_vllm
from tests.support import KEEP_16_BITS, WRITERS_FIXTURES, changed_fixture, tiny_llama, writers_fixture

# Stock vLLM refuses these: their act-order, their zero-points, and the two formats. It may misload W4A8.
CLAIMED = {
    "ct_w4afp8_g128": "quantplug",
    "ct_w4a16_g32_actorder": "quantplug",
    "autoround_gptq_b2_g32_asym_zero0": "gptq_torch",
    "bitnet_bitlinear": "quantplug",
    "bnb_nf4_double": "quantplug",
}


def assert_serves(engines, name, folder=None, **options):
    fixture, ids, logits = writers_fixture(name)
    is_coarse = HAS_GPU and name.startswith("gptoss")  # its attention takes no float16
    options |= {"dtype": "bfloat16"} if is_coarse else {}
    (served,) = engines.run(folder or fixture, ids, quantization="quantplug", max_model_len=64, **options)
    may_flip = HAS_GPU and name.startswith("bitnet")  # a rounded input
    assert largest_gap(served, logits) <= LOGPROB_TOLERANCE * (5 if is_coarse or may_flip else 1)


@pytest.mark.engine
@pytest.mark.parametrize("name", WRITERS_FIXTURES)
def test_logprobs(engines, name):
    assert_serves(engines, name)
    assert set(re.findall(r"Kernel (\w+) serves", engines.log)) < (
        {"cuda_hopper", "cuda"} if HAS_GPU else {"torch", ""}
    )
    assert ("it keeps 16 bits" in engines.log) == (name in KEEP_16_BITS)


@pytest.mark.engine
@several_ranks
@pytest.mark.parametrize(
    "name",
    [
        *("awq_gemm_g64", "ct_w4a16_g32_actorder", "ct_w4a16_g64_moe", "fp8_block", "autoround_b4_g64_one_b8"),
        *("modelopt_nvfp4", "bnb_nf4_double", "bitnet_bitlinear"),
    ],
)
def test_two_ranks(engines, name):
    assert_serves(engines, name, tensor_parallel_size=2)


@pytest.mark.engine
@several_ranks
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_gpt_oss_on_two_ranks(engines, expert_parallel, tmp_path):
    def double(tensors):  # its class gives no two ranks the same KV head
        tensors |= {key: torch.cat([t, t]) for key, t in tensors.items() if re.search("[kv]_proj", key)}

    folder = changed_fixture(name := "gptoss_mxfp4_moe", tmp_path / "model", tensors=double)
    options = {"hf_overrides": {"num_key_value_heads": 2}, "enable_expert_parallel": expert_parallel}
    assert_serves(engines, name, folder, tensor_parallel_size=2, **options)


@pytest.mark.parametrize("name", WRITERS_FIXTURES)
def test_with_no_flag_stock_vllm_keeps_what_it_accepts(name):
    register()
    method = ModelConfig(str(writers_fixture(name)[0]), skip_tokenizer_init=True, dtype="bfloat16").quantization
    assert method == CLAIMED[name] if name in CLAIMED else method not in ("quantplug", "gptq_torch", None)


@pytest.mark.engine
@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["int4-g64", "int4-g128-sym-a8", "int4-g64-a8", "fp8-block", "nvfp4", "mxfp4"])
def test_stock_vllm_serves_what_we_write(engines, recipe, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 2, "initializer_range": 0.04}
    model, ids = quantplug.quantize_model(tiny_llama(**sizes).bfloat16(), recipe), list(range(3, 200, 7))
    quantplug.save_model(model, tmp_path / "model", "compressed-tensors")
    use_stock_vllm(monkeypatch)
    monkeypatch.setenv("VLLM_DEEP_GEMM_WARMUP", "skip")  # it compiles for batches that this test never runs
    (served,) = engines.run(tmp_path / "model", ids, dtype="bfloat16", enforce_eager=True)
    dense = quantplug.dequantize_model(model).float()
    has_fp8 = recipe in ("int4-g128-sym-a8", "fp8-block", "mxfp4")  # the last by Humming's own choice
    inherent = inherent_gap(dense, ids, served, torch.bfloat16, has_fp8)
    assert largest_gap(served, logits_of(dense, ids)) <= 2 * inherent
    assert "quantplug" not in engines.log.replace(str(tmp_path), "").split()
