"""Makes any grouping of columns regular.

Act-order, a group cut between ranks and a short last group all come to the same thing: sort the columns by
group, and pad each group to whole granules, each with its own copy of the scale. `x` is gathered to match.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantplug.packing import round_up
from quantplug.weight import QuantWeight

STEP_COLUMNS = 128
GRANULES = (128, 64, 32, 16)
PADDING = -1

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


def plan_columns(weight: QuantWeight) -> ColumnPlan:
    """The plan under which the kernels read the fewest bytes."""
    groups = weight.column_groups().cpu().long()
    bits_per_granule = 8 * sum(table.element_size() for table in (weight.scales, weight.zeros) if table is not None)

    def cost(plan: ColumnPlan) -> float:
        bits = len(plan.sources) * (weight.scheme.bits + bits_per_granule / plan.granule)
        return bits * (_GATHER_COST if plan.needs_gather else 1)

    return min((_plan(groups, granule) for granule in GRANULES), key=cost)


def _plan(groups: Tensor, granule: int) -> ColumnPlan:
    sorted_groups, order = groups.sort(stable=True)
    sizes = groups.bincount()
    padding = -sizes % granule
    positions = torch.arange(len(groups), device="cpu") + (padding.cumsum(0) - padding)[sorted_groups]
    sources = torch.full((round_up(int(positions[-1]) + 1, STEP_COLUMNS),), PADDING, device="cpu")
    sources[positions] = order
    # A granule starts with a real column unless it is all padding, and then any group will do.
    return ColumnPlan(granule, sources, groups[sources[::granule]])
