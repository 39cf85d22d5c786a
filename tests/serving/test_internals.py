"""Each name of vLLM's that quantplug/serving/internals.py leans on still does what that file says."""

import ast
import logging
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from vllm.config import DeviceConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.ir import ops  # noqa: F401 (registers them)
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization import DEPRECATED_QUANTIZATION_METHODS, QUANTIZATION_METHODS
from vllm.model_executor.layers.quantization.dequant_linear import bf16_linear
from vllm.model_executor.model_loader import DefaultModelLoader, reload
from vllm.model_executor.offloader import UVAOffloader
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

import quantplug
from quantplug.methods import HQQConfig, register
from quantplug.serving import internals
from quantplug.serving.model import ModelLoading
from quantplug.serving.state import ModelState

# vLLM's documented ways to add a quantization method, a model loader, a compiler pass and a KV cache.
PUBLIC_MODULES = {
    "vllm",
    "vllm.compilation.passes.inductor_pass",
    "vllm.config",
    "vllm.config.cache",
    "vllm.distributed",
    "vllm.model_executor.model_loader",
    "vllm.model_executor.models.utils",
    "vllm.model_executor.parameter",
    "vllm.model_executor.utils",
    "vllm.platforms",
    "vllm.plugins",
    "vllm.transformers_utils.config",
    "vllm.transformers_utils.repo_utils",
    "vllm.v1.attention.backend",
    "vllm.v1.attention.backends.registry",
    "vllm.v1.kv_cache_interface",
    *(
        f"vllm.model_executor.layers.{name}"
        for name in (
            *("attention_layer_base", "linear", "logits_processor", "vocab_parallel_embedding"),
            *("fused_moe", "fused_moe.fused_moe_method_base"),
            *("quantization", "quantization.base_config", "quantization.kv_cache"),
        )
    ),
}
TORCH_PRIVATES = {"_schema", "_C", "_disabled_torch_function_impl", "_make_wrapper_subclass"}
TORCH_PRIVATES |= {"_to_copy", "_pin_memory", "_unsafe_view", "_version"}
PACKAGE = Path(quantplug.__file__).parent
OTHER_FILES = [path for name in ("serving", "methods") for path in sorted((PACKAGE / name).rglob("*.py"))]
OTHER_FILES = [path for path in OTHER_FILES if path.name != "internals.py"]


