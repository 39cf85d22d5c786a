"""A model's folder as transformers sees it: its config, the empty model, and the tokenizer."""

import copy
import json
import logging
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from quantplug.checkpoint.config import read_configs
from quantplug.errors import CheckpointError, as_checkpoint_error, printable
from quantplug.logs import warn_once

logger = logging.getLogger(__name__)

_MAX_LAYERS = 1024  # transformers builds as many as the config says, before it sees any tensor
_LAYER_COUNT = re.compile(r"(n|num|num_hidden|encoder|decoder)_layers?|depth")
_IMPLEMENTATION = re.compile(r"_?(attn|experts)_implementation(_internal)?")
# Any other may be fetched from the hub: FlashAttention too, where it is not installed.
_BUILT_IN = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def load_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """As `read_configs`, with the first as transformers' own object."""
    from transformers import AutoConfig, PreTrainedConfig

    content, stored_config = read_configs(folder, recipe)
    # `from_pretrained` has rules for old configs that no call on a dict applies.
    with TemporaryDirectory() as clean, as_checkpoint_error(f"transformers cannot use {folder / 'config.json'}"):
        Path(clean, "config.json").write_text(json.dumps(sanitize_config(content)))
        config = AutoConfig.from_pretrained(clean, trust_remote_code=False)
        if not isinstance(config.get_text_config(), PreTrainedConfig):
            raise ValueError(f"a {config.model_type} model has no text_config")
    config.name_or_path = str(folder)
    return config, stored_config


def sanitize_config(content: Any) -> Any:
    """A model's config, without what would make transformers fetch code, drive a terminal, or give bare tuples."""
    if isinstance(content, list):
        return list(map(sanitize_config, content))
    if not isinstance(content, dict):
        return printable(content) if isinstance(content, str) else content
    kept = {}
    for key, value in content.items():
        if _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise CheckpointError(f"config.json has {value} layers, past the limit of {_MAX_LAYERS}")
        if _IMPLEMENTATION.fullmatch(key) and value not in _BUILT_IN:
            warn_once(logger, f"Ignoring {key}={value!r:.80} in config.json: a checkpoint may not name code to load")
        else:
            kept[printable(key)] = True if key == "return_dict" else sanitize_config(value)
    return kept


def is_known_to_transformers(content: dict[str, Any]) -> bool:
    """Unlike a model that comes with its own code."""
    from transformers import CONFIG_MAPPING

    return str(content.get("model_type")) in CONFIG_MAPPING


def load_generation_config(folder: Path) -> Any:
    """None if the model has none."""
    from transformers import GenerationConfig

    if not (path := folder / "generation_config.json").exists():
        return None
    with as_checkpoint_error(f"transformers cannot use {path}"):
        return GenerationConfig.from_pretrained(folder)


def class_for(config: Any) -> Any:
    """The one that wrote the checkpoint, unless it continues text and has a class for that part alone."""
    import transformers

    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    named: Any = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if getattr(named, "config_class", None) is type(config):
        return causal if causal and named.can_generate() and hasattr(config, "text_config") else named
    tables = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_MAPPING
    if found := causal or next((table[type(config)] for table in tables if type(config) in table), None):
        return found
    raise CheckpointError(f"transformers has no class for this {config.model_type} model; set its 'architectures'")


def skeleton_of(config: Any, cls: Any = None) -> Any:
    """The model on the meta device. Its config may be only the text part of `config`."""
    with as_checkpoint_error(f"transformers cannot build this {config.model_type} model"), torch.device("meta"):
        cls = cls or class_for(config)
        return cls._from_config(copy.deepcopy(config if cls.config_class is type(config) else config.get_text_config()))


def load_text_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """As `load_configs`, for callers that need a model that continues text."""
    config, stored_config = load_configs(folder, recipe)
    if not (skeleton := skeleton_of(config)).can_generate() or config.is_encoder_decoder:
        raise CheckpointError(f"{folder} holds a {type(skeleton).__name__}, which is no causal language model")
    return config, stored_config


def required_tokenizer(path_or_hub_id: str | Path, config: Any) -> Any:
    if (tokenizer := load_tokenizer(path_or_hub_id, config)) is None:
        raise CheckpointError(f"{path_or_hub_id} has no tokenizer that transformers can load")
    return tokenizer


def load_tokenizer(path_or_hub_id: str | Path, config: Any, revision: str | None = None) -> Any:
    """None if the model has none."""
    from transformers import AutoTokenizer

    with as_checkpoint_error(f"transformers cannot load the tokenizer of {path_or_hub_id}"):
        try:
            options = {"config": config, "revision": revision, "trust_remote_code": False}
            tokenizer = AutoTokenizer.from_pretrained(path_or_hub_id, **options)
        except (OSError, ValueError, TypeError):
            return None
        # With no files, some classes make one that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def tokens_of(tokenizer: Any, text: str) -> list[int]:
    with as_checkpoint_error("the model's tokenizer fails"):
        return tokenizer(text, verbose=False)["input_ids"]


def longest_sequence(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_length(config: Any, tokens: int) -> None:
    if tokens > longest_sequence(config):
        raise CheckpointError(f"{tokens} tokens are more than the {longest_sequence(config)} that the model takes")


def check_tokens(config: Any, ids: list[int]) -> None:
    if max(ids) >= (size := config.get_text_config().vocab_size):
        raise CheckpointError(f"the tokenizer gives token {max(ids)}, but the model has only {size}")
