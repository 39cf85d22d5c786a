"""gpt-oss's files: all experts of a layer in MXFP4, with gate and up in alternate rows. All else is dense.

Other models' files of this method call the same codes and scales `weight` and `weight_scale`.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, StoredTensor, require
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings, Rule
from quantplug.formats.floats import decode_fp4
from quantplug.formats.patterns import Pattern
from quantplug.formats.readers import FileOutline, TransformersOutline
from quantplug.module_names import FUSED_WEIGHTS
from quantplug.scheme import E8M0, MXFP4, Scheme
from quantplug.weight import QuantWeight

_LEAVES = ("blocks", "scales")
_PLAIN_LEAVES = ("weight", "weight_scale")
_BLOCK_BYTES = 16


class Mxfp4Format(Format):
    """Reads and writes gpt-oss's fused experts."""

    name = transformers_name = "mxfp4"
    marker_name = "blocks"
    other_markers = ("weight_scale",)
    fuses_experts = True
    has_expert_biases = True
    default_recipe = "mxfp4"
    stock_vllm_fault = None

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        """Accept `gpt_oss_mxfp4` too, because vLLM renames the method to that."""
        return cls.name if config.text("quant_method", "method") in (cls.name, "gpt_oss_mxfp4") else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        all_but_experts_dense = Rule(Pattern(r"(?!.*\.experts\b)", "quant_method"), None)
        return cls(CheckpointConfig(cls.name, cls.name, LayerSettings(MXFP4), (all_but_experts_dense,)))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(StoredTensor(leaf, torch.uint8, output_axis=0) for leaf in (*_LEAVES, *_PLAIN_LEAVES))

    def is_complete(self, names: Collection[str]) -> bool:
        return set(names) in (set(_LEAVES), set(_PLAIN_LEAVES))

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        """Decode one expert's matrix, with its rows in the order in which they are stored."""
        if tensors.keys() & _PLAIN_LEAVES:
            if tensors.keys() & _LEAVES:
                raise CheckpointError(f"found {sorted(tensors)}, but a layer has either {_LEAVES} or {_PLAIN_LEAVES}")
            return decode_fp4(tensors, "weight", "weight_scale", MXFP4)
        blocks = require(tensors, "blocks", [torch.uint8], axes=3)
        if blocks.shape[2] != _BLOCK_BYTES:
            raise CheckpointError(f"'blocks' is {list(blocks.shape)}, but a block of MXFP4 has {_BLOCK_BYTES} bytes")
        return decode_fp4({**tensors, "blocks": blocks.flatten(1)}, "blocks", "scales", MXFP4)

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return scheme == MXFP4 and not is_embedding

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        for module in weights:
            if module and ".experts." not in module:
                raise CheckpointError(f"an mxfp4 file cannot hold {module}, but only gpt-oss's experts")
        skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": cls.name, "modules_to_not_convert": skipped}

    @classmethod
    def opens_in_stock_vllm(cls, file: FileOutline) -> bool:
        return file.model_type == "gpt_oss"

    @classmethod
    def transformers_reader(cls, model: TransformersOutline) -> str | None:
        return "transformers"

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        is_regular = weight.in_features % 32 == 0 and weight.column_group is None and weight.row_scale is None
        if weight.scheme != MXFP4 or weight.scales.dtype != E8M0 or not is_regular:
            raise CheckpointError(f"an mxfp4 file cannot hold {weight}, but only whole blocks of mxfp4")
        scales = weight.with_scales_by_row().scales.view(torch.uint8)
        return {"blocks": weight.codes.unflatten(1, (-1, _BLOCK_BYTES)).contiguous(), "scales": scales.contiguous()}

    def encode_experts(self, gate_up: Iterable[QuantWeight], down: Iterable[QuantWeight]) -> dict[str, Tensor]:
        def alternate_gate_and_up(weight: QuantWeight) -> QuantWeight:
            return weight.take_rows(torch.arange(weight.out_features, device=weight.device).view(2, -1).T.flatten())

        tensors = {}
        for name, experts in zip(FUSED_WEIGHTS, (map(alternate_gate_and_up, gate_up), down), strict=True):
            encoded = [self.encode(expert) for expert in experts]
            for leaf in _LEAVES:
                tensors[f"{name}_{leaf}"] = torch.stack([expert[leaf] for expert in encoded])
        return tensors
