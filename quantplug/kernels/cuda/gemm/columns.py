"""Makes any grouping of columns regular.

The kernels walk along a row in steps of 128 columns. A step is divided into granules: runs of columns that share one
stored scale.

Act-order, a group cut between ranks and a short last group all come to the same thing: sort the columns by
group, and pad each group to whole granules, each with its own copy of the scale. `x` is gathered to match.
"""

import heapq
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.packing import ceil_div, round_up
from quantplug.weight import QuantWeight

STEP_COLUMNS = 128
PADDING = -1

_EVEN_GRANULES = (128, 64, 32, 16)
# Act-order deals each rank a share of every group, and the shares differ: 32 columns, give or take 5, at 4 ranks.
# Granules of several widths hold them with less padding than small ones do, and with fewer scales.
_MIXED_GRANULE = 25
# The widths of the granules in one step. The key is their mean, rounded down, which the code calls `granule`.
GRANULE_WIDTHS = {width: (width,) * (STEP_COLUMNS // width) for width in _EVEN_GRANULES}
GRANULE_WIDTHS[_MIXED_GRANULE] = (40, 32, 32, 16, 8)

_GATHER_COST = 1.1  # A gather adds about a tenth to the time of a small batch.


@dataclass(frozen=True)
class ColumnPlan:
    """The order in which a weight's columns are stored, and the group that each granule belongs to."""

    granule: int  # a key of `GRANULE_WIDTHS`
    sources: Tensor  # the column at each position, or PADDING; a whole number of steps long
    granule_group: Tensor  # the group of each granule

    @property
    def needs_gather(self) -> bool:
        """Return whether any column has moved, so that `x` must be reordered too."""
        positions = torch.arange(len(self.sources), device=self.sources.device)
        return not bool(((self.sources == positions) | (self.sources == PADDING)).all())

    def padded_to(self, positions: int) -> "ColumnPlan":
        """Return the plan with steps of padding appended, so that it has this many positions."""
        added = positions - len(self.sources)
        added_granules = added // STEP_COLUMNS * len(GRANULE_WIDTHS[self.granule])
        sources = pad(self.sources, (0, added), value=PADDING)
        return ColumnPlan(self.granule, sources, pad(self.granule_group, (0, added_granules)))

    def position_granule(self) -> Tensor:
        """Return the index of the granule that each position lies in."""
        widths = torch.tensor(GRANULE_WIDTHS[self.granule], device=self.sources.device)
        return torch.repeat_interleave(widths.repeat(len(self.sources) // STEP_COLUMNS))


def granule_starts(granule: int) -> list[int]:
    """Return the first position of each granule within a step."""
    return [0, *accumulate(GRANULE_WIDTHS[granule][:-1])]


def plan_columns(weight: QuantWeight, granule: int | None = None) -> ColumnPlan:
    """Return the plan for this `granule`, or with none the cheapest plan: fewest bytes read, and a gather counted."""
    groups = weight.column_groups().cpu().long()
    if granule is not None:
        return _mixed_plan(groups) if granule == _MIXED_GRANULE else _even_plan(groups, granule)
    bits_per_granule = 8 * sum(table.element_size() for table in (weight.scales, weight.zeros) if table is not None)

    def cost(plan: ColumnPlan) -> float:
        bits = len(plan.sources) * weight.scheme.bits + len(plan.granule_group) * bits_per_granule
        return bits * (_GATHER_COST if plan.needs_gather else 1)

    plans = [_even_plan(groups, width) for width in _EVEN_GRANULES]
    if weight.column_group is not None and len(groups) >= 16 * weight.scales.shape[1]:
        plans.append(_mixed_plan(groups))
    return min(plans, key=cost)


def _even_plan(groups: Tensor, granule: int) -> ColumnPlan:
    """Sort the columns by their `groups`, and pad each group to a multiple of `granule`."""
    sorted_groups, order = groups.sort(stable=True)
    sizes = groups.bincount()
    padding = -sizes % granule
    padding_before = padding.cumsum(0) - padding
    positions = torch.arange(len(groups), device="cpu") + padding_before[sorted_groups]
    sources = torch.full((round_up(int(positions[-1]) + 1, STEP_COLUMNS),), PADDING, device="cpu")
    sources[positions] = order
    # A granule starts with a real column unless it is all padding, and then any group will do.
    return ColumnPlan(granule, sources, groups[sources[::granule]])


def _mixed_plan(groups: Tensor) -> ColumnPlan:
    """Fit the groups into granules of mixed widths, adding steps until all columns fit."""
    group_columns = [part.tolist() for part in groups.argsort(stable=True).split(groups.bincount().tolist())]
    steps = ceil_div(sum(round_up(len(columns), 8) for columns in group_columns), STEP_COLUMNS)
    while (plan := _fill_mixed_granules(group_columns, steps)) is None:
        steps += 1
    return plan


def _fill_mixed_granules(group_columns: list[list[int]], steps: int) -> ColumnPlan | None:
    """Give the widest free granule to the group with the most columns left. Return None if columns remain."""
    widths = GRANULE_WIDTHS[_MIXED_GRANULE] * steps
    starts = [0, *accumulate(widths)]
    sources = [PADDING] * starts[-1]
    granule_group = [0] * len(widths)
    # A sorted list is a valid heap. Its top is the group with the most columns.
    waiting = sorted((-len(columns), group, columns) for group, columns in enumerate(group_columns) if columns)
    for granule in sorted(range(len(widths)), key=lambda granule: -widths[granule]):
        if not waiting:
            break
        _, group, columns = heapq.heappop(waiting)
        taken = columns[: widths[granule]]
        rest = columns[widths[granule] :]
        sources[starts[granule] : starts[granule] + len(taken)] = taken
        granule_group[granule] = group
        if rest:
            heapq.heappush(waiting, (-len(rest), group, rest))
    if waiting:
        return None
    return ColumnPlan(_MIXED_GRANULE, torch.tensor(sources, device="cpu"), torch.tensor(granule_group, device="cpu"))
