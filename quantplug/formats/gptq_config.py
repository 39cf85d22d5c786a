"""The `quantization_config` that GPTQ and BitBLAS files share, in all its spellings."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format, require_integer_codes
from quantplug.formats.config import CheckpointConfig, Keys, LayerSettings, Rule
from quantplug.formats.patterns import Pattern
from quantplug.module_names import HEAD
from quantplug.scheme import Scheme, ZeroPoint
from quantplug.version import __version__
from quantplug.weight import QuantWeight

LAYOUTS = ("gptq", "gptq_v2", "gptq_p", "bitblas")
ZEROS_MODES = ("quantized", "original", "rescale")
PER_CHANNEL = -1
MAX_RULES = 20_000

_OWN_KEYS = ("interleaved", "zeros_mode")  # quantplug's additions, for BitBLAS files
_ROTATIONS = ("hadamard", "random")  # they differ only in what is folded into the weights
_EXPERT = re.compile(r"(?P<layer>.+\.experts\.)(?P<number>[0-9]+)(?P<leaf>\..+)")
_UNSUPPORTED = {
    "adapter": (
        "its weights go with a low-rank correction (EoRA), which is an ordinary LoRA. Delete the key from config.json "
        "and quantize_config.json, and load the adapter's folder with PEFT or with vLLM's --lora-modules"
    ),
    "is_marlin_format": "it is packed for Marlin, which quantplug does not support",
}


@dataclass(frozen=True)
class GPTQSettings(LayerSettings):
    """A layer's keys as the config has them, beside the scheme that they suggest. None means that a key is absent."""

    group_size: int | None = None  # or PER_CHANNEL
    symmetric: bool | None = None
    word_type: str | None = None  # `pack_dtype`. Decoding ignores it, and goes by the tensors' dtype

    @property
    def bits(self) -> int:
        """Return the width of a code."""
        return self.scheme.bits

    @property
    def declares_symmetry(self) -> bool:
        return bool(self.symmetric)

    def stored_group_size(self, inferred: int, columns: int) -> int:
        """Return the config's group size in columns, or `inferred` if the config has none."""
        return columns if self.group_size == PER_CHANNEL else self.group_size or inferred

    def scheme_found(self, group_size: int, columns: int, zeros: Tensor | None) -> Scheme:
        """Return the scheme of a layer whose tensors show this group size and these zero-points."""
        kind = ZeroPoint.stored_as(None if zeros is None else zeros.dtype)
        return replace(self.scheme_expected(group_size, columns), zero_point=kind)

    def scheme_expected(self, group_size: int, columns: int) -> Scheme:
        """Return the scheme of a layer with this group size, and with the kind of zero-point that the config says."""
        per_channel = group_size == columns and self.scheme.group_size is None
        return replace(self.scheme, group_size=None if per_channel else group_size)

    def contradiction(self, tensors: Mapping[str, Tensor]) -> CheckpointError:
        """Return the error for tensors whose shapes do not fit these settings."""
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        return CheckpointError(
            f"the shapes ({shapes}) contradict the config's {self.bits} bits and group size {self.group_size}; "
            "check that the config belongs to these weights"
        )


@dataclass(frozen=True)
class GPTQConfig(CheckpointConfig):
    """A parsed GPTQ or BitBLAS config. Its `rules` come from the key `dynamic`."""

    default: GPTQSettings
    gptqmodel_version: str | None = None
    zeros_mode: str | None = None
    interleaved: bool | None = None

    def candidates_for(self, module: str | None) -> list[GPTQSettings]:
        """Return the settings that a quantized layer may have, the likeliest first. With no name, return them all.

        Some writers sort `dynamic`, so a rule that matches later may be the one that was applied.
        """
        rules = self.rules_for(module) if module else self.rules
        settings = [rule.settings for rule in rules if isinstance(rule.settings, GPTQSettings)]
        if not module:
            return [self.default, *settings]
        return settings or [self.default]


