"""GPTQ files: layouts `gptq` (v1), `gptq_v2` and `gptq_p`.

v1 stores each zero-point less one, and writers disagree on how: `meta.quantizer` picks the rule in `_undo_v1_offset`.
A wrong label is caught in a symmetric layer, but an asymmetric file whose `meta` was removed cannot be checked.
auto-round exports a zero-point of 0 as 1, which no reader can undo.
"""

import logging
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from packaging.version import InvalidVersion, Version
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import (
    LayerInfo,
    StoredTensor,
    is_plain_integer,
    require,
    require_group_index,
    require_whole_groups,
)
from quantplug.formats.config import Keys
from quantplug.formats.gptq_config import GPTQFamily, GPTQSettings, method_and_layout, whole_zeros
from quantplug.formats.readers import STOCK_GROUP_SIZES, FileOutline, TransformersOutline
from quantplug.hadamard import base_order
from quantplug.logs import warn_once
from quantplug.module_names import EMBEDDING, EXPERT_MATRIX, HEAD
from quantplug.packing import as_bytes, as_words, ceil_div, pack, row_chunks, transpose, unpack
from quantplug.quantizers.rotating import plain_rotation
from quantplug.scheme import FLOAT_DTYPES, Scheme, ZeroPoint
from quantplug.weight import QuantWeight, unless_consecutive

logger = logging.getLogger(__name__)

_TENSORS = (
    StoredTensor("qweight", torch.int32, output_axis=1),
    StoredTensor("qzeros", torch.int32, output_axis=1),
    StoredTensor("scales", torch.float16, output_axis=1),
    StoredTensor("g_idx", torch.int32, output_axis=None),
)
_ROTATED = "mlp.down_proj"  # only this layer's input is rotated at run time. GPTQModel folds the rest into the weights
_WORDS = (torch.int8, torch.int16, torch.int32)
# `gptq_p` splits each run of 32 codes into bit planes of these widths, from the low bits up.
_PLANES = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (4, 2, 1)}

