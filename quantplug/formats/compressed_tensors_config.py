"""The `quantization_config` of compressed-tensors files: groups of layers, each with its own scheme."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.formats.base import skip_list
from quantplug.formats.config import FINER_ACTIVATIONS, CheckpointConfig, Keys, LayerSettings, Rule, unused_activations
from quantplug.formats.floats import fp8_scheme
from quantplug.formats.patterns import Pattern
from quantplug.module_names import EMBEDDING, HEAD
from quantplug.scheme import MXFP4, NVFP4, ActivationQuant, Code, Scheme, ZeroPoint
from quantplug.weight import QuantWeight

METHOD = "compressed-tensors"

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_FP4_SCHEMES = {(4, "tensor_group", 16): NVFP4, (4, "group", 32): MXFP4}  # by bits, strategy and group size
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")
_REGEX = "re:"  # the prefix of a target that is a regex
_CLASS = re.compile(r"[A-Z]\w*")  # a target that names a class of module
_CACHE_TARGET = re.compile(r"\b[kv]_proj\$?$")
# quantplug's own key. It has, by group, the activations that other readers would refuse, or that the format cannot say.
_OWN_KEY = "quantplug_activations"
_STATIC_FP8: dict[str, Any] = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
W4A8 = Scheme(4, 128, ZeroPoint.SYMMETRIC)  # the only integers with which stock vLLM takes FP8 activations
# Its op `cutlass_pack_scale_fp8` reads the scales without waiting for the stream that computes them.
_W4A8_FAULT = "stock vLLM may load 4-bit weights for FP8 activations with wrong scales, if the GPU is busy"


@dataclass(frozen=True)
class CompressedTensorsConfig(CheckpointConfig):
    """A parsed config, whose groups target layers by name, by regex (in `rules`) or by class."""

    by_name: Mapping[str, LayerSettings] = field(default_factory=dict)
    by_class: LayerSettings | None = None
    groups: tuple[LayerSettings, ...] = ()

    def settings_for(self, module: str) -> LayerSettings | None:
        """Return a layer's settings. An entry of `ignore` comes first, then a name, then a regex, then a class."""
        if super().settings_for(module) is None:
            return None
        by_class = None if HEAD.search(module) and not self.quantized_head else self.by_class
        return self.by_name.get(module) or next((rule.settings for rule in self.rules_for(module)), by_class)


def parse_config(keys: Keys) -> CompressedTensorsConfig:
    """Parse a compressed-tensors config, and refuse what quantplug does not implement."""
    _refuse_unsupported(keys)
    by_name: dict[str, LayerSettings] = {}
    by_class = None
    groups = []
    notes = set()
    matched = []
    stock_vllm_fault = None
    ignored = keys.names("ignore") or ()
    rules = [Rule(Pattern(entry.removeprefix(_REGEX), "ignore"), None) for entry in ignored if entry.startswith(_REGEX)]
    own_activations = keys.sections(_OWN_KEY)
    for name, group in keys.sections("config_groups").items():
        _refuse_rounded_outputs(group)
        if not group.first("weights"):  # the group quantizes attention, or activations alone
            continue
        format_keys = group if group.first("format") else keys
        format_keys.choice("format", _FORMATS)
        settings = _weight_settings(group.section("weights"))
        inputs = group.section("input_activations")
        number_type = "FP" if inputs.text("type") == "float" else "int"
        kind = f"{number_type}{inputs.whole('num_bits') or 8}"
        if kind == "FP8" and settings.scheme == W4A8:
            stock_vllm_fault = _W4A8_FAULT
        activations = None
        if name in own_activations:
            activations = _own_activations(own_activations[name])
        elif group.first("input_activations"):
            activations = _activations(inputs, kind, settings.scheme)
        if activations:
            settings = replace(settings, scheme=replace(settings.scheme, activations=activations))
        elif group.first("input_activations"):
            notes.add(FINER_ACTIVATIONS if kind == "FP8" else unused_activations(kind))
            if kind == f"FP{settings.scheme.bits}":
                matched.append(settings.scheme)
        groups.append(settings)
        for target in group.names("targets") or ():
            if target.startswith(_REGEX):
                rules.append(Rule(Pattern(target.removeprefix(_REGEX), "targets"), settings))
            elif not _CLASS.fullmatch(target):
                by_name[target] = settings
            elif target == "Linear" or by_class is None:
                by_class = settings
    cache = keys.section("kv_cache_scheme")
    if keys.first("kv_cache_scheme") and (cache.text("type"), cache.whole("num_bits")) != ("float", 8):
        raise keys.unsupported("kv_cache_scheme", "quantplug takes scales for a KV cache in FP8 only")
    return CompressedTensorsConfig(
        method=METHOD,
        layout=METHOD,
        default=by_class or next(iter(groups), LayerSettings(Scheme(8))),
        rules=tuple(rules),
        skipped=tuple(entry for entry in ignored if not entry.startswith(_REGEX)),
        quantized_head=any(map(HEAD.search, by_name)),
        notes=tuple(sorted(notes)),
        fp8_cache=bool(keys.first("kv_cache_scheme")),
        matched_activations=tuple(dict.fromkeys(matched)),
        stock_vllm_fault=stock_vllm_fault,
        by_name=by_name,
        by_class=by_class,
        groups=tuple(dict.fromkeys(groups)),
    )


