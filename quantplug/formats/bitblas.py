"""BitBLAS files, as GPTQModel and the AutoGPTQ fork write them."""

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import LayerInfo, StoredTensor, is_plain_integer, require
from quantplug.formats.config import Keys
from quantplug.formats.gptq_config import GPTQFamily, GPTQSettings, method_and_layout, whole_zeros
from quantplug.logs import warn_once
from quantplug.packing import as_bytes, ceil_div, deinterleave, interleave, pack, unpack
from quantplug.scheme import FLOAT_DTYPES, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

BITS = (1, 2, 4, 8)

_BYTES = (torch.int8, torch.uint8)
_ZERO_NAMES = ("zeros", "qzeros")  # GPTQModel writes the first before version 5, and the second since


class BitBLASFormat(GPTQFamily):
    """Reads and writes codes that are packed into bytes along the inputs, under GPTQ's config."""

    name = "bitblas"
    widths = (2, 4, 8)
    stock_vllm_fault = "stock vLLM would not see that it is packed for BitBLAS"

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        return cls.name if method_and_layout(config)[1] == cls.name else None

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        if self.config.zeros_mode in ("original", "rescale"):
            zeros = [StoredTensor(name, torch.float16, output_axis=0) for name in _ZERO_NAMES]
        else:
            zeros = [StoredTensor(name, torch.int8, output_axis=1) for name in _ZERO_NAMES]
        return (
            StoredTensor("qweight", torch.int8, output_axis=0),
            StoredTensor("scales", torch.float16, output_axis=0),
            *zeros,
        )

    def is_complete(self, names: Collection[str]) -> bool:
        return "qweight" in names and "scales" in names and any(name in names for name in _ZERO_NAMES)

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        settings, codes, scales, _ = self._checked_tensors(tensors, module)
        self._is_interleaved(settings.bits, scales.dtype)  # refuses a layer whose order is unknown
        columns = codes.shape[1] * 8 // settings.bits
        return LayerInfo(settings.scheme_expected(columns // scales.shape[1], columns), (len(codes), columns))

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        settings, codes, scales, zeros = self._checked_tensors(tensors, module)
        bits = settings.bits
        columns = codes.shape[1] * 8 // bits
        if self._is_interleaved(bits, scales.dtype):
            if columns % 8:
                raise CheckpointError(f"interleaved codes come in runs of 8, so {columns} columns cannot be right")
            codes = deinterleave(codes, bits)

        if zeros is not None and not zeros.is_floating_point():
            zeros = unpack(as_bytes(zeros), bits, len(codes)).T
        elif zeros is not None and self.config.zeros_mode == "rescale":
            codes, scales, zeros = _from_rescale(codes, scales, zeros, settings.scheme)
        elif zeros is not None:
            zeros = self._from_original(zeros, settings.scheme)
        zeros = _unless_symmetric(zeros, settings)
        if bits == 8 and zeros is None:
            warn_once(
                logger,
                "Reading symmetric 8-bit BitBLAS codes as offset by 128, as GPTQModel writes them, not as signed.",
            )
        group_size = columns // scales.shape[1]
        return QuantWeight(settings.scheme_found(group_size, columns, zeros), columns, codes, scales, zeros)

    def encode(self, weight: QuantWeight) -> dict[str, Tensor]:
        weight = weight.with_scales_by_row()
        zeros = whole_zeros(weight, "BitBLAS")
        rows, columns = weight.shape
        bits = weight.scheme.bits
        group_size = weight.scheme.group_size
        if weight.column_group is not None or columns % (group_size or columns):
            raise CheckpointError(
                f"a BitBLAS file needs whole, consecutive groups, and {columns} columns in groups of {group_size} "
                "are not; choose another group size, or save as gptq"
            )
        if rows % 16 or columns % 16:
            raise CheckpointError(f"a BitBLAS file needs multiples of 16, not {rows} x {columns}; save as gptq")
        if self.config.zeros_mode not in (None, "quantized"):
            raise CheckpointError(f"quantplug writes zeros_mode 'quantized' only, not {self.config.zeros_mode!r}")
        interleaved = self._is_interleaved(bits, weight.scales.dtype)
        codes = interleave(weight.codes, bits) if interleaved else weight.codes
        return {
            "qweight": codes.contiguous().view(torch.int8),
            "scales": weight.scales.contiguous(),
            "zeros": pack(zeros.T, bits).view(torch.int8),
        }

    @classmethod
    def holds(cls, scheme: Scheme, is_embedding: bool) -> bool:
        return is_plain_integer(scheme) and scheme.zero_point is not ZeroPoint.FLOAT and scheme.bits in cls.widths

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """Return GPTQ's config plus `zeros_mode` and `interleaved`, so that no stale side file can supply these."""
        dtypes = {weight.scales.dtype for weight in weights.values()}
        order = {} if torch.float32 in dtypes else {"interleaved": torch.float16 in dtypes}
        return super().describe(weights, dense) | {"zeros_mode": "quantized", **order}

    def _checked_tensors(
        self, tensors: Mapping[str, Tensor], module: str | None
    ) -> tuple[GPTQSettings, Tensor, Tensor, Tensor | None]:
        """Return the settings that fit the tensors, and the codes, scales and zero-points as they are stored.

        Raise if no settings fit, or if the tensors are tiled or are GPTQ's.
        """
        if "qweight" in tensors and tensors["qweight"].dim() == 4:
            raise CheckpointError(
                "'qweight' is tiled (BitBLAS's propagate_b), and nothing records in which order; "
                "save the model again without it"
            )
        if "g_idx" in tensors:
            raise CheckpointError("the config says BitBLAS, but 'g_idx' is a GPTQ tensor; correct 'checkpoint_format'")
        codes = as_bytes(require(tensors, "qweight", _BYTES))
        scales = require(tensors, "scales", FLOAT_DTYPES)
        zeros = self._stored_zeros(tensors)
        candidates = self.config.candidates_for(module)
        settings = next((each for each in candidates if _shapes_agree(each, codes, scales, zeros)), None)
        if settings is None:
            raise candidates[0].contradiction(tensors)
        # If the config does not say, an empty tensor of zero-points shows that the writer meant to store none.
        symmetric = self.is_complete(tensors) if settings.symmetric is None else settings.symmetric
        if zeros is None and not symmetric:
            raise CheckpointError("tensor 'zeros' is missing, and the config does not say that the layer is symmetric")
        return settings, codes, scales, zeros

    def _is_interleaved(self, bits: int, scale_dtype: torch.dtype) -> bool:
        """Return whether the codes are interleaved. Refuse a width or an order that cannot be read.

        Only the float16 operator interleaves. Unless the config says, the scales' dtype tells which operator it was.
        """
        if bits not in BITS:
            raise CheckpointError(f"a BitBLAS file has 1, 2, 4 or 8 bits, not {bits}; GPTQ files hold the others")
        if bits == 8:
            return False
        if self.config.interleaved is None and scale_dtype == torch.float32:
            raise CheckpointError(
                "float32 scales do not tell the order of BitBLAS codes; set 'interleaved' in the config: "
                "true if the file was made in float16, false if in bfloat16"
            )
        interleaved = scale_dtype == torch.float16 if self.config.interleaved is None else self.config.interleaved
        if interleaved and bits == 1:
            raise CheckpointError("BitBLAS's float16 packing of 1-bit codes destroys some of them; use 2 bits or more")
        return interleaved

    def _stored_zeros(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """Return the zero-points as they are stored, or None if their tensor is absent or empty.

        Raise if their dtype contradicts `zeros_mode`.
        """
        name = next((name for name in _ZERO_NAMES if name in tensors and tensors[name].numel()), None)
        if name is None:
            return None
        mode = self.config.zeros_mode
        if mode is None:
            return require(tensors, name, _BYTES + FLOAT_DTYPES)
        dtypes = _BYTES if mode == "quantized" else FLOAT_DTYPES
        if tensors[name].dtype not in dtypes:
            raise CheckpointError(f"{name!r} is {tensors[name].dtype}, which contradicts zeros_mode {mode!r}")
        return require(tensors, name, dtypes)

    def _from_original(self, zeros: Tensor, scheme: Scheme) -> Tensor:
        """Return float zero-points of the mode `original`, as uint8 if they are all valid codes.

        Raise if the file leaves their mode in doubt.
        """
        whole = bool(((zeros == zeros.round()) & (zeros >= 0) & (zeros <= scheme.largest_code + 1)).all())
        if not whole and self.config.zeros_mode is None:
            raise CheckpointError(
                "the file does not tell what its float zero-points mean; set 'zeros_mode' in the config to "
                "'original' for scale * (code - zero), or to 'rescale' for scale * code - zero"
            )
        return zeros.to(torch.uint8) if whole and zeros.max() <= scheme.largest_code else zeros


def _shapes_agree(settings: GPTQSettings, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> bool:
    """Return whether the tensors' shapes fit the width and the group size of these settings."""
    rows, groups = scales.shape
    columns = codes.shape[1] * 8 // settings.bits
    group_size = min(settings.stored_group_size(columns // groups, columns), columns)
    if len(codes) != rows or groups * group_size != columns:
        return False
    if zeros is None:
        return True
    packed_shape = groups, ceil_div(rows * settings.bits, 8)
    return zeros.shape == (scales.shape if zeros.is_floating_point() else packed_shape)


def _from_rescale(codes: Tensor, scales: Tensor, offsets: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
    """Convert `scale * code - offset` to `(code - zero) * scale`, and return the codes, scales and zero-points.

    The zero-point is `offset / scale`. A group with a scale of 0 is the constant `-offset`, so it gets new codes.
    """
    constant = (scales == 0) & (offsets != 0)
    if constant.any():
        values = unpack(codes, scheme.bits, codes.shape[1] * 8 // scheme.bits).unflatten(1, (scales.shape[1], -1))
        codes = pack(values.masked_fill(constant[..., None], 0).flatten(1), scheme.bits)
        scales = torch.where(constant, offsets.to(scales.dtype), scales)
    return codes, scales, (offsets.float() / scales.float()).masked_fill(scales == 0, scheme.middle_code)


def _unless_symmetric(zeros: Tensor | None, settings: GPTQSettings) -> Tensor | None:
    """Return the zero-points, or None if they are all the middle code and the config allows a symmetric layer.

    Raise if the config says symmetric and they are not.
    """
    if zeros is None or settings.symmetric is False:
        return zeros
    if (zeros == settings.scheme.middle_code).all():
        return None
    if settings.symmetric:
        raise CheckpointError(
            f"the config says symmetric, but the zero-points are not all {settings.scheme.middle_code}; correct 'sym'"
        )
    return zeros
