"""Helpers that several test files share."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from quantplug.kernels import KERNELS
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.layers import PackedModule
from quantplug.quantizers import quantize, random_weight
from quantplug.scheme import Scheme, ZeroPoint

DATA = Path(__file__).parent / "data"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FIXTURES = sorted(path.name for path in (DATA / "models").iterdir() if path.is_dir())
# The fixtures whose activations no kernel of ours quantizes as their configs ask.
KEEP_16_BITS = ("ct_nvfp4", "ct_mxfp4", "modelopt_nvfp4", "ct_fp8_block", "fp8_block")
WRITERS_FIXTURES = sorted(path.name for path in (DATA / "models2").iterdir() if path.is_dir())
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_needs_hopper = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="not Hopper"
)
MAIN_KERNELS = [
    pytest.param("cuda_hopper", marks=[pytest.mark.gpu, _needs_hopper]),
    pytest.param("cuda", marks=pytest.mark.gpu),
    "torch",
]

H100 = Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 228 << 10, uses_hopper=True)
GPUS = [
    Gpu("A100", (8, 0), 108, 164 << 10),
    Gpu("L4", (8, 9), 58, 100 << 10),
    replace(H100, uses_hopper=False),
    H100,
    Gpu("B200", (10, 0), 148, 228 << 10),
    Gpu("RTX 5090", (12, 0), 170, 100 << 10),
]


def make_weight(rows, columns, bits=4, group=128, zero="integer", *, dtype=torch.float16, device="cpu", shuffled=False):
    weight = random_weight(Scheme(bits, group, zero), rows, columns, dtype, torch.device(device))
    if shuffled:
        weight = replace(weight, column_group=weight.column_groups()[torch.randperm(columns, device=device)])
    return weight


def float_weight(recipe, rows, columns, device=DEVICE):
    """Its groups differ in scale, and for NVFP4 its rows in their global scale."""
    sizes = torch.rand(rows, -(-columns // 16), device=device).repeat_interleave(16, 1)[:, :columns] + 0.2
    weight = quantize(torch.randn(rows, columns, device=device) * sizes / columns**0.5, recipe)
    if weight.row_scale is None:
        return weight
    return replace(weight, row_scale=weight.row_scale * (0.5 + torch.rand(rows, device=device)))


def grouped_down_columns(rows, columns, bits=4, period=3, zero="float", **options):
    """As HQQ's axis 0 is."""
    weight = make_weight(rows, columns, bits, 1, zero, **options)
    return replace(weight, row_group=torch.arange(rows, device=weight.device).int() % period).without_unused_scales()


@st.composite
def weights(draw, most_rows=40, most_columns=300):
    torch.manual_seed(draw(st.integers(0, 1000)))
    return make_weight(
        draw(st.integers(1, most_rows)),
        draw(st.integers(1, most_columns)),
        draw(st.integers(1, 8)),
        draw(st.sampled_from([None, 7, 16, 32, 48, 64, 128, 256])),
        draw(st.sampled_from(ZeroPoint)),
        dtype=draw(st.sampled_from(list(TOLERANCE))),
        shuffled=draw(st.booleans()),
    )


def relative_error(result, reference):
    return ((result.double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-30)).item()


def assert_right(y, x, weight, bias=None):
    reference = x.double() @ weight.dequantize(torch.float32).double().T + (0 if bias is None else bias.double())
    assert y.shape == reference.shape and y.dtype == x.dtype
    error = relative_error(y, reference)
    assert error <= TOLERANCE[x.dtype], f"relative error {error} for x {list(x.shape)} and {weight}"


