"""The registry of formats. Each turns a checkpoint's tensors into a `QuantWeight` and back, and knows no kernel."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from torch import Tensor

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.autoround import AutoRoundFormat
from quantplug.formats.awq import AWQFormat
from quantplug.formats.base import Format, StoredTensor, require
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.bitnet import BitNetFormat
from quantplug.formats.bitsandbytes import BitsAndBytesFormat
from quantplug.formats.compressed_tensors import CompressedTensorsFormat
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings, check_limits
from quantplug.formats.fbgemm import FbgemmFp8Format
from quantplug.formats.fp8 import Fp8Format
from quantplug.formats.gptq import GPTQFormat
from quantplug.formats.hqq import HQQFormat
from quantplug.formats.modelopt import ModelOptFormat
from quantplug.formats.mxfp4 import Mxfp4Format
from quantplug.formats.native import NativeFormat
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

__all__ = [
    "FORMATS",
    "CheckpointConfig",
    "Format",
    "Keys",
    "LayerSettings",
    "StoredTensor",
    "decode",
    "decode_experts",
    "describe",
    "encode",
    "format_of",
    "named",
    "recognized_format",
    "register_format",
    "require",
    "usual_format",
    "written_formats",
]

FormatClass = TypeVar("FormatClass", bound=type[Format])

_WRITING = ("describe", "encode")

FORMATS: dict[str, type[Format]] = {}
DEFAULT_FORMAT = BitBLASFormat.name  # of `save_model`


def register_format(cls: FormatClass) -> FormatClass:
    """Makes a format known to every function, command and vLLM method in this process. May be used as a decorator."""
    own = {name for base in cls.__mro__ if base is not Format for name in vars(base)}
    needed = ("name", "from_config", "stored_tensors", "decode", *(_WRITING if own & set(_WRITING) else ()))
    if missing := [name for name in needed if name not in own]:
        raise TypeError(f"{cls.__name__} must define {', '.join(missing)}")
    if FORMATS.setdefault(cls.name, cls) is not cls:
        raise ValueError(f"the name {cls.name!r} is taken by {FORMATS[cls.name]}; choose another")
    return cls


# The earliest that fits is chosen for writing. A recipe keeps the format that it has had, so new ones come last.
for _format in (
    *(GPTQFormat, HQQFormat, FbgemmFp8Format, BitBLASFormat),
    *(CompressedTensorsFormat, BitsAndBytesFormat, BitNetFormat, Mxfp4Format),
    *(AWQFormat, AutoRoundFormat, Fp8Format, ModelOptFormat, NativeFormat),
):
    register_format(_format)


def format_of(config: Mapping[str, Any]) -> Format:
    """The reader of a checkpoint with this `quantization_config`."""
    check_limits(config, "quantization_config")
    keys = Keys(config, "quantization_config")
    if cls := next((cls for cls in FORMATS.values() if cls.layout_of(keys)), None):
        keys.refuse_transforms("rotation_config", "hadamard_config", "spinquant_config")  # auto-round exports to many
        return cls.from_config(keys)
    method = keys.text("quant_method", "method")
    cause = f"quant_method is {method!r:.80}" if method else "quantization_config has no 'quant_method' and no 'bits'"
    raise CheckpointError(f"{cause}; the formats are {', '.join(FORMATS)}")


def recognized_format(config: Mapping[str, Any]) -> type[Format] | None:
    """None for a config of any other kind. Never raises, since vLLM shows us every config."""
    for cls in FORMATS.values():
        with suppress(CheckpointError):
            if cls.layout_of(Keys(config, "quantization_config")):
                return cls
    return None


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any], module: str | None = None) -> QuantWeight:
    """One layer's tensors, without their prefix, under the checkpoint's `quantization_config`."""
    fmt = format_of(config)
    with with_layer_name(module):
        return fmt.decode(tensors, module)


def decode_experts(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, list[QuantWeight]]:
    """A layer's fused expert tensors -> `gate_up_proj` and `down_proj`, each with one `[out, in]` weight an expert."""
    return format_of(config).decode_experts(tensors)


def encode(weight: QuantWeight, format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inverse of `decode`: one layer's tensors, and a config for them."""
    config = describe({"": weight}, format)
    return format_of(config).encode(weight), config


def describe(weights: Mapping[str, QuantWeight], format: str, dense: Iterable[str] = ()) -> dict[str, Any]:
    """The `quantization_config` of a file with these layers, by module name, beside `dense` linear layers."""
    rotated = (weight.scheme for weight in weights.values() if weight.scheme.rotation)
    if not named(format).holds_rotation and (scheme := next(rotated, None)):
        raise CheckpointError(f"{format} files cannot hold {scheme}; a rotation needs the format {NativeFormat.name}")
    return named(format).describe(weights, dense)


def named(format: str) -> type[Format]:
    """For writing."""
    if format not in written_formats():
        cause = f"quantplug only reads {format} files" if format in FORMATS else f"unknown format {format!r}"
        raise CheckpointError(f"{cause}; the formats are {', '.join(written_formats())}")
    return FORMATS[format]


def written_formats() -> list[str]:
    return [name for name, cls in FORMATS.items() if cls.is_written()]


def usual_format(schemes: Collection[Scheme], embedding_by_token: bool = False, expert_biases: bool = False) -> str:
    """The first format that can hold these schemes, and perhaps an embedding with scales for each token."""
    is_rotated = any(scheme.rotation for scheme in schemes)
    # Our own comes after any that a user has registered, since it holds everything.
    for name, cls in sorted(FORMATS.items(), key=lambda item: item[1] is NativeFormat):
        is_of_the_kind = cls.has_expert_biases == expert_biases and (cls.holds_rotation or not is_rotated)
        if is_of_the_kind and all(cls.holds(scheme, embedding_by_token) for scheme in schemes):
            return name
    wanted = " beside ".join(sorted(set(map(str, schemes)))) + " with a quantized embedding" * embedding_by_token
    raise CheckpointError(f"no format can hold {wanted}; choose another recipe")
