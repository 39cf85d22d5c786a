"""Rounds weights so that a layer's outputs stay close, given statistics of its inputs.

1. The weights move toward those that give the dense model's outputs from the quantized model's inputs. That mends
   part of the error of earlier layers, as GPTAQ and Qronos do.
2. Each group's scale is fixed. So the file needs no column order, and stays on every reader's fast path.
3. Columns are rounded from the most important to the least, and each makes up for the errors so far, as in GPTQ.
4. Each column is rounded again, given the errors of all others.

Where the outputs' gradients are known, step 4 gives way to a better one: the rows are rounded in slabs, and each slab
also makes up for the errors of those before it, as in YAQA.

With a rotation, the statistics are turned first, and all of this happens to the rotated weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from quantplug.errors import CheckpointError
from quantplug.packing import pack
from quantplug.quantizers import quantize
from quantplug.quantizers.rotating import balancing_rotation, plain_rotation
from quantplug.quantizers.rounding import storable_scales, working_chunks
from quantplug.rotation import Rotation
from quantplug.scheme import Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

# As shares of the mean of the Hessian's diagonal. The fewer tokens a column, the less the Hessian holds for other text.
_LEAST_DAMPING, _DAMPING_AT_ONE_TOKEN = 0.02, 1.5
_RANGES = torch.linspace(1.05, 0.5, 23, device="cpu").tolist()  # to try, as shares of a group's own
_REFINEMENTS = 2  # they take 4% off the squared error, and two more would take 1%
# More slabs are more accurate, but each costs a pass over the columns.
_LEAST_SLABS, _SLAB_COLUMNS, _LEAST_SLAB_ROWS = 16, 1 << 15, 16
_MOST_ROWS_A_TOKEN = 2  # beyond that, the gradients tell little of how the rows act together
_LAZY_COLUMNS = 128  # their errors reach the other columns in one GEMM


class Statistics:
    """Of the input that these float32 `[out, in]` matrices share."""

    def __init__(self, matrices: Sequence[Tensor], is_expert: bool = False) -> None:
        self.is_expert = is_expert
        self.heights, self.dense = [len(matrix) for matrix in matrices], torch.cat(list(matrices))
        rows, columns = self.dense.shape
        self.hessian = self.dense.new_zeros(columns, columns)
        self.misses = self.dense.new_zeros(2, columns, rows)  # inputs times missed outputs, for each half of the tokens
        self.tokens = 0
        self.probe = self.dense.new_zeros(0, columns)  # the tokens for which each one's error is wanted
        self.gradients = self.dense.new_zeros(0, rows)  # of the outputs, a row a token

    def add(self, x: Tensor, input_error: Tensor | None = None, output_error: Tensor | None = None) -> None:
        """All have a row a token. The errors are the dense model's values minus the quantized model's."""
        self.hessian.addmm_(x.T, x)
        self.tokens += len(x)
        for misses, half in zip(self.misses, (slice(len(x) // 2), slice(len(x) // 2, None)), strict=True):
            if input_error is not None:
                misses += torch.linalg.multi_dot([x[half].T, input_error[half], self.dense.T])
            if output_error is not None:
                misses.addmm_(x[half].T, output_error[half])

    def rotate(self, order: int) -> Rotation:
        """They become those of the rotated input. Experts get no scales, since a token is rotated once for all."""
        rotation = plain_rotation(order, len(self.hessian), self.hessian.device)
        if self.tokens and not self.is_expert:
            rotation = balancing_rotation(order, self.dense, self.hessian.diagonal())
        for matrix in (self.hessian, self.hessian.T, *self.misses.mT, self.probe):
            for rows in working_chunks(matrix):
                matrix[rows] = rotation(matrix[rows])
        self.dense = rotation.of_weights(self.dense)
        return rotation


@dataclass(frozen=True)
class Rounded:
    weights: list[QuantWeight]
    errors: Tensor  # for each output: the square of what rounding adds to it, summed over the tokens
    token_errors: Tensor  # for each token of the probe: the same, summed over the outputs


def quantize_calibrated(batch: Sequence[Statistics], scheme: Scheme, dtype: torch.dtype) -> list[list[Rounded]]:
    """One result for each matrix of each input. All inputs have one shape, and share the launches of the column loop.

    `dtype` is the model's own.
    """
    orders, factors, moved, grids = [], [], [], []
    for statistics in batch:
        rotation = statistics.rotate(scheme.rotation) if scheme.rotation else None
        if not (statistics.hessian.diagonal().isfinite().all() and statistics.misses.isfinite().all()):
            raise CheckpointError("its inputs overflow or hold NaN on the calibration samples")
        order, factor = _factorize(statistics.hessian, statistics.tokens)
        target = statistics.dense.T[order] + _step(factor, statistics.misses[:, order])
        importance, matrices = factor.diagonal().square()[order.argsort()], target[order.argsort()].T
        plain = (_grid(matrix, importance, scheme.unrotated(), dtype) for matrix in matrices.split(statistics.heights))
        grids.append([grid.with_rotation(rotation) for grid in plain])
        orders.append(order)
        factors.append(factor.T)
        moved.append(target)

    scales, zeros = (torch.stack(table) for table in zip(*map(_tables, grids), strict=True))
    groups, targets = grids[0][0].column_groups().long()[torch.stack(orders)], torch.stack(moved)
    upper = torch.stack(factors) if len(batch) > 1 else factors[0][None]  # it may take gigabytes
    del factors, moved
    errors = torch.zeros_like(targets)
    if len(batch) == 1 and targets.shape[2] <= _MOST_ROWS_A_TOKEN * len(batch[0].gradients):
        codes = _round_slabs(batch[0].gradients, targets, errors, upper, scales, zeros, groups, scheme)
    else:
        for couplings in (upper, *[upper.mT @ upper] * _REFINEMENTS):
            codes = _round_columns(targets, errors, couplings, scales, zeros, groups, scheme)
    results, losses = [], (upper @ errors).square_().sum(1)
    for index, (statistics, order) in enumerate(zip(batch, orders, strict=True)):
        fields = codes[index, order.argsort()].T.contiguous().split(statistics.heights)
        weights = [
            [replace(grid, codes=pack(own, scheme.bits))] for grid, own in zip(grids[index], fields, strict=True)
        ]
        probed = (statistics.probe[:, order] @ errors[index]).square_().split(statistics.heights, 1)
        results.append(list(map(Rounded, weights, losses[index].split(statistics.heights), (p.sum(1) for p in probed))))
    return results


def _factorize(hessian: Tensor, tokens: int, evenness: float = 1.0) -> tuple[Tensor, Tensor]:
    """The columns by rising importance, and the Cholesky factor of the damped Hessian in that order.

    With an `evenness` of 1 all columns are damped alike, and with 0 each by its own importance.
    """
    order = hessian.diagonal().argsort(stable=True)
    hessian = hessian[order][:, order]  # in one step, CUDA would expand both indices to its size
    share = _LEAST_DAMPING + _DAMPING_AT_ONE_TOKEN * len(order) / max(tokens, 1)
    mean = hessian.diagonal().mean().item() or 1.0  # inputs may be all zero
    damping = share * (evenness * mean + (1 - evenness) * hessian.diagonal())
    for growth in (1, 10, 100, 1000):  # rounding can leave a singular Hessian slightly indefinite
        hessian.diagonal().add_(damping * growth)
        factor, failure = torch.linalg.cholesky_ex(hessian)
        if not failure and factor.diagonal().isfinite().all():
            return order, factor
    raise CheckpointError("the Hessian of its inputs cannot be factorized")


def _step(factor: Tensor, misses: Tensor) -> Tensor:
    """The least-squares step toward the dense model's outputs, shortened by the share of it that is noise.

    What the two halves of the tokens agree on is no noise.
    """
    first, second = (torch.linalg.solve_triangular(factor, half, upper=False) for half in misses)
    whole = first + second
    share = (4 * (first * second).sum() / whole.square().sum()).nan_to_num(0).clamp(0, 1)
    return torch.linalg.solve_triangular(factor.T, whole.mul_(share), upper=True)


def _grid(dense: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype) -> QuantWeight:
    """A weight with the final scales and zero-points. Its codes are yet to be replaced."""
    plain = quantize(dense.to(dtype).contiguous(), scheme)
    if scheme.code is not Code.INTEGER or plain.scheme.zero_point is ZeroPoint.FLOAT:
        return plain
    size = min(scheme.group_size or len(importance), len(importance))

    def grouped(values: Tensor) -> Tensor:
        return pad(values, (0, -values.shape[-1] % size)).contiguous().unflatten(-1, (-1, size))

    found = [_search(grouped(dense[rows]), grouped(importance), scheme) for rows in working_chunks(dense)]
    scales, zeros = (torch.cat(table)[..., 0] for table in zip(*found, strict=True))
    scales = storable_scales(scales.abs(), dtype).copysign(scales.sign().to(torch.int8))
    return replace(plain, scales=scales, zeros=None if scheme.symmetric else zeros.to(torch.uint8))


def _search(groups: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """For each of `[rows, groups, size]`, the scale and the zero-point with the least weighted error."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if scheme.symmetric:  # there is one more negative code, which the scale's sign gives to the largest weight
        full, zeros = -high.where(high > -low, low) / scheme.middle_code, torch.full_like(low, scheme.middle_code)
    else:
        full = (high - low) / scheme.largest_code
        zeros = (-low / full).nan_to_num(0).round()
    steps, lowest, highest = groups / full.masked_fill(full == 0, 1), -zeros, scheme.largest_code - zeros
    errors = []
    for share in _RANGES:
        nearest = (steps / share).round_().clamp_(lowest, highest)
        errors.append(nearest.mul_(share).sub_(steps).square_().mul_(importance).sum(-1, keepdim=True))
    return full * full.new_tensor(_RANGES)[torch.stack(errors, -1).argmin(-1)], zeros


