"""Whether the BitBLAS library is usable here, and the operators that it has built."""

import logging
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from packaging.version import Version

from quantplug.errors import KernelError
from quantplug.kernels.bitblas.operator import Operator, Problem
from quantplug.kernels.cache import cached_code
from quantplug.version import __version__

logger = logging.getLogger(__name__)

_OLDEST, _FIRST_UNKNOWN = Version("0.1.0"), Version("0.2.dev0")
_MAX_SECONDS = 1200  # for one kernel; a wrong one may never end
# The library links to CUDA 12, whichever torch has.
_CUDA_12 = {"nvidia-cuda-nvrtc-cu12": "nvidia/cuda_nvrtc/lib", "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/lib"}
# Its kernels define a function that newer CUDA headers have too, and use two names that they never declare.
_PRELUDE = """\
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define htanh bitblas_htanh
#define __pack_bfloat162 __pack_nv_bfloat162
typedef unsigned char uint8_t;
"""
_COMPLAINT = re.compile(r"(?:\): error|Check failed): (.{1,200})")  # of nvcc, or of TVM


def why_unusable() -> str | None:
    try:
        version = Version(metadata.version("bitblas"))
    except metadata.PackageNotFoundError:
        return "it needs quantplug's bitblas extra"
    if not _OLDEST <= version < _FIRST_UNKNOWN:
        return f"it needs version 0.1 of the BitBLAS library, not {version}"
    return None if shutil.which("nvcc") else "it needs nvcc on the PATH"


def operator_for(problem: Problem, device: torch.device) -> Operator:
    """Raises KernelError if it does not build, or fails the check."""
    result = _operator_or_reason(problem, device)
    if isinstance(result, str):
        raise KernelError(f"the BitBLAS operator {problem} is refused, as {result}")
    return result


@cache  # refusals too, as a model has each shape many times
def _operator_or_reason(problem: Problem, device: torch.device) -> Operator | str:
    try:
        return Operator(problem, _checked_code(problem, device), device)
    except KernelError as error:
        return str(error)


def _checked_code(problem: Problem, device: torch.device) -> bytes:
    key = problem, torch.cuda.get_device_name(device), metadata.version("bitblas"), __version__
    return cached_code("bitblas", key, lambda: _run_builder(problem, device))


def _run_builder(problem: Problem, device: torch.device) -> bytes:
    logger.info("Building the BitBLAS operator %s", problem)
    with TemporaryDirectory() as temporary:
        result = Path(temporary) / "operator.so"
        command = [sys.executable, "-m", "quantplug.kernels.bitblas.builder"]
        command += [repr(asdict(problem)), str(device.index), str(result)]
        variables, seconds = (
            _environment(Path(temporary)),
            _MAX_SECONDS * (len(problem.batches) if problem.tuned else 1),
        )
        try:
            process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise KernelError(f"it was not built within {seconds} s") from error
        if result.exists():
            return result.read_bytes()
    output = process.stdout + process.stderr
    logger.debug("The BitBLAS builder wrote:\n%s", output)
    reason = process.stderr.strip().rpartition("\n")[2]
    if process.returncode != 1:
        reason = f"its builder ended with status {process.returncode} {reason}"
    complaint = _COMPLAINT.search(output)
    raise KernelError(f"{reason} ({complaint[1].strip()})" if complaint else reason)


def _environment(temporary: Path) -> dict[str, str]:
    (temporary / "prelude.h").write_text(_PRELUDE)
    folders = [
        str(each.locate_file(lib)) for name, lib in _CUDA_12.items() for each in metadata.distributions(name=name)
    ]
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])),
        # With no warnings: the library keeps only the end of the compiler's output.
        "NVCC_PREPEND_FLAGS": f"-w -include {temporary / 'prelude.h'} {os.environ.get('NVCC_PREPEND_FLAGS', '')}",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "TMPDIR": str(temporary),  # the library never removes its files
    }
