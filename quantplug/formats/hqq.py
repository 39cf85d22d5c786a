"""HQQ layers, as the `hqq` package saves them through transformers. Each layer describes itself."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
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
    by_tag: Mapping[str, LayerSettings] = field(default_factory=dict)  # empty if one setting serves all

    def settings_for(self, module: str) -> LayerSettings | None:
        settings = super().settings_for(module)
        return self.by_tag.get(_tag_of(module)) if settings and self.by_tag else settings


@dataclass(frozen=True)
class _Packing:
    """The flat codes are cut into equal slabs, which overlay each other in words, the first in the highest bits."""

    name: str
    word: torch.dtype
    field_bits: int
    slabs: int

    def shift(self, slab: int) -> int:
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
    name = "hqq"
    marker_name = "W_q"
    widths = (1, 2, 3, 4, 5, 6, 8)
    header_names = ("shape", *_NUMBERS, "packing", "channel_wise", "view_as_float", "quant_scale", "quant_zero")
    default_recipe = DEFAULT_RECIPE_ON_LOAD
    stock_vllm_fault = "stock vLLM has dropped HQQ"

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        skipped = config.names("skip_modules")
        stated, by_tag = config.first("quant_config"), {}
        if stated is None:
            raise CheckpointError("quantization_config says HQQ, but has no 'quant_config'; copy it from the original")
        if Keys(stated, "quant_config").first("weight_quant_params") is None:
            by_tag = {
                tag: _settings(own, f"quant_config[{tag!r:.80}]") for tag, own in stated.items() if own is not None
            }
        default = next(iter(by_tag.values())) if by_tag else _settings(stated, "quant_config")
        skipped = ("lm_head",) if skipped is None else skipped
        quantized_head = "lm_head" not in skipped and ("lm_head" in by_tag or bool(config.flag("lm_head")))
        return cls(HQQCheckpointConfig(cls.name, cls.name, default, (), skipped, quantized_head, by_tag))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        dtypes = {"scale": torch.float16, "zero": torch.float16, "shape": torch.int64}
        dtypes |= dict.fromkeys(_NUMBERS, torch.int32)
        dtypes |= dict.fromkeys(("W_q", *_TEXTS, *_TRUE_FLAGS, *_FALSE_FLAGS), torch.uint8)
        return tuple(StoredTensor(name, dtype, output_axis=None) for name, dtype in dtypes.items())

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        rows, columns, bits, group_size, axis = header = _read_header(tensors)
        _checked(tensors, *header)
        piece = math.gcd(columns, group_size) if axis else group_size
        scheme = Scheme(bits, None if axis and piece == columns else piece, ZeroPoint.FLOAT)
        return LayerInfo(scheme, (rows, columns), down_columns=not axis)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        rows, columns, bits, group_size, axis = _read_header(tensors)
        if module and (stated := self.config.settings_for(module)) and stated.scheme.bits != bits:
            warn_once(logger, f"The config says {stated.scheme} of an HQQ layer of {bits} bits. Going by the layer.")
        words, scale, zero = _checked(tensors, rows, columns, bits, group_size, axis)
        flat = words.flatten()
        chunks = (_read_codes(flat, bits, c.start * columns, c.stop * columns) for c in row_chunks(rows, columns))
        codes = torch.cat([pack(chunk.view(-1, columns), bits) for chunk in chunks])
        if scale.dim() == 0:  # one for the whole tensor
            scales, zeros = (table.expand(rows, 1) for table in (scale, zero))
            return QuantWeight(Scheme(bits, None, ZeroPoint.FLOAT), columns, codes, scales, zeros)
        return (_along_rows if axis else _down_columns)(codes, bits, columns, scale, zero)

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        bits, (rows, columns) = weight.scheme.bits, weight.shape
        require_integer_codes(weight, "HQQ")
        if bits == 7:
            raise CheckpointError("the hqq package reads 1 to 6 or 8 bits, not 7; save as gptq")
        group_size, axis = _grouping(weight)
        weight, packing = weight.with_scales_by_row() if axis else weight, _PACKINGS[bits]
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

        numbers, texts = (bits, group_size, axis), (packing.name, str(weight.scales.dtype), str(packing.word))
        header: dict[str, Any] = {"shape": [rows, columns], **dict(zip(_NUMBERS, numbers, strict=True))}
        header |= {name: list(text.encode()) for name, text in zip(_TEXTS, texts, strict=True)}
        header |= dict.fromkeys(_TRUE_FLAGS, 1) | dict.fromkeys(_FALSE_FLAGS, 0)
        dtypes, table_shape = {t.name: t.usual_dtype for t in self.stored_tensors()}, (-1, 1) if axis else (1, -1)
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
    def other_readers(cls, weights: Collection[QuantWeight], fuses: bool) -> list[str]:
        return ["the hqq package"]

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        layers = {}
        for module, weight in weights.items():
            group_size, axis = _grouping(weight)
            layers[module] = weight.scheme.bits, weight.scheme.group_size and group_size, axis
        return describe_hqq(layers, dense)


def describe_hqq(layers: Mapping[str, tuple[int, int | None, int]], dense: Iterable[str]) -> dict[str, Any]:
    """`layers` gives each module's bits, group size and axis."""
    by_tag: dict[str, Counter[tuple[int, int | None, int]]] = {}
    for module, setting in layers.items():
        by_tag.setdefault(_tag_of(module), Counter())[setting] += 1
    entries = {tag: _entry(*settings.most_common(1)[0][0]) for tag, settings in by_tag.items()}
    return {
        "quant_method": "hqq",
        "quant_config": next(iter(entries.values())) if len(set(layers.values())) == 1 else entries,
        "skip_modules": [*dense, *(() if "lm_head" in by_tag else ("lm_head",))],
    }