def _tables(grids: Sequence[QuantWeight]) -> tuple[Tensor, Tensor]:
    """The scales and zero-points of all their rows, as float32 `[column groups, rows]`."""
    scales, zeros = [], []
    for grid in (grid.with_scales_by_row() for grid in grids):
        scales.append(grid.scales.float() * (1 if grid.row_scale is None else grid.row_scale[:, None]))
        implied = grid.scheme.middle_code if grid.scheme.code is Code.INTEGER else 0
        zeros.append(torch.full_like(scales[-1], implied) if grid.zeros is None else grid.zeros.float())
    return torch.cat(scales).T, torch.cat(zeros).T


def _round_slabs(
    gradients: Tensor,
    targets: Tensor,
    errors: Tensor,
    upper: Tensor,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor,
    scheme: Scheme,
) -> Tensor:
    """As `_round_columns`, for a batch of one. `errors` leaves out what a slab does to make up for earlier ones."""
    order, factor = _factorize(gradients.T @ gradients, len(gradients), evenness=0.01)
    codes, missed = torch.empty_like(targets, dtype=torch.uint8), torch.zeros_like(targets[0])
    height = max(len(order) // max(_SLAB_COLUMNS // len(missed), _LEAST_SLABS), _LEAST_SLAB_ROWS)
    for stop in range(len(order), 0, -height):
        span = slice(max(stop - height, 0), stop)
        rows, pull = order[span], missed[:, stop:] @ factor[stop:, span]
        shift = torch.linalg.solve_triangular(factor[span, span], pull, upper=False, left=False)
        own = torch.zeros_like(shift[None])
        tables = scales[..., rows], zeros[..., rows], groups
        codes[..., rows] = _round_columns(targets[..., rows] + shift, own, upper, *tables, scheme)
        errors[..., rows], missed[:, span] = own, own[0] - shift
    return codes


def _round_columns(
    targets: Tensor, errors: Tensor, couplings: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, scheme: Scheme
) -> Tensor:
    """`[batch, columns, rows]` -> uint8 codes of that shape. `errors` becomes the targets minus what those mean.

    From the last column to the first, column `i` brings row `i` of `couplings @ errors` as near to 0 as it can. With
    the Hessian's upper factor and no errors yet, that is GPTQ. With the Hessian itself, it is coordinate descent.
    """
    codes = torch.empty_like(targets, dtype=torch.uint8)
    each, nearest = torch.arange(len(targets), device=targets.device)[:, None], _nearest(scheme, targets.device)
    for stop in range(targets.shape[1], 0, -_LAZY_COLUMNS):
        span = slice(max(stop - _LAZY_COLUMNS, 0), stop)
        scale, own_errors = scales[each, groups[:, span]], errors[:, span]
        shifted = targets[:, span] + zeros[each, groups[:, span]] * scale  # so that a value is a multiple of its scale
        feedback = couplings[:, span] / couplings[:, span, span].diagonal(dim1=1, dim2=2)[..., None]
        within, values = feedback[..., span].clone(), torch.empty_like(scale)
        within.diagonal(dim1=1, dim2=2).zero_()
        feedback[..., span] = 0
        tables = shifted.baddbmm(feedback, errors), within, scale.masked_fill(scale == 0, 1), scale, shifted
        columns = zip(*(table.split(1, 1) for table in (*tables, values, own_errors)), strict=True)
        # On a GPU, the launches of this loop are most of the time: five a column for integers, with no waiting.
        for wanted, shares, divisor, step, exact, value, error in reversed(list(columns)):
            nearest(wanted.baddbmm_(shares, own_errors).div_(divisor), value)
            torch.addcmul(exact, value, step, value=-1, out=error)
        codes[:, span] = values if scheme.code is Code.INTEGER else scheme.code.nearest(values)
    return codes


def _nearest(scheme: Scheme, device: torch.device) -> Callable[[Tensor, Tensor], object]:
    """A function that writes the codes' nearest values to its second argument. `Code.nearest` waits for the device."""
    if scheme.code is Code.INTEGER:
        return lambda x, out: torch.clamp(x.round_(), 0, scheme.largest_code, out=out)
    values = scheme.code.values(torch.arange(1 << scheme.bits, device=device).byte(), torch.float32)
    levels = values[values.isfinite()].unique()
    borders = (levels[1:] + levels[:-1]) / 2
    return lambda x, out: out.copy_(levels[torch.bucketize(x.contiguous(), borders)])
