"""auto-round's own files. Integer layers are stored as GPTQ's or AWQ's, and float ones as codes beside scales."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Self

from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.awq import awq_layer_info, decode_awq
from quantplug.formats.base import Format, LayerInfo, StoredTensor
from quantplug.formats.config import Keys, Rule, unused_activations
from quantplug.formats.floats import fp8_scheme
from quantplug.formats.gptq import GPTQFormat
from quantplug.formats.gptq_config import GPTQConfig, GPTQSettings, layer_settings
from quantplug.formats.patterns import Pattern
from quantplug.formats.scaled import MXFP8, decode_scaled, has_all_scaled_tensors, scaled_tensors
from quantplug.scheme import MXFP4, NVFP4, Code, Scheme
from quantplug.weight import QuantWeight

_AWQ = "awq"
_FLOATS = "floats"
# Each packing of integers, and the GPTQ layout that means the same.
_LAYOUTS = {
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto", "gptq", "gptq:marlin", "marlin"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq", "awq", "awq:marlin"), _AWQ),
}
_FLOAT_PACKING = re.compile(r"auto_round:(llm_compressor|(mx_?|nv_?)?fp\w*)")
_MIXED_FAULT = "it mixes integers and floats, and stock vLLM ignores a layer's own data_type"
# By the start of `data_type`, the bits and the group size.
_FLOAT_SCHEMES = {("mx_fp", 4, 32): MXFP4, ("mx_fp", 8, 32): MXFP8, ("nv_fp", 4, 16): NVFP4}
_DENSE_BITS = 16
_OVERRIDES = "extra_config"
_BLOCKS = ("block_name_to_quantize", "to_quant_block_names")


class AutoRoundFormat(Format):
    """Reads auto-round's config, and leaves the tensors to the GPTQ, the AWQ or the float reader."""

    config: GPTQConfig
    name = transformers_name = "auto-round"
    other_markers = ("weight_scale", "weight_scale_inv")
    unused_names = ("input_scale", "input_global_scale")
    side_files = ("quantization_config.json",)
    needs_calibration = True
    stock_vllm_fault = None

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        packing = config.text("packing_format", "backend") or "auto"  # older files have only `backend`
        layout = _FLOATS if _FLOAT_PACKING.fullmatch(packing) else _LAYOUTS.get(packing)
        if layout is None:
            raise config.invalid("packing_format", packing, f"a packing of floats, or one of {', '.join(_LAYOUTS)}")
        config.refuse_transforms("transform_config")
        if config.whole("bits") is None:
            raise config.invalid("bits", None, "1 to 8")
        default = _settings(config, layout)

        overrides = config.sections(_OVERRIDES)
        rules = []
        for name in sorted(overrides, key=_is_name, reverse=True):  # a module's name outranks a regex
            pattern = Pattern(f"{re.escape(name)}$" if _is_name(name) else f".*?(?:{name})", _OVERRIDES)
            is_dense = (overrides[name].whole("bits") or 0) >= _DENSE_BITS
            rules.append(Rule(pattern, None if is_dense else _settings(overrides[name].over(config), layout)))
        blocks = re.findall(r"[\w.]+", config.text(*_BLOCKS) or "")  # the value is a list, or names between commas
        if blocks:
            outside_blocks = Pattern(f"(?i)(?!{'|'.join(map(re.escape, blocks))})", _BLOCKS[0])
            rules.append(Rule(outside_blocks, None))

        other_schemes = tuple(dict.fromkeys(rule.settings.scheme for rule in rules if rule.settings))
        schemes = (default.scheme, *other_schemes)
        mixes_codes = 0 < len(_floats_among(schemes)) < len(schemes)
        activation_bits = {keys.whole("act_bits") or _DENSE_BITS for keys in (config, *overrides.values())}
        parsed = GPTQConfig(
            cls.name,
            layout,
            default,
            tuple(rules),
            quantized_head="lm_head" in overrides,
            notes=tuple(unused_activations(f"{bits}-bit") for bits in sorted(activation_bits) if bits < _DENSE_BITS),
            other_schemes=other_schemes,
            stock_vllm_fault=_MIXED_FAULT if mixes_codes else None,
            matched_activations=(default.scheme,) if config.whole("act_bits") == default.bits else (),
        )
        return cls(parsed)

    def stored_tensors(self) -> tuple[StoredTensor, ...]:
        floats = _floats_among(self.config.schemes)
        return *GPTQFormat(self.config).stored_tensors(), *(scaled_tensors(floats) if floats else ())

    def is_complete(self, names: Collection[str]) -> bool:
        floats = _floats_among(self.config.schemes)
        return GPTQFormat(self.config).is_complete(names) or has_all_scaled_tensors(names, floats)

    def layer_info(self, tensors: Mapping[str, Tensor], module: str) -> LayerInfo:
        if self._holds_floats(tensors):
            return super().layer_info(tensors, module)
        integers = self._integer_config(module)
        if integers.layout == _AWQ:
            return awq_layer_info(tensors, integers.candidates_for(module)[0].scheme)
        return GPTQFormat(integers).layer_info(tensors, module)

    def decode(self, tensors: Mapping[str, Tensor], module: str | None = None) -> QuantWeight:
        if self._holds_floats(tensors):
            return decode_scaled(tensors, _floats_among(self.config.schemes_for(module)))
        integers = self._integer_config(module)
        if integers.layout == _AWQ:
            return decode_awq(tensors, integers.candidates_for(module)[0].scheme)
        return GPTQFormat(integers).decode(tensors, module)

    def _holds_floats(self, tensors: Mapping[str, Tensor]) -> bool:
        """Return whether a layer is for the float reader. Refuse one that has the tensors of both kinds."""
        has_float_scale = any(name in tensors for name in self.other_markers)
        if has_float_scale and self.marker_name in tensors:
            raise CheckpointError(f"the layer has the tensors of both integers and floats: {sorted(tensors)}")
        return self.marker_name not in tensors and bool(_floats_among(self.config.schemes))

    def _integer_config(self, module: str | None) -> GPTQConfig:
        """Return the config under which to read an integer layer. Refuse a layer to which it gives floats."""
        stated, *others = self.config.candidates_for(module)
        if stated.scheme.code is not Code.INTEGER:
            raise CheckpointError(f"the layer is stored as integers, but the config gives it {stated.scheme}")
        if _floats_among(settings.scheme for settings in others):
            return replace(self.config, default=stated, rules=())
        return self.config


