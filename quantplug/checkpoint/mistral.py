"""Reads the config of Mistral's own layout: params.json beside consolidated.safetensors, with no config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantplug.errors import CheckpointError
from quantplug.formats import Keys

PARAMS_FILE = "params.json"


def is_mistral_layout(folder: Path) -> bool:
    """Return whether Mistral's params.json is the folder's only config."""
    return (folder / PARAMS_FILE).exists() and not (folder / "config.json").exists()


def quantization_config(params: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the `quantization_config` that params.json stands for, or None if it has none. Refuse unknown codes."""
    stated = params.get("quantization") or params.get("quantization_config")
    if not stated:
        return None
    if not isinstance(stated, dict):
        raise CheckpointError(f"the quantization in {PARAMS_FILE} must be a JSON object")
    if "qformat_weight" not in stated:
        return stated  # It is a config as config.json would have it, such as that of compressed-tensors.
    keys = Keys(stated, PARAMS_FILE)
    keys.choice("qformat_weight", ["fp8_e4m3"])
    config: dict[str, Any] = {"quant_method": "fp8"}
    if keys.choice("qscheme_weight", ["tensor", "block"]) == "block":
        config["weight_block_size"] = [keys.whole("block_size_out"), keys.whole("block_size_in")]
    return config
