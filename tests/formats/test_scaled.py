"""Layers that are codes beside scales: ModelOpt, FP8, MXFP8, w4afp8 and auto-round's floats."""

from functools import partial
from itertools import combinations

import pytest
import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import quantplug
from quantplug.checkpoint.index import CheckpointIndex
from quantplug.errors import CheckpointError
from quantplug.formats import format_of
from tests import scaled_files as files
from tests.scaled_files import block_fp8, deepseek_fp4, deepseek_fp8, fp8, mxfp4, mxfp8, nvfp4, signed_integers

SHAPE = (200, 256)  # the last block of rows is short
LAYER = "model.layers.0.self_attn.o_proj"
EXPERT = "model.layers.0.mlp.experts.3.up_proj"
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
NVFP4_EXPERTS = {"moe_quant_algo": "NVFP4", "group_size": 16}
W4AFP8 = {"quant_method": "w4afp8"}
INTEGERS = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
MX = INTEGERS | {"data_type": "mx_fp", "packing_format": "auto_round:llm_compressor"}


def modelopt(algorithm, **keys):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **keys}


def mixed(layers):
    return modelopt("MIXED_PRECISION", quantized_layers={name: {"quant_algo": each} for name, each in layers.items()})


def compressed(weights=(), inputs=None, targets=("Linear",), **keys):
    group = {"targets": targets, "weights": {"type": "float", **dict(weights)}, "input_activations": inputs, **keys}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


MIXED = mixed({LAYER: "FP8", "model.layers.0.mlp.experts": "NVFP4", "lm_head": "W8A16_FP8", "other": "MXFP8"})
BY_GROUP = {"type": "float", "strategy": "group", "group_size": 32}
LAYERS = [  # a config, a module, its writer, and its scheme
    (modelopt("FP8"), LAYER, fp8, "fp8"),
    (modelopt("W8A16_FP8"), LAYER, fp8, "fp8-weight-only"),
    (modelopt("FP8_PER_CHANNEL_PER_TOKEN"), LAYER, files.fp8_by_row, "fp8"),
    (modelopt("fp8_pb_wo"), LAYER, files.modelopt_block_fp8, "fp8-block-weight-only"),
    (modelopt("MXFP8", group_size=32), LAYER, mxfp8, "fp8-g32-weight-only"),
    (modelopt("W4A16_NVFP4"), LAYER, nvfp4, "nvfp4"),
    (modelopt("INT8_PB_WO", group_size=16), LAYER, partial(signed_integers, bits=8, group_size=16), "int8-g16-sym"),
    ({"quant_algo": "FP8", "producer": {"name": "modelopt"}}, LAYER, fp8, "fp8"),
    (MIXED, LAYER, fp8, "fp8"),
    (MIXED, EXPERT, nvfp4, "nvfp4"),
    (MIXED, "lm_head", fp8, "fp8-weight-only"),
    (MIXED, "renamed", fp8, "fp8-weight-only"),
    (MIXED, "renamed", mxfp8, "fp8-g32-weight-only"),
    (MIXED, None, nvfp4, "nvfp4"),
    (mixed({"model.layers.0.mlp.experts": "FP8_BLOCK_SCALES"}), EXPERT, block_fp8, "fp8-block-weight-only"),
    ({"quant_method": "fp8"}, LAYER, fp8, "fp8"),
    ({"quant_method": "fp8"}, LAYER, block_fp8, "fp8-block-weight-only"),
    (BLOCK_FP8 | {"quant_method": "deepseek_v4_fp8"}, LAYER, deepseek_fp8, "fp8-block-weight-only"),
    (BLOCK_FP8, EXPERT, deepseek_fp4, "mxfp4"),
    (BLOCK_FP8 | {"store_dtype": "mxfp4"}, EXPERT, partial(mxfp4, names=("weight", "weight_scale")), "mxfp4"),
    (BLOCK_FP8 | NVFP4_EXPERTS, EXPERT, nvfp4, "nvfp4"),
    (BLOCK_FP8 | NVFP4_EXPERTS, "mtp.0.ffn.experts.0.w1", deepseek_fp4, "mxfp4"),
    (MXFP8, LAYER, partial(mxfp8, name="weight_scale_inv"), "fp8-g32-weight-only"),
    (MXFP8 | NVFP4_EXPERTS, EXPERT, partial(nvfp4, divides=True), "nvfp4"),
    (compressed(BY_GROUP, BY_GROUP), LAYER, mxfp8, "fp8-g32-weight-only"),
    (W4AFP8, LAYER, block_fp8, "fp8-block-weight-only"),
    (W4AFP8, EXPERT, partial(signed_integers, bits=4, group_size=128, name="weight_scale_inv"), "int4-g128-sym-a8"),
    (MX, LAYER, mxfp4, "mxfp4"),
    (MX | {"extra_config": {LAYER: {"bits": 8}}}, LAYER, mxfp8, "fp8-g32-weight-only"),
    (MX | {"data_type": "nv_fp", "group_size": 16}, LAYER, partial(nvfp4, divides=True), "nvfp4"),
    (INTEGERS | {"data_type": "fp", "bits": 8, "group_size": [128, 128]}, LAYER, block_fp8, "fp8-block-weight-only"),
    (INTEGERS | {"extra_config": {".*o_proj": {"data_type": "mx_fp4"}}}, LAYER, mxfp4, "mxfp4"),
]


