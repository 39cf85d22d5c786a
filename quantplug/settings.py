"""Every environment variable that quantplug reads."""

import os
import shlex
from pathlib import Path

from quantplug.errors import OptionError


def forced_kernel() -> str | None:
    """Return the name of the kernel that must serve every layer, if the user has set one."""
    return os.environ.get("QUANTPLUG_KERNEL") or None


def always_quantizes_activations() -> bool:
    """Return whether layers that may quantize their activations do so at every batch size.

    Despite its name, QUANTPLUG_FP8_ACTIVATIONS covers int8 too. An unknown value raises OptionError.
    """
    value = os.environ.get("QUANTPLUG_FP8_ACTIVATIONS") or "auto"
    if value not in ("auto", "always"):
        raise OptionError(f"QUANTPLUG_FP8_ACTIVATIONS is {value!r}, but must be auto or always")
    return value == "always"


def is_batch_invariant() -> bool:
    """Return whether vLLM's own switch demands that a token's result not depend on its batch."""
    return os.environ.get("VLLM_BATCH_INVARIANT", "0").strip() not in ("", "0")


def tunes_bitblas() -> bool:
    """Return whether the BitBLAS library may tune the operators that it builds. Refuse an unknown setting."""
    value = os.environ.get("QUANTPLUG_BITBLAS_TUNING") or "0"
    if value not in ("0", "1"):
        raise OptionError(f"QUANTPLUG_BITBLAS_TUNING is {value!r}, but must be 0 or 1")
    return value == "1"


def as_shell_prefix() -> str:
    """Return our variables that are set, as they would stand before a shell command."""
    own = sorted(name for name in os.environ if name.startswith("QUANTPLUG_"))
    return "".join(f"{name}={shlex.quote(os.environ[name])} " for name in own)


def cache_folder() -> Path:
    """Return the folder for compiled kernels and the tuning file."""
    if folder := os.environ.get("QUANTPLUG_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "quantplug"


def tuning_file() -> Path:
    """Return the path of the file that `quantplug tune` writes."""
    return Path(os.environ.get("QUANTPLUG_TUNING_FILE") or cache_folder() / "tuning.json")
