"""Reads the values of a config, however they are spelled, within limits of size and nesting."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from quantplug.errors import CheckpointError

MOST_BYTES = 16 << 20
MOST_LEVELS = 32


class Keys:
    """Values by any of their names, as people and tools really save them."""

    def __init__(self, raw: Any, where: str) -> None:
        if not isinstance(raw, Mapping):
            raise CheckpointError(f"{where} must be a JSON object, not {type(raw).__name__}")
        self._values = {str(key).strip().lower(): value for key, value in raw.items() if value not in (None, "")}
        self.where = where

    def first(self, *names: str) -> Any:
        return next((self._values[name] for name in names if name in self._values), None)

    def text(self, *names: str) -> str | None:
        value = self.first(*names)
        # An enum of transformers prints as its name, not as its value.
        return None if value is None else str(getattr(value, "value", value)).strip().lower()

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        text = self.text(name)
        if text is not None and text not in choices:
            raise self.invalid(name, text, f"one of {', '.join(choices)}")
        return text

    def flag(self, name: str) -> bool | None:
        text = self.choice(name, ("true", "false", "1", "0"))
        return None if text is None else text in ("true", "1")

    def whole(self, *names: str) -> int | None:
        text = self.text(*names)
        if text is not None and not re.fullmatch(r"-?[0-9]{1,9}(\.0*)?", text):
            raise self.invalid(names[0], text, "a whole number")
        return None if text is None else int(float(text))

    def names(self, name: str) -> tuple[str, ...] | None:
        value = self.first(name)
        if not isinstance(value, list | tuple | None):
            raise self.invalid(name, value, "a list of names")
        return None if value is None else tuple(map(str, value))

    def invalid(self, name: str, value: object, expected: str) -> CheckpointError:
        return CheckpointError(f"{name!r} in {self.where} is {value!r:.80}, but must be {expected}")


def check_limits(config: Any, where: str) -> None:
    size, level = 0, [config]
    for _ in range(MOST_LEVELS + 1):
        below: list[Any] = []
        for value in level:
            size += 1 + (len(value) if isinstance(value, str | Mapping | list | tuple) else 0)
            if size > MOST_BYTES:
                raise too_large(where)
            if isinstance(value, Mapping | list | tuple):
                below += [*value, *value.values()] if isinstance(value, Mapping) else value
        level = below
    if level:
        raise CheckpointError(f"{where} is nested more than {MOST_LEVELS} levels deep, which no real config is")


def too_large(where: object) -> CheckpointError:
    return CheckpointError(f"{where} is larger than the limit of {MOST_BYTES >> 20} MiB, which no real config is")
