"""Speculation with a drafter, by MTP and by EAGLE. With no GPU, vLLM can load a drafter but cannot run it."""

import json
from dataclasses import dataclass
from pathlib import Path

import architectures
import pytest
import torch
from local_server import HAS_GPU
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from quantplug import quantize
from tests.checkpoints import change_tensors, write_quantized_twin
from tests.engines import LOGPROB_TOLERANCE, logits_of, rounding_gap, start_engine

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

each_case = pytest.mark.parametrize(
    ("kind", "is_quantized", "head"),
    [
        *(
            (kind, quantized, head)
            for kind in ("llama", "glm4_moe")
            for quantized in (True, False)
            for head in (None, "int8")
        ),
        ("qwen3_5_text", True, "int8"),
    ],
)


@dataclass
class Pair:
    target: Path
    dense_target: Path  # what the target's files mean
    speculation: dict
    drafter_layer: str  # one of the drafter's own, by vLLM's name
    drafter_weight: torch.Tensor  # what the files mean for that layer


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
    return Pair(target, dense, speculation, "self_attn.o_proj", weight)


def engine_options(pair, head):
    options = {"quantization": "quantplug", "speculative_config": pair.speculation}
    return options | {"additional_config": {"quantplug": {"head": head}, "gdn_prefill_backend": "triton"}}


def load_drafter(pair, head):
    """Load both as the GPU's model runner does. Return the drafter's layer, and whether it uses the target's head."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    VllmConfig._validate_model_runner = lambda self: None  # it refuses speculation on a CPU
    target = architectures.load(pair.target, 0, 1, **engine_options(pair, head))
    config = target.quantplug_loading.state.vllm_config
    architectures.use_cuda_class(config.speculative_config.draft_model_config.architectures[0])
    with set_current_vllm_config(config), architectures.without_dense_kernels():
        drafter = load_eagle_model(target, config)
    (layer,) = (module for name, module in drafter.named_modules() if name.endswith(pair.drafter_layer))
    held = layer.quant_method.apply(layer, torch.eye(layer.input_size)).T.tolist()
    heads = {module for name, module in drafter.named_modules() if name.endswith("head") and hasattr(module, "weight")}
    return (
        held,
        architectures.is_quantized(layer),
        heads == {target.lm_head},
        architectures.is_quantized(target.lm_head),
    )


@pytest.mark.skipif(HAS_GPU, reason="the test below does more")
@each_case
def test_a_drafter_loads_and_takes_the_targets_head(engines, kind, is_quantized, head, tmp_path):
    pair = write_pair(tmp_path, kind, is_quantized)
    held, is_packed, shares_head, has_int8_head = engines.call(load_drafter, pair, head)
    torch.testing.assert_close(torch.tensor(held).half(), pair.drafter_weight)
    assert (is_packed, shares_head, has_int8_head) == (is_quantized, True, head is not None)


def speculate(pair, options):
    """Return the greedy tokens before and after a reload, and the share of the drafts that were accepted."""
    from vllm import SamplingParams

    engine = start_engine(pair.target, disable_log_stats=False, **options)
    sampling = SamplingParams(max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True, detokenize=False)
    texts = []
    for _ in range(2):
        (output,) = engine.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        texts.append(list(output.outputs[0].token_ids))
        engine.collective_rpc("reload_weights")
    counts = {metric.name: getattr(metric, "value", 0) for metric in engine.get_metrics()}
    engine.llm_engine.engine_core.shutdown()
    return texts, counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]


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
    (text, reloaded), accepted = engines.call(speculate, pair, engine_options(pair, head) | {"dtype": dtype})
    print(f"{kind}: {accepted:.0%} of the drafts were accepted")
    assert_greedy(pair, text, head, dtype)
    assert reloaded == text and accepted >= 0.2  # a drafter with wrong weights has 1 in 256


@pytest.mark.gpu
def test_vllm_can_quantize_a_drafters_copy_of_an_int8_head(engines, tmp_path):
    pair = write_pair(tmp_path, "llama", is_quantized=False)
    pair.speculation["draft_lm_head_quantization"] = "fp8"
    (text, reloaded), accepted = engines.call(speculate, pair, engine_options(pair, "int8"))
    assert_greedy(pair, text, "int8", "float16")
    assert reloaded == text and accepted >= 0.2 and "logits come from a copy in int8" in engines.log
