"""Writes aside and then renames, so that readers need no lock and a crash leaves nothing half written."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_SUFFIX = ".draft"


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a free path; what the caller makes there becomes `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(_SUFFIX, f".{path.name}-", path.parent) as aside, _locked(Path(aside)):
        draft = Path(aside) / path.name
        yield draft
        draft.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)


def remove_abandoned_drafts(path: Path) -> None:
    """Those of writers that were killed. A living writer holds a lock from before it makes its draft."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}-*{_SUFFIX}/{glob.escape(path.name)}"):
        with _locked(draft.parent) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(draft.parent, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """False if another process has the lock, or this system has no such locks."""
    descriptor, has_lock = None, False
    try:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        has_lock = True
    except (ImportError, OSError):
        pass
    try:
        yield has_lock
    finally:
        if descriptor is not None:
            os.close(descriptor)