def _entry(bits: int, group_size: int | None, axis: int) -> dict[str, Any]:
    flags = {"channel_wise": True, "optimize": True, "round_zero": False, "view_as_float": False}
    return {
        "weight_quant_params": {"nbits": bits, "group_size": group_size, "axis": axis, **flags},
        "scale_quant_params": None,
        "zero_quant_params": None,
        "offload_meta": False,
    }


def _settings(entry: Any, where: str) -> LayerSettings:
    outer = Keys(entry, where)
    for name in ("scale_quant_params", "zero_quant_params"):
        if outer.first(name):
            raise CheckpointError(f"{where} sets {name!r}; quantize again without it, as current hqq does")
    keys = Keys(outer.first("weight_quant_params"), f"weight_quant_params of {where}")
    nbits = 1.58 if keys.text("nbits") == "1.58" else keys.whole("nbits")
    if nbits is None or nbits not in _CODE_BITS:
        raise keys.invalid("nbits", nbits, f"one of {', '.join(map(str, _CODE_BITS))}")
    group_size, axis = keys.whole("group_size"), keys.whole("axis")
    if group_size is not None and group_size < 1:
        raise keys.invalid("group_size", group_size, "positive, or null")
    if axis not in (None, 0, 1):
        raise keys.invalid("axis", axis, "0 or 1")
    return LayerSettings(Scheme(_CODE_BITS[nbits], group_size, ZeroPoint.FLOAT), down_columns=axis == 0)


def _tag_of(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in ("model", "layers") and not part.isdigit())


def _number(tensors: Mapping[str, Tensor], name: str) -> float:
    tensor = require_present(tensors, name)
    if tensor.numel() != 1 or tensor.is_complex():
        raise CheckpointError(f"{name!r} is {tensor.dtype} {list(tensor.shape)}; expected one number")
    return round(tensor.item(), 2)


def _read_header(tensors: Mapping[str, Tensor]) -> tuple[int, int, int, int, int]:
    """Rows, columns, bits, group size and axis."""
    for name in ("quant_scale", "quant_zero"):
        if name in tensors and _number(tensors, name):
            raise CheckpointError(f"{name!r} is set; quantize again without it, as current hqq does")
    shape = require(tensors, "shape", (torch.int64, torch.int32), axes=1)[:3].tolist()
    nbits, group_size, axis = (_number(tensors, name) for name in _NUMBERS)
    if len(shape) != 2 or min(shape) < 1 or nbits not in _CODE_BITS or axis not in (0, 1):
        raise CheckpointError(f"'shape' {shape}, 'nbits' {nbits} and 'axis' {axis} are not those of an HQQ layer")
    if not group_size >= 1 or group_size % 1 or math.prod(shape) % group_size:
        raise CheckpointError(f"'group_size' {group_size} does not divide a layer of 'shape' {shape}")
    return shape[0], shape[1], _CODE_BITS[nbits], int(group_size), int(axis)


