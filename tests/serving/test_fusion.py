"""The compiler pass: its rewriting on graphs of vLLM's own ops, and on a GPU the engine with it on and off."""

import logging
import re
from unittest import mock

import pytest
import torch
from local_server import HAS_GPU
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.nn import functional
from vllm.compilation.passes.inductor_pass import CallableInductorPass
from vllm.config import CompilationConfig, CompilationMode
from vllm.ir import ops  # noqa: F401 (registers them)

from quantplug import OptionError, QuantLinear, dequantize_model, kernels, quantize, quantize_model, save_model
from quantplug.serving.fusion import Fusion, set_up_fusion
from quantplug.serving.fusion.graph import PASS_SLOT, FusionPass
from tests.checkpoints import in_layers, with_act_order, write_gptq, write_lora
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of, rounding_gap
from tests.support import make_weight, tiny_llama, tiny_model

WIDTH = 64
IDS = list(range(3, 200, 7))
ir = torch.ops.vllm_ir


def rewritten(function, dtype=torch.bfloat16, fusion=None, fusing_kernels=("torch",)):
    """`function(linear, x, residual, weight)` is traced for any number of tokens, rewritten, and checked."""
    layer = QuantLinear.from_weight(make_weight(2 * WIDTH, WIDTH, group=32), dtype=dtype, kernel="torch")

    def run(x, residual, weight, *tensors):
        def linear(x):
            return kernels.matmul(x.reshape(-1, WIDTH), list(tensors), None, layer.parts[0].spec)

        return function(linear, x, residual, weight)

    def inputs(tokens):
        return *(torch.randn(shape).to(dtype) for shape in ((tokens, WIDTH), (tokens, WIDTH), WIDTH)), *layer.parts[
            0
        ].tensors(layer)

    traced = trace(run, inputs(5))
    with mock.patch("quantplug.serving.fusion.steps.FUSING_KERNELS", fusing_kernels):
        (fusion or FusionPass())(traced.graph)
    traced.graph.lint()
    traced.recompile()
    arguments = inputs(9)
    torch.testing.assert_close(traced(*arguments), run(*arguments), atol=0.06, rtol=0.02)
    return [node.target.__name__.split(".")[0] for node in traced.graph.nodes if node.op == "call_function"]