class GPTQFamily(Format):
    """The base of the GPTQ and BitBLAS formats, which share their config."""

    config: GPTQConfig
    side_files = ("quantize_config.json", "quant_config.json")
    needs_calibration = True

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        return cls(parse_config(config))

    @classmethod
    def merge_side_file(cls, own: Mapping[str, Any], side: Mapping[str, Any], file: str) -> dict[str, Any]:
        if _writer_version(own.get("meta"), "quantplug") is not None:
            # quantplug writes a complete config, and `save_pretrained` may have left an earlier model's side file.
            return {key: side[key] for key in _OWN_KEYS if key in side} | dict(own)
        layouts = {_stated_layout(Keys(config, "quantization_config")) for config in (own, side)} - {None}
        if len(layouts) > 1:
            raise CheckpointError(f"config.json and {file} disagree on the layout ({layouts}); correct one of them")
        merged = {**side, **own}
        if "dynamic" in side and side["dynamic"] == own.get("dynamic"):
            merged["dynamic"] = side["dynamic"]  # the order of the rules matters, and writers may sort config.json
        return merged

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        """Return a config with the commonest settings at the top level, and `dynamic` rules for all other layers."""
        settings = {
            module: (*scheme_keys(weight.scheme).items(), ("desc_act", weight.column_group is not None))
            for module, weight in weights.items()
        }
        commonest = Counter(settings.values()).most_common(1)[0][0]
        dynamic = {}
        for pattern, items in _patterns(dict.fromkeys(dense, ()) | settings):
            if items != commonest:
                sign = "+" if items else "-"  # a dense layer has no settings
                dynamic[f"{sign}:{pattern}$"] = dict(items)
        config = {
            "quant_method": "gptq",
            "checkpoint_format": cls.layout_for([weight.scheme for weight in weights.values()]),
            **dict(commonest),
            "lm_head": any(map(HEAD.search, weights)),
        }
        if dynamic:
            config["dynamic"] = dynamic
        config["meta"] = {"quantizer": [f"quantplug:{__version__}"]}
        return config


def parse_config(keys: Keys) -> GPTQConfig:
    """Parse a GPTQ or BitBLAS config, and refuse what quantplug does not implement."""
    if reason := unsupported_feature(keys):
        raise CheckpointError(reason)
    method, layout = method_and_layout(keys)
    allowed_methods = ("gptq", "bitblas", "awq") if layout == "bitblas" else ("gptq",)
    if method not in allowed_methods:
        raise CheckpointError(f"quant_method is {method!r}, which contradicts the layout {layout!r}")
    if is_rotated(keys) and (layout == "bitblas" or keys.text("rotation") not in _ROTATIONS):
        raise keys.unsupported("rotation", f"quantplug reads {' and '.join(_ROTATIONS)}, in GPTQ's layouts")
    if keys.first("bits", "wbits", "w_bit") is None:
        raise CheckpointError("quantization_config has no 'bits'; add the number of bits per weight")
    default = layer_settings(keys, GPTQSettings(Scheme(8), act_order=None))
    return GPTQConfig(
        method,
        layout,
        default,
        _rules(keys.first("dynamic") or {}, default),
        quantized_head=bool(keys.flag("lm_head")),
        gptqmodel_version=_writer_version(keys.first("meta"), "gptqmodel"),
        zeros_mode=keys.choice("zeros_mode", ZEROS_MODES),
        interleaved=keys.flag("interleaved"),
        rotated=is_rotated(keys),
    )


def is_rotated(keys: Keys) -> bool:
    """Return whether the config sets GPTQModel's `rotation`."""
    return keys.text("rotation") not in (None, "false", "0")


def unsupported_feature(keys: Keys) -> str | None:
    """Return why a reader of plain GPTQ or BitBLAS tensors would misread this checkpoint, or None if it would not."""
    for key, reason in _UNSUPPORTED.items():
        if keys.first(key) and keys.text(key) not in ("false", "0"):
            return f"quantization_config sets {key!r}: {reason}"
    layout = method_and_layout(keys)[1]
    if layout not in LAYOUTS:
        return f"unknown checkpoint layout {layout!r:.80}; quantplug reads {', '.join(LAYOUTS)}"
    return None


def method_and_layout(keys: Keys) -> tuple[str, str]:
    """Return the config's `quant_method` and its tensor layout, with defaults for a config that omits them."""
    # AWQ's early files name no method, but have a `version` such as gemm.
    default_method = "awq" if (keys.text("version") or "").startswith("gem") else "gptq"
    return keys.text("quant_method", "method") or default_method, _stated_layout(keys) or "gptq"


def scheme_keys(scheme: Scheme) -> dict[str, Any]:
    """Return the keys by which a GPTQ config states this scheme."""
    return {"bits": scheme.bits, "group_size": scheme.group_size or PER_CHANNEL, "sym": scheme.symmetric}


