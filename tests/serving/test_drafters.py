"""Speculation by MTP, EAGLE, EAGLE-3 and a draft model. With no GPU, vLLM can load a drafter but cannot run it."""

import json
import re
import shlex
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import architectures
import pytest
import torch
from local_server import HAS_GPU
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from quantplug import quantize
from tests.checkpoints import change_tensors, write_quantized_twin
from tests.commands import command
from tests.engines import LOGPROB_TOLERANCE, logits_of, rounding_gap, sleep_then_wake, start_engine

pytestmark = pytest.mark.engine

WIDTH, VOCABULARY, LAYERS, NEW_TOKENS = 128, 256, 2, 48
PROMPT = list(range(3, 200, 7))
SIZES = {"hidden_size": WIDTH, "intermediate_size": 256, "vocab_size": VOCABULARY, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.03}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
OWN_SIZES = {
    "llama": {},
    # Every token goes to all experts, so that rounding changes no route.
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}

DRAFT_VOCABULARY = 192  # of EAGLE-3
RELOADS_MTP = not version("vllm").startswith("0.35")  # vLLM reloads no other drafter
DRAFT_RECIPE = "int4-g128"

without_gpu = pytest.mark.skipif(HAS_GPU, reason="an engine with a GPU does more")
each_case = pytest.mark.parametrize(
    ("kind", "is_quantized", "head"),
    [
        ("llama", True, None),
        ("llama", False, "int8"),
        ("glm4_moe", True, "int8"),
        ("glm4_moe", False, None),
        ("qwen3_5_text", False, "int8"),
        ("eagle3", False, None),
        ("draft_model", False, "int8"),
    ],
)


@dataclass
class Pair:
    target: Path
    dense_target: Path  # what the target's files mean
    speculation: dict
    is_quantized: bool  # whether the drafter's layers are stored so
    drafter_weight: torch.Tensor  # what the files mean for the drafter's `o_proj`
    own_head: torch.Tensor | None = None  # the drafter's, if it does not share the target's


def random_model(kind, layers):
    """Its layers add little to the embedding, so that a drafter which knows only the last token is often right."""
    sizes = SIZES | OWN_SIZES[kind] | {"num_hidden_layers": layers}
    if kind == "qwen3_5_text":
        sizes["layer_types"] = ["linear_attention", "full_attention", "full_attention"][:layers]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    model.get_input_embeddings().weight.data.normal_()
    model.lm_head.weight.data.normal_(std=0.2)
    return model.half()


def write_quantized(dense, folder, is_chosen):
    """Write the chosen projections of `dense` as a GPTQ file, and make `dense` what that means."""
    tensors = {key: tensor.clone() for key, tensor in load_file(dense / "model.safetensors").items()}
    weights = {}
    for key, tensor in tensors.items():
        if key.endswith(("_proj.weight", "fc.weight")) and "eh_proj" not in key and is_chosen(key):
            weights[key.removesuffix(".weight")] = weight = quantize(tensor, "int4-g32")
            tensor.copy_(weight.dequantize())
    save_file(tensors, dense / "model.safetensors")
    return write_quantized_twin(dense, folder, weights)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def write_pair(folder, kind, is_quantized):
    """Write a GPTQ target, with an EAGLE drafter for Llama and with an MTP layer for the others."""
    if kind in ("eagle3", "draft_model"):
        return write_pair_with_own_head(folder, kind)
    dense = folder / "dense"
    random_model(kind, LAYERS + 1).save_pretrained(dense)
    tensors = {key: tensor.clone() for key, tensor in load_file(dense / "model.safetensors").items()}
    last = f".layers.{LAYERS}."
    layer = {key.partition(last)[2]: tensors.pop(key) for key in list(tensors) if last in key}
    takes_embedding = torch.eye(WIDTH, 2 * WIDTH).half()
    norm = next(tensor for key, tensor in tensors.items() if key.endswith("model.norm.weight"))
    if kind == "llama":
        drafter = {f"layers.0.{name}": tensor for name, tensor in layer.items() if "input_layernorm" not in name}
        drafter["fc.weight"] = takes_embedding
    elif kind == "glm4_moe":  # with no `shared_head.head`: vLLM puts the target's there
        layer |= {f"{name}.weight": norm.clone() for name in ("enorm", "hnorm", "shared_head.norm")}
        layer["eh_proj.weight"] = takes_embedding
        drafter = {f"model{last}{name}": tensor for name, tensor in layer.items()}
    else:
        drafter = {f"mtp.layers.0.{name}": tensor for name, tensor in layer.items()}
        drafter |= {
            f"mtp.{name}.weight": norm.clone() for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        }
        drafter["mtp.fc.weight"] = takes_embedding
    save_file(tensors if kind == "llama" else tensors | drafter, dense / "model.safetensors")
    change_config(dense, num_hidden_layers=LAYERS, num_nextn_predict_layers=1, mtp_num_hidden_layers=1)
    if kind == "qwen3_5_text":
        change_config(dense, layer_types=["linear_attention", "full_attention"])
    target = write_quantized(dense, folder / "target", lambda key: is_quantized or key not in drafter)

    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    dense_drafter = dense
    if kind == "llama":
        (dense_drafter := folder / "dense drafter").mkdir()
        save_file(drafter, dense_drafter / "model.safetensors")
        (dense_drafter / "config.json").write_text((dense / "config.json").read_text())
        change_config(dense_drafter, num_hidden_layers=1)
        own = write_quantized(dense_drafter, folder / "drafter", lambda _: True) if is_quantized else dense_drafter
        speculation |= {"method": "eagle", "model": str(own)}
    key = next(key for key in drafter if key.endswith("o_proj.weight"))
    weight = load_file(dense_drafter / "model.safetensors")[key].clone()
    change_tensors(dense, lambda tensors: [tensors.pop(key, None) for key in drafter])
    return Pair(target, dense, speculation, is_quantized, weight)


