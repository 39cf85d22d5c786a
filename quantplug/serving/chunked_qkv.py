"""Sorts MiMo-V2's fused FP8 `qkv_proj` into queries, keys and values.

That matrix is a row of chunks, `[Q K V] [Q K V] ...`, one for each of the config's `num_key_value_heads`. Each chunk
may have its own grid of scales. vLLM's class sorts the chunks only if it sees FP8, which we never show it.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.packing import round_up
from quantplug.scheme import FP8

_BLOCK_ROWS = 128  # vLLM's class assumes it too
_FUSED = "qkv_proj"


def is_chunked_qkv(config: Any, module: str, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a module is such a matrix. `config` is that of the text model."""
    if not module.endswith(f"self_attn.{_FUSED}"):
        return False
    layout = getattr(config, "attention_projection_layout", None)
    is_mimo = config.model_type.startswith("mimo_v2") or layout == "fused_qkv"
    is_fp8 = "weight" in tensors and tensors["weight"].dtype == FP8
    return is_mimo and is_fp8


def separately_scaled_parts(config: Any, tensors: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the tensors of each chunk if each has its own grid of scales, and otherwise those of the whole.

    If the count of scales fits both, they are by chunk, as in vLLM.
    """
    chunks = config.num_key_value_heads
    chunk_blocks = round_up(len(tensors["weight"]) // chunks, _BLOCK_ROWS) // _BLOCK_ROWS
    scales = tensors.get("weight_scale_inv")
    if scales is None or scales.shape[:1] != (chunks * chunk_blocks,):
        return [tensors]
    pieces = zip(tensors["weight"].chunk(chunks), scales.chunk(chunks), strict=True)
    return [tensors | {"weight": codes, "weight_scale_inv": grid} for codes, grid in pieces]


def sort_chunks(config: Any, module: str, weight: Tensor) -> dict[str, Tensor]:
    """Return the weights of `q_proj`, `k_proj` and `v_proj`, by key. Refuse rows that contradict the config."""
    chunks = config.num_key_value_heads
    sizes = [rows // chunks for rows in _projection_rows(config, module)]
    if chunks * sum(sizes) != len(weight):
        raise CheckpointError(f"{module} has {len(weight)} rows, but the config gives it {chunks} chunks of {sizes}")
    projections = zip(*(chunk.split(sizes) for chunk in weight.chunk(chunks)), strict=True)
    parent = module.removesuffix(_FUSED)
    return {f"{parent}{name}_proj.weight": torch.cat(rows) for name, rows in zip("qkv", projections, strict=True)}


def _projection_rows(config: Any, module: str) -> tuple[int, int, int]:
    """Return the rows of a layer's queries, keys and values. Layers with a sliding window have heads of their own."""
    layer = int(re.findall(r"\d+", module)[-1])
    is_sliding = ".mtp." in module or config.hybrid_layer_pattern[layer] == 1
    prefix = "swa_" if is_sliding else ""
    heads = getattr(config, f"{prefix}num_attention_heads")
    key_heads = getattr(config, f"{prefix}num_key_value_heads")
    head_size = getattr(config, f"{prefix}head_dim")
    value_size = getattr(config, f"{prefix}v_head_dim", None) or head_size
    return heads * head_size, key_heads * head_size, key_heads * value_size
