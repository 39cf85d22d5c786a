"""compressed-tensors files, as llm-compressor writes them: integers of any width, FP8, NVFP4 and MXFP4."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import (
    Format,
    LayerInfo,
    StoredTensor,
    read_with_first_that_fits,
    require,
    require_group_index,
    require_shape,
    require_whole_groups,
)
from quantplug.formats.compressed_tensors_config import (
    METHOD,
    CompressedTensorsConfig,
    describe_config,
    parse_config,
    with_fp8_cache,
    with_matched_activations,
)
from quantplug.formats.compressed_tensors_readers import opens_in_stock_vllm, transformers_reader
from quantplug.formats.config import Keys, LayerSettings
from quantplug.formats.floats import by_row, decode_fp4, decode_fp8, scalar
from quantplug.formats.readers import FileOutline, TransformersOutline
from quantplug.packing import as_bytes, as_words, ceil_div, pack, row_chunks, unpack
from quantplug.scheme import E8M0, FLOAT_DTYPES, FP8, MXFP4, NVFP4, Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight, unless_consecutive

Result = TypeVar("Result")

_PACKED = "weight_packed"
_SCALE = "weight_scale"
_ZEROS = "weight_zero_point"
_G_IDX = "weight_g_idx"
_SHAPE = "weight_shape"
_GLOBAL_SCALE = "weight_global_scale"
_FP4_SCALES = {NVFP4: FP8, MXFP4: E8M0}


class CompressedTensorsFormat(Format):
    """Reads and writes layers whose scheme comes from one of the config's groups."""

    config: CompressedTensorsConfig
    name = transformers_name = METHOD
    marker_name = _SCALE
    unused_names = (
        *(f"{side}_{leaf}" for side in ("input", "output") for leaf in ("scale", "zero_point", "global_scale")),
        *(f"{side}_zero_point" for side in "qkv"),
    )
    header_names = (_SHAPE,)
    widths = tuple(range(2, 9))
    default_recipe = "int4-g64"
    needs_calibration = True
    describes_static_scales = True
    mixes_in_stock_vllm = True
    stock_vllm_fault = None

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        """Accept the method `mxfp4` too if it has config groups, because vLLM renames one model's method to that."""
        method = (config.text("quant_method", "method") or "").replace("_", "-")
        return cls.name if method == cls.name or (method == "mxfp4" and config.first("config_groups")) else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        return cls(parse_config(config))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        names = "weight", _PACKED, _SCALE, _ZEROS, _G_IDX, _SHAPE, _GLOBAL_SCALE
        return tuple(StoredTensor(name, torch.int32, output_axis=None) for name in names)

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        return self._read_with_any_group(_layer_info, tensors, module)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        return _decode(tensors, self._read_with_any_group(_checked_settings, tensors, module))

    def _read_with_any_group(
        self,
        read: Callable[[Mapping[str, Tensor], LayerSettings], Result],
        tensors: Mapping[str, Tensor],
        module: str | None,
    ) -> Result:
        """Return `read` under the first config group that fits the tensors, starting with the module's own group.

        The others are tried because a config has transformers' names for modules, which the file may not have. If none
        fits, raise the first group's error.
        """
        stated = self.config.settings_for(module) if module else None
        candidates = [stated, *self.config.groups] if stated else self.config.groups
        if not candidates:
            raise CheckpointError("the layer is quantized, but no config group has 'weights'")
        return read_with_first_that_fits(read, tensors, list(dict.fromkeys(candidates)))

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        if scheme.rotation:
            return False
        if scheme.code is Code.INTEGER:
            return scheme.zero_point is not ZeroPoint.FLOAT and scheme.bits > 1 and not scheme.int8_input
        return scheme.fp8 or replace(scheme, activations=None) in _FP4_SCALES

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        for scheme in {weight.scheme for weight in weights.values()}:
            if not cls.holds(scheme, is_embedding=False):
                raise CheckpointError(f"a compressed-tensors file cannot hold {scheme}")
        return describe_config(weights, dense)

    @classmethod
    def with_static_scales(cls, config: dict[str, Any], schemes: Iterable[Scheme], cache: str | None) -> dict[str, Any]:
        config = with_matched_activations(config, schemes)
        return with_fp8_cache(config, cache) if cache else config

    @classmethod
    def opens_in_stock_vllm(cls, file: FileOutline) -> bool:
        return opens_in_stock_vllm(file)

    @classmethod
    def stock_vllm_misorders(cls, scheme: Scheme) -> bool:
        return not scheme.symmetric or scheme.block_rows > 1

    @classmethod
    def transformers_reader(cls, model: TransformersOutline) -> str | None:
        return transformers_reader(model)

    @classmethod
    def refused_by_transformers(cls, config: dict[str, Any], reason: str) -> dict[str, Any]:
        return config | {"global_compression_ratio": reason}  # Its error quotes what is no number.

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        weight = weight.with_scales_by_row()
        scheme = weight.scheme
        is_float_with_act_order = weight.column_group is not None and scheme.code is not Code.INTEGER
        if not self.holds(scheme, is_embedding=False) or is_float_with_act_order:
            raise CheckpointError(f"a compressed-tensors file cannot hold {weight}")
        require_whole_groups(weight, METHOD)
        if scheme.code is Code.E2M1:
            return _encode_fp4(weight)
        scales = weight.scales[:: scheme.block_rows].contiguous()
        if not torch.equal(by_row(_SCALE, scales, scheme, *weight.shape), weight.scales):
            raise CheckpointError("this weight has blocks that were cut short, which a file cannot hold")
        if scheme.fp8:
            return {"weight": weight.codes.contiguous().view(FP8), _SCALE: scales}
        tensors = {_PACKED: as_words(weight.codes, torch.int32), _SCALE: scales}
        tensors[_SHAPE] = torch.tensor(weight.shape, device="cpu")
        if weight.zeros is not None:
            tensors[_ZEROS] = as_words(pack(weight.zeros.T, scheme.bits), torch.int32).T.contiguous()
        if weight.column_group is not None:
            tensors[_G_IDX] = weight.column_group.clone()
        return tensors


