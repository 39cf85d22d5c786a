"""Reads and writes the `quantization_config` that GPTQ and BitBLAS files share, in all its spellings."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.formats.keys import Keys, check_limits
from quantplug.formats.patterns import Pattern
from quantplug.version import __version__
from quantplug.weight import QuantWeight, Scheme, ZeroPoint

LAYOUTS = ("gptq", "gptq_v2", "gptq_p", "bitblas")
SELF_NAMED_LAYOUTS = ("hqq", "fbgemm_fp8")  # told by `quant_method`, with configs of their own
ZEROS_MODES = ("quantized", "original", "rescale")
PER_CHANNEL = -1
MOST_RULES = 20_000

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
    word_type: str | None = None  # decoding takes it from the tensors
    float_zeros: bool = False
    down_columns: bool = False  # the way that groups run
    fp8: Scheme | None = None

    @property
    def scheme(self) -> Scheme:
        if self.fp8:
            return self.fp8
        group_size = None if self.group_size == PER_CHANNEL else self.group_size
        if self.float_zeros:
            return Scheme(self.bits, 1 if self.down_columns else group_size, ZeroPoint.FLOAT)
        return Scheme(self.bits, group_size, ZeroPoint.INTEGER if self.symmetric is False else ZeroPoint.SYMMETRIC)


@dataclass(frozen=True)
class Rule:
    """An entry of `dynamic`. No settings means "left unquantized"."""

    pattern: Pattern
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
    skipped: tuple[str, ...] = ()  # runs of whole name parts

    def settings_for(self, module: str) -> LayerSettings | None:
        if any(f".{entry}." in f".{module}." for entry in self.skipped):
            return None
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
    check_limits(raw, "quantization_config")
    keys = Keys(raw, "quantization_config")
    if reason := unsupported_feature(raw):
        raise CheckpointError(reason)
    method, layout = _method_and_layout(keys)
    if method not in (("gptq", "bitblas", "awq") if layout == "bitblas" else ("gptq",)):
        raise CheckpointError(f"quant_method is {method!r}; quantplug reads GPTQ, BitBLAS, HQQ and FBGEMM FP8")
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


def unsupported_feature(raw: Mapping[str, Any]) -> str | None:
    """Why a reader of plain GPTQ or BitBLAS tensors would get this checkpoint wrong, if it would."""
    keys = Keys(raw, "quantization_config")
    for key, reason in _UNSUPPORTED.items():
        if keys.first(key) and keys.text(key) not in ("false", "0"):
            return f"quantization_config sets {key!r}: {reason}, which quantplug does not support"
    layout = _method_and_layout(keys)[1]
    if layout not in LAYOUTS:
        return f"unknown checkpoint layout {layout!r:.80}; quantplug reads {', '.join(LAYOUTS)}"
    return None


def describe_layers(weights: Mapping[str, QuantWeight], dense: Iterable[str], layout: str) -> dict[str, Any]:
    """The config of a file with these layers, by module name, beside `dense` linear layers."""
    settings = {
        module: (*scheme_keys(weight.scheme).items(), ("desc_act", weight.column_group is not None))
        for module, weight in weights.items()
    }
    usual = Counter(settings.values()).most_common(1)[0][0]
    dynamic: dict[str, Any] = {f"-:{re.escape(module)}$": {} for module in dense}
    dynamic |= {f"+:{re.escape(module)}$": dict(own) for module, own in settings.items() if own != usual}
    return {
        "quant_method": "gptq",
        "checkpoint_format": layout,
        **dict(usual),
        "lm_head": any(module.endswith("lm_head") for module in weights),
        **({"dynamic": dynamic} if dynamic else {}),
        "meta": {"quantizer": [f"quantplug:{__version__}"]},
    }


def scheme_keys(scheme: Scheme) -> dict[str, Any]:
    """A scheme as a config spells it."""
    return {"bits": scheme.bits, "group_size": scheme.group_size or PER_CHANNEL, "sym": scheme.symmetric}


def claimed_layout(raw: Mapping[str, Any]) -> str | None:
    """The layout of a config of one of our formats, and None for any other. Never raises: it sees every config."""
    try:
        keys = Keys(raw, "quantization_config")
        method, layout = _method_and_layout(keys)
    except CheckpointError:
        return None
    if method in SELF_NAMED_LAYOUTS:
        return method
    if layout != "bitblas" and keys.first("quant_method", "method", "bits", "wbits", "w_bit") is None:
        return None
    return layout if method == "gptq" or layout == "bitblas" else None


def stated_layout(raw: Mapping[str, Any]) -> str | None:
    """None where the config leaves it to the default."""
    return _stated_layout(Keys(raw, "quantization_config"))


def _method_and_layout(keys: Keys) -> tuple[str, str]:
    return keys.text("quant_method", "method") or "gptq", _stated_layout(keys) or "gptq"


def _stated_layout(keys: Keys) -> str | None:
    if keys.text("quant_method", "method") == "bitblas" or keys.flag("is_bitblas_format"):
        return "bitblas"
    return keys.text("format", "checkpoint_format")


def _layer_settings(keys: Keys, base: LayerSettings) -> LayerSettings:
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
        "word_type": keys.text("pack_dtype"),
    }
    return replace(base, **{name: value for name, value in given.items() if value is not None})


def _rules(dynamic: Any, default: LayerSettings) -> tuple[Rule, ...]:
    if not isinstance(dynamic, Mapping):
        raise CheckpointError(f"'dynamic' must map patterns to settings, not be a {type(dynamic).__name__}")
    if len(dynamic) > MOST_RULES:
        raise CheckpointError(f"'dynamic' has {len(dynamic)} rules, past the limit of {MOST_RULES}; merge them")
    rules = []
    for key, overrides in dynamic.items():
        excluded = str(key).startswith("-:")
        pattern = Pattern(str(key).removeprefix("-:" if excluded else "+:"))
        settings = None if excluded else _layer_settings(Keys(overrides or {}, f"the 'dynamic' rule {key!r}"), default)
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
