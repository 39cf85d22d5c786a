"""Translate between a checkpoint's tensor names and a model's, by the tables that transformers loads and saves with.

transformers renames some tensors as it loads them, and converts others: it fuses, splits or transposes them. It has no
public way to ask about that.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import StoredLayer, stored_layers
from quantplug.checkpoint.targets import is_in_router
from quantplug.errors import CheckpointError, as_checkpoint_error
from quantplug.formats import Format
from quantplug.hf.experts import (
    has_biases,
    has_gate,
    is_experts,
    is_interleaved,
    is_llama4,
    is_transposed,
    unsupported_feature,
)
from quantplug.hf.modules import POOLER, can_pack
from quantplug.layers import QuantExperts
from quantplug.module_names import (
    DOWN,
    EXPERT_BIASES,
    EXPERT_MATRIX,
    EXPERT_PROJECTIONS,
    FUSED_WEIGHTS,
    GATE_UP,
    PROJECTIONS,
    UP,
)

_MATRIX_LEAVES = ("weight", UP, *FUSED_WEIGHTS)
_DOWN_NAMES = [name for name, usual in PROJECTIONS.items() if usual == DOWN]


class Naming:
    """The names of one model's tensors. A key, or a stored name, is the checkpoint's; a plain name is the model's."""

    def __init__(self, model: Any) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._renamings = [transform for transform in transforms if transform not in self._converters]
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._state = self._parameters | dict(model.named_buffers(remove_duplicate=False))
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._ties = dict(model.all_tied_weights_keys)
        self._renamed: dict[str, tuple[str, str | None]] = {}

    def module(self, name: str) -> Any:
        """Return the model's module of this name."""
        return self._modules[name]

    def has_place(self, key: str) -> bool:
        """Return whether a checkpoint's tensor goes into one of the model's parameters or buffers."""
        return self.parameter_name(key) in self._state

    def is_only_renamed(self, key: str) -> bool:
        """Return whether a checkpoint's tensor becomes one of the model's as it is."""
        name, pattern = self._rename(key)
        return pattern is None and name in self._state

    def parameter_name(self, key: str) -> str:
        """Return the model's name for a checkpoint's tensor."""
        name, _ = self._rename(key)
        return name

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a checkpoint's tensors as transformers would load them, by name. They may be on the meta device."""
        by_pattern = {pattern: converter for converter in self._converters for pattern in converter.source_patterns}
        converted = {}
        pending = {}  # Each of these converters collects the source tensors of one parameter.
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self._rename(key)
            if name not in self._state:
                continue
            if pattern is None:
                converted[name] = tensors[key]
                continue
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, tensors[key])
        for name, converter in pending.items():
            with as_checkpoint_error(f"the tensors of {name} do not fit together"):
                results = converter.convert(name, model=self._model, config=self._model.config)
            for target, tensor in results.items():
                converted[target] = tensor[0] if isinstance(tensor, list) else tensor
        return converted

    def source_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """Map each parameter that these keys fill, directly or through a tie, to one key that fills it."""
        sources = {}
        for key in keys:
            name, pattern = self._rename(key)
            sources[name] = key
            if pattern is not None:
                sources |= dict.fromkeys(self._other_targets(name), key)
        for target, source in self._ties.items():
            if shared_key := sources.get(source) or sources.get(target):
                sources.setdefault(source, shared_key)
                sources.setdefault(target, shared_key)
        return sources

    def missing_parameters(self, keys: Iterable[str], packed: Iterable[str] = ()) -> list[str]:
        """Return the required parameters that are neither filled by `keys` nor the weights of the `packed` modules."""
        packed_keys = [f"{name}.{leaf}" for name in packed for leaf in (*_MATRIX_LEAVES, *EXPERT_BIASES)]
        filled = {id(self._parameters.get(name)) for name in self.source_keys([*keys, *packed_keys])}
        optional = [POOLER, *(self._model._keys_to_ignore_on_load_missing or ())]
        return [
            name
            for name, parameter in self._model.named_parameters()
            if id(parameter) not in filled and not any(re.search(pattern, name) for pattern in optional)
        ]

    def locate(self, keys: Iterable[str]) -> dict[str, StoredLayer]:
        """Return, by name, how a checkpoint with these keys stores each module that can hold a quantized weight."""
        split_keys = [key.rpartition(".") for key in sorted(keys)]
        stored_modules = dict.fromkeys(module for module, _, _ in split_keys)
        fused_modules = {module for module, _, leaf in split_keys if leaf == GATE_UP}
        experts_name = cache(self._experts_name)  # Every expert of a layer asks the same question.

        found = {}
        for stored in stored_modules:
            expert = EXPERT_MATRIX.fullmatch(stored)
            if expert and experts_name(expert["layer"]):
                name = experts_name(expert["layer"])
                if name not in found:
                    found[name] = self.expert_modules(name, expert["layer"], expert["expert"], stored_modules)
            elif stored in fused_modules and experts_name(stored):
                name = experts_name(stored)
                found[name] = StoredLayer(stored, self._expert_count(name), fused=True)
            else:
                parameter, pattern = self._rename(f"{stored}.weight")
                if parameter in self._parameters and parameter.endswith(".weight") and pattern is None:
                    found[parameter.removesuffix(".weight")] = StoredLayer(stored)
        return {name: layer for name, layer in found.items() if self.can_hold(name)}

    def locate_dense_stacks(self, keys: Iterable[str]) -> dict[str, list[str]]:
        """Return the keys that fill each module of experts, by its name, unless each expert is stored as a module."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            name = self.parameter_name(key).rpartition(".")[0]
            is_numbered = EXPERT_MATRIX.fullmatch(key.rpartition(".")[0])
            if self.has_place(key) and is_experts(self._modules[name]) and not is_numbered:
                found[name].append(key)
        return {name: keys for name, keys in found.items() if self.can_hold(name)}

    def can_hold(self, name: str) -> bool:
        """Return whether the module can take a quantized weight, either packed or dequantized into its 2-D `weight`."""
        module = self._modules.get(name)
        if module is None:
            return False
        is_linear = isinstance(module, nn.Linear) or is_in_router(name, self._modules)
        weight = self._parameters.get(f"{name}.weight")
        return can_pack(module) or (is_linear and weight is not None and weight.ndim == 2)

    def locate_quantized(self, checkpoint: Checkpoint, fmt: Format) -> dict[str, StoredLayer]:
        """Return the checkpoint's quantized layers by name, and raise if the model needs one that it cannot hold.

        A layer that the model does not need is ignored, such as a vision tower's where only the text part is built.
        """
        quantized = stored_layers(checkpoint, fmt)
        unplaced = {module for layer in quantized for module in layer.module_names}
        candidates = self.locate(checkpoint.entries)
        for layer in quantized:
            if layer.stacks and (name := self._experts_name(layer.name)):
                candidates[name] = self.with_layout_of(name, layer)
        located = {}
        for name, layer in candidates.items():
            if unplaced.intersection(layer.module_names):
                located[name] = layer
                unplaced.difference_update(layer.module_names)
            elif not layer.keys(checkpoint, None) and f"{name}.weight" not in self._ties:
                module = layer.module_names[0]
                found = sorted(key for key in checkpoint.entries if key.startswith(f"{module}."))
                raise CheckpointError(f"{module}.weight is missing; found {found}")
        needed = {stored for stored in unplaced if self._has_matrix(stored)}
        if needed or (unplaced and self.missing_parameters(checkpoint.entries, located)):
            raise CheckpointError(
                f"{min(needed or unplaced)} is quantized, but is no plain linear layer, embedding or expert of "
                f"{type(self._model).__name__}"
            )
        return located

    def layout(self, module: Any, stored: str) -> StoredLayer:
        """Return how to store one of the model's modules quantized, under the name `stored`."""
        if not (is_experts(module) or isinstance(module, QuantExperts)):
            return StoredLayer(stored)
        count = module.num_experts if isinstance(module, QuantExperts) else len(module.down_proj)
        projections = self._expert_projections(stored)[0 if has_gate(module) else 1 :]
        return StoredLayer(stored, count, projections, is_llama4(module) or has_biases(module), has_biases(module))

    def _expert_projections(self, stored: str) -> tuple[str, ...]:
        """Return the names under which this model's checkpoints store a gated expert's three matrices."""
        for projections in EXPERT_PROJECTIONS:
            _, pattern = self._rename(f"{stored}.0.{projections[0]}.weight")
            if pattern is not None:
                return projections
        return EXPERT_PROJECTIONS[0]

    def _rename(self, key: str) -> tuple[str, str | None]:
        """Return the model's name for a key, and the pattern of the converter that takes it, or None if none does."""
        if key not in self._renamed:
            prefix = self._model.base_model_prefix
            name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
            is_models_name = name not in self._state and key in self._state
            self._renamed[key] = (key, None) if is_models_name else (name, pattern)
        return self._renamed[key]

    def _other_targets(self, name: str) -> Iterator[str]:
        """Yield the other parameters that a converter splits off the tensor whose first target is `name`."""
        for converter in self._converters:
            first, *others = converter.target_patterns
            if first in name:
                yield from (name.replace(first, other) for other in others)

    def _has_matrix(self, stored: str) -> bool:
        """Return whether the model has a parameter for the matrix of this stored module."""
        return any(self.parameter_name(f"{stored}.{leaf}") in self._parameters for leaf in _MATRIX_LEAVES)

    def _experts_name(self, stored: str) -> str:
        """Return the name of the experts module that a stored name refers to, or "" if it refers to none."""
        parent = stored.removesuffix(".experts")
        for layer, down in product((stored, f"{parent}.experts", parent), _DOWN_NAMES):
            for key in (f"{layer}.{down}", f"{layer}.{down}.weight", f"{layer}.0.{down}.weight"):
                parameter = self.parameter_name(key)
                name = parameter.rpartition(".")[0]
                if parameter in self._parameters and is_experts(self._modules[name]):
                    return name
        return ""

    def _expert_count(self, name: str) -> int:
        return len(self._parameters[f"{name}.{DOWN}"])

    def expert_modules(self, name: str, stored: str, expert: str, modules: Container[str]) -> StoredLayer:
        """Return the layer whose experts are modules under `stored`. The modules of one expert tell their names."""
        present = [leaf for leaf in PROJECTIONS if f"{stored}.{expert}.{leaf}" in modules]
        projections: tuple[str, ...] = EXPERT_PROJECTIONS[1 if set(present) & set(EXPERT_PROJECTIONS[1]) else 0]
        fused = [leaf for leaf in present if PROJECTIONS[leaf] == GATE_UP]
        if not has_gate(self._modules[name]):
            projections = projections[1:]
        elif fused:
            projections = (fused[0], next((leaf for leaf in present if leaf in _DOWN_NAMES), projections[-1]))
        interleaved = is_interleaved(self._modules[name])
        return StoredLayer(stored, self._expert_count(name), projections, interleaved=interleaved)

    def with_layout_of(self, name: str, layer: StoredLayer) -> StoredLayer:
        """Return stacked experts with what the class of the module `name` tells of them. Refuse an unfit class."""
        module = self._modules[name]
        if feature := unsupported_feature(module):
            raise CheckpointError(f"{layer.name} is quantized, but {type(module).__name__} has {feature}")
        return replace(layer, interleaved=is_interleaved(module), class_transposes=is_transposed(module))
