"""NVIDIA ModelOpt's files: FP8 with a scale a layer, and NVFP4."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, StoredTensor
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings, Rule, unused_activations
from quantplug.formats.floats import decode_fp4, decode_fp8, fp8_scheme, scalar
from quantplug.formats.patterns import wildcard_pattern
from quantplug.scheme import FP8, NVFP4
from quantplug.weight import QuantWeight

_SCHEMES = {"fp8": fp8_scheme(None, activations=True), "nvfp4": NVFP4}
_INNER = "quantization"  # the side file has its keys in this nested object


class ModelOptFormat(Format):
    """Reads ModelOpt's layers, with a config from config.json or from hf_quant_config.json."""

    name = transformers_name = "modelopt"
    marker_name = "weight_scale"
    unused_names = ("input_scale", "output_scale")
    side_files = ("hf_quant_config.json",)
    needs_calibration = True
    stock_vllm_fault = None

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        method = config.text("quant_method", "method")
        if method:
            return cls.name if method.startswith(cls.name) else None  # vLLM adds a suffix to the method
        return cls.name if config.section(_INNER).first("quant_algo") else None  # the side file names no method

    @classmethod
    def merge_side_file(cls, own: Mapping[str, Any], side: Mapping[str, Any], file: str) -> dict[str, Any]:
        stated = Keys(own, "quantization_config"), Keys(side, file).section(_INNER)
        algorithms = {keys.text("quant_algo") for keys in stated} - {None}
        if len(algorithms) > 1:
            raise CheckpointError(
                f"config.json and {file} disagree on 'quant_algo' ({algorithms}); correct one of them"
            )
        return {**side, **own}

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        keys = config if config.first("quant_algo") else config.section(_INNER)
        algorithm = keys.text("quant_algo") or ""
        if algorithm not in _SCHEMES:
            raise keys.unsupported("quant_algo", "quantplug reads FP8 and NVFP4 from ModelOpt files")
        scheme = _SCHEMES[algorithm]
        skip_key = "ignore" if keys.first("ignore") else "exclude_modules"
        if scheme.group_size and keys.whole("group_size") not in (None, scheme.group_size):
            raise keys.invalid("group_size", keys.whole("group_size"), "16 for NVFP4")
        rules = tuple(Rule(wildcard_pattern(entry, skip_key), None) for entry in keys.names(skip_key) or ())
        notes = () if scheme.activations else (unused_activations("FP4"),)
        # vLLM itself reads from the config which KV cache it asks for.
        return cls(CheckpointConfig(cls.name, algorithm, LayerSettings(scheme), rules, notes=notes))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        scales = ["weight_scale"] if self.config.default.scheme.fp8 else ["weight_scale", "weight_scale_2"]
        return StoredTensor("weight", FP8, output_axis=0), *(StoredTensor(name, torch.float32, None) for name in scales)

    def check_keys(self, keys: Collection[str]) -> None:
        for key in keys:
            if key.endswith("pre_quant_scale"):
                raise CheckpointError(
                    f"{key} scales that layer's input, which quantplug does not do for ModelOpt files"
                )

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        scheme = self.config.default.scheme
        if scheme.fp8:
            return decode_fp8(tensors, "weight_scale", scheme)
        return decode_fp4(tensors, "weight", "weight_scale", scheme, scalar(tensors, "weight_scale_2"))
