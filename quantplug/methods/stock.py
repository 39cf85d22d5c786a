"""Asks the installed vLLM whether it would serve a checkpoint itself."""

import copy
from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config

from quantplug import formats
from quantplug.errors import CheckpointError

_OURS = "quantplug."


def stock_refusal(config: Mapping[str, Any], hf_config: Any) -> str | None:
    """Why it would refuse or misread the config. None if it would not, or if quantplug could do no better."""
    try:
        formats.format_of(config)
    except CheckpointError:
        return None
    config, method = copy.deepcopy(dict(config)), config.get("quant_method")
    try:
        classes = [
            cls for cls in map(get_quantization_config, QUANTIZATION_METHODS) if not cls.__module__.startswith(_OURS)
        ]
        claims = (cls.override_quantization_method(config, None, hf_config=hf_config) for cls in classes)
        if (method := next(filter(None, claims), method)) not in QUANTIZATION_METHODS:
            return "stock vLLM does not know it"
        get_quantization_config(str(method)).from_config(config)
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError, NotImplementedError) as error:
        return f"stock vLLM refuses it: {' '.join(str(error).split()):.200}"
    return None