def _checked(
    tensors: Mapping[str, Tensor], rows: int, columns: int, bits: int, group_size: int, axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The words of the codes, the scales and the zero-points."""
    groups = rows * columns // group_size
    by_tensor = "channel_wise" in tensors and not _number(tensors, "channel_wise")
    scale, zero = (require(tensors, name, FLOAT_DTYPES, 0 if by_tensor else 2) for name in ("scale", "zero"))
    matrix = (rows, columns) if by_tensor else (groups, group_size) if axis else (group_size, groups)
    words, packing = _words(tensors, bits), _PACKINGS[bits]
    expected: dict[str, tuple[int, ...]] = {"W_q": (ceil_div(matrix[0], packing.slabs), matrix[1])}
    expected |= dict.fromkeys(("scale", "zero"), () if by_tensor else (groups, 1) if axis else (1, groups))
    for name, tensor in (("W_q", words), ("scale", scale), ("zero", zero)):
        if tensor.shape != expected[name]:
            raise CheckpointError(
                f"{name!r} is {list(tensor.shape)}, which contradicts the layer's own 'shape' ({rows} x {columns}),"
                f" {bits} bits, group size {group_size} and axis {axis}; the checkpoint is damaged"
            )
    return words, scale, zero


def _words(tensors: Mapping[str, Tensor], bits: int) -> Tensor:
    packing, words = _PACKINGS[bits], require_present(tensors, "W_q")
    if "packing" in tensors and tensors["packing"].flatten()[:16].tolist() != list(packing.name.encode()):
        raise CheckpointError(f"'packing' contradicts the layer's {bits} bits, which HQQ packs as {packing.name}")
    if words.is_floating_point() and words.dim() == 2 and _number(tensors, "view_as_float"):
        return as_words(as_bytes(words), packing.word)
    return require(tensors, "W_q", (packing.word,))


def _read_codes(words: Tensor, bits: int, start: int, stop: int) -> Tensor:
    """Codes `start:stop` of the flattened matrix."""
    packing, size, pieces = _PACKINGS[bits], len(words), []
    for slab in range(start // size, ceil_div(stop, size)):
        fields = words[max(start - slab * size, 0) : stop - slab * size] >> packing.shift(slab)
        pieces.append((fields & ((1 << packing.field_bits) - 1)).to(torch.uint8))
    codes = torch.cat(pieces)
    if bits < packing.field_bits and codes.max() >> bits:
        raise CheckpointError(f"'W_q' holds codes of more than {bits} bits; the checkpoint is damaged")
    return codes


def _along_rows(codes: Tensor, bits: int, columns: int, scale: Tensor, zero: Tensor) -> QuantWeight:
    """Axis 1. A group may run on into the next row, so it is split into pieces that divide a row."""
    group_size = len(codes) * columns // len(scale)
    piece = math.gcd(columns, group_size)
    scales, zeros = (table.expand(-1, group_size // piece).reshape(len(codes), -1) for table in (scale, zero))
    return QuantWeight(
        Scheme(bits, None if piece == columns else piece, ZeroPoint.FLOAT), columns, codes, scales, zeros
    )


def _down_columns(codes: Tensor, bits: int, columns: int, scale: Tensor, zero: Tensor) -> QuantWeight:
    """Axis 0. Weight `i` of the flattened matrix has scale `i % groups`, so the rows of scales repeat."""
    groups = scale.numel()
    repeats = math.lcm(groups, columns) // groups
    if repeats > 1:
        warn_once(
            logger, f"An axis-0 HQQ layer's groups do not divide its rows, so its scales take {repeats}x the room."
        )
    scales, zeros = (table.repeat(1, repeats).view(-1, columns) for table in (scale, zero))
    row_group = torch.arange(len(codes), dtype=torch.int32, device=codes.device) % len(scales)
    return QuantWeight(Scheme(bits, 1, ZeroPoint.FLOAT), columns, codes, scales, zeros, row_group)


def _grouping(weight: QuantWeight) -> tuple[int, int]:
    """The group size and the axis under which HQQ stores this weight."""
    (rows, columns), period = weight.shape, len(weight.scales)
    group_size = min(weight.scheme.group_size or columns, columns)
    if weight.column_group is not None or columns % group_size:
        raise CheckpointError(
            f"an HQQ file needs whole, consecutive groups, and {columns} columns in groups of {group_size} are not; "
            "choose another group size"
        )
    periodic = weight.row_group is not None and weight.row_group.tolist() == [row % period for row in range(rows)]
    return (rows // period, 0) if periodic and group_size == 1 and rows % period == 0 else (group_size, 1)
