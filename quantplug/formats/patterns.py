"""The regexes by which a config names layers. They come from the checkpoint, and must not be able to stall a start."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from quantplug.errors import CheckpointError

_MAX_CHARACTERS = 1 << 16
_MAX_REPEATS = 100_000  # compiling writes out each counted repeat
_MATCH_SECONDS = 1
# Matches a regex that spells out a module's name, perhaps with `\d+` or alternatives. `start` is its literal parent.
_PLAIN = re.compile(r"\^?(?P<start>(?:\w++\\\.)*+)(?:\w|\\\.|\\d\+|\(\?:[\w|]++\))*+\$?")


class InvalidPatternError(CheckpointError):
    """A pattern is not a valid regex. Unlike a pattern past our limits, it fails in every reader."""


@dataclass(frozen=True)
class Pattern:
    """A regex from a config, with limits on its length, its repeats and the time that it may take to match."""

    text: str
    key: str  # the config's key that holds the pattern, for error messages
    _compiled: Any = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        import regex  # unlike `re`, it takes PCRE's syntax and a time limit

        if len(self.text) > _MAX_CHARACTERS:
            raise self._error(f"is longer than the limit of {_MAX_CHARACTERS} characters")
        counts = (max(int(count[:9]), 1) for count in re.findall(r"\{\s*0*([0-9]+)", self.text))
        if math.prod(counts) > _MAX_REPEATS:
            raise self._error("repeats too often to compile")
        try:
            object.__setattr__(self, "_compiled", regex.compile(self.text))
        except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
            raise InvalidPatternError(
                f"the {self.key!r} pattern {self.text!r:.80} is not a valid regex: {error}"
            ) from error

    @property
    def parent(self) -> str:
        """Return the prefix of every name that matches, as whole parts with their dots. It is empty if not obvious."""
        plain = _PLAIN.fullmatch(self.text)
        return plain["start"].replace("\\", "") if plain else ""

    def match(self, module: str) -> bool:
        """Return whether the pattern matches at the start of the module's name. Raise if matching takes too long."""
        try:
            return self._compiled.match(module, timeout=_MATCH_SECONDS) is not None
        except (TimeoutError, MemoryError) as error:
            raise self._error(f"takes more than {_MATCH_SECONDS} s to match {module!r}; simplify it") from error

    def _error(self, fault: str) -> CheckpointError:
        return CheckpointError(f"the {self.key!r} pattern {self.text!r:.80} {fault}")


def wildcard_pattern(text: str, key: str) -> Pattern:
    """Return the pattern for an entry of a skip list. It may match anywhere in a name, and `*` matches any text."""
    return Pattern("".join(f".*{re.escape(part)}" for part in text.split("*") if part) or ".", key)
