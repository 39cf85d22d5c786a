"""Whole models from the writers of AWQ, compressed-tensors, FP8, auto-round, ModelOpt, NF4, BitNet and MXFP4."""

import json
import logging
import pickle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

import quantplug
from quantplug import CheckpointError, dequantize_model, load_model, save_model
from quantplug.layers import PackedModule
from quantplug.tools.inspect import inspect_checkpoint
from quantplug.tools.quantize import Job, quantize_checkpoint
from tests.engines import logits_of
from tests.support import KEEP_16_BITS, WRITERS_FIXTURES, assert_same_weights, changed_fixture, writers_fixture

each_fixture = pytest.mark.parametrize("name", WRITERS_FIXTURES)
LAYER = "model.layers.0.self_attn.o_proj"


def loaded(folder):
    return load_model(folder, torch.float32, "cpu")


def assert_gives_its_logits(model, name):
    _, ids, logits = writers_fixture(name)
    assert (logits_of(model, ids) - logits).abs().max() <= 1e-4


@each_fixture
def test_logits(name, caplog):
    model = loaded(writers_fixture(name)[0])
    assert_gives_its_logits(model, name)
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert_gives_its_logits(pickle.loads(pickle.dumps(model)), name)
    if not name.startswith("bitnet"):  # dense layers do not round their input
        assert_gives_its_logits(dequantize_model(model), name)


@each_fixture
@pytest.mark.gpu
def test_logits_on_the_gpu(name):
    folder, ids, logits = writers_fixture(name)
    model = load_model(folder, torch.float16, "cuda")
    gap = (model(torch.tensor([ids]).cuda()).logits[0].cpu() - logits).abs().max()
    assert gap <= (0.2 if name.startswith("bitnet") else 0.03)
    assert {kernel for m in model.modules() if isinstance(m, PackedModule) for kernel in m.kernels} < {
        "cuda_hopper",
        "cuda",
    }


@each_fixture
def test_inspect_agrees_with_the_loaded_model(name):
    folder = writers_fixture(name)[0]
    report = inspect_checkpoint(folder, torch.device("cpu"))
    weights = [w for m in loaded(folder).modules() if isinstance(m, PackedModule) for w in m.all_weights()]
    described = sorted((layer.shape, layer.scheme.partition(",")[0]) for layer in report.layers if layer.kernel)
    assert not report.faults and described == sorted((weight.shape, str(weight.scheme)) for weight in weights)
    assert bool(report.notes) == (name in KEEP_16_BITS)


@each_fixture
def test_saved_again_with_no_loss(name, tmp_path):
    model = loaded(writers_fixture(name)[0])
    save_model(model, tmp_path / "again")
    assert_same_weights(loaded(tmp_path / "again"), model)
    assert_gives_its_logits(loaded(tmp_path / "again"), name)


@each_fixture
def test_conversion_is_lossless_or_refused(name, tmp_path):
    folder = writers_fixture(name)[0]
    if name in ("bitnet_bitlinear", "bnb_nf4_double", "gptoss_mxfp4_moe"):
        with pytest.raises(CheckpointError, match=r"cannot hold|stock vLLM would"):
            quantize_checkpoint(folder, tmp_path / "out", Job(format="compressed-tensors"))
        assert not (tmp_path / "out").exists()
        return
    quantize_checkpoint(folder, tmp_path / "out", Job(format="compressed-tensors"))
    assert_same_weights(loaded(tmp_path / "out"), loaded(folder))
    assert {path.name for path in (tmp_path / "out").glob("*config.json")} == {"config.json"}


def test_from_pretrained_takes_over_only_the_formats_that_are_named():
    before = dict(AUTO_QUANTIZER_MAPPING)
    try:
        quantplug.hf.register()
        taken = {name for name, cls in AUTO_QUANTIZER_MAPPING.items() if cls is not before.get(name)}
        assert taken - {"toy"} == {"gptq", "hqq", "fbgemm_fp8", "bitblas"}
        with pytest.raises(quantplug.OptionError, match=r"unknown format 'aqw'; the formats are .*awq"):
            quantplug.hf.register("aqw")
        quantplug.hf.register(*quantplug.formats.FORMATS)
        for name in (
            "awq_gemm_g64",
            "ct_nvfp4",
            "fp8_block",
            "autoround_b4_g64_one_b8",
            "modelopt_fp8",
            "bnb_nf4_double",
            "bitnet_bitlinear",
            "gptoss_mxfp4_moe",
        ):
            model = AutoModelForCausalLM.from_pretrained(writers_fixture(name)[0], dtype=torch.float32)
            assert_gives_its_logits(model, name)
    finally:
        quantplug.hf.unregister()
    assert before == AUTO_QUANTIZER_MAPPING


