"""HQQ layers, as the `hqq` package saves them through transformers. Each layer describes itself."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.errors import CheckpointError
from quantplug.formats.base import (
    Format,
    LayerInfo,
    StoredTensor,
    is_plain_integer,
    require,
    require_integer_codes,
    require_present,
)
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.formats.readers import TransformersOutline
from quantplug.logs import warn_once
from quantplug.packing import as_bytes, as_words, ceil_div, pack, row_chunks
from quantplug.quantizers.recipes import DEFAULT_RECIPE_ON_LOAD
from quantplug.scheme import FLOAT_DTYPES, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

# HQQ's `nbits` -> the bits of a code. 1.58 means three levels.
_CODE_BITS = {1: 1, 1.58: 2, 2: 2, 3: 3, 4: 4, 5: 5, 6: 6, 7: 7, 8: 8}


@dataclass(frozen=True)
class HQQCheckpointConfig(CheckpointConfig):
    """A parsed HQQ config, which may give settings by tag, such as `self_attn.q_proj`."""

    by_tag: Mapping[str, LayerSettings] = field(default_factory=dict)  # empty if one setting serves all

    def settings_for(self, module: str) -> LayerSettings | None:
        settings = super().settings_for(module)
        return self.by_tag.get(_tag_of(module)) if settings and self.by_tag else settings


@dataclass(frozen=True)
class _Packing:
    """How HQQ packs codes of one width.

    The flat codes are cut into equal slabs. A word holds one code of each slab, with the first in its highest bits.
    """

    name: str
    word: torch.dtype
    field_bits: int
    slabs: int

    def shift(self, slab: int) -> int:
        """Return the position of a slab's lowest bit within a word."""
        return self.field_bits * (self.slabs - 1 - slab)


_PACKINGS = {
    1: _Packing("1bit_u8", torch.uint8, 1, 8),
    2: _Packing("2bit_u8", torch.uint8, 2, 4),
    3: _Packing("3bit_32", torch.int32, 3, 10),
    4: _Packing("4bit_u8", torch.uint8, 4, 2),
    **dict.fromkeys((5, 6, 7, 8), _Packing("8bit_u8", torch.uint8, 8, 1)),
}
_NUMBERS = ("nbits", "group_size", "axis")
_TEXTS = ("packing", "compute_dtype", "unpack_view_dtype")
_TRUE_FLAGS = ("channel_wise", "optimize", "encoded_state_dict", "stores_quant_config")
_FALSE_FLAGS = ("view_as_float", "round_zero", "quant_scale", "quant_zero", "offload_meta")