def write_pair_with_own_head(folder, method):
    """Write a GPTQ Llama, and a dense drafter with a head of its own: EAGLE-3, or a model of one layer."""
    layers = 7 if method == "eagle3" else 4  # EAGLE-3 reads layers 2, n // 2 and n - 3, which must differ.
    random_model("llama", layers).save_pretrained(dense := folder / "dense")
    target = write_quantized(dense, folder / "target", lambda _: True)
    tensors = {key: tensor.clone() for key, tensor in load_file(dense / "model.safetensors").items()}
    tensors = {key: tensor for key, tensor in tensors.items() if ".layers." not in key or ".layers.0." in key}
    head = tensors["lm_head.weight"] = tensors["lm_head.weight"] * 0.9
    weight = tensors["model.layers.0.self_attn.o_proj.weight"]
    (drafter := folder / "drafter").mkdir()
    (drafter / "config.json").write_text((dense / "config.json").read_text())
    change_config(drafter, num_hidden_layers=1)
    if method == "eagle3":
        tensors = {key.removeprefix("model.").replace("layers.0", "midlayer"): each for key, each in tensors.items()}
        del tensors["embed_tokens.weight"]
        tensors |= {key: each.repeat(1, 2) for key, each in tensors.items() if re.search("[qkv]_proj", key)}
        tensors["midlayer.hidden_norm.weight"] = tensors["norm.weight"].clone()
        tensors["fc.weight"] = torch.eye(WIDTH, 3 * WIDTH).half()
        tensors["d2t"] = torch.zeros(DRAFT_VOCABULARY, dtype=torch.int64)
        tensors["t2d"] = torch.arange(VOCABULARY) < DRAFT_VOCABULARY
        head = tensors["lm_head.weight"] = head[:DRAFT_VOCABULARY].clone()
        change_config(drafter, draft_vocab_size=DRAFT_VOCABULARY)
    save_file(tensors, drafter / "model.safetensors")
    speculation = {"method": method, "model": str(drafter), "num_speculative_tokens": 3}
    return Pair(target, dense, speculation, False, weight, head)


def engine_options(pair, head, **others):
    options = {"quantization": "quantplug", "speculative_config": pair.speculation}
    return options | {"additional_config": {"quantplug": {"head": head} | others, "gdn_prefill_backend": "triton"}}


def load_both(pair, options, rank=0, ranks=1):
    """Load the target, and the drafter by the GPU's own speculator. Return both, and the config."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import process_weights_after_loading
    from vllm.utils.import_utils import resolve_obj_by_qualname

    VllmConfig._validate_model_runner = lambda self: None  # it refuses speculation on a CPU
    target = architectures.load(pair.target, rank, ranks, **options)
    config = target.quantplug_loading.state.vllm_config
    speculation = config.speculative_config
    architectures.use_cuda_class(speculation.draft_model_config.architectures[0])
    with set_current_vllm_config(config), architectures.without_dense_kernels():
        process_weights_after_loading(target, config.model_config, torch.device("cpu"))
        speculator = resolve_obj_by_qualname(speculation.speculator_config.speculator_class)(
            config, torch.device("cpu")
        )
        speculator.load_model(target)
    return target, speculator.model, config


def head_of(model):
    """Return the weight that a model's logits come from."""
    with torch.no_grad():
        states = torch.eye(WIDTH)
        layers = [layer for layer in model.modules() if hasattr(layer, "shared_head")]
        if layers:  # its `compute_logits` has a norm first
            return model.model.logits_processor(layers[0].shared_head.head, states).T
        return model.compute_logits(states).T


