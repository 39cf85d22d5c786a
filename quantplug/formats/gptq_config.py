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

_OWN_KEYS = ("interleaved", "zeros_mode")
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
    """Beside the scheme that they suggest, the keys as the config has them. None where it is silent."""

    group_size: int | None = None  # or PER_CHANNEL
    symmetric: bool | None = None
    word_type: str | None = None  # decoding takes it from the tensors

    @property
    def bits(self) -> int:
        return self.scheme.bits

    @property
    def declares_symmetry(self) -> bool:
        return bool(self.symmetric)

    def stored_group_size(self, inferred: int, columns: int) -> int:
        return columns if self.group_size == PER_CHANNEL else self.group_size or inferred

    def scheme_found(self, group_size: int, columns: int, zeros: Tensor | None) -> Scheme:
        """That of a layer whose tensors show this group size and these zero-points."""
        kind = ZeroPoint.stored_as(None if zeros is None else zeros.dtype)
        return replace(self.scheme_expected(group_size, columns), zero_point=kind)

    def scheme_expected(self, group_size: int, columns: int) -> Scheme:
        """With the config's word for the zero-points."""
        per_channel = group_size == columns and self.scheme.group_size is None
        return replace(self.scheme, group_size=None if per_channel else group_size)

    def contradiction(self, tensors: Mapping[str, Tensor]) -> CheckpointError:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in tensors.items())
        return CheckpointError(
            f"the shapes ({shapes}) contradict the config's {self.bits} bits and group size {self.group_size}; "
            "check that the config belongs to these weights"
        )


@dataclass(frozen=True)
class GPTQConfig(CheckpointConfig):
    default: GPTQSettings
    gptqmodel_version: str | None = None
    zeros_mode: str | None = None
    interleaved: bool | None = None

    def candidates_for(self, module: str | None) -> list[GPTQSettings]:
        """The settings that a quantized layer may have, likeliest first. With no name, all that there are.

        Some writers sort `dynamic`, so a rule that matches later may be the one that was applied.
        """
        rules = self.rules_for(module) if module else self.rules
        matching = [rule.settings for rule in rules if isinstance(rule.settings, GPTQSettings)]
        return [self.default, *matching] if not module else matching or [self.default]