def test_gradients_reach_the_biases_of_gpt_oss_experts():
    folder, ids, _ = writers_fixture("gptoss_mxfp4_moe")
    models = loaded(folder), dequantize_model(loaded(folder))
    for model in models:
        model(torch.tensor([ids])).logits.square().mean().backward()
    packed, dense = (dict(model.named_parameters()) for model in models)
    assert any("experts.gate_up_proj_bias" in name for name in packed)
    for name, parameter in packed.items():
        torch.testing.assert_close(parameter.grad, dense[name].grad, rtol=1e-3, atol=1e-5)


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


def transform_at(location):
    return {"config_groups": {"v": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("awq_gemm_g64", lambda c: c.update(quant_method="AWQ", version="GEMM", bits="4", group_size=64.0)),
        ("awq_gemm_g64", lambda c: c.update(modules_to_not_convert=["visual", "mlp.gate("], format="gemm")),
        ("ct_w4a16_g32_asym", lambda c: c.update(quant_method="compressed_tensors", quantization_status="frozen")),
        ("ct_w4a16_g32_asym", lambda c: c.update(sparsity_config={"format": "dense"}, ignore=["re:.*lm_head"])),
        ("ct_w4a16_g32_asym", lambda c: c.update(transform_config=transform_at("weight_input"))),
        ("ct_w4a16_g32_asym", lambda c: weights_of(c).update(num_bits="4", strategy=None, actorder="static")),
        ("ct_w4a16_g32_asym", lambda c: c["config_groups"]["group_0"].update(targets=["re:other_names"], format=None)),
        ("ct_w4a16_g32_actorder", lambda c: weights_of(c).update(actorder=True)),
        ("fp8_block", lambda c: c.update(weight_block_size=[128.0, "128"], fmt=None, scale_fmt="ue8m0")),
        ("autoround_b4_g64_one_b8", lambda c: c.update(extra_config={".*o_proj": {"bits": 8, "group_size": 32}})),
        ("autoround_b4_g64_one_b8", lambda c: c.update(block_name_to_quantize=["model.layers"])),
        ("autoround_b4_g64_one_b8", lambda c: c.update(packing_format="auto_round:gptq")),
        ("fp8_block", lambda c: c.update(fmt="float8_e4m3fn")),
        ("ct_fp8_block", lambda c: weights_of(c).update(block_structure="128x128")),
        ("modelopt_nvfp4", lambda c: c.update(quant_method="modelopt_fp4", ignore=["model.layers.9*"])),
    ],
)
def test_configs_as_people_have_them(name, change, tmp_path):
    assert_gives_its_logits(loaded(changed_fixture(name, tmp_path / "model", change)), name)