def layer_of(drafter):
    (layer,) = (module for name, module in drafter.named_modules() if name.endswith("self_attn.o_proj"))
    return layer.quant_method.apply(layer, torch.eye(layer.input_size)).T


def rounded(weight, recipe=DRAFT_RECIPE):
    return quantize(weight.float(), recipe).dequantize(torch.float32) if recipe else weight.float()


def stored_head(folder):
    return load_file(folder / "model.safetensors")["lm_head.weight"]


def assert_has_4_bits(log):
    assert re.search(r"o_proj +int4-", log.partition("The drafter's layers, as quantplug serves them")[2])
    assert re.search(f"The drafter's logits come from a copy of .* in {DRAFT_RECIPE}: ", log)


def check_drafter(pair, head):
    target, drafter, _ = load_both(pair, engine_options(pair, head))
    target_head = rounded(stored_head(pair.dense_target), head and "int8-g128-sym")
    torch.testing.assert_close(head_of(target), target_head, atol=0, rtol=0)
    draft_head = rounded(target_head if pair.own_head is None else pair.own_head)
    torch.testing.assert_close(head_of(drafter)[: len(draft_head)], draft_head)
    expected = rounded(pair.drafter_weight, None if pair.is_quantized else DRAFT_RECIPE)
    torch.testing.assert_close(layer_of(drafter), expected, atol=1e-4, rtol=1e-3)
    layers = {
        name: layer for name, layer in drafter.named_modules() if name.endswith(("_proj", "fc", "routed_experts"))
    }
    return [name.rpartition(".")[2] for name, layer in layers.items() if not architectures.is_quantized(layer)]


@without_gpu
@each_case
def test_a_drafter_has_4_bits_and_the_target_keeps_its_head(engines, kind, is_quantized, head, tmp_path):
    dense_layers = engines.call(check_drafter, write_pair(tmp_path, kind, is_quantized), head)
    assert dense_layers == (["eh_proj"] if kind == "glm4_moe" else [])  # which its class builds as torch's own layer
    assert_has_4_bits(engines.log)


def check_kept(pair, options, layer_recipe, head_recipe):
    _, drafter, _ = load_both(pair, engine_options(pair, None, **options))
    layer = layer_of(drafter)
    assert torch.allclose(layer, rounded(pair.drafter_weight, layer_recipe), atol=1e-6)
    assert torch.allclose(head_of(drafter), rounded(stored_head(pair.dense_target), head_recipe), atol=1e-6)


@without_gpu
@pytest.mark.parametrize(
    ("options", "speculation", "layer_recipe", "head_recipe", "line"),
    [
        ({"quantize_drafter": False}, {}, None, None, "since the option 'quantize_drafter' is false"),
        ({}, {"quantization": "hqq"}, "int4-g64-hqq", DRAFT_RECIPE, "int4-g64"),
    ],
)
def test_a_users_choice_for_the_drafter_stands(
    engines, options, speculation, layer_recipe, head_recipe, line, tmp_path
):
    pair = write_pair(tmp_path, "llama", is_quantized=False)
    pair.speculation |= speculation
    engines.call(check_kept, pair, options, layer_recipe, head_recipe)
    assert line in engines.log


def drafter_layer(pair):
    _, drafter, _ = load_both(pair, engine_options(pair, None))
    return layer_of(drafter).tolist()


@without_gpu
@pytest.mark.parametrize("method", ["eagle3", "eagle", "mtp"])
def test_a_drafter_that_the_command_wrote_is_served_as_its_card_says(engines, method, tmp_path):
    if method == "eagle3":
        pair = write_pair_with_own_head(tmp_path, method)
    else:
        pair = write_pair(tmp_path, "llama" if method == "eagle" else "glm4_moe", is_quantized=False)
    out = tmp_path / "out"
    command("quantize", pair.speculation.get("model", pair.target), out, "--recipe", "int8-g32")
    if method == "mtp":
        pair.target = out
    else:
        pair.speculation = json.loads(shlex.split((out / "README.md").read_text().splitlines()[-1])[-1])
        pair.speculation["model"] = str(tmp_path / pair.speculation["model"])
    expected = quantize(pair.drafter_weight, "int8-g32").dequantize(torch.float32)
    torch.testing.assert_close(torch.tensor(engines.call(drafter_layer, pair)), expected, atol=1e-5, rtol=0)


