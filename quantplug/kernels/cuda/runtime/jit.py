"""Compiles CUDA sources with NVRTC, through a cache on disk. Needs no GPU."""

import hashlib
import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from quantplug.errors import KernelError
from quantplug.kernels.cache import cached_code
from quantplug.kernels.cuda.runtime.driver import Bindings

logger = logging.getLogger(__name__)
nvrtc = Bindings("nvrtc")

_SHARED_HEADERS = Path(__file__).parent / "csrc"


def build(source: Path, defines: Mapping[str, int | str], architecture: str) -> bytes:
    """Return the cubin of `source` for an architecture such as `sm_90a`.

    The source may include the files beside it, and the shared headers.
    """
    options = [
        f"--gpu-architecture={_known_architecture(architecture)}",
        "--std=c++17",
        "--device-as-default-execution-space",
    ]
    options += ["--minimal"]  # This leaves out headers that take longer to parse than a small kernel.
    options += [f"-D{key}={value}" for key, value in sorted(defines.items())]
    key = source.name, options, _folder_digest(source.parent), compiler_version()
    return cached_code(source.stem, key, lambda: _compile(source, options))


@cache
def compiler_version() -> tuple[int, int]:
    """Return the version of NVRTC. Raise KernelError if it cannot be loaded."""
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        raise KernelError(f"NVRTC cannot be loaded: {error}") from error
    return major, minor


@cache
def _known_architecture(architecture: str) -> str:
    """Return the architecture if NVRTC knows it, or else the first of its generation, whose code runs on it too."""
    compiler_version()  # This refuses an NVRTC that cannot be loaded.
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    number = int(architecture.removeprefix("sm_").removesuffix("a"))
    first = number - number % 10
    return f"sm_{first}" if number not in known and first in known else architecture


@cache
def _sources(folder: Path) -> dict[str, bytes]:
    """Return the content of every .cu and .cuh file in the folder, and of the shared headers, by name."""
    paths = [*_SHARED_HEADERS.glob("*.cuh"), *folder.glob("*.cu*")]
    return {path.name: path.read_bytes() for path in sorted(paths)}


@cache
def _folder_digest(folder: Path) -> str:
    """Return a hash of all files that a source in the folder can include, so that any change misses the cache."""
    return hashlib.sha256(repr(_sources(folder)).encode()).hexdigest()


def _compile(source: Path, options: list[str]) -> bytes:
    """Compile `source` with NVRTC, and return the cubin. Log any warnings, and raise KernelError on an error."""
    sources = _sources(source.parent)
    file = source.name
    names = [name.encode() for name in sources]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(sources[file], file.encode(), len(names), list(sources.values()), names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise KernelError(f"NVRTC cannot compile {file} ({status.name}): {log}")
        if log.strip():
            logger.warning("NVRTC on %s: %s", file, log)
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    """Read one of a program's outputs, through NVRTC's pair of functions for its size and its content."""
    (size,) = _checked(get_size(program))
    buffer = bytearray(size)
    _checked(get_bytes(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the values that follow the status in an NVRTC call's result. Raise KernelError if the call failed."""
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise KernelError(f"NVRTC failed: {result[0].name}")
    return result[1:]
