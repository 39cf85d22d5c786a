"""How a weight is quantized: what its codes mean, how they are grouped, and what may happen to its input."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import OptionError
from quantplug.hadamard import base_order
from quantplug.packing import ceil_div
from quantplug.rotation import BLOCK

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
E8M0 = torch.float8_e8m0fnu  # a power of two
DEFAULT_ACTIVATION_LIMIT = 1200.0  # FBGEMM's default `activation_scale_ub`


class Code(StrEnum):
    """The number format of a weight's stored low-bit values."""

    INTEGER = "integer"  # unsigned, of 1 to 8 bits
    E4M3 = "e4m3"  # FP8
    E2M1 = "e2m1"  # FP4
    NF4 = "nf4"  # QLoRA's quantiles of the normal distribution

    def values(self, fields: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the number that each uint8 bit pattern in `fields` stands for."""
        if self in _FOUR_BIT_VALUES:
            return _four_bit_values(self, dtype, fields.device)[fields.int()]
        return (fields.view(FP8) if self is Code.E4M3 else fields).to(dtype)

    def nearest(self, values: Tensor) -> Tensor:
        """Round float32 numbers to the nearest values of this float code, and return their uint8 bit patterns."""
        if self is Code.E4M3:
            return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
        levels, fields = values.new_tensor(_FOUR_BIT_VALUES[self]).sort(stable=True)
        midpoints = (levels[1:] + levels[:-1]) / 2
        return fields.byte()[torch.bucketize(values.contiguous(), midpoints)]

    @property
    def largest(self) -> float:
        """Return the largest value of this float code."""
        return FP8_MAX if self is Code.E4M3 else max(_FOUR_BIT_VALUES[self])


_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FOUR_BIT_VALUES = {
    Code.E2M1: (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES)),
    Code.NF4: (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}
_FLOAT_BITS = {Code.E4M3: 8, Code.E2M1: 4, Code.NF4: 4}


@cache
def _four_bit_values(code: Code, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a code's 16 values. They are cached, because nothing may be copied to a GPU during a graph capture."""
    return torch.tensor(_FOUR_BIT_VALUES[code], dtype=dtype, device=device)


class ZeroPoint(StrEnum):
    """The kind of zero-point that is subtracted from a code before it is scaled."""

    SYMMETRIC = "symmetric"  # not stored: 2**(bits - 1) for integer codes, and 0 for the others
    INTEGER = "integer"  # uint8, within the range of the codes
    FLOAT = "float"  # any finite value

    @classmethod
    def stored_as(cls, dtype: torch.dtype | None) -> "ZeroPoint":
        """Return the kind of the zero-points that are stored in `dtype`. None means that none are stored."""
        if dtype is None:
            return cls.SYMMETRIC
        return cls.INTEGER if dtype == torch.uint8 else cls.FLOAT


@dataclass(frozen=True)
class ActivationQuant:
    """Permission to quantize each token to FP8, under the scale `min(its largest magnitude, limit) / 448`.

    With `int8`, a token is quantized to int8 instead, under the scale `its largest magnitude / 127`. A kernel uses the
    permission only at the batch sizes where quantizing is faster.
    """

    limit: float | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.int8 and self.limit is not None:
            raise ValueError("an activation limit is for FP8 only")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"an activation limit must be positive, not {self.limit}")


def check_activations(name: str | None) -> None:
    """Raise OptionError unless `name` is a valid value of the `activations` argument."""
    if name not in (None, "fp8"):
        raise OptionError(f"unknown activations {name!r:.80}; the only value is 'fp8'")


