"""Tiny dense or FP8 checkpoints of today's model families, laid out as the published ones are."""

import json
import re
import shutil

import torch
from architectures import FP8_CONFIG, LATENT_ATTENTION, SIZES
from safetensors.torch import load_file, save_file

from tests.scaled_files import block_fp8
from tests.support import DATA

QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
QWEN_TOWER |= {"num_position_embeddings": 16, "patch_size": 4}
SIGLIP_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
GEMMA4_TOWER = SIGLIP_TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
INTERLEAVED_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "mrope_interleaved": True}
HYBRID = {"rope_parameters": INTERLEAVED_ROPE | {"partial_rotary_factor": 1.0}}
HYBRID |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 8}
GEMMA4 = {"enable_moe_block": True, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 |= {"hidden_size_per_layer_input": 64}
# Each family has what its text config needs besides the tiny sizes, and the config of its tower.
FAMILIES = {
    "qwen3_5": (HYBRID, QWEN_TOWER),
    "qwen3_5_moe": (HYBRID, QWEN_TOWER),
    "qwen3_vl_moe": (
        {"head_dim": 32, "rope_parameters": INTERLEAVED_ROPE, "norm_topk_prob": True, "moe_intermediate_size": 192},
        QWEN_TOWER | {"deepstack_visual_indexes": []},
    ),
    "gemma3": ({}, SIGLIP_TOWER | {"image_size": 32, "patch_size": 16, "vision_use_head": False}),
    "gemma4": (GEMMA4, GEMMA4_TOWER),
    "gpt_oss": ({}, None),
    "deepseek_v3": (LATENT_ATTENTION | {"head_dim": 64, "topk_method": "noaux_tc"}, None),
    "glm4_moe": ({"head_dim": 32}, None),
    "qwen3_moe": ({}, None),
    "nemotron_h": ({"layers_block_type": ["mamba", "attention", "moe", "mlp"]}, None),
    "granitemoe": ({}, None),
    "granitemoehybrid": ({"layer_types": ["mamba", "attention"]}, None),
    "llama": ({}, None),
}
TOKENIZER = DATA / "models/bitblas_b4_g64_sym"


def build_family(kind, **text_options):
    """Return a model of two blocks, with its tower if the family has one."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    own, tower = FAMILIES[kind]
    usual = AutoConfig.for_model(kind).get_text_config()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in vars(usual)}
    sizes["vocab_size"] = json.loads((TOKENIZER / "config.json").read_text())["vocab_size"]
    if "num_hidden_layers" in sizes:
        sizes["num_hidden_layers"] = 2
    sizes |= own | text_options
    if tower:
        config = AutoConfig.for_model(kind, text_config=sizes, vision_config=tower)
        auto_class = AutoModelForImageTextToText
    else:
        config = AutoConfig.for_model(kind, **sizes)
        auto_class = AutoModelForCausalLM
    with torch.device("meta"):
        assert auto_class.from_config(config).num_parameters() < 1e7
    model = auto_class.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.07 if parameter.dim() > 1 else 0.2) + (parameter.dim() == 1)
    return model.eval()


def save_as_published(model, folder):
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":
        stacks = {key: each.mT.contiguous() for key, each in tensors_in(folder).items() if each.dim() == 3}
        save_file(tensors_in(folder) | stacks, folder / "model.safetensors")


def write_family(kind, folder, **text_options):
    """Write a checkpoint with a tokenizer, and with the MTP layers that transformers leaves out."""
    save_as_published(build_family(kind, **text_options), folder)
    for path in TOKENIZER.glob("tokenizer*"):
        shutil.copy(path, folder)
    tensors = tensors_in(folder)
    config = json.loads((folder / "config.json").read_text())
    if kind in ("deepseek_v3", "glm4_moe"):
        tensors |= _numbered_mtp(tensors, config["num_hidden_layers"])
        config["num_nextn_predict_layers"] = 1
    if kind.startswith("qwen3_5"):
        tensors |= _named_mtp(tensors)
        config["text_config"]["mtp_num_hidden_layers"] = 1
    if kind == "deepseek_v3":
        tensors = _in_block_fp8(tensors)
        config["quantization_config"] = FP8_CONFIG
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tensors_in(folder):
    return {key: each.clone() for shard in folder.glob("*.safetensors") for key, each in load_file(shard).items()}


def _like_last_block(tensors, prefix):
    blocks = (re.fullmatch(r"model\.(language_model\.)?layers\.1\.(.+)", key) for key in tensors)
    return {prefix + block[2]: tensors[block[0]].flip(-1).contiguous() for block in blocks if block}


def _numbered_mtp(tensors, blocks):
    """As DeepSeek and GLM have it: one more block, with a copy of the embedding and of the head."""
    own = {f"{norm}.weight": torch.rand(128) + 0.5 for norm in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.randn(128, 256) * 0.07
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    prefix = f"model.layers.{blocks}."
    return _like_last_block(tensors, prefix) | {prefix + key: tensor for key, tensor in own.items()}


def _named_mtp(tensors):
    """As Qwen has it, under `mtp`."""
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    own = {f"mtp.{norm}.weight": torch.rand(128) for norm in norms} | {"mtp.fc.weight": torch.randn(128, 256) * 0.07}
    return _like_last_block(tensors, "mtp.layers.0.") | own


def _in_block_fp8(tensors):
    stored = dict(tensors)
    for key, tensor in tensors.items():
        if re.search(r"(self_attn|mlp)\..*proj\w*\.weight$", key):
            layer, _ = block_fp8(tensor.shape)
            stored |= {key.removesuffix("weight") + leaf: each for leaf, each in layer.items()}
    return stored
