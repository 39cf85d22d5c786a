"""Fusion with no compiler: which modules are known by what they compute, and that a model's results stay the same."""

import logging
import re
from functools import partial
from unittest import mock

import architectures
import pytest
import torch
from local_server import HAS_GPU
from torch import nn
from torch.nn import functional
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor import parameter
from vllm.model_executor.layers import activation, layernorm, linear

from quantplug import dequantize_model, encode, quantize_model, save_model
from quantplug.kernels import KERNELS
from quantplug.methods import BitBLASConfig
from quantplug.serving.fusion import steps
from quantplug.serving.fusion.modules import FirstPass, FusedStep, _WatchedResult
from quantplug.serving.fusion.steps import GateForm, NormForm, form_of_gate, form_of_norm
from tests import children
from tests.checkpoints import in_layers, write_gptq, write_lora
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of, rounding_gap
from tests.support import make_weight, relative_error, run_step_with_a_copy, tiny_model

WIDTH = 128
IDS = list(range(3, 200, 7))
CPU = torch.device("cpu")
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])


@pytest.fixture(autouse=True)
def outside_an_engine(monkeypatch):
    for module in (linear, parameter):
        monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: 0)
        monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(steps, "FUSING_KERNELS", ("torch",))
    monkeypatch.setattr(KERNELS["torch"], "run_step", run_step_with_a_copy)
    config = VllmConfig(device_config=DeviceConfig("cpu"), compilation_config={"custom_ops": ["none"], "mode": 0})
    with set_current_vllm_config(config), torch.no_grad():
        yield


class Computes(nn.Module):
    """A module that computes any function of its arguments, and of itself if it has a weight."""

    def __init__(self, function, has_weight=False):
        super().__init__()
        self.function = partial(function, self) if has_weight else function
        self.scale = nn.Parameter(torch.ones(WIDTH)) if has_weight else None
        self.dropout = 0.0
        self.tiny = 1e-5

    def forward(self, *arguments):
        return self.function(*arguments)


def of_halves(function):
    return Computes(lambda x: function(*x.chunk(2, 1)))


@each_dtype
@pytest.mark.parametrize("width", [8, 520])
@pytest.mark.parametrize(
    ("function", "form"),
    [
        (activation.SiluAndMul.forward_native, GateForm("silu", 0)),
        (partial(activation.MulAndSilu.forward_native, None), GateForm("silu", 1)),
        (of_halves(lambda gate, up: functional.gelu(gate) * up), GateForm("gelu", 0)),
        (of_halves(lambda gate, up: functional.gelu(gate, approximate="tanh") * up), GateForm("gelu_tanh", 0)),
        (of_halves(lambda gate, up: functional.silu(gate.clamp(max=1000)) * up), None),
        (of_halves(lambda gate, up: functional.silu(gate) * up.clamp(min=-1000)), None),
        (of_halves(lambda gate, up: functional.silu(gate) * up * 1.03), None),
        (of_halves(lambda gate, up: gate * (1.702 * gate).sigmoid() * up), None),
        (of_halves(lambda gate, up: gate.relu() * up), None),
        (Computes(lambda x: functional.silu(x[:, ::2]) * x[:, 1::2]), None),
        (Computes(lambda x: activation.SiluAndMul.forward_native(x)[:8]), None),
    ],
)
def test_a_gate_is_known_by_what_it_computes(function, form, width, dtype):
    assert form_of_gate(function, width, dtype, CPU) == form


def normalized(x, epsilon=1e-5):
    return functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon).to(x.dtype)


def in_place(module, x, residual):
    residual += x
    return x.copy_(normalized(residual) * module.scale), residual


@each_dtype
def test_a_norm_is_known_by_what_it_computes(dtype):
    for arguments in ((1, False), (2, False), (2, True)):
        plain = layernorm.RMSNorm(WIDTH, 1e-6).to(dtype)
        gemma = layernorm.GemmaRMSNorm(WIDTH, 1e-5).to(dtype)
        assert form_of_norm(plain, *arguments) == NormForm("weight", 1e-6, 0.0, overwrites_residual=False)
        assert form_of_norm(gemma, *arguments) == NormForm("weight", 1e-5, 1.0, overwrites_residual=False)
    overwriting = Computes(in_place, has_weight=True).to(dtype)
    assert form_of_norm(overwriting, 2, True) == NormForm("scale", 1e-5, 0.0, overwrites_residual=True)
    assert torch.equal(overwriting.scale, torch.ones(WIDTH, dtype=dtype))


