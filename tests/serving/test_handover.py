"""Who serves a checkpoint on the GPUs where stock vLLM has better kernels. Each GPU is only described."""

import logging

import pytest
import torch
from local_server import HAS_GPU
from vllm import EngineArgs
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.layers.linear import LinearBase

from quantplug.errors import CheckpointError
from quantplug.formats import format_of
from quantplug.logs import log_once
from quantplug.methods import register
from quantplug.serving import handover
from tests import scaled_files as files
from tests.engines import LOGPROB_TOLERANCE, _run, largest_gap, logits_of, rounding_gap
from tests.support import tiny_llama

AMPERE, ADA, HOPPER, B200, B300, RTX_5090 = GPUS = (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0)
BLACKWELL = {B200, B300, RTX_5090}
IDS = list(range(3, 179, 11))
SLOWER = "Stock vLLM has faster kernels"
HANDED_OVER = "quantplug hands this checkpoint over"

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCK_FP8 = FP8 | {"weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
GROUPS = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}


def modelopt(algorithm, **keys):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **keys}


def mixed(*algorithms):
    layers = {f"model.layers.{number}.mlp": {"quant_algo": name} for number, name in enumerate(algorithms)}
    return modelopt("MIXED_PRECISION", quantized_layers=layers)


def compressed(*pairs):
    groups = {
        f"group_{number}": {"targets": [f"re:.*{number}.mlp"], "weights": weights, "input_activations": inputs}
        for number, (weights, inputs) in enumerate(pairs)
    }
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "gpus"),
    [
        (BLOCK_FP8, {ADA, *BLACKWELL}),
        (modelopt("FP8_PB_WO"), {ADA, *BLACKWELL}),
        (compressed((BLOCKS, GROUPS)), {ADA, *BLACKWELL}),
        (modelopt("NVFP4"), BLACKWELL),
        (modelopt("NVFP4", config_groups={"all": {"weights": NVFP4, "input_activations": NVFP4}}), BLACKWELL),
        (modelopt("MXFP8"), BLACKWELL),
        (mixed("FP8", "NVFP4"), BLACKWELL),
        ({"quant_method": "mxfp8"}, BLACKWELL),
        (FP8 | {"moe_quant_algo": "NVFP4"}, BLACKWELL),
        (compressed((NVFP4, NVFP4)), BLACKWELL),
        (compressed((BLOCKS, None), (MXFP4, MXFP4)), BLACKWELL),
        (AUTO_ROUND | {"act_bits": 4}, BLACKWELL),
        ({"quant_method": "mxfp4"}, {B200, B300}),
        (FP8, set()),
        (FP8 | {"weight_block_size": [64, 64]}, set()),
        (modelopt("W4A16_NVFP4"), set()),
        (modelopt("NVFP4", config_groups={"all": {"weights": NVFP4, "input_activations": None}}), set()),
        (mixed("FP8", "W4A16_NVFP4"), set()),
        (compressed((NVFP4, None), (BLOCKS, None)), set()),
        (AUTO_ROUND, set()),
        ({"quant_method": "w4afp8"}, set()),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, set()),
    ],
    ids=str,
)
def test_the_gpus_on_which_stock_has_better_kernels(config, gpus):
    parsed = format_of(config).config
    assert {gpu for gpu in GPUS if handover.stock_advantage(parsed, gpu)} == gpus


@pytest.fixture
def resolve(tmp_path, monkeypatch, caplog):
    """Gives the method that an engine's arguments come to on a described GPU, with our messages in `caplog`."""

    def method(gpu, config, side_file=None, **arguments):
        monkeypatch.setattr(handover, "device_capability", lambda: gpu)
        folder = files.write_model(tmp_path / "model", tiny_llama(), {}, config, side_file)
        usual = {"quantization": "quantplug", "skip_tokenizer_init": True, "dtype": "bfloat16"}
        register()
        engine_args = EngineArgs(str(folder), **usual | arguments)
        monkeypatch.setattr(logging.getLogger("quantplug"), "parent", logging.root)
        log_once.cache_clear()
        with caplog.at_level(logging.INFO, "quantplug"):
            model_config = engine_args.create_model_config()
            VllmConfig.get_quantization_config(model_config, LoadConfig())
        return model_config.quantization

    return method


@pytest.mark.parametrize(
    ("gpu", "config", "side_file", "method"),
    [
        (ADA, BLOCK_FP8, None, "fp8"),
        (B200, modelopt("NVFP4"), None, "modelopt_fp4"),
        (RTX_5090, modelopt("MIXED_PRECISION"), mixed("FP8", "NVFP4"), "modelopt_mixed"),
        (B200, compressed((NVFP4, NVFP4)), None, "compressed-tensors"),
        (HOPPER, BLOCK_FP8, None, "quantplug"),
        (ADA, modelopt("NVFP4"), None, "quantplug"),
        (B200, modelopt("W4A16_NVFP4"), None, "quantplug"),
        (B200, None, None, "quantplug"),
        (None, BLOCK_FP8, None, "quantplug"),
    ],
    ids=str,
)
def test_the_method_that_serves(gpu, config, side_file, method, resolve, caplog):
    assert resolve(gpu, config, side_file) == method
    assert (f"{HANDED_OVER} to stock vLLM's {method}" in caplog.text) == (method != "quantplug")
    assert SLOWER not in caplog.text