def describe_config(weights: Mapping[str, QuantWeight], dense: Iterable[str]) -> dict[str, Any]:
    """Return the config of a file with these weights, with one group for each distinct setting."""
    groups = {}
    own_activations = {}
    targets_by_settings = _targets_by_settings(weights)
    for number, (settings, targets) in enumerate(targets_by_settings):
        name = f"group_{number}"
        scheme = settings.scheme
        takes_activations = scheme.fp8 or replace(scheme, activations=None) == W4A8  # in other readers
        groups[name] = {
            "targets": targets,
            "format": _format_of(scheme),
            "weights": _weight_arguments(settings),
            "input_activations": _input_arguments(scheme) if scheme.activations and takes_activations else None,
        }
        # Beside FP8 in groups, other readers take only activations in those groups, which are finer than ours.
        is_stated = takes_activations and not (scheme.fp8 and scheme.group_size)
        if scheme.activations and (scheme.activation_limit or not is_stated):
            own_activations[name] = asdict(scheme.activations)
    formats = {_format_of(settings.scheme) for settings, _ in targets_by_settings}
    config = {
        "quant_method": METHOD,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": skip_list(weights, dense),
    }
    return config | {_OWN_KEY: own_activations} if own_activations else config


def _targets_by_settings(weights: Mapping[str, QuantWeight]) -> list[tuple[LayerSettings, list[str]]]:
    """Return the settings and the targets of each config group.

    If there are several groups, each names all its layers, because readers differ on whether a name outranks a class.
    """
    settings = {
        module: LayerSettings(weight.scheme, act_order=weight.column_group is not None)
        for module, weight in weights.items()
    }
    # In vLLM the head and the embedding are not of the class `Linear`, so they are always named.
    vocabulary = [module for module in weights if HEAD.search(module) or EMBEDDING.search(module)]
    if len(set(settings.values())) == 1 and len(vocabulary) < len(weights):
        return [(settings.popitem()[1], ["Linear", *chain.from_iterable(map(_targets_for, vocabulary))])]

    # As it unpacks, transformers applies the first group that has a regex for experts to all experts, and the first
    # other group to all other layers. With the widest first, it fails on a narrower layer instead of misreading it.
    targets: defaultdict[tuple[bool, LayerSettings], list[str]] = defaultdict(list)
    for module in sorted(weights, key=lambda name: (-weights[name].scheme.bits, weights[name].scheme.symmetric)):
        is_expert = ".experts." in module
        if is_expert and (is_expert, settings[module]) not in targets:
            targets[is_expert, settings[module]].append(f"{_REGEX}{re.escape(module)}$")
        targets[is_expert, settings[module]] += _targets_for(module)
    return [(each, names) for (_, each), names in targets.items()]