@each_dtype
@pytest.mark.parametrize(
    "function",
    [
        lambda module, x: normalized(x),
        lambda module, x: normalized(x) * module.scale.abs(),
        lambda module, x: normalized(x) * module.scale * 1.03,
        lambda module, x: normalized(x, 2e-5) * module.scale,
        lambda module, x: normalized(2 * x) * module.scale,
        lambda module, x: normalized(x - x.mean(1, keepdim=True)) * module.scale,
        lambda module, x: normalized(x.view(-1, 2, WIDTH // 2)).view(x.shape) * module.scale,
    ],
)
def test_other_norms_are_not_mistaken_for_it(function, dtype):
    """Under the weight of ones that the module holds, the first two would be right."""
    assert form_of_norm(Computes(function, has_weight=True).to(dtype), 1, False) is None


def test_a_norm_that_returns_another_sum_is_not_mistaken_for_it():
    def function(module, x, residual):
        return normalized(x + residual) * module.scale, residual

    assert form_of_norm(Computes(function, has_weight=True), 2, True) is None


def test_a_norm_over_the_columns_of_all_ranks_is_not_mistaken_for_it():
    def sample_of_rank(rank):
        with mock.patch.multiple(torch.distributed, is_initialized=lambda: True, get_rank=lambda: rank):
            return steps._norm_samples(WIDTH)[1]

    def function(module, x):
        return normalized(torch.cat([x, sample_of_rank(1)], 1))[:, :WIDTH] * module.scale

    assert form_of_norm(Computes(function, has_weight=True), 1, False) is None


def quantized_layer(rows, name):
    config = BitBLASConfig.from_config({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True})
    layer = linear.ReplicatedLinear(WIDTH, rows, bias=True, quant_config=config, prefix=name, return_bias=False)
    for key, tensor in encode(make_weight(rows, WIDTH, zero="symmetric"), "gptq")[0].items():
        getattr(layer, key).weight_loader(getattr(layer, key), tensor)
    layer.quant_method.process_weights_after_loading(layer)
    layer.bias.normal_()
    return layer


class Block(nn.Module):
    """A norm and a gated MLP. `between` gets the norm's result before the first layer does."""

    def __init__(self, between=lambda y: y):
        super().__init__()
        self.between = between
        self.norm = Computes(in_place, has_weight=True)
        self.norm.scale.normal_()
        self.gate_up = quantized_layer(2 * WIDTH, "gate_up")
        self.side = quantized_layer(WIDTH, "side")
        self.gate = Computes(activation.SiluAndMul.forward_native)
        self.down = quantized_layer(WIDTH, "down")

    def forward(self, x, residual):
        y, _ = self.norm(x, residual)  # It relies on the sum that the norm leaves in `residual`.
        return self.down(self.gate(self.gate_up(self.between(y)))) + self.side(y) + residual


def fuse_and_check(block, before_check=lambda: None):
    """Fuse during a pass over zeros, as in the warm-up of a multimodal model. Return the names of the fused modules."""
    FirstPass(block).attach()
    with torch.inference_mode():
        block(*torch.zeros(2, 4, WIDTH))
    fused = [name for name, module in block.named_children() if isinstance(module.forward, FusedStep)]
    before_check()
    inputs = [torch.randn(2, 7, WIDTH), torch.randn(2, 0, WIDTH), torch.randn(2, WIDTH, 3).mT]
    with torch.inference_mode():
        results = [block(*each.clone()) for each in inputs]
        for module in block.children():
            vars(module).pop("forward", None)
        for result, each in zip(results, inputs, strict=True):
            assert type(result) is torch.Tensor
            torch.testing.assert_close(result, block(*each), rtol=1e-4, atol=1e-4)
    assert not any(module._forward_hooks for module in block.modules())
    return fused


def test_steps_are_fused_and_the_log_tells_which(caplog):
    caplog.set_level(logging.INFO)
    assert fuse_and_check(Block(lambda y: y if y.shape[0] == y.size(0) else None)) == ["norm", "gate"]
    table = "Fused 2 norms and gated activations into 3 matmuls:\nLayers +Step before\n"
    assert re.search(table + "down +silu gate\ngate_up +norm\nside +not fused\n", caplog.text)


def test_the_layer_takes_the_copy_that_the_step_made():
    block = Block()
    FirstPass(block).attach()
    block(*torch.zeros(2, 4, WIDTH))
    with mock.patch("quantplug.serving.linear.apply_parts", return_value=0) as unfused:
        block(*torch.randn(2, 4, WIDTH))
    assert [call.args[0] for call in unfused.call_args_list] == [block.side]


def doubled_behind_torchs_back(y):
    y.numpy()[...] *= 2
    return y


@pytest.mark.parametrize("between", [lambda y: y.mul_(2), doubled_behind_torchs_back, lambda y: y * 2])
def test_a_result_that_is_used_on_its_way_is_not_fused(between):
    assert fuse_and_check(Block(between)) == ["gate"]


def test_a_result_that_changes_only_after_the_warm_up_is_read_afresh():
    block = Block()

    def change_a_view(y):
        y[:, :5] *= 2
        return y

    assert fuse_and_check(block, lambda: setattr(block, "between", change_a_view)) == ["norm", "gate"]


def test_a_norm_follows_a_weight_that_a_reload_replaces():
    block = Block()
    assert "norm" in fuse_and_check(block, lambda: setattr(block.norm, "scale", nn.Parameter(torch.randn(WIDTH))))


def test_a_step_that_our_kernel_lacks_is_named(caplog):
    caplog.set_level(logging.INFO)
    block = Block()
    block.gate = of_halves(lambda gate, up: gate.relu() * up)
    assert fuse_and_check(block) == ["norm"]
    assert re.search("down +not fused: our kernel does not compute its Computes", caplog.text)


def test_a_module_that_fails_on_the_sample_stays_as_it_is(caplog):
    def gate_of_few_rows(x):
        assert len(x) < 10, "too many rows"
        return activation.SiluAndMul.forward_native(x)

    caplog.set_level(logging.INFO)
    block = Block()
    block.gate = Computes(gate_of_few_rows)
    assert fuse_and_check(block) == ["norm"]
    assert re.search("down +not fused: its Computes fails on our sample with .*too many rows", caplog.text)


def test_two_models_that_share_a_gate_each_get_their_own():
    target, drafter = Block(), Block()
    drafter.gate = shared = target.gate
    FirstPass(drafter).attach()
    assert fuse_and_check(target) == ["norm", "gate"]
    drafter(*torch.zeros(2, 4, WIDTH))
    assert isinstance(drafter.gate.forward, FusedStep) and not isinstance(shared.forward, FusedStep)


def test_no_compiler_sees_a_watched_result():
    seen = []
    between = torch.compile(lambda y: y + 0, backend=lambda graph, inputs: seen.extend(map(type, inputs)) or graph)
    assert fuse_and_check(Block(between)) == ["gate"]
    assert torch.Tensor in seen and _WatchedResult not in seen


def fused_layers(log):
    """Return the step before each layer that has one, from the log's table, by the layer's name below its block."""
    return set(re.findall(r"layers\.(\S+) +(norm|\w+ gate)$", log, re.MULTILINE))


def run_qwen35_for_cuda(kind, folder):
    """Return the relative change that fusion makes to vLLM's CUDA class, with torch in place of its Triton kernels."""
    from vllm.forward_context import set_forward_context
    from vllm.models.qwen3_5.nvidia import model as qwen

    def add_and_norm(x, residual, weight, epsilon):
        return normalized(x if residual is None else residual.add_(x), epsilon) * (weight + 1)

    def delta_net(mixed_qkv, b, a, out, layer_name):
        out.copy_(mixed_qkv[:, : out[0].numel()].view(out.shape) * (a + b)[..., None])

    import tests.serving.fuses_on_cpu  # noqa: F401

    qwen.gemma_add_rms_norm = add_and_norm
    qwen.fused_gdn_gated_rms_norm = lambda x, z, out, **_: out.copy_(x * z.sigmoid())
    torch.ops.vllm.qwen_gdn_attention_core = delta_net
    architectures.write_twins(kind, folder, routes_to_all=True)
    options = {"quantization": "quantplug", "additional_config": {"quantplug": {"fuse": True}}}
    model = architectures.load(folder / "gptq", 0, 1, **options)
    for layer in model.modules():
        layer.cpu_linear = functional.linear  # vLLM sets it after a load, for dense layers
    attention = model.model.layers[3].self_attn
    attention.use_fused_output_gate = False
    attention.attn.forward = lambda query, key, value: query + key.sum() + value.sum()
    with torch.inference_mode(), set_forward_context(None, model.quantplug_loading.state.vllm_config):
        unfused, fused = (model(torch.tensor(IDS), torch.arange(len(IDS))) for _ in range(2))
    return relative_error(fused, unfused)


@pytest.mark.skipif(HAS_GPU, reason="the engine's test runs this class there")
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_which_modules_of_qwen35_are_fused(kind, tmp_path):
    assert children.call(run_qwen35_for_cuda, kind, tmp_path, log=tmp_path / "log") < 1e-5
    expected = {("{0-2}.linear_attn.in_proj_qkvz", "norm"), ("3.self_attn.qkv_proj", "norm")}
    if kind == "qwen3_5_text":
        expected |= {("{0-3}.mlp.gate_up_proj", "norm"), ("{0-3}.mlp.down_proj", "silu gate")}
    else:
        expected |= {("{0-3}.mlp.shared_expert.down_proj", "silu gate")}
    assert fused_layers((tmp_path / "log").read_text()) == expected


@pytest.mark.engine
@pytest.mark.parametrize(
    "kind", ["qwen3", "gemma3_text", "qwen3_moe", "lora", pytest.param("qwen3_5_text", marks=pytest.mark.gpu)]
)
def test_engine_serves_the_same_with_modules_fused(engines, kind, tmp_path):
    """On a GPU, the model runs in CUDA graphs with no compiler, and so is fused unasked."""
    folder = tmp_path / "gptq"
    model = architectures.tiny_model(kind) if kind == "qwen3_5_text" else tiny_model(kind.replace("lora", "qwen3"))
    if kind == "qwen3_moe":
        save_model(quantize_model(model.half(), "int4-g32"), folder, "gptq")
        dequantize_model(model).float()
    else:
        write_gptq(folder, model, in_layers("int4-g32"))
    options = {"quantization": "quantplug", "imports": ["tests.serving.fuses_on_cpu"]}
    step = {}
    if kind == "lora":
        step = {"lora": write_lora(tmp_path / "adapter", model)}
        options |= {"enable_lora": True, "max_lora_rank": 8}
    is_coarse = HAS_GPU and kind in ("gemma3_text", "qwen3_5_text")  # vLLM refuses them in float16
    options |= {"dtype": "bfloat16"} if is_coarse else {}
    if not HAS_GPU:
        options |= {"enforce_eager": True, "additional_config": {"quantplug": {"fuse": True}}}
    elif kind != "qwen3_5_text":  # which vLLM runs with no compiler anyway
        options |= {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    served, reloaded = engines.run(folder, IDS, [step, step | {"reload": folder}], **options)
    assert served == reloaded

    gate = "gelu_tanh gate" if kind == "gemma3_text" else "silu gate"
    steps_by_layer = {name.rpartition(".")[2]: step for name, step in fused_layers(engines.log)}
    expected = {"qkv_proj": "norm"} | ({} if kind == "qwen3_moe" else {"gate_up_proj": "norm", "down_proj": gate})
    assert steps_by_layer == expected | ({"in_proj_qkvz": "norm"} if kind == "qwen3_5_text" else {})
    limit = 2 * rounding_gap(model, IDS, served, torch.bfloat16) if is_coarse else LOGPROB_TOLERANCE / 2
    if kind == "qwen3_5_text":  # vLLM's recurrent kernels round more than transformers does
        (unfused,) = engines.run(folder, IDS, **options, additional_config={"quantplug": {"fuse": False}})
        limit += largest_gap(unfused, logits_of(model, IDS))
    assert largest_gap(served, logits_of(model, IDS)) <= limit
