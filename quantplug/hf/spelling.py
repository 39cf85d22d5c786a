"""Spell a model's names as a checkpoint does. This is the reverse of `naming.py`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from quantplug.errors import CheckpointError
from quantplug.hf.naming import Naming
from quantplug.module_names import FUSED_WEIGHTS


class Spelling:
    """The names under which a model's tensors are stored: those of `save_pretrained`, but with a source's prefixes.

    A source has other prefixes if the model is only its text part: `model.` may be `language_model.model.` there.
    So each saved key is compared with the source's key for the same tensor, and their differing starts make a rule.
    """

    def __init__(self, model: Any, source_keys: Iterable[str] = ()) -> None:
        self._model = model
        naming = Naming(model)
        keys = {naming.parameter_name(key): key for key in source_keys if naming.is_only_renamed(key)}
        self._prefixes: dict[tuple[str, ...], tuple[str, ...]] = {}
        for name, saved in self._saved_keys(keys).items():
            ours, theirs = _differing_prefixes(saved, keys[name])
            # The rule is kept for that very part of the model too, because parts may differ in their prefixes.
            part = tuple(saved.split(".")[len(ours) :][:2])
            self._prefixes.setdefault(ours, theirs)
            self._prefixes[ours + part] = theirs + part

    def stored_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return dense tensors, given by the model's names, as a checkpoint holds them."""
        reverted = revert_weight_conversion(self._model, dict(tensors))
        if self._model.config.model_type == "qwen3_vl_moe":
            reverted = {key: _as_published(key, tensor) for key, tensor in reverted.items()}
        return {self._with_source_prefix(key): tensor for key, tensor in reverted.items()}

    def stored_names(self, modules: Iterable[str]) -> dict[str, str]:
        """Map each module's name to the name that it is stored under. Raise if transformers would join such modules."""
        # A made-up leaf shows how transformers renames a module, without setting off a converter for its weight.
        modules = list(modules)
        try:
            saved = self._saved_keys(f"{module}.mark" for module in modules)
        except RuntimeError as error:
            kind = type(self._model).__name__
            raise CheckpointError(f"transformers joins layers of {kind} as it saves, so they must be dense") from error
        marks = {module: saved.get(f"{module}.mark", f"{module}.mark") for module in modules}
        return {module: self._with_source_prefix(mark).removesuffix(".mark") for module, mark in marks.items()}

    def _saved_keys(self, names: Iterable[str]) -> dict[str, str]:
        """Map each of the model's names to the key that `save_pretrained` gives it, unless it converts that tensor."""
        # Each name gets a marker tensor, which transformers renames, and which is then found again by its identity.
        markers = {name: torch.zeros((), device="cpu") for name in names}
        keys = {id(marker): key for key, marker in revert_weight_conversion(self._model, markers).items()}
        return {name: keys[id(marker)] for name, marker in markers.items() if id(marker) in keys}

    def _with_source_prefix(self, key: str) -> str:
        """Replace the longest prefix of a key that the source spells in some way."""
        parts = tuple(key.split("."))
        for length in range(len(parts), -1, -1):
            if parts[:length] in self._prefixes:
                return ".".join(self._prefixes[parts[:length]] + parts[length:])
        return key


def _as_published(key: str, tensor: Tensor) -> Tensor:
    """Return a stack of Qwen3-VL's experts as `[experts, in, out]`, the only order that vLLM reads.

    transformers reads either, telling them apart by their shapes, and so does not restore this one as it saves.
    """
    return tensor.mT if key.endswith(FUSED_WEIGHTS) and tensor.shape[-1] != tensor.shape[-2] else tensor


def _differing_prefixes(first: str, second: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the parts of two keys that are left once their common end is cut off."""
    left = first.split(".")
    right = second.split(".")
    while left and right and left[-1] == right[-1]:
        left.pop()
        right.pop()
    return tuple(left), tuple(right)
