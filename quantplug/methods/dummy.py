"""Random weights that have the form of a checkpoint's own."""

from dataclasses import replace

import torch

from quantplug.formats.config import LayerSettings
from quantplug.quantizer import random_weight
from quantplug.weight import QuantWeight


def dummy_weight(
    settings: LayerSettings, rows: int, columns: int, scale_dtype: torch.dtype, device: torch.device
) -> QuantWeight:
    weight = random_weight(settings.scheme, rows, columns, scale_dtype, device)
    if settings.act_order:
        # Layers that share an input share their order, so all get the same one.
        order = torch.randperm(columns, generator=torch.Generator().manual_seed(0), device="cpu")
        return replace(weight, column_group=weight.column_groups()[order.to(device)])
    if settings.down_columns:
        period = max(rows // (settings.group_size or rows), 1)
        row_group = torch.arange(rows, dtype=torch.int32, device=device) % period
        return replace(weight, row_group=row_group).without_unused_scales()
    return weight
