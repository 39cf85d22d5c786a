"""Keep each finished step of a calibration in a file, so that a run that was killed can go on from there."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from quantplug.atomic import draft_of
from quantplug.hf.calibration.kl_estimate import Fisher
from quantplug.hf.calibration.sequential import Calibrated
from quantplug.scheme import ActivationQuant, Code, Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

_STORED_TYPES: list[Any] = [Calibrated, Fisher, QuantWeight, Scheme, Code, ZeroPoint, ActivationQuant]


class ResumableSteps:
    """The steps of one run, in order.

    A step's file is named by two digests: of all that the step depends on, the earlier steps' results included, and
    of the file's own bytes. So a file that is stale or damaged is never used, and its step is computed again.
    """

    def __init__(self, folder: Path, model_files: Iterable[Path]) -> None:
        self._folder = folder
        self._inputs = hashlib.sha256()
        self.depend_on(__version__, *map(_digest, model_files))

    def depend_on(self, *settings: object) -> None:
        """Make all further steps depend on these values, by their `repr`."""
        self._inputs.update(repr(settings).encode())

    def run(self, step: str, compute: Callable[[], Any]) -> Any:
        """Return a step's result from its file, and first compute and store it if there is no sound file.

        The result is always mapped from the file, so that finished blocks take no memory.
        """
        self.depend_on(step)
        prefix = self._inputs.hexdigest()[:16]
        sound = (path for path in self._folder.glob(f"{prefix}-*.pt") if path.name == f"{prefix}-{_digest(path)}.pt")
        path = next(sound, None) or self._store(prefix, compute())
        self.depend_on(path.name)
        with torch.serialization.safe_globals(_STORED_TYPES):
            return torch.load(path, weights_only=True, mmap=True)

    def _store(self, prefix: str, result: Any) -> Path:
        unnamed = self._folder / f"{prefix}.pt"
        with draft_of(unnamed) as draft, draft.open("wb") as file:
            torch.save(result, file)
        return unnamed.replace(self._folder / f"{prefix}-{_digest(unnamed)}.pt")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
