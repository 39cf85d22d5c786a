"""BitNet files, as transformers writes them: ternary weights, four to a byte, with one scale a layer."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, LayerInfo, StoredTensor, require
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.formats.floats import scalar
from quantplug.formats.readers import TransformersOutline
from quantplug.packing import pack, row_chunks
from quantplug.scheme import ActivationQuant, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

# The codes 1, 2 and 3 stand for -1, 0 and 1.
TERNARY = Scheme(2, None, ZeroPoint.SYMMETRIC, activations=ActivationQuant(int8=True), int8_input=True)

# transformers has two classes of layer. One divides by `weight_scale`, and the other multiplies by it.
_DIVIDING = "bitlinear"
_MULTIPLYING = "autobitlinear"
_SHIFTS = (0, 2, 4, 6)  # each 2-bit field of a byte holds a quarter of the rows


class BitNetFormat(Format):
    """Reads both of transformers' classes of layer, and writes `autobitlinear`."""

    name = transformers_name = "bitnet"
    marker_name = "weight_scale"
    needs_calibration = True

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        if config.choice("quantization_mode", ("offline", "online")) == "online":
            raise config.unsupported("quantization_mode", "the weights are still dense; use the packed checkpoint")
        if config.flag("use_rms_norm"):
            raise config.unsupported("use_rms_norm", "quantplug's linear layers contain no norm")
        layout = config.choice("linear_class", (_DIVIDING, _MULTIPLYING)) or _DIVIDING
        skipped = config.names("modules_to_not_convert") or ()
        return cls(CheckpointConfig(cls.name, layout, LayerSettings(TERNARY), skipped=skipped))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return StoredTensor("weight", torch.uint8, output_axis=None), StoredTensor("weight_scale", torch.bfloat16, None)

    def check_keys(self, keys: Collection[str]) -> None:
        if self.config.layout != _MULTIPLYING:
            return
        for key in keys:
            if key.endswith(".bias") and self.has_marker(keys, key.removesuffix("bias")):
                raise CheckpointError(f"{key}: {_MULTIPLYING} layers scale their bias too, which quantplug does not")

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        scalar(tensors, "weight_scale")
        quarter, columns = require(tensors, "weight", [torch.uint8]).shape
        return LayerInfo(TERNARY, (len(_SHIFTS) * quarter, columns))

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        stored = require(tensors, "weight", [torch.uint8])
        chunks = [stored[rows] for rows in row_chunks(*stored.shape)]
        # The mask keeps a bit for each 2-bit field that has both its bits set.
        if not stored.is_meta and any((chunk & (chunk >> 1) & 0x55).any() for chunk in chunks):
            raise CheckpointError("'weight' holds a field of 3, which is not ternary; the checkpoint is damaged")
        codes = torch.cat([pack(((chunk >> shift) & 3) + 1, 2) for shift in _SHIFTS for chunk in chunks])
        scale = scalar(tensors, "weight_scale", divides=self.config.layout == _DIVIDING)
        return QuantWeight(TERNARY, stored.shape[1], codes, scale.repeat(len(codes), 1))

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return scheme == TERNARY and not is_embedding

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        return {
            "quant_method": cls.name,
            "linear_class": _MULTIPLYING,
            "quantization_mode": "offline",
            "modules_to_not_convert": [*dense, "lm_head"],
        }

    @classmethod
    def transformers_reader(cls, model: TransformersOutline) -> str | None:
        return None if model.expert_schemes else "transformers"

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        scales = weight.scales.float().unique()
        if weight.scheme != TERNARY or len(scales) > 1 or weight.out_features % 4 or not weight.unpack_codes().all():
            raise CheckpointError(
                f"a BitNet file cannot hold {weight}, but only a model that was trained to be ternary"
            )
        if self.config.layout == _DIVIDING:
            raise CheckpointError(f"quantplug writes only {_MULTIPLYING} layers, since a reciprocal may not be exact")
        quarters = (weight.unpack_codes() - 1).chunk(len(_SHIFTS))
        fields = [quarter << shift for quarter, shift in zip(quarters, _SHIFTS, strict=True)]
        return {"weight": torch.stack(fields).sum(0).byte(), "weight_scale": scales}
