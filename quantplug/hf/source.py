"""Finds a model's files, and reads its configs."""

import sys
from pathlib import Path
from typing import Any

import torch

from quantplug.errors import CheckpointError
from quantplug.formats.files import read_json, read_quantization_config

MODEL_FILES = ["*.json", "*.safetensors"]


def local_folder(path_or_hub_id: str | Path, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(path_or_hub_id).is_dir():
        return Path(path_or_hub_id)
    try:
        return Path(snapshot_download(str(path_or_hub_id), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path_or_hub_id} is neither a folder nor a model on the hub: {error}") from error


def read_raw_configs(folder: Path, recipe: object = None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The model's config, and apart from it the quantization config."""
    content = read_json(folder / "config.json")
    stored_config = read_quantization_config(folder, content.pop("quantization_config", None))
    if stored_config is not None and recipe is not None:
        raise CheckpointError(f"{folder} is already quantized, so it takes no recipe")
    return content, stored_config


def read_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """As `read_raw_configs`, with the first as transformers' own object."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    content, stored_config = read_raw_configs(folder, recipe)
    try:
        config = AutoConfig.for_model(content.pop("model_type", None), **content)
    except Exception as error:  # its validators raise classes of their own
        raise CheckpointError(f"transformers cannot use {folder / 'config.json'}: {error!s:.200}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{folder} holds a {config.model_type} model, which is no causal language model")
    return config, stored_config


def skeleton_of(config: Any) -> Any:
    """The model on the meta device."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def longest_sequence(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_length(config: Any, tokens: int) -> None:
    if tokens > longest_sequence(config):
        raise CheckpointError(f"{tokens} tokens are more than the {longest_sequence(config)} that the model takes")


def required_tokenizer(path_or_hub_id: str | Path) -> Any:
    if (tokenizer := load_tokenizer(path_or_hub_id)) is None:
        raise CheckpointError(f"{path_or_hub_id} has no tokenizer that transformers can load")
    return tokenizer


def load_tokenizer(path_or_hub_id: str | Path) -> Any:
    """None if the model has none."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(path_or_hub_id, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None
    # With no files, some classes make one that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
