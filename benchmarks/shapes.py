"""Random models with the shapes of real ones: their checkpoints, and the logprobs that those stand for.

transformers says which tensors a shape has. Only one decoder layer is in memory at a time, and each is drawn from a
seed of its own, so that the checkpoints and the reference get the same weights.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from synthetic import encode
from transformers import AutoConfig, AutoModelForCausalLM

import quantplug
from quantplug.hf.load import default_device

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
QUANTIZED = re.compile(r"(_proj|in_proj_qkv|in_proj_z|fc)(\.weight)?$")
KEPT_DENSE = r".*\.(in_proj_[ab]+|gate|shared_expert_gate)$"  # DeltaNet's gates and the routers, as in published files
DENSE_LAYERS = {  # how each format's config names them
    "gptq": {"dynamic": {f"-:{KEPT_DENSE}": {}}},
    "compressed-tensors": {"ignore": ["lm_head", f"re:{KEPT_DENSE}"]},
}
OUTPUT = re.compile(r"(o_proj|out_proj|down_proj)(\.weight)?$")
TOY_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TOY_SIZES |= {"head_dim": 64, "global_head_dim": 128, "num_global_key_value_heads": 1}
TOY_SIZES |= {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
TOY_SIZES |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
TOY_SIZES |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
MTP_SEED, ENDS_SEED = 1000, 1001  # a decoder layer's seed is its number


@dataclass(frozen=True)
class Shape:
    model_type: str
    layers: int
    vocabulary: int
    sizes: dict  # the other arguments of its config
    layer_types: tuple[str, ...] = ()  # which repeat
    factors: dict = field(default_factory=dict)  # on the initial values of a layer's parameters, by name

    @property
    def has_mtp(self):
        return "mtp_num_hidden_layers" in self.sizes

    @property
    def is_hybrid(self):
        return LINEAR in self.layer_types

    def toy(self) -> "Shape":
        """Return the same architecture at sizes that suit a CPU."""
        sizes = {key: TOY_SIZES.get(key, size) for key, size in self.sizes.items()}
        return replace(self, layers=4, vocabulary=512, sizes=sizes)

    def config(self):
        sizes = {"num_hidden_layers": self.layers, "vocab_size": self.vocabulary, "max_position_embeddings": 8192}
        sizes |= {"tie_word_embeddings": False, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 1}
        if self.layer_types:
            sizes["layer_types"] = list(self.layer_types * self.layers)[: self.layers]
        return AutoConfig.for_model(self.model_type, **sizes | self.sizes)

    def empty_model(self):
        """Return the model in float32, with its parameters on the meta device."""
        with init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(self.config(), dtype=torch.float32, experts_implementation="eager")
        model.tie_weights()
        return model.eval().requires_grad_(False)

    def checkpoint_bytes(self, bits):
        """Return about how large the model is, if its quantized matrices have so many bits."""
        parameters = self.empty_model().named_parameters()
        return sum(each.numel() * (bits if self.quantizes(name) else 16) / 8 for name, each in parameters)

    def cache_bytes(self, tokens, drafts=0):
        """Return about how much one request of so many tokens needs, with a KV cache of 16 bits."""
        sizes = self.sizes
        linear_layers = self.config().layer_types.count(LINEAR) if self.is_hybrid else 0
        token_bytes = (
            (self.layers - linear_layers + bool(drafts)) * 2 * sizes["num_key_value_heads"] * sizes["head_dim"] * 2
        )
        if not linear_layers:
            return (tokens + 16) * token_bytes
        state_bytes = (
            sizes["linear_num_value_heads"] * sizes["linear_key_head_dim"] * sizes["linear_value_head_dim"] * 4
        )
        # vLLM makes a block of keys as large as a state, and pads its groups of layers to one size.
        return int(1.2 * ((tokens + 1024) * token_bytes + linear_layers * state_bytes * (1 + drafts)))

    def quantizes(self, name):
        """Return whether a parameter is quantized. gpt-oss is published with dense attention."""
        return bool(QUANTIZED.search(name)) and (self.model_type != "gpt_oss" or "experts" in name)

    def recipe(self, recipe):
        """Return the recipe that stands for this one in the shape's files. gpt-oss is published in MXFP4."""
        return "mxfp4" if self.model_type == "gpt_oss" and recipe.startswith("int4") else recipe


def attention(hidden, heads, kv_heads, head_width):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_width,
    }


def delta_net(value_heads):
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32"}
    return widths | {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "mtp_num_hidden_layers": 1}


