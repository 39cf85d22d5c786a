"""Tries each kernel on a few random weights, against the reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantplug import kernels
from quantplug.kernels.base import TOLERANCE, Kernel, Prepared
from quantplug.quantizer import random_weight
from quantplug.weight import QuantWeight, Scheme, ZeroPoint

_ROWS, _COLUMNS, _EXPERTS = 512, 1024, 4
_BATCHES = (1, 7, 40, 300)  # each kernel's paths for small and large batches
_CPU_KERNEL_TOLERANCE = 1e-2  # it rounds each group's offset too
_FP8_ACTIVATION_TOLERANCE = 4e-2


@dataclass(frozen=True)
class Trial:
    """One kernel on one sample. It has an `error` if the kernel ran, and otherwise a `reason`."""

    kernel: str
    sample: str
    result: str  # "right", "refused", "wrong" or "crashed"
    error: float | None = None  # relative, at the batch size that comes nearest to its limit
    reason: str | None = None

    @property
    def failed(self) -> bool:
        return self.result in ("wrong", "crashed")


def run_trials(kernel: str, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
    for sample, make in _SAMPLES.items():
        try:
            yield _trial(kernels.KERNELS[kernel], sample, make(dtype, device), dtype)
        except Exception as error:  # the report matters most where things break
            yield Trial(kernel, sample, "crashed", reason=f"{type(error).__name__}: {' '.join(str(error).split())}")


def _weights(scheme: Scheme, dtype: torch.dtype, device: torch.device, count: int = 1) -> list[QuantWeight]:
    return [random_weight(scheme, _ROWS, _COLUMNS, dtype, device) for _ in range(count)]


def _act_order(dtype: torch.dtype, device: torch.device) -> list[QuantWeight]:
    (weight,) = _weights(Scheme(3, 64, ZeroPoint.FLOAT), dtype, device)
    return [replace(weight, column_group=weight.column_groups()[torch.randperm(_COLUMNS, device=device)])]


_SAMPLES = {
    "int4": lambda dtype, device: _weights(Scheme(4, 128), dtype, device),
    "int3 act-order": _act_order,
    "fp8": lambda dtype, device: _weights(Scheme.of_fp8(), dtype, device),
    "int4 experts": lambda dtype, device: _weights(Scheme(4, 128), dtype, device, _EXPERTS),
}


def _trial(kernel: Kernel, sample: str, weights: list[QuantWeight], dtype: torch.dtype) -> Trial:
    is_stack = len(weights) > 1
    if reason := kernel.rejects(weights[0], dtype) or (kernel.rejects_stack(weights, dtype) if is_stack else None):
        return Trial(kernel.name, sample, "refused", reason=reason)
    prepared = kernel.prepare_stack(weights, dtype) if is_stack else kernel.prepare(weights[0], dtype)
    dense = torch.stack([weight.dequantize(torch.float32).cpu() for weight in weights])
    error, limit = max((_measure(prepared, dense, tokens) for tokens in _BATCHES), key=lambda pair: pair[0] / pair[1])
    return Trial(kernel.name, sample, "right" if error <= limit else "wrong", error)


def _measure(prepared: Prepared, dense: Tensor, tokens: int) -> tuple[float, float]:
    """The error and its limit. The reference is worked out on the CPU, so that it shares no fault with the device."""
    spec, device = prepared.spec, prepared.tensors["qweight"].device
    x, experts = torch.randn(tokens, _COLUMNS).to(spec.activation_dtype), torch.randint(len(dense), (tokens,))
    if spec.experts:
        y = kernels.grouped_matmul(x.to(device), prepared, experts[:, None].to(device))[:, 0]
    else:
        y = kernels.matmul(x.to(device), list(prepared.tensors.values()), None, spec.serialize())
    expected = (x.float() @ dense.mT)[experts, torch.arange(tokens)]
    error = ((y.cpu() - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf).item()
    if spec.quantizes(tokens):
        return error, _FP8_ACTIVATION_TOLERANCE
    return error, _CPU_KERNEL_TOLERANCE if spec.kernel == "cpu" else TOLERANCE[spec.activation_dtype]