def read_fixture(name):
    """A layer's tensors, its config, its module name and the weight it should decode to."""
    with safe_open(DATA / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        module = file.metadata()["module"]
    expected = tensors.pop("expected_weight", None)
    return tensors, json.loads((DATA / f"{name}.json").read_text()), module, expected


def writers_fixture(name):
    """Its folder, token ids and logits. BitNet's are those with its input rounded."""
    expected = load_file(DATA / "models2" / f"{name}.expected.safetensors")
    logits = expected["logits_a8" if name.startswith("bitnet") else "logits"]
    return DATA / "models2" / name, expected["input_ids"].tolist(), logits


def gptqmodel_fixture(name):
    """Its folder, token ids, and the logits that GPTQModel gives."""
    expected = load_file(DATA / "gptqmodel" / f"{name}.expected.safetensors")
    return DATA / "gptqmodel" / name, expected["input_ids"].tolist(), expected["logits"]


def changed_fixture(name, folder, config=None, tensors=None):
    """A copy of a `writers_fixture`. The two functions change its quantization_config and its tensors in place."""
    shutil.copytree(DATA / "models2" / name, folder)
    content, stored = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    stored = {key: tensor.clone() for key, tensor in stored.items()}
    for change, subject in ((config, content["quantization_config"]), (tensors, stored)):
        if change:
            change(subject)
    (folder / "config.json").write_text(json.dumps(content))
    save_file(stored, folder / "model.safetensors")
    return folder


def run_step_with_a_copy(step, x, prepared):
    """Stand in for the torch kernel's `run_step`. As with FP8 on a GPU, the GEMM reads a copy of the result."""
    with torch.inference_mode(False):
        result = torch.empty(x.shape, dtype=x.dtype)
    copy = result.copy_(step(x)).clone()
    return result, lambda bias: KERNELS["torch"].matmul(copy, prepared, bias)


def fixture_names(folder):
    return [f"{folder}/{path.stem}" for path in sorted((DATA / folder).glob("*.safetensors"))]


def tiny_llama(**overrides):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 208}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
    model = LlamaForCausalLM(LlamaConfig(**sizes | heads | {"initializer_range": 0.09} | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            parameter.data.normal_(std=0.3)
    return model.eval()


def save_tiny_llama(folder, dtype=torch.float32, shard_size="1GB", **overrides):
    """With the tokenizer of a fixture."""
    donor = DATA / "models/bitblas_b4_g64_sym"
    vocabulary = json.loads((donor / "config.json").read_text())["vocab_size"]
    tiny_llama(vocab_size=vocabulary, **overrides).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    for path in donor.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def tiny_moe(kind="qwen3", **overrides):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 208, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2, "initializer_range": 0.09}
    model_type, own = {
        "qwen3": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 64}),
        "llama4": ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 64}),
    }.get(kind, (kind, {"num_local_experts": 4}))
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | own | overrides)).eval()


def tiny_model(model_type):
    """Its norms have weights that matter. All experts serve every token, so that rounding changes no route."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 208, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.09}
    if model_type.endswith("moe"):
        sizes |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes)).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


CACHED_SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 208, "num_hidden_layers": 2, "head_dim": 64}
CACHED_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
CACHED_SIZES |= {"initializer_range": 0.09, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_OWN_CACHED_SIZES = {
    "gemma2": {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64},
    "gpt_oss": {"sliding_window": 20, "num_local_experts": 2, "num_experts_per_tok": 2},
    "gemma4_text": {"sliding_window": 20, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 256}
    | {"global_head_dim": 512, "attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 208},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 2, "mamba_head_dim": 16}
    | {"ssm_state_size": 16, "n_groups": 1},
}


def tiny_cached_model(kind, **overrides):
    """Its heads suit the 4-bit KV cache."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **CACHED_SIZES | _OWN_CACHED_SIZES.get(kind, {}) | overrides)
    return AutoModelForCausalLM.from_config(config).eval()


def assert_same_weights(model, expected):
    """Module by module, bit for bit. A format may keep the same zero-points in another dtype."""
    assert [type(module) for module in model.modules()] == [type(module) for module in expected.modules()]
    for module, twin in zip(model.modules(), expected.modules(), strict=True):
        torch.testing.assert_close(*(dict(m.named_parameters(recurse=False)) for m in (module, twin)), rtol=0, atol=0)
        if isinstance(module, PackedModule):
            for weight, other in zip(module.all_weights(), twin.all_weights(), strict=True):
                assert torch.equal(weight.dequantize(torch.float32), other.dequantize(torch.float32))
