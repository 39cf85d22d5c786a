"""bitsandbytes' NF4 files, as transformers writes them. The matrix is flattened, and its blocks may span two rows."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, LayerInfo, StoredTensor, require, require_shape, skip_list
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings
from quantplug.formats.readers import TransformersOutline
from quantplug.packing import as_bytes, ceil_div, pack, unpack
from quantplug.scheme import FLOAT_DTYPES, FLOAT_SCHEMES, Code, Scheme
from quantplug.weight import QuantWeight

_NF4 = FLOAT_SCHEMES["nf4"]
_BLOCK_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
_ABSMAX = "weight.absmax"
_VALUES = "weight.quant_map"
_STATE = "weight.quant_state.bitsandbytes__nf4"
_NESTED_ABSMAX = "weight.nested_absmax"
_NESTED_VALUES = "weight.nested_quant_map"
_TABLES = (_ABSMAX, _VALUES, _STATE, _NESTED_ABSMAX, _NESTED_VALUES)


class BitsAndBytesFormat(Format):
    """Reads NF4 with or without double quantization, and writes it without."""

    name = "bitsandbytes"
    transformers_name = "bitsandbytes_4bit"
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
            raise config.unsupported("load_in_4bit", "quantplug reads bitsandbytes' NF4 files, and not LLM.int8")
        if config.text("bnb_4bit_quant_type") != "nf4":
            raise config.unsupported("bnb_4bit_quant_type", "quantplug reads only nf4")
        skipped = config.names("llm_int8_skip_modules") or ()
        return cls(CheckpointConfig(cls.name, cls.name, LayerSettings(_NF4), skipped=skipped))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return tuple(StoredTensor(name, torch.uint8, output_axis=None) for name in ("weight", *_TABLES))

    def split_key(self, key: str) -> tuple[str, str]:
        for name in _TABLES:  # these names have dots in them
            if key.endswith(f".{name}"):
                return key.removesuffix(f".{name}"), name
        return super().split_key(key)

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        state = _state(tensors)
        rows, columns = state.sizes("shape") or (0, 0)
        block_size = state.whole("blocksize")
        if block_size not in _BLOCK_SIZES or not rows:
            raise CheckpointError(f"{_STATE!r} has no valid 'shape' and 'blocksize'; the checkpoint is damaged")
        cause = f"the shape {[rows, columns]} in {_STATE!r}"
        require_shape("weight", _code_bytes(tensors), (ceil_div(rows * columns, 2),), cause)
        dtypes = [torch.uint8] if state.first("nested_blocksize") else FLOAT_DTYPES
        require_shape(
            _ABSMAX, require(tensors, _ABSMAX, dtypes, axes=1), (ceil_div(rows * columns, block_size),), cause
        )
        for name in (_VALUES, _NESTED_ABSMAX, _NESTED_VALUES) if state.first("nested_blocksize") else (_VALUES,):
            require(tensors, name, [torch.float32], axes=1)
        group_size = math.gcd(columns, block_size)  # so that no group spans two blocks or two rows
        return LayerInfo(replace(_NF4, group_size=group_size), (rows, columns))

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        info = self.layer_info(tensors, module or "")
        rows, columns = info.shape
        state = _state(tensors)
        stored = _code_bytes(tensors)
        if not torch.equal(require(tensors, _VALUES, [torch.float32], axes=1), _nf4_values(stored.device)):
            raise CheckpointError(f"{_VALUES!r} does not hold the values of NF4")
        codes = _swap_nibbles(stored)
        if columns % 2:  # every other row starts in the middle of a byte
            codes = pack(unpack(codes, 4, rows * columns).view(rows, columns), 4)
        groups_per_block = (state.whole("blocksize") or 0) // (info.scheme.group_size or 1)
        scales = _block_scales(tensors, state).repeat_interleave(groups_per_block)
        scales = scales[: rows * info.scheme.group_count(columns)]
        return QuantWeight(info.scheme, columns, codes.view(rows, -1), scales.view(rows, -1))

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
            "llm_int8_skip_modules": skip_list(weights, dense),
        }

    @classmethod
    def transformers_reader(cls, model: TransformersOutline) -> str | None:
        return None if model.expert_schemes else "transformers with bitsandbytes"

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        weight = weight.with_scales_by_row()
        block = weight.scheme.group_size or 0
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
    """Parse the layer's `quant_state`, which is JSON in a tensor of bytes."""
    stored = require(tensors, _STATE, [torch.uint8], axes=1)
    try:
        return Keys(json.loads(stored.cpu().numpy().tobytes()), repr(_STATE))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{_STATE!r} is not a JSON object; the checkpoint is damaged") from error


def _code_bytes(tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the packed codes as flat bytes. Sharded training stores the same bytes in a float tensor."""
    stored = tensors.get("weight")
    if stored is not None and stored.dtype in FLOAT_DTYPES:
        return as_bytes(stored.flatten())
    return require(tensors, "weight", [torch.uint8]).flatten()


def _block_scales(tensors: Mapping[str, Tensor], state: Keys) -> Tensor:
    """Return each block's scale in float32. Double quantization stores these as 8-bit codes, in nested blocks."""
    nested_block = state.whole("nested_blocksize")
    if nested_block is None:
        return tensors[_ABSMAX].float()
    fields = tensors[_ABSMAX]
    offset = state.first("nested_offset")
    if nested_block not in _BLOCK_SIZES or not (isinstance(offset, int | float) and abs(offset) < 1e30):
        raise CheckpointError(f"{_STATE!r} has no valid 'nested_blocksize' and 'nested_offset'")
    values = require(tensors, _NESTED_VALUES, [torch.float32], axes=1)
    peaks = require(tensors, _NESTED_ABSMAX, [torch.float32], axes=1)
    require_shape(_NESTED_VALUES, values, (256,), "codes of 8 bits")
    require_shape(_NESTED_ABSMAX, peaks, (ceil_div(len(fields), nested_block),), f"{len(fields)} blocks")
    return values[fields.int()] * peaks.repeat_interleave(nested_block)[: len(fields)] + offset


def _swap_nibbles(packed: Tensor) -> Tensor:
    """Swap the halves of each byte. bitsandbytes has the first code in the high half, and we have it in the low."""
    return packed << 4 | packed >> 4


def _nf4_values(device: torch.device) -> Tensor:
    """Return the 16 values of NF4 in float32, by code."""
    return Code.NF4.values(torch.arange(16, device=device), torch.float32)
