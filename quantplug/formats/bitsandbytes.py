"""bitsandbytes' NF4 files, as transformers writes them. The matrix is flattened, and its blocks may span two rows."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, LayerInfo, StoredTensor, require, require_shape
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.module_names import HEAD
from quantplug.packing import as_bytes, ceil_div, pack, unpack
from quantplug.scheme import FLOAT_DTYPES, FLOAT_SCHEMES, Code, Scheme
from quantplug.weight import QuantWeight

_NF4 = FLOAT_SCHEMES["nf4"]
_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
_ABSMAX, _VALUES, _STATE = "weight.absmax", "weight.quant_map", "weight.quant_state.bitsandbytes__nf4"
_NESTED_ABSMAX, _NESTED_VALUES = "weight.nested_absmax", "weight.nested_quant_map"
_TABLES = (_ABSMAX, _VALUES, _STATE, _NESTED_ABSMAX, _NESTED_VALUES)


class BitsAndBytesFormat(Format):
    name, transformers_name = "bitsandbytes", "bitsandbytes_4bit"
    marker_name = _ABSMAX
    header_names = (_STATE,)
    default_recipe = "nf4"
    stock_vllm_fault = None

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        return cls.name if config.text("quant_method", "method") in (cls.name, cls.transformers_name) else None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        if not (config.flag("load_in_4bit") or config.flag("_load_in_4bit")):
            raise config.unsupported("load_in_4bit", "of bitsandbytes' files, quantplug reads NF4, and not LLM.int8")
        if config.text("bnb_4bit_quant_type") != "nf4":
            raise config.unsupported("bnb_4bit_quant_type", "of bitsandbytes' codes, quantplug reads only nf4")
        skipped = config.names("llm_int8_skip_modules") or ()
        return cls(CheckpointConfig(cls.name, cls.name, LayerSettings(_NF4), skipped=skipped))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(StoredTensor(name, torch.uint8, output_axis=None) for name in ("weight", *_TABLES))

    def split_key(self, key: str) -> tuple[str, str]:
        name = next((name for name in _TABLES if key.endswith(f".{name}")), None)
        return (key.removesuffix(f".{name}"), name) if name else super().split_key(key)

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        state = _state(tensors)
        rows, columns = state.sizes("shape") or (0, 0)
        if (block := state.whole("blocksize")) not in _BLOCK_SIZES or not rows:
            raise CheckpointError(f"{_STATE!r} has no valid 'shape' and 'blocksize'; the checkpoint is damaged")
        cause, blocks = f"the shape {[rows, columns]} in {_STATE!r}", ceil_div(rows * columns, block)
        require_shape("weight", _code_bytes(tensors), (ceil_div(rows * columns, 2),), cause)
        dtypes = [torch.uint8] if state.first("nested_blocksize") else FLOAT_DTYPES
        require_shape(_ABSMAX, require(tensors, _ABSMAX, dtypes, axes=1), (blocks,), cause)
        return LayerInfo(
            replace(_NF4, group_size=math.gcd(columns, block)), (rows, columns)
        )  # no group spans two blocks

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        outline, state = self.layer_info(tensors, module or ""), _state(tensors)
        (rows, columns), stored = outline.shape, _code_bytes(tensors)
        if not torch.equal(require(tensors, _VALUES, [torch.float32], axes=1), _nf4_values(stored.device)):
            raise CheckpointError(f"{_VALUES!r} does not hold the values of NF4")
        codes = _swap_nibbles(stored)
        codes = pack(unpack(codes, 4, rows * columns).view(rows, columns), 4) if columns % 2 else codes.view(rows, -1)
        groups_a_block = (state.whole("blocksize") or 0) // (outline.scheme.group_size or 1)
        scales = _block_scales(tensors, state).repeat_interleave(groups_a_block)
        return QuantWeight(
            outline.scheme, columns, codes, scales[: rows * outline.scheme.group_count(columns)].view(rows, -1)
        )

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return scheme.code is Code.NF4 and not (scheme.activations or scheme.rotation or is_embedding)

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        return {
            "quant_method": cls.name,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": False,
            "bnb_4bit_compute_dtype": "bfloat16",
            "llm_int8_skip_modules": [*dense, *(() if any(map(HEAD.search, weights)) else ("lm_head",))],
        }

    @classmethod
    def other_readers(cls, weights: Collection[QuantWeight], fuses: bool) -> list[str]:
        return ["transformers with bitsandbytes"]

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        block, weight = weight.scheme.group_size or 0, weight.with_scales_by_row()
        is_regular = block in _BLOCK_SIZES and weight.in_features % block == 0 and weight.column_group is None
        if not (self.holds(weight.scheme, is_embedding=False) and is_regular):
            raise CheckpointError(f"a bitsandbytes file cannot hold {weight}, but only nf4 whose rows are whole blocks")
        state = {"quant_type": "nf4", "blocksize": block, "dtype": "bfloat16", "shape": weight.shape}
        return {
            "weight": _swap_nibbles(weight.codes).reshape(-1, 1),
            _ABSMAX: weight.scales.float().flatten(),
            _VALUES: _nf4_values(weight.device),
            _STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"),
        }


def _state(tensors: Mapping[str, Tensor]) -> Keys:
    stored = require(tensors, _STATE, [torch.uint8], axes=1)
    try:
        return Keys(json.loads(stored.cpu().numpy().tobytes()), repr(_STATE))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{_STATE!r} is no JSON object; the checkpoint is damaged") from error


def _code_bytes(tensors: Mapping[str, Tensor]) -> Tensor:
    """Training in shards stores the same bytes as floats."""
    stored = tensors.get("weight")
    if stored is not None and stored.dtype in FLOAT_DTYPES:
        return as_bytes(stored.flatten())
    return require(tensors, "weight", [torch.uint8]).flatten()


def _block_scales(tensors: Mapping[str, Tensor], state: Keys) -> Tensor:
    """Double quantization stores them as codes, in blocks of their own."""
    if (nested_block := state.whole("nested_blocksize")) is None:
        return tensors[_ABSMAX].float()
    fields, offset = tensors[_ABSMAX], state.first("nested_offset")
    if nested_block not in _BLOCK_SIZES or not (isinstance(offset, int | float) and abs(offset) < 1e30):
        raise CheckpointError(f"{_STATE!r} has no valid 'nested_blocksize' and 'nested_offset'")
    values, peaks = (require(tensors, name, [torch.float32], axes=1) for name in (_NESTED_VALUES, _NESTED_ABSMAX))
    require_shape(_NESTED_VALUES, values, (256,), "codes of 8 bits")
    require_shape(_NESTED_ABSMAX, peaks, (ceil_div(len(fields), nested_block),), f"{len(fields)} blocks")
    return values[fields.int()] * peaks.repeat_interleave(nested_block)[: len(fields)] + offset


def _swap_nibbles(packed: Tensor) -> Tensor:
    """bitsandbytes has the first code in the high one."""
    return packed << 4 | packed >> 4


def _nf4_values(device: torch.device) -> Tensor:
    return Code.NF4.values(torch.arange(16, device=device), torch.float32)
