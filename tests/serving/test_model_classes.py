"""vLLM's own model classes, which move weights about as they load them. dev/architectures.py tries all of them."""

import logging
import os
from types import SimpleNamespace

import architectures
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from local_server import HAS_GPU
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaForSequenceClassification,
    LlavaConfig,
    LlavaForConditionalGeneration,
)

from quantplug import CheckpointError, OptionError, QuantWeight, quantize
from quantplug.serving.tracking import StoredModule, TrackedWeight
from tests import children
from tests.checkpoints import change_tensors, write_gptq, write_quantized_twin
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of, rounding_gap
from tests.support import SMOLLM, make_weight, tiny_llama

IDS, CPU = list(range(3, 200, 7)), torch.device("cpu")
on_cpu_ranks = pytest.mark.skipif(HAS_GPU, reason="its ranks are simulated on the CPU")
needs_a_gpu = pytest.mark.gpu  # the CPU stand-ins lack their attention


def tracked(weight):
    return TrackedWeight.of(StoredModule("fc", weight.shape, weight.to), torch.float32)


ROW_MOVES = [
    lambda w: w.view(2, -1, 2, w.shape[1]).transpose(1, 2).reshape(w.shape),
    lambda w: torch.cat(w.chunk(2)[::-1]),
    lambda w: torch.stack(w.chunk(2), 1).flatten(0, 1).clone(),
    lambda w: w.unsqueeze(0).unbind()[0].T.contiguous().T,
    lambda w: w[torch.arange(len(w)).flip(0)].data,
    lambda w: torch.cat([w, w]).narrow(1, 1, w.shape[1] - 1),
]


@given(st.lists(st.sampled_from(ROW_MOVES), max_size=4), st.booleans())
def test_moves_leave_a_weight_quantized(moves, in_inference_mode):
    weights = [make_weight(8, 64, group=16) for _ in range(2)]
    with torch.inference_mode(in_inference_mode):
        ours, dense = torch.cat(list(map(tracked, weights))), torch.cat([w.dequantize(torch.float32) for w in weights])
        for move in moves:
            ours, dense = move(ours), move(dense)
        resolved = ours.resolve(CPU)
    assert isinstance(resolved, QuantWeight) and torch.equal(resolved.dequantize(torch.float32), dense)


def test_all_else_unpacks_it_or_is_refused(caplog):
    weight = make_weight(8, 64, group=16)
    dense = weight.dequantize(torch.float32)
    assert torch.equal(tracked(weight) * 2, dense * 2) and torch.equal(torch.empty(8, 64).copy_(tracked(weight)), dense)
    for move in (lambda w: w.T, lambda w: w.view(16, 32), lambda w: w.flip(1)):
        assert torch.equal(move(tracked(weight)).resolve(CPU), move(dense))
    assert any(record.levelno == logging.WARNING and "needs it dense" in record.message for record in caplog.records)
    with pytest.raises(CheckpointError, match=r"fc: .*in place"):
        tracked(weight)[:2] *= 2


@on_cpu_ranks
@pytest.mark.parametrize(
    "kind",
    [
        *("mamba2", "llama4_text", "bloom", "falcon", "gpt2", "nemotron_h", "gpt_oss"),
        *("deepseek_v2", "qwen2_moe", "qwen3_5_text", "qwen3_5_moe_text"),
    ],
)
def test_each_rank_holds_what_it_would_of_the_dense_twin(kind, tmp_path):
    assert children.call(architectures.check, kind, log=tmp_path / "log") == ["served"] * 2


@on_cpu_ranks
@pytest.mark.parametrize("kind", ["llama4_text", "mamba2", "deepseek_v32", "deepseek_v4"])
def test_each_rank_holds_what_an_fp8_file_means(kind, tmp_path):
    assert children.call(architectures.check, kind, "fp8", log=tmp_path / "log") == ["served"]


def attention_of_deepseek_v4(folder):
    """Return whether `wo_a.weight` is the matrix that the file means, and whether `wo_b` is quantized."""
    architectures.write_twins("deepseek_v4", folder, stored_as="fp8")
    attention = architectures.load(folder / "fp8", 0, 1, quantization="quantplug").model.layers[0].attn
    meant = load_file(folder / "dense/model.safetensors")["layers.0.attn.wo_a.weight"]
    return torch.equal(attention.wo_a.weight, meant), architectures.is_quantized(attention.wo_b)


