"""The BitBLAS library's operators: what one computes, how it is built and cached, and how it is called."""

import ctypes
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import torch
from packaging.version import Version
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.cache import cached_code
from quantplug.packing import interleave
from quantplug.version import __version__
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

LARGEST_BATCH = 1024  # the most tokens in one call of an operator, and in the builder's check

_OLDEST_VERSION = Version("0.1.0")
_FIRST_UNKNOWN_VERSION = Version("0.2.dev0")
_MAX_SECONDS = 1200  # The builder gets this long for each kernel, because a wrong kernel may never end.
# The library links to CUDA 12, whichever version torch has. These packages hold its libraries, in these folders.
_CUDA_12 = {"nvidia-cuda-nvrtc-cu12": "nvidia/cuda_nvrtc/lib", "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/lib"}
# The library's kernels define a function that newer CUDA headers have too, and use two names that they never declare.
_PRELUDE = """\
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define htanh bitblas_htanh
#define __pack_bfloat162 __pack_nv_bfloat162
typedef unsigned char uint8_t;
"""
_COMPILER_ERROR = re.compile(r"(?:\): error|Check failed): (.{1,200})")  # as nvcc or TVM prints it


@dataclass(frozen=True)
class Problem:
    """The matmul that one operator is built for. Its sums are always float32."""

    rows: int
    columns: int
    bits: int
    group_size: int
    dtype: str  # the library's name for it, which is torch's without the prefix
    batches: tuple[int, ...]  # (1,) takes one token only. Any other value takes all sizes, and is built for these.
    interleaved: bool
    tuned: bool = False

    @property
    def is_single_token(self) -> bool:
        """Return whether the operator takes exactly one token, and so has no argument for the batch size."""
        return self.batches == (1,)

    @property
    def torch_dtype(self) -> torch.dtype:
        """Return `dtype` as a torch dtype."""
        return getattr(torch, self.dtype)

    def __str__(self) -> str:
        batches = "one token" if self.is_single_token else "batches"
        codes = "interleaved codes" if self.interleaved else "plain codes"
        variant = f"tuned, {codes}" if self.tuned else codes
        return f"{self.rows} x {self.columns} for {batches} ({variant})"


def operands(weight: QuantWeight, dtype: torch.dtype, interleaved: bool) -> dict[str, Tensor]:
    """Return a weight's tensors, in the order in which an operator takes them.

    Symmetric weights get zero-points too, so that one kind of operator serves all weights.
    """
    zeros = torch.full_like(weight.scales, weight.scheme.middle_code) if weight.zeros is None else weight.zeros
    codes = interleave(weight.codes, weight.scheme.bits) if interleaved else weight.codes
    tensors = {"qweight": codes.reshape(-1), "scales": weight.scales.to(dtype), "zeros": zeros.to(dtype)}
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


class Operator:
    """A loaded operator. Its shared object needs only the CUDA driver, so a server never imports the library."""

    def __init__(self, problem: Problem, code: bytes, device: torch.device) -> None:
        self.problem = problem
        self._device = device
        with NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            try:
                self._code = ctypes.CDLL(file.name)
            except OSError as error:
                raise KernelError(f"its compiled code cannot be loaded: {error}") from error
        with torch.cuda.device(device):
            self._code.init()

    def __call__(self, x: Tensor, tensors: Mapping[str, Tensor], out: Tensor) -> None:
        """Write `x @ weight.T` to `out`. Both `x` and `out` must be contiguous and aligned to 16 bytes."""
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, *tensors.values(), out)]
        tokens = [] if self.problem.is_single_token else [len(x)]
        with torch.cuda.device(self._device):
            self._code.call(*pointers, *tokens, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


def why_unusable() -> str | None:
    """Return why the library cannot build operators on this machine, or None if it can."""
    try:
        version = Version(metadata.version("bitblas"))
    except metadata.PackageNotFoundError:
        return "it needs quantplug's bitblas extra"
    if not _OLDEST_VERSION <= version < _FIRST_UNKNOWN_VERSION:
        return f"it needs version 0.1 of the BitBLAS library, not {version}"
    return None if shutil.which("nvcc") else "it needs nvcc on the PATH"


def operator_for(problem: Problem, device: torch.device) -> Operator:
    """Return the operator for a problem. Raise KernelError if it does not build, or fails the builder's check."""
    result = _operator_or_reason(problem, device)
    if isinstance(result, str):
        raise KernelError(f"the BitBLAS operator {problem} is refused, as {result}")
    return result


@cache
def _operator_or_reason(problem: Problem, device: torch.device) -> Operator | str:
    """Return the operator, or why it failed. Failures are cached too, because a model has each shape many times."""
    try:
        return Operator(problem, _checked_code(problem, device), device)
    except KernelError as error:
        return str(error)


def _checked_code(problem: Problem, device: torch.device) -> bytes:
    """Return the operator's shared object, from the cache on disk or else from the builder."""
    key = problem, torch.cuda.get_device_name(device), metadata.version("bitblas"), __version__
    return cached_code("bitblas", key, lambda: _run_builder(problem, device))


def _run_builder(problem: Problem, device: torch.device) -> bytes:
    """Build and check the operator in a child process, and return its shared object.

    Raise KernelError if that fails or takes too long.
    """
    logger.info("Building the BitBLAS operator %s", problem)
    with TemporaryDirectory() as temporary:
        result = Path(temporary) / "operator.so"
        command = [sys.executable, "-m", "quantplug.kernels.bitblas.builder"]
        command += [repr(asdict(problem)), str(device.index), str(result)]
        variables = _builder_environment(Path(temporary))
        seconds = _MAX_SECONDS * len(problem.batches) if problem.tuned else _MAX_SECONDS
        try:
            # Importing the library empties the file out.log in the working directory, so that must not be the user's.
            process = subprocess.run(
                command, cwd=temporary, env=variables, capture_output=True, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired as error:
            raise KernelError(f"it was not built within {seconds} s") from error
        if result.exists():
            return result.read_bytes()
    output = process.stdout + process.stderr
    logger.debug("The BitBLAS builder wrote:\n%s", output)
    reason = process.stderr.strip().rpartition("\n")[2]
    if process.returncode != 1:
        reason = f"its builder ended with status {process.returncode} {reason}"
    compiler_error = _COMPILER_ERROR.search(output)
    raise KernelError(f"{reason} ({compiler_error[1].strip()})" if compiler_error else reason)


def _builder_environment(temporary: Path) -> dict[str, str]:
    """Write the prelude header into `temporary`, and return the environment of a builder that runs there."""
    (temporary / "prelude.h").write_text(_PRELUDE)
    folders = [
        os.path.abspath(str(distribution.locate_file(folder)))
        for package, folder in _CUDA_12.items()
        for distribution in metadata.distributions(name=package)
    ]
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")])),
        # Warnings are off, because the library keeps only the end of the compiler's output.
        "NVCC_PREPEND_FLAGS": f"-w -include {temporary / 'prelude.h'} {os.environ.get('NVCC_PREPEND_FLAGS', '')}",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TMPDIR": str(temporary),  # The library never removes its files.
    }