@pytest.mark.parametrize(("config", "module", "writer", "scheme"), LAYERS)
def test_a_layer_decodes_to_its_writers_matrix(config, module, writer, scheme):
    tensors, dense = writer(SHAPE)
    weight = quantplug.decode(tensors, config, module)
    assert str(weight.scheme) == scheme
    torch.testing.assert_close(weight.dequantize(torch.float32), dense, rtol=1e-6, atol=0)
    info = format_of(config).layer_info({name: tensor.to("meta") for name, tensor in tensors.items()}, module)
    assert (info.scheme, info.shape) == (weight.scheme, SHAPE)


@pytest.mark.parametrize(("config", "module", "writer", "scheme"), LAYERS)
def test_a_layer_is_indexed_and_never_complete_too_early(config, module, writer, scheme):
    tensors, _ = writer(SHAPE)
    fmt = format_of(config)
    index = CheckpointIndex()
    index.read({f"{LAYER}.{name}": tensor.dtype for name, tensor in tensors.items()}, fmt)
    assert index.is_quantized(LAYER)
    assert index.tensor_names(LAYER) == tensors.keys()
    for names in combinations(tensors, len(tensors) - 1):
        assert not fmt.is_complete(names)
        with pytest.raises(CheckpointError):
            fmt.decode({name: tensors[name] for name in names}, module)


def test_a_dense_parameter_called_scale_marks_no_layer():
    index = CheckpointIndex()
    index.read({"router.scale": torch.float32, "router.proj.weight": torch.float32}, format_of(BLOCK_FP8))
    assert (index.is_quantized("router"), index.is_quantized("router.proj")) == (None, False)


