"""NVIDIA ModelOpt's files, in which each layer has one of a few algorithms in FP8, NVFP4 or int8."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from quantplug.errors import CheckpointError
from quantplug.formats.config import FINER_ACTIVATIONS, CheckpointConfig, Keys, LayerSettings, Rule, unused_activations
from quantplug.formats.floats import fp8_scheme
from quantplug.formats.patterns import wildcard_pattern
from quantplug.formats.scaled import MXFP8, USUAL_BLOCK, ScaledFormat
from quantplug.module_names import HEAD
from quantplug.scheme import NVFP4, Scheme, ZeroPoint

_INNER = "quantization"  # the side file has its keys in this nested object
_MIXED = "mixed_precision"
_LAYERS = "quantized_layers"
_INT8 = "int8_pb_wo"
_BLOCK_ALGORITHMS = ("fp8_pb_wo", "fp8_block_scales")  # their `group_size` is the side of a square block
_FIXED_SCHEMES = {
    "fp8": fp8_scheme(None, activations=True),
    "fp8_per_channel_per_token": fp8_scheme(None, activations=True),
    "w8a16_fp8": fp8_scheme(None, activations=False),
    "mxfp8": MXFP8,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}
_NOTES = {"nvfp4": unused_activations("FP4"), **dict.fromkeys(("mxfp8", *_BLOCK_ALGORITHMS), FINER_ACTIVATIONS)}


@dataclass(frozen=True)
class MixedConfig(CheckpointConfig):
    """A parsed `MIXED_PRECISION` config. It names each quantized layer, or a parent such as a layer's experts."""

    by_name: Mapping[str, LayerSettings] = field(default_factory=dict)

    def settings_for(self, module: str) -> LayerSettings | None:
        if super().settings_for(module) is None:
            return None
        name = module
        while name and name not in self.by_name:
            name = name.rpartition(".")[0]
        return self.by_name.get(name)

    def schemes_for(self, module: str | None) -> list[Scheme]:
        """Refuse to read a layer if the config names none."""
        if self.is_partial:
            raise CheckpointError(
                f"'quant_algo' is {_MIXED.upper()}, but neither config.json nor hf_quant_config.json has {_LAYERS!r}"
            )
        return super().schemes_for(module)


class ModelOptFormat(ScaledFormat):
    """Reads ModelOpt's layers, with a config from config.json or from hf_quant_config.json."""

    name = transformers_name = "modelopt"
    side_files = ("hf_quant_config.json",)
    needs_calibration = True

    @classmethod
    def layout_of(cls, config: Keys) -> str | None:
        method = config.text("quant_method", "method")
        if method:
            return cls.name if method.startswith(cls.name) else None  # vLLM adds a suffix to the method
        # The side file names no method, and early writers put none in config.json.
        return cls.name if _flattened(config).first("quant_algo") else None

    @classmethod
    def merge_side_file(cls, own: Mapping[str, Any], side: Mapping[str, Any], file: str) -> dict[str, Any]:
        stated = Keys(own, "quantization_config"), Keys(side, file).section(_INNER)
        algorithms = {keys.text("quant_algo") for keys in stated} - {None}
        if len(algorithms) > 1:
            raise CheckpointError(
                f"config.json and {file} disagree on 'quant_algo' ({algorithms}); correct one of them"
            )
        return {**side, **own}

    @classmethod
    def from_config(cls, config: Keys) -> Self:
        keys = _flattened(config)
        algorithm = keys.text("quant_algo") or ""
        skip_key = "ignore" if keys.first("ignore") else "exclude_modules"
        rules = tuple(Rule(wildcard_pattern(entry, skip_key), None) for entry in keys.names(skip_key) or ())
        fp8_cache = _asks_for_fp8_cache(keys)
        if algorithm != _MIXED:
            settings = LayerSettings(_scheme(keys))
            uniform = CheckpointConfig(
                cls.name,
                algorithm,
                settings,
                rules,
                notes=_notes([keys]),
                fp8_cache=fp8_cache,
                matched_activations=_matched_activations([keys]),
            )
            return cls(uniform)

        _refuse_unsupported(keys)
        layers = keys.sections(_LAYERS)
        by_name = {name: LayerSettings(_scheme(layer)) for name, layer in layers.items()}
        # A layer under another name than the config's gets the first that fits, which must not round its input unasked.
        distinct = dict.fromkeys(settings.scheme for settings in by_name.values())
        first, *others = sorted(distinct, key=lambda scheme: scheme.activations is not None) or [NVFP4]
        mixed = MixedConfig(
            cls.name,
            algorithm,
            LayerSettings(first),
            rules,
            quantized_head=any(map(HEAD.search, by_name)),
            notes=_notes(layers.values()),
            fp8_cache=fp8_cache,
            other_schemes=tuple(others),
            is_partial=not layers,
            matched_activations=_matched_activations(layers.values()),
            by_name=by_name,
        )
        return cls(mixed)

    def check_keys(self, keys: Collection[str]) -> None:
        for key in keys:
            if key.endswith("pre_quant_scale"):
                raise CheckpointError(
                    f"{key} scales that layer's input, which quantplug does not do for ModelOpt files"
                )