@pytest.mark.parametrize(
    ("name", "key", "file", "content"),
    [
        ("awq_gemm_g64", None, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("modelopt_fp8", None, None, None),
        ("modelopt_nvfp4", None, None, None),
        ("ct_w8a8_int8", "compression_config", None, None),
    ],
)
def test_older_places_of_the_config(name, key, file, content, tmp_path):
    folder = changed_fixture(name, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config[key or "unused"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config, indent=1), newline="\r\n")
    if file:
        (folder / file).write_text(json.dumps(content), encoding="utf-8-sig")
    assert_gives_its_logits(loaded(folder), name)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("awq_gemm_g64", lambda c: c.update(version="gemv_fast"), "'version'.*gemv_fast.*only gemm"),
        ("awq_gemm_g64", lambda c: c.update(bits=8), "'bits'.*4"),
        ("awq_gemm_g64", lambda c: c.update(group_size=32), "contradicts"),
        ("ct_w4a16_g32_asym", lambda c: c.update(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        ("ct_w4a16_g32_asym", lambda c: c.update(transform_config=transform_at("input")), "transform_config.*'input'"),
        ("ct_w4a16_g32_asym", lambda c: c.update(quantization_status="calibration"), "quantization_status"),
        ("ct_w4a16_g32_asym", lambda c: c["config_groups"]["group_0"].update(format="marlin-24"), "marlin-24"),
        ("ct_w4a16_g32_asym", lambda c: c.update(ignore=["re:("]), "'ignore' pattern.*not a valid regex"),
        ("ct_w4a16_g32_asym", lambda c: c.update(kv_cache_scheme={"type": "int", "num_bits": 4}), "kv_cache_scheme"),
        ("ct_w4a16_g32_asym", lambda c: c.update(config_groups={}), "no config group"),
        ("ct_w4a16_g32_asym", lambda c: weights_of(c).update(num_bits=8), "contradicts"),
        ("ct_w4a16_g32_asym", lambda c: weights_of(c).update(num_bits=6, type="float"), "'num_bits': 6"),
        ("ct_w4a16_g32_asym", lambda c: weights_of(c).update(actorder="group"), "weight_g_idx' is missing"),
        ("ct_w8a8_int8", lambda c: weights_of(c).update(num_bits=4), "no 4-bit integers"),
        ("ct_fp8_block", lambda c: weights_of(c).update(block_structure=[64, 64]), "contradicts"),
        ("fp8_block", lambda c: c.update(fmt="e5m2"), "'fmt'"),
        ("fp8_block", lambda c: c.update(weight_block_size=[128]), "weight_block_size"),
        ("autoround_b4_g64_one_b8", lambda c: c.update(data_type="mx_fp"), "'data_type'.*mx_fp"),
        ("autoround_b4_g64_one_b8", lambda c: c.update(packing_format="auto_round:llm_compressor"), "packing_format"),
        (
            "autoround_b4_g64_one_b8",
            lambda c: c.update(packing_format="auto_round", extra_config={}),
            "zero-points|contradict",
        ),
        ("autoround_b4_g64_one_b8", lambda c: c.update(spinquant_config={"r3": True}), "'spinquant_config'"),
        ("fp8_block", lambda c: c.update(spinquant_config={"r3": True}), "'spinquant_config'"),
        ("awq_gemm_g64", lambda c: c.update(rotation="hadamard"), "'rotation'"),
        ("modelopt_fp8", lambda c: c.update(quant_algo="NVFP4"), "disagree on 'quant_algo'"),
        ("bnb_nf4_double", lambda c: c.update(bnb_4bit_quant_type="fp4"), "'fp4'.*only nf4"),
        ("bnb_nf4_double", lambda c: c.update(load_in_4bit=False, _load_in_4bit=False), "LLM.int8"),
        ("bitnet_bitlinear", lambda c: c.update(quantization_mode="online"), "'online'"),
        ("bitnet_bitlinear", lambda c: c.update(use_rms_norm=True), "use_rms_norm"),
    ],
)
def test_refused_configs(name, change, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        loaded(changed_fixture(name, tmp_path / "model", change))


def test_auto_round_with_no_packing():
    config = {"quant_method": "auto-round", "bits": 4}
    assert quantplug.formats.format_of(config).config.layout == "gptq"
    with pytest.raises(CheckpointError, match="exllamav2"):
        quantplug.formats.format_of(config | {"backend": "auto_round:exllamav2"})


def test_unknown_modelopt_algorithm():
    with pytest.raises(CheckpointError, match=r"W4A16_AWQ.*reads FP8, .*NVFP4"):
        quantplug.formats.format_of({"quantization": {"quant_algo": "W4A16_AWQ"}})


def needed_keys(name):
    keys = load_file(writers_fixture(name)[0] / "model.safetensors")
    return [key for key in keys if key.startswith(LAYER) or "experts.down_proj" in key if "input_" not in key]


def shortened(tensor):
    return tensor[:-1].clone() if tensor.numel() > 1 and len(tensor) > 1 else tensor.reshape(-1).repeat(3)


def spoiled(tensor):
    tensor.reshape(-1)[:1].view(torch.uint8).fill_(0xFF)  # a NaN in every float type, E8M0 too
    return tensor


@each_fixture
def test_each_tensor_missing_short_or_not_finite(name, tmp_path):
    stored, cases = load_file(writers_fixture(name)[0] / "model.safetensors"), 0
    for key in needed_keys(name):
        is_scale = (
            (stored[key].is_floating_point() or "scale" in key) and not name.startswith("gptoss")
        ) or "scales" in key
        is_optional = key.endswith(".g_idx")  # of a file that says that it has no act-order
        for damage in [*[None] * (not is_optional), shortened, *[spoiled] * is_scale]:

            def change(tensors, key=key, damage=damage):
                tensor = tensors.pop(key)
                tensors |= {key: damage(tensor)} if damage else {}

            with pytest.raises(CheckpointError):
                loaded(changed_fixture(name, tmp_path / str(cases := cases + 1), tensors=change))
    assert cases >= 4


@pytest.mark.parametrize("name", ["ct_w8a8_int8", "ct_w4a16_g128_sym", "bnb_nf4_double", "gptoss_mxfp4_moe"])
def test_codes_with_no_config_are_not_taken_for_weights(name, tmp_path):
    folder = changed_fixture(name, tmp_path / "model")
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("quantization_config", "other"))
    with pytest.raises(CheckpointError, match=r"is quantized, but config.json has no quantization_config"):
        loaded(folder)


@pytest.mark.parametrize(
    ("name", "config", "key", "message"),
    [
        ("modelopt_fp8", {}, "pre_quant_scale", "scales that layer's input"),
        ("bitnet_bitlinear", {"linear_class": "autobitlinear"}, "bias", "scale their bias"),
        ("awq_gemm_g64", {}, "act.scales", "divides that activation"),
        ("autoround_b4_g64_one_b8", {}, "spinquant_r4_type", "no tensor of any auto-round layer"),
        ("ct_nvfp4", {}, "v_input.weight", "no tensor of any compressed-tensors layer"),
    ],
)
def test_tensors_that_change_what_a_layer_means(name, config, key, message, tmp_path):
    added = {f"{LAYER}.{key}": torch.ones(128)}
    with pytest.raises(CheckpointError, match=message):
        loaded(changed_fixture(name, tmp_path / "model", lambda c: c.update(config), lambda t: t.update(added)))
