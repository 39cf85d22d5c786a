"""Which checkpoints quantplug claims, as vLLM's own config resolves it."""

import tomllib
from pathlib import Path

import pytest
import torch
import vllm
from packaging.requirements import Requirement
from transformers import Llama4Config, Llama4TextConfig, LlamaConfig, Qwen2MoeConfig, Qwen3MoeConfig
from vllm.model_executor.layers.quantization import get_quantization_config

from quantplug import quantize
from quantplug.formats import describe
from quantplug.methods import BitBLASConfig, GPTQTorchConfig, register
from quantplug.version import TESTED_VLLM

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
HQQ = {"quant_method": "hqq", "quant_config": {"weight_quant_params": {"nbits": 4}}}
NAMES = ("bitblas", "gptq_bitblas", "gptq_torch", "hqq", "quantplug")


def claimants(config, flag=None):
    register()
    return [name for name in NAMES if get_quantization_config(name).override_quantization_method(config, flag)]


def test_registration_can_be_repeated():
    register()
    register()
    assert get_quantization_config("bitblas") is BitBLASConfig


@pytest.mark.parametrize(
    "config",
    [
        GPTQ,
        GPTQ | {"bits": 8, "group_size": -1, "desc_act": True, "pack_dtype": "int32"},
        GPTQ | {"checkpoint_format": "gptq_v2"},  # it never reads a symmetric layer's zero-points
        GPTQ
        | {"dynamic": {r"+:.*\.1[0-5]\..*": {"bits": 8}, "-:.*(gate|up)_proj": {}, ".*down_proj": {"group_size": 32}}},
        GPTQ | {"dynamic": {"lm_head": {"bits": 8, "group_size": 32, "sym": True}}, "lm_head": True},
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        {"quant_method": "", "load_in_4bit": True},
    ],
)
def test_what_stock_serves_is_left_alone(config):
    assert claimants(config) == claimants(config, "gptq") == []


@pytest.mark.parametrize(
    "changes",
    [
        *({"bits": bits} for bits in (2, 3, 5, 6, 7, "4", 4.0)),
        *({"group_size": size} for size in (16, 256, None)),
        {"sym": False},
        {"desc_act": True},
        {"sym": None},
        {"desc_act": None},
        {"quant_method": ""},
        {"pack_dtype": "int16"},
        {"rotation": "hadamard"},
        {"format": "marlin"},
        {"dynamic": {".*o_proj": {"bits": 3}}},
        {"dynamic": {".*v_proj": {"bits": 8}}},
        {"dynamic": {".*up_proj": {"group_size": 32}}},
        {"dynamic": {r"-:model\.layers\.7\.self_attn\.[qk]_proj": {}}},
        {"dynamic": {"model.embed_tokens": {"bits": 8}}},
        {"dynamic": {"(": {}}},
    ],
    ids=str,
)
def test_what_stock_refuses_or_misreads_is_claimed(changes):
    assert claimants(GPTQ | changes) == claimants(GPTQ | changes, "gptq") == ["gptq_torch"]
    assert claimants(GPTQ | changes, "humming") == []


@pytest.mark.parametrize("pattern", [".*down_proj", r".*shared_expert\.(gate|up)_proj"])
def test_rules_that_only_a_model_with_experts_misreads(pattern):
    config, override = GPTQ | {"dynamic": {pattern: {"bits": 8}}}, GPTQTorchConfig.override_quantization_method
    assert (override(config, None, LlamaConfig()), override(config, None, Qwen2MoeConfig())) == (None, "gptq_torch")


def test_llama4_is_claimed_where_stock_would_reorder_its_rows_by_halves():
    def claims(name, config, model):
        register()
        return bool(get_quantization_config(name).override_quantization_method(config, None, model))

    def compressed(recipe):
        return describe({"layer": quantize(torch.randn(128, 128), recipe)}, "compressed-tensors")

    for model in (Llama4Config(), Llama4TextConfig()):
        assert claims("gptq_torch", GPTQ, model) and claims("quantplug", compressed("int4-g32"), model)
        assert not claims("gptq_torch", GPTQ | {"dynamic": {"-:.*self_attn": {}}}, model)
        assert not claims("quantplug", compressed("int4-g32-sym"), model)
    assert not claims("gptq_torch", GPTQ, LlamaConfig())


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [("int4-g128-sym-a8", ["quantplug"]), ("int4-g128-sym", []), ("int4-g64-sym-a8", []), ("fp8", [])],
)
def test_only_what_stock_would_run_on_its_w4a8_kernel_is_claimed(recipe, expected):
    """On a busy GPU, that kernel's loader packs scales that are not yet computed."""
    assert claimants(describe({"layer": quantize(torch.randn(128, 128), recipe)}, "compressed-tensors")) == expected


def test_rules_that_change_nothing_for_stock_vllm_are_left_alone():
    assert claimants(GPTQ | {"dynamic": {"model.language_model.embed_tokens": {}}}) == []
    config, override = GPTQ | {"dynamic": {r"-:.*mlp\.gate.*": {}}}, GPTQTorchConfig.override_quantization_method
    assert override(config, None, Qwen3MoeConfig()) is None
    assert override(config, None, Qwen3MoeConfig(mlp_only_layers=[0])) == "gptq_torch"


@pytest.mark.parametrize(
    ("config", "flag", "claimant"),
    [
        (GPTQ | {"checkpoint_format": "bitblas"}, None, "bitblas"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "gptq", "bitblas"),
        (GPTQ | {"is_bitblas_format": True}, None, "bitblas"),
        (GPTQ | {"quant_method": "awq", "format": "bitblas"}, None, "bitblas"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "fp8", None),
        *((GPTQ, name, name) for name in ("bitblas", "gptq_bitblas", "gptq_torch")),
        (HQQ, None, "hqq"),
        (HQQ, "bitblas", "bitblas"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "bitblas", "bitblas"),
        ({"quant_method": "quark"}, "bitblas", None),
    ],
)
def test_other_formats_and_flags(config, flag, claimant):
    assert claimants(config, flag) == [claimant] * bool(claimant)


def test_auto_round_is_claimed_only_if_it_mixes_integers_and_floats():
    config = GPTQ | {"quant_method": "auto-round", "data_type": "int", "packing_format": "auto_round:auto_gptq"}
    layer = "model.layers.0.mlp.up_proj"
    floats = {"data_type": "mx_fp", "group_size": 32}
    assert claimants(config | {"extra_config": {layer: {"bits": 8}}}) == []
    assert claimants(config | {"extra_config": {layer: floats}}) == ["quantplug"]


def test_a_newer_vllm_is_tried_with_one_warning(monkeypatch, caplog, tmp_path):
    for version in (f"{TESTED_VLLM[-1]}.3", "9.1.0rc1"):
        monkeypatch.setattr(vllm, "__version__", version)
        for _ in range(2):
            BitBLASConfig().maybe_update_config(str(tmp_path))
    (warning,) = (record.message for record in caplog.records if "untested" in record.message)
    assert "vLLM 9.1.0rc1" in warning


def test_the_vllm_extra_names_the_tested_releases():
    extras = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    (allowed,) = (Requirement(text).specifier for text in extras["vllm"])
    assert [version for minor in range(100) if (version := f"0.{minor}") in allowed] == list(TESTED_VLLM)
    assert f"vllm=={TESTED_VLLM[-1]}.0" in extras["dev"]
