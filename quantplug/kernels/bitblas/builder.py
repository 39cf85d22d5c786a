"""Builds and checks one operator. It runs as a process of its own, and is the only importer of the library.

Importing the library rewrites `sys.path` and shadows vLLM's `tilelang`, and a wrong operator can wreck a CUDA context.
"""

import ast
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import torch

from quantplug.atomic import write_atomically
from quantplug.errors import KernelError
from quantplug.kernels.bitblas.check import check
from quantplug.kernels.bitblas.operator import Operator, Problem


def build(problem: Problem, target: str) -> bytes:
    bitblas = _import_library()
    config = bitblas.MatmulConfig(
        M=1 if problem.is_single else problem.batches,
        N=problem.rows,
        K=problem.columns,
        A_dtype=problem.dtype,
        W_dtype=f"uint{problem.bits}",
        out_dtype=problem.dtype,
        accum_dtype="float32",
        storage_dtype="uint8" if problem.bits == 8 else "int8",  # or 8-bit codes are read as signed
        group_size=problem.group_size,
        with_scaling=True,
        with_zeros=True,
        zeros_mode="original",
        fast_decoding=problem.interleaved,
    )
    operator = _tuned(bitblas, config, target) if problem.tuned else _compiled(bitblas, config, target, tuned=False)
    return Path(operator.libpath).read_bytes()


def _import_library() -> Any:
    search_path = os.environ.get("PYTHONPATH", "")
    inspect.getmodule = _quick_getmodule  # type: ignore[assignment]
    import bitblas

    os.environ["PYTHONPATH"] += os.pathsep + search_path  # it drops ours, which its tuner's processes need
    bitblas.set_log_level("DEBUG")  # the only place where it mentions a failed build
    return bitblas


def _quick_getmodule(thing: Any, filename: str | None = None, slow: Any = inspect.getmodule) -> Any:
    """TVM asks for the module of 40,000 frames, and a search through all of torch's for each would take a minute."""
    return sys.modules.get(thing.f_globals.get("__name__", "")) if inspect.isframe(thing) else slow(thing, filename)


def _tuned(bitblas: Any, config: Any, target: str) -> Any:
    database, folder = bitblas.cache.global_operator_cache, bitblas.cache.get_database_path()
    database.load_from_database(folder, target)
    operator = database.get(config)
    if operator is None or operator.lib is None:
        operator = _compiled(bitblas, config, target, tuned=True)
        database.add(config, operator)
        database.save_into_database(folder, target)
    return operator


def _compiled(bitblas: Any, config: Any, target: str, tuned: bool) -> Any:
    # Its default back end does not compile under CUDA 13. `from_database` skips the untuned build.
    operator = bitblas.Matmul(config, target=target, backend="tir", enable_tuning=tuned, from_database=tuned)
    if operator.libpath is None:
        raise KernelError("it does not build")
    return operator


def main(fields: str, index: str, result: str) -> None:
    """Writes the code to the file `result`, or exits with the reason as its last line."""
    problem, device = Problem(**ast.literal_eval(fields)), torch.device("cuda", int(index))
    torch.manual_seed(0)
    try:
        code = build(problem, "cuda -arch=sm_{}{}".format(*torch.cuda.get_device_capability(device)))
        check(Operator(problem, code, device), problem, device)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        reason = lines[-1 if lines[0].startswith("Traceback") else 0]  # TVM's errors begin with one
        sys.exit(reason if isinstance(error, KernelError) else f"it failed with {type(error).__name__}: {reason}")
    write_atomically(Path(result), code)  # the caller caches whatever it finds there


if __name__ == "__main__":
    main(*sys.argv[1:])
