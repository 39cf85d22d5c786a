"""The canonical weight. Every format decodes to it, and every kernel is prepared from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.errors import CheckpointError
from quantplug.packing import ceil_div, pack, round_up, row_chunks, unpack
from quantplug.rotation import Rotation
from quantplug.scheme import Code, Scheme, ZeroPoint

Matrix = TypeVar("Matrix")

_BY_ROW = ("codes", "row_group", "row_scale")  # the tensors that always have one entry for each row


@dataclass(frozen=True, eq=False, repr=False)
class QuantWeight:
    """The `[out_features, in_features]` matrix `(value(code[n, k]) - zeros[r, c]) * (scales[r, c] * row_scale[n])`.

    `r = row_group[n]`, by default `n`. `c = column_group[k]`, by default `k // group_size`.

    With a rotation in the scheme, that matrix multiplies the rotated input. `shape`, `dequantize` and `slice_columns`
    are then those of the whole layer, with the rotation folded in.
    """

    scheme: Scheme
    in_features: int
    codes: Tensor  # uint8 [out_features, ceil(in_features * bits / 8)], low-first
    scales: Tensor  # float [row groups, column groups]; beside E2M1 codes, also E4M3 or E8M0
    zeros: Tensor | None = None  # shaped as the scales; None if symmetric
    row_group: Tensor | None = None  # int32 [out_features]
    column_group: Tensor | None = None  # int32 [in_features]
    row_scale: Tensor | None = None  # float32 [out_features]: NVFP4's global scale, in which joined layers may differ
    input_scales: Tensor | None = None  # float16 [in_features]: `Rotation.scales`, if the scheme has a rotation
    margins: tuple[int, int] = (0, 0)  # `Rotation.margins`

    def __post_init__(self) -> None:
        if fault := self._fault() or self._rotation_fault():
            raise ValueError(f"inconsistent {self.scheme} weight: {fault}")

    def _fault(self) -> str | None:
        """Return what is inconsistent among the codes, scales and zero-points, or None if nothing is."""
        row_bytes = ceil_div(self.in_features * self.scheme.bits, 8)
        if self.in_features < 1 or self.codes.dtype != torch.uint8 or self.codes.shape[1:] != (row_bytes,):
            return f"codes must be uint8 [rows, {row_bytes}], not {self.codes.dtype} {list(self.codes.shape)}"
        if self.scales.dim() != 2 or not self.scales.is_floating_point():
            return "scales must be a float matrix"
        if self.scheme.code is not Code.E2M1 and (self.row_scale is not None or self.scales.element_size() == 1):
            return "only E2M1 codes take a row_scale, or scales of 8 bits"
        scale = self.row_scale
        if scale is not None and (scale.dtype != torch.float32 or scale.shape != (self.out_features,)):
            return f"row_scale is {scale.dtype} {list(scale.shape)}, not float32 [{self.out_features}]"
        axes = (
            ("row", self.row_group, self.out_features, self.out_features),
            ("column", self.column_group, self.in_features, self.scheme.group_count(self.in_features)),
        )
        for (axis, index, length, groups), stored in zip(axes, self.scales.shape, strict=True):
            if index is None and stored != groups:
                return f"scales have {stored} {axis}s, not {groups}"
            if index is not None and index.shape != (length,):
                return f"{axis}_group has shape {list(index.shape)}, not [{length}]"
        if self.zeros is None:
            return None if self.scheme.symmetric else "zero-points are missing"
        kind = ZeroPoint.stored_as(self.zeros.dtype)
        if self.zeros.shape != self.scales.shape or kind is not self.scheme.zero_point:
            return f"zeros of {self.zeros.dtype} {list(self.zeros.shape)} fit neither the scheme nor the scales"
        return None

    def _rotation_fault(self) -> str | None:
        """Return what is inconsistent in the rotation, or None if nothing is."""
        order = self.scheme.rotation
        if not order:
            return None if self.input_scales is None and not any(self.margins) else "its scheme has no rotation"
        if self.in_features % order:
            return f"its {self.in_features} columns are not whole blocks of {order}"
        scales = self.input_scales
        if scales is None or scales.dtype != torch.float16 or scales.shape != (self.in_features,):
            return f"input_scales must be float16 [{self.in_features}]"
        margins_fit = len(self.margins) == 2 and all(type(m) is int and 0 <= m < order for m in self.margins)
        return None if margins_fit and self.shape[1] > 0 else f"the margins {self.margins} do not fit its blocks"

    def __repr__(self) -> str:
        return f"QuantWeight({self.scheme}, {self.out_features} x {self.shape[1]}, {self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """Pickle 8-bit float scales as bytes, because a plain pickle of such a tensor does not load."""
        return vars(self) | {"scales": as_movable(self.scales), "scale_dtype": self.scales.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype = state.pop("scale_dtype", state["scales"].dtype)  # the pickles of release 0.1 lack this key
        vars(self).update(state, scales=state["scales"].view(dtype))

    @property
    def out_features(self) -> int:
        """Return the number of rows."""
        return self.codes.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        """Return the shape of the dense matrix, which leaves out a rotation's margins."""
        return self.out_features, self.in_features - sum(self.margins)

    @property
    def device(self) -> torch.device:
        """Return the device of the codes."""
        return self.codes.device

    @property
    def dtype(self) -> torch.dtype:
        """Return the default dtype of the dense matrix: that of the scales, or float32 if they have 8 bits."""
        return self.scales.dtype if self.scales.element_size() > 1 else torch.float32

    @property
    def description(self) -> str:
        """Return the scheme as text, with a remark if the groups run down the columns."""
        if self.row_group is not None and self.scheme.group_size == 1:
            return f"{replace(self.scheme, group_size=None)} in groups down the columns"
        return str(self.scheme)

    @property
    def rotation(self) -> Rotation | None:
        """Return the rotation that the layer's input passes first, if there is one."""
        return None if self.input_scales is None else Rotation(self.scheme.rotation, self.input_scales, self.margins)

    def with_rotation(self, rotation: Rotation | None) -> "QuantWeight":
        """Return the same codes behind another rotation. With None, they are a plain matrix for the rotated input."""
        if rotation is None and not self.scheme.rotation:
            return self
        if rotation is None:
            return replace(self, scheme=self.scheme.unrotated(), input_scales=None, margins=(0, 0))
        scheme = replace(self.scheme, rotation=rotation.order)
        return replace(self, scheme=scheme, input_scales=rotation.scales, margins=rotation.margins)

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that hold tensors, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device | str, copy: bool = False) -> "QuantWeight":
        """Return the weight on `device`. With `copy`, it shares no memory with this one."""
        moved: dict[str, Any] = {name: tensor.to(device, copy=copy) for name, tensor in self.tensors().items()}
        return replace(self, **moved)

    def unpack_codes(self, rows: slice = slice(None)) -> Tensor:
        """Return the codes of `rows` as uint8 `[rows, in_features]`."""
        return unpack(self.codes[rows], self.scheme.bits, self.in_features)

    def column_groups(self) -> Tensor:
        """Return each column's group, even where `column_group` is None."""
        if self.column_group is not None:
            return self.column_group
        return self.scheme.consecutive_groups(self.in_features, self.device)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the dense matrix, with any rotation folded in.

        With no `dtype`, the arithmetic is in the dtype of the scales, which gives the same bits as the format's own
        library. Otherwise it is in float32.
        """
        zeros_match_scales = self.zeros is None or self.zeros.dtype in (torch.uint8, self.scales.dtype)
        is_native = dtype is None and zeros_match_scales and not self.scheme.rotation
        compute_dtype = self.dtype if is_native else torch.float32
        dense = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        for rows in row_chunks(self.out_features, self.in_features):
            values = self.slice_rows(rows.start, rows.stop)._dequantize_at_once(compute_dtype)
            dense[rows] = self.rotation.folded_into(values) if self.rotation else values
        return dense

    def _dequantize_at_once(self, dtype: torch.dtype) -> Tensor:
        """Dequantize all rows in one pass, with arithmetic in `dtype`. Any rotation is ignored."""
        values = self.scheme.code.values(self.codes if self.scheme.bits == 8 else self.unpack_codes(), dtype)
        group_size = self.scheme.group_size or self.in_features
        has_whole_groups = self.column_group is None and self.in_features % group_size == 0
        if has_whole_groups:
            values = values.unflatten(1, (-1, group_size))

        def per_column(table: Tensor) -> Tensor:
            table = table.to(dtype)
            return table[..., None] if has_whole_groups else table.index_select(1, self.column_groups())

        by_row = self.with_scales_by_row()
        if self.scheme.code is Code.INTEGER:
            values -= self.scheme.middle_code if by_row.zeros is None else per_column(by_row.zeros)
        scales = by_row.scales if self.row_scale is None else by_row.scales.float() * self.row_scale[:, None]
        values *= per_column(scales)
        return values.flatten(1)

    def slice_rows(self, start: int, stop: int) -> "QuantWeight":
        """Return rows `start:stop`, as views of this weight's tensors."""
        _check_range("rows", start, stop, self.out_features)
        return self._with_rows(lambda tensor: tensor[start:stop])

    def slice_columns(self, start: int, stop: int) -> "QuantWeight":
        """Return columns `start:stop`, with only the groups that they use. The cut may fall inside a group."""
        _check_range("columns", start, stop, self.shape[1])
        if stop - start == self.shape[1]:
            return self
        if rotation := self.rotation:
            # Keep whole Hadamard blocks. The columns that were not asked for become the margins.
            start += self.margins[0]
            stop += self.margins[0]
            first = start - start % rotation.order
            last = round_up(stop, rotation.order)
            sliced = Rotation(rotation.order, rotation.scales[first:last], (start - first, last - stop))
            return self.with_rotation(None).slice_columns(first, last).with_rotation(sliced)
        chunks = row_chunks(*self.shape)
        codes = torch.cat([pack(self.unpack_codes(rows)[:, start:stop], self.scheme.bits) for rows in chunks])
        used, groups = self.column_groups()[start:stop].unique(return_inverse=True)
        return self._with_tables(
            lambda table: table[:, used],
            in_features=stop - start,
            codes=codes,
            column_group=unless_consecutive(groups, self.scheme),
        )

    def take_rows(self, rows: Tensor) -> "QuantWeight":
        """Return the rows with these indices. This reads no other rows, and never waits for the device."""
        return self._with_rows(lambda tensor: tensor.index_select(0, rows))

    def pad_rows(self, count: int) -> "QuantWeight":
        """Return the weight with `count` rows of zeros appended."""
        padded = self._with_rows(lambda tensor: _append_zero_rows(tensor, count))
        if self.row_group is None:
            return padded
        # The new rows share one new group, whose scales are 0.
        row_group = pad(self.row_group, (0, count), value=len(self.scales))
        return padded._with_tables(lambda table: _append_zero_rows(table, 1), row_group=row_group)

    def without_unused_scales(self) -> "QuantWeight":
        """Return the same matrix without the row groups that no row uses. `slice_rows` keeps them, to copy nothing."""
        if self.row_group is None:
            return self
        used, row_group = self.row_group.unique(return_inverse=True)
        return self._with_tables(lambda table: table[used], row_group=row_group.to(torch.int32))

    def with_column_groups(self, count: int) -> "QuantWeight":
        """Return the same matrix with an explicit `column_group`, and with unused groups added up to `count`."""
        added = count - self.scales.shape[1]
        return self._with_tables(lambda table: pad(table, (0, added)), column_group=self.column_groups())

    def with_plainest_zeros(self) -> "QuantWeight":
        """Return the same matrix with no zero-points, or else with integer ones, if their values allow it."""
        zeros = self.zeros
        if zeros is None:
            return self
        nearest_codes = zeros.float().round().clamp(0, self.scheme.largest_code)
        if not torch.equal(zeros, nearest_codes.to(zeros.dtype)):
            return self
        if (zeros == self.scheme.middle_code).all():
            return replace(self, scheme=replace(self.scheme, zero_point=ZeroPoint.SYMMETRIC), zeros=None)
        return replace(self, scheme=replace(self.scheme, zero_point=ZeroPoint.INTEGER), zeros=zeros.to(torch.uint8))

    def with_activations(self, activations: str | None) -> "QuantWeight":
        """Return the same matrix with `Scheme.with_activations` applied to its scheme."""
        return replace(self, scheme=self.scheme.with_activations(activations))

    def with_float32_scales(self) -> "QuantWeight":
        """Return the same matrix with its scales, and any float zero-points, in float32."""
        zeros = self.zeros.float() if self.zeros is not None and self.zeros.is_floating_point() else self.zeros
        return replace(self, scales=self.scales.float(), zeros=zeros)

    def with_scales_by_row(self) -> "QuantWeight":
        """Return the same matrix with one row of scales and zero-points for each row, and so with no `row_group`."""
        if self.row_group is None:
            return self
        return self._with_tables(lambda table: table[self.row_group], row_group=None)

    def _with_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantWeight":
        """Apply `change` to each tensor that has one entry for each row."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items() if name in _BY_ROW}
        return self._with_tables(change, **changed) if self.row_group is None else replace(self, **changed)

    def _with_tables(self, change: Callable[[Tensor], Tensor], **others: Any) -> "QuantWeight":
        """Apply `change` to the scales and the zero-points, and replace the fields in `others`.

        `change` may only move values or add zeros, because it sees 8-bit float scales as bytes.
        """
        scales = change(as_movable(self.scales))
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, scales=scales.view(self.scales.dtype), zeros=zeros, **others)

    def is_like(self, other: "QuantWeight") -> bool:
        """Return whether `concat_rows` can join this weight and `other`."""

        def structure(weight: QuantWeight) -> tuple[object, ...]:
            return (
                weight.scheme,
                weight.in_features,
                weight.scales.dtype,
                weight.scales.shape[1],
                None if weight.zeros is None else weight.zeros.dtype,
                weight.row_group is None,
                weight.row_scale is None,
                weight.device,
                weight.margins,
            )

        if self.codes.is_meta:  # the order of its columns is unknown
            return False
        if structure(self) != structure(other):
            return False
        is_same_index = self.column_group is other.column_group  # Comparing values would wait for the device.
        if not (is_same_index or torch.equal(self.column_groups(), other.column_groups())):
            return False
        if self.rotation and other.rotation:
            return torch.equal(self.rotation.scales, other.rotation.scales)
        return True


def concat_rows(weights: Sequence[QuantWeight]) -> QuantWeight:
    """Join weights along their rows. Each must be like the first, as `QuantWeight.is_like` tells."""
    first, *others = weights
    if not others:
        return first
    if not all(first.is_like(other) for other in others):
        raise ValueError(f"only weights with the same scheme and groups can be joined, not {list(weights)}")
    zeros = [weight.zeros for weight in weights if weight.zeros is not None]
    row_scales = [weight.row_scale for weight in weights if weight.row_scale is not None]
    offsets = accumulate((len(weight.scales) for weight in weights), initial=0)
    row_groups = [w.row_group + offset for w, offset in zip(weights, offsets, strict=False) if w.row_group is not None]
    return replace(
        first,
        codes=torch.cat([weight.codes for weight in weights]),
        scales=torch.cat([weight.scales for weight in weights]),
        zeros=torch.cat(zeros) if zeros else None,
        row_group=torch.cat(row_groups) if row_groups else None,
        row_scale=torch.cat(row_scales) if row_scales else None,
    )


def joined_if_alike(weights: Sequence[QuantWeight]) -> Sequence[QuantWeight]:
    """Return the weights joined into one if they are alike, and else as they are. One large op beats many small."""
    return [concat_rows(weights)] if all(map(weights[0].is_like, weights[1:])) else weights


def split_gate_up(gate_up: QuantWeight) -> tuple[QuantWeight, QuantWeight]:
    """Split a fused weight into its top half, the gate projection, and its bottom half, the up projection.

    Refuse an odd number of rows.
    """
    rows = gate_up.out_features
    if rows % 2:
        raise CheckpointError(f"{gate_up} has an odd number of rows, so it cannot be split into gate and up")
    gate = gate_up.slice_rows(0, rows // 2).without_unused_scales()
    up = gate_up.slice_rows(rows // 2, rows).without_unused_scales()
    return gate, up


def by_projection(matrices: Sequence[Matrix], has_gate: bool = True) -> tuple[Sequence[Matrix], ...]:
    """Split a layer's expert matrices into the gate, the up and the down projections. The first may be empty."""
    count = len(matrices) // (3 if has_gate else 2)
    gates = count if has_gate else 0
    return matrices[:gates], matrices[gates : gates + count], matrices[gates + count :]


def unless_consecutive(groups: Tensor, scheme: Scheme) -> Tensor | None:
    """Return `groups` as a `column_group`: in int32, or None if they are the scheme's consecutive groups."""
    groups = groups.to(torch.int32)
    return None if torch.equal(groups, scheme.consecutive_groups(len(groups), groups.device)) else groups


def as_movable(table: Tensor) -> Tensor:
    """View an 8-bit tensor as bytes, because few of torch's ops take 8-bit floats. Return any other as it is."""
    return table.view(torch.uint8) if table.element_size() == 1 else table


def _append_zero_rows(tensor: Tensor, count: int) -> Tensor:
    return pad(tensor, (0, count) if tensor.dim() == 1 else (0, 0, 0, count))


def _check_range(axis: str, start: int, stop: int, length: int) -> None:
    """Raise ValueError unless `start:stop` is a range within `0:length` that is not empty."""
    if not 0 <= start < stop <= length:
        raise ValueError(f"{axis} {start}:{stop} are not within 0:{length}")
