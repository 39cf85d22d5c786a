"""auto-round's own files. Their layers are stored as GPTQ's or AWQ's, under a config of another kind."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from torch import Tensor

from quantplug.formats.awq import awq_layer_info, decode_awq
from quantplug.formats.base import Format, LayerInfo, StoredTensor
from quantplug.formats.config import Keys, Rule, unused_activations
from quantplug.formats.gptq import GPTQFormat
from quantplug.formats.gptq_config import GPTQConfig, GPTQSettings, layer_settings
from quantplug.formats.patterns import Pattern
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

_AWQ = "awq"
# Each packing, and the GPTQ layout that means the same.
_LAYOUTS = {
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _AWQ),
}
_DENSE_BITS = 16
_OVERRIDES = "extra_config"
_BLOCKS = "block_name_to_quantize"


class AutoRoundFormat(Format):
    """Reads auto-round's config, and leaves the tensors to the GPTQ or the AWQ reader."""

    config: GPTQConfig
    name = transformers_name = "auto-round"
    side_files = ("quantization_config.json",)
    needs_calibration = True
    stock_vllm_fault = None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        packing = config.text("packing_format", "backend") or "auto"  # older files have only `backend`
        layout = _LAYOUTS.get(packing)
        if layout is None:
            raise config.invalid("packing_format", packing, f"one of {', '.join(_LAYOUTS)}")
        config.refuse_transforms("transform_config")
        if config.whole("bits") is None:
            raise config.invalid("bits", None, "1 to 8")
        default = _settings(config, GPTQSettings(Scheme(8)), layout)

        overrides = config.sections(_OVERRIDES)
        rules = []
        for name in sorted(overrides, key=_is_name, reverse=True):  # a module's name outranks a regex
            pattern = Pattern(f"{re.escape(name)}$" if _is_name(name) else f".*?(?:{name})", _OVERRIDES)
            is_dense = (overrides[name].whole("bits") or 0) >= _DENSE_BITS
            rules.append(Rule(pattern, None if is_dense else _settings(overrides[name], default, layout)))
        blocks = re.findall(r"[\w.]+", config.text(_BLOCKS) or "")  # the value is a list, or names between commas
        if blocks:
            outside_blocks = Pattern(f"(?i)(?!{'|'.join(map(re.escape, blocks))})", _BLOCKS)
            rules.append(Rule(outside_blocks, None))

        activation_bits = config.whole("act_bits") or _DENSE_BITS
        notes = (unused_activations(f"{activation_bits}-bit"),) if activation_bits < _DENSE_BITS else ()
        has_head = "lm_head" in overrides
        return cls(GPTQConfig(cls.name, layout, default, tuple(rules), quantized_head=has_head, notes=notes))

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        return GPTQFormat(self.config).stored_tensors()

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        if self.config.layout == _AWQ:
            return awq_layer_info(tensors, self.config.candidates_for(module)[0].scheme)
        return GPTQFormat(self.config).layer_info(tensors, module)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        if self.config.layout == _AWQ:
            return decode_awq(tensors, self.config.candidates_for(module)[0].scheme)
        return GPTQFormat(self.config).decode(tensors, module)


def _is_name(key: str) -> bool:
    """Return whether a key of `extra_config` is a module's name, and not a regex."""
    return bool(re.fullmatch(r"[\w.]+", key))


def _settings(keys: Keys, base: GPTQSettings, layout: str) -> GPTQSettings:
    """Return `base` with the settings that `keys` overrides. Refuse anything but plain integers."""
    if not (keys.text("data_type") or "int").startswith("int") or keys.first("super_group_size"):
        raise keys.unsupported("data_type", "quantplug reads only plain integers from auto-round files")
    settings = replace(layer_settings(keys, base), act_order=False)
    if layout == _AWQ and settings.bits != 4:
        raise keys.invalid("bits", settings.bits, "4, the only width that AWQ packs")
    return settings
