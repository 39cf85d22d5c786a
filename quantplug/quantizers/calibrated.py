"""Rounds weights so that a layer's outputs stay close to the dense model's, given statistics of its inputs.

1. The weights move toward those that give the dense model's outputs from the quantized model's inputs. That corrects
   part of the error of earlier layers, as GPTAQ and Qronos do.
2. Each group's scale is fixed. So the file needs no act-order, and stays on every reader's fast path.
3. Columns are rounded from the most important to the least, and each compensates for the errors so far, as in GPTQ.
4. Each column is rounded again, given the errors of all others.

Where the outputs' gradients are known, step 4 gives way to a better one: the rows are rounded in slabs, and each slab
also compensates for the errors of the slabs before it, as in YAQA.

With a rotation, the statistics are rotated first, and all of this happens to the rotated weights.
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
from quantplug.quantizers.rounding import range_scales, storable_scales, working_chunks
from quantplug.rotation import Rotation
from quantplug.scheme import Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

# Damping is a share of the mean of the Hessian's diagonal. It grows with the columns per token, because a Hessian from
# few tokens says less about other text.
_MIN_DAMPING = 0.02
_DAMPING_AT_ONE_TOKEN = 1.5
_CLIP_RATIOS = torch.linspace(1.05, 0.5, 23, device="cpu").tolist()  # grid ranges to try, as shares of a group's range
_REFINEMENTS = 2  # repeats of step 4. They take 4% off the squared error, and two more would take 1%
# More slabs are more accurate, but each costs a pass over the columns.
_MIN_SLABS = 16
_SLAB_COLUMNS = 1 << 15  # a narrow matrix gets more slabs, until their passes round this many columns in all
_MIN_SLAB_ROWS = 16
_MAX_ROWS_PER_TOKEN = 2  # with more rows, the gradients tell little of how the rows act together
_LAZY_COLUMNS = 128  # the errors of a block of this many columns reach the other columns in one GEMM


class Statistics:
    """The calibration statistics of one input, which the given float32 `[out, in]` matrices share."""

    def __init__(self, matrices: Sequence[Tensor], is_expert: bool = False) -> None:
        self.is_expert = is_expert
        self.row_counts = [len(matrix) for matrix in matrices]
        self.dense = torch.cat(list(matrices))
        rows, columns = self.dense.shape
        self.hessian = self.dense.new_zeros(columns, columns)
        # `x.T @ (the dense model's outputs - the outputs from x)`, kept apart for two halves of the tokens.
        self.error_correlations = self.dense.new_zeros(2, columns, rows)
        self.tokens = 0
        self.probe = self.dense.new_zeros(0, columns)  # the inputs for which `Rounded.token_errors` is wanted
        self.gradients = self.dense.new_zeros(0, rows)  # the gradients of the outputs, one row for each token

    def add(self, x: Tensor, input_error: Tensor | None = None, output_error: Tensor | None = None) -> None:
        """Accumulate the quantized model's inputs `x`.

        Each argument has one row for each token. The errors are the dense model's values minus the quantized model's.
        """
        self.hessian.addmm_(x.T, x)
        self.tokens += len(x)
        halves = slice(len(x) // 2), slice(len(x) // 2, None)
        for correlation, half in zip(self.error_correlations, halves, strict=True):
            if input_error is not None:
                correlation += torch.linalg.multi_dot([x[half].T, input_error[half], self.dense.T])
            if output_error is not None:
                correlation.addmm_(x[half].T, output_error[half])

    def rotate(self, order: int) -> Rotation:
        """Choose a rotation, apply it to the statistics and the weights in place, and return it.

        An expert's rotation has no scales, because a token is rotated once for all experts.
        """
        rotation = plain_rotation(order, len(self.hessian), self.hessian.device)
        if self.tokens and not self.is_expert:
            rotation = balancing_rotation(order, self.dense, self.hessian.diagonal())
        for matrix in (self.hessian, self.hessian.T, *self.error_correlations.mT, self.probe):
            for rows in working_chunks(matrix):
                matrix[rows] = rotation(matrix[rows])
        self.dense = rotation.rotate_weights(self.dense)
        return rotation


@dataclass(frozen=True)
class Rounded:
    """The quantized weight of one matrix, and the error that rounding adds to its outputs."""

    weights: list[QuantWeight]
    errors: Tensor  # for each output: the squared error, summed over the tokens
    token_errors: Tensor  # for each token of `Statistics.probe`: the squared error, summed over the outputs


def quantize_calibrated(batch: Sequence[Statistics], scheme: Scheme, dtype: torch.dtype) -> list[list[Rounded]]:
    """Quantize every matrix of every input in `batch`, and return one list of results for each input.

    All inputs have one shape, so that they share the kernel launches of the column loop. `dtype` is the model's dtype.
    Raise if an input's statistics are not finite.
    """
    orders = []
    factors = []
    corrected = []
    grids = []
    for statistics in batch:
        rotation = statistics.rotate(scheme.rotation) if scheme.rotation else None
        if not (statistics.hessian.diagonal().isfinite().all() and statistics.error_correlations.isfinite().all()):
            raise CheckpointError("its inputs overflow or hold NaN on the calibration samples")
        order, factor = _factorize(statistics.hessian, statistics.tokens)
        target = statistics.dense.T[order] + _correction(factor, statistics.error_correlations[:, order])
        inverse_order = order.argsort()
        importance = factor.diagonal().square()[inverse_order]
        matrices = target[inverse_order].T.split(statistics.row_counts)
        unrotated = [_choose_grid(matrix, importance, scheme.unrotated(), dtype) for matrix in matrices]
        grids.append([grid.with_rotation(rotation) for grid in unrotated])
        orders.append(order)
        factors.append(factor.T)
        corrected.append(target)

    # From here on, weights are `[batch, columns, rows]`, with the columns by rising importance.
    scales, zeros = (torch.stack(tables) for tables in zip(*map(_scales_and_zeros, grids), strict=True))
    groups = grids[0][0].column_groups().long()[torch.stack(orders)]
    targets = torch.stack(corrected)
    upper = torch.stack(factors) if len(batch) > 1 else factors[0][None]  # a copy of one factor may take gigabytes
    del factors, corrected
    errors = torch.zeros_like(targets)
    if len(batch) == 1 and targets.shape[2] <= _MAX_ROWS_PER_TOKEN * len(batch[0].gradients):
        codes = _round_slabs(batch[0].gradients, targets, errors, upper, scales, zeros, groups, scheme)
    else:
        codes = _round_columns(targets, errors, upper, scales, zeros, groups, scheme)
        hessians = upper.mT @ upper
        for _ in range(_REFINEMENTS):
            codes = _round_columns(targets, errors, hessians, scales, zeros, groups, scheme)

    output_errors = (upper @ errors).square_().sum(1)
    results = []
    for index, (statistics, order) in enumerate(zip(batch, orders, strict=True)):
        matrix_codes = codes[index, order.argsort()].T.contiguous().split(statistics.row_counts)
        matrix_errors = output_errors[index].split(statistics.row_counts)
        probe_errors = (statistics.probe[:, order] @ errors[index]).square_().split(statistics.row_counts, 1)
        rounded = []
        for matrix, grid in enumerate(grids[index]):
            weight = replace(grid, codes=pack(matrix_codes[matrix], scheme.bits))
            rounded.append(Rounded([weight], matrix_errors[matrix], probe_errors[matrix].sum(1)))
        results.append(rounded)
    return results


def _factorize(hessian: Tensor, tokens: int, evenness: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return the columns by rising importance, and the lower Cholesky factor of the damped Hessian in that order.

    With an `evenness` of 1 all columns are damped alike, and with 0 each in proportion to its importance. Raise
    CheckpointError if it cannot be factorized.
    """
    order = hessian.diagonal().argsort(stable=True)
    hessian = hessian[order][:, order]  # indexed in one step, CUDA would expand both indices to the Hessian's size
    share = _MIN_DAMPING + _DAMPING_AT_ONE_TOKEN * len(order) / max(tokens, 1)
    mean = hessian.diagonal().mean().item() or 1.0  # inputs may be all zero
    damping = share * (evenness * mean + (1 - evenness) * hessian.diagonal())
    for growth in (1, 10, 100, 1000):  # rounding can leave a singular Hessian slightly indefinite
        hessian.diagonal().add_(damping * growth)
        factor, failure = torch.linalg.cholesky_ex(hessian)
        if not failure and factor.diagonal().isfinite().all():
            return order, factor
    raise CheckpointError("the Hessian of its inputs cannot be factorized")


