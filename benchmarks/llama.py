"""Checkpoints of Llama-3.1-8B's shape. Real tensors, since dummy ones differ between methods, and zeros run faster."""

import json

import torch
from safetensors.torch import save_file

import quantplug

HIDDEN, INTERMEDIATE, KV_WIDTH, LAYERS, VOCABULARY = 4096, 14336, 1024, 32, 128256
SHAPES = {
    **{f"self_attn.{name}_proj": (HIDDEN if name in "qo" else KV_WIDTH, HIDDEN) for name in "qkvo"},
    **{f"mlp.{name}_proj": (INTERMEDIATE, HIDDEN) for name in ("gate", "up")},
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02


def write_checkpoint(folder, recipe=None, format=None, layers=LAYERS):
    """Dense if there is no recipe. Layer `i` is in the file `i.safetensors`."""
    ones, stored_config = torch.ones(HIDDEN, dtype=torch.bfloat16), None
    torch.manual_seed(0)
    for index in range(layers):
        tensors = {f"{name}_layernorm.weight": ones.clone() for name in ("input", "post_attention")}
        for name, shape in SHAPES.items():
            # Small outputs keep the residual stream, and so the comparison of two engines, stable.
            stored = {"weight": normal(*shape) * (0.1 if name.endswith(("o_proj", "down_proj")) else 0.5)}
            if recipe:
                stored, stored_config = quantplug.encode(quantplug.quantize(stored["weight"], recipe), format)
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}
        tensors = {f"model.layers.{index}.{key}": tensor for key, tensor in tensors.items()}
        save_file(tensors, folder / f"{index}.safetensors")
    ends = {"model.embed_tokens.weight": normal(VOCABULARY, HIDDEN) * 50, "lm_head.weight": normal(VOCABULARY, HIDDEN)}
    save_file(ends | {"model.norm.weight": ones}, folder / "ends.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "torch_dtype": "bfloat16",
        **({"quantization_config": stored_config} if recipe else {}),
    }
    (folder / "config.json").write_text(json.dumps(config))
