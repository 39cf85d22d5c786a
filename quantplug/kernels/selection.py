"""Picks the first kernel of an ordered list that can serve a weight, and says why."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from quantplug import settings
from quantplug.errors import CheckpointError, KernelError
from quantplug.kernels.base import ROTATION_SCALES, Kernel, Prepared, Spec
from quantplug.kernels.bitblas import BitBLASKernel
from quantplug.kernels.cpu import CpuKernel
from quantplug.kernels.cuda import CudaKernel, HopperKernel, UnpackingKernel
from quantplug.kernels.reference import DenseKernel, TorchKernel
from quantplug.logs import log_once
from quantplug.scheme import FLOAT_DTYPES
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

# The torch kernel refuses nothing, so what follows it serves only by name.
_IN_ORDER = HopperKernel, CudaKernel, UnpackingKernel, BitBLASKernel, CpuKernel, TorchKernel, DenseKernel
KERNELS: dict[str, Kernel] = {kernel.name: kernel() for kernel in _IN_ORDER}


def requested_kernel(name: str | None = None) -> str | None:
    """The kernel that the caller, or else QUANTPLUG_KERNEL, insists on."""
    name = name or settings.forced_kernel()
    if name is not None and name not in KERNELS:
        raise CheckpointError(f"unknown kernel {name!r}; the kernels are {', '.join(KERNELS)}")
    return name


def prepare(
    weight: QuantWeight, dtype: torch.dtype, kernel: str | None = None, *, for_lookups: bool = False
) -> Prepared:
    """Prepares `weight`, on its own device, for activations of `dtype`. An embedding is prepared `for_lookups`."""
    forced, candidates = _candidates(kernel, for_lookups)
    plain = weight.with_rotation(None)
    return _select(weight, dtype, forced, candidates, lambda k: k.rejects(plain, dtype) or k.prepare(plain, dtype))


def prepare_stack(experts: Sequence[QuantWeight], dtype: torch.dtype, kernel: str | None = None) -> Prepared:
    """As `prepare`, for experts that differ only in their values and their order of columns."""

    def kind(weight: QuantWeight) -> tuple[object, ...]:
        zero_dtype = None if weight.zeros is None else weight.zeros.dtype
        return weight.scheme, weight.shape, weight.margins, weight.device, len(weight.scales), zero_dtype

    if not experts:
        raise ValueError("a stack needs at least one expert")
    if len({(expert.scales.dtype, kind(expert)) for expert in experts}) > 1:  # tiny weights have scales of wider range
        experts = [expert.with_float32_scales() for expert in experts]
    for index, expert in enumerate(experts):
        if kind(expert) != kind(experts[0]):
            raise CheckpointError(
                f"experts must be alike, but the first is {experts[0]} and number {index} is {expert}"
            )
    scales = [expert.input_scales for expert in experts if expert.input_scales is not None]
    if scales and not scales[0].is_meta and not all(torch.equal(own, scales[0]) for own in scales):
        raise CheckpointError("rotated experts must have the same input_scales, since a token is rotated only once")
    plain = [expert.with_rotation(None) for expert in experts]

    def attempt(candidate: Kernel) -> Prepared | str:
        return candidate.rejects_stack(plain, dtype) or candidate.prepare_stack(plain, dtype)

    return _select(experts[0], dtype, requested_kernel(kernel), KERNELS.values(), attempt)


def restore(prepared: Prepared) -> QuantWeight:
    return KERNELS[prepared.spec.kernel].restore(prepared).with_rotation(prepared.rotation)


def restore_expert(stack: Prepared, expert: int) -> QuantWeight:
    return KERNELS[stack.spec.kernel].restore_expert(stack, expert).with_rotation(stack.rotation)


def likely_kernel(weight: QuantWeight, dtype: torch.dtype, *, for_lookups: bool = False, stacked: bool = False) -> str:
    """The kernel that would serve if it builds, or why the forced one would not. Prepares nothing."""
    forced, candidates = _candidates(None, for_lookups)
    weight = weight.with_rotation(None)
    for candidate in [KERNELS[forced]] if forced else candidates:
        reason = candidate.rejects_stack([weight], dtype) if stacked else candidate.rejects(weight, dtype)
        if reason is None:
            return candidate.name
    return f"not {forced}: {reason}"


def _candidates(kernel: str | None, for_lookups: bool) -> tuple[str | None, list[Kernel]]:
    forced, candidates = requested_kernel(kernel), [k for k in KERNELS.values() if k.looks_up or not for_lookups]
    if forced and not kernel and KERNELS[forced] not in candidates:
        forced = None  # QUANTPLUG_KERNEL is meant for the linear layers
    return forced, candidates


def _select(
    weight: QuantWeight,
    dtype: torch.dtype,
    forced: str | None,
    candidates: Iterable[Kernel],
    attempt: Callable[[Kernel], Prepared | str],
) -> Prepared:
    """`attempt` gives a kernel's result, or its reason for refusing."""
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"activations are float16, bfloat16 or float32, not {dtype}")
    refusals: dict[str, str] = {}
    has_failed = False
    for candidate in [KERNELS[forced]] if forced else candidates:
        try:
            outcome = attempt(candidate)
        except KernelError as error:
            outcome, has_failed = str(error), True
        if isinstance(outcome, Prepared):
            is_slow = bool(refusals) and weight.device.type == "cuda" and _is_slow_on_a_gpu(outcome.spec)
            level = logging.WARNING if has_failed or is_slow else logging.INFO
            log_once(logger, level, _describe_choice(weight, outcome.spec, refusals, forced))
            return _with_rotation(outcome, weight)
        refusals[candidate.name] = outcome
    raise KernelError(f"kernel {forced} cannot serve {weight}: {'; '.join(refusals.values())}")


def _with_rotation(prepared: Prepared, weight: QuantWeight) -> Prepared:
    if (rotation := weight.rotation) is None:
        return prepared
    tensors = {**prepared.tensors, ROTATION_SCALES: rotation.scales.repeat(prepared.spec.experts or 1, 1)}
    spec = replace(prepared.spec, tensor_names=tuple(tensors), rotation=rotation.order, margins=rotation.margins)
    KERNELS[spec.kernel].prepare_rotation(rotated := Prepared(spec, tensors))
    return rotated


def _is_slow_on_a_gpu(spec: Spec) -> bool:
    """The torch kernel's subclasses inherit its loop over the experts."""
    return isinstance(KERNELS[spec.kernel], TorchKernel) if spec.experts else spec.kernel == TorchKernel.name


def _describe_choice(weight: QuantWeight, spec: Spec, refusals: Mapping[str, str], forced: str | None) -> str:
    why = "; ".join(f"not {name}: {reason}" for name, reason in refusals.items())
    why = why or ("as requested" if forced else "the fastest for this GPU")
    what = weight.description + " experts" * bool(spec.experts)
    message = f"Kernel {spec.kernel} serves {what} in {spec.activation_dtype} on {weight.device} ({why})"
    if weight.scheme.activations:
        batches = (
            f"batches of {spec.quantizes_from} {'routed ' * bool(spec.experts)}tokens or more"
            if spec.quantizes_from
            else "no batch"
        )
        message += f", with {'int8' if weight.scheme.int8_activations else 'FP8'} activations in {batches}"
    return message