@dataclass(frozen=True)
class Scheme:
    """How one weight is quantized.

    Any `code` goes with any `group_size` and any `activations`. A `group_size` of None means one scale for each row.
    """

    bits: int
    group_size: int | None = None
    zero_point: ZeroPoint = ZeroPoint.INTEGER
    _: KW_ONLY
    code: Code = Code.INTEGER
    activations: ActivationQuant | None = None
    block_rows: int = 1  # this many rows share their scales, which a weight repeats and a file stores once
    int8_input: bool = False  # the model was trained with each token rounded to int8, so layers always round it
    rotation: int = 0  # the order of the Hadamard blocks that the input passes first, or 0

    def __post_init__(self) -> None:
        # Both enums may be given as their strings.
        object.__setattr__(self, "zero_point", ZeroPoint(self.zero_point))
        object.__setattr__(self, "code", Code(self.code))
        if self.bits not in range(1, 9):
            raise ValueError(f"codes have 1 to 8 bits, not {self.bits}")
        if self.group_size is not None and self.group_size < 1:
            raise ValueError(f"a group size is positive or None, not {self.group_size}")
        if self.block_rows < 1 or (self.block_rows > 1 and not self.group_size):
            raise ValueError(
                f"a block has a positive number of rows and of columns, not {self.block_rows} x {self.group_size}"
            )
        if self.rotation and (self.rotation < 0 or not base_order(self.rotation)):
            raise ValueError(f"no Hadamard matrix of order {self.rotation} is known")
        if self.code in _FLOAT_BITS and (self.bits != _FLOAT_BITS[self.code] or not self.symmetric):
            raise ValueError(f"{self.code} codes have {_FLOAT_BITS[self.code]} bits and no zero-points")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Scheme.from_stored(state)))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Scheme":
        """Build a scheme from its fields as a pickle holds them, or as JSON does after `dataclasses.asdict`.

        Version 1 state dicts and the pickles of release 0.1 have the keys `fp8` and `activation_limit` in place of
        `code` and `activations`.
        """
        fields = {**stored}
        if isinstance(fields.get("activations"), Mapping):
            fields["activations"] = ActivationQuant(**fields["activations"])
        is_fp8 = fields.pop("fp8", False)
        limit = fields.pop("activation_limit", None)
        scheme = cls(**fields)
        if is_fp8:
            if scheme != cls(8, None, ZeroPoint.SYMMETRIC):
                raise ValueError("FP8 has 8 bits, one scale a row and no zero-points")
            return cls.of_fp8(limit)
        if limit is not None:
            raise ValueError("an activation limit is for FP8 only")
        return scheme

    @classmethod
    def of_fp8(cls, activation_limit: float | None = DEFAULT_ACTIVATION_LIMIT) -> "Scheme":
        """Return FBGEMM's scheme: E4M3 codes with one scale for each row, and FP8 activations.

        With a limit of None, the activations are not quantized.
        """
        activations = None if activation_limit is None else ActivationQuant(activation_limit)
        return cls(8, None, ZeroPoint.SYMMETRIC, code=Code.E4M3, activations=activations)

    @property
    def fp8(self) -> bool:
        """Return whether the weight's codes are FP8. This says nothing of the activations."""
        return self.code is Code.E4M3

    @property
    def activation_limit(self) -> float | None:
        """Return the cap on a token's magnitude in its FP8 scale, or None if there is no cap."""
        return self.activations.limit if self.activations else None

    @property
    def int8_activations(self) -> bool:
        """Return whether kernels may quantize the activations to int8."""
        return bool(self.activations and self.activations.int8)

    @property
    def fits_int8_gemm(self) -> bool:
        """Return whether int8 tensor cores can sum a whole row: it has one scale, and no code straddles two bytes."""
        return self.code is Code.INTEGER and self.symmetric and not self.group_size and 8 % self.bits == 0

    @property
    def symmetric(self) -> bool:
        """Return whether the scheme stores no zero-points."""
        return self.zero_point is ZeroPoint.SYMMETRIC

    @property
    def middle_code(self) -> int:
        """Return the integer code that stands for 0 in a symmetric scheme."""
        return 1 << (self.bits - 1)

    @property
    def largest_code(self) -> int:
        """Return the largest integer code."""
        return (1 << self.bits) - 1

    def with_activations(self, name: str | None) -> "Scheme":
        """Return this scheme with FP8 activations permitted, if `name` is "fp8".

        None changes nothing, and a scheme that already permits quantized activations keeps its setting. Raise if the
        name is not valid.
        """
        check_activations(name)
        return replace(self, activations=ActivationQuant()) if name and not self.activations else self

    def unrotated(self) -> "Scheme":
        """Return this scheme without its rotation."""
        return replace(self, rotation=0)

    def group_count(self, columns: int) -> int:
        """Return the number of groups in a row of `columns` columns. The last group may be short."""
        return ceil_div(columns, self.group_size or columns)

    def consecutive_groups(self, columns: int, device: torch.device) -> Tensor:
        """Return each column's group as int32, for groups that are runs of `group_size` columns."""
        return torch.arange(columns, dtype=torch.int32, device=device) // (self.group_size or columns)

    def __str__(self) -> str:
        """Spell the scheme as a recipe, with remarks in brackets for what no recipe can say."""
        text = self._weight_name()
        if self.fp8 and not self.activations:
            text += "-weight-only"
        elif not self.fp8 and self.activations and not self.int8_activations:
            text += "-a8"
        if self.rotation == BLOCK:
            text += "+rotate"
        elif self.rotation:
            text += f" (rotated in blocks of {self.rotation})"
        if self.int8_activations and not self.int8_input:
            text += " (int8 activations)"
        if self.zero_point is ZeroPoint.FLOAT:
            text += " (float zero-points)"
        if self.int8_input:
            text += " (int8 input)"
        return text

    def _weight_name(self) -> str:
        """Return the part of a recipe that names the codes and their groups, such as `int4-g128-sym` or `nvfp4`."""
        if self.block_rows > 1:
            group = f"-{self.block_rows}x{self.group_size}"
        else:
            group = f"-g{self.group_size}" if self.group_size else ""
        if self.code is Code.INTEGER:
            symmetry = "-sym" if self.symmetric else ""
            return f"int{self.bits}{group}{symmetry}"
        weight_only = replace(self, activations=None, rotation=0)
        for name, scheme in FLOAT_SCHEMES.items():
            if scheme == weight_only:
                return name
        return ("fp8" if self.fp8 else self.code) + group


NVFP4 = Scheme(4, 16, ZeroPoint.SYMMETRIC, code=Code.E2M1)  # E4M3 scales, under one float32 scale
MXFP4 = Scheme(4, 32, ZeroPoint.SYMMETRIC, code=Code.E2M1)  # E8M0 scales
FLOAT_SCHEMES = {
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "nf4": Scheme(4, 64, ZeroPoint.SYMMETRIC, code=Code.NF4),
    "fp8-block": Scheme(8, 128, ZeroPoint.SYMMETRIC, code=Code.E4M3, block_rows=128),
}


def is_code_dtype(dtype: torch.dtype) -> bool:
    """Return whether no dense weight has this dtype."""
    return dtype.itemsize == 1 or not dtype.is_floating_point
