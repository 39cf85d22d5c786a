"""What a format is, and the checks that formats share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.config import CheckpointConfig, Keys
from quantplug.packing import CHUNK_VALUES
from quantplug.quantizers.recipes import DEFAULT_RECIPE
from quantplug.scheme import FP8, Code, Scheme
from quantplug.weight import QuantWeight


@dataclass(frozen=True)
class StoredTensor:
    """One of the tensors that a format keeps for a layer."""

    name: str
    usual_dtype: torch.dtype
    output_axis: int | None  # along which it has one entry for each output, if it does


@dataclass(frozen=True)
class LayerInfo:
    """What a layer's shapes and the config tell of it."""

    scheme: Scheme
    shape: tuple[int, int]
    act_order: bool = False
    down_columns: bool = False  # if so, the scheme's group size counts rows


class Format(ABC):
    """One way to store weights. The class knows the format; an instance reads one checkpoint, by its config."""

    name: ClassVar[str]  # as `save_model` and `--format` take it
    marker_name = "qweight"  # a layer is quantized if it has this tensor
    other_markers: tuple[str, ...] = ()  # or one of these
    unused_names: tuple[str, ...] = ()  # tensors that only other readers need, such as static scales of activations
    header_names: tuple[str, ...] = ()  # tiny tensors whose values `layer_info` needs
    fused_names: tuple[str, ...] = ()  # the tensors of experts that are stored together. The last marks them
    has_expert_biases = False  # it is made for fused experts with biases, which other formats' readers lack
    holds_rotation = False  # if not, `holds`, `describe` and `encode` are never shown a rotated weight
    side_files: tuple[str, ...] = ()  # beside config.json, that may hold the config. The first is written
    widths: tuple[int, ...] = ()  # of integer codes, that the format's own tools read
    default_recipe = DEFAULT_RECIPE
    needs_calibration = False  # when transformers' own config of this name quantizes a dense model
    stock_vllm_fault: str | None = "stock vLLM does not know it"  # None if the installed version is to be asked
    transformers_name: str | None = None  # of transformers' own reader, if `hf.register` is to leave it that unasked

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

    def split_key(self, key: str) -> tuple[str, str]:
        """A tensor's module, and its name there."""
        module, _, name = key.rpartition(".")
        return module, name

    def has_marker(self, names: Container[str], prefix: str = "") -> bool:
        return any(prefix + marker in names for marker in (self.marker_name, *self.other_markers))

    def check_keys(self, keys: Collection[str]) -> None:
        """Refuses tensors of the whole checkpoint that change what its layers mean."""
        return

    def is_dense(self, name: str, dtype: torch.dtype) -> bool:
        """Whether one of a layer's tensors is its unquantized weight. Some formats call their codes `weight` too."""
        return name == "weight" and dtype.is_floating_point and dtype.itemsize > 1

    def is_complete(self, names: Collection[str]) -> bool:
        """Whether a layer with these tensors can have no more."""
        return all(tensor.name in names for tensor in self.stored_tensors())

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        """On the device of the tensors. `module` is the checkpoint's name for the layer."""

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        """The checks of `decode` that need no values: the tensors are on the meta device."""
        weight = self.decode(tensors, module)
        return LayerInfo(weight.scheme, weight.shape)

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

    @classmethod
    def is_written(cls) -> bool:
        """A format with no `describe` and `encode` is only read."""
        return any("describe" in vars(base) for base in cls.__mro__ if base is not Format)

    @classmethod
    def other_readers(cls, weights: Collection[QuantWeight], fuses: bool) -> list[str]:
        """The programs that open a file with these layers, without quantplug.

        `fuses` tells whether the layers that vLLM joins are alike.
        """
        return []

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        """Raises CheckpointError rather than lose anything."""
        raise NotImplementedError

    def encode_experts(self, gate_up: Iterable[QuantWeight], down: Iterable[QuantWeight]) -> dict[str, Tensor]:
        """The inverse of `decode_experts`, for a format that has `fused_names`."""
        raise NotImplementedError


def require_present(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in tensors:
        raise CheckpointError(f"tensor {name!r} is missing; found {sorted(tensors)}. Is a shard absent or cut short?")
    return tensors[name]


def require(tensors: Mapping[str, Tensor], name: str, dtypes: Collection[torch.dtype], axes: int | None = 2) -> Tensor:
    """With any number of axes, if that is None."""
    tensor = require_present(tensors, name)
    if tensor.dtype not in dtypes or axes not in (None, tensor.dim()) or not tensor.numel():
        kinds = f"{axes}-D " * bool(axes) + " or ".join(str(dtype) for dtype in dtypes)
        raise CheckpointError(f"{name!r} is {tensor.dtype} {list(tensor.shape)}; expected {kinds}")
    if tensor.is_floating_point() and not tensor.is_meta and not _is_finite(tensor):
        raise CheckpointError(f"{name!r} holds NaN or infinite values; the checkpoint is damaged")
    return tensor


def _is_finite(tensor: Tensor) -> bool:
    if tensor.element_size() > 1:
        return bool(tensor.isfinite().all())
    nan = 0x7F if tensor.dtype == FP8 else 0xFF  # neither E4M3 nor E8M0 has an infinity
    return all((chunk & nan).max() != nan for chunk in tensor.view(torch.uint8).reshape(-1).split(CHUNK_VALUES))


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...], cause: object) -> None:
    if tensor.shape != shape:
        raise CheckpointError(
            f"{name!r} is {list(tensor.shape)}, which contradicts {cause}, for which it would be {list(shape)}; "
            "check that the config belongs to these weights"
        )


def require_group_index(tensors: Mapping[str, Tensor], name: str, groups: int) -> Tensor:
    index = require(tensors, name, (torch.int32, torch.int64), axes=1)
    if not index.is_meta and not 0 <= index.min() <= index.max() < groups:
        raise CheckpointError(
            f"{name!r} runs from {int(index.min())} to {int(index.max())}, but there are {groups} groups"
        )
    return index


def require_whole_groups(weight: QuantWeight, format_name: str) -> None:
    """All but the last. A slice of columns may have others."""
    size, count = weight.scheme.group_size or weight.in_features, weight.scheme.group_count(weight.in_features)
    if weight.scales.shape[1] != count or weight.column_groups().bincount().max() > size:
        raise CheckpointError(f"this weight has groups that were cut short, which a {format_name} file cannot hold")


def is_plain_integer(scheme: Scheme) -> bool:
    """All that the older formats can say: they know no other code, and nothing of activations."""
    return scheme.code is Code.INTEGER and not (scheme.activations or scheme.int8_input or scheme.rotation)


def require_integer_codes(weight: QuantWeight, format_name: str) -> None:
    if not is_plain_integer(weight.scheme):
        raise CheckpointError(f"{format_name} files cannot hold {weight.scheme}, but only plain integer codes")
