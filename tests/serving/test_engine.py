"""End to end on the real vLLM engine: on the GPU if there is one, and otherwise on CPU stand-ins."""

import copy
import json
import re

import pytest
import torch
from local_server import HAS_GPU
from safetensors.torch import load_file, save_file
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import quantplug
from quantplug import quantize
from tests.checkpoints import (
    in_layers,
    six_head_llama,
    with_act_order,
    write_by_hqq_package,
    write_gptq,
    write_lora,
    write_quantized_twin,
)
from tests.engines import (
    KERNEL_LINE,
    LOGPROB_TOLERANCE,
    largest_gap,
    logits_of,
    run_data_parallel,
    several_ranks,
)
from tests.support import DATA, SMOLLM, tiny_llama, tiny_model

pytestmark = pytest.mark.engine

QWEN_MOE = "gptq_qwen3_moe_b4_g32_asym_actorder"
IDS = list(range(3, 200, 7))


def assert_serves(served, model):
    assert largest_gap(served, logits_of(model, IDS)) <= LOGPROB_TOLERANCE


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("bitblas_b4_g64_sym", "bitblas"),
        ("gptq_v1_b3_g32_asym_actorder", "gptq_torch"),
        ("hqq_b4_g64_axis1", "hqq"),
        ("fp8_llama", "fbgemm_fp8"),
        ("fp8_llama4_experts", "fbgemm_fp8"),
        (QWEN_MOE, "gptq_torch"),
    ],
)
def test_model_fixture_with_no_flag(engines, name, method):
    expected = load_file(DATA / "models" / f"{name}.expected.safetensors")
    (served,) = engines.run(DATA / "models" / name, expected["input_ids"].tolist())
    assert largest_gap(served, expected["logits"]) <= LOGPROB_TOLERANCE
    assert f"checkpoint for {method}: stock vLLM" in engines.log and KERNEL_LINE in engines.log
    assert engines.log.count("Layers, as quantplug serves them") == 1
    assert "model.layers.{0-1}.self_attn.o_proj" in engines.log


def test_hqq_of_axis_0_with_layers_spread_over_two_files(engines, tmp_path):
    model = tiny_llama(attention_bias=True)
    (served,) = engines.run(write_by_hqq_package(tmp_path / "model", model, 3, 32, axis=0), IDS)
    assert_serves(served, model)
    assert ("Kernel cuda_unpack" if HAS_GPU else "Kernel torch") + " serves int3" in engines.log


def test_config_as_people_save_it(engines, tmp_path):
    model = tiny_llama()
    folder = write_gptq(tmp_path / "model", model, in_layers("int4-g64-sym"))
    untidy = {"method": "GPTQ", "wbits": "4", "q_group_size": 64.0, "desc_act": None, "zero_point": False, "x": [1]}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": untidy}
    (folder / "config.json").write_text(json.dumps(config, indent=1), newline="\r\n")
    (folder / "quantize_config.json").write_text('{"format": "GPTQ"}', encoding="utf-8-sig")
    assert_serves(*engines.run(folder, IDS), model)


def test_unlike_parts_biases_and_a_padded_quantized_head(engines, tmp_path):
    model = tiny_llama(attention_bias=True, mlp_bias=True).half()
    quantplug.quantize_model(model, "int8-g32", skip=["q_proj", "k_proj", "o_proj", "mlp"])
    quantplug.quantize_model(model, "int4-g64+head", skip=["layers.0.self_attn.k_proj", "layers.1.mlp"])
    quantplug.save_model(model, tmp_path / "model", "bitblas")
    options = {"quantization": "gptq_bitblas", "model_loader_extra_config": {"enable_weights_track": True}}
    assert_serves(*engines.run(tmp_path / "model", IDS, **options), quantplug.dequantize_model(model).float())


@pytest.mark.parametrize("tied", [False, True])
def test_quantized_embedding(engines, tied, tmp_path):
    model = tiny_llama(tie_word_embeddings=tied)
    folder = write_gptq(tmp_path / "model", model, lambda _, dense: quantize(dense, "int4-g16"))
    assert_serves(*engines.run(folder, IDS), model)
    assert "groups down the columns" in engines.log and "Layers, as quantplug serves them" in engines.log


def test_embedding_that_is_the_head_too_multiplies_on_a_tuned_kernel(engines, tmp_path):
    model = quantplug.quantize_model(tiny_llama(tie_word_embeddings=True).half(), "int4-g32+embeddings")
    quantplug.save_model(model, tmp_path / "model", "bitblas")
    (served,) = engines.run(tmp_path / "model", IDS, enforce_eager=True)
    assert_serves(served, quantplug.dequantize_model(model).float())
    assert re.search(r"embed_tokens .*" + (r"cuda_unpack \| cuda" if HAS_GPU else "torch"), engines.log)


