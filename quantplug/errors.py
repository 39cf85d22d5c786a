"""The errors that callers may want to catch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # and what UTF-8 cannot encode


def printable(text: str) -> str:
    """Escape control characters, so that a checkpoint's text cannot drive a terminal. Tabs and newlines stay."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class CheckpointError(ValueError):
    """A checkpoint, its config or the recipe for one cannot be used. The message names the cause and what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


class OptionError(ValueError):
    """An argument, a flag or an environment variable is invalid, or cannot apply to this model."""

    def __str__(self) -> str:
        return printable(super().__str__())


class KernelError(RuntimeError):
    """A kernel cannot be built, loaded or launched."""


@contextmanager
def with_layer_name(layer: str | None) -> Iterator[None]:
    """Put a layer's name in front of the message of any CheckpointError that the block raises."""
    try:
        yield
    except CheckpointError as error:
        if layer:
            error.args = (f"{layer}: {error}",)
        raise


@contextmanager
def as_checkpoint_error(cause: str) -> Iterator[None]:
    """Turn any foreign exception from the block into a CheckpointError whose message starts with `cause`.

    It goes around libraries that check little of a checkpoint's files, and fail with any class where they first trip.
    """
    try:
        yield
    except (CheckpointError, OptionError, KernelError):
        raise
    except Exception as error:
        reason = f"unknown {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise CheckpointError(f"{cause}: {reason:.300}") from error
