"""Asks the installed vLLM whether it would refuse a checkpoint. Unasked, quantplug claims only those that it would."""

import copy
from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config

from quantplug.errors import CheckpointError
from quantplug.formats import Format, format_of
from quantplug.formats.readers import ROTARY_FAULT, ROTARY_LAYERS, is_llama4
from quantplug.serving.claim_fused import fused_layer_fault

# What vLLM's config classes raise for a checkpoint that they do not take.
REFUSALS = (ValueError, TypeError, LookupError, AttributeError, AssertionError, NotImplementedError)


def readable_method(config: Mapping[str, Any]) -> str | None:
    """Return the `quant_method` that a `quantization_config` means, or None if quantplug refuses it."""
    try:
        return format_of(config).config.method
    except CheckpointError:
        return None


def stock_refusal(config: Mapping[str, Any], hf_config: Any) -> str | None:
    """Return why stock vLLM refuses or misreads a `quantization_config`. None if it does not, or if we refuse it."""
    try:
        fmt = format_of(config)
    except CheckpointError:
        return None
    parsed = fmt.config
    if parsed.is_partial and config.get("quant_method"):
        return None
    if parsed.stock_vllm_fault:
        return parsed.stock_vllm_fault
    config = copy.deepcopy(dict(config))  # vLLM's classes change it
    try:
        classes = map(get_quantization_config, QUANTIZATION_METHODS)
        stock_classes = [cls for cls in classes if not cls.__module__.startswith("quantplug.")]
        claims = (cls.override_quantization_method(config, None, hf_config=hf_config) for cls in stock_classes)
        method = next(filter(None, claims), config.get("quant_method"))
        if method not in QUANTIZATION_METHODS:
            return "stock vLLM does not know it"
        get_quantization_config(str(method)).from_config(config)
    except REFUSALS as error:
        return describe_refusal(error)
    return rotary_fault(fmt, hf_config) or fused_layer_fault(fmt)


def rotary_fault(fmt: Format, hf_config: Any) -> str | None:
    """Return how stock vLLM would misread the model's queries and keys, if it would."""
    if not is_llama4(getattr(hf_config, "model_type", "")):
        return None
    decoder = "language_model.model" if hasattr(hf_config, "text_config") else "model"
    schemes = (fmt.scheme_for(f"{decoder}.layers.0.self_attn{layer}") for layer in ROTARY_LAYERS)
    return ROTARY_FAULT if any(map(fmt.stock_vllm_misorders, filter(None, schemes))) else None


def describe_refusal(error: Exception) -> str:
    """Return one short line for the log that says why stock vLLM refused a checkpoint."""
    return f"stock vLLM refuses it: {' '.join(str(error).split()):.200}"
