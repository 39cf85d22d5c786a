"""Chooses the rotation of a layer's input."""

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.rotation import Rotation

# This share of the median is added to each column's energy, so that a column that is idle gets no extreme scale.
_FLOOR = 0.01
_LARGEST_SCALE = 32.0


def plain_rotation(order: int, columns: int, device: torch.device) -> Rotation:
    """Return the rotation by Hadamard blocks alone. Its scales are all 1, so it needs no calibration data.

    Refuse a width that is no multiple of the blocks' order.
    """
    if columns % order:
        raise CheckpointError(f"+rotate needs a multiple of {order} inputs, not {columns}; skip the layer or +rotate")
    return Rotation(order, torch.ones(columns, dtype=torch.float16, device=device))


def balancing_rotation(order: int, dense: Tensor, input_squares: Tensor) -> Rotation:
    """Return a rotation whose scales even out the columns before the Hadamard blocks mix them.

    If every rounding error were compensated, the best scale would be the column's norm in the weights. If none were,
    it would be the square root of that norm over the column's norm in the inputs. The geometric mean does best.
    """
    weight_squares = dense.square().sum(0)
    weight_energy = weight_squares + _FLOOR * weight_squares.median()
    input_energy = input_squares + _FLOOR * input_squares.median()
    scales = weight_energy**0.375 / input_energy**0.125
    scales = (scales / scales.nanmedian()).nan_to_num(1).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
    rotation = plain_rotation(order, len(scales), dense.device)
    rotation.scales.copy_(scales)
    return rotation
