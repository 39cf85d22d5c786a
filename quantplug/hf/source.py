"""Finds a model's files, and reads its configs."""

from pathlib import Path
from typing import Any

import torch

from quantplug.errors import CheckpointError
from quantplug.formats.files import read_json, read_quantization_config

MODEL_FILES = ["*.json", "*.safetensors"]

_MOST_LAYERS = 1024  # transformers builds as many as the config says, before it sees any tensor
_SECOND_COPIES = ["original/*", "consolidated*"]  # of the weights, for their makers' own code


def local_folder(path_or_hub_id: str | Path, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(path_or_hub_id).is_dir():
        return Path(path_or_hub_id)
    try:
        return Path(snapshot_download(str(path_or_hub_id), allow_patterns=patterns, ignore_patterns=_SECOND_COPIES))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path_or_hub_id} is neither a folder nor a model on the hub: {error}") from error


def read_raw_configs(folder: Path, recipe: object = None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The model's config, and apart from it the quantization config."""
    content = read_json(folder / "config.json")
    if not isinstance(embedded := content.pop("quantization_config", None), dict | None):
        raise CheckpointError(f"{folder / 'config.json'}: quantization_config must be a JSON object")
    stored_config = read_quantization_config(folder, embedded)
    if stored_config is not None and recipe is not None:
        raise CheckpointError(f"{folder} is already quantized, so it takes no recipe")
    return content, stored_config


def read_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """As `read_raw_configs`, with the first as transformers' own object."""
    from transformers import AutoConfig

    content, stored_config = read_raw_configs(folder, recipe)
    for part in (content, *content.values()):
        layers = part.get("num_hidden_layers") if isinstance(part, dict) else None
        if isinstance(layers, int) and layers > _MOST_LAYERS:
            raise CheckpointError(f"{folder / 'config.json'} has {layers} layers, past the limit of {_MOST_LAYERS}")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise classes of their own
        raise CheckpointError(f"transformers cannot use {folder / 'config.json'}: {error!s:.200}") from error
    config.__dict__.pop("quantization_config", None)
    if class_for(config) is None:
        raise CheckpointError(f"{folder} holds a {config.model_type} model, which is no causal language model")
    return config, stored_config


def class_for(config: Any) -> Any:
    """The one that continues a text, if any. It may take images too."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_decoder = hasattr(config, "text_config") and not config.is_encoder_decoder
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) if is_decoder else None


def own_config(config: Any) -> Any:
    """What `class_for(config)` takes: it may be only the text part of a model that has others."""
    return config if class_for(config).config_class is type(config) else config.get_text_config()


def skeleton_of(config: Any) -> Any:
    """The model on the meta device."""
    try:
        with torch.device("meta"):
            return class_for(config)._from_config(own_config(config))
    except Exception as error:  # a model's class checks nothing, and fails wherever it first uses a bad value
        reason = f"unknown {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise CheckpointError(f"transformers cannot build this {config.model_type} model: {reason}") from error
