"""Layers that are plain codes beside their scales. One file may mix schemes, and a layer's dtypes tell its own."""

from collections.abc import Collection, Container, Mapping, Sequence

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, StoredTensor, read_with_first_that_fits, require, require_present
from quantplug.formats.floats import by_row, decode_fp4, decode_fp8, fp8_scheme, scalar
from quantplug.scheme import FLOAT_DTYPES, FP8, NVFP4, Code, Scheme
from quantplug.weight import QuantWeight

MXFP8 = fp8_scheme((1, 32), activations=False)
USUAL_BLOCK = (128, 128)  # of FP8, where a config gives no size

_CODES = ("weight", "weight_packed")
_SCALES = ("weight_scale", "weight_scale_inv", "scale")  # weights are multiplied by each, despite the second's name
_GLOBAL_FACTOR = "weight_scale_2"
_GLOBAL_DIVISOR = "weight_global_scale"
_GLOBAL_SCALES = (_GLOBAL_FACTOR, _GLOBAL_DIVISOR)  # NVFP4 has one of them
_CODE_DTYPES = {Code.E4M3: (FP8,), Code.E2M1: (torch.uint8, torch.int8), Code.INTEGER: (torch.int8,)}
_SIGN_BITS = {8: 0x80, 4: 0x88}  # in a byte of two's complement integers, by their width


class ScaledFormat(Format):
    """The base of the formats that store such layers. Each subclass reads its config, and names the schemes."""

    marker_name = "weight_scale"
    other_markers: tuple[str, ...] = ("weight_scale_inv",)
    unused_names: tuple[str, ...] = ("input_scale", "input_global_scale", "activation_scale", "output_scale")
    stock_vllm_fault = None

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return scaled_tensors(self.config.schemes)

    def is_complete(self, names: Collection[str]) -> bool:
        return has_all_scaled_tensors(names, self.config.schemes)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        return decode_scaled(tensors, self.config.schemes_for(module))


def scaled_tensors(schemes: Collection[Scheme]) -> tuple[StoredTensor, ...]:
    """Return the tensors that a layer may have in a file with these schemes."""
    codes = [StoredTensor("weight", FP8, output_axis=0)]
    scales = ["weight_scale", "weight_scale_inv"]
    if any(scheme.code is Code.E2M1 for scheme in schemes):
        codes.append(StoredTensor("weight_packed", torch.uint8, output_axis=0))
    if NVFP4 in schemes:
        scales += _GLOBAL_SCALES
    return *codes, *(StoredTensor(name, torch.float32, output_axis=None) for name in scales)


def has_all_scaled_tensors(names: Container[str], schemes: Collection[Scheme]) -> bool:
    """Return whether no more of a layer's tensors can come. By its names, an FP8 layer may be unfinished NVFP4."""
    needed = [_CODES, _SCALES, _GLOBAL_SCALES] if NVFP4 in schemes else [_CODES, _SCALES]
    return all(any(name in names for name in synonyms) for synonyms in needed)


def decode_scaled(tensors: Mapping[str, Tensor], schemes: Sequence[Scheme]) -> QuantWeight:
    """Decode a layer under the first of these schemes that its dtypes and shapes fit, and refuse it if none does."""
    dtype = require_present(tensors, _name_among(_CODES, tensors)).dtype
    with_that_dtype = [scheme for scheme in schemes if dtype in _CODE_DTYPES[scheme.code]]
    return read_with_first_that_fits(_decode, tensors, with_that_dtype or schemes[:1])


def _decode(tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantWeight:
    """Decode a layer under one scheme, and refuse tensors that do not fit it."""
    code_name = _name_among(_CODES, tensors)
    scale_name = _name_among(_SCALES, tensors)
    global_name = _name_among(_GLOBAL_SCALES, tensors)
    if global_name in tensors and scheme != NVFP4:
        raise CheckpointError(f"{global_name!r} is the global scale of NVFP4, but this layer is {scheme}")
    if scheme.fp8:
        scales = _as_block_grid(require_present(tensors, scale_name))
        return decode_fp8({**tensors, scale_name: scales}, scale_name, scheme)
    codes = require(tensors, code_name, _CODE_DTYPES[scheme.code]).view(torch.uint8)
    if scheme.code is Code.INTEGER:
        columns = codes.shape[1] * 8 // scheme.bits
        scales = by_row(scale_name, require(tensors, scale_name, FLOAT_DTYPES, None), scheme, len(codes), columns)
        # Flipping its sign bit adds `2**(bits - 1)` to an integer, which gives our code.
        return QuantWeight(scheme, columns, codes ^ _SIGN_BITS[scheme.bits], scales)
    global_scale = scalar(tensors, global_name, divides=global_name == _GLOBAL_DIVISOR) if scheme == NVFP4 else None
    return decode_fp4({**tensors, code_name: codes}, code_name, scale_name, scheme, global_scale)


def _name_among(synonyms: Sequence[str], tensors: Container[str]) -> str:
    """Return the name that a layer has for one tensor, or the first if it has none. Refuse a layer that has two."""
    found = [name for name in synonyms if name in tensors]
    if len(found) > 1:
        raise CheckpointError(f"the layer has both {found[0]!r} and {found[1]!r}, which are names for one tensor")
    return found[0] if found else synonyms[0]


def _as_block_grid(scales: Tensor) -> Tensor:
    """Return ModelOpt's `[row blocks, 1, column blocks, 1]` scales as a matrix, and any others as they are."""
    has_block_axes = scales.dim() == 4 and scales.shape[1] == scales.shape[3] == 1
    return scales[:, 0, :, 0] if has_block_axes else scales
