"""Checkpoints of Llama's shape. Real tensors, since dummy ones differ by method, and zeros run faster."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import save_file

import quantplug
from quantplug.packing import as_words, interleave, pack, transpose

HEAD_WIDTH = 128


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int

    def linear_shapes(self):
        queries, keys = self.heads * HEAD_WIDTH, self.kv_heads * HEAD_WIDTH
        return {
            **{f"self_attn.{name}_proj": (queries if name == "q" else keys, self.hidden) for name in "qkv"},
            "self_attn.o_proj": (self.hidden, queries),
            **{f"mlp.{name}_proj": (self.intermediate, self.hidden) for name in ("gate", "up")},
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def config(self):
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": HEAD_WIDTH,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "torch_dtype": "bfloat16",
        }


LLAMA = Model(32, 4096, 14336, 32, 8, 128256)
NORMS = "input_layernorm", "post_attention_layernorm"


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02


def encode(dense, recipe, format):
    """A layer's tensors and the config, also for the formats that no recipe leads to."""
    if format == "bitnet":
        codes = torch.randint(256, (len(dense) // 4, dense.shape[1]), dtype=torch.uint8, device=dense.device) & 0x55
        return {"weight": codes, "weight_scale": dense.new_full((1,), 50)}, {"quant_method": format}
    weight, config = quantplug.quantize(dense, recipe), {"quant_method": format}
    if format == "awq":
        codes, zeros = transpose(weight.codes, 4, weight.in_features), pack(weight.zeros.T, 4)
        words = (as_words(interleave(each, 4), torch.int32) for each in (codes, zeros))
        tensors = dict(zip(("qweight", "qzeros"), words, strict=True)) | {"scales": weight.scales.T.contiguous()}
        return tensors, config | {
            "bits": 4,
            "group_size": weight.scheme.group_size,
            "zero_point": True,
            "version": "gemm",
        }
    if format == "auto-round":
        tensors, stated = quantplug.encode(weight, "gptq")
        return tensors, stated | config | {"packing_format": "auto_round:auto_gptq"}
    if format == "fp8":
        codes, scales = quantplug.encode(weight, "compressed-tensors")[0].values()
        return {"weight": codes, "weight_scale_inv": scales}, config | {"weight_block_size": [128, 128]}
    if format == "modelopt":
        tensors = {"weight": weight.codes, "weight_scale": weight.scales, "weight_scale_2": weight.row_scale[0].clone()}
        return tensors, config | {"quant_algo": "NVFP4"}
    return quantplug.encode(weight, format)


def write_checkpoint(folder, model, recipes=(), format=None):
    """The weights go through each of the recipes in turn. Layer `i` is in the file `i.safetensors`."""
    config = model.config()
    torch.manual_seed(0)
    for index in range(model.layers):
        tensors = {f"{name}.weight": torch.ones(model.hidden).bfloat16() for name in NORMS}
        for name, shape in model.linear_shapes().items():
            # Small outputs keep the residual stream, and so the comparison of two engines, stable.
            dense = normal(*shape) * (3.2 / model.layers if name.endswith(("o_proj", "down_proj")) else 0.5)
            stored = {"weight": dense}
            for recipe in recipes[:-1]:
                dense = quantplug.quantize(dense, recipe).dequantize(dense.dtype)
            if recipes:
                stored, config["quantization_config"] = encode(dense, recipes[-1], format)
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}
        tensors = {f"model.layers.{index}.{key}": tensor for key, tensor in tensors.items()}
        save_file(tensors, folder / f"{index}.safetensors")
    embedding, head = normal(model.vocabulary, model.hidden) * 50, normal(model.vocabulary, model.hidden)
    ends = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    save_file(ends | {"model.norm.weight": torch.ones(model.hidden).bfloat16()}, folder / "ends.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
