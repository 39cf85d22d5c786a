"""Writes aside and then renames, so that readers need no lock and a crash leaves nothing half written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a free path; what the caller makes there becomes `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as aside:
        draft = Path(aside) / path.name
        yield draft
        draft.replace(path)


def write_atomically(path: Path, content: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)
