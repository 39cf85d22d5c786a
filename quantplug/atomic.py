"""Writes a draft and then renames it, so that readers need no lock and a crash leaves nothing half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

DRAFT_SUFFIX = ".draft"


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yields a free path in a folder of its own. What the caller makes there becomes `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(DRAFT_SUFFIX, f".{path.name}-", path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with draft_of(path) as draft:
        draft.write_bytes(content)


def resume_folder(folder: Path) -> Path:
    """Where the work toward a new folder outlives a kill: beside it, or inside if it is there, as a mount point is."""
    folder = Path(os.path.realpath(folder))
    return (folder if folder.is_dir() else folder.parent) / f".{folder.name}.resume"
