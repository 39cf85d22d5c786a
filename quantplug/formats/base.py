"""What a format is, and the checks that formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.config import CheckpointConfig, Keys
from quantplug.formats.readers import FileOutline, TransformersOutline
from quantplug.module_names import HEAD
from quantplug.packing import CHUNK_VALUES
from quantplug.quantizers.recipes import DEFAULT_RECIPE
from quantplug.scheme import FP8, Code, Scheme, is_code_dtype
from quantplug.weight import QuantWeight

Candidate = TypeVar("Candidate")
Result = TypeVar("Result")


@dataclass(frozen=True)
class StoredTensor:
    """One of the tensors that a format keeps for a layer."""

    name: str
    usual_dtype: torch.dtype
    output_axis: int | None  # the axis that runs over the layer's outputs, if there is one


@dataclass(frozen=True)
class LayerInfo:
    """What the config and the shapes of a layer's tensors tell about it, without their values."""

    scheme: Scheme
    shape: tuple[int, int]
    act_order: bool = False
    down_columns: bool = False  # the groups run down the columns, so the scheme's group size counts rows


class Format(ABC):
    """One way to store weights. The class knows the format; an instance reads one checkpoint, by its config."""

    name: ClassVar[str]  # the name that `save_model` and `--format` take
    marker_name = "qweight"  # a layer is quantized if it has this tensor
    other_markers: tuple[str, ...] = ()  # or one of these
    unused_names: tuple[str, ...] = ()  # tensors that only other readers need, such as static scales of activations
    header_names: tuple[str, ...] = ()  # tiny tensors whose values `layer_info` needs
    fuses_experts = False  # it defines `encode_experts`. Every format reads experts in any arrangement
    has_expert_biases = False  # the format is made for fused experts with biases, which no other format holds
    holds_rotation = False  # if not, `holds`, `describe` and `encode` are never shown a rotated weight
    describes_static_scales = False  # it defines `with_static_scales`
    mixes_in_stock_vllm = False  # stock vLLM opens a file whose layers differ in width
    side_files: tuple[str, ...] = ()  # files beside config.json that may hold the config. The first is written
    widths: tuple[int, ...] = ()  # the widths of integer codes that the format's own tools read
    default_recipe = DEFAULT_RECIPE
    needs_calibration = False  # on a dense model, transformers' config of this name means calibration
    # Why stock vLLM cannot serve the format. None means that the installed vLLM must be asked.
    stock_vllm_fault: str | None = "stock vLLM does not know it"
    # The name of transformers' quantizer for the format, if `hf.register` is to replace it only on request.
    transformers_name: str | None = None

    def __init__(self, config: CheckpointConfig) -> None:
        self.config = config

    # The config.

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        """Return the variant of this format that a `quantization_config` names, or None if it names another format."""
        return cls.name if config.text("quant_method", "method") == cls.name else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        """Parse a `quantization_config`, and refuse by name whatever it asks for that is not implemented."""
        raise NotImplementedError

    @classmethod
    def merge_side_file(cls, own: Mapping[str, Any], side: Mapping[str, Any], file: str) -> dict[str, Any]:
        """Merge `side`, the content of the side file `file`, with `own`, the non-empty keys from config.json."""
        return {**side, **own}

    def scheme_for(self, module: str) -> Scheme | None:
        """Return the scheme that the config gives a layer, or None if it is dense. The layer's tensors outrank it."""
        settings = self.config.settings_for(module)
        return settings.decoded_scheme if settings else None

    # Reading.

    @abstractmethod
    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        """Return every tensor that a quantized layer may have, except its bias."""

    def split_key(self, key: str) -> tuple[str, str]:
        """Split a checkpoint's key into the module's name and the tensor's name within that module."""
        module, _, name = key.rpartition(".")
        return module, name

    def has_marker(self, names: Container[str], prefix: str = "") -> bool:
        """Return whether `names` has, under `prefix`, a tensor that marks a layer as quantized."""
        return any(prefix + marker in names for marker in (self.marker_name, *self.other_markers))

    def check_keys(self, keys: Collection[str]) -> None:
        """Refuse a checkpoint whose keys show a feature that would change what its layers compute."""
        return

    def is_dense(self, name: str, dtype: torch.dtype) -> bool:
        """Return whether a layer's tensor is its unquantized weight. Some formats call their codes `weight` too."""
        return name == "weight" and not is_code_dtype(dtype)

    def is_complete(self, names: Collection[str]) -> bool:
        """Return whether `names` has every tensor that a layer can have, so that no more are to come."""
        return all(tensor.name in names for tensor in self.stored_tensors())

    @abstractmethod
    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        """Decode one layer's tensors, on the device that holds them. `module` is the layer's name in the checkpoint."""

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        """Return a layer's scheme and shape, after the checks of `decode` that need no values.

        All tensors but those of `header_names` are on the meta device.
        """
        weight = self.decode(tensors, module)
        return LayerInfo(weight.scheme, weight.shape)

    def joining_key(self, module: str) -> Hashable | None:
        """Return all that `decode` takes from a layer's name, or None if the layer must be decoded alone.

        Layers with equal keys and shapes may be decoded as one, with each tensor joined along its `output_axis`. That
        must give the same rows as decoding each, whenever a layer has a multiple of 32 rows.
        """
        return None

    def transpose(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors that `decode` takes, from those of an expert that is stored as `[in, out]`."""
        return {name: tensor.T if tensor.dim() == 2 else tensor for name, tensor in tensors.items()}

    # Writing.

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        """Return whether the format can store this scheme. This picks a format; `encode` may still refuse a weight."""
        return False

    @classmethod
    def as_stored(cls, weight: QuantWeight, module: str) -> QuantWeight:
        """Return the weight to pass to `describe` and `encode`, so that `decode` gives `weight` for this module."""
        return weight

    @classmethod
    def layout_for(cls, schemes: Collection[Scheme]) -> str:
        """Return the variant of the format in which a file holds these schemes."""
        return cls.name

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """Return the `quantization_config` of a file with these weights, by module name, and these dense layers."""
        raise NotImplementedError

    @classmethod
    def is_writable(cls) -> bool:
        """Return whether the format can be written. One that defines no `describe` and `encode` is only read."""
        return any("describe" in vars(base) for base in cls.__mro__ if base is not Format)

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        """Return one layer's tensors, as the inverse of `decode`. Raise CheckpointError rather than lose anything."""
        raise NotImplementedError

    def encode_experts(self, gate_up: Iterable[QuantWeight], down: Iterable[QuantWeight]) -> dict[str, Tensor]:
        """Return the tensors that hold all experts of a layer, as the inverse of `quantplug.decode_experts`."""
        raise NotImplementedError

    @classmethod
    def with_static_scales(cls, config: dict[str, Any], schemes: Iterable[Scheme], cache: str | None) -> dict[str, Any]:
        """Return a config of `describe` in which layers of these schemes round activations to their weights' code.

        Unless `cache` is None, it also asks for an FP8 KV cache, with a scale for each "tensor" or "attn_head".
        """
        raise NotImplementedError

    # Other readers of the files that quantplug writes.

    @classmethod
    def opens_in_stock_vllm(cls, file: FileOutline) -> bool:
        """Return whether vLLM serves the file on Hopper, if it has the model. Raise if it would misread the file."""
        return False

    @classmethod
    def stock_vllm_misorders(cls, scheme: Scheme) -> bool:
        """Return whether stock vLLM, as it reorders a weight's rows for Llama 4, leaves out one of its tensors."""
        return False

    @classmethod
    def transformers_reader(cls, model: TransformersOutline) -> str | None:
        """Return the words that say how transformers opens the file, or None if it does not."""
        return None

    @classmethod
    def might_mislead_transformers(cls, model: TransformersOutline) -> bool:
        """Return whether transformers might load a file that it does not open, with no error and wrong weights."""
        return bool(model.expert_schemes)  # It only warns of experts that it cannot place, and leaves its own random.

    @classmethod
    def refused_by_transformers(cls, config: dict[str, Any], reason: str) -> dict[str, Any]:
        """Return a config of `describe`, changed so that transformers fails on it and no other reader does."""
        return config | {"self": reason}  # It passes the keys to a constructor.


def skip_list(quantized: Iterable[str], dense: Iterable[str]) -> list[str]:
    """Return the modules that a config lists as dense: `dense`, and `lm_head` unless the head is quantized."""
    has_quantized_head = any(map(HEAD.search, quantized))
    return list(dense) if has_quantized_head else [*dense, "lm_head"]


def read_with_first_that_fits(
    read: Callable[[Mapping[str, Tensor], Candidate], Result],
    tensors: Mapping[str, Tensor],
    candidates: Sequence[Candidate],
) -> Result:
    """Return `read` under the first candidate with which it accepts the tensors, or raise the first one's error."""
    errors = []
    for candidate in candidates:
        try:
            return read(tensors, candidate)
        except CheckpointError as error:
            errors.append(error)
    raise errors[0]


def as_headers(fmt: Format, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a layer's tensors as `Format.layer_info` takes them: on the meta device, but for its `header_names`."""
    return {name: tensor if name in fmt.header_names else tensor.to("meta") for name, tensor in tensors.items()}


def require_present(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """Return the tensor `name`, or raise CheckpointError if it is missing."""
    if name not in tensors:
        raise CheckpointError(f"tensor {name!r} is missing; found {sorted(tensors)}")
    return tensors[name]


def require(tensors: Mapping[str, Tensor], name: str, dtypes: Collection[torch.dtype], axes: int | None = 2) -> Tensor:
    """Return the tensor `name`, after checking its dtype and its number of axes, and that it is finite and not empty.

    With `axes=None`, any number of axes is accepted.
    """
    tensor = require_present(tensors, name)
    if tensor.dtype not in dtypes or axes not in (None, tensor.dim()) or not tensor.numel():
        expected = " or ".join(str(dtype) for dtype in dtypes)
        if axes:
            expected = f"{axes}-D {expected}"
        raise CheckpointError(f"{name!r} is {tensor.dtype} {list(tensor.shape)}; expected {expected}")
    if tensor.is_floating_point() and not tensor.is_meta and not _is_finite(tensor):
        raise CheckpointError(f"{name!r} holds NaN or infinite values; the checkpoint is damaged")
    return tensor


def _is_finite(tensor: Tensor) -> bool:
    if tensor.element_size() > 1:
        return bool(tensor.isfinite().all())
    nan_bits = 0x7F if tensor.dtype == FP8 else 0xFF  # neither E4M3 nor E8M0 has an infinity
    chunks = tensor.view(torch.uint8).reshape(-1).split(CHUNK_VALUES)
    return all((chunk & nan_bits).max() != nan_bits for chunk in chunks)


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...], cause: object) -> None:
    """Raise CheckpointError unless the tensor has this shape. `cause` says what the shape follows from."""
    if tensor.shape != shape:
        raise CheckpointError(
            f"{name!r} is {list(tensor.shape)}, which contradicts {cause}, for which it would be {list(shape)}; "
            "check that the config belongs to these weights"
        )


def require_group_index(tensors: Mapping[str, Tensor], name: str, groups: int) -> Tensor:
    """Return the 1-D integer tensor `name`, after checking that each entry names one of `groups` groups."""
    index = require(tensors, name, (torch.int32, torch.int64), axes=1)
    if not index.is_meta and not 0 <= index.min() <= index.max() < groups:
        raise CheckpointError(
            f"{name!r} runs from {int(index.min())} to {int(index.max())}, but there are {groups} groups"
        )
    return index


def require_whole_groups(weight: QuantWeight, format_name: str) -> None:
    """Refuse a weight with more or larger groups than its scheme gives it, as a slice of columns can have."""
    group_size = weight.scheme.group_size or weight.in_features
    group_count = weight.scheme.group_count(weight.in_features)
    if weight.scales.shape[1] != group_count or weight.column_groups().bincount().max() > group_size:
        raise CheckpointError(f"this weight has groups that were cut short, which a {format_name} file cannot hold")


def is_plain_integer(scheme: Scheme) -> bool:
    """Return whether a scheme has integer codes, and no activation scheme or rotation. Older formats hold no more."""
    return scheme.code is Code.INTEGER and not (scheme.activations or scheme.int8_input or scheme.rotation)


def require_integer_codes(weight: QuantWeight, format_name: str) -> None:
    """Refuse a weight unless its scheme `is_plain_integer`."""
    if not is_plain_integer(weight.scheme):
        raise CheckpointError(f"{format_name} files cannot hold {weight.scheme}, but only plain integer codes")