@pytest.mark.parametrize(
    ("config", "arguments", "variables", "reason"),
    [
        *(
            (BLOCK_FP8, {"additional_config": {"quantplug": options}}, {}, "'quantplug' in --additional-config is set")
            for options in ({}, {"head": "int8"}, {"recipe": "int4-g128"}, {"activations": "fp8"})
        ),
        (BLOCK_FP8, {}, {"QUANTPLUG_KERNEL": "torch"}, "QUANTPLUG_KERNEL is set"),
        (BLOCK_FP8, {}, {"QUANTPLUG_FP8_ACTIVATIONS": "always"}, "QUANTPLUG_FP8_ACTIVATIONS is set"),
        (BLOCK_FP8, {"hf_overrides": {"quantization_config_dict_json": "{}"}}, {}, "dict_json is set"),
        (BLOCK_FP8, {"dtype": "float32"}, {}, "stock vLLM refuses it: torch.float32 is not supported"),
        (BLOCK_FP8 | {"activation_scheme": "static"}, {}, {}, "since stock vLLM"),
        (AUTO_ROUND | {"data_type": "nv_fp", "group_size": 16, "act_bits": 4}, {}, {}, "stock vLLM cannot read it"),
        ({"quant_algo": "NVFP4"}, {"quantization": None}, {}, "quantplug claims this"),
        (BLOCK_FP8, {"quantization": "bitblas"}, {}, "it was asked for"),
    ],
    ids=str,
)
def test_a_checkpoint_that_stays_is_said_to_be_slower(
    config, arguments, variables, reason, resolve, caplog, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resolve(B200, config, **arguments) == (arguments.get("quantization") or "quantplug")
    assert reason in caplog.text
    assert HANDED_OVER not in caplog.text
    assert [record.levelname for record in caplog.records if SLOWER in record.message] == ["WARNING"]


def test_a_config_that_quantplug_refuses_is_not_handed_over(resolve):
    with pytest.raises(CheckpointError, match="rotation_config"):
        resolve(B200, BLOCK_FP8 | {"rotation_config": {"size": 32}})


def test_the_capability_is_the_devices_own():
    assert handover.device_capability() == (torch.cuda.get_device_capability() if HAS_GPU else None)


def describe_a_b200():
    """Runs in a child. Only our rule sees that GPU: vLLM picks its kernels for the real device."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms import PlatformEnum

    handover.device_capability = lambda: B200
    linear.register_linear_kernel(linear.EmulationMxfp8LinearKernel, PlatformEnum.CPU, "mxfp8")  # it has none there


def modules_of_methods(model):
    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    return {type(layer.quant_method).__module__ for layer in layers}


def run_on_a_b200(folder, options):
    describe_a_b200()
    arguments = {"quantization": "quantplug", "dtype": "bfloat16", "max_model_len": 64, "additional_config": options}
    return _run(folder, IDS, [{}, {"ask": modules_of_methods}], (), arguments)


def mxfp8_llama(tmp_path, ignore):
    twin = tiny_llama(hidden_size=256, intermediate_size=384, num_attention_heads=2, num_key_value_heads=2)
    return files.write_model(tmp_path / "model", twin, {"_proj$": files.mxfp8}, modelopt("MXFP8", ignore=ignore)), twin


@pytest.mark.engine
@pytest.mark.parametrize(
    ("options", "module", "said", "unsaid"),
    [
        ({}, "vllm.model_executor.layers.quantization.modelopt", HANDED_OVER, SLOWER),
        ({"quantplug": {}}, "quantplug.serving.linear", SLOWER, HANDED_OVER),
    ],
    ids=["handed over", "kept"],
)
def test_an_engine_on_a_described_gpu(options, module, said, unsaid, engines, tmp_path):
    """Stock vLLM takes MXFP8 in bfloat16 only, so the bound is the usual one plus that dtype's own rounding."""
    folder, twin = mxfp8_llama(tmp_path, ignore=["lm_head"])
    served, modules = engines.call(run_on_a_b200, folder, options)
    assert modules == {module}
    assert said in engines.log
    assert unsaid not in engines.log
    bound = LOGPROB_TOLERANCE + rounding_gap(twin, IDS, served, torch.bfloat16)
    assert largest_gap(served, logits_of(twin, IDS)) <= bound


@pytest.mark.engine
def test_a_dense_layer_that_stock_would_take_for_codes_is_refused(engines, tmp_path):
    folder, _ = mxfp8_llama(tmp_path, ignore=[])
    with pytest.raises(CheckpointError, match=r"To keep it with quantplug.*\{'lm_head.weight_scale'\}"):
        engines.call(run_on_a_b200, folder, {})
