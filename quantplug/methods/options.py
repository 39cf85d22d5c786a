"""What the user asks for in `--additional-config '{"quantplug": {...}}'`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from quantplug.errors import CheckpointError
from quantplug.quantizers.recipes import parse_recipe
from quantplug.scheme import Scheme, ZeroPoint

_HEADS = {"int8": Scheme(8, 128, ZeroPoint.SYMMETRIC)}
_VALUES: dict[str, tuple[Any, ...]] = {"activations": ("fp8",), "head": tuple(_HEADS), "fuse": (True, False)}


@dataclass(frozen=True)
class Options:
    activations: str | None = None
    head: Scheme | None = None
    recipe: Scheme | None = None
    fuse: bool = True

    @classmethod
    def parse(cls, additional_config: Any) -> Self:
        given = additional_config.get("quantplug", {}) if isinstance(additional_config, Mapping) else {}
        where, keys = "'quantplug' in --additional-config", [*_VALUES, "recipe"]
        if not isinstance(given, Mapping) or given.keys() - keys:
            raise CheckpointError(f"{where} takes an object with the keys {', '.join(keys)}, not {given!r:.200}")
        given = {key: value for key, value in given.items() if value is not None}
        for key, valid in _VALUES.items():
            if key in given and given[key] not in valid:
                listed = " or ".join(str(value).lower() for value in valid)
                raise CheckpointError(f"{key!r} of {where} is {given[key]!r:.80}, but must be {listed}")
        recipe = parse_recipe(given["recipe"]) if "recipe" in given else None
        return cls(given.get("activations"), _HEADS.get(given.get("head", "")), recipe, bool(given.get("fuse", True)))
