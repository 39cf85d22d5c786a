"""What a format is, and the checks that formats share."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.config import PER_CHANNEL, CheckpointConfig, LayerSettings, describe_layers
from quantplug.weight import QuantWeight, Scheme, ZeroPoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredTensor:
    """One of the tensors that a format keeps for a layer."""

    name: str
    usual_dtype: torch.dtype
    output_axis: int | None
    packed_axis: int | None = None


@dataclass(frozen=True)
class Outline:
    """What a layer's shapes and the config tell of it."""

    scheme: Scheme
    shape: tuple[int, int]
    act_order: bool = False
    down_columns: bool = False  # the way that groups run


class Format(ABC):
    """One way to store weights, under one checkpoint's config. Every quirk of a format ends here."""

    marker_name = "qweight"  # a layer is quantized if it has this tensor
    widths: tuple[int, ...] = ()  # of integer codes, that the format's own tools read
    header_names: tuple[str, ...] = ()  # tiny tensors whose values `outline` needs

    def __init__(self, config: CheckpointConfig) -> None:
        self.config = config

    def scheme_for(self, module: str) -> Scheme | None:
        """What the config says of a layer; None if left dense. The layer's tensors outrank it."""
        settings = self.config.settings_for(module)
        return settings.scheme if settings else None

    @abstractmethod
    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        """All that a layer may have, its bias aside."""

    def is_complete(self, names: Collection[str]) -> bool:
        """Whether a layer with these tensors can have no more."""
        return all(tensor.name in names for tensor in self.stored_tensors())

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        """On the device of the tensors. `module` is the checkpoint's name for the layer."""

    @abstractmethod
    def outline(self, tensors: Mapping[str, Tensor], module: str) -> Outline:
        """Makes all the checks of `decode` that need no values, so the tensors may be on the meta device."""

    def decode_experts(self, tensors: Mapping[str, Tensor]) -> dict[str, list[QuantWeight]]:
        """For formats that fuse a layer's experts into one tensor."""
        raise CheckpointError(f"{self.config.layout} files store each expert as a layer; decode them one by one")

    @abstractmethod
    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        """Raises CheckpointError rather than lose anything."""

    @classmethod
    def as_stored(cls, weight: QuantWeight, module: str) -> QuantWeight:
        """What to `describe` and `encode`, so that `decode` gives `weight` for this module."""
        return weight

    @classmethod
    @abstractmethod
    def layout_for(cls, schemes: Collection[Scheme]) -> str:
        """The value of `checkpoint_format` in a file that holds these schemes."""

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """The `quantization_config` of a file with these layers, by module name, beside `dense` linear layers."""
        return describe_layers(weights, dense, cls.layout_for([weight.scheme for weight in weights.values()]))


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


def contradiction(tensors: Mapping[str, Tensor], settings: LayerSettings) -> CheckpointError:
    shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
    return CheckpointError(
        f"the shapes ({shapes}) contradict the config's {settings.bits} bits and group size {settings.group_size}; "
        "check that the config belongs to these weights"
    )


def stored_group_size(settings: LayerSettings, inferred: int, columns: int) -> int:
    return columns if settings.group_size == PER_CHANNEL else settings.group_size or inferred


def decoded_scheme(settings: LayerSettings, group_size: int, columns: int, zeros: Tensor | None) -> Scheme:
    kind = ZeroPoint.stored_as(None if zeros is None else zeros.dtype)
    per_channel = group_size == columns and settings.group_size in (None, PER_CHANNEL)
    return Scheme(settings.bits, None if per_channel else group_size, kind)


def stated_scheme(settings: LayerSettings, group_size: int, columns: int) -> Scheme:
    """With the config's word for the zero-points."""
    return replace(decoded_scheme(settings, group_size, columns, None), zero_point=settings.scheme.zero_point)


def refuse_fp8(weight: QuantWeight) -> None:
    if weight.scheme.fp8:
        raise CheckpointError("only an fbgemm_fp8 file can hold FP8 codes")


def whole_zeros(weight: QuantWeight, format_name: str) -> Tensor:
    """uint8 `[out_features, groups]`, spelled out even for a symmetric weight."""
    refuse_fp8(weight)
    if weight.zeros is None:
        return torch.full_like(weight.scales, weight.scheme.middle_code, dtype=torch.uint8)
    if weight.zeros.is_floating_point():
        raise CheckpointError(f"this weight has float zero-points, which a {format_name} file cannot hold")
    return weight.zeros


@cache
def warn_once(message: str) -> None:
    logger.warning(message)
