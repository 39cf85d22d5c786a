"""Experts in each arrangement and format, in `load_model`, `inspect` and a conversion."""

import pickle
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from quantplug import CheckpointError, QuantExperts, dequantize_model, load_model, save_model
from quantplug.tools.inspect import inspect_checkpoint
from quantplug.tools.quantize import Job, quantize_checkpoint
from tests.arrangements import ARRANGEMENTS, WRITERS, block_fp8, fp8_by_halves, with_random_biases, write_experts
from tests.checkpoints import change_tensors
from tests.engines import logits_of
from tests.support import tiny_moe

IDS, CPU = list(range(3, 200, 11)), torch.device("cpu")
LAYER = "model.layers.0.mlp.experts"


def one_layer(kind="qwen3", **overrides):
    return tiny_moe(kind, num_hidden_layers=1, **overrides)


def assert_same_logits(model, twin):
    assert (logits_of(model, IDS) - logits_of(twin, IDS)).abs().max() <= 1e-4


def assert_loads_as(folder, twin):
    report = inspect_checkpoint(folder, CPU)
    model = load_model(folder, torch.float32, "cpu")
    assert not report.faults and any(layer.kernel for layer in report.layers)
    assert any(isinstance(module, QuantExperts) and module.kernels for module in model.modules())
    assert_same_logits(model, twin)
    return model


def assert_refused(folder, cause):
    with pytest.raises(CheckpointError, match=cause):
        load_model(folder, torch.float32, "cpu")
    assert re.search(cause, inspect_checkpoint(folder, CPU).faults[0])


@pytest.mark.parametrize(
    ("writer", "arrangement"),
    [
        *(("block_fp8", arrangement) for arrangement in ARRANGEMENTS),
        *((writer, "transposed") for writer in ("modelopt_fp8", "mxfp4", "packed", "fbgemm")),
        *((writer, "fused") for writer in ("gptq", "hqq")),
        ("mxfp4", "modules"),
    ],
)
def test_formats_and_arrangements(writer, arrangement, tmp_path):
    """The fused gate and up are square here."""
    twin = one_layer()
    assert_loads_as(write_experts(tmp_path, twin, WRITERS[writer], arrangement), twin)


@pytest.mark.parametrize("arrangement", ["stacked", "parameters", "transposed"])
@pytest.mark.parametrize("kind", ["qwen3", "llama4"])
def test_a_square_down_projection_in_a_class_of_either_orientation(kind, arrangement, tmp_path):
    twin = one_layer(kind, **{"moe_intermediate_size" if kind == "qwen3" else "intermediate_size": 128})
    folder = write_experts(tmp_path, twin, block_fp8, arrangement)
    if (kind, arrangement) == ("llama4", "stacked"):
        assert_refused(folder, "nothing tells whether they are")
    else:
        assert_loads_as(folder, twin)


def test_two_experts_with_a_scale_for_gate_and_one_for_up(tmp_path):
    twin = one_layer(num_experts=2, moe_intermediate_size=160)
    assert_loads_as(write_experts(tmp_path, twin, fp8_by_halves, "transposed"), twin)


@pytest.mark.parametrize("arrangement", ["stacked", "transposed"])
def test_a_dense_stack_beside_quantized_ones(arrangement, tmp_path):
    twin = one_layer(moe_intermediate_size=96)
    assert_loads_as(write_experts(tmp_path, twin, block_fp8, arrangement, dense=["down_proj"]), twin)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_biases_and_alternating_rows(arrangement, tmp_path):
    twin = with_random_biases(one_layer("gpt_oss", intermediate_size=96))
    folder = write_experts(tmp_path, twin, WRITERS["nvfp4"], arrangement)
    assert_loads_as(folder, twin)
    change_tensors(folder, lambda tensors: tensors.pop(max(key for key in tensors if "down" in key and "bias" in key)))
    assert_refused(folder, "the bias of .*down_proj is missing")


