"""Read a model's configs through transformers, and build the empty model that they describe."""

import copy
import json
import logging
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from quantplug.checkpoint.config import read_configs
from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import CheckpointError, as_checkpoint_error, printable
from quantplug.logs import warn_once
from quantplug.scheme import FLOAT_DTYPES

logger = logging.getLogger(__name__)

_MAX_LAYERS = 1024  # transformers builds as many layers as the config says, before it sees any tensor.
_LAYER_COUNT_KEY = re.compile(r"(n|num|num_hidden|encoder|decoder)_layers?|depth")
_IMPLEMENTATION_KEY = re.compile(r"_?(attn|experts)_implementation(_internal)?")
# Any other implementation may be fetched from the hub. That includes FlashAttention, where it is not installed.
_BUILT_IN_IMPLEMENTATIONS = (None, "auto", "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")
_MODEL_KINDS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")


class ModelConfigs:
    """A model's config files, with the transformers objects that they describe. No weight is fetched or read."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.folder = files.fetch_configs()
        # These are the content of config.json, and its quantization config, which a dense model lacks.
        self.model_config, self.stored_config = read_configs(self.folder)

    @property
    def has_class(self) -> bool:
        """Return whether transformers knows the model's type, or may run the model's own code."""
        from transformers import CONFIG_MAPPING

        return str(self.model_config.get("model_type")) in CONFIG_MAPPING or bool(self._own_classes)

    @property
    def needs_own_code(self) -> bool:
        """Return whether the model's class is in its own Python files, and not in transformers."""
        return bool(self._own_classes or (self.model_config.get("auto_map") and not self.has_class))

    @property
    def pinned_files(self) -> ModelFiles:
        """Return the model's files at the very commit that was opened, since a branch on the hub may move on."""
        return self.files if self.files.is_local else replace(self.files, revision=self.folder.name)

    @cached_property
    def config(self) -> Any:
        """Return the config as a transformers object. Refuse a model that needs its own code, unless that may run."""
        from transformers import AutoConfig, PreTrainedConfig

        if self.needs_own_code and not self.has_class:
            raise CheckpointError(
                f"{self.files.name} needs its own Python code. If you trust that, pass --trust-remote-code, or in "
                "Python trust_remote_code=True"
            )
        # The config goes through a file, because only `from_pretrained` applies transformers' rules for old configs.
        with TemporaryDirectory() as scratch, as_checkpoint_error(f"transformers cannot use {self.folder}/config.json"):
            Path(scratch, "config.json").write_text(json.dumps(sanitize_config(self.model_config)))
            config_class = self._own_class("AutoConfig") or AutoConfig
            config = config_class.from_pretrained(scratch, trust_remote_code=False)
            if not isinstance(config.get_text_config(), PreTrainedConfig):
                raise ValueError(f"a {config.model_type} model has no text_config")
        config.name_or_path = str(self.folder)
        return config

    @cached_property
    def empty_model(self) -> Any:
        """Return the model on the meta device."""
        config = self.config
        named = [kind for kind, path in self._own_classes.items() if path.rpartition(".")[2] in self.architectures]
        with as_checkpoint_error(f"the code of {self.files.name} cannot be loaded"):
            own_class = next(filter(None, map(self._own_class, [*named, *_MODEL_KINDS])), None)
        return build_empty_model(config, own_class)

    @property
    def architectures(self) -> list[str]:
        """Return the names of the classes that config.json gives."""
        names = self.model_config.get("architectures")
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def dtype(self) -> torch.dtype:
        """Return the config's dtype if our layers take it, and otherwise float32. No kernel takes float64."""
        sections = (self.model_config, self.model_config.get("text_config"))
        names = (each.get(key) for each in sections if isinstance(each, dict) for key in ("dtype", "torch_dtype"))
        dtype = getattr(torch, str(next(filter(None, names), None)), None)
        return dtype if dtype in FLOAT_DTYPES else torch.float32

    def causal_lm_config(self) -> Any:
        """Return `config`, but refuse a model that is no causal language model."""
        if not is_causal_lm(self.empty_model):
            kind = type(self.empty_model).__name__
            raise CheckpointError(f"{self.folder} holds a {kind}, which is no causal language model")
        return self.config

    @cached_property
    def _own_classes(self) -> dict[str, str]:
        """Return the paths of the model's own classes by auto class, if they may run and transformers has none."""
        import transformers

        paths = self.model_config.get("auto_map")
        if not (self.files.trust_remote_code and isinstance(paths, dict)):
            return {}
        has_type = str(self.model_config.get("model_type")) in transformers.CONFIG_MAPPING
        if has_type and all(hasattr(transformers, name) for name in self.architectures):
            return {}
        return {kind: path for kind, path in paths.items() if isinstance(path, str)}

    def _own_class(self, kind: str) -> Any:
        """Import and return the model's own class for an auto class, or return None if it is not to have one."""
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        if kind not in self._own_classes:
            return None
        folder = self.files.fetch(["*.py"])
        own_class = get_class_from_dynamic_module(self._own_classes[kind], folder, token=self.files.token)
        own_class.register_for_auto_class(kind)  # Then transformers saves the code along with the model.
        return own_class


def is_causal_lm(model: Any) -> bool:
    """Return whether a module is a transformers model that generates text, and has no encoder."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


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


def empty_models(config: Any, cls: Any) -> list[Any]:
    """Build the model as `cls` and, if it has a text part, as transformers' classes for the whole and for that part."""
    import transformers

    tables = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    others = [table[type(config)] for table in tables if hasattr(config, "text_config") and type(config) in table]
    try:
        return [build_empty_model(config, each) for each in dict.fromkeys([cls, *others])]
    except CheckpointError:  # The class is a user's, and its constructor takes further arguments.
        return []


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
