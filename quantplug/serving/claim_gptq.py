"""Predicts whether the installed vLLM would refuse a GPTQ checkpoint, or accept it and then misread it."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

from vllm.model_executor.layers.quantization import get_quantization_config

from quantplug.errors import CheckpointError
from quantplug.formats import Keys, LayerSettings, format_of
from quantplug.formats.gptq_config import GPTQConfig, is_rotated, unsupported_feature
from quantplug.formats.patterns import InvalidPatternError
from quantplug.serving import internals
from quantplug.serving.claim import rotary_fault
from quantplug.serving.claim_fused import fused_layer_fault

# Each of vLLM's fused layers, then its parts.
_MLP = ("gate_up_proj", "gate_proj", "up_proj")
_FUSED_ATTENTION = ("self_attn.qkv_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_FUSED_MLP = tuple(f"mlp.{name}" for name in _MLP)
_FUSED_EXPERTS = [
    *(tuple(f"mlp.{block}.{name}" for name in _MLP) for block in ("shared_expert", "shared_experts")),
    ("mlp.experts", *(f"mlp.experts.0.{name}_proj" for name in ("gate", "up", "down"))),
    ("block_sparse_moe.experts", *(f"block_sparse_moe.experts.0.w{number}" for number in (1, 2, 3))),
]
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DECODER_NAMES = ("model", "model.language_model", "language_model.model")
_MAX_LAYERS = 256


def stock_gptq_fault(raw: Mapping[str, Any], hf_config: Any) -> str | None:
    """Return how stock vLLM would refuse or misread a GPTQ config, or None if it would serve it rightly."""
    if not raw.get("quant_method"):
        return "stock vLLM needs 'quant_method'"
    keys = Keys(raw, "quantization_config")
    if is_rotated(keys):
        return "stock vLLM would ignore its 'rotation'"
    if reason := unsupported_feature(keys) or _stock_gptq_refusal(raw):
        return reason
    try:
        fmt = format_of(raw)
        late_fault = next(_late_faults(raw, cast(GPTQConfig, fmt.config), hf_config), None)
        return late_fault or rotary_fault(fmt, hf_config) or fused_layer_fault(fmt)
    except InvalidPatternError as error:
        return str(error)
    except CheckpointError:
        return None  # stock vLLM takes it, and we could not


def _stock_gptq_refusal(raw: Mapping[str, Any]) -> str | None:
    """Return the error with which stock vLLM's GPTQ config refuses these settings, if it does."""
    try:
        get_quantization_config("gptq").from_config(dict(raw))
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        return f"stock vLLM refuses it: {error}"
    return None


def _late_faults(raw: Mapping[str, Any], config: GPTQConfig, hf_config: Any) -> Iterator[str]:
    """Yield the faults of a GPTQ config that stock vLLM meets only as it builds the layers, or never notices."""
    rules = raw["dynamic"].values() if raw.get("dynamic") else ()
    for keys in (raw, *filter(None, rules)):
        if any(not isinstance(keys.get(name, 0), int) for name in ("bits", "group_size")):
            yield "stock vLLM needs 'bits' and 'group_size' as plain whole numbers"
        if not isinstance(keys.get("desc_act", False), int):
            yield "stock vLLM needs 'desc_act' as true or false"
    for settings in dict.fromkeys(config.candidates_for(None)):
        stated = {"bits": settings.bits, "sym": settings.symmetric, "desc_act": bool(settings.act_order)}
        if reason := _stock_gptq_refusal(stated | {"group_size": settings.group_size}):
            yield reason
        if settings.group_size not in internals.marlin_group_sizes():
            yield f"stock vLLM refuses group size {settings.group_size}"
        if settings.word_type not in (None, "int32", "torch.int32"):
            yield f"stock vLLM reads only int32 words, not {settings.word_type}"
    if config.rules:
        yield from _misapplied_rules(config, hf_config)


def _misapplied_rules(config: GPTQConfig, hf_config: Any) -> Iterator[str]:
    """Yield where stock vLLM would misapply `dynamic` rules. It matches them against the names of its fused layers."""
    if any(rule.settings not in (None, config.default) and "embed" in rule.pattern.text for rule in config.rules):
        yield "stock vLLM has no quantized embeddings"
    model = hf_config and hf_config.get_text_config()
    layer_count = min(getattr(model, "num_hidden_layers", None) or _MAX_LAYERS, _MAX_LAYERS)
    fused_layers = _fused_layers(model)
    for layer in (f"{decoder}.layers.{index}" for index in range(layer_count) for decoder in _DECODER_NAMES):
        for names in fused_layers:
            fused, *parts = (_scheme_and_order(config.settings_for(f"{layer}.{name}")) for name in names)
            # If all parts are dense, stock vLLM learns that from the tensors.
            if any(parts) and any(part != fused for part in parts):
                yield f"stock vLLM would misapply the 'dynamic' rules to the parts of {layer}.{names[0]}"


def _fused_layers(model: Any) -> list[tuple[str, ...]]:
    """Return the fused layers that a decoder layer of this model may have, each followed by its parts."""
    if not any(getattr(model, name, None) for name in _EXPERT_COUNTS):
        return [_FUSED_ATTENTION, _FUSED_MLP]
    has_only_experts = getattr(model, "first_k_dense_replace", None) == 0 or (
        getattr(model, "decoder_sparse_step", None) == 1 and not getattr(model, "mlp_only_layers", None)
    )
    if has_only_experts:
        return [_FUSED_ATTENTION, *_FUSED_EXPERTS]
    return [_FUSED_ATTENTION, _FUSED_MLP, *_FUSED_EXPERTS]


def _scheme_and_order(settings: LayerSettings | None) -> tuple[object, ...] | None:
    """Return what stock vLLM needs to be the same for all parts of a fused layer. None for a dense part."""
    return None if settings is None else (settings.scheme, bool(settings.act_order))
