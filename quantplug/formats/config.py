"""Reads the `quantization_config` that GPTQ and BitBLAS files share, in all its spellings."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.weight import Scheme, ZeroPoint

LAYOUTS = ("gptq", "gptq_v2", "gptq_p", "bitblas")
ZEROS_MODES = ("quantized", "original", "rescale")
PER_CHANNEL = -1

_UNSUPPORTED = {
    "rotation": "its activations need a Hadamard transform",
    "adapter": "its weights need a low-rank correction",
    "is_marlin_format": "it is packed for Marlin",
}


@dataclass(frozen=True)
class LayerSettings:
    """What a config says of a layer. None where it is silent."""

    bits: int
    group_size: int | None = None  # or PER_CHANNEL
    symmetric: bool | None = None
    act_order: bool | None = None

    @property
    def scheme(self) -> Scheme:
        group_size = None if self.group_size == PER_CHANNEL else self.group_size
        return Scheme(self.bits, group_size, ZeroPoint.INTEGER if self.symmetric is False else ZeroPoint.SYMMETRIC)


@dataclass(frozen=True)
class Rule:
    """An entry of `dynamic`. No settings means "left unquantized"."""

    pattern: re.Pattern[str]
    settings: LayerSettings | None


@dataclass(frozen=True)
class CheckpointConfig:
    method: str
    layout: str
    default: LayerSettings
    rules: tuple[Rule, ...] = ()
    quantized_head: bool = False
    gptqmodel_version: str | None = None
    zeros_mode: str | None = None
    interleaved: bool | None = None

    def settings_for(self, module: str) -> LayerSettings | None:
        return next((rule.settings for rule in self.rules if rule.pattern.match(module)), self.default)

    def candidates_for(self, module: str | None) -> list[LayerSettings]:
        """The settings that a quantized layer may have, likeliest first.

        Some writers sort `dynamic`, so a rule that matches later may be the one that was applied.
        """
        matching = [
            rule.settings for rule in self.rules if rule.settings and (not module or rule.pattern.match(module))
        ]
        return [self.default, *matching] if not module else matching or [self.default]


def parse_config(raw: Mapping[str, Any]) -> CheckpointConfig:
    keys = _Keys(raw, "quantization_config")
    for key, reason in _UNSUPPORTED.items():
        if keys.first(key):
            raise CheckpointError(f"quantization_config sets {key!r}: {reason}, which quantplug does not support")
    method, layout = _method_and_layout(keys)
    if layout not in LAYOUTS:
        raise CheckpointError(f"unknown checkpoint layout {layout!r}; quantplug reads {', '.join(LAYOUTS)}")
    if method not in (("gptq", "bitblas", "awq") if layout == "bitblas" else ("gptq",)):
        raise CheckpointError(f"quant_method is {method!r}; quantplug reads GPTQ and BitBLAS checkpoints")
    if keys.first("bits", "wbits", "w_bit") is None:
        raise CheckpointError("quantization_config has no 'bits'; add the number of bits a weight")
    default = _layer_settings(keys, LayerSettings(bits=0))
    return CheckpointConfig(
        method,
        layout,
        default,
        _rules(keys.first("dynamic") or {}, default),
        bool(keys.flag("lm_head")),
        _gptqmodel_version(keys.first("meta")),
        keys.choice("zeros_mode", ZEROS_MODES),
        keys.flag("interleaved"),
    )


def scheme_keys(scheme: Scheme) -> dict[str, Any]:
    """A scheme as a config spells it."""
    return {"bits": scheme.bits, "group_size": scheme.group_size or PER_CHANNEL, "sym": scheme.symmetric}


def claimed_layout(raw: Mapping[str, Any]) -> str | None:
    """The layout of a GPTQ or BitBLAS config, and None for any other. Never raises: it sees every config."""
    try:
        method, layout = _method_and_layout(_Keys(raw, "quantization_config"))
    except CheckpointError:
        return None
    return layout if method == "gptq" or layout == "bitblas" else None


def stated_layout(raw: Mapping[str, Any]) -> str | None:
    """None where the config leaves it to the default."""
    return _stated_layout(_Keys(raw, "quantization_config"))


class _Keys:
    """Values by any of their names, as people and tools really save them."""

    def __init__(self, raw: Any, where: str) -> None:
        if not isinstance(raw, Mapping):
            raise CheckpointError(f"{where} must be a JSON object, not {type(raw).__name__}")
        self._values = {str(key).strip().lower(): value for key, value in raw.items() if value is not None}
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

    def invalid(self, name: str, value: object, expected: str) -> CheckpointError:
        return CheckpointError(f"{name!r} in {self.where} is {value!r:.80}, but must be {expected}")


def _method_and_layout(keys: _Keys) -> tuple[str, str]:
    return keys.text("quant_method", "method") or "gptq", _stated_layout(keys) or "gptq"


def _stated_layout(keys: _Keys) -> str | None:
    if keys.text("quant_method", "method") == "bitblas" or keys.flag("is_bitblas_format"):
        return "bitblas"
    return keys.text("format", "checkpoint_format")


def _layer_settings(keys: _Keys, base: LayerSettings) -> LayerSettings:
    bits, group_size = keys.whole("bits", "wbits", "w_bit"), keys.whole("group_size", "q_group_size")
    if bits is not None and not 1 <= bits <= 8:
        raise keys.invalid("bits", bits, "1 to 8")
    if group_size is not None and group_size < 1 and group_size != PER_CHANNEL:
        raise keys.invalid("group_size", group_size, "positive, or -1 for one scale a row")
    symmetric = keys.flag("sym")
    if symmetric is None and (zero_point := keys.flag("zero_point")) is not None:
        symmetric = not zero_point
    given: dict[str, Any] = {
        "bits": bits,
        "group_size": group_size,
        "symmetric": symmetric,
        "act_order": keys.flag("desc_act"),
    }
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def _rules(dynamic: Any, default: LayerSettings) -> tuple[Rule, ...]:
    if not isinstance(dynamic, Mapping):
        raise CheckpointError(f"'dynamic' must map patterns to settings, not be a {type(dynamic).__name__}")
    rules = []
    for key, overrides in dynamic.items():
        excluded = str(key).startswith("-:")
        try:
            pattern = re.compile(str(key).removeprefix("-:" if excluded else "+:"))
        except (re.error, RecursionError, OverflowError) as error:
            raise CheckpointError(f"the 'dynamic' pattern {key!r:.80} is not a valid regex: {error}") from error
        settings = None if excluded else _layer_settings(_Keys(overrides or {}, f"the 'dynamic' rule {key!r}"), default)
        rules.append(Rule(pattern, settings))
    return tuple(sorted(rules, key=lambda rule: rule.settings is not None))


def _gptqmodel_version(meta: Any) -> str | None:
    if not isinstance(meta, Mapping):
        return None
    # Where both are named, it was the packer that wrote the zero-points.
    for writers in (meta.get("packer"), meta.get("quantizer")):
        for writer in writers if isinstance(writers, list) else [writers]:
            name, _, version = str(writer).partition(":")
            if name.strip().lower() == "gptqmodel":
                return version.strip()
    return None
