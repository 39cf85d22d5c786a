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
# The log's note for FP8 activations with more scales than the one a token that our kernels have.
FINER_ACTIVATIONS = (
    "The checkpoint scales its FP8 activations by groups of columns, which quantplug has no kernel for: it keeps 16 "
    "bits, so long prompts may be slower than in stock vLLM. The option activations='fp8' permits one scale a token "
    "instead, which Hopper GPUs use beside FP8 weights in blocks of 128 columns"
)


@dataclass(frozen=True)
class LayerSettings:
    """What a config says of one layer."""

    scheme: Scheme
    act_order: bool | None = False  # None if the config is silent, and the tensors decide
    down_columns: bool = False  # the groups run down the columns, so the scheme's group size counts rows

    @property
    def declares_symmetry(self) -> bool:
        """Return whether the config states that the layer has no zero-points."""
        return self.scheme.symmetric

    @property
    def decoded_scheme(self) -> Scheme:
        """Return the scheme of the decoded `QuantWeight`, whose group size always counts columns."""
        return replace(self.scheme, group_size=1) if self.down_columns else self.scheme


@dataclass(frozen=True)
class Rule:
    """The settings of the layers whose names match. None leaves them dense."""

    pattern: Pattern
    settings: LayerSettings | None


@dataclass(frozen=True)
class CheckpointConfig:
    """A parsed `quantization_config`. A format whose config says more subclasses it."""

    method: str  # `quant_method`
    layout: str  # the format's name, or that of its variant
    default: LayerSettings
    rules: tuple[Rule, ...] = ()  # the first that matches outranks the default
    skipped: tuple[str, ...] = ()  # dense layers, each as a run of whole parts of a name, such as `layers.0`
    quantized_head: bool = False
    _: KW_ONLY
    notes: tuple[str, ...] = ()  # for the log: what the checkpoint offers, and is served without
    fp8_cache: bool = False  # the checkpoint asks for a KV cache in FP8, and stores scales for it
    rotated: bool = False  # the config sets GPTQModel's `rotation`, which is read but not written
    other_schemes: tuple[Scheme, ...] = ()  # that a layer's tensors may show, beside the default
    stock_vllm_fault: str | None = None  # why stock vLLM would misread this config, though it knows the format
    is_partial: bool = False  # the rest of it is in a side file, where stock vLLM also looks
    # The schemes whose layers may round their activations to the weights' own code, where quantplug keeps 16 bits.
    matched_activations: tuple[Scheme, ...] = ()

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """Return the default scheme, and the others that a layer's tensors may show."""
        return self.default.scheme, *self.other_schemes

    def schemes_for(self, module: str | None) -> list[Scheme]:
        """Return the schemes that a quantized layer may have, starting with the one that the config gives it.

        The others follow because a config has transformers' names for modules, which the file may not have.
        """
        stated = self.settings_for(module) if module else None
        return list(dict.fromkeys([stated.scheme, *self.schemes] if stated else self.schemes))

    def settings_for(self, module: str) -> LayerSettings | None:
        """Return the settings of a layer, or None if the config leaves it dense."""
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        if not self._skipped.isdisjoint(runs):
            return None
        return next((rule.settings for rule in self.rules_for(module)), self.default)

    def rules_for(self, module: str) -> Iterator[Rule]:
        """Yield the rules that match a module, in order.

        A config may have a rule for every expert, so only the rules whose `Pattern.parent` starts the name are tried.
        """
        parents = accumulate((f"{part}." for part in module.split(".")[:-1]), initial="")
        indices = sorted(index for parent in parents for index in self._rules_by_parent.get(parent, ()))
        return (self.rules[index] for index in indices if self.rules[index].pattern.match(module))

    @cached_property
    def _rules_by_parent(self) -> dict[str, list[int]]:
        """Return the indices of the rules, by the `parent` of their pattern."""
        indices: dict[str, list[int]] = {}
        for index, rule in enumerate(self.rules):
            indices.setdefault(rule.pattern.parent, []).append(index)
        return indices

    @cached_property
    def _skipped(self) -> frozenset[str]:
        return frozenset(self.skipped)