@pytest.mark.parametrize(
    ("flag", "options", "recipe"), [("hqq", None, "int4-g64-hqq"), ("bitblas", {"recipe": "int3-g32"}, "int3-g32")]
)
def test_dense_model_is_quantized_while_it_loads(engines, flag, options, recipe, tmp_path):
    model = tiny_llama(tie_word_embeddings=True).half()
    model.save_pretrained(tmp_path / "model")
    overrides = {"quantization_config_dict_json": options} if options else {}
    (served,) = engines.run(tmp_path / "model", IDS, quantization=flag, hf_overrides=overrides)
    assert largest_gap(served, logits_of(copy.deepcopy(model).float(), IDS)) > 5 * LOGPROB_TOLERANCE
    quantplug.quantize_model(model.cuda() if HAS_GPU else model, recipe)  # the fit depends on the device's rounding
    assert_serves(served, quantplug.dequantize_model(model).float().cpu())


def test_lora_on_a_quantized_base(engines, tmp_path):
    base = tiny_llama()
    folder = write_gptq(tmp_path / "model", base, lambda _, dense: with_act_order(dense, "int3-g32"))
    adapted = copy.deepcopy(base)
    steps = [{"lora": write_lora(tmp_path / "adapter", adapted)}, {}]
    with_adapter, without = engines.run(folder, IDS, steps, enable_lora=True, max_lora_rank=8)
    assert largest_gap(with_adapter, logits_of(base, IDS)) > 5 * LOGPROB_TOLERANCE
    assert_serves(with_adapter, adapted)
    assert_serves(without, base)


@several_ranks
@pytest.mark.parametrize(
    "quantizer",
    [lambda dense: with_act_order(dense, "int4-g32"), lambda dense: quantize(dense, "int4-g160-sym")],
    ids=["act-order", "cut groups"],
)
def test_two_and_three_ranks_agree_with_one(engines, quantizer, tmp_path):
    model = six_head_llama(vocab_size=384)
    folder = write_gptq(tmp_path / "model", model, lambda _, dense: quantizer(dense))
    (one,) = engines.run(folder, IDS, quantization="gptq_torch")
    assert_serves(one, model)
    for ranks in (2, 3):
        (served,) = engines.run(folder, IDS, quantization="gptq_torch", tensor_parallel_size=ranks)
        assert all(place in served for place in enumerate(IDS[1:]))
        assert max(abs(one[at] - served[at]) for at in one.keys() & served.keys()) <= (0.05 if HAS_GPU else 1e-3)


@several_ranks
def test_real_model_on_three_ranks_whose_columns_end_inside_a_group(engines, tmp_path):
    """Its width, 576, also ends in a short group of 64."""
    model = quantplug.load_model(SMOLLM, device="cpu", recipe="int4-g128-sym")
    quantplug.save_model(model, tmp_path / "model", "gptq")
    (served,) = engines.run(tmp_path / "model", IDS, quantization="bitblas", tensor_parallel_size=3)
    assert_serves(served, quantplug.load_model(tmp_path / "model", torch.float32, "cpu"))


@several_ranks
@pytest.mark.parametrize("expert_parallel", [False, True])
def test_experts_on_two_ranks(engines, expert_parallel):
    expected = load_file(DATA / "models" / f"{QWEN_MOE}.expected.safetensors")
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    (served,) = engines.run(DATA / "models" / QWEN_MOE, expected["input_ids"].tolist(), **options)
    assert largest_gap(served, expected["logits"]) <= LOGPROB_TOLERANCE


def test_dense_experts_are_quantized_while_they_load(engines, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4, "num_experts_per_tok": 4}
    others = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 208}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **others, initializer_range=0.09)).half()
    model.save_pretrained(tmp_path / "model")
    for name, parameter in model.float().model.layers.named_parameters():
        if "_proj" in name:
            rounded = quantize(parameter.flatten(0, -2), "fp8").dequantize()
            parameter.data = rounded.view_as(parameter)
    assert_serves(*engines.run(tmp_path / "model", IDS[:16], quantization="fbgemm_fp8"), model)
    assert "serves fp8 experts" in engines.log


@several_ranks
def test_pipeline_of_two_stages(engines, tmp_path):
    model = tiny_llama()
    folder = write_gptq(tmp_path / "model", model, lambda _, dense: with_act_order(dense, "int3-g32"))
    assert_serves(*engines.run(folder, IDS, pipeline_parallel_size=2), model)
    assert engines.log.count("Layers, as quantplug serves them") == 2