def _checked_settings(tensors: Mapping[str, Tensor], settings: LayerSettings) -> LayerSettings:
    """Return `settings` if the tensors' dtypes and shapes fit them, and otherwise raise CheckpointError."""
    _layer_info({name: tensor if name == _SHAPE else tensor.to("meta") for name, tensor in tensors.items()}, settings)
    return settings


def _layer_info(tensors: Mapping[str, Tensor], settings: LayerSettings) -> LayerInfo:
    """Check the tensors' dtypes and shapes against these settings, and return the layer's scheme and shape."""
    scheme = settings.scheme
    if scheme.code is not Code.INTEGER:
        return LayerInfo(scheme, _decode(tensors, settings).shape)
    if _PACKED in tensors or _SHAPE in tensors:
        rows, columns = _stated_shape(tensors)
        words = _word_count(columns, scheme.bits, _is_padded(tensors, scheme.bits))
        packed = require(tensors, _PACKED, [torch.int32])
        require_shape(_PACKED, packed, (rows, words), f"{rows} x {columns} in {scheme}")
    else:
        rows, columns = require(tensors, "weight", [torch.int8]).shape
    groups = by_row(_SCALE, require(tensors, _SCALE, FLOAT_DTYPES, None), scheme, rows, columns).shape[1]
    if not scheme.symmetric or _ZEROS in tensors:
        require(tensors, _ZEROS, (torch.int32, torch.int8), None)
    act_order = bool(settings.act_order) and groups > 1
    if act_order:
        require_shape(_G_IDX, require_group_index(tensors, _G_IDX, groups), (columns,), f"{columns} columns")
    return LayerInfo(scheme, (rows, columns), act_order=act_order)


def _decode(tensors: Mapping[str, Tensor], settings: LayerSettings) -> QuantWeight:
    """Decode a layer under settings that fit its tensors."""
    scheme = settings.scheme
    if scheme.code is Code.INTEGER:
        return _decode_integers(tensors, scheme)
    zeros = tensors.get(_ZEROS)
    if _G_IDX in tensors or (zeros is not None and not zeros.is_meta and zeros.float().any()):
        raise CheckpointError(f"the layer has act-order or zero-points, which quantplug does not read beside {scheme}")
    if scheme.fp8:
        return decode_fp8(tensors, _SCALE, scheme)
    is_nvfp4 = scheme.group_size == NVFP4.group_size
    global_scale = scalar(tensors, _GLOBAL_SCALE, divides=True) if is_nvfp4 else None
    return decode_fp4(tensors, _PACKED, _SCALE, scheme, global_scale)