def _flattened(config: Keys) -> Keys:
    """Return the keys of config.json, completed from those of the side file."""
    return config.over(config.section(_INNER))


def _scheme(keys: Keys) -> Scheme:
    """Return the scheme of a whole file's algorithm, or of one layer's. Refuse any that quantplug does not read."""
    algorithm = keys.text("quant_algo")
    known = (*_FIXED_SCHEMES, *_BLOCK_ALGORITHMS, _INT8)
    if algorithm not in known:
        raise keys.unsupported("quant_algo", f"quantplug reads {', '.join(known).upper()}, and mixtures of them")
    _refuse_unsupported(keys)
    if algorithm in _FIXED_SCHEMES:
        scheme = _FIXED_SCHEMES[algorithm]
        if scheme.group_size and keys.whole("group_size") not in (None, scheme.group_size):
            raise keys.invalid("group_size", keys.whole("group_size"), f"{scheme.group_size} for {algorithm.upper()}")
        return scheme
    size = keys.positive("group_size")
    if algorithm in _BLOCK_ALGORITHMS:
        return fp8_scheme((size, size) if size else USUAL_BLOCK, activations=False)
    if size is None:
        raise keys.invalid("group_size", size, f"given for {_INT8.upper()}")
    return Scheme(8, size, ZeroPoint.SYMMETRIC)


def _refuse_unsupported(keys: Keys) -> None:
    """Refuse compressed scales and zero-points."""
    if keys.first("weight_scale_encoding"):
        raise keys.unsupported("weight_scale_encoding", "quantplug reads only scales that are not compressed")
    if keys.flag("has_zero_point"):
        raise keys.unsupported("has_zero_point", "quantplug reads no zero-points from ModelOpt files")


def _notes(layers: Collection[Keys]) -> tuple[str, ...]:
    """Return the log's notes on the activations of these layers' algorithms."""
    algorithms = {layer.text("quant_algo") for layer in filter(_has_unused_activations, layers)}
    return tuple(dict.fromkeys(note for algorithm, note in _NOTES.items() if algorithm in algorithms))


def _matched_activations(layers: Collection[Keys]) -> tuple[Scheme, ...]:
    """Return the schemes of those layers whose algorithm rounds the activations to the weights' own code."""
    return tuple(dict.fromkeys(map(_scheme, filter(_has_unused_activations, layers))))


def _has_unused_activations(keys: Keys) -> bool:
    """Return whether an algorithm allows activations that quantplug does not use.

    Some weight-only files name the algorithm NVFP4, and show only in `config_groups` that they have none.
    """
    algorithm = keys.text("quant_algo")
    if algorithm == "nvfp4" and (groups := keys.sections("config_groups")):
        return any(group.first("input_activations") for group in groups.values())
    return algorithm in _NOTES


def _asks_for_fp8_cache(keys: Keys) -> bool:
    """Return whether the config asks for a KV cache in FP8, by a word or by an object."""
    if isinstance(keys.first("kv_cache_scheme"), Mapping):
        cache = keys.section("kv_cache_scheme")
        return (cache.text("type"), cache.whole("num_bits")) == ("float", 8)
    return keys.text("kv_cache_scheme", "kv_cache_quant_algo") == "fp8"
