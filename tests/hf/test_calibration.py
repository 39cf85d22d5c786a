"""`quantize_model(..., calibration=)`, and the samples."""

import copy
import threading

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantplug import CheckpointError, OptionError, Scheme, quantize_model
from quantplug.hf.calibration import samples, sequential
from quantplug.hf.calibration.blocks import next_block, paused_passes
from quantplug.hf.calibration.kl_estimate import estimate_kl, fisher_information
from quantplug.hf.calibration.linear import trace
from quantplug.hf.calibration.samples import write_samples
from quantplug.hf.calibration.sensitivity import mixing_gradients
from quantplug.hf.calibration.sequential import calibrate
from quantplug.hf.modules import matrices_of
from quantplug.logs import log_once
from tests.support import DEVICE, assert_same_weights, relative_error, tiny_llama, tiny_moe

CPU = torch.device("cpu")
SHORT = {"max_position_embeddings": 16}
SIZES = SHORT | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.12, "pad_token_id": 0}
KINDS = {
    "gpt_neox": {},  # attention beside the MLP
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.12},  # layers outside the blocks
    "granite": {"residual_multiplier": 0.25},
    "gemma4_text": {  # blocks take the keys and values of earlier ones, and differ in their heads
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "head_dim": 32,
        "global_head_dim": 64,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 32,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64, "head_dim": 32},
}


def tiny(kind):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | KINDS.get(kind, {}))).eval()


@torch.no_grad()
def divergence(dense, model):
    ids = torch.randint(dense.config.vocab_size, (64, 16), generator=torch.Generator().manual_seed(9))
    wanted, own = (each(ids.to(each.device)).logits.cpu().log_softmax(-1) for each in (dense, model))
    return (wanted.exp() * (wanted - own)).sum(-1).mean().item()


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(sequential, "_BATCH_TOKENS", 1024)


@pytest.mark.parametrize("kind", KINDS)
def test_any_decoder_gets_closer_to_dense(kind, caplog):
    dense = tiny(kind)
    plain = quantize_model(copy.deepcopy(dense), "int3-g32")
    calibrated = quantize_model(copy.deepcopy(dense), "int3-g32", device=DEVICE, calibration="self")
    assert [type(module) for module in plain.modules()] == [type(module) for module in calibrated.modules()]
    assert divergence(dense, calibrated) < 0.85 * divergence(dense, plain)
    assert "not calibrated" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "stages", "terms"),
    [
        ("granite", [3, 1, 2, 1], {"self_attn.o_proj": 0.25, "mlp.down_proj": 0.25}),
        ("opt", [3, 1, 1, 1], {"self_attn.out_proj": 1, "fc2": 1}),
        ("olmo2", [3, 1, 2, 1], {"post_attention_layernorm": 1, "post_feedforward_layernorm": 1}),
    ],
)
def test_shared_inputs_and_the_residual_stream_are_found(kind, stages, terms):
    with torch.no_grad(), paused_passes(tiny(kind), [torch.randint(64, (4, 16))], CPU) as passes:
        names = {module: name for name, module in next_block(passes).named_modules()}
        wiring = trace(next_block(passes), [each for each in names if isinstance(each, torch.nn.Linear)], passes[0])
    assert list(map(len, wiring.stages)) == stages
    assert {names[module]: multiple for module, multiple in wiring.residual_scales.items()} == pytest.approx(
        terms, rel=1e-3
    )


@pytest.mark.parametrize(
    ("kind", "mixing"),
    [
        ("llama", {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}),
        ("gpt_neox", {"attention.query_key_value", "mlp.dense_h_to_4h"}),  # its new norms give both one input
        ("lfm2", {"conv.in_proj"}),
    ],
)
def test_the_layers_that_mix_tokens_are_found(kind, mixing):
    with torch.no_grad(), paused_passes(tiny(kind), torch.randint(64, (3, 4, 16)), CPU) as passes:
        names = {module: name for name, module in next_block(passes).named_modules()}
        wiring = trace(next_block(passes), [each for each in names if isinstance(each, torch.nn.Linear)], passes[0])
        gradients = mixing_gradients(wiring.stages, passes)
    assert {names[layer] for layer in gradients} == mixing
    assert all(own.shape == (2 * 4 * 16, layer.out_features) for layer, own in gradients.items())


