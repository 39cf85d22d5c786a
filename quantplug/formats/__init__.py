"""Formats: each turns a checkpoint's tensors into a `QuantWeight` and back, and knows nothing of kernels."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from quantplug.errors import CheckpointError, blaming
from quantplug.formats.base import Format, StoredTensor
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.config import claimed_layout, parse_config
from quantplug.formats.fbgemm import FbgemmFp8Format, parse_fp8_config
from quantplug.formats.gptq import GPTQFormat
from quantplug.formats.hqq import HQQFormat
from quantplug.formats.hqq_config import parse_hqq_config
from quantplug.weight import QuantWeight, Scheme, ZeroPoint

__all__ = [
    "FORMATS",
    "Format",
    "StoredTensor",
    "claimed_layout",
    "decode",
    "decode_experts",
    "describe",
    "encode",
    "format_of",
    "name_of",
    "named",
    "usual_format",
]

FORMATS: dict[str, type[Format]] = {
    "bitblas": BitBLASFormat,
    "gptq": GPTQFormat,
    "hqq": HQQFormat,
    "fbgemm_fp8": FbgemmFp8Format,
}


def format_of(config: Mapping[str, Any]) -> Format:
    if claimed_layout(config) == "hqq":
        return HQQFormat(parse_hqq_config(config))
    if claimed_layout(config) == "fbgemm_fp8":
        return FbgemmFp8Format(parse_fp8_config(config))
    parsed = parse_config(config)
    return (BitBLASFormat if parsed.layout == "bitblas" else GPTQFormat)(parsed)


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any], module: str | None = None) -> QuantWeight:
    """One layer's tensors, without their prefix, under the checkpoint's `quantization_config`."""
    stored_as = format_of(config)
    with blaming(module):
        return stored_as.decode(tensors, module)


def decode_experts(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, list[QuantWeight]]:
    """A layer's fused expert tensors -> `gate_up_proj` and `down_proj`, each with one `[out, in]` weight an expert."""
    return format_of(config).decode_experts(tensors)


def encode(weight: QuantWeight, format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inverse of `decode`: one layer's tensors, and a config for them."""
    config = describe({"": weight}, format)
    return format_of(config).encode(weight), config


def describe(weights: Mapping[str, QuantWeight], format: str, dense: Iterable[str] = ()) -> dict[str, Any]:
    """The `quantization_config` of a file with these layers, by module name, beside `dense` linear layers."""
    return named(format).describe(weights, dense)


def named(format: str) -> type[Format]:
    if format not in FORMATS:
        raise CheckpointError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[format]


def name_of(stored_as: Format) -> str:
    return next(name for name, kind in FORMATS.items() if isinstance(stored_as, kind))


def usual_format(schemes: Collection[Scheme], embedding_by_token: bool = False) -> str:
    """The most widely read format that can hold these schemes. GPTQ has no embedding with scales for each token."""
    if any(scheme.fp8 for scheme in schemes):
        return "fbgemm_fp8"
    beyond_gptq = any(scheme.zero_point is ZeroPoint.FLOAT or scheme.bits == 1 for scheme in schemes)
    return "hqq" if beyond_gptq or embedding_by_token else "gptq"
