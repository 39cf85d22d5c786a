"""Read a model's configs through transformers, and build the empty model that they describe."""

import copy
import json
import logging
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from quantplug.checkpoint.config import read_configs
from quantplug.errors import CheckpointError, as_checkpoint_error, printable
from quantplug.logs import warn_once

logger = logging.getLogger(__name__)

_MAX_LAYERS = 1024  # transformers builds as many layers as the config says, before it sees any tensor.
_LAYER_COUNT_KEY = re.compile(r"(n|num|num_hidden|encoder|decoder)_layers?|depth")
_IMPLEMENTATION_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
# Any other implementation may be fetched from the hub. That includes FlashAttention, where it is not installed.
_BUILT_IN_IMPLEMENTATIONS = (None, "auto", "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


def load_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """Return the model's config as a transformers object, and its quantization config or None.

    If a `recipe` is given, a model that is already quantized is refused.
    """
    from transformers import AutoConfig, PreTrainedConfig

    content, stored_config = read_configs(folder, recipe)
    # The config goes through a file, because only `from_pretrained` applies transformers' rules for old configs.
    with TemporaryDirectory() as scratch, as_checkpoint_error(f"transformers cannot use {folder / 'config.json'}"):
        Path(scratch, "config.json").write_text(json.dumps(sanitize_config(content)))
        config = AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        if not isinstance(config.get_text_config(), PreTrainedConfig):
            raise ValueError(f"a {config.model_type} model has no text_config")
    config.name_or_path = str(folder)
    return config, stored_config


def load_causal_lm_configs(folder: Path, recipe: object = None) -> tuple[Any, dict[str, Any] | None]:
    """Return what `load_configs` does, but refuse a model that is no causal language model."""
    config, stored_config = load_configs(folder, recipe)
    empty_model = build_empty_model(config)
    if not empty_model.can_generate() or config.is_encoder_decoder:
        raise CheckpointError(f"{folder} holds a {type(empty_model).__name__}, which is no causal language model")
    return config, stored_config


def sanitize_config(content: Any) -> Any:
    """Return a config's JSON without what would make transformers fetch code, drive a terminal or return tuples.

    Warn of a dropped key that names code, and refuse a config with too many layers.
    """
    if isinstance(content, str):
        return printable(content)
    if isinstance(content, list):
        return [sanitize_config(item) for item in content]
    if not isinstance(content, dict):
        return content
    kept: dict[str, Any] = {}
    for key, value in content.items():
        if _LAYER_COUNT_KEY.fullmatch(key) and isinstance(value, int) and value > _MAX_LAYERS:
            raise CheckpointError(f"config.json has {value} layers, past the limit of {_MAX_LAYERS}")
        if _IMPLEMENTATION_KEY.fullmatch(key) and value not in _BUILT_IN_IMPLEMENTATIONS:
            warn_once(logger, f"Ignoring {key}={value!r:.80} in config.json: a checkpoint may not name code to load")
        elif key == "return_dict":
            kept[key] = True
        else:
            kept[printable(key)] = sanitize_config(value)
    return kept


def is_known_to_transformers(content: dict[str, Any]) -> bool:
    """Return whether transformers has this config's model type, which it lacks for a model that brings custom code."""
    from transformers import CONFIG_MAPPING

    return str(content.get("model_type")) in CONFIG_MAPPING


def load_generation_config(folder: Path) -> Any:
    """Return the folder's generation config, or None if it has none."""
    from transformers import GenerationConfig

    path = folder / "generation_config.json"
    if not path.exists():
        return None
    with as_checkpoint_error(f"transformers cannot use {path}"):
        return GenerationConfig.from_pretrained(folder)


def build_empty_model(config: Any, cls: Any = None) -> Any:
    """Build the model on the meta device. It gets a copy of the config, or of its text part if the class takes that."""
    with as_checkpoint_error(f"transformers cannot build this {config.model_type} model"), torch.device("meta"):
        cls = cls or _model_class(config)
        if cls.config_class is not type(config):
            config = config.get_text_config()
        return cls._from_config(copy.deepcopy(config))


def _model_class(config: Any) -> Any:
    """Return the class that wrote the checkpoint, or transformers' default class for the config if that is unknown.

    For a multimodal model that generates text, the class for the text part alone is preferred where there is one. Raise
    if transformers has no class for the model.
    """
    import transformers

    causal_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    named_class: Any = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if getattr(named_class, "config_class", None) is type(config):
        if causal_class and named_class.can_generate() and hasattr(config, "text_config"):
            return causal_class
        return named_class
    if causal_class:
        return causal_class
    for table in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in table:
            return table[type(config)]
    raise CheckpointError(f"transformers has no class for this {config.model_type} model; set its 'architectures'")