class HQQFormat(Format):
    """Reads and writes `W_q`, `scale`, `zero`, and the tiny tensors in which HQQ stores each layer's settings."""

    name = "hqq"
    marker_name = "W_q"
    widths = (1, 2, 3, 4, 5, 6, 8)
    header_names = ("shape", *_NUMBERS, "packing", "channel_wise", "view_as_float", "quant_scale", "quant_zero")
    default_recipe = DEFAULT_RECIPE_ON_LOAD
    stock_vllm_fault = "stock vLLM has dropped HQQ"

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        skipped = config.names(
            "skip_modules" if config.first("modules_to_not_convert") is None else "modules_to_not_convert"
        )
        if skipped is None:
            skipped = ("lm_head",)
        stated = config.first("quant_config")
        if stated is None:
            raise CheckpointError("quantization_config says HQQ, but has no 'quant_config'; copy it from the original")
        by_tag = {}
        if Keys(stated, "quant_config").first("weight_quant_params") is None:
            for tag, entry in stated.items():
                if entry is not None:
                    by_tag[tag] = _settings(entry, f"quant_config[{tag!r:.80}]")
        default = next(iter(by_tag.values())) if by_tag else _settings(stated, "quant_config")
        quantized_head = "lm_head" not in skipped and ("lm_head" in by_tag or bool(config.flag("lm_head")))
        return cls(HQQCheckpointConfig(cls.name, cls.name, default, (), skipped, quantized_head, by_tag))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        dtypes = {"scale": torch.float16, "zero": torch.float16, "shape": torch.int64}
        dtypes |= dict.fromkeys(_NUMBERS, torch.int32)
        dtypes |= dict.fromkeys(("W_q", *_TEXTS, *_TRUE_FLAGS, *_FALSE_FLAGS), torch.uint8)
        return tuple(StoredTensor(name, dtype, output_axis=None) for name, dtype in dtypes.items())

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        rows, columns, bits, group_size, axis = _read_header(tensors)
        _checked_tensors(tensors, rows, columns, bits, group_size, axis)
        if axis == 0:
            return LayerInfo(Scheme(bits, group_size, ZeroPoint.FLOAT), (rows, columns), down_columns=True)
        piece = math.gcd(columns, group_size)  # see `_along_rows`
        return LayerInfo(Scheme(bits, None if piece == columns else piece, ZeroPoint.FLOAT), (rows, columns))

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        rows, columns, bits, group_size, axis = _read_header(tensors)
        stated = self.config.settings_for(module) if module else None
        if stated and stated.scheme.bits != bits:
            warn_once(logger, f"The config says {stated.scheme} of an HQQ layer of {bits} bits. Using the layer's.")
        words, scale, zero = _checked_tensors(tensors, rows, columns, bits, group_size, axis)
        flat = words.flatten()
        chunks = (_read_codes(flat, bits, c.start * columns, c.stop * columns) for c in row_chunks(rows, columns))
        codes = torch.cat([pack(chunk.view(-1, columns), bits) for chunk in chunks])
        if scale.dim() == 0:  # one scale serves the whole tensor
            scheme = Scheme(bits, None, ZeroPoint.FLOAT)
            return QuantWeight(scheme, columns, codes, scale.expand(rows, 1), zero.expand(rows, 1))
        if axis == 1:
            return _along_rows(codes, bits, columns, scale, zero)
        return _down_columns(codes, bits, columns, scale, zero)

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        rows, columns = weight.shape
        bits = weight.scheme.bits
        require_integer_codes(weight, "HQQ")
        if bits == 7:
            raise CheckpointError("the hqq package reads 1 to 6 or 8 bits, not 7; save as gptq")
        group_size, axis = _grouping(weight)
        if axis == 1:
            weight = weight.with_scales_by_row()
        packing = _PACKINGS[bits]
        zeros = torch.full_like(weight.scales, weight.scheme.middle_code) if weight.zeros is None else weight.zeros
        if not torch.equal(zeros.to(weight.scales.dtype).float(), zeros.float()):
            raise CheckpointError(f"an HQQ file keeps zero-points as it does scales, in {weight.scales.dtype}")
        matrix = weight.unpack_codes().reshape((-1, group_size) if axis else (group_size, -1))
        if len(matrix) % packing.slabs and packing.word == torch.uint8:
            raise CheckpointError(f"HQQ cannot pack {rows} x {columns} codes of {bits} bits in groups of {group_size}")
        slabs = pad(matrix, (0, 0, 0, -len(matrix) % packing.slabs)).unflatten(0, (packing.slabs, -1))
        words = torch.zeros_like(slabs[0], dtype=packing.word)
        for index, slab in enumerate(slabs):
            words |= slab.to(packing.word) << packing.shift(index)

        header: dict[str, Any] = {"shape": [rows, columns], "nbits": bits, "group_size": group_size, "axis": axis}
        texts = packing.name, str(weight.scales.dtype), str(packing.word)
        header |= {name: list(text.encode()) for name, text in zip(_TEXTS, texts, strict=True)}
        header |= dict.fromkeys(_TRUE_FLAGS, 1) | dict.fromkeys(_FALSE_FLAGS, 0)
        dtypes = {tensor.name: tensor.usual_dtype for tensor in self.stored_tensors()}
        table_shape = (-1, 1) if axis else (1, -1)
        return {
            "W_q": words,
            "scale": weight.scales.reshape(table_shape).contiguous(),
            "zero": zeros.to(weight.scales.dtype).reshape(table_shape).contiguous(),
            **{name: torch.tensor(value, dtype=dtypes[name], device=weight.device) for name, value in header.items()},
        }

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return is_plain_integer(scheme) and scheme.bits in cls.widths

    @classmethod
    def might_mislead_transformers(cls, model: TransformersOutline) -> bool:
        return True  # It loads no HQQ layer, and only warns.

    @classmethod
    def refused_by_transformers(cls, config: dict[str, Any], reason: str) -> dict[str, Any]:
        others = {key: value for key, value in config.items() if key != "skip_modules"}  # It requires that key.
        return others | {"modules_to_not_convert": config["skip_modules"], "note": reason}

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        layers = {}
        for module, weight in weights.items():
            group_size, axis = _grouping(weight)
            layers[module] = (weight.scheme.bits, group_size if weight.scheme.group_size else None, axis)
        return describe_hqq(layers, dense)


