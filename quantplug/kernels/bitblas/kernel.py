"""The `bitblas` kernel: which weights it takes, and which of the library's operators serve them."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from itertools import product

import torch
from torch import Tensor

from quantplug import settings
from quantplug.errors import KernelError
from quantplug.kernels.base import Kernel, Prepared, Spec
from quantplug.kernels.bitblas import library
from quantplug.kernels.bitblas.library import LARGEST_BATCH, Operator, Problem, operands
from quantplug.kernels.cuda.gemm.layout import rejects_dtypes_or_range
from quantplug.kernels.cuda.runtime.device import rejects_device
from quantplug.packing import deinterleave
from quantplug.scheme import Code
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

DEFAULT_BATCHES = (1, 16, 32, 64, 128, 256, 512, 1024)

_asked_batches: ContextVar[tuple[int, ...]] = ContextVar("bitblas_tuning", default=())


@contextmanager
def tuning_for(batches: Iterable[int]) -> Iterator[None]:
    """Have the library tune every layer that is prepared inside the block for these batch sizes, if there are any."""
    sizes = tuple(batches)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"batch sizes to tune for are positive integers, not {list(sizes)}")
    token = _asked_batches.set(tuple(sorted(set(sizes))))
    try:
        yield
    finally:
        _asked_batches.reset(token)


class BitBLASKernel(Kernel):
    """Runs integer weights on operators that the BitBLAS library compiles, on compute capability 7.0 and up."""

    name = "bitblas"
    device_type = "cuda"

    def rejects(self, weight: QuantWeight, dtype: torch.dtype) -> str | None:
        return rejects_device(weight.device, oldest=(7, 0)) or library.why_unusable() or rejects_weight(weight, dtype)

    def prepare(self, weight: QuantWeight, dtype: torch.dtype) -> Prepared:
        # The spec decides the order of the codes, so it is made first, from the tensors' names alone.
        placeholders = dict.fromkeys(("qweight", "scales", "zeros"), weight.codes)
        plain = self._make_prepared(weight, dtype, placeholders).spec
        tuned_for = _asked_batches.get() or (DEFAULT_BATCHES if settings.tunes_bitblas() else ())
        spec = _fastest_working_spec(plain, tuned_for, weight.device)
        return Prepared(spec, operands(weight, dtype, spec.interleaved))

    def restore(self, prepared: Prepared) -> QuantWeight:
        spec = prepared.spec
        tensors = prepared.tensors
        codes = tensors["qweight"].view(spec.out_features, -1)
        if spec.interleaved:
            codes = deinterleave(codes, spec.scheme.bits)
        zeros = None if spec.zero_dtype is None else tensors["zeros"].to(spec.zero_dtype)
        return QuantWeight(spec.scheme, spec.in_features, codes, tensors["scales"].to(spec.scale_dtype), zeros)

    def matmul(self, x: Tensor, prepared: Prepared, bias: Tensor | None) -> Tensor:
        batched, single = _operators(prepared.spec, x.device)
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        y = x.new_empty(len(x), prepared.spec.out_features)
        for tokens, out in zip(x.split(LARGEST_BATCH), y.split(LARGEST_BATCH), strict=True):
            operator = single if len(tokens) == 1 else batched
            operator(tokens, prepared.tensors, out)
        return y if bias is None else y.add_(bias)


def rejects_weight(weight: QuantWeight, dtype: torch.dtype) -> str | None:
    """Return why the library cannot take this weight on any GPU, or None."""
    scheme = weight.scheme
    rows, columns = weight.shape
    if scheme.code is not Code.INTEGER or 8 % scheme.bits:
        return "it takes integers of 1, 2, 4 or 8 bits"
    if weight.row_group is not None or weight.column_group is not None or columns % _group_size(weight):
        return "it needs whole, consecutive groups"
    if rows % 16 or columns % 16:
        return "it needs multiples of 16 rows and columns"
    if reason := rejects_dtypes_or_range(weight, dtype):
        return reason
    for table in (weight.scales, weight.zeros):
        if table is not None and not torch.equal(table.to(dtype).to(table.dtype), table):
            return f"it would round the scales or zero-points to {dtype}"
    return None


def _group_size(layer: QuantWeight | Spec) -> int:
    """Return the columns in a group, which are at most the whole row."""
    return min(layer.scheme.group_size or layer.in_features, layer.in_features)


@cache  # The cache also limits the warning to once for each shape.
def _fastest_working_spec(plain: Spec, tuned_for: tuple[int, ...], device: torch.device) -> Spec:
    """Return the first spec whose operators build and are right: tuned before untuned, interleaved before plain.

    Interleaved codes decode faster, but the library's schedules for small shapes read them as if they were plain. Warn
    if a faster spec was passed over, and raise KernelError if none works.
    """
    may_interleave = plain.activation_dtype == torch.float16 and plain.scheme.bits in (2, 4)
    refusals: dict[str, None] = {}  # an ordered set
    for batches, interleaved in product((tuned_for, ()), (may_interleave, False)):
        spec = replace(plain, tuned_for=batches, interleaved=interleaved)
        try:
            _operators(spec, device)
        except KernelError as error:
            refusals[str(error)] = None
            continue
        if refusals:
            logger.warning("Using slower operators: %s", "; ".join(refusals))
        return spec
    raise KernelError("; ".join(refusals))


@cache
def _operators(spec: Spec, device: torch.device) -> tuple[Operator, Operator]:
    """Return the operator for batches, and the operator for a single token."""
    sizes = spec.out_features, spec.in_features, spec.scheme.bits, _group_size(spec)
    dtype = str(spec.activation_dtype).removeprefix("torch.")
    larger = tuple(size for size in spec.tuned_for if size > 1)
    batched = Problem(*sizes, dtype, batches=larger or (16,), interleaved=spec.interleaved, tuned=bool(larger))
    single = Problem(*sizes, dtype, batches=(1,), interleaved=spec.interleaved, tuned=1 in spec.tuned_for)
    return library.operator_for(batched, device), library.operator_for(single, device)
