"""The errors that callers may want to catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class CheckpointError(ValueError):
    """A checkpoint, config or recipe that cannot be used. Names the cause and what to do."""


class KernelError(RuntimeError):
    """A kernel that cannot be built, loaded or launched."""


@contextmanager
def blaming(layer: str | None) -> Iterator[None]:
    """Puts a layer's name in front of any CheckpointError."""
    try:
        yield
    except CheckpointError as error:
        if layer:
            error.args = (f"{layer}: {error}",)
        raise
