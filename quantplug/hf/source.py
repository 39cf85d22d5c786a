"""A model's folder as transformers sees it: its config, the empty model, and the tokenizer."""

import sys
from pathlib import Path
from typing import Any

import torch

from quantplug.checkpoint.config import read_configs
from quantplug.errors import CheckpointError

_MAX_LAYERS = 1024  # transformers builds as many as the config says, before it sees any tensor


def load_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """As `read_configs`, with the first as transformers' own object."""
    from transformers import AutoConfig

    content, stored_config = read_configs(folder, recipe)
    for part in (content, *content.values()):
        layers = part.get("num_hidden_layers") if isinstance(part, dict) else None
        if isinstance(layers, int) and layers > _MAX_LAYERS:
            raise CheckpointError(f"{folder / 'config.json'} has {layers} layers, past the limit of {_MAX_LAYERS}")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise classes of their own
        raise CheckpointError(f"transformers cannot use {folder / 'config.json'}: {error!s:.200}") from error
    for part in (config, getattr(config, "text_config", None)):
        getattr(part, "__dict__", {}).pop("quantization_config", None)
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
    except Exception as error:  # the library `tokenizers` raises no narrower class
        raise CheckpointError(f"transformers cannot load the tokenizer of {path_or_hub_id}: {error}") from error
    # With no files, some classes make one that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def longest_sequence(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_length(config: Any, tokens: int) -> None:
    if tokens > longest_sequence(config):
        raise CheckpointError(f"{tokens} tokens are more than the {longest_sequence(config)} that the model takes")


def check_tokens(config: Any, ids: list[int]) -> None:
    if max(ids) >= (size := config.get_text_config().vocab_size):
        raise CheckpointError(f"the tokenizer gives token {max(ids)}, but the model has only {size}")
