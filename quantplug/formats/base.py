"""What a format is, and the checks that formats share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.config import CheckpointConfig, Keys
from quantplug.quantizers.recipes import DEFAULT_RECIPE
from quantplug.scheme import Code, Scheme
from quantplug.weight import QuantWeight


@dataclass(frozen=True)
class StoredTensor:
    """One of the tensors that a format keeps for a layer."""

    name: str
    usual_dtype: torch.dtype
    output_axis: int | None  # along which it has one entry for each output, if it does
    packed_axis: int | None = None  # along which several codes share an element


@dataclass(frozen=True)
class Outline:
    """What a layer's shapes and the config tell of it."""

    scheme: Scheme
    shape: tuple[int, int]
    act_order: bool = False
    down_columns: bool = False  # if so, the scheme's group size counts rows


class Format(ABC):
    """One way to store weights. The class knows the format; an instance reads one checkpoint, by its config."""

    name: ClassVar[str]  # as `save_model` and `--format` take it
    marker_name = "qweight"  # a layer is quantized if it has this tensor
    header_names: tuple[str, ...] = ()  # tiny tensors whose values `outline` needs
    fused_names: tuple[str, ...] = ()  # the tensors of experts that are stored together. The last marks them
    side_files: tuple[str, ...] = ()  # beside config.json, that may hold the config. The first is written
    widths: tuple[int, ...] = ()  # of integer codes, that the format's own tools read
    default_recipe = DEFAULT_RECIPE
    needs_calibration = False  # when transformers' own config of this name quantizes a dense model
    stock_vllm_fault: str | None = "stock vLLM does not know it"  # None if that depends on the config

    def __init__(self, config: CheckpointConfig) -> None:
        self.config = config

    # The config.

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        """The variant of this format that a `quantization_config` names. None if it is another format's."""
        return cls.name if config.text("quant_method", "method") == cls.name else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        """Refuses by name whatever the config asks for that the format does not implement."""
        raise NotImplementedError

    @classmethod
    def merge_side_file(cls, own: Mapping[str, Any], side: Mapping[str, Any], file: str) -> dict[str, Any]:
        """`own` is the one in config.json, without its empty values."""
        return {**side, **own}

    def scheme_for(self, module: str) -> Scheme | None:
        """What the config says of a layer; None if left dense. The layer's tensors outrank it."""
        settings = self.config.settings_for(module)
        return settings.decoded_scheme if settings else None

    # Reading.

    @abstractmethod
    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        """All that a layer may have, its bias aside."""

    def is_dense(self, name: str, dtype: torch.dtype) -> bool:
        """Whether one of a layer's tensors is its unquantized weight. Some formats call their codes `weight` too."""
        return name == "weight" and dtype.is_floating_point and dtype.itemsize > 1

    def is_complete(self, names: Collection[str]) -> bool:
        """Whether a layer with these tensors can have no more."""
        return all(tensor.name in names for tensor in self.stored_tensors())

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        """On the device of the tensors. `module` is the checkpoint's name for the layer."""

    def outline(self, tensors: Mapping[str, Tensor], module: str) -> Outline:
        """The checks of `decode` that need no values: the tensors are on the meta device."""
        weight = self.decode(tensors, module)
        return Outline(weight.scheme, weight.shape)

    def decode_experts(self, tensors: Mapping[str, Tensor]) -> dict[str, list[QuantWeight]]:
        """From the tensors of `fused_names`."""
        raise CheckpointError(f"{self.config.layout} files store each expert as a layer; decode them one by one")

    def unfused_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """One expert's slice of a fused tensor, as vLLM cuts it -> the tensor that `decode` takes."""
        return tensor

    # Writing.

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        """For choosing a format when none is named. `encode` has the last word."""
        return False

    @classmethod
    def as_stored(cls, weight: QuantWeight, module: str) -> QuantWeight:
        """What to `describe` and `encode`, so that `decode` gives `weight` for this module."""
        return weight

    @classmethod
    def layout_for(cls, schemes: Collection[Scheme]) -> str:
        """The variant in which a file holds these schemes."""
        return cls.name

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """The `quantization_config` of a file with these layers, by module name, beside `dense` linear layers."""
        raise NotImplementedError

    @abstractmethod
    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        """Raises CheckpointError rather than lose anything."""

    def encode_experts(self, gate_up: Iterable[QuantWeight], down: Iterable[QuantWeight]) -> dict[str, Tensor]:
        """The inverse of `decode_experts`, for a format that has `fused_names`."""
        raise NotImplementedError


def require_present(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"tensor {name!r} is missing; found {sorted(tensors)}. Is a shard absent or cut short?")
    return tensors[name]


def require(tensors: Mapping[str, Tensor], name: str, dtypes: Collection[torch.dtype], axes: int = 2) -> Tensor:
    tensor = require_present(tensors, name)
    if tensor.dtype not in dtypes or tensor.dim() != axes or not tensor.numel():
        kinds = " or ".join(str(dtype) for dtype in dtypes)
        raise CheckpointError(f"{name!r} is {tensor.dtype} {list(tensor.shape)}; expected {axes}-D {kinds}")
    if tensor.is_floating_point() and not tensor.is_meta and not tensor.isfinite().all():
        raise CheckpointError(f"{name!r} holds NaN or infinite values; the checkpoint is damaged")
    return tensor


def is_plain_integer(scheme: Scheme) -> bool:
    """All that the older formats can say: they know no other code, and nothing of activations."""
    return scheme.code is Code.INTEGER and not scheme.activations


def require_integer_codes(weight: QuantWeight, format_name: str) -> None:
    if not is_plain_integer(weight.scheme):
        raise CheckpointError(f"{format_name} files cannot hold {weight.scheme}, but only plain integer codes")
