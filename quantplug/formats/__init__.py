"""The registry of formats. Each turns a checkpoint's tensors into a `QuantWeight` and back, and knows no kernel."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from torch import Tensor

from quantplug.errors import CheckpointError, OptionError, with_layer_name
from quantplug.formats.autoround import AutoRoundFormat
from quantplug.formats.awq import AWQFormat
from quantplug.formats.base import Format, StoredTensor, require
from quantplug.formats.bitblas import BitBLASFormat
from quantplug.formats.bitnet import BitNetFormat
from quantplug.formats.bitsandbytes import BitsAndBytesFormat
from quantplug.formats.compressed_tensors import CompressedTensorsFormat
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings, check_limits
from quantplug.formats.experts import decode_stacks
from quantplug.formats.fbgemm import FbgemmFp8Format
from quantplug.formats.fp8 import Fp8Format, Mxfp8Format, W4afp8Format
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
    "formats_holding",
    "named",
    "recognized_format",
    "register_format",
    "require",
    "usual_format",
    "written_formats",
]

FormatClass = TypeVar("FormatClass", bound=type[Format])

_NEEDED_TO_READ = ("name", "from_config", "stored_tensors", "decode")
_NEEDED_TO_WRITE = ("describe", "encode")

FORMATS: dict[str, type[Format]] = {}


def register_format(cls: FormatClass) -> FormatClass:
    """Make a format known to every function, command and vLLM method in this process. This works as a decorator.

    Refuse a class that is incomplete, or whose name is taken.
    """
    defined = {name for base in cls.__mro__ if base is not Format for name in vars(base)}
    needed = list(_NEEDED_TO_READ)
    if defined.intersection(_NEEDED_TO_WRITE):
        needed += _NEEDED_TO_WRITE
    if missing := [name for name in needed if name not in defined]:
        raise TypeError(f"{cls.__name__} must define {', '.join(missing)}")
    if FORMATS.setdefault(cls.name, cls) is not cls:
        raise ValueError(f"the name {cls.name!r} is taken by {FORMATS[cls.name]}; choose another")
    return cls


# `usual_format` takes the first that fits. Add a new format after the others, so that no recipe's format changes.
for _format in (
    GPTQFormat,
    HQQFormat,
    FbgemmFp8Format,
    BitBLASFormat,
    CompressedTensorsFormat,
    BitsAndBytesFormat,
    BitNetFormat,
    Mxfp4Format,
    AWQFormat,
    AutoRoundFormat,
    Fp8Format,
    ModelOptFormat,
    Mxfp8Format,
    W4afp8Format,
    NativeFormat,
):
    register_format(_format)


def format_of(config: Mapping[str, Any]) -> Format:
    """Return the `Format` instance that reads a checkpoint with this `quantization_config`. Raise if there is none."""
    check_limits(config, "quantization_config")
    keys = Keys(config, "quantization_config")
    for cls in FORMATS.values():
        if cls.layout_of(keys):
            # These are auto-round's keys, and it exports to many formats.
            keys.refuse_transforms("rotation_config", "hadamard_config", "spinquant_config")
            return cls.from_config(keys)
    method = keys.text("quant_method", "method")
    cause = f"quant_method is {method!r:.80}" if method else "quantization_config has no 'quant_method' and no 'bits'"
    raise CheckpointError(
        f"{cause}; the formats are {', '.join(FORMATS)}. Run the model in the library that wrote it, or give quantplug "
        "the dense model that it was made from"
    )


def recognized_format(config: Mapping[str, Any]) -> type[Format] | None:
    """Return the format class that a config names, or None. This never raises, because vLLM shows us every config."""
    for cls in FORMATS.values():
        with suppress(CheckpointError):
            if cls.layout_of(Keys(config, "quantization_config")):
                return cls
    return None


def decode(tensors: Mapping[str, Tensor], config: Mapping[str, Any], module: str | None = None) -> QuantWeight:
    """Decode one layer's tensors, named without the module's prefix, under the checkpoint's `quantization_config`."""
    fmt = format_of(config)
    with with_layer_name(module):
        return fmt.decode(tensors, module)


def decode_experts(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, list[QuantWeight]]:
    """Decode the tensors that hold all gated experts of a layer. Gate and up are halves, but in gpt-oss's files.

    The result has the keys `gate_up_proj` and `down_proj`, each with one `[out, in]` weight for each expert.
    """
    return decode_stacks(format_of(config), tensors)


def encode(weight: QuantWeight, format: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return one layer's tensors in this format, and a config for them. This is the inverse of `decode`."""
    config = describe({"": weight}, format)
    return format_of(config).encode(weight), config


def describe(weights: Mapping[str, QuantWeight], format: str, dense: Iterable[str] = ()) -> dict[str, Any]:
    """Return the `quantization_config` of a file with these weights, by module name, and these dense linear layers.

    Raise CheckpointError if a weight has a rotation that the format cannot hold.
    """
    cls = named(format)
    for weight in weights.values():
        if weight.scheme.rotation and not cls.holds_rotation:
            raise CheckpointError(
                f"{format} files cannot hold {weight.scheme}; a rotation needs the format {NativeFormat.name}"
            )
    return cls.describe(weights, dense)


def named(format: str) -> type[Format]:
    """Return the class of the format with this name, for writing. Raise OptionError unless quantplug writes it."""
    if format not in written_formats():
        cause = f"quantplug only reads {format} files" if format in FORMATS else f"unknown format {format!r}"
        raise OptionError(f"{cause}; the formats are {', '.join(written_formats())}")
    return FORMATS[format]


def written_formats() -> list[str]:
    """Return the names of the formats that quantplug can write."""
    return [name for name, cls in FORMATS.items() if cls.is_writable()]


def formats_holding(schemes: Collection[Scheme], embedding_by_token: bool = False) -> list[str]:
    """Return the formats that can hold all these schemes. quantplug's holds everything, and so comes last.

    With `embedding_by_token`, they must also hold an embedding that has scales for each token.
    """
    is_rotated = any(scheme.rotation for scheme in schemes)
    classes = sorted(FORMATS.values(), key=lambda cls: cls is NativeFormat)
    candidates = [cls for cls in classes if cls.is_writable() and (cls.holds_rotation or not is_rotated)]
    return [cls.name for cls in candidates if all(cls.holds(scheme, embedding_by_token) for scheme in schemes)]


def usual_format(schemes: Collection[Scheme], embedding_by_token: bool = False) -> str:
    """Return the first of `formats_holding` that is for any kind of layer."""
    return next(name for name in formats_holding(schemes, embedding_by_token) if not FORMATS[name].has_expert_biases)