def experts(count, width):
    return {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": width}


GEMMA = {"intermediate_size": 21504, "global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
GEMMA |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
# Its norms would undo the small outputs, and it does not scale its attention's scores.
GEMMA_FACTORS = {"post_attention_layernorm.weight": 0.05, "post_feedforward_layernorm.weight": 0.05}
GEMMA_FACTORS |= {"self_attn.q_norm.weight": 1 / 16}
SHAPES = {
    "Llama-3.1-8B": Shape("llama", 32, 128256, attention(4096, 32, 8, 128) | {"intermediate_size": 14336}),
    "Qwen3-32B": Shape("qwen3", 64, 151936, attention(5120, 64, 8, 128) | {"intermediate_size": 25600}),
    "Qwen3-30B-A3B": Shape(
        "qwen3_moe", 48, 151936, attention(2048, 32, 4, 128) | experts(128, 768) | {"norm_topk_prob": True}
    ),
    "Qwen3.5-27B": Shape(
        "qwen3_5_text",
        64,
        248320,
        attention(5120, 24, 4, 256) | delta_net(48) | {"intermediate_size": 17408},
        (LINEAR, LINEAR, LINEAR, FULL),
    ),
    "Qwen3.5-35B-A3B": Shape(
        "qwen3_5_moe_text",
        40,
        248320,
        attention(2048, 16, 2, 256) | delta_net(32) | experts(256, 512) | {"shared_expert_intermediate_size": 512},
        (LINEAR, LINEAR, LINEAR, FULL),
    ),
    "Gemma-4-31B": Shape(
        "gemma4_text",
        60,
        262144,
        attention(5376, 32, 16, 256) | GEMMA | {"tie_word_embeddings": True},
        (*[SLIDING] * 5, FULL),
        GEMMA_FACTORS,
    ),
    "gpt-oss-20b": Shape(
        "gpt_oss",
        24,
        201088,
        attention(2880, 64, 8, 64) | {"intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4},
        (SLIDING, FULL),
    ),
}


def draw_layer(shape, model, layer, seed):
    """Give a layer of the model random weights, and return its tensors in bfloat16."""
    torch.manual_seed(seed)
    layer.to_empty(device=default_device()).apply(model._init_weights)
    tensors = layer.state_dict()
    for name, tensor in tensors.items():
        if QUANTIZED.search(name):  # small outputs keep the residual stream, and so the logprobs, stable
            tensor *= 3.2 / max(shape.layers, 32) if OUTPUT.search(name) else 0.5
        tensor *= shape.factors.get(name, 1)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    layer.to("meta")
    return tensors


def draw_ends(shape, model):
    """Return the tensors outside the layers. The head follows each token with the next one, or if tied with itself."""
    torch.manual_seed(ENDS_SEED)
    width = shape.sizes["hidden_size"]
    embedding = torch.randn(shape.vocabulary, width, dtype=torch.bfloat16, device=default_device())
    ends = {"model.norm.weight": draw_layer(shape, model, model.model.norm, ENDS_SEED + 1)["weight"]}
    if model.config.tie_word_embeddings:  # Gemma scales its embedding up again
        return ends | {"model.embed_tokens.weight": embedding / width**0.5}
    head = torch.randn_like(embedding) * 0.02 + embedding.roll(1, 0) * (16 / width)
    return ends | {"model.embed_tokens.weight": embedding, "lm_head.weight": head}


def draw_mtp(shape, model):
    """Return the tensors of Qwen3.5's MTP layer."""
    layer = model.model.layers[model.config.layer_types.index(FULL)]
    tensors = {f"mtp.layers.0.{name}": each for name, each in draw_layer(shape, model, layer, MTP_SEED).items()}
    norm = tensors["mtp.layers.0.input_layernorm.weight"]
    tensors |= {f"mtp.{name}.weight": norm.clone() for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    return tensors | {"mtp.fc.weight": torch.randn(len(norm), 2 * len(norm)).to(norm) * 0.01}


def quantize_rows(shape, tensor, recipe):
    """Quantize a matrix, or a stack of experts as one matrix. gpt-oss's stacks are transposed."""
    stack = tensor.mT if shape.model_type == "gpt_oss" else tensor
    return quantplug.quantize(stack.flatten(0, -2).contiguous(), shape.recipe(recipe))


def rounded(shape, tensors, recipe):
    """Return what the tensors mean after they were quantized."""
    results = dict(tensors)
    for name in filter(shape.quantizes, tensors):
        tensor = tensors[name]
        rows = quantize_rows(shape, tensor, recipe).dequantize(tensor.dtype)
        results[name] = rows.view(tensor.mT.shape).mT if shape.model_type == "gpt_oss" else rows.view(tensor.shape)
    return results


def unstacked(tensors):
    """Return the tensors with a module for each projection of each expert, as checkpoints have them."""
    results = {}
    for name, tensor in tensors.items():
        layer, _, projection = name.rpartition(".")
        if not layer.endswith("experts"):
            results[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        for part, stack in zip(parts, tensor.chunk(len(parts), 1), strict=True):
            results |= {f"{layer}.{expert}.{part}.weight": matrix.clone() for expert, matrix in enumerate(stack)}
    return results


def encode_together(matrices, recipe, format):
    """Return the stored tensors of matrices of one shape, and the config. A mixture has too many to encode singly."""
    together, stated = encode(torch.cat(list(matrices.values())), recipe, format)
    row_axis = 1 if format == "gptq" else 0
    stored = {}
    for leaf, tensor in together.items():
        tensor = tensor.cpu()
        pieces = [tensor] * len(matrices) if leaf == "g_idx" else tensor.chunk(len(matrices), row_axis)
        for name, piece in zip(matrices, pieces, strict=True):
            stored[name.removesuffix("weight") + leaf] = piece.clone()
    return stored, stated


def encode_layer(shape, tensors, recipes, format):
    """Return the tensors as a file has them after each of the recipes in turn, and the `quantization_config`."""
    for recipe in recipes[:-1]:
        tensors = rounded(shape, tensors, recipe)
    if shape.model_type != "gpt_oss":
        tensors = unstacked(tensors)
    stored, stated = dict(tensors), None
    by_shape = defaultdict(dict)
    for name in filter(shape.quantizes, tensors) if format != "dense" else ():
        tensor = stored.pop(name)
        if shape.model_type == "gpt_oss":
            weight = quantize_rows(shape, tensor, recipes[-1])
            stored[f"{name}_blocks"] = weight.codes.view(*tensor.mT.shape[:2], -1, 16)
            stored[f"{name}_scales"] = weight.scales.view(torch.uint8).view(*tensor.mT.shape[:2], -1)
            stated = {"quant_method": "mxfp4", "modules_to_not_convert": ["self_attn", "router", "lm_head"]}
        else:
            by_shape[tensor.shape][name] = tensor
    for matrices in by_shape.values():
        own, stated = encode_together(matrices, recipes[-1], format)
        stored |= own
    return {name: tensor.contiguous() for name, tensor in stored.items()}, stated


def write_checkpoint(folder, shape, recipes, format):
    """Write the shape's model, whose weights go through each of the recipes in turn."""
    model = shape.empty_model()
    for index, layer in enumerate(model.model.layers):
        tensors = {
            f"model.layers.{index}.{name}": each for name, each in draw_layer(shape, model, layer, index).items()
        }
        stored, stated = encode_layer(shape, tensors, recipes, format)
        save_file(stored, folder / f"{index}.safetensors")
    if shape.has_mtp:
        save_file(encode_layer(shape, draw_mtp(shape, model), recipes, format)[0], folder / "mtp.safetensors")
    save_file(draw_ends(shape, model), folder / "ends.safetensors")
    config = shape.config()
    config.update({"architectures": [type(model).__name__], "dtype": "bfloat16"})
    if stated:
        has_dense = shape.is_hybrid or "num_experts" in shape.sizes
        config.quantization_config = stated | (DENSE_LAYERS.get(format, {}) if has_dense else {})
    config.save_pretrained(folder)


@torch.no_grad()
def reference_logprobs(shape, recipe, ids):
    """Return the logprob of each token after the first, by transformers in float32, from the dequantized weights."""
    model = shape.empty_model()

    def assign(module, tensors):
        module.load_state_dict({name: each.float() for name, each in tensors.items()}, strict=False, assign=True)

    def fill(layer, _inputs):
        tensors = draw_layer(shape, model, layer, layers.index(layer))
        assign(layer, rounded(shape, tensors, recipe))

    def empty(layer, _inputs, _outputs):
        layer.to("meta")

    ends = draw_ends(shape, model)
    assign(model, {"lm_head.weight": ends["model.embed_tokens.weight"]} | ends)
    for module in model.model.children():
        if module is not model.model.layers:
            module.to(default_device())  # for the buffers of the rotary embedding
    layers = list(model.model.layers)
    for layer in layers:
        layer.register_forward_pre_hook(fill)
        layer.register_forward_hook(empty)
    tokens = torch.tensor(ids, device=default_device())
    logprobs = model(tokens[None], use_cache=False).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, tokens[1:, None])[:, 0].cpu()
