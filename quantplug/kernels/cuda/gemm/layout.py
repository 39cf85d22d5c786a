"""The one weight layout that all CUDA kernels read; `csrc/layout.cuh` is its other half.

The matrix is cut into tiles of 16 rows by one step of 128 columns, stored `[step][row tile]`. Any run of rows
is then one contiguous copy a step, whatever a kernel's block height.

Within a tile, lane `4g + t` holds the codes that `mma` and `wgmma` expect in its A registers, for each of the
8 fragments of 16 columns in turn:

                 columns 2t, 2t+1    columns 2t+8, 2t+9
    row g           register 0           register 2
    row g + 8       register 1           register 3

The columns keep their natural order, since `wgmma` reads `x` straight from shared memory. A lane's even
columns form one low-first bit string in the low halves of its `2 * bits` words, and its odd columns another in
the high halves, so one shift and one mask bring out a register's two codes. No width wastes a bit.

Scales are stored in the same tile order. Each granule has a record of 16 scales, then 16 zero-points if there
are any, with rows `g` and `g + 8` side by side.

E2M1 and NF4 codes then have the bits of each word rearranged, for the fewest instructions in csrc/float_codes.cuh.

FP8 differs, because large batches go to a library GEMM. Its codes stay in rows, padded to whole tiles, and scales by
row are a plain vector. Only each 16 columns are reordered, so that a lane's four codes are one word: 0 1 8 9 2 3 10...

For FP8 activations, other weights are rounded to E4M3 as they are unpacked, under one more scale a row.

A stack of experts is stored as one tall matrix.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.kernels.base import Prepared, Spec
from quantplug.kernels.cuda.gemm.columns import (
    GRANULE_WIDTHS,
    PADDING,
    STEP_COLUMNS,
    ColumnPlan,
    granule_starts,
    plan_columns,
)
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES, PTX_TYPES
from quantplug.packing import as_bytes, as_words, ceil_div, pack, round_up, row_chunks, unpack
from quantplug.scheme import FP8, FP8_MAX, Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight, as_movable, joined_if_alike, unless_consecutive

TILE_ROWS = 16

# An E2M1 code's three magnitude bits and its sign go to these bits of a half word, for each of the four registers.
_E2M1_MAGNITUDE_BITS = (6, 3, 0, 9)
_E2M1_SIGN_BITS = (15, 12, 14, 13)

# Entry `16 * parity + 4 * register + bit` of an order is the position that this bit of a packed word moves to.
_BITS_OF_WORD = list(product(range(2), range(4), range(4)))
_WORD_ORDERS = {
    Code.E2M1: [
        16 * parity + (_E2M1_SIGN_BITS[register] if bit == 3 else _E2M1_MAGNITUDE_BITS[register] + bit)
        for parity, register, bit in _BITS_OF_WORD
    ],
    Code.NF4: [8 * register + 4 * parity + bit for parity, register, bit in _BITS_OF_WORD],
}


@dataclass(frozen=True)
class Encoding:
    """What a GEMM kernel is compiled for: everything about a packed weight and its input, except their sizes."""

    bits: int
    granule: int
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None
    activation_dtype: torch.dtype
    code: Code = Code.INTEGER
    stacked: bool = False  # whether the weight is a stack of experts
    quantized_x: bool = False  # whether `x` is quantized to FP8 or int8, for the 8-bit tensor cores
    fp8_groups: bool = False  # whether FP8 codes have scales by group, and not by row
    int8_x: bool = False  # whether a quantized `x` is int8, and not FP8

    @property
    def is_row_major(self) -> bool:
        """Return whether the codes stay in rows, as FP8 codes do so that cuBLAS can read them."""
        return self.code is Code.E4M3

    @property
    def is_fp8_by_row(self) -> bool:
        """Return whether the codes are FP8, with one scale a row."""
        return self.code is Code.E4M3 and not self.fp8_groups

    @property
    def has_global_scales(self) -> bool:
        """Return whether each row has a float32 scale on top of its groups' FP8 scales, as in NVFP4."""
        return self.scale_dtype == FP8

    @property
    def has_subnormal_codes(self) -> bool:
        """Return whether codes are unpacked as subnormal numbers, which takes the fewest instructions."""
        has_whole_zeros = self.code is Code.INTEGER and self.zero_dtype in (None, torch.uint8)
        return has_whole_zeros and self.activation_dtype == torch.bfloat16 and not self.quantized_x

    @property
    def step_granules(self) -> int:
        """Return the number of granules in one step."""
        return len(GRANULE_WIDTHS[self.granule])

    @cached_property
    def code_tile_bytes(self) -> int:
        """Return the size of one tile's codes."""
        return TILE_ROWS * STEP_COLUMNS * self.bits // 8

    @cached_property
    def group_tile_bytes(self) -> int:
        """Return the size of one tile's scales and zero-points."""
        row_bytes = self.scale_dtype.itemsize + (self.zero_dtype.itemsize if self.zero_dtype else 0)
        return self.step_granules * TILE_ROWS * row_bytes

    @property
    def tile_bytes(self) -> int:
        """Return the size of one tile's codes, scales and zero-points together."""
        return self.code_tile_bytes + self.group_tile_bytes

    def defines(self) -> dict[str, int | str]:
        """Return the macros that describe this encoding to the CUDA sources."""
        defines: dict[str, int | str] = {
            "BITS": self.bits,
            "INTEGERS": int(self.code is Code.INTEGER),
            "FP8": int(self.code is Code.E4M3),
            "E2M1": int(self.code is Code.E2M1),
            "FP8_BY_ROW": int(self.is_fp8_by_row),
            "GLOBAL_SCALES": int(self.has_global_scales),
            "FP8_X": int(self.quantized_x),  # Despite its name, this macro is set for an int8 `x` too.
            "INT8_X": int(self.int8_x),
            "SUBNORMAL_CODES": int(self.has_subnormal_codes),
            "STACKED": int(self.stacked),
            "STEP_GROUPS": self.step_granules,
            "GROUP_STARTS": sum(1 << (start // 8) for start in granule_starts(self.granule)),  # a bit for 8 columns
            "ZERO_POINT": ZeroPoint.stored_as(self.zero_dtype).name,
            "SCALE_TYPE": CUDA_TYPES[self.scale_dtype],
            "ZERO_TYPE": CUDA_TYPES[self.zero_dtype or torch.uint8],
            "ACTIVATION_TYPE": CUDA_TYPES[self.activation_dtype],
            "MMA_TYPE": f'"{PTX_TYPES[self.activation_dtype]}"',
        }
        if self.code is Code.NF4:
            defines["VALUE_BYTES"] = self._value_bytes()
        return defines

    def _value_bytes(self) -> str:
        """Return NF4's lookup table as C literals: the low bytes of the 16 values, and then their high bytes."""
        dtype = torch.float16 if self.quantized_x else self.activation_dtype
        planes = as_bytes(self.code.values(torch.arange(16, device="cpu"), dtype)[:, None]).T
        return ",".join(f"{word}u" for word in as_words(planes, torch.uint32).flatten().tolist())


@dataclass(frozen=True)
class Shape:
    """A layer as the kernels see it: its encoding and its size. For a stack, the size is that of one expert."""

    encoding: Encoding
    rows: int
    steps: int  # the stored width, in steps of 128 columns
    gathers: bool = False  # whether the columns are reordered, so that `x` must be too

    @cached_property
    def row_tiles(self) -> int:
        """Return the height in tiles of 16 rows."""
        return ceil_div(self.rows, TILE_ROWS)


def pack_weights(weights: Sequence[QuantWeight]) -> tuple[dict[str, Tensor], int]:
    """Pack one weight, or a stack of experts, and return the tensors and the granule that was chosen.

    `qweight` holds the codes, and `scales` the zero-points too; the kernels call them `codes` and `groups`. `gather`,
    which the kernels call `sources`, and `granule_group` have one row for each weight.
    """
    weights = [weight.with_scales_by_row() for weight in weights]
    first = weights[0]
    plan = plan_columns(first)
    joined = _joined_if_whole_tiles(weights)
    if len(joined) == 1:
        plans = [plan] * len(weights)
        pieces = [(joined[0], plan)]
    else:  # Each expert is packed alone, in its own order of columns, and padded to the widest.
        plans = [plan, *(plan_columns(weight, plan.granule) for weight in weights[1:])]
        positions = max(len(each.sources) for each in plans)
        plans = [each.padded_to(positions) for each in plans]
        groups = max(weight.scales.shape[1] for weight in weights)
        padded = [weight.with_column_groups(groups) for weight in weights] if groups > 1 else weights
        pieces = list(zip(padded, plans, strict=True))
    tensors = {
        "qweight": _concat_row_tiles([_pack_codes(*piece) for piece in pieces]),
        "scales": _concat_row_tiles([_pack_groups(*piece) for piece in pieces]),
        "granule_group": torch.stack([each.granule_group for each in plans]).to(first.device, torch.int32),
    }
    global_scales = [weight.row_scale for weight in joined if weight.row_scale is not None]
    if global_scales:
        tensors["global_scales"] = torch.cat([pad(each, (0, -len(each) % TILE_ROWS)) for each in global_scales])
    if any(each.needs_gather for _, each in pieces):
        sources = torch.stack([each.sources for each in plans])
        # Padding reads the zeros that the kernels keep just past `x`. They take these indices as unsigned.
        past_x = round_up(first.in_features, 8)
        tensors["gather"] = sources.masked_fill(sources == PADDING, past_x).to(torch.int16).to(first.device)
    return tensors, plan.granule


def row_scales_for_8bit(weights: Sequence[QuantWeight]) -> Tensor:
    """Return the scale of each stored row, for a GEMM with 8-bit activations. FP8 weights by row need none.

    For FP8 activations, integer and 4-bit float weights are rounded to E4M3 under this scale, so it maps each row onto
    E4M3's range. It is a power of two apart from the row's largest group scale, which keeps that group exact for
    integers and FP4.
    """
    first = weights[0]
    if first.scheme.fp8:  # The scales are by block, and the kernel's sums start from this scale.
        stored_rows = len(weights) * round_up(first.out_features, TILE_ROWS)
        return torch.ones(stored_rows, device=first.device, dtype=torch.float32)
    weights = _joined_if_whole_tiles(weights)
    if first.scheme.int8_activations:  # The codes are multiplied as they are, so the weight's scales apply.
        by_row = (weight.with_scales_by_row().scales.float()[:, 0] for weight in weights)
        return torch.cat([pad(each, (0, -len(each) % TILE_ROWS), value=1) for each in by_row])
    row_scales = []
    for weight in weights:
        weight = weight.with_scales_by_row()
        group_scales = weight.scales.float().abs()
        largest = group_scales.amax(1).clamp(min=1e-30)
        peaks = (largest_code_offset(weight) * group_scales / largest[:, None]).amax(1).clamp(min=1)
        headroom = FP8_MAX / peaks
        if weight.scheme.code is Code.E2M1:  # Unpacking E2M1 takes up the rest of float16's range.
            headroom = headroom.clamp(max=2)
        power_of_two = headroom.log2().floor().exp2()
        row_scales.append(pad(largest / power_of_two, (0, -weight.out_features % TILE_ROWS), value=1))
    return torch.cat(row_scales)


def rejects_dtypes_or_range(weight: QuantWeight, dtype: torch.dtype) -> str | None:
    """Return why no CUDA kernel can serve, or None: a dtype that they lack, or weights that may overflow `dtype`."""
    if dtype not in PTX_TYPES:
        return f"it takes float16 or bfloat16 activations, not {dtype}"
    for table in (weight.scales, weight.zeros):
        if table is not None and table.dtype not in CUDA_TYPES:
            return f"it cannot read scales or zero-points of {table.dtype}"
    global_scale = 1 if weight.row_scale is None else weight.row_scale.abs().max()
    largest_weight = (largest_code_offset(weight) * weight.scales.float().abs()).max() * global_scale
    if largest_weight > torch.finfo(dtype).max:
        return f"its weights may be too large for {dtype}"
    return None


def largest_code_offset(weight: QuantWeight) -> Tensor:
    """Return the largest possible `abs(value(code) - zero)`: by group if there are zero-points, else as a scalar."""
    if weight.scheme.code is not Code.INTEGER:
        return torch.tensor(weight.scheme.code.largest, device=weight.device)
    zeros = torch.tensor(weight.scheme.middle_code) if weight.zeros is None else weight.zeros.float()
    return torch.maximum(zeros, weight.scheme.largest_code - zeros).to(weight.device)


def unpack_weight(prepared: Prepared, expert: int = 0) -> QuantWeight:
    """Return one of the weights that `pack_weights` was given."""
    spec = prepared.spec
    plan = _stored_plan(prepared, expert)
    shape = shape_of(spec, prepared.tensors["qweight"].numel())
    encoding = shape.encoding
    experts = spec.experts or 1
    code_steps = 1 if encoding.is_row_major else shape.steps
    codes = prepared.tensors["qweight"].view(code_steps, experts, shape.row_tiles, -1)[:, expert]
    groups = prepared.tensors["scales"].view(-1, experts, shape.row_tiles, encoding.group_tile_bytes)[:, expert]
    scales, zeros = _unpack_groups(groups, encoding, shape.rows)

    # Every granule of a group has a copy of the group's scale. The first one is kept.
    column_granule = plan.position_granule()[_positions_of_columns(plan.sources)]
    used_groups, column_group = plan.granule_group[column_granule].unique(return_inverse=True)
    first_granule = (plan.granule_group == used_groups[:, None]).byte().argmax(1)
    global_scales = prepared.tensors.get("global_scales")
    return QuantWeight(
        spec.scheme,
        spec.in_features,
        _unpack_codes(codes, encoding, shape.rows, plan.sources),
        scales[:, first_granule].view(spec.scale_dtype),
        None if zeros is None else zeros[:, first_granule],
        column_group=unless_consecutive(column_group, spec.scheme),
        row_scale=None if global_scales is None else global_scales.view(experts, -1)[expert, : shape.rows],
    )


def shape_of(spec: Spec, code_bytes: int, quantized_x: bool = False) -> Shape:
    """Return the `Shape` of a prepared weight. Its padded width follows from `code_bytes`, the size of `qweight`."""
    assert spec.granule is not None
    scheme = spec.scheme
    encoding = Encoding(
        bits=scheme.bits,
        granule=spec.granule,
        scale_dtype=spec.scale_dtype,
        zero_dtype=spec.zero_dtype,
        activation_dtype=spec.activation_dtype,
        code=scheme.code,
        stacked=spec.experts is not None,
        quantized_x=quantized_x,
        fp8_groups=scheme.fp8 and not is_fp8_by_row(scheme),
        int8_x=quantized_x and scheme.int8_activations,
    )
    stored_tiles = (spec.experts or 1) * ceil_div(spec.out_features, TILE_ROWS)
    steps = code_bytes // encoding.code_tile_bytes // stored_tiles
    return Shape(encoding, spec.out_features, steps, "gather" in spec.tensor_names)


def is_fp8_by_row(scheme: Scheme) -> bool:
    """Return whether the codes are FP8, with one scale a row."""
    return scheme.fp8 and scheme.group_size is None


def _joined_if_whole_tiles(weights: Sequence[QuantWeight]) -> Sequence[QuantWeight]:
    """Return like weights as one, unless each needs rows of padding to fill its last tile."""
    return weights if weights[0].out_features % TILE_ROWS else joined_if_alike(weights)


def _concat_row_tiles(packed: list[Tensor]) -> Tensor:
    """Join tensors of `[steps, row tiles, bytes]` along the row tiles, and flatten the result."""
    return (packed[0] if len(packed) == 1 else torch.cat(packed, 1)).view(-1)


def _stored_plan(prepared: Prepared, expert: int) -> ColumnPlan:
    """Rebuild the column plan that one expert, or the only weight, was packed with."""
    spec = prepared.spec
    tensors = prepared.tensors
    assert spec.granule is not None
    granule_group = tensors["granule_group"].view(spec.experts or 1, -1)[expert]
    if "gather" in tensors:
        sources = tensors["gather"].view(spec.experts or 1, -1)[expert].long() & 0xFFFF
    else:
        steps = len(granule_group) // len(GRANULE_WIDTHS[spec.granule])
        sources = torch.arange(steps * STEP_COLUMNS, device=granule_group.device)
    return ColumnPlan(spec.granule, sources.masked_fill(sources >= spec.in_features, PADDING), granule_group)


def _vector_words(bits: int) -> int:
    """Return how many 32-bit words a lane reads in one load. It must divide the lane's `2 * bits` words."""
    return 2 if bits % 2 else 4


def _pack_codes(weight: QuantWeight, plan: ColumnPlan) -> Tensor:
    """Return the codes as uint8 `[steps, row tiles, 256 * bits]`, or for FP8 as `[1, row tiles, bytes]`."""
    bits = weight.scheme.bits
    steps = len(plan.sources) // STEP_COLUMNS
    sources = plan.sources.clamp(min=0).to(weight.device)  # `x` is 0 at the padding, so any code will do there.
    if weight.scheme.fp8:
        codes = weight.codes.index_select(1, sources.view(-1, 2, 4, 2).transpose(1, 2).flatten())
        return pad(codes, (0, 0, 0, -len(codes) % TILE_ROWS)).view(1, -1, TILE_ROWS * len(sources))
    packed = weight.codes.new_empty(steps, ceil_div(weight.out_features, TILE_ROWS), 256 * bits)
    for rows in row_chunks(weight.out_features, len(sources), multiple=TILE_ROWS):
        codes = weight.unpack_codes(rows).index_select(1, sources)
        codes = pad(codes, (0, 0, 0, -len(codes) % TILE_ROWS))
        # The view's axes are tile, row half, g, step, 8-column block, t and column parity.
        strings = codes.view(-1, 2, 8, steps, 16, 4, 2).permute(3, 0, 2, 5, 6, 4, 1).reshape(steps, -1, 32, 2, 32)
        # The result's axes are step, tile, lane, column parity, vector, word and byte.
        halves = pack(strings, bits).unflatten(-1, (-1, _vector_words(bits), 2))
        row_tiles = slice(rows.start // TILE_ROWS, ceil_div(rows.stop, TILE_ROWS))
        packed[:, row_tiles] = _move_bits(halves.permute(0, 1, 4, 2, 5, 3, 6).flatten(2), weight.scheme.code)
    return packed


def _unpack_codes(packed: Tensor, encoding: Encoding, rows: int, sources: Tensor) -> Tensor:
    """Undo `_pack_codes`, and return the `codes` of a `QuantWeight`."""
    bits = encoding.bits
    positions = _positions_of_columns(sources).to(packed.device)
    if encoding.is_row_major:
        return packed.reshape(-1, 4, 2, 2).transpose(1, 2).reshape(-1, len(sources))[:rows].index_select(1, positions)
    chunks = []
    for row_tiles in row_chunks(packed.shape[1], TILE_ROWS * len(sources)):
        words = _move_bits(packed[:, row_tiles], encoding.code, back=True)
        halves = words.unflatten(-1, (-1, 32, _vector_words(bits), 2, 2)).permute(0, 1, 3, 5, 2, 4, 6)
        strings = unpack(halves.flatten(4), bits, 32).reshape(len(packed), -1, 8, 4, 2, 16, 2)
        codes = strings.permute(1, 6, 2, 0, 5, 3, 4).reshape(-1, len(sources))
        chunks.append(pack(codes.index_select(1, positions), bits))
    return torch.cat(chunks)[:rows]


def _move_bits(packed: Tensor, code: Code, back: bool = False) -> Tensor:
    """Rearrange the bits of each 32-bit word as `_WORD_ORDERS` says, or with `back` undo that."""
    if code not in _WORD_ORDERS:
        return packed
    masks: defaultdict[int, int] = defaultdict(int)  # for each distance, the bits that move left by that much
    for plain, stored in enumerate(_WORD_ORDERS[code]):
        source = stored if back else plain
        target = plain if back else stored
        masks[target - source] |= 1 << source
    words = as_words(packed, torch.int32).long()
    moved = (
        (words & mask) << distance if distance > 0 else (words & mask) >> -distance for distance, mask in masks.items()
    )
    return as_bytes(reduce(torch.bitwise_or, moved).int())


def _positions_of_columns(sources: Tensor) -> Tensor:
    """Return the stored position of each column, which is the inverse of a plan's `sources`."""
    padding = int((sources == PADDING).sum())  # The padding sorts first.
    return sources.argsort()[padding:]


def _pack_groups(weight: QuantWeight, plan: ColumnPlan) -> Tensor:
    """Return the scales and zero-points as uint8 `[steps, row tiles, bytes]`. One scale a row needs only one step."""
    if is_fp8_by_row(weight.scheme):
        return as_bytes(pad(weight.scales, (0, 0, 0, -weight.out_features % TILE_ROWS)).reshape(1, -1, TILE_ROWS))
    per_step = len(GRANULE_WIDTHS[plan.granule])
    groups = plan.granule_group[:per_step] if weight.scales.shape[1] == 1 else plan.granule_group
    records = []
    for table in (as_movable(weight.scales), weight.zeros):
        if table is not None:
            values = pad(table[:, groups.to(table.device)], (0, 0, 0, -len(table) % TILE_ROWS))
            # The axes are tile, row half, g, step and granule.
            values = values.reshape(-1, 2, 8, len(groups) // per_step, per_step)
            records.append(as_bytes(values.permute(3, 0, 4, 2, 1).flatten(3)))
    return torch.cat(records, -1).flatten(2)


def _unpack_groups(packed: Tensor, encoding: Encoding, rows: int) -> tuple[Tensor, Tensor | None]:
    """Undo `_pack_groups`, and return scales and zero-points as `[rows, granules]`. Scales of 8 bits stay bytes."""
    if encoding.is_fp8_by_row:
        return as_words(packed, torch.float32).view(-1, 1)[:rows], None
    records = packed.unflatten(-1, (encoding.step_granules, -1))
    scale_bytes = TILE_ROWS * encoding.scale_dtype.itemsize

    def table(stored: Tensor, dtype: torch.dtype) -> Tensor:
        # The axes are step, tile, granule, g and row half.
        values = as_movable(as_words(stored, dtype)).unflatten(-1, (8, 2))
        return values.permute(1, 4, 3, 0, 2).flatten(3).flatten(0, 2)[:rows]

    zeros = table(records[..., scale_bytes:], encoding.zero_dtype) if encoding.zero_dtype else None
    return table(records[..., :scale_bytes], encoding.scale_dtype), zeros
