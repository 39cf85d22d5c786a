"""What a `quantization_config` says, in the terms that all formats share, and how its values are read."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import accumulate, combinations
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.formats.patterns import Pattern
from quantplug.scheme import Scheme

MAX_BYTES = 16 << 20
MAX_LEVELS = 32


@dataclass(frozen=True)
class LayerSettings:
    """What a config says of one layer."""

    scheme: Scheme
    act_order: bool | None = False  # None if the config is silent, and the tensors decide
    down_columns: bool = False  # if so, the scheme's group size counts rows

    @property
    def declares_symmetry(self) -> bool:
        return self.scheme.symmetric

    @property
    def decoded_scheme(self) -> Scheme:
        """That of the `QuantWeight`, whose group size always counts columns."""
        return replace(self.scheme, group_size=1) if self.down_columns else self.scheme


@dataclass(frozen=True)
class Rule:
    """The settings of the layers whose names match. None leaves them dense."""

    pattern: Pattern
    settings: LayerSettings | None


@dataclass(frozen=True)
class CheckpointConfig:
    """A format whose config says more subclasses it."""

    method: str  # `quant_method`
    layout: str  # the format's name, or that of its variant
    default: LayerSettings
    rules: tuple[Rule, ...] = ()  # the first that matches outranks the default
    skipped: tuple[str, ...] = ()  # runs of whole name parts
    quantized_head: bool = False
    _: KW_ONLY
    notes: tuple[str, ...] = ()  # for the log: what the checkpoint offers, and is served without
    fp8_cache: bool = False  # it asks for a KV cache in FP8, under scales that it stores
    rotated: bool = False  # as by GPTQModel's `rotation`, which is read but not written

    def settings_for(self, module: str) -> LayerSettings | None:
        parts = module.split(".")
        if any(".".join(parts[start:end]) in self._skipped for start, end in combinations(range(len(parts) + 1), 2)):
            return None
        return next((rule.settings for rule in self.rules_for(module)), self.default)

    def rules_for(self, module: str) -> Iterator[Rule]:
        """Those that match, in order. A config may have a rule for every expert, so not all of them are tried."""
        parents = accumulate((f"{part}." for part in module.split(".")[:-1]), initial="")
        places = sorted(place for parent in parents for place in self._rules_by_parent.get(parent, ()))
        return (self.rules[place] for place in places if self.rules[place].pattern.match(module))

    @cached_property
    def _rules_by_parent(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, rule in enumerate(self.rules):
            places.setdefault(rule.pattern.parent, []).append(place)
        return places

    @cached_property
    def _skipped(self) -> frozenset[str]:
        return frozenset(self.skipped)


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

    def limit(self, name: str) -> float | None:
        """Of activations. The kernels divide by it in float32."""
        if (text := self.text(name)) is None:
            return None
        with suppress(ValueError):
            if 1e-30 <= float(text) <= 1e30:
                return float(text)
        raise self.invalid(name, text, "a positive number, from 1e-30 to 1e30")

    def names(self, name: str) -> tuple[str, ...] | None:
        value = self.first(name)
        if not isinstance(value, list | tuple | None):
            raise self.invalid(name, value, "a list of names")
        return None if value is None else tuple(map(str, value))

    def section(self, name: str) -> "Keys":
        """Empty if it is absent."""
        return Keys(self.first(name) or {}, f"{name!r} of {self.where}")

    def sections(self, name: str) -> dict[str, "Keys"]:
        """Those of an object whose own keys are names, and keep their case."""
        self.section(name)
        return {
            str(key): Keys(value or {}, f"{key!r:.80} of {name!r}") for key, value in (self.first(name) or {}).items()
        }

    def sizes(self, name: str) -> tuple[int, int] | None:
        """Rows and columns, as a list or as `128x128`."""
        value = self.first(name)
        if (texts := value.split("x") if isinstance(value, str) else self.names(name)) is None:
            return None
        if len(texts) != 2 or not all(re.fullmatch(r"[1-9][0-9]{0,8}(\.0*)?", text) for text in texts):
            raise self.invalid(name, self.first(name), "two positive whole numbers")
        return int(float(texts[0])), int(float(texts[1]))

    def refuse_transforms(self, *names: str) -> None:
        for name in names:
            if self.first(name) and self.text(name) != "false":
                raise self.unsupported(name, "quantplug runs no such transform with the model")

    def unsupported(self, name: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{name!r} in {self.where} is {self.first(name)!r:.80}: {reason}")

    def invalid(self, name: str, value: object, expected: str) -> CheckpointError:
        return CheckpointError(f"{name!r} in {self.where} is {value!r:.80}, but must be {expected}")


def unused_activations(kind: str) -> str:
    return f"The checkpoint allows {kind} activations, of a kind that quantplug has no kernel for: it keeps 16 bits"


def check_limits(config: Any, where: str) -> None:
    size, level = 0, [config]
    for _ in range(MAX_LEVELS + 1):
        below: list[Any] = []
        for value in level:
            size += 1 + (len(value) if isinstance(value, str | Mapping | list | tuple) else 0)
            if size > MAX_BYTES:
                raise too_large(where)
            if isinstance(value, Mapping | list | tuple):
                below += [*value, *value.values()] if isinstance(value, Mapping) else value
        level = below
    if level:
        raise CheckpointError(f"{where} is nested more than {MAX_LEVELS} levels deep, which no real config is")


def too_large(where: object) -> CheckpointError:
    return CheckpointError(f"{where} is larger than the limit of {MAX_BYTES >> 20} MiB, which no real config is")
