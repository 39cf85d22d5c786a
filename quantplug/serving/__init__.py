"""All that runs inside vLLM. docs/architecture.md follows a weight through it, from a file to a kernel."""

import logging

import vllm
from packaging.version import Version

from quantplug.logs import warn_once
from quantplug.version import TESTED_VLLM

logger = logging.getLogger(__name__)


def _release(version: str) -> tuple[int, ...]:
    """Return the major and the minor number of a version."""
    return Version(version).release[:2]


def warn_if_untested() -> None:
    """Warn once if the installed vLLM is newer than any that quantplug was tested with."""
    if _release(vllm.__version__) > _release(TESTED_VLLM[-1]):
        warn_once(
            logger,
            f"quantplug is untested with vLLM {vllm.__version__}; it was tested with {' and '.join(TESTED_VLLM)}. "
            "Run `quantplug doctor` to check this pair",
        )
