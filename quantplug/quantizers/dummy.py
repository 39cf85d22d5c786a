"""Random weights in a given scheme, for dummy loading, self-tests and tuning."""

from dataclasses import replace

import torch

from quantplug.packing import ceil_div
from quantplug.quantizers.rotating import plain_rotation
from quantplug.quantizers.rounding import round_to_nearest
from quantplug.scheme import Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight


def random_weight(
    scheme: Scheme,
    rows: int,
    columns: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    act_order: bool = False,
    down_columns: bool = False,
) -> QuantWeight:
    """Return random codes, under scales that keep the activations near 1.

    With `down_columns`, the scheme's group size counts rows.
    """
    if scheme.rotation:
        weight = random_weight(
            scheme.unrotated(), rows, columns, dtype, device, act_order=act_order, down_columns=down_columns
        )
        return weight.with_rotation(plain_rotation(scheme.rotation, columns, device))
    if down_columns:
        period = max(rows // (scheme.group_size or rows), 1)
        weight = random_weight(replace(scheme, group_size=1), rows, columns, dtype, device)
        row_group = torch.arange(rows, dtype=torch.int32, device=device) % period
        return replace(weight, row_group=row_group).without_unused_scales()
    if act_order:
        # Layers that share an input share their column order, so the seed is fixed.
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(0), device="cpu")
        weight = random_weight(scheme, rows, columns, dtype, device)
        return replace(weight, column_group=weight.column_groups()[order.to(device)])
    if scheme.code is not Code.INTEGER:  # random bit patterns could be NaN
        return round_to_nearest(torch.randn(rows, columns, dtype=dtype, device=device) / columns**0.5, scheme)
    table_shape = (rows, scheme.group_count(columns))
    codes = torch.randint(256, (rows, ceil_div(columns * scheme.bits, 8)), dtype=torch.uint8, device=device)
    scales = (torch.rand(table_shape, device=device) + 0.5) / (scheme.middle_code * columns**0.5)
    if scheme.symmetric:  # real ones have either sign, so a kernel's self-test must meet both
        scales[::2, ::2].neg_()
    zeros = {
        ZeroPoint.SYMMETRIC: None,
        ZeroPoint.INTEGER: torch.randint(1 << scheme.bits, table_shape, dtype=torch.uint8, device=device),
        ZeroPoint.FLOAT: (torch.rand(table_shape, device=device) * scheme.largest_code).to(dtype),
    }[scheme.zero_point]
    return QuantWeight(scheme, columns, codes, scales.to(dtype), zeros)