def _correction(factor: Tensor, error_correlations: Tensor) -> Tensor:
    """Return the damped least-squares step toward the dense model's outputs, shrunk by the share of it that is noise.

    Each half of the tokens gives a step. What the two steps agree on counts as signal.
    """
    first, second = (torch.linalg.solve_triangular(factor, half, upper=False) for half in error_correlations)
    whole = first + second
    signal_share = (4 * (first * second).sum() / whole.square().sum()).nan_to_num(0).clamp(0, 1)
    return torch.linalg.solve_triangular(factor.T, whole.mul_(signal_share), upper=True)


def _choose_grid(dense: Tensor, importance: Tensor, scheme: Scheme, dtype: torch.dtype) -> QuantWeight:
    """Return a weight with the final scales and zero-points. The caller replaces its codes."""
    plain = quantize(dense.to(dtype).contiguous(), scheme)
    if scheme.code is not Code.INTEGER or plain.scheme.zero_point is ZeroPoint.FLOAT:
        return plain
    size = min(scheme.group_size or len(importance), len(importance))

    def grouped(values: Tensor) -> Tensor:
        return pad(values, (0, -values.shape[-1] % size)).contiguous().unflatten(-1, (-1, size))

    found = [_search_scales(grouped(dense[rows]), grouped(importance), scheme) for rows in working_chunks(dense)]
    scales, zeros = (torch.cat(table)[..., 0] for table in zip(*found, strict=True))
    scales = storable_scales(scales, dtype)
    return replace(plain, scales=scales, zeros=None if scheme.symmetric else zeros.to(torch.uint8))