def _targets_for(module: str) -> list[str]:
    """Return the targets that name a module. In a multimodal model, vLLM has a prefix before the head's name."""
    return [module, f"{_REGEX}.*lm_head$"] if HEAD.search(module) else [module]


def with_matched_activations(config: dict[str, Any], schemes: Iterable[Scheme]) -> dict[str, Any]:
    """Return a config of `describe_config` in which layers of these schemes round activations to their weights' code.

    Those of NVFP4, and of FP8 by row, must then have static scales.
    """
    groups = dict(config["config_groups"])
    for scheme in schemes:
        weights = _weight_arguments(LayerSettings(scheme))
        if scheme.code is Code.E2M1:
            inputs = weights | {"dynamic": "local" if scheme == NVFP4 else True}
        elif scheme.group_size:
            inputs = _input_arguments(scheme)
        else:
            inputs = _STATIC_FP8 | {"strategy": "tensor"}
        for name, group in groups.items():
            if group["weights"] == weights and bool(group["input_activations"]) == bool(scheme.activations):
                groups[name] = group | {"input_activations": inputs}
    return config | {"config_groups": groups}


def with_fp8_cache(config: dict[str, Any], strategy: str) -> dict[str, Any]:
    """Return a config that asks for a KV cache in FP8, with a static scale for each `tensor` or `attn_head`."""
    return config | {"kv_cache_scheme": _STATIC_FP8 | {"strategy": strategy}}


def _own_activations(keys: Keys) -> ActivationQuant:
    """Parse one group's entry under the key `quantplug_activations`."""
    return ActivationQuant(int8=True) if keys.flag("int8") else ActivationQuant(keys.limit("limit"))


def _activations(inputs: Keys, kind: str, scheme: Scheme) -> ActivationQuant | None:
    """Return the activation quantization that a group's `input_activations` permits our kernels, if any.

    Our kernels use one scale for each token and no zero-point, so the file's activations must not be finer.
    """
    strategy = inputs.text("strategy") or ("group" if (inputs.whole("group_size") or 0) > 0 else "tensor")
    if strategy not in ("token", "tensor") or inputs.flag("symmetric") is False:
        return None
    if kind == "int8" and scheme.fits_int8_gemm:
        return ActivationQuant(int8=True)
    return ActivationQuant() if kind == "FP8" else None


def _refuse_unsupported(keys: Keys) -> None:
    """Refuse a checkpoint that is not compressed, is sparse, or has a transform that runs with the model."""
    keys.choice("quantization_status", ("compressed", "frozen"))  # early writers called packed files frozen
    if keys.first("sparsity_config") and keys.section("sparsity_config").text("format") != "dense":
        raise keys.unsupported("sparsity_config", "quantplug reads no sparse layout")
    if keys.first("moe_sparsity_config"):
        raise keys.unsupported("moe_sparsity_config", "quantplug serves no experts that were replaced by constants")
    for name, group in keys.section("transform_config").sections("config_groups").items():
        steps = group.first("apply")
        for step in steps if isinstance(steps, list) else [steps]:
            location = Keys(step, f"'apply' of {group.where}").text("location")
            if location not in _FOLDED_TRANSFORMS:
                raise CheckpointError(
                    f"'transform_config' applies {name!r:.80} at {location!r:.80}, as the model runs; "
                    "quantplug takes only transforms that are folded into the weights"
                )


