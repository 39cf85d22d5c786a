"""Decide which tensors of a checkpoint a transformers model may leave out, because they change none of its results."""

import re
from typing import Any

from torch import nn

from quantplug.formats import Format
from quantplug.formats.experts import split_key
from quantplug.module_names import CACHE_SCALES, MTP

# Old checkpoints hold tables that the model computes from its config: rotary frequencies, positions and causal masks.
_COMPUTED = r"(^|\.)(rotary_emb\.\w+|inv_freq|position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"


def is_computed(key: str) -> bool:
    """Return whether a tensor is a table that every model computes from its config."""
    return bool(re.search(_COMPUTED, key))


def mtp_settings(config: Any) -> dict[str, int]:
    """Return the numbers in a model's config that concern multi-token prediction, such as its count of layers."""
    settings = vars(config) | vars(config.get_text_config())
    return {key: value for key, value in settings.items() if MTP.search(key) and isinstance(value, int)}


def promises_mtp(config: Any) -> bool:
    """Return whether a model's config says that its checkpoint has layers for multi-token prediction."""
    settings = vars(config) | vars(config.get_text_config())
    return any(value and MTP.search(key) for key, value in settings.items())


class UnneededTensors:
    """The tensors that one model is known not to need."""

    def __init__(self, model: Any, fmt: Format | None) -> None:
        self._fmt = fmt
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._prefix = model.base_model_prefix
        self._patterns = [_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
        self._is_writers_class = type(model).__name__ in (model.config.architectures or ())
        self._has_drafter = promises_mtp(model.config)

    def includes(self, key: str, name: str) -> bool:
        """Return whether a tensor that fills no parameter may be left out. `name` is the model's spelling of `key`."""
        if key.endswith(CACHE_SCALES) or (self._fmt and split_key(self._fmt, key)[1] in self._fmt.unused_names):
            return True
        if any(re.search(pattern, each) for pattern in self._patterns for each in (key, name)):
            return True
        return self._is_of_absent_part(name)

    def _is_of_absent_part(self, name: str) -> bool:
        """Return whether a tensor is of a whole part that the class lacks, such as a tower, a head or a drafter.

        Nothing inside a layer that the model has is such a part.
        """
        spellings = (name, name.removeprefix(f"{self._prefix}."), f"{self._prefix}.{name}")
        owner, rest = min(map(self._split_at_owner, spellings), key=lambda split: len(split[1]))
        module = self._modules[".".join(owner)]
        if any(part.isdecimal() for part in owner) or next(module.children(), None) is None:
            return False
        if isinstance(module, nn.ModuleList):  # A drafter's layers are numbered on from the model's.
            return self._has_drafter and rest[0].isdecimal()
        return len(rest) > 1 or not self._is_writers_class

    def _split_at_owner(self, name: str) -> tuple[list[str], list[str]]:
        """Split a tensor's name into the parts that name the innermost module of the model, and the rest."""
        parts = name.split(".")
        depth = max(depth for depth in range(len(parts)) if ".".join(parts[:depth]) in self._modules)
        return parts[:depth], parts[depth:]