class Keys:
    """Reads one JSON object of a config leniently, as people and tools really save them.

    Keys ignore case, and a null or an empty string counts as absent. A getter returns None for an absent key, and
    raises CheckpointError for a bad value. `where` names the object in those errors.
    """

    def __init__(self, raw: Any, where: str) -> None:
        if not isinstance(raw, Mapping):
            raise CheckpointError(f"{where} must be a JSON object, not {type(raw).__name__}")
        self._values = {str(key).strip().lower(): value for key, value in raw.items() if value not in (None, "")}
        self.where = where

    def over(self, defaults: "Keys") -> "Keys":
        """Return these keys, completed from `defaults`."""
        return Keys(defaults._values | self._values, self.where)

    def first(self, *names: str) -> Any:
        """Return the raw value of the first of these keys that is present."""
        return next((self._values[name] for name in names if name in self._values), None)

    def text(self, *names: str) -> str | None:
        """Return the value of the first of these keys that is present, as lowercase text."""
        value = self.first(*names)
        # An enum of transformers prints as its name, not as its value.
        return None if value is None else str(getattr(value, "value", value)).strip().lower()

    def choice(self, name: str, choices: Collection[str]) -> str | None:
        """Return a value that must be one of `choices`."""
        text = self.text(name)
        if text is not None and text not in choices:
            raise self.invalid(name, text, f"one of {', '.join(choices)}")
        return text

    def flag(self, name: str) -> bool | None:
        """Return a boolean, which may also be written as text or as 0 or 1."""
        text = self.choice(name, ("true", "false", "1", "0"))
        return None if text is None else text in ("true", "1")

    def whole(self, *names: str) -> int | None:
        """Return the value of the first of these keys that is present, which must be a whole number."""
        text = self.text(*names)
        if text is not None and not re.fullmatch(r"-?[0-9]{1,9}(\.0*)?", text):
            raise self.invalid(names[0], text, "a whole number")
        return None if text is None else int(float(text))

    def positive(self, name: str) -> int | None:
        """Return a whole number that must be positive."""
        number = self.whole(name)
        if number is not None and number < 1:
            raise self.invalid(name, number, "positive")
        return number

    def limit(self, name: str) -> float | None:
        """Return an activation limit. Its range is bounded, because the kernels divide by it in float32."""
        text = self.text(name)
        if text is None:
            return None
        with suppress(ValueError):
            if 1e-30 <= float(text) <= 1e30:
                return float(text)
        raise self.invalid(name, text, "a positive number, from 1e-30 to 1e30")

    def names(self, name: str) -> tuple[str, ...] | None:
        """Return a list of names. Refuse any other value."""
        value = self.first(name)
        if not isinstance(value, list | tuple | None):
            raise self.invalid(name, value, "a list of names")
        return None if value is None else tuple(map(str, value))

    def section(self, name: str) -> "Keys":
        """Return a nested object, which is empty if the key is absent."""
        return Keys(self.first(name) or {}, f"{name!r} of {self.where}")

    def sections(self, name: str) -> dict[str, "Keys"]:
        """Return the objects within a nested object, by their keys. These keys are names, so they keep their case."""
        self.section(name)  # refuses a value that is no object
        members = self.first(name) or {}
        return {str(key): Keys(value or {}, f"{key!r:.80} of {name!r}") for key, value in members.items()}

    def sizes(self, name: str) -> tuple[int, int] | None:
        """Return a number of rows and of columns, written as a list or as `128x128`. Refuse any other value."""
        value = self.first(name)
        texts = value.split("x") if isinstance(value, str) else self.names(name)
        if texts is None:
            return None
        if len(texts) != 2 or not all(re.fullmatch(r"[1-9][0-9]{0,8}(\.0*)?", text) for text in texts):
            raise self.invalid(name, self.first(name), "two positive whole numbers")
        return int(float(texts[0])), int(float(texts[1]))

    def refuse_transforms(self, *names: str) -> None:
        """Refuse the config if it sets any of these keys, each of which asks for a transform at run time."""
        for name in names:
            if self.first(name) and self.text(name) != "false":
                raise self.unsupported(name, "quantplug runs no such transform with the model")

    def unsupported(self, name: str, reason: str) -> CheckpointError:
        """Return the error for a key whose value quantplug does not implement."""
        return CheckpointError(f"{name!r} in {self.where} is {self.first(name)!r:.80}: {reason}")

    def invalid(self, name: str, value: object, expected: str) -> CheckpointError:
        """Return the error for a key whose value is not what it must be."""
        return CheckpointError(f"{name!r} in {self.where} is {value!r:.80}, but must be {expected}")


def unused_activations(kind: str) -> str:
    """Return the log's note for a checkpoint whose activation scheme quantplug does not use."""
    return f"The checkpoint allows {kind} activations, of a kind that quantplug has no kernel for: it keeps 16 bits"


def check_limits(config: Any, where: str) -> None:
    """Refuse a config that is too large or too deeply nested. It is walked level by level, with no recursion."""
    size = 0
    level = [config]
    for _ in range(MAX_LEVELS + 1):
        next_level: list[Any] = []
        for value in level:
            size += 1 + (len(value) if isinstance(value, str | Mapping | list | tuple) else 0)
            if size > MAX_BYTES:
                raise too_large(where)
            if isinstance(value, Mapping):
                next_level += [*value.keys(), *value.values()]
            elif isinstance(value, list | tuple):
                next_level += value
        level = next_level
    if level:
        raise CheckpointError(f"{where} is nested more than {MAX_LEVELS} levels deep, unlike any real config")


def too_large(where: object) -> CheckpointError:
    """Return the error for a config that exceeds the size limit."""
    return CheckpointError(f"{where} is larger than the limit of {MAX_BYTES >> 20} MiB, unlike any real config")