def _floats_among(schemes: Iterable[Scheme]) -> list[Scheme]:
    """Return the schemes whose codes are floats."""
    return [scheme for scheme in schemes if scheme.code is not Code.INTEGER]


def _is_name(key: str) -> bool:
    """Return whether a key of `extra_config` is a module's name, and not a regex."""
    return bool(re.fullmatch(r"[\w.]+", key))


def _settings(keys: Keys, layout: str) -> GPTQSettings:
    """Return the settings of the whole file, or of one layer. Refuse any that the packing cannot hold."""
    if not (keys.text("data_type") or "int").startswith("int"):
        return GPTQSettings(_float_scheme(keys), symmetric=True)
    if keys.first("super_group_size"):
        raise keys.unsupported("super_group_size", "quantplug reads no quantized scales from auto-round files")
    if layout == _FLOATS:
        raise keys.unsupported("packing_format", "quantplug reads only floats in that packing, and these are integers")
    settings = replace(layer_settings(keys, GPTQSettings(Scheme(8))), act_order=False)
    if layout == _AWQ and settings.bits != 4:
        raise keys.invalid("bits", settings.bits, "4, the only width that AWQ packs")
    return settings


def _float_scheme(keys: Keys) -> Scheme:
    """Return the scheme that a float `data_type` means, with its bits and its group size. Refuse any other."""
    data_type = keys.text("data_type") or ""
    bits = keys.whole("bits")
    is_by_block = isinstance(keys.first("group_size"), list | tuple)
    group_size = None if is_by_block else keys.whole("group_size")
    scheme = _FLOAT_SCHEMES.get((data_type[: len("mx_fp")], bits or 0, group_size or 0))
    if data_type in ("fp", "fp8") and bits == 8 and (group_size or 0) <= 0:  # 0 is by tensor, and -1 by row
        scheme = fp8_scheme(keys.sizes("group_size") if is_by_block else None, activations=False)
    if scheme is None or keys.flag("sym") is False:
        raise keys.unsupported(
            "data_type",
            f"with {bits} bits in groups of {keys.first('group_size')!r:.40}, that is not symmetric MXFP4, MXFP8, "
            "NVFP4 or FP8, the floats that quantplug reads",
        )
    return scheme