def nemotron():
    sizes = {"vocab_size": 208, "hidden_size": 64, "moe_intermediate_size": 64, "n_routed_experts": 4}
    sizes |= {"moe_shared_expert_intermediate_size": 32, "layers_block_type": ["attention", "moe"], "head_dim": 32}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.09}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("nemotron_h", **sizes)).eval()


def step():
    """Its experts clamp their activations."""
    text = {"vocab_size": 208, "hidden_size": 64, "moe_intermediate_size": 64, "n_routed_experts": 4, "head_dim": 32}
    text |= {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"], "layer_types": ["full_attention"]}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2, "share_expert_dim": 32}
    text |= {"swiglu_limits": [0.3], "initializer_range": 0.09, "sliding_window": 64, "pad_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("step3p7", text_config=text, vision_config=vision, image_token_id=207)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize(
    ("build", "arrangement", "stored_as"),
    [
        (nemotron, "modules", lambda name: name.replace("model.", "backbone.")),
        (nemotron, "parameters", None),
        (step, "stacked", lambda _: "model.layers.0.moe"),
    ],
)
def test_no_gate_or_a_gate_of_the_class(build, arrangement, stored_as, tmp_path):
    twin = build()
    folder = write_experts(tmp_path / "stored", twin, WRITERS["packed"], arrangement, stored_as)
    model = assert_loads_as(folder, twin)
    assert_same_logits(pickle.loads(pickle.dumps(model)), twin)
    model.load_state_dict(model.state_dict())
    save_model(model, tmp_path / "again")
    assert_loads_as(tmp_path / "again", twin)
    quantize_checkpoint(folder, tmp_path / "converted", Job(format="gptq"))
    assert_loads_as(tmp_path / "converted", twin)
    assert_same_logits(dequantize_model(model), twin)


def test_granites_names(tmp_path):
    def rename(tensors):
        for key in list(tensors):
            stored = key.replace("experts.gate_up_proj", "input_linear").replace("experts.down_proj", "output_linear")
            tensors[stored] = tensors.pop(key)

    twin = one_layer("granitemoe")
    folder = write_experts(tmp_path, twin, block_fp8, "fused")
    assert_loads_as(change_tensors(folder, rename), twin)


def replaced(key, change):
    return lambda tensors: tensors.update({f"{LAYER}.{key}": change(tensors[f"{LAYER}.{key}"]).clone()})


def dense_down_modules():
    return {f"{LAYER}.{expert}.down_proj.weight": torch.ones(128, 64) for expert in range(4)}


def without(*keys):
    return lambda tensors: [tensors.pop(f"{LAYER}.{key}") for key in keys]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("down_proj_scale_inv"), r"down_proj is FP8, but .* is missing.*; found \['weight'\]$"),
        (without("down_proj", "down_proj_scale_inv"), "a projection of these experts is missing"),
        (without("down_proj"), "'weight' is missing"),
        (replaced("down_proj", lambda codes: codes[:3]), "different numbers of experts"),
        (replaced("down_proj_scale_inv", lambda scales: scales[:3]), "contradicts"),
        (replaced("down_proj", lambda codes: codes[0]), "a matrix for each expert is missing"),
        (lambda tensors: tensors.update({f"{LAYER}.down_proj_smooth": torch.ones(4)}), "no tensor of any fp8 layer"),
        (lambda tensors: tensors.update({f"{LAYER}.down_proj_bias": torch.ones(4, 128)}), "gives this layer no bias"),
        (lambda tensors: tensors.update({f"{LAYER}.down_proj.weight": torch.ones(1)}), "two names for one tensor"),
        (
            lambda tensors: tensors.update({f"{LAYER}.0.down_proj.weight": torch.ones(128, 64)}),
            "but the model's config has",
        ),
        (lambda tensors: tensors.update(dense_down_modules()), "second time"),
    ],
)
def test_refusals(change, cause, tmp_path):
    assert_refused(change_tensors(write_experts(tmp_path, one_layer(), block_fp8, "transposed"), change), cause)