def describe_hqq(layers: Mapping[str, tuple[int, int | None, int]], dense: Iterable[str]) -> dict[str, Any]:
    """Return an HQQ config for `layers`, which gives each module's bits, group size and axis.

    If the layers differ, each tag gets the commonest setting among its layers.
    """
    by_tag: dict[str, Counter[tuple[int, int | None, int]]] = {}
    for module, setting in layers.items():
        by_tag.setdefault(_tag_of(module), Counter())[setting] += 1
    entries = {tag: _config_entry(*settings.most_common(1)[0][0]) for tag, settings in by_tag.items()}
    return {
        "quant_method": "hqq",
        "quant_config": next(iter(entries.values())) if len(set(layers.values())) == 1 else entries,
        "skip_modules": list(dense) if "lm_head" in by_tag else [*dense, "lm_head"],
    }


def _config_entry(bits: int, group_size: int | None, axis: int) -> dict[str, Any]:
    """Return one setting as hqq's `BaseQuantizeConfig` spells it."""
    flags = {"channel_wise": True, "optimize": True, "round_zero": False, "view_as_float": False}
    return {
        "weight_quant_params": {"nbits": bits, "group_size": group_size, "axis": axis, **flags},
        "scale_quant_params": None,
        "zero_quant_params": None,
        "offload_meta": False,
    }


def _settings(entry: Any, where: str) -> LayerSettings:
    """Parse one setting of `quant_config`. `where` names it in an error."""
    outer = Keys(entry, where)
    for name in ("scale_quant_params", "zero_quant_params"):
        if outer.first(name):
            raise CheckpointError(f"{where} sets {name!r}; quantize again without it, as current hqq does")
    keys = Keys(outer.first("weight_quant_params"), f"weight_quant_params of {where}")
    nbits = 1.58 if keys.text("nbits") == "1.58" else keys.whole("nbits")
    if nbits is None or nbits not in _CODE_BITS:
        raise keys.invalid("nbits", nbits, f"one of {', '.join(map(str, _CODE_BITS))}")
    group_size = keys.whole("group_size")
    axis = keys.whole("axis")
    if group_size is not None and group_size < 1:
        raise keys.invalid("group_size", group_size, "positive, or null")
    if axis not in (None, 0, 1):
        raise keys.invalid("axis", axis, "0 or 1")
    return LayerSettings(Scheme(_CODE_BITS[nbits], group_size, ZeroPoint.FLOAT), down_columns=axis == 0)


def _tag_of(module: str) -> str:
    """Return HQQ's tag for a module: its name without `model`, `layers` and numbers."""
    return ".".join(part for part in module.split(".") if part not in ("model", "layers") and not part.isdigit())


def _number(tensors: Mapping[str, Tensor], name: str) -> float:
    """Return the value of a tensor with one element, rounded so that a float32 1.58 equals 1.58."""
    tensor = require_present(tensors, name)
    if tensor.numel() != 1 or tensor.is_complex():
        raise CheckpointError(f"{name!r} is {tensor.dtype} {list(tensor.shape)}; expected one number")
    return round(tensor.item(), 2)


def _read_header(tensors: Mapping[str, Tensor]) -> tuple[int, int, int, int, int]:
    """Return the layer's rows, columns, bits, group size and axis, from its tiny tensors.

    Refuse invalid values, and options that current hqq has dropped.
    """
    for name in ("quant_scale", "quant_zero"):
        if name in tensors and _number(tensors, name):
            raise CheckpointError(f"{name!r} is set; quantize again without it, as current hqq does")
    shape = require(tensors, "shape", (torch.int64, torch.int32), axes=1)[:3].tolist()
    nbits, group_size, axis = (_number(tensors, name) for name in _NUMBERS)
    if len(shape) != 2 or min(shape) < 1 or nbits not in _CODE_BITS or axis not in (0, 1):
        raise CheckpointError(f"'shape' {shape}, 'nbits' {nbits} and 'axis' {axis} are not valid for an HQQ layer")
    if not group_size >= 1 or group_size % 1 or math.prod(shape) % group_size:
        raise CheckpointError(f"'group_size' {group_size} does not divide a layer of 'shape' {shape}")
    return shape[0], shape[1], _CODE_BITS[nbits], int(group_size), int(axis)


