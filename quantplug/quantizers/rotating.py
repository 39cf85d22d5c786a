"""Chooses the rotation of a layer's input."""

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.rotation import Rotation

_FLOOR = 0.01  # of the median, so that a column that the samples leave idle gets no extreme scale
_LARGEST_SCALE = 32.0


def plain_rotation(order: int, columns: int, device: torch.device) -> Rotation:
    """The Hadamard blocks alone, which need no data."""
    if columns % order:
        raise CheckpointError(f"+rotate needs a multiple of {order} inputs, not {columns}; skip this layer, or drop it")
    return Rotation(order, torch.ones(columns, dtype=torch.float16, device=device))


def balancing_rotation(order: int, dense: Tensor, input_squares: Tensor) -> Rotation:
    """Evens out the columns before the blocks mix them.

    Were all rounding errors made up for, the best scale would be a column's strength in the weights. Were none, it
    would be the root of that over its strength in the inputs. Halfway between the two does best.
    """
    of_weights, of_inputs = (own + _FLOOR * own.median() for own in (dense.square().sum(0), input_squares))
    scales = of_weights**0.375 / of_inputs**0.125
    scales = (scales / scales.nanmedian()).nan_to_num(1).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
    return Rotation(order, plain_rotation(order, len(scales), dense.device).scales.copy_(scales))