def _search_scales(groups: Tensor, importance: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Return the scale and the zero-point with the least weighted error, for each group of `[rows, groups, size]`."""
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    full_scales = range_scales(low, high, scheme)
    zeros = (-low / full_scales).nan_to_num(0).round()
    if scheme.symmetric:
        zeros.fill_(scheme.middle_code)
    steps = groups / full_scales.masked_fill(full_scales == 0, 1)
    lowest = -zeros
    highest = scheme.largest_code - zeros
    errors = []
    for ratio in _CLIP_RATIOS:
        nearest = (steps / ratio).round_().clamp_(lowest, highest)
        errors.append(nearest.mul_(ratio).sub_(steps).square_().mul_(importance).sum(-1, keepdim=True))
    best = torch.stack(errors, -1).argmin(-1)
    return full_scales * full_scales.new_tensor(_CLIP_RATIOS)[best], zeros


def _scales_and_zeros(grids: Sequence[QuantWeight]) -> tuple[Tensor, Tensor]:
    """Return the scales and the zero-points of all rows of the grids, each as float32 `[column groups, rows]`."""
    scales = []
    zeros = []
    for grid in map(QuantWeight.with_scales_by_row, grids):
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
    """Round a batch of one as `_round_columns` does, in slabs of rows that compensate for the earlier slabs' errors.

    `errors` leaves out the shift by which a slab compensates.
    """
    order, factor = _factorize(gradients.T @ gradients, len(gradients), evenness=0.01)
    codes = torch.empty_like(targets, dtype=torch.uint8)
    total_errors = torch.zeros_like(targets[0])  # including the shifts, with the rows in `order`
    slab_count = max(_SLAB_COLUMNS // targets.shape[1], _MIN_SLABS)
    slab_rows = max(len(order) // slab_count, _MIN_SLAB_ROWS)
    for stop in range(len(order), 0, -slab_rows):
        span = slice(max(stop - slab_rows, 0), stop)
        rows = order[span]
        feedback = total_errors[:, stop:] @ factor[stop:, span]
        shift = torch.linalg.solve_triangular(factor[span, span], feedback, upper=False, left=False)
        slab_errors = torch.zeros_like(shift[None])
        codes[..., rows] = _round_columns(
            targets[..., rows] + shift, slab_errors, upper, scales[..., rows], zeros[..., rows], groups, scheme
        )
        errors[..., rows] = slab_errors
        total_errors[:, span] = slab_errors[0] - shift
    return codes


def _round_columns(
    targets: Tensor, errors: Tensor, couplings: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, scheme: Scheme
) -> Tensor:
    """Round `[batch, columns, rows]` targets to uint8 codes, and set `errors` to the targets minus the rounded values.

    From the last column to the first, column `i` brings row `i` of `couplings @ errors` as near to 0 as it can. With
    the Hessian's upper factor and no errors yet, that is GPTQ. With the Hessian itself, it is coordinate descent.
    """
    codes = torch.empty_like(targets, dtype=torch.uint8)
    batch_index = torch.arange(len(targets), device=targets.device)[:, None]
    round_into = _rounding_function(scheme, targets.device)
    for stop in range(targets.shape[1], 0, -_LAZY_COLUMNS):
        span = slice(max(stop - _LAZY_COLUMNS, 0), stop)
        block_errors = errors[:, span]
        block_scales = scales[batch_index, groups[:, span]]
        divisors = block_scales.masked_fill(block_scales == 0, 1)
        # With the zero-point added, a rounded weight is its code's value times its scale.
        shifted = targets[:, span] + zeros[batch_index, groups[:, span]] * block_scales

        # Errors from outside the block arrive in one GEMM. Those from inside it arrive column by column.
        feedback = couplings[:, span] / couplings[:, span, span].diagonal(dim1=1, dim2=2)[..., None]
        inner_feedback = feedback[..., span].clone()
        inner_feedback.diagonal(dim1=1, dim2=2).zero_()
        feedback[..., span] = 0
        compensated = shifted.baddbmm(feedback, errors)

        values = torch.empty_like(block_scales)
        tables = compensated, inner_feedback, divisors, block_scales, shifted, values, block_errors
        columns = list(zip(*(table.split(1, 1) for table in tables), strict=True))
        # On a GPU, this loop's launches are most of the time: five per column for integers, with no synchronization.
        for wanted, shares, divisor, scale, exact, value, error in reversed(columns):
            round_into(wanted.baddbmm_(shares, block_errors).div_(divisor), value)
            torch.addcmul(exact, value, scale, value=-1, out=error)
        codes[:, span] = values if scheme.code is Code.INTEGER else scheme.code.nearest(values)
    return codes


def _rounding_function(scheme: Scheme, device: torch.device) -> Callable[[Tensor, Tensor], object]:
    """Return a function that rounds its first argument to the code's values, and writes them to its second.

    Unlike `Code.nearest`, that function never waits for the device.
    """
    if scheme.code is Code.INTEGER:
        return lambda x, out: torch.clamp(x.round_(), 0, scheme.largest_code, out=out)
    values = scheme.code.values(torch.arange(1 << scheme.bits, device=device).byte(), torch.float32)
    levels = values[values.isfinite()].unique()
    midpoints = (levels[1:] + levels[:-1]) / 2
    return lambda x, out: out.copy_(levels[torch.bucketize(x.contiguous(), midpoints)])