def experts_model(folder, quantizer):
    """Qwen3-MoE as a GPTQ file, and the dense model that it means. `quantizer(name, dense)` may give None."""
    tiny_model("qwen3_moe").half().save_pretrained(dense := folder.with_name("dense"))
    tensors, weights = load_file(dense / "model.safetensors"), {}
    for key in [key for key in tensors if "_proj" in key]:
        if weight := quantizer(key, tensors[key]):
            weights[key.removesuffix(".weight")], tensors[key] = weight, weight.dequantize(torch.float32)
    save_file(tensors, dense / "model.safetensors")
    return write_quantized_twin(dense, folder, weights), Qwen3MoeForCausalLM.from_pretrained(dense, dtype=torch.float32)


def unlike_experts(name, dense):
    return None if ".experts.2." in name else quantize(dense, "int8-g32" if ".experts.1.down" in name else "int4-g32")


def test_unlike_and_dense_experts(engines, tmp_path):
    folder, model = experts_model(tmp_path / "model", unlike_experts)
    assert_serves(*engines.run(folder, IDS), model)


@several_ranks
def test_experts_under_data_and_expert_parallelism(tmp_path):
    folder, model = experts_model(tmp_path / "model", unlike_experts)
    options = {"enable_expert_parallel": True}
    prompts = [IDS, IDS[:3:-1]]
    for ids, served in zip(prompts, run_data_parallel(folder, prompts, tmp_path, **options), strict=True):
        assert largest_gap(served, logits_of(model, ids)) <= LOGPROB_TOLERANCE


@pytest.mark.parametrize("targets", [None, ["o_proj"]], ids=["all", "not the experts"])
def test_lora_on_experts(engines, targets, tmp_path):
    folder, base = experts_model(tmp_path / "model", lambda _, dense: quantize(dense, "int4-g32"))
    adapted = copy.deepcopy(base)
    steps = [{"lora": write_lora(tmp_path / "adapter", adapted, targets=targets)}, {}]
    options = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": targets}
    with_adapter, without = engines.run(folder, IDS, steps, **options)
    assert largest_gap(with_adapter, logits_of(base, IDS)) > 2 * LOGPROB_TOLERANCE
    assert_serves(with_adapter, adapted)
    assert_serves(without, base)


@pytest.mark.gpu
def test_cpu_offload_moves_about_what_was_asked(engines, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
    model = tiny_llama(**sizes, initializer_range=0.02, num_hidden_layers=4)
    folder = write_gptq(tmp_path / "model", model, in_layers("int4-g32"))
    assert_serves(*engines.run(folder, IDS, cpu_offload_gb=6 / 1024, enforce_eager=True), model)
    assert 6 <= float(re.findall(r"offloaded ([\d.]+) MiB", engines.log)[-1]) <= 8.5  # of 21, and a tensor has up to 2


def rounded(model, recipe, layers="layers"):
    """In place, those linear layers' weights."""
    for name, module in model.named_modules():
        if layers in name and isinstance(module, torch.nn.Linear):
            dense = module.weight.detach().half().cuda() if HAS_GPU else module.weight.detach()
            module.weight = torch.nn.Parameter(quantize(dense, recipe).dequantize(torch.float32).cpu())
    return model


@pytest.mark.parametrize("tied", [False, True])
def test_int8_head_follows_a_reload(engines, tied, tmp_path):
    models = [tiny_llama(tie_word_embeddings=tied) for _ in range(2)]
    first, second = (
        write_gptq(tmp_path / name, model, in_layers("int4-g64-sym")) for name, model in zip("ab", models, strict=True)
    )
    options = {"quantization": "gptq_torch", "additional_config": {"quantplug": {"head": "int8"}}}
    for served, model in zip(engines.run(first, IDS, [{}, {"reload": second}], **options), models, strict=True):
        dense_gap = largest_gap(served, logits_of(model, IDS))
        gap = largest_gap(served, logits_of(rounded(model, "int8-g128-sym", "lm_head"), IDS))
        assert gap <= LOGPROB_TOLERANCE and (HAS_GPU or gap < dense_gap / 4)
    assert "serves int8-g128-sym" in engines.log


@pytest.mark.parametrize("stored", [None, "int8-g32"])
def test_recipe_and_activations_in_the_options(engines, stored, tmp_path):
    model = tiny_llama()
    folder = write_gptq(tmp_path / "model", model, in_layers(stored or "int8"))
    if not stored:
        model.half().save_pretrained(folder := tmp_path / "dense")
        model.float()
    options = {"quantplug": {"recipe": "int4-g32-sym", "activations": "fp8"}}
    (served,) = engines.run(folder, IDS, quantization="quantplug", additional_config=options)
    assert largest_gap(served, logits_of(model, IDS)) > 5 * LOGPROB_TOLERANCE
    assert_serves(served, rounded(model, "int4-g32-sym"))
    assert "serves int4-g32-sym-a8" in engines.log and ("again, to int4-g32-sym" in engines.log) == bool(stored)
    assert ("FP8 activations in batches of" if HAS_GPU else "FP8 activations in no batch") in engines.log
