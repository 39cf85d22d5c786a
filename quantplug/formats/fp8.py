"""Native FP8 files, as DeepSeek, Qwen and transformers write them: E4M3 weights, with scales by block or by tensor."""

from collections.abc import Collection, Mapping
from typing import Self

import torch
from torch import Tensor

from quantplug.formats.base import Format, StoredTensor
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.formats.floats import decode_fp8, fp8_scheme
from quantplug.scheme import FP8
from quantplug.weight import QuantWeight


class Fp8Format(Format):
    """Reads the layers of checkpoints whose `quant_method` is `fp8`."""

    name = transformers_name = "fp8"
    marker_name = "weight_scale_inv"  # weights are multiplied by it, despite its name
    other_markers = ("weight_scale",)
    unused_names = ("input_scale", "activation_scale", "output_scale")
    side_files = ("quantization_config.json",)
    stock_vllm_fault = None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        config.choice("fmt", ["e4m3", "float8_e4m3fn"])
        config.choice("activation_scheme", ["dynamic", "static"])
        settings = LayerSettings(fp8_scheme(config.sizes("weight_block_size"), activations=True))
        skipped = config.names("ignored_layers") or config.names("modules_to_not_convert") or ()
        return cls(CheckpointConfig(cls.name, cls.name, settings, skipped=skipped))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        scales = (StoredTensor(name, torch.float32, None) for name in (self.marker_name, *self.other_markers))
        return StoredTensor("weight", FP8, output_axis=0), *scales

    def is_complete(self, names: Collection[str]) -> bool:
        return "weight" in names and self.has_marker(names)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        name = "weight_scale" if "weight_scale" in tensors else self.marker_name
        return decode_fp8(tensors, name, self.config.default.scheme)
