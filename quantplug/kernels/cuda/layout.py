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
from quantplug.kernels.cuda.columns import (
    GRANULE_WIDTHS,
    PADDING,
    STEP_COLUMNS,
    ColumnPlan,
    granule_starts,
    plan_columns,
)
from quantplug.packing import as_bytes, as_words, ceil_div, pack, round_up, row_chunks, unpack
from quantplug.scheme import E8M0, FP8, FP8_MAX, Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight, as_movable, concat_rows, unless_consecutive

TILE_ROWS = 16

# Where bit `16 * parity + 4 * register + bit` of a word goes.
_BITS_OF_WORD = list(product(range(2), range(4), range(4)))
_WORD_ORDERS = {
    Code.E2M1: [16 * p + ((15, 12, 14, 13)[r] if b == 3 else (6, 3, 0, 9)[r] + b) for p, r, b in _BITS_OF_WORD],
    Code.NF4: [8 * r + 4 * p + b for p, r, b in _BITS_OF_WORD],
}

CUDA_TYPES = {torch.float16: "Half", torch.bfloat16: "Bfloat", torch.float32: "float", torch.uint8: "u8"}
CUDA_TYPES |= {FP8: "E4M3", E8M0: "E8M0"}
PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Encoding:
    """What a kernel is compiled for: all that describes a packed weight but its size."""

    bits: int
    granule: int
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None
    activation_dtype: torch.dtype
    code: Code = Code.INTEGER
    stacked: bool = False
    fp8_x: bool = False  # the activations are quantized, and the FP8 tensor cores multiply
    fp8_groups: bool = False  # FP8 codes have scales by group, and not by row
    int8_x: bool = False  # with `fp8_x`: to int8 instead, for the integer tensor cores

    @property
    def is_row_major(self) -> bool:
        return self.code is Code.E4M3

    @property
    def is_fp8_by_row(self) -> bool:
        return self.code is Code.E4M3 and not self.fp8_groups

    @property
    def has_global_scales(self) -> bool:
        return self.scale_dtype == FP8

    @property
    def step_granules(self) -> int:
        return len(GRANULE_WIDTHS[self.granule])

    @cached_property
    def code_tile_bytes(self) -> int:
        return TILE_ROWS * STEP_COLUMNS * self.bits // 8

    @cached_property
    def group_tile_bytes(self) -> int:
        row_bytes = self.scale_dtype.itemsize + (self.zero_dtype.itemsize if self.zero_dtype else 0)
        return self.step_granules * TILE_ROWS * row_bytes

    @property
    def tile_bytes(self) -> int:
        return self.code_tile_bytes + self.group_tile_bytes

    def defines(self) -> dict[str, int | str]:
        return {
            "BITS": self.bits,
            "INTEGERS": int(self.code is Code.INTEGER),
            "FP8": int(self.code is Code.E4M3),
            "E2M1": int(self.code is Code.E2M1),
            **({"VALUE_BYTES": self._value_bytes()} if self.code is Code.NF4 else {}),
            "FP8_BY_ROW": int(self.is_fp8_by_row),
            "GLOBAL_SCALES": int(self.has_global_scales),
            "FP8_X": int(self.fp8_x),
            "INT8_X": int(self.int8_x),
            "STACKED": int(self.stacked),
            "STEP_GROUPS": self.step_granules,
            "GROUP_STARTS": sum(1 << start // 8 for start in granule_starts(self.granule)),
            "ZERO_POINT": ZeroPoint.stored_as(self.zero_dtype).name,
            "SCALE_TYPE": CUDA_TYPES[self.scale_dtype],
            "ZERO_TYPE": CUDA_TYPES[self.zero_dtype or torch.uint8],
            "ACTIVATION_TYPE": CUDA_TYPES[self.activation_dtype],
            "ACTIVATION_PTX": f'"{PTX_TYPES[self.activation_dtype]}"',
        }

    def _value_bytes(self) -> str:
        dtype = torch.float16 if self.fp8_x else self.activation_dtype
        planes = as_bytes(self.code.values(torch.arange(16, device="cpu"), dtype)[:, None]).T
        return ",".join(f"{word}u" for word in as_words(planes, torch.uint32).flatten().tolist())


@dataclass(frozen=True)
class Shape:
    """A layer as the kernels see it."""

    encoding: Encoding
    rows: int
    steps: int
    gathers: bool = False

    @cached_property
    def row_tiles(self) -> int:
        return ceil_div(self.rows, TILE_ROWS)


def pack_weights(weights: Sequence[QuantWeight]) -> tuple[dict[str, Tensor], int]:
    """The tensors, and the granule: the columns that share a stored scale.

    `qweight` holds the codes, and `scales` the zero-points too; the kernels call them `codes` and `groups`. `gather`,
    their `sources`, and `granule_group` have one row for each weight.
    """
    weights = [weight.with_scales_by_row() for weight in weights]
    first, plan = weights[0], plan_columns(weights[0])
    if all(first.is_like(weight) for weight in weights[1:]) and first.out_features % TILE_ROWS == 0:
        plans, pieces = [plan] * len(weights), [(concat_rows(weights), plan)]
    else:
        plans = [plan, *(plan_columns(weight, plan.granule) for weight in weights[1:])]
        positions, groups = max(len(each.sources) for each in plans), max(w.scales.shape[1] for w in weights)
        plans = [each.padded_to(positions) for each in plans]
        pieces = list(zip([w.with_column_groups(groups) if groups > 1 else w for w in weights], plans, strict=True))
    tensors = {
        "qweight": _side_by_side([_pack_codes(*piece) for piece in pieces]),
        "scales": _side_by_side([_pack_groups(*piece) for piece in pieces]),
        "granule_group": torch.stack([each.granule_group for each in plans]).to(first.device, torch.int32),
    }
    if row_scales := [weight.row_scale for weight in weights if weight.row_scale is not None]:
        tensors["global_scales"] = torch.cat([pad(each, (0, -len(each) % TILE_ROWS)) for each in row_scales])
    if any(each.needs_gather for _, each in pieces):
        sources = torch.stack([each.sources for each in plans])
        past_x = round_up(first.in_features, 8)
        tensors["gather"] = sources.masked_fill(sources == PADDING, past_x).to(torch.int16).to(first.device)  # unsigned
    return tensors, plan.granule


def fp8_row_scales(weights: Sequence[QuantWeight]) -> Tensor:
    """Those under which other weights fill the range of E4M3. Of integers or FP4, a row's largest group stays exact."""
    if weights[0].scheme.fp8:  # in blocks; the kernel's sums start from this scale
        return torch.ones(
            len(weights) * round_up(weights[0].out_features, TILE_ROWS), device=weights[0].device, dtype=torch.float32
        )
    if weights[0].scheme.int8_activations:  # the codes themselves are multiplied
        by_row = (weight.with_scales_by_row().scales.float()[:, 0] for weight in weights)
        return torch.cat([pad(each, (0, -len(each) % TILE_ROWS), value=1) for each in by_row])
    scales = []
    for weight in (weight.with_scales_by_row() for weight in weights):
        steps = weight.scales.float().abs()
        largest = steps.amax(1).clamp(min=1e-30)
        room = FP8_MAX / (reach_of_codes(weight) * steps / largest[:, None]).amax(1).clamp(min=1)
        if weight.scheme.code is Code.E2M1:  # its unpacking takes the rest of float16's range
            room = room.clamp(max=2)
        scales.append(pad(largest / room.log2().floor().exp2(), (0, -weight.out_features % TILE_ROWS), value=1))
    return torch.cat(scales)


def reach_of_codes(weight: QuantWeight) -> Tensor:
    """The farthest that a code's value can be from its zero-point, by group."""
    if weight.scheme.code is not Code.INTEGER:
        return torch.tensor(weight.scheme.code.largest, device=weight.device)
    zeros = torch.tensor(weight.scheme.middle_code) if weight.zeros is None else weight.zeros.float()
    return torch.maximum(zeros, weight.scheme.largest_code - zeros).to(weight.device)


def unpack_weight(prepared: Prepared, expert: int = 0) -> QuantWeight:
    spec, plan = prepared.spec, _stored_plan(prepared, expert)
    shape = shape_of(spec, prepared.tensors["qweight"].numel())
    encoding, tiles = shape.encoding, (spec.experts or 1, shape.row_tiles)
    codes = prepared.tensors["qweight"].view(1 if encoding.is_row_major else shape.steps, *tiles, -1)[:, expert]
    groups = prepared.tensors["scales"].view(-1, *tiles, encoding.group_tile_bytes)[:, expert]
    scales, zeros = _unpack_groups(groups, encoding, shape.rows)

    column_granule = plan.position_granule()[_positions_of_columns(plan.sources)]
    used, column_group = plan.granule_group[column_granule].unique(return_inverse=True)
    first_granule = (plan.granule_group == used[:, None]).byte().argmax(1)
    global_scales = prepared.tensors.get("global_scales")
    return QuantWeight(
        spec.scheme,
        spec.in_features,
        _unpack_codes(codes, encoding, shape.rows, plan.sources),
        scales[:, first_granule].view(spec.scale_dtype),
        None if zeros is None else zeros[:, first_granule],
        column_group=unless_consecutive(column_group, spec.scheme),
        row_scale=None if global_scales is None else global_scales.view(tiles[0], -1)[expert, : shape.rows],
    )


def shape_of(spec: Spec, code_bytes: int, fp8_x: bool = False) -> Shape:
    assert spec.granule is not None
    dtypes = spec.scale_dtype, spec.zero_dtype, spec.activation_dtype
    scheme, fp8_groups = spec.scheme, spec.scheme.fp8 and not is_fp8_by_row(spec.scheme)
    flags = spec.experts is not None, fp8_x, fp8_groups, fp8_x and scheme.int8_activations
    encoding = Encoding(scheme.bits, spec.granule, *dtypes, scheme.code, *flags)
    stored_tiles = (spec.experts or 1) * ceil_div(spec.out_features, TILE_ROWS)
    steps = code_bytes // encoding.code_tile_bytes // stored_tiles
    return Shape(encoding, spec.out_features, steps, "gather" in spec.tensor_names)


def is_fp8_by_row(scheme: Scheme) -> bool:
    return scheme.fp8 and scheme.group_size is None


def _side_by_side(packed: list[Tensor]) -> Tensor:
    return (packed[0] if len(packed) == 1 else torch.cat(packed, 1)).view(-1)


def _stored_plan(prepared: Prepared, expert: int) -> ColumnPlan:
    spec, tensors = prepared.spec, prepared.tensors
    assert spec.granule is not None
    granule_group = tensors["granule_group"].view(spec.experts or 1, -1)[expert]
    if "gather" in tensors:
        sources = tensors["gather"].view(spec.experts or 1, -1)[expert].long() & 0xFFFF
    else:
        steps = len(granule_group) // len(GRANULE_WIDTHS[spec.granule])
        sources = torch.arange(steps * STEP_COLUMNS, device=granule_group.device)
    return ColumnPlan(spec.granule, sources.masked_fill(sources >= spec.in_features, PADDING), granule_group)


def _vector_words(bits: int) -> int:
    return 2 if bits % 2 else 4


def _pack_codes(weight: QuantWeight, plan: ColumnPlan) -> Tensor:
    """uint8 `[steps, row tiles, 256 * bits]`, or for FP8 `[1, row tiles, bytes]`."""
    bits, steps = weight.scheme.bits, len(plan.sources) // STEP_COLUMNS
    sources = plan.sources.clamp(min=0).to(weight.device)  # x is 0 at the padding, so any code will do
    if weight.scheme.fp8:
        codes = weight.codes.index_select(1, sources.view(-1, 2, 4, 2).transpose(1, 2).flatten())
        return pad(codes, (0, 0, 0, -len(codes) % TILE_ROWS)).view(1, -1, TILE_ROWS * len(sources))
    packed = weight.codes.new_empty(steps, ceil_div(weight.out_features, TILE_ROWS), 256 * bits)
    for rows in row_chunks(weight.out_features, len(sources), multiple=TILE_ROWS):
        codes = weight.unpack_codes(rows).index_select(1, sources)
        codes = pad(codes, (0, 0, 0, -len(codes) % TILE_ROWS))
        # tile, row half, g, step, 8-column block, t, column parity
        strings = codes.view(-1, 2, 8, steps, 16, 4, 2).permute(3, 0, 2, 5, 6, 4, 1).reshape(steps, -1, 32, 2, 32)
        # step, tile, lane, column parity, vector, word, byte
        halves = pack(strings, bits).unflatten(-1, (-1, _vector_words(bits), 2))
        tiles = slice(rows.start // TILE_ROWS, ceil_div(rows.stop, TILE_ROWS))
        packed[:, tiles] = _move_bits(halves.permute(0, 1, 4, 2, 5, 3, 6).flatten(2), weight.scheme.code)
    return packed


def _unpack_codes(packed: Tensor, encoding: Encoding, rows: int, sources: Tensor) -> Tensor:
    """The inverse of `_pack_codes`: the `codes` of a `QuantWeight`."""
    bits, positions = encoding.bits, _positions_of_columns(sources).to(packed.device)
    if encoding.is_row_major:
        return packed.reshape(-1, 4, 2, 2).transpose(1, 2).reshape(-1, len(sources))[:rows].index_select(1, positions)
    chunks = []
    for tiles in row_chunks(packed.shape[1], TILE_ROWS * len(sources)):
        words = _move_bits(packed[:, tiles], encoding.code, back=True)
        halves = words.unflatten(-1, (-1, 32, _vector_words(bits), 2, 2)).permute(0, 1, 3, 5, 2, 4, 6)
        strings = unpack(halves.flatten(4), bits, 32).reshape(len(packed), -1, 8, 4, 2, 16, 2)
        codes = strings.permute(1, 6, 2, 0, 5, 3, 4).reshape(-1, len(sources))
        chunks.append(pack(codes.index_select(1, positions), bits))
    return torch.cat(chunks)[:rows]


def _move_bits(packed: Tensor, code: Code, back: bool = False) -> Tensor:
    if code not in _WORD_ORDERS:
        return packed
    masks: defaultdict[int, int] = defaultdict(int)  # of the bits that move by each distance
    for source, target in ((end, start) if back else (start, end) for start, end in enumerate(_WORD_ORDERS[code])):
        masks[target - source] |= 1 << source
    words = as_words(packed, torch.int32).long()
    moved = (
        (words & mask) << distance if distance > 0 else (words & mask) >> -distance for distance, mask in masks.items()
    )
    return as_bytes(reduce(torch.bitwise_or, moved).int())


def _positions_of_columns(sources: Tensor) -> Tensor:
    """The inverse of a plan's `sources`."""
    return sources.argsort()[int((sources == PADDING).sum()) :]


def _pack_groups(weight: QuantWeight, plan: ColumnPlan) -> Tensor:
    """uint8 `[steps, row tiles, bytes]`. With one scale a row, a single step serves them all."""
    if is_fp8_by_row(weight.scheme):
        return as_bytes(pad(weight.scales, (0, 0, 0, -weight.out_features % TILE_ROWS)).reshape(1, -1, TILE_ROWS))
    per_step = len(GRANULE_WIDTHS[plan.granule])
    groups = plan.granule_group[:per_step] if weight.scales.shape[1] == 1 else plan.granule_group
    records = []
    for table in (as_movable(weight.scales), weight.zeros):
        if table is not None:
            values = pad(table[:, groups.to(table.device)], (0, 0, 0, -len(table) % TILE_ROWS))
            # tile, row half, g, step, granule
            values = values.reshape(-1, 2, 8, len(groups) // per_step, per_step)
            records.append(as_bytes(values.permute(3, 0, 4, 2, 1).flatten(3)))
    return torch.cat(records, -1).flatten(2)


def _unpack_groups(packed: Tensor, encoding: Encoding, rows: int) -> tuple[Tensor, Tensor | None]:
    """The inverse of `_pack_groups`: scales and zero-points, as `[rows, granules]`. Scales of 8 bits stay bytes."""
    if encoding.is_fp8_by_row:
        return as_words(packed, torch.float32).view(-1, 1)[:rows], None
    records = packed.unflatten(-1, (encoding.step_granules, -1))
    scale_bytes = TILE_ROWS * encoding.scale_dtype.itemsize

    def table(stored: Tensor, dtype: torch.dtype) -> Tensor:
        return (
            as_movable(as_words(stored, dtype))
            .unflatten(-1, (8, 2))
            .permute(1, 4, 3, 0, 2)
            .flatten(3)
            .flatten(0, 2)[:rows]
        )

    zeros = table(records[..., scale_bytes:], encoding.zero_dtype) if encoding.zero_dtype else None
    return table(records[..., :scale_bytes], encoding.scale_dtype), zeros
