"""How a weight is quantized: what its codes mean, how they are grouped, and what may happen to its input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.hadamard import base_order
from quantplug.packing import ceil_div
from quantplug.rotation import BLOCK

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
E8M0 = torch.float8_e8m0fnu  # a power of two
DEFAULT_ACTIVATION_LIMIT = 1200.0  # FBGEMM's


class Code(StrEnum):
    """What a stored field means."""

    INTEGER = "integer"  # unsigned, of 1 to 8 bits
    E4M3 = "e4m3"  # FP8
    E2M1 = "e2m1"  # FP4
    NF4 = "nf4"  # QLoRA's quantiles of the normal distribution

    def values(self, fields: Tensor, dtype: torch.dtype) -> Tensor:
        """The number that each uint8 field stands for."""
        if self in _FOUR_BIT_VALUES:
            return _four_bit_values(self, dtype, fields.device)[fields.int()]
        return (fields.view(FP8) if self is Code.E4M3 else fields).to(dtype)

    def nearest(self, values: Tensor) -> Tensor:
        """The uint8 fields of a float code that stand for about these float32 numbers."""
        if self is Code.E4M3:
            return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8)
        rising, fields = values.new_tensor(_FOUR_BIT_VALUES[self]).sort(stable=True)
        return fields.byte()[torch.bucketize(values.contiguous(), (rising[1:] + rising[:-1]) / 2)]

    @property
    def largest(self) -> float:
        """Of a float code."""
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
    """Kept, since nothing may be copied to a GPU while a graph is captured."""
    return torch.tensor(_FOUR_BIT_VALUES[code], dtype=dtype, device=device)


class ZeroPoint(StrEnum):
    SYMMETRIC = "symmetric"  # not stored: 2**(bits - 1) for integer codes, and 0 for the others
    INTEGER = "integer"  # uint8, within the range of the codes
    FLOAT = "float"  # any finite value

    @classmethod
    def stored_as(cls, dtype: torch.dtype | None) -> "ZeroPoint":
        """None stands for not stored at all."""
        return cls.SYMMETRIC if dtype is None else cls.INTEGER if dtype == torch.uint8 else cls.FLOAT


@dataclass(frozen=True)
class ActivationQuant:
    """Permission to quantize each token to FP8, under the scale `min(its largest magnitude, limit) / 448`.

    With `int8`, it is to int8 instead, under `its largest magnitude / 127`. A kernel uses the permission at the batch
    sizes where that is faster.
    """

    limit: float | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.int8 and self.limit is not None:
            raise ValueError("an activation limit is for FP8 only")
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"an activation limit is positive, not {self.limit}")


def check_activations(name: str | None) -> None:
    if name not in (None, "fp8"):
        raise CheckpointError(f"unknown activations {name!r:.80}; the only value is 'fp8'")


@dataclass(frozen=True, init=False)
class Scheme:
    """Any `code` goes with any `group_size` and any `activations`. A `group_size` of None means one scale a row.

    The arguments `fp8` and `activation_limit` spell FBGEMM's schemes: E4M3 codes with one scale a row.
    """

    bits: int
    group_size: int | None
    zero_point: ZeroPoint
    code: Code
    activations: ActivationQuant | None
    block_rows: int  # that have the same scales. A weight repeats them for each row, and a file stores them once
    int8_input: bool  # the model was trained with each token rounded to int8, so layers always do that
    rotation: int  # the order of the Hadamard blocks that the input passes first, or 0

    def __init__(
        self,
        bits: int,
        group_size: int | None = None,
        zero_point: ZeroPoint = ZeroPoint.INTEGER,
        fp8: bool | EllipsisType = ...,
        activation_limit: float | EllipsisType | None = ...,
        *,
        code: Code = Code.INTEGER,
        activations: ActivationQuant | Mapping[str, Any] | None = None,
        block_rows: int = 1,
        int8_input: bool = False,
        rotation: int = 0,
    ) -> None:
        # If given at all, the two outrank the fields, since `dataclasses.replace` passes both kinds.
        if fp8 is not ...:
            code = Code.E4M3 if fp8 else Code.INTEGER
            if fp8 and (bits, group_size, zero_point) != (8, None, ZeroPoint.SYMMETRIC):
                raise ValueError("FP8 has 8 bits, one scale a row and no zero-points")
        if activation_limit is not ...:
            activations = None if activation_limit is None else ActivationQuant(activation_limit)
            if activations and code != Code.E4M3:
                raise ValueError("an activation limit is for FP8 only; pass activations=ActivationQuant(limit)")
        if fp8 is False and activations:
            raise ValueError("an activation limit is for FP8 only; pass activation_limit=None too")
        if isinstance(activations, Mapping):  # as `dataclasses.asdict` leaves it
            activations = ActivationQuant(**activations)
        vars(self).update(bits=bits, group_size=group_size, zero_point=ZeroPoint(zero_point), code=Code(code))
        vars(self).update(activations=activations, block_rows=block_rows, int8_input=int8_input, rotation=rotation)
        if bits not in range(1, 9):
            raise ValueError(f"codes have 1 to 8 bits, not {bits}")
        if group_size is not None and group_size < 1:
            raise ValueError(f"a group size is positive or None, not {group_size}")
        if block_rows < 1 or (block_rows > 1 and not group_size):
            raise ValueError(f"a block has a positive number of rows and of columns, not {block_rows} x {group_size}")
        if rotation and (rotation < 0 or not base_order(rotation)):
            raise ValueError(f"no Hadamard matrix of order {rotation} is known")
        if code in _FLOAT_BITS and (bits, self.symmetric) != (_FLOAT_BITS[code], True):
            raise ValueError(f"{code} codes have {_FLOAT_BITS[code]} bits and no zero-points")

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scheme.__init__(self, **state)  # pickles of 0.1 hold `fp8` and `activation_limit`

    @classmethod
    def of_fp8(cls, activation_limit: float | None = DEFAULT_ACTIVATION_LIMIT) -> "Scheme":
        return cls(8, None, ZeroPoint.SYMMETRIC, True, activation_limit)

    @property
    def fp8(self) -> bool:
        return self.code is Code.E4M3

    @property
    def activation_limit(self) -> float | None:
        return self.activations.limit if self.activations else None

    @property
    def int8_activations(self) -> bool:
        return bool(self.activations and self.activations.int8)

    @property
    def fits_int8_gemm(self) -> bool:
        """Whether integer tensor cores can add up a whole row, from codes that each lie within a byte."""
        return self.code is Code.INTEGER and self.symmetric and not self.group_size and 8 % self.bits == 0

    @property
    def symmetric(self) -> bool:
        return self.zero_point is ZeroPoint.SYMMETRIC

    @property
    def middle_code(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def largest_code(self) -> int:
        return (1 << self.bits) - 1

    def with_activations(self, name: str | None) -> "Scheme":
        """With "fp8", kernels may quantize the input, if they may not yet. None changes nothing."""
        check_activations(name)
        return replace(self, activations=ActivationQuant()) if name and not self.activations else self

    def unrotated(self) -> "Scheme":
        return replace(self, rotation=0)

    def group_count(self, columns: int) -> int:
        return ceil_div(columns, self.group_size or columns)

    def consecutive_groups(self, columns: int, device: torch.device) -> Tensor:
        """The group of each column, when groups are runs of `group_size` columns."""
        return torch.arange(columns, dtype=torch.int32, device=device) // (self.group_size or columns)

    def __str__(self) -> str:
        if self.rotation:
            name, space, remarks = str(self.unrotated()).partition(" ")
            rotation = "+rotate" if self.rotation == BLOCK else f" (rotated in blocks of {self.rotation})"
            return name + rotation + space + remarks
        group = f"-g{self.group_size}" if self.group_size else ""
        group = f"-{self.block_rows}x{self.group_size}" if self.block_rows > 1 else group
        if self.code is Code.INTEGER:
            name = f"int{self.bits}{group}{'-sym' * self.symmetric}"
        else:
            names = (name for name, named in FLOAT_SCHEMES.items() if named == replace(self, activations=None))
            name = next(names, ("fp8" if self.fp8 else self.code) + group)
        activations = "-weight-only" * (not self.activations) if self.fp8 else "-a8" * bool(self.activations)
        if self.int8_activations:
            activations = " (int8 activations)" * (not self.int8_input)
        zeros = " (float zero-points)" * (self.zero_point is ZeroPoint.FLOAT)
        return f"{name}{activations}{zeros}{' (int8 input)' * self.int8_input}"


NVFP4 = Scheme(4, 16, ZeroPoint.SYMMETRIC, code=Code.E2M1)  # E4M3 scales, under one float32 scale
MXFP4 = Scheme(4, 32, ZeroPoint.SYMMETRIC, code=Code.E2M1)  # E8M0 scales
FLOAT_SCHEMES = {
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "nf4": Scheme(4, 64, ZeroPoint.SYMMETRIC, code=Code.NF4),
    "fp8-block": Scheme(8, 128, ZeroPoint.SYMMETRIC, code=Code.E4M3, block_rows=128),
}
