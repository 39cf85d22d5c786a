"""A weight, or a stack of them, as the tensors that the tuned kernels keep; and back. Needs no GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantplug.kernels.base import Prepared, Spec
from quantplug.kernels.cuda import layout
from quantplug.kernels.cuda.columns import GRANULE_WIDTHS, PADDING, STEP_COLUMNS, ColumnPlan, plan_columns
from quantplug.kernels.cuda.tiles import Shape
from quantplug.packing import ceil_div, round_up
from quantplug.weight import QuantWeight, concat_rows, unless_consecutive


def pack_weights(weights: Sequence[QuantWeight]) -> tuple[dict[str, Tensor], int]:
    """The tensors, with a row a weight in those that describe columns, and the granule."""
    weights = [weight.with_scales_by_row() for weight in weights]
    first, plan = weights[0], plan_columns(weights[0])
    if all(first.is_like(weight) for weight in weights[1:]) and first.out_features % layout.TILE_ROWS == 0:
        plans, pieces = [plan] * len(weights), [(concat_rows(weights), plan)]
    else:
        plans = [plan, *(plan_columns(weight, plan.granule) for weight in weights[1:])]
        positions, groups = max(len(each.sources) for each in plans), max(w.scales.shape[1] for w in weights)
        plans = [each.padded_to(positions) for each in plans]
        pieces = list(zip([w.with_column_groups(groups) if groups > 1 else w for w in weights], plans, strict=True))
    tensors = {
        "qweight": _side_by_side([layout.pack_codes(*piece) for piece in pieces]),
        "scales": _side_by_side([layout.pack_groups(*piece) for piece in pieces]),
        "granule_group": torch.stack([each.granule_group for each in plans]).to(first.device, torch.int32),
    }
    if any(each.needs_gather for _, each in pieces):
        sources = torch.stack([each.sources for each in plans])
        past_x = round_up(first.in_features, 8)
        tensors["gather"] = sources.masked_fill(sources == PADDING, past_x).to(torch.int16).to(first.device)  # unsigned
    return tensors, plan.granule


def unpack_weight(prepared: Prepared, expert: int = 0) -> QuantWeight:
    spec, plan = prepared.spec, _stored_plan(prepared, expert)
    shape = shape_of(spec, prepared.tensors["qweight"].numel())
    encoding, tiles = shape.encoding, (spec.experts or 1, shape.row_tiles)
    codes = prepared.tensors["qweight"].view(1 if encoding.fp8 else shape.steps, *tiles, -1)[:, expert]
    groups = prepared.tensors["scales"].view(-1, *tiles, encoding.group_tile_bytes)[:, expert]
    scales, zeros = layout.unpack_groups(groups, encoding, shape.rows)

    column_granule = plan.position_granule()[layout.positions_of_columns(plan.sources)]
    used, column_group = plan.granule_group[column_granule].unique(return_inverse=True)
    first_granule = (plan.granule_group == used[:, None]).byte().argmax(1)
    return QuantWeight(
        spec.scheme,
        spec.in_features,
        layout.unpack_codes(codes, encoding, shape.rows, plan.sources),
        scales[:, first_granule],
        None if zeros is None else zeros[:, first_granule],
        column_group=unless_consecutive(column_group, spec.scheme),
    )


def shape_of(spec: Spec, code_bytes: int) -> Shape:
    assert spec.granule is not None
    dtypes = spec.scale_dtype, spec.zero_dtype, spec.activation_dtype
    encoding = layout.Encoding(spec.scheme.bits, spec.granule, *dtypes, spec.scheme.fp8, spec.experts is not None)
    stored_tiles = (spec.experts or 1) * ceil_div(spec.out_features, layout.TILE_ROWS)
    steps = code_bytes // encoding.code_tile_bytes // stored_tiles
    return Shape(encoding, spec.out_features, steps, "gather" in spec.tensor_names)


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
