"""Checks an installation: its versions, and each kernel on a few weights against the reference."""

import math
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import torch
from torch import Tensor

from quantplug import kernels
from quantplug.kernels.base import TOLERANCE, TOLERANCE_8BIT, Kernel, Prepared
from quantplug.quantizers import random_weight
from quantplug.quantizers.recipes import parse_recipe
from quantplug.scheme import FLOAT_SCHEMES, MXFP4, ActivationQuant, Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

_PACKAGES = ("torch", "cuda-bindings", "safetensors", "transformers", "vllm", "bitblas")
_ROWS = 512
_COLUMNS = 1024
_SAMPLES: dict[str, tuple[Scheme, int, dict[str, bool]]] = {  # the scheme, the number of experts, and the grouping
    "int4": (Scheme(4, 128), 1, {}),
    "int3 act-order": (Scheme(3, 64, ZeroPoint.FLOAT), 1, {"act_order": True}),
    "int4 axis 0": (Scheme(4, 64, ZeroPoint.FLOAT), 1, {"down_columns": True}),
    "fp8": (Scheme.of_fp8(), 1, {}),
    "int4-a8": (Scheme(4, 128, activations=ActivationQuant()), 1, {}),
    "int8 activations": (Scheme(8, None, ZeroPoint.SYMMETRIC, activations=ActivationQuant(int8=True)), 1, {}),
    **{recipe: (parse_recipe(recipe), 1, {}) for recipe in FLOAT_SCHEMES},
    "int4 experts": (Scheme(4, 128), 4, {}),
    "mxfp4 experts": (MXFP4, 4, {}),
}
_BATCHES = (1, 7, 40, 300)  # each kernel's paths for small and large batches
_CPU_KERNEL_TOLERANCE = 1e-2  # it rounds each group's offset too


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


def installed_versions() -> dict[str, str | None]:
    """Return the versions that a bug report needs. None stands for a package that is not installed."""
    own = {"quantplug": __version__, "Python": platform.python_version(), "CUDA of torch": torch.version.cuda}
    return own | {name: _version(name) for name in _PACKAGES}


def run_trials(kernel: str, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
    """Yield the result of one kernel on each sample weight."""
    for sample, (scheme, count, grouping) in _SAMPLES.items():
        try:
            weights = [random_weight(scheme, _ROWS, _COLUMNS, dtype, device, **grouping) for _ in range(count)]
            yield _trial(kernels.KERNELS[kernel], sample, weights, dtype)
        except Exception as error:  # the report matters most where things break
            yield Trial(kernel, sample, "crashed", reason=f"{type(error).__name__}: {' '.join(str(error).split())}")


def _version(package: str) -> str | None:
    """Return the installed version of a package, or None if it is not installed."""
    return next((each.version for each in metadata.distributions(name=package)), None)


def _trial(kernel: Kernel, sample: str, weights: list[QuantWeight], dtype: torch.dtype) -> Trial:
    """Run a kernel on one weight, or on a stack of experts, at each batch size."""
    is_stack = len(weights) > 1
    reason = kernel.rejects(weights[0], dtype)
    if is_stack and not reason:
        reason = kernel.rejects_stack(weights, dtype)
    if reason:
        return Trial(kernel.name, sample, "refused", reason=reason)
    prepared = kernel.prepare_stack(weights, dtype) if is_stack else kernel.prepare(weights[0], dtype)
    dense = torch.stack([weight.dequantize(torch.float32).cpu() for weight in weights])
    error, limit = max((_measure(prepared, dense, tokens) for tokens in _BATCHES), key=lambda pair: pair[0] / pair[1])
    return Trial(kernel.name, sample, "right" if error <= limit else "wrong", error)


def _measure(prepared: Prepared, dense: Tensor, tokens: int) -> tuple[float, float]:
    """Return a matmul's relative error and its limit. The reference is from the CPU, so it shares no device's fault."""
    spec = prepared.spec
    device = prepared.tensors["qweight"].device
    x = torch.randn(tokens, _COLUMNS).to(spec.activation_dtype)
    experts = torch.randint(len(dense), (tokens,))
    if spec.experts:
        y = kernels.grouped_matmul(x.to(device), prepared, experts[:, None].to(device))[:, 0]
    else:
        y = kernels.matmul(x.to(device), list(prepared.tensors.values()), None, spec.serialize())
    expected = (x.float() @ dense.mT)[experts, torch.arange(tokens)]
    error = ((y.cpu() - expected).norm() / expected.norm()).nan_to_num(math.inf, math.inf).item()
    if spec.quantizes(tokens):
        return error, TOLERANCE_8BIT
    return error, _CPU_KERNEL_TOLERANCE if spec.kernel == "cpu" else TOLERANCE[spec.activation_dtype]