# What GPTQModel subtracts from each whole word of zero-points in v1. The values repeat along a row.
_WORD_OFFSETS = {2: (0x55555555,), 3: (0x24924924, 0x92492492, 0x49249249), 4: (0x11111111,), 8: (0x01010101,)}
# Stock vLLM takes a layer for dense if it has another name for it than the file. For these model types it has none.
_TYPES_IN_STOCK_VLLM = (
    *("llama", "mistral", "mixtral", "phi3", "gpt_neox", "granite", "granitemoe", "nemotron_h"),
    *("deepseek_v3", "glm4_moe", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl_moe"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)


class GPTQFormat(GPTQFamily):
    """Reads and writes GPTQ's `qweight`, `qzeros`, `scales` and `g_idx`."""

    name = "gptq"
    widths = tuple(_WORD_OFFSETS)
    default_recipe = "int4-g64-sym"
    stock_vllm_fault = None  # it depends on the config, and on the installed version

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        method, layout = method_and_layout(config)
        is_stated = config.first("quant_method", "method", "bits", "wbits", "w_bit") is not None
        return layout if is_stated and method == cls.name and layout != "bitblas" else None

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return _TENSORS

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        settings, rows, columns, group_size = self._match_settings(tensors, module)
        scheme = replace(settings.scheme_expected(group_size, columns), rotation=self._rotation_order(module, columns))
        if EMBEDDING.search(module):
            return LayerInfo(scheme, (columns, rows), down_columns=True)
        return LayerInfo(scheme, (rows, columns), act_order=bool(settings.act_order) and columns > group_size)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        settings, rows, columns, group_size = self._match_settings(tensors, module)
        scales = tensors["scales"]
        g_idx = tensors.get("g_idx")
        if g_idx is None and settings.act_order is None and len(scales) > 1:
            warn_once(logger, "This GPTQ checkpoint has neither 'g_idx' nor desc_act. Taking it to have no act-order.")

        bits = settings.bits
        codes = as_bytes(tensors["qweight"].T)[:, : ceil_div(columns * bits, 8)]
        if self._is_planar(bits):
            codes = torch.cat([pack(_unpack_planes(codes[chunk], bits), bits) for chunk in row_chunks(rows, columns)])
        zeros = self._zero_points(tensors["qzeros"], settings, rows)
        if zeros is not None:
            zeros = zeros.T
        scheme = settings.scheme_found(group_size, columns, zeros)
        column_group = None if g_idx is None else unless_consecutive(g_idx, scheme)
        weight = QuantWeight(scheme, columns, codes, scales.T, zeros, column_group=column_group)
        if module and EMBEDDING.search(module):
            return _transposed(weight, replace(scheme, group_size=1), row_group=weight.column_groups())
        order = self._rotation_order(module, columns)
        return weight.with_rotation(plain_rotation(order, columns, weight.device)) if order else weight

    def joining_key(self, module: str) -> Hashable | None:
        candidates = tuple(self.config.candidates_for(module))
        states_symmetry = all(settings.symmetric is not None for settings in candidates)  # or each layer's zeros tell
        return candidates if states_symmetry and not (self.config.rotated or EMBEDDING.search(module)) else None

    def check_keys(self, keys: Collection[str]) -> None:
        if not self.config.rotated:
            return
        for key in keys:
            if key.endswith(f"{_ROTATED}.weight"):
                raise CheckpointError(
                    f"{key} is dense, but 'rotation' is set, which runs only before a quantized layer"
                )

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        weight = weight.with_scales_by_row()
        bits = weight.scheme.bits
        self._check_width(bits, *weight.shape)
        require_whole_groups(weight, "GPTQ")
        zeros = whole_zeros(weight, "GPTQ").T
        if self.config.layout == "gptq":
            if self.config.gptqmodel_version is not None:
                raise CheckpointError(
                    "quantplug does not write GPTQModel's v1 zero-points; drop 'meta' from the config"
                )
            zeros = (zeros - 1) & weight.scheme.largest_code
        store = _pack_planes if self._is_planar(bits) else pack
        codes = torch.cat([store(weight.unpack_codes(rows), bits) for rows in row_chunks(*weight.shape)])
        return {
            "qweight": as_words(codes, torch.int32).T.contiguous(),
            "qzeros": as_words(store(zeros, bits), torch.int32),
            "scales": weight.scales.T.contiguous(),
            "g_idx": weight.column_groups().clone(),
        }

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        if is_embedding:  # GPTQ groups an embedding across tokens, which no recipe does
            return False
        return is_plain_integer(scheme) and scheme.zero_point is not ZeroPoint.FLOAT and scheme.bits > 1

    @classmethod
    def layout_for(cls, schemes: Collection[Scheme]) -> str:
        if any(scheme.bits in (5, 6, 7) for scheme in schemes):
            return "gptq_p"
        # Readers agree on v1 only while no zero-point is 0.
        return "gptq" if all(scheme.symmetric for scheme in schemes) else "gptq_v2"

    @classmethod
    def opens_in_stock_vllm(cls, file: FileOutline) -> bool:
        # Its rules for single layers go by vLLM's names for them, which may differ from the file's.
        scheme, *others = {weight.scheme for weight in file.weights.values()}
        if others or any(map(EXPERT_MATRIX.fullmatch, file.dense)) or file.has_embedding or file.has_static_scales:
            return False
        if file.has_quantized_drafter:  # Its loaders for MTP layers fail on `g_idx`.
            return False
        has_kernel = scheme.symmetric and scheme.bits in (4, 8) and scheme.group_size in (None, *STOCK_GROUP_SIZES)
        return has_kernel and file.fits_stock_layers and file.model_type in _TYPES_IN_STOCK_VLLM

    @classmethod
    def stock_vllm_misorders(cls, scheme: Scheme) -> bool:
        return True

    @classmethod
    def might_mislead_transformers(cls, model: TransformersOutline) -> bool:
        return not model.joins_experts  # It hands all other files to GPTQModel.

    @classmethod
    def as_stored(cls, weight: QuantWeight, module: str) -> QuantWeight:
        if not EMBEDDING.search(module):
            return weight
        if weight.row_group is None or weight.scheme.group_size != 1:
            raise CheckpointError("a GPTQ file groups an embedding across tokens, not within; save as bitblas or hqq")
        scheme = replace(weight.scheme, group_size=int(weight.row_group.bincount().max()))
        return _transposed(weight, scheme, column_group=unless_consecutive(weight.row_group, scheme))

    def _match_settings(self, tensors: Mapping[str, Tensor], module: str | None) -> tuple[GPTQSettings, int, int, int]:
        """Return the first of the module's settings that fit the tensors, with the rows, columns and group size.

        Raise CheckpointError if none fit, if act-order lacks `g_idx`, or if the layout cannot hold the width.
        """
        qweight = require(tensors, "qweight", _WORDS)
        qzeros = require(tensors, "qzeros", _WORDS)
        scales = require(tensors, "scales", FLOAT_DTYPES)
        g_idx = require_group_index(tensors, "g_idx", len(scales)) if "g_idx" in tensors else None
        candidates = self.config.candidates_for(module)
        for settings in candidates:
            if geometry := _geometry(settings, qweight, qzeros, scales, g_idx):
                break
        else:
            raise candidates[0].contradiction(tensors)
        if g_idx is None and settings.act_order and len(scales) > 1:
            raise CheckpointError("tensor 'g_idx' is missing, and the config sets desc_act: the column order is lost")
        rows = scales.shape[1]
        columns, group_size = geometry
        self._check_width(settings.bits, rows, columns)
        return settings, rows, columns, group_size

    def _rotation_order(self, module: str | None, columns: int) -> int:
        """Return the order of the Hadamard matrix that this layer's input passes, or 0 if it is not rotated.

        Raise if the config asks for a rotation, but the layer's name or width does not tell which.
        """
        if not self.config.rotated:
            return 0
        if not (module and ("." in module or HEAD.search(module))):
            raise CheckpointError(f"'rotation' changes the layers called {_ROTATED}, so each needs its full name")
        if not module.endswith(_ROTATED):
            return 0
        if not base_order(columns):
            raise CheckpointError(f"'rotation' is set, but no Hadamard matrix of order {columns} is known")
        return columns

    def _is_planar(self, bits: int) -> bool:
        """Return whether codes of this width are stored in bit planes."""
        return self.config.layout == "gptq_p" and bits in _PLANES

    def _check_width(self, bits: int, rows: int, columns: int) -> None:
        """Refuse a width that this layout does not have, or a shape that its bit planes cannot hold."""
        if bits not in _WORD_OFFSETS and not self._is_planar(bits):
            raise CheckpointError(f"layout {self.config.layout!r} has no {bits}-bit form; gptq_p holds 2 to 8 bits")
        if self._is_planar(bits) and (rows % 32 or columns % 32):
            raise CheckpointError(f"{bits}-bit planes need sizes that are multiples of 32, not {rows} x {columns}")

    def _zero_points(self, qzeros: Tensor, settings: GPTQSettings, rows: int) -> Tensor | None:
        """Check the zero-points against the config, and return them as uint8 `[groups, rows]`, or None if symmetric.

        This is where v1 and v2 are told apart. A symmetric layer that is labelled v1 but stored as v2 is read as v2,
        with a warning. Zero-points that otherwise contradict the config raise CheckpointError.
        """
        bits = settings.bits
        middle = settings.scheme.middle_code
        packed = as_bytes(qzeros)
        stored = _unpack_planes(packed, bits) if self._is_planar(bits) else unpack(packed, bits, rows)
        zeros = self._undo_v1_offset(qzeros, stored, bits) if self.config.layout == "gptq" else stored
        if settings.symmetric is False:
            return zeros
        if (zeros == middle).all():
            return None
        if (stored == middle).all():
            warn_once(logger, "This GPTQ checkpoint is labelled v1, but its zero-points are v2's. Reading it as v2.")
            return None
        if settings.symmetric or (zeros == middle - 1).all():
            raise CheckpointError(
                f"a symmetric layer's zero-points must all be {middle}, but these are not: "
                f"'sym', 'checkpoint_format' ({self.config.layout}) or 'meta.quantizer' in the config is wrong"
            )
        return zeros

    def _undo_v1_offset(self, qzeros: Tensor, stored: Tensor, bits: int) -> Tensor:
        """Add back the 1 that v1 subtracts from each zero-point. `stored` holds the unpacked fields of `qzeros`.

        Most writers subtract from each field. GPTQModel subtracts from whole words, so a borrow crosses fields. Raise
        if GPTQModel applied an offset that cannot be undone.
        """
        writer = self._writer_version()
        by_field = (stored + 1) & ((1 << bits) - 1)
        if writer is None:
            return by_field
        # Before 7.3.2, GPTQModel chose the offset by the config's top-level `bits`, and not by the layer's.
        rule_bits = bits if writer >= (7, 3, 2) else self.config.default.bits
        subtracts_by_field = rule_bits == 3 and writer >= (7,)
        if subtracts_by_field and bits == 3:
            return by_field
        if subtracts_by_field or rule_bits not in _WORD_OFFSETS:
            raise CheckpointError(
                f"GPTQModel {self.config.gptqmodel_version} offset this {bits}-bit layer's zero-points as if it had "
                f"{rule_bits} bits, which quantplug cannot undo; save the model again as gptq_v2"
            )
        offsets = torch.tensor(_WORD_OFFSETS[rule_bits], device=qzeros.device).repeat(qzeros.shape[1])
        words = (qzeros.long() + offsets[: qzeros.shape[1]]).to(qzeros.dtype)
        return unpack(as_bytes(words), bits, stored.shape[1])

    def _writer_version(self) -> tuple[int, ...] | None:
        """Return the version of GPTQModel that wrote the file, or None if the config names no such writer.

        Raise if the version cannot be parsed.
        """
        version = self.config.gptqmodel_version
        try:
            return None if version is None else Version(version).release
        except InvalidVersion as error:
            raise CheckpointError(
                f"'meta.quantizer' gives GPTQModel's version as {version!r}; v1 zero-points need the real one"
            ) from error


def _geometry(
    settings: GPTQSettings, qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor | None
) -> tuple[int, int] | None:
    """Return the number of columns and the group size, or None if the shapes contradict these settings."""
    groups, rows = scales.shape
    columns = len(qweight) * 8 * qweight.element_size() // settings.bits if g_idx is None else len(g_idx)
    largest_group = ceil_div(columns, groups) if g_idx is None or g_idx.is_meta else int(g_idx.bincount().max())
    group_size = settings.stored_group_size(largest_group, columns)
    agrees = (
        qweight.shape == (ceil_div(columns * settings.bits, 8 * qweight.element_size()), rows)
        and qzeros.shape == (groups, ceil_div(rows * settings.bits, 8 * qzeros.element_size()))
        and groups == ceil_div(columns, group_size)
        and largest_group <= group_size
        # With neither a group size nor an index, only whole groups leave no doubt.
        and (g_idx is not None or settings.group_size is not None or columns % groups == 0)
    )
    return (columns, group_size) if agrees else None


def _unpack_planes(packed: Tensor, bits: int) -> Tensor:
    """Unpack `gptq_p`'s bit planes along the last axis, into one uint8 for each code."""
    blocks = packed.unflatten(-1, (-1, 4 * bits))
    values = blocks.new_zeros(*blocks.shape[:-1], 32)
    low_bit = 0
    for width in _PLANES[bits]:
        values |= unpack(blocks[..., 4 * low_bit : 4 * (low_bit + width)], width, 32) << low_bit
        low_bit += width
    return values.flatten(-2)


def _pack_planes(values: Tensor, bits: int) -> Tensor:
    """Pack codes into bit planes, as the inverse of `_unpack_planes`."""
    blocks = values.unflatten(-1, (-1, 32))
    planes = []
    for width in _PLANES[bits]:
        planes.append(pack(blocks & ((1 << width) - 1), width))
        blocks = blocks >> width
    return torch.cat(planes, -1).flatten(-2)


def _transposed(weight: QuantWeight, scheme: Scheme, **groups: Any) -> QuantWeight:
    """Return the transpose of a weight, with the given scheme and group indices.

    GPTQ stores an embedding as `[hidden, vocabulary]`, with groups that run across tokens.
    """
    codes = transpose(weight.codes, scheme.bits, weight.in_features)
    zeros = None if weight.zeros is None else weight.zeros.T
    return QuantWeight(scheme, weight.out_features, codes, weight.scales.T, zeros, **groups)
