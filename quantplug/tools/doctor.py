"""Checks an installation: whether vLLM finds the plugin, and each kernel on a few weights against the reference."""

import json
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

import torch
from torch import Tensor

from quantplug import kernels
from quantplug.kernels.base import FP8_TOLERANCE, TOLERANCE, Kernel, Prepared
from quantplug.quantizers import random_weight
from quantplug.quantizers.recipes import parse_recipe
from quantplug.scheme import FLOAT_SCHEMES, MXFP4, ActivationQuant, Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

_PACKAGES = ("torch", "cuda-bindings", "safetensors", "transformers", "vllm", "bitblas")
_PROBE_SECONDS = 300
_ROWS, _COLUMNS = 512, 1024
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
    own = {"quantplug": __version__, "Python": platform.python_version(), "CUDA of torch": torch.version.cuda}
    return own | {name: _version(name) for name in _PACKAGES}


def plugin_state() -> tuple[bool, str]:
    """Asks a fresh process, which a broken vLLM may take down with no harm."""
    command = [sys.executable, "-P", "-m", "quantplug.methods.probe"]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"vLLM did not load within {_PROBE_SECONDS} s"
    if probe.returncode:
        return False, f"vLLM does not load: {(probe.stderr.strip().splitlines() or [str(probe.returncode)])[-1]}"
    found = json.loads(next(line for line in reversed(probe.stdout.splitlines()) if line.startswith("{")))
    if missing := [name for name, is_ours in found.items() if not is_ours]:
        allowed = os.environ.get("VLLM_PLUGINS")
        left_out = allowed is not None and "quantplug" not in allowed.split(",")
        cure = "add quantplug to VLLM_PLUGINS" if left_out else "install quantplug beside it, with no rival plugin"
        return False, f"vLLM does not get {', '.join(missing)} from quantplug; {cure}"
    return True, f"vLLM gets {', '.join(found)} from quantplug"


def run_trials(kernel: str, device: torch.device, dtype: torch.dtype) -> Iterator[Trial]:
    for sample, (scheme, count, form) in _SAMPLES.items():
        try:
            weights = [random_weight(scheme, _ROWS, _COLUMNS, dtype, device, **form) for _ in range(count)]
            yield _trial(kernels.KERNELS[kernel], sample, weights, dtype)
        except Exception as error:  # the report matters most where things break
            yield Trial(kernel, sample, "crashed", reason=f"{type(error).__name__}: {' '.join(str(error).split())}")


def _version(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)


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
        return error, FP8_TOLERANCE
    return error, _CPU_KERNEL_TOLERANCE if spec.kernel == "cpu" else TOLERANCE[spec.activation_dtype]
