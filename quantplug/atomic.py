"""Atomic writes: a draft is renamed into place, so readers need no lock and a crash leaves nothing half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

DRAFT_SUFFIX = ".draft"


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a free path in a temporary folder. What the caller creates there is renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(DRAFT_SUFFIX, f".{path.name}-", path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a reader sees either the old file or the whole new one."""
    with draft_of(path) as draft:
        draft.write_bytes(content)


def resume_folder(folder: Path) -> Path:
    """Return the folder that keeps the unfinished work toward `folder`, so that a killed run can resume.

    It lies beside `folder`, or inside it if `folder` already exists, since that may be a mount point.
    """
    folder = Path(os.path.realpath(folder))
    return (folder if folder.is_dir() else folder.parent) / f".{folder.name}.resume"