def whole_zeros(weight: QuantWeight, format_name: str) -> Tensor:
    """Return integer zero-points as uint8 `[out_features, groups]`, even for a symmetric weight. Refuse float ones."""
    require_integer_codes(weight, format_name)
    if weight.zeros is None:
        return torch.full_like(weight.scales, weight.scheme.middle_code, dtype=torch.uint8)
    if weight.zeros.is_floating_point():
        raise CheckpointError(f"this weight has float zero-points, which a {format_name} file cannot hold")
    return weight.zeros


def _stated_layout(keys: Keys) -> str | None:
    """Return the tensor layout that the config names in any of its spellings, or None if it names none."""
    if keys.text("quant_method", "method") == "bitblas" or keys.flag("is_bitblas_format"):
        return "bitblas"
    return keys.text("format", "checkpoint_format")


def layer_settings(keys: Keys, base: GPTQSettings) -> GPTQSettings:
    """Return `base` with the settings that `keys` overrides. Refuse invalid values."""
    bits = keys.whole("bits", "wbits", "w_bit")
    group_size = keys.whole("group_size", "q_group_size")
    if bits is not None and not 1 <= bits <= 8:
        raise keys.invalid("bits", bits, "1 to 8")
    if group_size is not None and group_size < 1 and group_size != PER_CHANNEL:
        raise keys.invalid("group_size", group_size, "positive, or -1 for one scale a row")
    symmetric = keys.flag("sym")
    if symmetric is None and keys.flag("zero_point") is not None:  # AWQ's spelling
        symmetric = not keys.flag("zero_point")
    given: dict[str, Any] = {
        "group_size": group_size,
        "symmetric": symmetric,
        "act_order": keys.flag("desc_act"),
        "word_type": keys.text("pack_dtype"),
    }
    merged = replace(base, **{name: value for name, value in given.items() if value is not None})
    group_size = None if merged.group_size == PER_CHANNEL else merged.group_size
    zero_point = ZeroPoint.INTEGER if merged.symmetric is False else ZeroPoint.SYMMETRIC
    return replace(merged, scheme=Scheme(bits or base.bits, group_size, zero_point))


def _rules(dynamic: Any, default: GPTQSettings) -> tuple[Rule, ...]:
    """Parse the key `dynamic`. The rules that leave layers dense come first, and otherwise the order is kept."""
    if not isinstance(dynamic, Mapping):
        raise CheckpointError(f"'dynamic' must map patterns to settings, not be a {type(dynamic).__name__}")
    if len(dynamic) > MAX_RULES:
        raise CheckpointError(f"'dynamic' has {len(dynamic)} rules, past the limit of {MAX_RULES}; merge them")
    rules = []
    for key, overrides in dynamic.items():
        excluded = str(key).startswith("-:")
        pattern = Pattern(str(key).removeprefix("-:" if excluded else "+:"), "dynamic")
        settings = None if excluded else layer_settings(Keys(overrides or {}, f"the 'dynamic' rule {key!r}"), default)
        rules.append(Rule(pattern, settings))
    return tuple(sorted(rules, key=lambda rule: rule.settings is not None))


def _patterns(settings: Mapping[str, tuple[Any, ...]]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Yield a regex for each module, with its settings.

    A layer's experts with the same settings share one regex, because a model may have thousands of experts.
    """
    experts: dict[tuple[str, str], dict[tuple[Any, ...], list[str]]] = {}
    for module, items in settings.items():
        if expert := _EXPERT.fullmatch(module):
            numbers_by_settings = experts.setdefault((expert["layer"], expert["leaf"]), {})
            numbers_by_settings.setdefault(items, []).append(expert["number"])
        else:
            yield re.escape(module), items
    for (layer, leaf), numbers_by_settings in experts.items():
        for items, numbers in numbers_by_settings.items():
            number_pattern = r"\d+" if len(numbers_by_settings) == 1 else f"(?:{'|'.join(numbers)})"
            yield re.escape(layer) + number_pattern + re.escape(leaf), items


def _writer_version(meta: Any, tool: str) -> str | None:
    """Return the version of `tool` that the config's `meta` names as the file's writer, or None if it does not."""
    if not isinstance(meta, Mapping):
        return None
    # Where both are named, it was the packer that wrote the zero-points.
    for writers in (meta.get("packer"), meta.get("quantizer")):
        for writer in writers if isinstance(writers, list) else [writers]:
            name, _, version = str(writer).partition(":")
            if name.strip().lower() == tool:
                return version.strip()
    return None
