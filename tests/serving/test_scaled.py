"""ModelOpt's mixed files and MXFP8 on the real engine, and who serves them with no flag."""

import re
from functools import partial

import pytest
from vllm.config import ModelConfig

from quantplug.methods import register
from tests import scaled_files as files
from tests.engines import KERNEL_LINE, LOGPROB_TOLERANCE, largest_gap, logits_of
from tests.support import tiny_llama

IDS = list(range(3, 179, 11))  # too few tokens for FP8 activations
ALGORITHMS = {  # by the end of a module's name. The three shards of qkv_proj differ
    "q_proj": ({"quant_algo": "FP8"}, files.fp8),
    "k_proj": ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, files.fp8_by_row),
    "v_proj": ({"quant_algo": "FP8_PB_WO"}, files.modelopt_block_fp8),
    "o_proj": ({"quant_algo": "INT8_PB_WO", "group_size": 32}, partial(files.signed_integers, bits=8, group_size=32)),
    "gate_proj": ({"quant_algo": "NVFP4", "group_size": 16}, files.nvfp4),
    "up_proj": ({"quant_algo": "NVFP4", "group_size": 16}, files.nvfp4),
    "down_proj": ({"quant_algo": "MXFP8"}, files.mxfp8),
    "lm_head": ({"quant_algo": "W4A16_NVFP4", "group_size": 16}, files.nvfp4),
}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
TABLE = {"quantized_layers": {"lm_head": {"quant_algo": "NVFP4"}}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}


def llama():
    return tiny_llama(hidden_size=256, intermediate_size=384, num_attention_heads=4, num_key_value_heads=2)


def assert_serves(engines, folder, twin, schemes):
    (served,) = engines.run(folder, IDS, quantization="quantplug", max_model_len=64)
    assert largest_gap(served, logits_of(twin, IDS)) <= LOGPROB_TOLERANCE
    lines = re.findall(r"Kernel \w+ serves \S+", engines.log)
    assert {line.split()[-1] for line in lines} == schemes
    assert all(line.startswith(KERNEL_LINE) and "unpack" not in line for line in lines)


@pytest.mark.engine
def test_a_mixed_modelopt_file(engines, tmp_path):
    """Its table of layers is only in the side file, as in older exports."""
    twin = llama()
    leaves = {name: name.rpartition(".")[2] for name, _ in twin.named_modules()}
    layers = {name: ALGORITHMS[leaf][0] for name, leaf in leaves.items() if leaf in ALGORITHMS}
    side_file = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    writers = {f"{leaf}$": writer for leaf, (_, writer) in ALGORITHMS.items()}
    folder = files.write_model(tmp_path / "model", twin, writers, MIXED, side_file)
    schemes = {"fp8", "fp8-block-weight-only", "int8-g32-sym", "nvfp4", "fp8-g32-weight-only"}
    assert_serves(engines, folder, twin, schemes)


@pytest.mark.engine
def test_an_mxfp8_file(engines, tmp_path):
    twin = llama()
    writers = {"_proj$": partial(files.mxfp8, name="weight_scale_inv")}
    folder = files.write_model(tmp_path / "model", twin, writers, {"quant_method": "mxfp8"})
    assert_serves(engines, folder, twin, {"fp8-g32-weight-only"})
    assert "it keeps 16 bits" in engines.log


@pytest.mark.parametrize(
    ("config", "side_file", "is_claimed"),
    [
        (MIXED | TABLE, None, False),
        (MIXED, MIXED | TABLE, False),
        (None, {"quant_algo": "MIXED_PRECISION"} | TABLE, False),
        ({"quant_method": "modelopt", "quant_algo": "MXFP8"}, None, False),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, None, False),
        ({"quant_method": "mxfp8"}, None, False),
        ({"quant_method": "fp8", "activation_scheme": "dynamic", "store_dtype": "mxfp4"}, None, False),
        (AUTO_ROUND | {"data_type": "mx_fp"}, None, False),
        (AUTO_ROUND | {"backend": "gptq:marlin"}, None, False),
        (AUTO_ROUND | {"data_type": "nv_fp", "group_size": 16}, None, True),
        ({"quant_algo": "FP8", "producer": {"name": "modelopt"}}, None, True),
        (None, {"quant_algo": "W4A16_NVFP4"}, True),
    ],
    ids=str,
)
def test_who_serves_a_file(config, side_file, is_claimed, tmp_path):
    register()
    folder = files.write_model(tmp_path / "model", tiny_llama(), {}, config, side_file)
    resolve = partial(ModelConfig, str(folder), skip_tokenizer_init=True, dtype="bfloat16")
    assert (resolve().quantization == "quantplug") == is_claimed
    assert resolve(quantization="quantplug").quantization == "quantplug"
