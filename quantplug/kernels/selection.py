"""Picks the first kernel of an ordered list that can serve a weight, and logs why."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from quantplug import settings
from quantplug.errors import CheckpointError, KernelError, OptionError
from quantplug.kernels.base import ROTATION_SCALES, Kernel, Prepared, Spec
from quantplug.kernels.bitblas import BitBLASKernel
from quantplug.kernels.cpu import CpuKernel
from quantplug.kernels.cuda import CudaKernel, HopperKernel, UnpackingKernel
from quantplug.kernels.reference import DenseKernel, TorchKernel
from quantplug.logs import log_once
from quantplug.scheme import FLOAT_DTYPES
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

# In order of preference. The torch kernel refuses nothing, so a kernel after it serves only if it is requested.
_IN_ORDER = HopperKernel, CudaKernel, UnpackingKernel, BitBLASKernel, CpuKernel, TorchKernel, DenseKernel
KERNELS: dict[str, Kernel] = {kernel.name: kernel() for kernel in _IN_ORDER}


def requested_kernel(name: str | None = None) -> str | None:
    """Return the kernel name that the caller, or else QUANTPLUG_KERNEL, asks for. Raise OptionError if unknown."""
    name = name or settings.forced_kernel()
    if name is not None and name not in KERNELS:
        raise OptionError(f"unknown kernel {name!r}; the kernels are {', '.join(KERNELS)}")
    return name


def prepare(
    weight: QuantWeight, dtype: torch.dtype, kernel: str | None = None, *, for_lookups: bool = False
) -> Prepared:
    """Prepare `weight` on its device, for activations of `dtype`. Pass `for_lookups` for an embedding.

    This may compile kernels. Raise KernelError if a requested kernel cannot serve the weight.
    """
    forced, candidates = _candidates(kernel, for_lookups)
    unrotated = weight.with_rotation(None)

    def attempt(candidate: Kernel) -> Prepared | str:
        return candidate.rejects(unrotated, dtype) or candidate.prepare(unrotated, dtype)

    return _select(weight, dtype, forced, candidates, attempt)


def prepare_stack(experts: Sequence[QuantWeight], dtype: torch.dtype, kernel: str | None = None) -> Prepared:
    """Prepare one projection of many experts, which may differ only in their values and their order of columns.

    Refuse experts that differ in more.
    """
    if not experts:
        raise ValueError("a stack needs at least one expert")
    # An expert with tiny weights may have its scales in a dtype of wider range than the others.
    if len({(expert.scales.dtype, _stacking_key(expert)) for expert in experts}) > 1:
        experts = [expert.with_float32_scales() for expert in experts]
    _check_stackable(experts)
    unrotated = [expert.with_rotation(None) for expert in experts]

    def attempt(candidate: Kernel) -> Prepared | str:
        return candidate.rejects_stack(unrotated, dtype) or candidate.prepare_stack(unrotated, dtype)

    return _select(experts[0], dtype, requested_kernel(kernel), KERNELS.values(), attempt)


def restore(prepared: Prepared) -> QuantWeight:
    """Return the canonical weight that `prepare` was given."""
    return KERNELS[prepared.spec.kernel].restore(prepared).with_rotation(prepared.rotation)


def restore_expert(stack: Prepared, expert: int) -> QuantWeight:
    """Return the canonical weight of one expert that `prepare_stack` was given."""
    return KERNELS[stack.spec.kernel].restore_expert(stack, expert).with_rotation(stack.rotation)


def likely_kernel(weight: QuantWeight, dtype: torch.dtype, *, for_lookups: bool = False, stacked: bool = False) -> str:
    """Return the name of the kernel that would serve if it builds, or why the forced kernel would not.

    It prepares nothing.
    """
    forced, candidates = _candidates(None, for_lookups)
    weight = weight.with_rotation(None)
    for candidate in [KERNELS[forced]] if forced else candidates:
        reason = candidate.rejects_stack([weight], dtype) if stacked else candidate.rejects(weight, dtype)
        if reason is None:
            return candidate.name
    return f"not {forced}: {reason}"


def _stacking_key(weight: QuantWeight) -> tuple[object, ...]:
    """Return what all experts of one stack must have in common."""
    zero_dtype = None if weight.zeros is None else weight.zeros.dtype
    return weight.scheme, weight.shape, weight.margins, weight.device, len(weight.scales), zero_dtype


def _check_stackable(experts: Sequence[QuantWeight]) -> None:
    """Raise CheckpointError unless the experts share a `_stacking_key`, and if rotated their input scales."""
    for index, expert in enumerate(experts):
        if _stacking_key(expert) != _stacking_key(experts[0]):
            raise CheckpointError(
                f"experts must be alike, but the first is {experts[0]} and number {index} is {expert}"
            )
    scales = [expert.input_scales for expert in experts if expert.input_scales is not None]
    if scales and not scales[0].is_meta and not all(torch.equal(other, scales[0]) for other in scales):
        raise CheckpointError("rotated experts must have the same input_scales, since a token is rotated only once")


def _candidates(kernel: str | None, for_lookups: bool) -> tuple[str | None, list[Kernel]]:
    """Return the name of the forced kernel, if any, and the kernels to try when none is forced."""
    forced = requested_kernel(kernel)
    candidates = [candidate for candidate in KERNELS.values() if candidate.supports_lookup or not for_lookups]
    if forced and not kernel and KERNELS[forced] not in candidates:
        forced = None  # QUANTPLUG_KERNEL is meant for the linear layers.
    return forced, candidates


def _select(
    weight: QuantWeight,
    dtype: torch.dtype,
    forced: str | None,
    candidates: Iterable[Kernel],
    attempt: Callable[[Kernel], Prepared | str],
) -> Prepared:
    """Return the result of the first kernel that accepts the weight, with the rotation attached, and log the choice.

    `attempt` returns a kernel's prepared weight, or its reason for refusing. Raise KernelError if no kernel accepts it.
    """
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"activations are float16, bfloat16 or float32, not {dtype}")
    refusals: dict[str, str] = {}
    has_failed = False
    for candidate in [KERNELS[forced]] if forced else candidates:
        try:
            outcome = attempt(candidate)
        except KernelError as error:
            outcome = str(error)
            has_failed = True
        if isinstance(outcome, Prepared):
            is_slow = bool(refusals) and weight.device.type == "cuda" and _is_slow_on_a_gpu(outcome.spec)
            level = logging.WARNING if has_failed or is_slow else logging.INFO
            log_once(logger, level, _describe_choice(weight, outcome.spec, refusals, forced))
            return _with_rotation(outcome, weight)
        refusals[candidate.name] = outcome
    raise KernelError(f"kernel {forced} cannot serve {weight}: {'; '.join(refusals.values())}")


def _with_rotation(prepared: Prepared, weight: QuantWeight) -> Prepared:
    """Add the weight's rotation, if it has one, to a weight that was prepared without it."""
    rotation = weight.rotation
    if rotation is None:
        return prepared
    tensors = {**prepared.tensors, ROTATION_SCALES: rotation.scales.repeat(prepared.spec.experts or 1, 1)}
    spec = replace(prepared.spec, tensor_names=tuple(tensors), rotation=rotation.order, margins=rotation.margins)
    rotated = Prepared(spec, tensors)
    KERNELS[spec.kernel].prepare_rotation(rotated)
    return rotated


def _is_slow_on_a_gpu(spec: Spec) -> bool:
    """Return whether the torch kernel serves, or for experts any subclass, which inherits its loop over them."""
    if spec.experts:
        return isinstance(KERNELS[spec.kernel], TorchKernel)
    return spec.kernel == TorchKernel.name


def _describe_choice(weight: QuantWeight, spec: Spec, refusals: Mapping[str, str], forced: str | None) -> str:
    """Return the log line that says which kernel serves the weight, why, and which batches it quantizes."""
    if refusals:
        why = "; ".join(f"not {name}: {reason}" for name, reason in refusals.items())
    elif forced:
        why = "as requested"
    else:
        why = "the first choice for this GPU"
    what = f"{weight.description} experts" if spec.experts else weight.description
    message = f"Kernel {spec.kernel} serves {what} in {spec.activation_dtype} on {weight.device} ({why})"
    if weight.scheme.activations:
        precision = "int8" if weight.scheme.int8_activations else "FP8"
        unit = "routed tokens" if spec.experts else "tokens"
        batches = f"batches of {spec.quantizes_from} {unit} or more" if spec.quantizes_from else "no batch"
        message += f", with {precision} activations in {batches}"
    return message