def _decode_integers(tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantWeight:
    """Decode an integer layer. Packed fields are the signed values plus `2**(bits - 1)`, as our codes are."""
    bits = scheme.bits
    is_packed = _PACKED in tensors
    is_padded = is_packed and _is_padded(tensors, bits)
    stored = tensors[_PACKED if is_packed else "weight"]
    rows, columns = _stated_shape(tensors) if is_packed else stored.shape
    if is_packed and not is_padded:
        codes = as_bytes(stored)[:, : ceil_div(columns * bits, 8)]
    else:
        chunks = (stored[chunk] for chunk in row_chunks(rows, columns))
        codes = torch.cat([pack(_unpack_fields(chunk, bits, columns, is_padded), bits) for chunk in chunks])
    scales = by_row(_SCALE, require(tensors, _SCALE, FLOAT_DTYPES, None), scheme, rows, columns)
    zeros = tensors.get(_ZEROS)
    if zeros is not None and zeros.dtype == torch.int32:
        require_shape(_ZEROS, zeros, (_word_count(rows, bits, is_padded), scales.shape[1]), f"{rows} rows in {scheme}")
        zeros = _unpack_fields(zeros.T, bits, rows, is_padded).T
    elif zeros is not None:
        zeros = by_row(_ZEROS, _unpack_fields(zeros, bits, rows, is_padded), scheme, rows, columns)
    column_group = None
    if _G_IDX in tensors and (tensors[_G_IDX] != -1).any():  # early writers stored -1s for no act-order
        require_shape(_G_IDX, tensors[_G_IDX], (columns,), f"{columns} columns")
        column_group = unless_consecutive(require_group_index(tensors, _G_IDX, scales.shape[1]), scheme)
    stored_scheme = scheme if zeros is None else replace(scheme, zero_point=ZeroPoint.INTEGER)
    weight = QuantWeight(stored_scheme, columns, codes, scales, zeros, column_group=column_group)
    return weight.with_plainest_zeros() if scheme.symmetric else weight


def _unpack_fields(stored: Tensor, bits: int, count: int, is_padded: bool) -> Tensor:
    """Return unsigned codes: the first `count` fields of each row of int32 words, or all values of an int8 tensor.

    Raise if a value does not fit the width.
    """
    if stored.dtype == torch.int8:
        fields = stored.view(torch.uint8) + (1 << (bits - 1))
        if int(fields.max()) >> bits:
            raise CheckpointError(f"the layer holds values that are no {bits}-bit integers")
        return fields
    if is_padded:
        return unpack(as_bytes(stored).unflatten(1, (-1, 4)), bits, 32 // bits).flatten(1)[:, :count]
    return unpack(as_bytes(stored), bits, count)


def _stated_shape(tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    """Return the rows and the columns that `weight_shape` gives."""
    stated = require(tensors, _SHAPE, (torch.int64, torch.int32), axes=1)
    require_shape(_SHAPE, stated, (2,), "a matrix")
    rows, columns = stated.tolist()
    return rows, columns


def _word_count(count: int, bits: int, is_padded: bool) -> int:
    """Return the number of int32 words that hold `count` codes."""
    return ceil_div(count, 32 // bits) if is_padded else ceil_div(count * bits, 32)


def _is_padded(tensors: Mapping[str, Tensor], bits: int) -> bool:
    """Return whether each word ends in unused bits. Older writers let no code straddle two words."""
    words = require(tensors, _PACKED, [torch.int32]).shape[1]
    _, columns = _stated_shape(tensors)
    return words > _word_count(columns, bits, is_padded=False)


def _encode_fp4(weight: QuantWeight) -> dict[str, Tensor]:
    """Return the tensors of an NVFP4 or MXFP4 layer. The file holds the reciprocal of NVFP4's global scale.

    Raise if the file cannot hold the scales exactly.
    """
    dtype = _FP4_SCALES[replace(weight.scheme, activations=None)]
    is_nvfp4 = dtype == FP8
    has_global_scale = weight.row_scale is not None
    if weight.scales.dtype != dtype or has_global_scale != is_nvfp4 or weight.in_features % 2:
        raise CheckpointError(f"a compressed-tensors file cannot hold {weight} with scales in {weight.scales.dtype}")
    tensors = {_PACKED: weight.codes.contiguous(), _SCALE: weight.scales.contiguous()}
    if weight.row_scale is None:
        return tensors | {_SCALE: tensors[_SCALE].view(torch.uint8)}
    divisor = weight.row_scale[:1].reciprocal()
    if (divisor.reciprocal() != weight.row_scale).any():
        raise CheckpointError(
            "a compressed-tensors file divides by one global scale a layer, and cannot hold this layer's exactly"
        )
    return tensors | {_GLOBAL_SCALE: divisor}