@on_cpu_ranks
def test_a_layer_whose_weight_the_class_multiplies_by_is_unpacked(tmp_path):
    assert children.call(attention_of_deepseek_v4, tmp_path, log=tmp_path / "log") == (True, True)
    assert "wo_a is stored quantized, but vLLM needs it dense" in (tmp_path / "log").read_text()


def configure_deepseek_v41(folder):
    from quantplug.serving.config import QuantplugConfig

    hf_config = SimpleNamespace(model_type="deepseek_v41")
    QuantplugConfig.from_config(architectures.FP8_CONFIG).maybe_update_config(str(folder), hf_config)


def test_a_class_that_needs_vllms_own_quantized_tensors_is_refused(tmp_path):
    with pytest.raises(OptionError, match=r"cannot serve DeepSeek V4\.1"):
        children.call(configure_deepseek_v41, tmp_path, log=tmp_path / "log")


@pytest.mark.engine
@pytest.mark.parametrize(
    ("kind", "on_load"),
    [
        ("mixtral", False),
        ("llama4_text", True),
        ("llama4_text", False),
        ("mamba2", False),
        ("nemotron_h", False),
        ("ernie4_5_moe", False),
        ("hunyuan_v1_moe", False),
        ("gpt_oss", True),
        *(pytest.param(kind, False, marks=needs_a_gpu) for kind in ("deepseek_v2", "qwen3_5_text")),
    ],
)
def test_engine_serves_it(engines, kind, on_load, tmp_path):
    """Routers are quantized in the files. Every token goes to all experts, so that rounding changes no route.

    Nor then does ERNIE's routing bias, which vLLM's router for CPUs ignores.
    """
    architectures.write_twins(kind, tmp_path, routes_to_all=True)
    options = {"additional_config": {"quantplug": {"recipe": "int8-g32"}}} if on_load else {}
    options |= {"quantization": "quantplug", "enforce_eager": True}
    is_coarse = HAS_GPU and kind in ("gpt_oss", "qwen3_5_text")  # their kernels take no float16
    (served,) = engines.run(
        tmp_path / ("dense" if on_load else "gptq"), IDS, **options, **{"dtype": "bfloat16"} if is_coarse else {}
    )
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    limit = 2 * rounding_gap(dense, IDS, served, torch.bfloat16) if is_coarse else LOGPROB_TOLERANCE
    log = engines.log
    if kind == "qwen3_5_text":  # vLLM's recurrent kernels round more than transformers does, for dense weights too
        (control,) = engines.run(tmp_path / "dense", IDS, enforce_eager=True, dtype="bfloat16")
        limit = largest_gap(control, logits_of(dense, IDS)) + LOGPROB_TOLERANCE
    if on_load:  # the recipe's own rounding
        limit += LOGPROB_TOLERANCE
    assert largest_gap(served, logits_of(dense, IDS)) <= limit
    assert ("experts in torch" in log) == (kind not in ("qwen3_5_text", "mamba2"))


@pytest.mark.engine
def test_dummy_weights_with_no_shards_then_real_ones_with_no_g_idx(engines, tmp_path):
    model = tiny_llama()
    real = write_gptq(
        tmp_path / "real", model, lambda name, w: quantize(w, "int4-g32-sym") if "layers" in name else None
    )
    tensors = load_file(real / "model-0.safetensors")
    save_file({key: tensor for key, tensor in tensors.items() if "g_idx" not in key}, real / "model-0.safetensors")
    (empty := tmp_path / "empty").mkdir()
    for name in ("config.json", "model.safetensors.index.json"):
        (empty / name).write_text((real / name).read_text())
    (served,) = engines.run(empty, IDS, [{"reload": real}], quantization="quantplug", load_format="dummy")
    assert largest_gap(served, logits_of(model, IDS)) <= LOGPROB_TOLERANCE