def check_reload(pair, other, head):
    """Spoil what a level-2 sleep discards, and reload from `other` by the code of the GPU's model runner."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    target, drafter, config = load_both(pair, engine_options(pair, head))
    for parameter in (*target.parameters(), *(drafter.parameters() if RELOADS_MTP else ())):
        parameter.data.fill_(torch.nan if parameter.is_floating_point() else 0)
    runner = mock.MagicMock(vllm_config=config, get_model=lambda: target, get_draft_model=lambda: drafter)
    runner.on_target_weights_replaced = lambda: GPUModelRunner.on_target_weights_replaced(runner)
    with set_current_vllm_config(config):
        GPUModelRunner.reload_weights(runner, weights_path=str(other.target))
    target_head = rounded(stored_head(other.dense_target), head and "int8-g128-sym")
    torch.testing.assert_close(head_of(target), target_head, atol=0, rtol=0)
    torch.testing.assert_close(head_of(drafter), rounded(target_head))
    torch.testing.assert_close(layer_of(drafter), rounded((other if RELOADS_MTP else pair).drafter_weight))


@without_gpu
@pytest.mark.parametrize(("kind", "head"), [("qwen3_5_text", None), ("glm4_moe", "int8")])
def test_the_drafter_follows_a_reload(engines, kind, head, tmp_path):
    pair, other = (write_pair(tmp_path / name, kind, is_quantized=False) for name in ("first", "other"))
    assert not torch.equal(stored_head(pair.dense_target), stored_head(other.dense_target))
    engines.call(check_reload, pair, other, head)


def speculate(pair, options):
    """Return the greedy tokens and the share of accepted drafts: at first, after a reload, and after each sleep."""
    from vllm import SamplingParams

    is_reloaded = RELOADS_MTP and pair.speculation["method"] == "mtp"
    kept = {} if is_reloaded else {"sleep_preserve_parameter_names": ["draft.*"]}
    engine = start_engine(pair.target, disable_log_stats=False, enable_sleep_mode=True, **kept, **options)
    sampling = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, detokenize=False)

    def accepted_and_drafted():
        counts = {metric.name: getattr(metric, "value", 0) for metric in engine.get_metrics()}
        return torch.tensor([counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft")])

    def generate():
        before = accepted_and_drafted()
        (output,) = engine.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        accepted, drafted = (accepted_and_drafted() - before).tolist()
        return list(output.outputs[0].token_ids), accepted / drafted

    results = [generate()]
    engine.collective_rpc("reload_weights")
    results.append(generate())
    for level in (1, 2):
        sleep_then_wake(engine, level)
        results.append(generate())
    engine.llm_engine.engine_core.shutdown()
    return results


def assert_greedy(pair, tokens, head, dtype):
    """Each token must be the dense model's likeliest after those before it, or nearly tie with that."""
    model = AutoModelForCausalLM.from_pretrained(pair.dense_target, dtype=torch.float32)
    if head:
        model.lm_head.weight.data = quantize(model.lm_head.weight.half(), "int8-g128-sym").dequantize(torch.float32)
    logits = logits_of(model, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    places = list(enumerate(tokens, len(PROMPT) - 1))
    tie = LOGPROB_TOLERANCE if dtype == "float16" else 2 * rounding_gap(model, PROMPT + tokens, places, torch.bfloat16)
    assert (logits.amax(1) - logits[range(NEW_TOKENS), tokens]).max() <= tie


@pytest.mark.gpu
@each_case
def test_speculation_gives_the_greedy_text(engines, kind, is_quantized, head, tmp_path):
    pair = write_pair(tmp_path, kind, is_quantized)
    dtype = "bfloat16" if kind == "qwen3_5_text" else "float16"  # its kernels take no float16
    (text, accepted), *later = engines.call(speculate, pair, engine_options(pair, head) | {"dtype": dtype})
    print(f"{kind}: {accepted:.0%} of the drafts were accepted")
    assert_greedy(pair, text, head, dtype)
    assert later == [(text, accepted)] * 3
    # A drafter with wrong weights has 1 in 256. So has this EAGLE-3, which sees the last token only through attention.
    assert accepted >= 0.2 or kind == "eagle3"
    assert_has_4_bits(engines.log)


@pytest.mark.gpu
def test_vllm_can_quantize_a_drafters_copy_of_an_int8_head(engines, tmp_path):
    pair = write_pair(tmp_path, "llama", is_quantized=False)
    pair.speculation["draft_lm_head_quantization"] = "fp8"
    (text, accepted), *later = engines.call(speculate, pair, engine_options(pair, "int8"))
    assert_greedy(pair, text, "int8", "float16")
    assert later == [(text, accepted)] * 3 and accepted >= 0.2
    assert "logits come from a copy in int8" in engines.log and "draft_lm_head_quantization is set" in engines.log
