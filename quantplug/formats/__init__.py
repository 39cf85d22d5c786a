"""Formats: each turns a checkpoint's tensors into a `QuantWeight` and back, and knows nothing of kernels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from quantplug.errors import CheckpointError, blaming
from quantplug.formats.base import Format, StoredTensor
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.config import claimed_layout, parse_config, scheme_keys
from quantplug.formats.gptq import GPTQFormat
from quantplug.version import __version__
from quantplug.weight import QuantWeight

__all__ = ["FORMATS", "Format", "StoredTensor", "claimed_layout", "decode", "describe", "encode", "format_of"]

FORMATS: dict[str, type[Format]] = {"bitblas": BitBLASFormat, "gptq": GPTQFormat}


def format_of(config: Mapping[str, Any]) -> Format:
    parsed = parse_config(config)
    return (BitBLASFormat if parsed.layout == "bitblas" else GPTQFormat)(parsed)


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any], module: str | None = None) -> QuantWeight:
    """One layer's tensors, without their prefix, under the checkpoint's `quantization_config`."""
    stored_as = format_of(config)
    with blaming(module):
        return stored_as.decode(tensors, module)


def encode(weight: QuantWeight, format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inverse of `decode`: one layer's tensors, and a config for them."""
    config = describe({"": weight}, format)
    return format_of(config).encode(weight), config


def describe(weights: Mapping[str, QuantWeight], format: str, dense: Iterable[str] = ()) -> dict[str, Any]:
    """The `quantization_config` of a file with these layers, by module name, beside `dense` linear layers."""
    if format not in FORMATS:
        raise CheckpointError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    settings = {module: _settings(weight) for module, weight in weights.items()}
    usual = Counter(settings.values()).most_common(1)[0][0]
    dynamic: dict[str, Any] = {f"-:{re.escape(module)}$": {} for module in dense}
    dynamic |= {f"+:{re.escape(module)}$": dict(own) for module, own in settings.items() if own != usual}
    return {
        "quant_method": "gptq",
        "checkpoint_format": FORMATS[format].layout_for([weight.scheme for weight in weights.values()]),
        **dict(usual),
        "lm_head": any(module.endswith("lm_head") for module in weights),
        **({"dynamic": dynamic} if dynamic else {}),
        "meta": {"quantizer": [f"quantplug:{__version__}"]},
    }


def _settings(weight: QuantWeight) -> tuple[tuple[str, Any], ...]:
    return (*scheme_keys(weight.scheme).items(), ("desc_act", weight.column_group is not None))