@pytest.mark.parametrize("path", OTHER_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_no_other_file_uses_an_internal_name(path):
    """moe_lora.py implements vLLM's interface for modular kernels, which has underscores in it."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("vllm")}
    is_ours = lambda owner: ast.unparse(owner) in ("self", "cls", "super()", "tracked")  # noqa: E731
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute) and not is_ours(node.value)}
    private = {name for name in attributes if name.startswith("_") and not name.startswith("__")}
    assert private <= TORCH_PRIVATES
    assert modules <= PUBLIC_MODULES or path.name == "moe_lora.py"


def test_the_package_reads_no_frame_and_searches_no_heap():
    for path in PACKAGE.rglob("*.py"):
        assert not [
            word for word in ("_getframe", "currentframe", "get_objects", "get_referrers") if word in path.read_text()
        ]


@pytest.mark.parametrize("name", internals.NORM_OPS)
def test_norm_ops(name):
    op = getattr(torch.ops.vllm_ir, name.partition("::")[2]).default
    assert op.name() == name
    assert {"x", "weight", "epsilon", "variance_size"} <= {argument.name for argument in op._schema.arguments}


def test_only_a_plain_softmax_router_gets_another_top_k():
    from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

    others = {"scoring_func": "sigmoid"}, {"custom_routing_function": print}, {"e_score_correction_bias": torch.ones(4)}
    assert not any(internals.is_softmax_router(create_fused_moe_router(2, 4, **each)) for each in others)
    router = create_fused_moe_router(2, 4)
    assert internals.is_softmax_router(router)
    chosen = torch.ones(1, 2), torch.tensor([[3, 1]], dtype=torch.int32)
    internals.replace_top_k(router, lambda logits, is_padding: chosen)
    torch.testing.assert_close(router.select_experts(None, torch.zeros(1, 4)), chosen)


def test_the_low_latency_gemm_takes_our_arguments(monkeypatch):
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "is_cuda", lambda _: True)
    monkeypatch.setattr(type(current_platform), "is_device_capability", lambda *_: True)
    monkeypatch.setattr(ll_bf16, "is_available", lambda: True)
    with pytest.raises(ValueError, match="must have device_type=cuda"):
        internals.low_latency_gemm()(torch.ones(1, 8).bfloat16(), torch.ones(8, 8).bfloat16())


@pytest.mark.parametrize(("load_format", "expected"), [("auto", "consolidated"), ("hf", "model")])
def test_weight_files(load_format, expected, tmp_path, monkeypatch):
    for name in ("consolidated", "model"):
        save_file({"a": torch.ones(1)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "model.safetensors"}}')
    monkeypatch.setattr(internals, "get_model_cls", lambda _: nn.Module)
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    files = internals.weight_files(loader, SimpleNamespace(model=str(tmp_path), revision=None))
    assert files == [tmp_path / f"{expected}.safetensors"]


def test_check_all_loaded():
    shared = nn.Linear(2, 2)
    model = nn.ModuleDict({"first": shared, "second": shared})
    internals.check_all_loaded(model, {"second.weight", "first.bias"}, linear_layers_too=True)
    with pytest.raises(ValueError, match=r"first\.bias"):
        internals.check_all_loaded(model, {"first.weight"}, linear_layers_too=True)


def test_skip_loaders_own_check():
    loader = DefaultModelLoader(LoadConfig(model_loader_extra_config={"enable_weights_track": True}))
    assert loader.enable_weights_track
    internals.skip_loaders_own_check(loader)
    assert loader.enable_weights_track is False


def test_exempt_from_layerwise_reload_and_call_after_every_load():
    model, calls = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), []
    internals.exempt_from_layerwise_reload(model[0])
    internals.call_after_every_load(model[0], lambda: calls.append(1))
    reload.record_metadata_for_reloading(model)
    reload.initialize_layerwise_reload(model)
    assert [layer.weight.is_meta for layer in model] == [False, True]
    reload.finalize_layerwise_reload(model, None)
    assert calls == [1]


def test_wrap_head_projection():
    """tests/serving/test_drafters.py has the tests of `call_after_drafter_loads` and `call_after_target_reloads`."""
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        processor = LogitsProcessor(2)
    head = SimpleNamespace(tp_size=1, quant_method=SimpleNamespace(apply=lambda _head, x, bias: x + 1))
    internals.wrap_head_projection(processor, lambda stock, *arguments: -stock(*arguments))
    assert processor(head, torch.ones(1, 2)).tolist() == [[-2, -2]]


def test_refuse_load_plans(monkeypatch):
    monkeypatch.setattr(reload.plan, "reloads_directly", lambda _: True)
    reload.check_plannable(layer := nn.Module())
    internals.refuse_load_plans(layer)
    with pytest.raises(RuntimeError, match="load plan"):
        reload.check_plannable(layer)


def test_offload_finds_its_names(monkeypatch):
    """Only a GPU has memory to move, so test_engine.py has the rest."""
    monkeypatch.setattr(internals, "get_offloader", lambda: UVAOffloader(cpu_offload_max_bytes=1))
    assert internals.offload(nn.Linear(2, 2), "fc") is None
    assert internals._OFFLOADED in UVAOffloader._maybe_offload_to_cpu.__code__.co_names


def test_undeprecate():
    register()
    assert "fbgemm_fp8" in QUANTIZATION_METHODS and "fbgemm_fp8" not in DEPRECATED_QUANTIZATION_METHODS


def test_marlin_group_sizes():
    assert {-1, 128} <= set(internals.marlin_group_sizes())


def test_quiet_loader_registry():
    from vllm.model_executor import model_loader

    with internals.quiet_loader_registry():
        assert not model_loader.logger.isEnabledFor(logging.WARNING)
    assert model_loader.logger.isEnabledFor(logging.WARNING)


def test_a_layer_that_its_class_builds_and_drops_is_not_waited_for(monkeypatch, caplog):
    """DeepSeek V3.2's indexer does so, through `bf16_linear`."""
    for module in (linear, parameter):
        monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: 0)
        monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 1)
    config, model, engine = HQQConfig(), nn.Module(), VllmConfig(device_config=DeviceConfig("cpu"))
    state = ModelState(None, config.recipe, config.targets, vllm_config=engine)
    with set_current_vllm_config(engine), state.building():
        model.wk = bf16_linear(lambda **own: linear.ReplicatedLinear(64, 8, False, prefix="wk", **own), config)
        model.wq = linear.ReplicatedLinear(64, 8, False, prefix="wq", quant_config=config)
    model.load_weights = None
    described = SimpleNamespace(model="m", runner_type="pooling", hf_config=None)
    weights = ModelLoading(model, state, described, checks_dense_tensors=True)
    weights.fill_with_dummies()
    with caplog.at_level(logging.INFO):
        weights.end_first_load()
    assert [line.split()[:2] for line in caplog.messages[-1].splitlines()[2:]] == [["wk", "dense"], ["wq", "int4-g64"]]


def test_the_engines_arguments_are_wrapped_once():
    """tests/serving/test_handover.py shows that an engine uses the revised config."""
    register()
    register()
    assert not hasattr(EngineArgs.create_model_config.__wrapped__, "__wrapped__")


def test_the_choice_of_a_method_is_tracked_once():
    """tests/serving/test_fused_claims.py shows that the methods see the model while it chooses."""
    register()
    register()
    assert not hasattr(ModelConfig._verify_quantization.__wrapped__, "__wrapped__")
    assert internals.model_config_choosing_method() is None


def test_an_algorithm_that_vllm_cannot_name_reaches_the_methods():
    register()
    register()
    normalize = ModelArchConfigConvertorBase._normalize_quantization_config

    def side_file(algorithm):
        content = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
        return SimpleNamespace(quantization_config=content)

    assert not hasattr(normalize.__wrapped__, "__wrapped__")
    assert normalize(None, side_file("MXFP8"))["quant_method"].startswith("modelopt")
    with pytest.raises(ValueError, match="W4A8_AWQ"):
        normalize(None, side_file("W4A8_AWQ"))