def test_an_expert_that_no_token_reaches_is_calibrated_on_the_tokens_of_others():
    model, name = tiny_moe(num_hidden_layers=1), "model.layers.0.mlp.experts"
    mlp, seen = model.model.layers[0].mlp, []
    model.model.layers[0].post_attention_layernorm.weight.data = torch.logspace(0, -2, 128)
    mlp.gate.register_forward_hook(lambda _, __, routes: (*routes[:2], routes[2].clamp(max=2)))
    mlp.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].flatten(0, 1)))
    weight = calibrate(model, {name: Scheme(3, 128)}, torch.randint(208, (32, 32)), CPU)[name].weights[3]
    dense, x = matrices_of(mlp.experts)[3].detach(), seen[0]
    plain = quantize_model(model, "int3-g128").get_submodule(name).weights(3)[0]
    errors = [relative_error(x @ each.dequantize(torch.float32).T, x @ dense.T) for each in (weight, plain)]
    assert errors[0] < 0.8 * errors[1]


def test_layers_that_nothing_calls_are_rounded_with_a_warning(caplog):
    log_once.cache_clear()
    model = tiny("llama")
    model.model.layers[0].spare = torch.nn.Linear(64, 64)
    model.model.spares = torch.nn.ModuleList([torch.nn.Linear(64, 64)])
    results = calibrate(
        model,
        dict.fromkeys(["model.layers.0.spare", "model.spares.0"], Scheme(4, 32)),
        torch.randint(64, (16, 16)),
        CPU,
    )
    assert len(results) == 2 and "not calibrated" in caplog.text
    for name, result in results.items():
        assert relative_error(result.weights[0].dequantize(), model.get_submodule(name).weight) < 0.1


def test_kl_estimate_is_the_divergence_that_a_layer_causes():
    dense, names = tiny_llama(), ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"]
    ids = torch.randint(208, (256, 16))
    fisher = fisher_information(dense, names, ids, CPU, 0)
    for name in names:
        results, model = calibrate(dense, {name: Scheme(4, 32)}, ids, CPU), copy.deepcopy(dense)
        model.get_submodule(name).weight.data = results[name].weights[0].dequantize(torch.float32)
        assert 0.5 < estimate_kl(results, fisher)[name] / divergence(dense, model) < 2
    assert all(parameter.grad is None for parameter in dense.parameters())


def test_the_seed_alone_decides_the_result():
    dense = tiny("llama").bfloat16()
    first = quantize_model(copy.deepcopy(dense), "auto-15db", calibration="self")
    dropping = copy.deepcopy(dense).train()
    dropping.model.layers[0].self_attn.attention_dropout, state = 0.5, torch.manual_seed(7).get_state()
    with torch.inference_mode():
        assert_same_weights(quantize_model(dropping, "auto-15db", calibration="self"), first)
    assert dropping.training and torch.equal(torch.get_rng_state(), state)
    with pytest.raises(AssertionError):
        assert_same_weights(quantize_model(dense, "auto-15db", calibration="self", seed=1), first)


def test_blocks_in_8_bits_write_nearly_the_same_samples(monkeypatch):
    model = tiny("llama")
    exact = write_samples(model, None, CPU, 0)
    monkeypatch.setattr(samples, "_MIN_ROUNDED_VALUES", 1024)
    assert 0.8 < (write_samples(model, None, CPU, 0) == exact).float().mean() < 1


def test_a_failure_names_the_layer_and_leaves_the_model_as_it_was():
    model, threads = tiny("llama"), threading.active_count()
    model.model.layers[1].post_attention_layernorm.weight.data *= 1e30
    before = dict(model.named_parameters())
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj: its inputs overflow"):
        calibrate(model, {"model.layers.1.mlp.up_proj": Scheme(4, 32)}, torch.randint(64, (128, 16)), CPU)
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    assert threading.active_count() == threads and not torch.backends.cuda.matmul.allow_tf32
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())


def test_models_that_cannot_be_calibrated_are_refused():
    damaged = tiny("llama")
    damaged.model.norm.weight.data[3] = torch.nan
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight holds NaN"):
        quantize_model(damaged, calibration="self")
    causes = {
        "needs a causal language model": tiny("llama").model,
        "has quantized layers": quantize_model(tiny("llama"), skip=["mlp", "lm_head"]),
    }
    for cause, model in causes.items():
        with pytest.raises(OptionError, match=cause):
            quantize_model(model, calibration="self")
