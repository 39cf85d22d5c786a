"""The `quantization_config` that transformers writes for HQQ."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.formats.config import CheckpointConfig, LayerSettings
from quantplug.formats.keys import Keys, check_limits

# HQQ's `nbits` -> the bits of a code. 1.58 means three levels.
CODE_BITS = {1: 1, 1.58: 2, 2: 2, 3: 3, 4: 4, 5: 5, 6: 6, 7: 7, 8: 8}


@dataclass(frozen=True)
class HQQCheckpointConfig(CheckpointConfig):
    by_tag: Mapping[str, LayerSettings] = field(default_factory=dict)  # empty if one setting serves all

    def settings_for(self, module: str) -> LayerSettings | None:
        settings = super().settings_for(module)
        return self.by_tag.get(tag_of(module)) if settings and self.by_tag else settings


def tag_of(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in ("model", "layers") and not part.isdigit())


def parse_hqq_config(raw: Mapping[str, Any]) -> HQQCheckpointConfig:
    check_limits(raw, "quantization_config")
    keys = Keys(raw, "quantization_config")
    skipped = keys.names("skip_modules")
    stated, by_tag = keys.first("quant_config"), {}
    if stated is None:
        raise CheckpointError("quantization_config says HQQ, but has no 'quant_config'; copy it from the original")
    if Keys(stated, "quant_config").first("weight_quant_params") is None:
        by_tag = {tag: _settings(own, f"quant_config[{tag!r:.80}]") for tag, own in stated.items() if own is not None}
    default = next(iter(by_tag.values())) if by_tag else _settings(stated, "quant_config")
    skipped = ("lm_head",) if skipped is None else skipped
    quantized_head = "lm_head" not in skipped and ("lm_head" in by_tag or bool(keys.flag("lm_head")))
    return HQQCheckpointConfig("hqq", "hqq", default, quantized_head=quantized_head, by_tag=by_tag, skipped=skipped)


def describe_hqq(layers: Mapping[str, tuple[int, int | None, int]], dense: Iterable[str]) -> dict[str, Any]:
    """`layers` gives each module's bits, group size and axis."""
    by_tag: dict[str, Counter[tuple[int, int | None, int]]] = {}
    for module, setting in layers.items():
        by_tag.setdefault(tag_of(module), Counter())[setting] += 1
    entries = {tag: _entry(*settings.most_common(1)[0][0]) for tag, settings in by_tag.items()}
    return {
        "quant_method": "hqq",
        "quant_config": next(iter(entries.values())) if len(set(layers.values())) == 1 else entries,
        "skip_modules": [*dense, *(() if "lm_head" in by_tag else ("lm_head",))],
    }


def _entry(bits: int, group_size: int | None, axis: int) -> dict[str, Any]:
    flags = {"channel_wise": True, "optimize": True, "round_zero": False, "view_as_float": False}
    return {
        "weight_quant_params": {"nbits": bits, "group_size": group_size, "axis": axis, **flags},
        "scale_quant_params": None,
        "zero_quant_params": None,
        "offload_meta": False,
    }


def _settings(entry: Any, where: str) -> LayerSettings:
    outer = Keys(entry, where)
    for name in ("scale_quant_params", "zero_quant_params"):
        if outer.first(name):
            raise CheckpointError(f"{where} sets {name!r}; quantize again without it, as current hqq does")
    keys = Keys(outer.first("weight_quant_params"), f"weight_quant_params of {where}")
    nbits = 1.58 if keys.text("nbits") == "1.58" else keys.whole("nbits")
    if nbits is None or nbits not in CODE_BITS:
        raise keys.invalid("nbits", nbits, f"one of {', '.join(map(str, CODE_BITS))}")
    group_size, axis = keys.whole("group_size"), keys.whole("axis")
    if group_size is not None and group_size < 1:
        raise keys.invalid("group_size", group_size, "positive, or null")
    if axis not in (None, 0, 1):
        raise keys.invalid("axis", axis, "0 or 1")
    return LayerSettings(CODE_BITS[nbits], group_size, False, False, float_zeros=True, down_columns=axis == 0)
