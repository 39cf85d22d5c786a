"""Makes any grouping of columns regular.

Act-order, a group cut between ranks and a short last group all come to the same thing: sort the columns by
group, and pad each group to whole granules, each with its own copy of the scale. `x` is gathered to match.
"""

import heapq
from dataclasses import dataclass
from itertools import accumulate, count

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.packing import ceil_div, round_up
from quantplug.weight import QuantWeight

STEP_COLUMNS = 128
PADDING = -1

_EVEN = (128, 64, 32, 16)
# Act-order deals each rank a share of every group, and the shares differ: 32 columns, give or take 5, at 4 ranks.
# Granules of several widths hold them with less padding than small ones do, and with fewer scales.
_MIXED = 25
# The widths of one step's granules, by their mean.
GRANULE_WIDTHS = {width: (width,) * (STEP_COLUMNS // width) for width in _EVEN} | {_MIXED: (40, 32, 32, 16, 8)}

_GATHER_COST = 1.1  # a gather adds about a tenth to the time of a small batch


@dataclass(frozen=True)
class ColumnPlan:
    granule: int
    sources: Tensor  # the column at each position, or PADDING; a whole number of steps long
    granule_group: Tensor  # the group of each granule

    @property
    def needs_gather(self) -> bool:
        positions = torch.arange(len(self.sources), device=self.sources.device)
        return not bool(((self.sources == positions) | (self.sources == PADDING)).all())

    def padded_to(self, positions: int) -> "ColumnPlan":
        added = positions - len(self.sources)
        granules = added // STEP_COLUMNS * len(GRANULE_WIDTHS[self.granule])
        return ColumnPlan(
            self.granule, pad(self.sources, (0, added), value=PADDING), pad(self.granule_group, (0, granules))
        )

    def position_granule(self) -> Tensor:
        widths = torch.tensor(GRANULE_WIDTHS[self.granule], device=self.sources.device)
        return torch.repeat_interleave(widths.repeat(len(self.sources) // STEP_COLUMNS))


def granule_starts(granule: int) -> list[int]:
    """Within a step."""
    return [0, *accumulate(GRANULE_WIDTHS[granule][:-1])]


def plan_columns(weight: QuantWeight, granule: int | None = None) -> ColumnPlan:
    """With no `granule`, the plan under which the kernels read the fewest bytes."""
    groups = weight.column_groups().cpu().long()
    if granule is not None:
        return _mixed_plan(groups) if granule == _MIXED else _even_plan(groups, granule)
    bits_per_granule = 8 * sum(table.element_size() for table in (weight.scales, weight.zeros) if table is not None)

    def cost(plan: ColumnPlan) -> float:
        bits = len(plan.sources) * weight.scheme.bits + len(plan.granule_group) * bits_per_granule
        return bits * (_GATHER_COST if plan.needs_gather else 1)

    plans = [_even_plan(groups, width) for width in _EVEN]
    if weight.column_group is not None and len(groups) >= 16 * weight.scales.shape[1]:
        plans.append(_mixed_plan(groups))
    return min(plans, key=cost)


def _even_plan(groups: Tensor, granule: int) -> ColumnPlan:
    sorted_groups, order = groups.sort(stable=True)
    sizes = groups.bincount()
    padding = -sizes % granule
    positions = torch.arange(len(groups), device="cpu") + (padding.cumsum(0) - padding)[sorted_groups]
    sources = torch.full((round_up(int(positions[-1]) + 1, STEP_COLUMNS),), PADDING, device="cpu")
    sources[positions] = order
    # A granule starts with a real column unless it is all padding, and then any group will do.
    return ColumnPlan(granule, sources, groups[sources[::granule]])


def _mixed_plan(groups: Tensor) -> ColumnPlan:
    columns = [part.tolist() for part in groups.argsort(stable=True).split(groups.bincount().tolist())]
    least_steps = ceil_div(sum(round_up(len(own), 8) for own in columns), STEP_COLUMNS)
    return next(plan for steps in count(least_steps) if (plan := _fill_mixed_granules(columns, steps)))


def _fill_mixed_granules(columns: list[list[int]], steps: int) -> ColumnPlan | None:
    """The widest free granule goes to the group with the most columns left. None if some remain."""
    widths = GRANULE_WIDTHS[_MIXED] * steps
    starts = [0, *accumulate(widths)]
    sources, granule_group = [PADDING] * starts[-1], [0] * len(widths)
    waiting = sorted((-len(own), group, own) for group, own in enumerate(columns) if own)
    for granule in sorted(range(len(widths)), key=lambda granule: -widths[granule]):
        if not waiting:
            break
        _, group, own = heapq.heappop(waiting)
        taken, rest = own[: widths[granule]], own[widths[granule] :]
        sources[starts[granule] : starts[granule] + len(taken)], granule_group[granule] = taken, group
        if rest:
            heapq.heappush(waiting, (-len(rest), group, rest))
    if waiting:
        return None
    return ColumnPlan(_MIXED, torch.tensor(sources, device="cpu"), torch.tensor(granule_group, device="cpu"))
