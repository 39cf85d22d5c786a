"""MiMo-V2's fused FP8 `qkv_proj`, against the dense model with a matrix for each projection."""

import json

import architectures
import pytest
import torch
from local_server import HAS_GPU
from safetensors.torch import save_file

from quantplug import CheckpointError
from tests import children
from tests.arrangements import block_fp8

pytestmark = [pytest.mark.engine, pytest.mark.skipif(HAS_GPU, reason="its ranks are simulated on the CPU")]

HIDDEN, CHUNKS = 128, 2
HEADS = {"num_attention_heads": 4, "num_key_value_heads": CHUNKS, "head_dim": 80, "v_head_dim": 64}
SLIDING_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64, "v_head_dim": 64}
CONFIG = {
    "architectures": ["MiMoV2ForCausalLM"],
    "model_type": "mimo_v2_flash",
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hybrid_layer_pattern": [0, 1],
    "layer_types": ["full_attention", "sliding_attention"],
    "moe_layer_freq": [0, 0],
    "sliding_window_size": 32,
    "sliding_window": 32,
    "attention_bias": False,
    "layernorm_epsilon": 1e-5,
    "hidden_act": "silu",
    "rope_theta": 1e4,
    "partial_rotary_factor": 1.0,
    **HEADS,
    **{f"swa_{name}": value for name, value in SLIDING_HEADS.items()},
}


def ragged_fp8(matrix):
    """Block FP8 of a matrix whose last block of rows may be short."""
    rows = len(matrix)
    padded = torch.cat([matrix, matrix.new_zeros(-rows % 128, HIDDEN)])
    tensors, dense, _ = block_fp8(padded, 128)
    return tensors["weight"][:rows], tensors["weight_scale_inv"], dense[:rows]


def write_twins(root, grid_per_chunk, **changes):
    torch.manual_seed(0)
    dense = {"model.embed_tokens.weight": (256, HIDDEN), "lm_head.weight": (256, HIDDEN), "model.norm.weight": HIDDEN}
    for layer in ("model.layers.0", "model.layers.1"):
        dense |= {f"{layer}.{name}_layernorm.weight": HIDDEN for name in ("input", "post_attention")}
        dense |= {f"{layer}.mlp.{name}_proj.weight": (128, 128) for name in ("gate", "up", "down")}
        dense[f"{layer}.self_attn.o_proj.weight"] = (HIDDEN, 256)
    dense = {key: torch.randn(shape) for key, shape in dense.items()}
    stored = dict(dense)
    for layer, heads in enumerate((HEADS, SLIDING_HEADS)):
        queries, keys, size, value_size = heads.values()
        rows = [queries * size // CHUNKS, keys * size // CHUNKS, keys * value_size // CHUNKS]
        fused = torch.randn(CHUNKS * sum(rows), HIDDEN)
        parts = map(ragged_fp8, fused.chunk(CHUNKS if grid_per_chunk else 1))
        codes, scales, values = map(torch.cat, zip(*parts, strict=True))
        prefix = f"model.layers.{layer}.self_attn"
        stored |= {f"{prefix}.qkv_proj.weight": codes, f"{prefix}.qkv_proj.weight_scale_inv": scales}
        for name, part in zip("qkv", values.unflatten(0, (CHUNKS, -1)).split(rows, dim=1), strict=True):
            dense[f"{prefix}.{name}_proj.weight"] = part.reshape(-1, HIDDEN).clone()
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    own = {"quantization_config": fp8, "attention_projection_layout": "fused_qkv"} | changes
    for name, tensors, config in (("dense", dense, CONFIG), ("stored", stored, CONFIG | own)):
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config))
        save_file(tensors, root / name / "model.safetensors")


def faults_on_each_rank(root):
    faults = []
    for place in ((0, 1), (1, 2), (3, 4)):
        model = architectures.load(root / "stored", *place, quantization="quantplug")
        assert all(architectures.is_quantized(layer.self_attn.qkv_proj) for layer in model.model.layers)
        faults.append(architectures.compare(model, architectures.load(root / "dense", *place)))
    return faults


@pytest.mark.parametrize("grid_per_chunk", [True, False])
def test_each_rank_gets_the_dense_models_heads(grid_per_chunk, tmp_path):
    write_twins(tmp_path, grid_per_chunk)
    assert not any(children.call(faults_on_each_rank, tmp_path))


def test_rows_that_contradict_the_config_are_refused(tmp_path):
    write_twins(tmp_path, grid_per_chunk=True, head_dim=64)
    with pytest.raises(CheckpointError, match=r"qkv_proj has 608 rows, but the config gives it 2 chunks"):
        children.call(faults_on_each_rank, tmp_path)