def _checked_tensors(
    tensors: Mapping[str, Tensor], rows: int, columns: int, bits: int, group_size: int, axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the packed words, the scales and the zero-points, after checking their shapes against the header."""
    groups = rows * columns // group_size
    by_tensor = "channel_wise" in tensors and not _number(tensors, "channel_wise")
    scale, zero = (require(tensors, name, FLOAT_DTYPES, 0 if by_tensor else 2) for name in ("scale", "zero"))
    words = _packed_words(tensors, bits)
    table_shape: tuple[int, ...]
    if by_tensor:
        code_shape = (rows, columns)
        table_shape = ()
    elif axis == 1:
        code_shape = (groups, group_size)
        table_shape = (groups, 1)
    else:
        code_shape = (group_size, groups)
        table_shape = (1, groups)
    word_shape = (ceil_div(code_shape[0], _PACKINGS[bits].slabs), code_shape[1])
    for name, tensor, shape in (("W_q", words, word_shape), ("scale", scale, table_shape), ("zero", zero, table_shape)):
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name!r} is {list(tensor.shape)}, which contradicts the layer's own 'shape' ({rows} x {columns}),"
                f" {bits} bits, group size {group_size} and axis {axis}; the checkpoint is damaged"
            )
    return words, scale, zero


def _packed_words(tensors: Mapping[str, Tensor], bits: int) -> Tensor:
    """Return `W_q` as integer words, also if `view_as_float` stored its bytes in a float tensor.

    Raise if `packing` contradicts the width.
    """
    packing = _PACKINGS[bits]
    words = require_present(tensors, "W_q")
    if "packing" in tensors and tensors["packing"].flatten()[:16].tolist() != list(packing.name.encode()):
        raise CheckpointError(f"'packing' contradicts the layer's {bits} bits, which HQQ packs as {packing.name}")
    if words.is_floating_point() and words.dim() == 2 and _number(tensors, "view_as_float"):
        return as_words(as_bytes(words), packing.word)
    return require(tensors, "W_q", (packing.word,))


def _read_codes(words: Tensor, bits: int, start: int, stop: int) -> Tensor:
    """Unpack codes `start:stop` of the flattened matrix from its flat words."""
    packing = _PACKINGS[bits]
    size = len(words)  # each slab has one code in every word
    pieces = []
    for slab in range(start // size, ceil_div(stop, size)):
        fields = words[max(start - slab * size, 0) : stop - slab * size] >> packing.shift(slab)
        pieces.append((fields & ((1 << packing.field_bits) - 1)).to(torch.uint8))
    codes = torch.cat(pieces)
    if bits < packing.field_bits and codes.max() >> bits:
        raise CheckpointError(f"'W_q' holds codes of more than {bits} bits; the checkpoint is damaged")
    return codes


def _along_rows(codes: Tensor, bits: int, columns: int, scale: Tensor, zero: Tensor) -> QuantWeight:
    """Build the weight of an axis-1 layer. A group may run on into the next row, so it is split to divide a row."""
    group_size = len(codes) * columns // len(scale)
    piece = math.gcd(columns, group_size)
    scales, zeros = (table.expand(-1, group_size // piece).reshape(len(codes), -1) for table in (scale, zero))
    scheme = Scheme(bits, None if piece == columns else piece, ZeroPoint.FLOAT)
    return QuantWeight(scheme, columns, codes, scales, zeros)


def _down_columns(codes: Tensor, bits: int, columns: int, scale: Tensor, zero: Tensor) -> QuantWeight:
    """Build the weight of an axis-0 layer.

    Element `i` of the flattened matrix has the scale `i % groups`, so the rows of scales repeat. Warn if its groups do
    not divide its rows, since its scales then take more memory.
    """
    groups = scale.numel()
    repeats = math.lcm(groups, columns) // groups
    if repeats > 1:
        warn_once(
            logger, f"An axis-0 HQQ layer's groups do not divide its rows, so its scales take {repeats}x the memory."
        )
    scales, zeros = (table.repeat(1, repeats).view(-1, columns) for table in (scale, zero))
    row_group = torch.arange(len(codes), dtype=torch.int32, device=codes.device) % len(scales)
    return QuantWeight(Scheme(bits, 1, ZeroPoint.FLOAT), columns, codes, scales, zeros, row_group)


def _grouping(weight: QuantWeight) -> tuple[int, int]:
    """Return the group size and the axis under which HQQ stores this weight. Raise if HQQ cannot hold its groups."""
    rows, columns = weight.shape
    group_size = min(weight.scheme.group_size or columns, columns)
    if weight.column_group is not None or columns % group_size:
        raise CheckpointError(
            f"an HQQ file needs whole, consecutive groups, and {columns} columns in groups of {group_size} are not; "
            "choose another group size"
        )
    period = len(weight.scales)
    is_periodic = weight.row_group is not None and weight.row_group.tolist() == [row % period for row in range(rows)]
    if is_periodic and group_size == 1 and rows % period == 0:
        return rows // period, 0
    return group_size, 1