def reranker_gaps(folder):
    architectures.write_twins("qwen3", folder)
    for each in ("dense", "gptq"):
        AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder / each)
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "is_original_qwen3_reranker": True}
    options = {"hf_overrides": overrides | {"classifier_from_token": ["a", "b"]}, "runner": "pooling"}
    twin = architectures.load(folder / "dense", 0, 1, **options)
    assert twin.score.weight.any()
    served = (
        architectures.load(folder / each, 0, 1, quantization="hqq" if each == "dense" else "quantplug", **options)
        for each in ("dense", "gptq")
    )
    return [(model.score.weight - twin.score.weight).abs().max().item() for model in served]


@on_cpu_ranks
def test_reranker_takes_its_dense_score_from_a_quantized_head(tmp_path):
    assert children.call(reranker_gaps, tmp_path, log=tmp_path / "log") == [0, 0]


def classifier_bias(folder):
    LlamaForSequenceClassification(tiny_llama().config).save_pretrained(folder)
    change_tensors(folder, lambda tensors: tensors.update({"score.bias": torch.tensor([1.0, 2.0])}))
    return architectures.load(folder, 0, 1, quantization="quantplug", runner="pooling").score.bias.tolist()


@on_cpu_ranks
def test_a_bias_that_the_class_makes_as_it_loads_is_not_missed(tmp_path):
    assert children.call(classifier_bias, tmp_path / "model", log=tmp_path / "log") == [1, 2]


def reload_llava(folder):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 2}
    config = LlavaConfig(
        text_config=tiny_llama().config, vision_config=vision | {"image_size": 64, "hidden_act": "gelu"}
    )
    LlavaForConditionalGeneration(config).save_pretrained(folder / "dense")
    name = "language_model.model.layers.0.self_attn.o_proj"
    weights = [make_weight(128, 128) for _ in range(2)]
    first, second = (
        write_quantized_twin(folder / "dense", folder / layout, {name: weight}, checkpoint_format=layout)
        for layout, weight in zip(("gptq", "gptq_v2"), weights, strict=True)
    )
    model = architectures.load(first, 0, 1, quantization="quantplug", language_model_only=True)
    config = EngineArgs(str(first), skip_tokenizer_init=True, language_model_only=True).create_engine_config()
    with set_current_vllm_config(config):
        config.model_config.model = str(second)  # as vLLM's reload_weights does
        get_model_loader(config.load_config).reload_model(config, config.model_config, model)
    (held,) = (w for key, w in architectures.held_weights(model).items() if key.endswith("0.self_attn.o_proj.weight"))
    return torch.equal(held, weights[1].dequantize(torch.float32))


@on_cpu_ranks
def test_multimodal_model_reloads_by_the_new_config(tmp_path):
    assert children.call(reload_llava, tmp_path, log=tmp_path / "log")


def class_module(kind, folder):
    architectures.write_twins(kind, folder)
    return type(architectures.load(folder / "gptq", 0, 1, quantization="quantplug")).__module__


@on_cpu_ranks
@pytest.mark.parametrize("kind", ["qwen3_5_text", "glm_moe_dsa"])
def test_the_sweep_builds_the_class_that_vllm_picks_on_cuda(kind, tmp_path):
    assert ".nvidia." in children.call(class_module, kind, tmp_path, log=tmp_path / "log")


def latent_weights(folder):
    """Return MLA's two matrices as vLLM reads them back, and as the file means them."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    os.environ["QUANTPLUG_FP8_ACTIVATIONS"] = "always"
    architectures.write_twins("deepseek_v2", folder)
    options = {"quantization": "quantplug", "additional_config": {"quantplug": {"activations": "fp8"}}}
    attention = architectures.load(folder / "gptq", 0, 1, **options).model.layers[0].self_attn
    schemes = [layer.quantplug.parts[0].description for layer in (attention.kv_b_proj, attention.o_proj)]
    stored = load_file(folder / "dense/model.safetensors")["model.layers.0.self_attn.kv_b_proj.weight"]
    return schemes, torch.equal(get_and_maybe_dequant_weights(attention.kv_b_proj), stored)


@on_cpu_ranks
def test_mla_reads_back_a_weight_that_no_fp8_path_has_rounded(tmp_path):
    assert children.call(latent_weights, tmp_path, log=tmp_path / "log") == (["int4-g32", "int4-g32-a8"], True)
