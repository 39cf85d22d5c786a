"""The errors that callers may want to catch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # and what UTF-8 cannot encode


def printable(text: str) -> str:
    """With control characters escaped, so that a checkpoint's text cannot drive a terminal. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class CheckpointError(ValueError):
    """A checkpoint, config or recipe that cannot be used. Names the cause and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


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


@contextmanager
def refusing(cause: str) -> Iterator[None]:
    """Around a library that checks little of a checkpoint's files, and fails with any class where it first trips."""
    try:
        yield
    except (CheckpointError, KernelError):
        raise
    except Exception as error:
        reason = f"unknown {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise CheckpointError(f"{cause}: {reason:.300}") from error