def trace(function, example):
    """As inductor has it when the pass runs: decomposed, and with a symbol for the number of tokens."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    by_token = StatelessSymbolicContext([DimDynamic.DUCK, DimDynamic.STATIC])
    fakes = [mode.from_tensor(t, static_shapes=False, symbolic_context=by_token) for t in example[:2]]
    with mode:
        return make_fx(function, select_decomp_table(), "fake")(*fakes, *map(mode.from_tensor, example[2:]))


def native(linear, x, residual, weight):
    normed, residual = ir.fused_add_rms_norm(x, residual, weight, 1e-5)
    return linear(normed), residual


def gemma(linear, x, residual, weight):
    return native(linear, x, residual, weight.float() + 1)


def transformers_back_end(linear, x, residual, weight):
    total = x[None] + residual[None]
    early = total * 2
    return linear(ir.rms_norm(total, weight, 1e-5)), total, early


@pytest.mark.parametrize(
    "function", [native, gemma, transformers_back_end, lambda linear, x, _, w: linear(ir.rms_norm(x, w, 0.5))]
)
def test_norms_are_fused(function, caplog):
    caplog.set_level(logging.INFO)
    calls = rewritten(function)
    assert "norm_matmul" in calls and not {"matmul", "add", "rms_norm", "fused_add_rms_norm"} & set(calls)
    assert "fused 1 norms and 0 gated activations into its 1 matmuls" in caplog.text


def gated(combine):
    return lambda linear, x, *_: linear(combine(*linear(x)[None].split(WIDTH, -1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "combine",
    [
        lambda gate, up: functional.silu(gate) * up,
        lambda up, gate: up * gate * gate.sigmoid(),
        lambda gate, up: functional.gelu(gate) * up,
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    ],
)
def test_gates_are_fused_however_they_are_spelled(combine, dtype):
    calls = rewritten(gated(combine), dtype)
    assert (calls.count("matmul"), calls.count("gated_matmul")) == (1, 1) and "mul" not in calls


def norm_with_two_users(linear, x, _, weight):
    normed = ir.rms_norm(x, weight, 1e-5)
    return linear(normed), normed


def gate_with_two_users(linear, x, up, _):
    activated = functional.silu(x)
    return linear(activated * up), activated


@pytest.mark.parametrize(
    "function",
    [
        norm_with_two_users,
        gate_with_two_users,
        lambda linear, x, _, w: linear(ir.rms_norm(x, w, 1e-5, WIDTH // 2)),
        lambda linear, x, _, w: linear(ir.rms_norm(x, None, 1e-5)),
        lambda linear, x, _, w: linear(ir.rms_norm(x, w * 2, 1e-5)),
        lambda linear, x, _, w: linear(ir.rms_norm(x.view(-1, 2, WIDTH // 2), w[: WIDTH // 2], 1e-5)),
        lambda linear, x, _, w: linear(functional.silu(x) * w),
        gated(lambda gate, up: functional.silu(gate.clamp(max=50)) * up),
        gated(lambda gate, up: gate * (1.702 * gate).sigmoid() * up),
        gated(lambda gate, up: functional.silu(gate) * (up + 1)),
    ],
)
def test_what_it_does_not_know_is_left_alone(function):
    assert not {"norm_matmul", "gated_matmul"} & set(rewritten(function))


def test_sum_that_is_scaled_or_broadcast_stays_outside():
    for add in (lambda x, residual, w: torch.add(x, residual, alpha=2), lambda x, residual, w: x + w):
        calls = rewritten(lambda linear, x, residual, w, add=add: linear(ir.rms_norm(add(x, residual, w), w, 1e-5)))
        assert {"add", "norm_matmul"} <= set(calls)


def test_kernels_that_cannot_fuse_keep_inductors_own():
    assert "norm_matmul" not in rewritten(native, fusing_kernels=("cuda",))


def test_another_pass_keeps_its_place():
    seen = []
    passes = {PASS_SLOT: CallableInductorPass(seen.append, uuid="other")}
    config = CompilationConfig(mode=CompilationMode.VLLM_COMPILE, backend="inductor", inductor_compile_config=passes)
    for _ in range(2):
        assert set_up_fusion(config, fuse=None) is Fusion.IN_GRAPH
    installed = config.inductor_compile_config[PASS_SLOT]
    assert "norm_matmul" in rewritten(native, fusion=installed)
    assert len(seen) == 1 and installed.uuid() != FusionPass().uuid()


def test_a_graph_that_an_earlier_pass_left_unsorted():
    def unsort(graph):
        (norm,) = (node for node in graph.nodes if node.target is ir.fused_add_rms_norm.default)
        graph.output_node().prepend(norm)

    assert "norm_matmul" in rewritten(native, fusion=FusionPass(CallableInductorPass(unsort, uuid="other")))


def test_the_option_turns_it_off():
    config = CompilationConfig(mode=CompilationMode.VLLM_COMPILE, backend="inductor")
    assert set_up_fusion(config, fuse=False) is Fusion.NOWHERE
    assert PASS_SLOT not in config.inductor_compile_config


def test_a_model_that_neither_way_reaches_says_so(caplog):
    caplog.set_level(logging.INFO)
    eager = CompilationConfig(mode=CompilationMode.NONE, cudagraph_mode="NONE")
    assert set_up_fusion(eager, fuse=None) is Fusion.NOWHERE
    assert "not fused into our matmuls, since CUDA graphs are off" in caplog.text
    assert set_up_fusion(eager, fuse=True) is Fusion.IN_MODULES
    graphed = CompilationConfig(mode=CompilationMode.NONE, cudagraph_mode="FULL")
    assert set_up_fusion(graphed, fuse=None) is Fusion.IN_MODULES
    compiled_by_torch = CompilationConfig(mode=CompilationMode.STOCK_TORCH_COMPILE)
    assert set_up_fusion(compiled_by_torch, fuse=None) is Fusion.NOWHERE
    with pytest.raises(OptionError, match="'fuse' cannot apply"):
        set_up_fusion(compiled_by_torch, fuse=True)


def fusion_counts(log):
    """Return the norms, the gated activations and the matmuls, summed over the graphs that a log tells of."""
    counts = re.findall(r"fused (\d+) norms and (\d+) gated activations into its (\d+)", log)
    return [sum(map(int, each)) for each in zip(*counts, strict=True)]


@pytest.mark.engine
@pytest.mark.skipif(HAS_GPU, reason="the test below does the same with the real kernels")
@pytest.mark.parametrize(("kind", "ranks"), [("llama", 1), ("qwen3", 2)])
def test_on_the_graph_that_vllm_compiles(engines, kind, ranks, tmp_path):
    """Llama runs on vLLM's transformers back end, and Qwen3 on a class of its own. Each has two layers."""
    model = tiny_model(kind)
    folder = write_gptq(tmp_path / "model", model, in_layers("int4-g32"))
    options = {"tensor_parallel_size": ranks, "imports": ["tests.serving.compiled_on_cpu"]}
    (served,) = engines.run(folder, IDS, **options)
    assert largest_gap(served, logits_of(model, IDS)) <= LOGPROB_TOLERANCE
    assert fusion_counts(engines.log) == [4 * ranks, 2 * ranks, 8 * ranks]
    # vLLM's all-reduce fusion needs a GPU. Its place among the passes must still see all that it matches.
    seen = re.findall(r"vLLM's own passes see (\d+) norms after an all-reduce", engines.log)
    assert seen == (["5", "5"] if ranks == 2 else ["0"])


def down_with_act_order(name, dense):
    return (with_act_order if "down_proj" in name else quantize)(dense, "int4-g32") if "_proj" in name else None


@pytest.mark.gpu
@pytest.mark.engine
@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text", "qwen3_moe", "lora"])
def test_engine_serves_the_same_with_the_pass_on_and_off(engines, kind, fuse, tmp_path):
    model = tiny_llama() if kind == "lora" else tiny_model(kind)
    if kind == "qwen3_moe":
        save_model(quantize_model(model.half(), "int4-g32"), folder := tmp_path / "model", "gptq")
        dequantize_model(model).float()
    else:
        folder = write_gptq(tmp_path / "model", model, down_with_act_order)
    steps = [{"lora": write_lora(tmp_path / "adapter", model)} if kind == "lora" else {}]
    options = {"enable_lora": True, "max_lora_rank": 8} if kind == "lora" else {}
    if kind == "gemma3_text":  # vLLM refuses it in float16
        options = {"dtype": "bfloat16"}
    options["imports"] = ["tests.serving.compiles_afresh"]
    (served,) = engines.run(folder, IDS, steps, additional_config={"quantplug": {"fuse": fuse}}, **options)
    tolerance = LOGPROB_TOLERANCE / 2  # so that on and off are within the whole
    if kind == "gemma3_text":
        tolerance = 2 * rounding_gap(model, IDS, served, torch.bfloat16)
    assert largest_gap(served, logits_of(model, IDS)) <= tolerance
    # A router and LoRA read the same input as the matmul, so those steps stay.
    expected = {"qwen3_moe": [2, 0], "lora": [0, 0]}.get(kind, [4, 2])
    assert fusion_counts(engines.log)[:2] == (expected if fuse else [])