class GPTQFamily(Format):
    """What the two formats have in common."""

    config: GPTQConfig
    side_files = ("quantize_config.json", "quant_config.json")
    needs_calibration = True

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        return cls(parse_config(config))

    @classmethod
    def merge_side_file(cls, own: Mapping[str, Any], side: Mapping[str, Any], file: str) -> dict[str, Any]:
        if _writer_version(own.get("meta"), "quantplug") is not None:
            # What we write is whole, and `save_pretrained` leaves an earlier model's file where it is.
            return {key: side[key] for key in _OWN_KEYS if key in side} | dict(own)
        if len(layouts := {_stated_layout(Keys(each, "quantization_config")) for each in (own, side)} - {None}) > 1:
            raise CheckpointError(f"config.json and {file} disagree on the layout ({layouts}); correct one of them")
        # Writers may sort the keys of config.json, and the order of the rules matters.
        return {**side, **{key: value for key, value in own.items() if key != "dynamic" or value != side.get(key)}}

    @classmethod
    def describe(cls, weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
        settings = {
            module: (*scheme_keys(weight.scheme).items(), ("desc_act", weight.column_group is not None))
            for module, weight in weights.items()
        }
        commonest = Counter(settings.values()).most_common(1)[0][0]
        dynamic = {
            f"{'+' if own else '-'}:{pattern}$": dict(own)
            for pattern, own in _patterns(dict.fromkeys(dense, ()) | settings)
            if own != commonest
        }
        return {
            "quant_method": "gptq",
            "checkpoint_format": cls.layout_for([weight.scheme for weight in weights.values()]),
            **dict(commonest),
            "lm_head": any(map(HEAD.search, weights)),
            **({"dynamic": dynamic} if dynamic else {}),
            "meta": {"quantizer": [f"quantplug:{__version__}"]},
        }


def parse_config(keys: Keys) -> GPTQConfig:
    if reason := unsupported_feature(keys):
        raise CheckpointError(reason)
    method, layout = method_and_layout(keys)
    if method not in (("gptq", "bitblas", "awq") if layout == "bitblas" else ("gptq",)):
        raise CheckpointError(f"quant_method is {method!r}, which contradicts the layout {layout!r}")
    if is_rotated(keys) and (layout == "bitblas" or keys.text("rotation") not in _ROTATIONS):
        raise keys.unsupported("rotation", f"quantplug reads {' and '.join(_ROTATIONS)}, in GPTQ's layouts")
    if keys.first("bits", "wbits", "w_bit") is None:
        raise CheckpointError("quantization_config has no 'bits'; add the number of bits a weight")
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
    return keys.text("rotation") not in (None, "false", "0")


def unsupported_feature(keys: Keys) -> str | None:
    """Why a reader of plain GPTQ or BitBLAS tensors would get this checkpoint wrong, if it would."""
    for key, reason in _UNSUPPORTED.items():
        if keys.first(key) and keys.text(key) not in ("false", "0"):
            return f"quantization_config sets {key!r}: {reason}"
    layout = method_and_layout(keys)[1]
    if layout not in LAYOUTS:
        return f"unknown checkpoint layout {layout!r:.80}; quantplug reads {', '.join(LAYOUTS)}"
    return None


def method_and_layout(keys: Keys) -> tuple[str, str]:
    unstated = "awq" if (keys.text("version") or "").startswith("gem") else "gptq"  # AWQ's first files name no method
    return keys.text("quant_method", "method") or unstated, _stated_layout(keys) or "gptq"


def scheme_keys(scheme: Scheme) -> dict[str, Any]:
    """A scheme as a config spells it."""
    return {"bits": scheme.bits, "group_size": scheme.group_size or PER_CHANNEL, "sym": scheme.symmetric}


def whole_zeros(weight: QuantWeight, format_name: str) -> Tensor:
    """uint8 `[out_features, groups]`, spelled out even for a symmetric weight."""
    require_integer_codes(weight, format_name)
    if weight.zeros is None:
        return torch.full_like(weight.scales, weight.scheme.middle_code, dtype=torch.uint8)
    if weight.zeros.is_floating_point():
        raise CheckpointError(f"this weight has float zero-points, which a {format_name} file cannot hold")
    return weight.zeros


def _stated_layout(keys: Keys) -> str | None:
    if keys.text("quant_method", "method") == "bitblas" or keys.flag("is_bitblas_format"):
        return "bitblas"
    return keys.text("format", "checkpoint_format")


def layer_settings(keys: Keys, base: GPTQSettings) -> GPTQSettings:
    bits, group_size = keys.whole("bits", "wbits", "w_bit"), keys.whole("group_size", "q_group_size")
    if bits is not None and not 1 <= bits <= 8:
        raise keys.invalid("bits", bits, "1 to 8")
    if group_size is not None and group_size < 1 and group_size != PER_CHANNEL:
        raise keys.invalid("group_size", group_size, "positive, or -1 for one scale a row")
    symmetric = keys.flag("sym")
    if symmetric is None and (zero_point := keys.flag("zero_point")) is not None:
        symmetric = not zero_point
    given: dict[str, Any] = {
        "group_size": group_size,
        "symmetric": symmetric,
        "act_order": keys.flag("desc_act"),
        "word_type": keys.text("pack_dtype"),
    }
    own = replace(base, **{name: value for name, value in given.items() if value is not None})
    kind = ZeroPoint.INTEGER if own.symmetric is False else ZeroPoint.SYMMETRIC
    return replace(
        own, scheme=Scheme(bits or base.bits, None if own.group_size == PER_CHANNEL else own.group_size, kind)
    )


def _rules(dynamic: Any, default: GPTQSettings) -> tuple[Rule, ...]:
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
    """A regex for each module, with its settings. A layer's like experts share one, since there may be thousands."""
    experts: dict[tuple[str, str], dict[tuple[Any, ...], list[str]]] = {}
    for module, own in settings.items():
        if expert := _EXPERT.fullmatch(module):
            experts.setdefault((expert["layer"], expert["leaf"]), {}).setdefault(own, []).append(expert["number"])
        else:
            yield re.escape(module), own
    for (layer, leaf), kinds in experts.items():
        for own, numbers in kinds.items():
            which = r"\d+" if len(kinds) == 1 else f"(?:{'|'.join(numbers)})"
            yield re.escape(layer) + which + re.escape(leaf), own


def _writer_version(meta: Any, tool: str) -> str | None:
    if not isinstance(meta, Mapping):
        return None
    # Where both are named, it was the packer that wrote the zero-points.
    for writers in (meta.get("packer"), meta.get("quantizer")):
        for writer in writers if isinstance(writers, list) else [writers]:
            name, _, version = str(writer).partition(":")
            if name.strip().lower() == tool:
                return version.strip()
    return None
