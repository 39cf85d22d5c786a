"""Builds and checks one operator. This module runs as a child process, and is the only importer of the library.

Importing the library rewrites `sys.path` and shadows vLLM's `tilelang`, and a wrong operator can wreck a CUDA context.
"""

import ast
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantplug.atomic import write_atomically
from quantplug.errors import KernelError
from quantplug.kernels.base import TOLERANCE
from quantplug.kernels.bitblas.library import LARGEST_BATCH, Operator, Problem, operands
from quantplug.quantizers import random_weight
from quantplug.scheme import Scheme, ZeroPoint

# One wrong value would hide in the norm of a large result, so none may be off by more than this many tolerances.
_WORST_VALUE = 20
_AWKWARD_BATCHES = (2, 16, 17, 100, 256, LARGEST_BATCH - 1, LARGEST_BATCH)
_MARGIN_TOKENS = 256  # the rows of NaN above and below the check's input and output


def build(problem: Problem, target: str) -> bytes:
    """Compile the operator with the library, and return its shared object."""
    bitblas = _import_library()
    config = bitblas.MatmulConfig(
        M=1 if problem.is_single_token else problem.batches,
        N=problem.rows,
        K=problem.columns,
        A_dtype=problem.dtype,
        W_dtype=f"uint{problem.bits}",
        out_dtype=problem.dtype,
        accum_dtype="float32",
        storage_dtype="uint8" if problem.bits == 8 else "int8",  # Otherwise 8-bit codes are read as signed.
        group_size=problem.group_size,
        with_scaling=True,
        with_zeros=True,
        zeros_mode="original",
        fast_decoding=problem.interleaved,
    )
    if problem.tuned:
        operator = _load_or_tune(bitblas, config, target)
    else:
        operator = _compile(bitblas, config, target, tuned=False)
    return Path(operator.libpath).read_bytes()


def _import_library() -> Any:
    """Import and return BitBLAS, with the patches and the log level that a build needs."""
    search_path = os.environ.get("PYTHONPATH", "")
    inspect.getmodule = _quick_getmodule  # type: ignore[assignment]
    import bitblas

    os.environ["PYTHONPATH"] += os.pathsep + search_path  # The import drops our path, which the tuner's processes need.
    bitblas.set_log_level("DEBUG")  # The library mentions a failed build only at this level.
    return bitblas


def _quick_getmodule(thing: Any, filename: str | None = None, slow: Any = inspect.getmodule) -> Any:
    """Do what `inspect.getmodule` does, but find a frame's module directly by its name.

    TVM asks for the module of 40,000 frames, and searching all of torch's modules for each would take a minute.
    """
    if inspect.isframe(thing):
        return sys.modules.get(thing.f_globals.get("__name__", ""))
    return slow(thing, filename)


def _load_or_tune(bitblas: Any, config: Any, target: str) -> Any:
    """Return the tuned operator from the library's database, or else tune it and add it there."""
    database = bitblas.cache.global_operator_cache
    folder = bitblas.cache.get_database_path()
    database.load_from_database(folder, target)
    operator = database.get(config)
    if operator is None or operator.lib is None:
        operator = _compile(bitblas, config, target, tuned=True)
        database.add(config, operator)
        database.save_into_database(folder, target)
    return operator


def _compile(bitblas: Any, config: Any, target: str, tuned: bool) -> Any:
    """Build the library's operator, and tune it if `tuned`. Raise KernelError if it does not build."""
    # The library's default back end does not compile under CUDA 13. `from_database` skips the untuned build.
    operator = bitblas.Matmul(config, target=target, backend="tir", enable_tuning=tuned, from_database=tuned)
    if operator.libpath is None:
        raise KernelError("it does not build")
    return operator


def check(run: Callable[[Tensor, Mapping[str, Tensor], Tensor], None], problem: Problem, device: torch.device) -> None:
    """Raise KernelError if the operator gives wrong values, or writes outside its result.

    The library builds some operators that are wrong, and reports nothing.
    """
    scheme = Scheme(problem.bits, problem.group_size, ZeroPoint.FLOAT)
    weight = random_weight(scheme, problem.rows, problem.columns, problem.torch_dtype, device)
    tensors = operands(weight, problem.torch_dtype, problem.interleaved)
    dense = weight.dequantize(torch.float32)
    limit = TOLERANCE[problem.torch_dtype]
    for tokens in _batches_to_check(problem):
        # NaN all around shows any value that is read from outside, written outside, or never written.
        padded_tokens = tokens + 2 * _MARGIN_TOKENS
        x = torch.full((padded_tokens, problem.columns), torch.nan, dtype=problem.torch_dtype, device=device)
        out = torch.full((padded_tokens, problem.rows), torch.nan, dtype=problem.torch_dtype, device=device)
        inside = slice(_MARGIN_TOKENS, -_MARGIN_TOKENS)
        run(x[inside].normal_(), tensors, out[inside])
        expected = x[inside].float() @ dense.T
        errors = (out[inside] - expected) / expected.square().mean().sqrt()
        error = errors.square().mean().sqrt().item()
        worst = errors.abs().max().item()
        if not (error <= limit and worst <= _WORST_VALUE * limit):
            raise KernelError(
                f"it is wrong at {tokens} tokens: the relative error is {error:.2g}, and {worst:.2g} at worst"
            )
        out[inside] = torch.nan
        if not out.isnan().all():
            raise KernelError(f"it writes outside its result at {tokens} tokens")


def _batches_to_check(problem: Problem) -> list[int]:
    """Return some awkward batch sizes, and the sizes on both sides of each change of kernel.

    A tuned operator has one kernel for each range that ends at one of its batch sizes.
    """
    if problem.is_single_token:
        return [1]
    edges = {size + step for size in problem.batches for step in (0, 1)}
    return sorted(size for size in edges.union(_AWKWARD_BATCHES) if size <= LARGEST_BATCH)


def main(problem_fields: str, device_index: str, result: str) -> None:
    """Write the checked operator to the file `result`, or exit with the reason as the last line of stderr."""
    problem = Problem(**ast.literal_eval(problem_fields))
    device = torch.device("cuda", int(device_index))
    torch.manual_seed(0)
    try:
        major, minor = torch.cuda.get_device_capability(device)
        code = build(problem, f"cuda -arch=sm_{major}{minor}")
        check(Operator(problem, code, device), problem, device)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        reason = lines[-1] if lines[0].startswith("Traceback") else lines[0]  # TVM's errors begin with a traceback.
        sys.exit(reason if isinstance(error, KernelError) else f"it failed with {type(error).__name__}: {reason}")
    write_atomically(Path(result), code)  # The parent process caches whatever it finds there.


if __name__ == "__main__":
    main(*sys.argv[1:])