def _refuse_rounded_outputs(group: Keys) -> None:
    """Refuse a group that rounds and clips its layers' outputs. Early writers asked for an FP8 KV cache in that way."""
    if not group.first("output_activations"):
        return
    is_for_cache = all(_CACHE_TARGET.search(target) for target in group.names("targets") or ("",))
    if not (is_for_cache and group.section("output_activations").text("type") == "float"):
        raise group.unsupported("output_activations", "quantplug does not round or clip a layer's outputs")


def _weight_settings(keys: Keys) -> LayerSettings:
    """Parse the `weights` object of a config group."""
    bits = keys.whole("num_bits") or 8
    group_size = keys.whole("group_size")
    block = keys.sizes("block_structure")
    strategy = keys.choice("strategy", _STRATEGIES) or ("group" if (group_size or 0) > 0 else "channel")
    if strategy.endswith("group") and (group_size or 0) < 1:
        raise keys.invalid("group_size", group_size, "positive")
    if strategy == "block" and not block:
        raise keys.invalid("block_structure", block, "two positive whole numbers")
    if keys.text("dynamic") not in (None, "false"):
        raise keys.unsupported("dynamic", "quantplug reads only weights that are stored quantized")
    if strategy.endswith("group"):
        block = (1, group_size or 1)
    elif strategy != "block":
        block = None
    is_symmetric = keys.flag("symmetric") is not False
    if keys.choice("type", ("int", "float")) == "float":
        is_fp8 = bits == 8 and strategy != "tensor_group"
        scheme = fp8_scheme(block, activations=False) if is_fp8 else _FP4_SCHEMES.get((bits, strategy, group_size or 0))
    else:
        zero_point = ZeroPoint.SYMMETRIC if is_symmetric else ZeroPoint.INTEGER
        rows, columns = block or (1, None)
        is_known = bits in range(1, 9) and strategy != "tensor_group" and rows == 1
        scheme = Scheme(bits, columns, zero_point) if is_known else None
    if scheme is None or scheme.symmetric != is_symmetric:
        stated = {key: keys.first(key) for key in ("type", "num_bits", "strategy", "group_size", "symmetric")}
        raise CheckpointError(
            f"{keys.where} is {stated!r:.200}; quantplug reads 1- to 8-bit integers, FP8, NVFP4 and MXFP4"
        )
    order = keys.choice("actorder", ("group", "dynamic", "true", "weight", "static", "false"))
    return LayerSettings(scheme, act_order=order in ("group", "dynamic", "true"))


def _format_of(scheme: Scheme) -> str:
    """Return compressed-tensors' name for the way in which this scheme is stored."""
    if scheme.code is Code.E2M1:
        return f"{replace(scheme, activations=None)}-pack-quantized"
    return "float-quantized" if scheme.fp8 else "pack-quantized"


def _weight_arguments(settings: LayerSettings) -> dict[str, Any]:
    """Return the `weights` object of a config group."""
    scheme = settings.scheme
    grouping: dict[str, Any] = {"strategy": "group", "group_size": scheme.group_size}
    if scheme.block_rows > 1:
        grouping = {"strategy": "block", "block_structure": [scheme.block_rows, scheme.group_size]}
    elif not scheme.group_size:
        grouping = {"strategy": "channel"}
    elif scheme.code is Code.E2M1 and scheme.group_size == NVFP4.group_size:
        grouping |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif scheme.code is Code.E2M1:
        grouping |= {"scale_dtype": "torch.uint8"}
    kind = "int" if scheme.code is Code.INTEGER else "float"
    order = {"actorder": "group"} if settings.act_order else {}
    return {"num_bits": scheme.bits, "type": kind, "symmetric": scheme.symmetric, "dynamic": False, **grouping, **order}


def _input_arguments(scheme: Scheme) -> dict[str, Any]:
    """Return the `input_activations` object of a config group with dynamic FP8 activations."""
    by_group = scheme.fp8 and scheme.group_size
    grouping = {"strategy": "group", "group_size": scheme.group_size} if by_group else {"strategy": "token"}
    return {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, **grouping}