@pytest.mark.parametrize(
    ("config", "writer", "extra", "message"),
    [
        (BLOCK_FP8, block_fp8, "weight_scale", "both 'weight_scale' and 'weight_scale_inv'"),
        (MIXED, fp8, "weight_scale_2", "global scale of NVFP4, but this layer is fp8"),
        (MIXED, nvfp4, "weight_global_scale", "both 'weight_scale_2' and 'weight_global_scale'"),
        (MIXED, files.modelopt_block_fp8, None, "contradicts"),
        (modelopt("FP8"), nvfp4, None, "global scale of NVFP4"),
        (modelopt("MIXED_PRECISION"), nvfp4, None, "neither config.json nor .* has 'quantized_layers'"),
        (BLOCK_FP8, partial(signed_integers, bits=8, group_size=16), None, "expected torch.float8_e8m0fnu"),
        (MX, mxfp4, "qweight", "both integers and floats"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(config, writer, extra, message):
    tensors, _ = writer(SHAPE)
    with pytest.raises(CheckpointError, match=message):
        quantplug.decode(tensors | ({extra: torch.ones(1)} if extra else {}), config, LAYER)


def test_auto_round_reads_integers_beside_floats():
    weight = quantplug.quantize(torch.randn(64, 128), "int4-g32-sym")
    tensors, _ = quantplug.encode(weight, "gptq")
    config = INTEGERS | {"backend": "gptq:marlin", "extra_config": {LAYER: {"data_type": "mx_fp"}}}
    for module in (EXPERT, None):
        assert torch.equal(quantplug.decode(tensors, config, module).dequantize(), weight.dequantize())
    with pytest.raises(CheckpointError, match="stored as integers, but the config gives it mxfp4"):
        quantplug.decode(tensors, config, LAYER)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (mixed({LAYER: "IQ2_XS"}), "o_proj.*IQ2_XS"),
        (modelopt("NVFP4", weight_scale_encoding="csf"), "weight_scale_encoding"),
        (modelopt("NVFP4", has_zero_point=True), "has_zero_point"),
        (modelopt("MXFP8", group_size=16), "32 for MXFP8"),
        (modelopt("INT8_PB_WO"), "'group_size'"),
        (BLOCK_FP8 | {"expert_dtype": "int4"}, "'expert_dtype'"),
        (BLOCK_FP8 | {"scale_fmt": "e5m3"}, "'scale_fmt'"),
        (MXFP8 | {"moe_quant_algo": "INT4"}, "'moe_quant_algo'"),
        (MXFP8 | NVFP4_EXPERTS | {"group_size": 32}, "'group_size'"),
        (W4AFP8 | {"group_size": -1}, "'group_size'"),
        (MX | {"bits": 6}, "'data_type'.*6 bits"),
        (MX | {"sym": False}, "not symmetric"),
        (MX | {"data_type": "mx_int"}, "'data_type'"),
        (INTEGERS | {"super_group_size": 8}, "'super_group_size'"),
        (compressed(output_activations={"type": "int", "num_bits": 8}), "'output_activations'"),
        (compressed(output_activations={"type": "float"}), "'output_activations'"),
        (compressed(targets=["re:.*k_proj$"], output_activations={"type": "int"}), "'output_activations'"),
        (compressed() | {"moe_sparsity_config": {"method": "novice"}}, "'moe_sparsity_config'"),
    ],
)
def test_keys_that_would_change_the_numbers_are_refused(config, message):
    with pytest.raises(CheckpointError, match=message):
        format_of(config)


def test_the_outputs_of_keys_and_values_may_be_fp8():
    config = compressed(targets=["re:.*k_proj$", "re:.*v_proj"], output_activations={"type": "float"})
    assert format_of(config).scheme_for("model.layers.0.self_attn.k_proj").fp8


@pytest.mark.parametrize(
    ("config", "is_finer"),
    [
        *((config, True) for config in (BLOCK_FP8, MXFP8, modelopt("FP8_PB_WO"), compressed(inputs=BY_GROUP))),
        (compressed(inputs={"type": "float", "group_size": 128}), True),
        *((config, False) for config in ({"quant_method": "fp8"}, modelopt("FP8"))),
        (compressed(inputs={"type": "float", "strategy": "token"}), False),
    ],
)
def test_activations_are_never_coarser_than_the_files(config, is_finer):
    fmt = format_of(config)
    assert (fmt.scheme_for(LAYER).activations is None) == is_finer
    assert any("activations='fp8'" in note for note in fmt.config.notes) == is_finer


@pytest.mark.parametrize("keys", [{"kv_cache_scheme": "FP8"}, {"kv_cache_scheme": {"type": "float", "num_bits": 8}}])
def test_a_config_with_no_method_still_asks_for_its_cache(keys):
    assert format_of({"quant_algo": "FP8"} | keys).config.fp8_cache
    assert not format_of({"quant_algo": "FP8"}).config.fp8_cache


EXPERTS_AND_ATTENTION = {"model.layers.0.mlp.experts": "W4A16_NVFP4", "model.layers.0.self_attn": "FP8"}


@pytest.mark.parametrize(
    ("attention", "experts", "config", "side_file"),
    [
        (fp8, nvfp4, modelopt("MIXED_PRECISION"), mixed(EXPERTS_AND_ATTENTION)),
        (deepseek_fp8, deepseek_fp4, BLOCK_FP8, None),
        (block_fp8, partial(signed_integers, bits=4, group_size=128, name="weight_scale_inv"), W4AFP8, None),
        (mxfp8, partial(nvfp4, divides=True), MXFP8 | NVFP4_EXPERTS, None),
        (mxfp8, mxfp4, MX | {"extra_config": {".*self_attn": {"bits": 8}}}, None),
    ],
)
def test_a_model_with_other_experts_than_attention_loads(attention, experts, config, side_file, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    counts = {"num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    twin = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **counts)).eval()
    writers = {r"self_attn\.._proj": attention, r"\.experts\.": experts}
    folder = files.write_model(tmp_path / "model", twin, writers, config, side_file)
    model = quantplug.load_model(folder, dtype=torch.float32, device="cpu")
    assert isinstance(model.model.layers[0].mlp.experts, quantplug.QuantExperts)
    ids = torch.arange(3, 40)[None]
    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, twin(ids).logits, rtol=0, atol=1e-4)
