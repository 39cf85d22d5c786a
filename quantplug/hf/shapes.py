"""The shapes of a model's quantized layers as one rank runs them, from its config alone."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from quantplug import formats
from quantplug.errors import CheckpointError
from quantplug.hf.source import local_folder, read_configs, skeleton_of
from quantplug.hf.ties import output_head
from quantplug.recipes import DEFAULT_RECIPE_ON_LOAD, parse_recipe
from quantplug.weight import Scheme

_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_CUT_BY_COLUMNS = ("o_proj", "out_proj", "down_proj", "fc2", "dense", "dense_4h_to_h")


@dataclass(frozen=True)
class LayerShape:
    scheme: Scheme
    rows: int
    columns: int


def layer_shapes(
    model: str | Path, recipe: str | None, ranks: int, fused: bool
) -> tuple[list[LayerShape], torch.dtype]:
    """The distinct shapes, and the dtype of the activations."""
    config, stored_config = read_configs(local_folder(model, ["*.json"]), recipe)
    stored_as = None if stored_config is None else formats.format_of(stored_config)
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    skeleton = skeleton_of(config)
    skips_head = stored_as is None or not stored_as.config.quantized_head

    rows: Counter[tuple[str, str, Scheme, int]] = Counter()
    for name, linear in skeleton.named_modules():
        if not isinstance(linear, nn.Linear) or (skips_head and linear is output_head(skeleton)):
            continue
        if scheme := stored_as.scheme_for(name) if stored_as else parse_recipe(recipe or DEFAULT_RECIPE_ON_LOAD):
            parent, _, leaf = name.rpartition(".")
            own_rows, columns = _share(name, linear, ranks, getattr(config, "num_key_value_heads", None))
            rows[parent, _FUSED_WITH.get(leaf, leaf) if fused else leaf, scheme, columns] += own_rows
    if not rows:
        raise CheckpointError(f"{model} has no quantized linear layer")
    shapes = (LayerShape(scheme, count, columns) for (*_, scheme, columns), count in rows.items())
    return list(dict.fromkeys(shapes)), dtype


def _share(name: str, linear: nn.Linear, ranks: int, kv_heads: int | None) -> tuple[int, int]:
    leaf = name.rpartition(".")[2]
    if leaf in ("k_proj", "v_proj"):
        ranks = min(ranks, kv_heads or ranks)  # beyond that, ranks hold copies of a head
    row_cuts, column_cuts = (1, ranks) if leaf in _CUT_BY_COLUMNS else (ranks, 1)
    if linear.out_features % row_cuts or linear.in_features % column_cuts:
        raise CheckpointError(
            f"{name} ({linear.out_features} x {linear.in_features}) does not divide among {ranks} ranks"
        )
    return linear.out_features // row_cuts, linear.in_features // column_cuts
