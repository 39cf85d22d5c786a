"""transformers renames and fuses tensors as it loads them. This follows its own tables, both ways."""

import copy
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import StoredLayer, stored_layers
from quantplug.checkpoint.targets import is_in_router
from quantplug.errors import CheckpointError, as_checkpoint_error
from quantplug.formats import Format
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import POOLER, can_pack
from quantplug.module_names import EXPERT_PROJECTIONS, FUSED_WEIGHTS

_EXPERT = re.compile(r"(?P<layer>.+)\.\d+\.(?P<leaf>\w+)")
_MATRICES = ("weight", *FUSED_WEIGHTS)


class Naming:
    def __init__(self, model: Any) -> None:
        self._model = model
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if each not in self._converters]
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._state = self._parameters | dict(model.named_buffers(remove_duplicate=False))
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._ties = dict(model.all_tied_weights_keys)

    def parameter(self, key: str) -> tuple[str, bool]:
        """The model's name for a checkpoint's tensor, and whether transformers reshapes it on the way."""
        name, pattern = self._renamed(key)
        return name, pattern is not None

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What transformers makes of a checkpoint's tensors, by the model's names. They may be on the meta device."""
        converters = {pattern: each for each in self._converters for pattern in each.source_patterns}
        converted, gathered = {}, {}
        for key in sorted(tensors, key=dot_natural_key):
            name, pattern = self._renamed(key)
            if name in self._state and pattern is None:
                converted[name] = tensors[key]
            elif name in self._state:
                if name not in gathered:
                    gathered[name] = copy.deepcopy(converters[pattern])
                gathered[name].add_tensor(name, key, pattern, tensors[key])
        for name, converter in gathered.items():
            with as_checkpoint_error(f"the tensors of {name} do not fit together"):
                made = converter.convert(name, model=self._model, config=self._model.config)
            converted |= {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}
        return converted

    def sources(self, keys: Iterable[str]) -> dict[str, str]:
        """For each parameter that these tensors fill, one that does."""
        found = {}
        for key in keys:
            name, is_reshaped = self.parameter(key)
            found[name] = key
            for first, *others in (each.target_patterns for each in self._converters) if is_reshaped else ():
                found |= {name.replace(first, other): key for other in others if first in name}  # it is split
        for target, source in self._ties.items():
            if shared := found.get(source) or found.get(target):
                found = {source: shared, target: shared} | found
        return found

    def missing(self, keys: Iterable[str], packed: Iterable[str] = ()) -> list[str]:
        """The parameters that neither these tensors fill, nor those of the `packed` modules."""
        filled = self.sources([*keys, *(f"{name}.{leaf}" for name in packed for leaf in _MATRICES)])
        held = {id(self._parameters.get(name)) for name in filled}
        optional = [POOLER, *(self._model._keys_to_ignore_on_load_missing or ())]
        return [
            name
            for name, parameter in self._model.named_parameters()
            if id(parameter) not in held and not any(re.search(pattern, name) for pattern in optional)
        ]

    def locate(self, keys: Iterable[str]) -> dict[str, StoredLayer]:
        """How a checkpoint with these tensors holds each module that it may have quantized, by the model's name."""
        keys, found, experts_at = set(keys), {}, cache(self._experts_at)
        fused = {key.rpartition(".")[0] for key in keys if key.rpartition(".")[2].startswith(FUSED_WEIGHTS[0])}
        for stored in dict.fromkeys(key.rpartition(".")[0] for key in sorted(keys)):
            if (expert := _EXPERT.fullmatch(stored)) and (name := experts_at(expert["layer"])):
                names = next((names for names in EXPERT_PROJECTIONS if expert["leaf"] in names), EXPERT_PROJECTIONS[0])
                found[name] = StoredLayer(expert["layer"], self._expert_count(name), names)
            elif stored in fused and (name := experts_at(stored)):
                found[name] = StoredLayer(stored, self._expert_count(name), fused=True)
            else:
                parameter, is_reshaped = self.parameter(f"{stored}.weight")
                if parameter in self._parameters and parameter.endswith(".weight") and not is_reshaped:
                    found[parameter.rpartition(".")[0]] = StoredLayer(stored)
        return {name: layer for name, layer in found.items() if self.can_hold(name)}

    def can_hold(self, name: str) -> bool:
        """Whether the module can take a quantized weight: packed, or else unpacked into its own `[out, in]` matrix."""
        if (module := self._modules.get(name)) is None:
            return False
        is_linear = isinstance(module, nn.Linear) or is_in_router(name, self._modules)
        return can_pack(module) or (is_linear and getattr(self._parameters.get(f"{name}.weight"), "ndim", 0) == 2)

    def locate_quantized(self, checkpoint: Checkpoint, fmt: Format) -> dict[str, StoredLayer]:
        """Refuses a quantized layer that the model needs but cannot hold. It needs no vision tower if it has none."""
        unplaced = {layer.name for layer in stored_layers(checkpoint, fmt)}
        located = {}
        for name, layer in self.locate(checkpoint.entries).items():
            own = {layer.name} if layer.fused else set(layer.matrix_names)
            if own & unplaced:
                located[name] = layer
                unplaced -= own
            elif not layer.keys(checkpoint, None) and f"{name}.weight" not in self._ties:
                raise CheckpointError(f"{layer.matrix_names[0]}.weight is missing. Is a shard absent?")
        needed = {name for name in unplaced for leaf in _MATRICES if self._is_known(f"{name}.{leaf}")}
        if needed or (unplaced and self.missing(checkpoint.entries, located)):
            raise CheckpointError(
                f"{min(needed or unplaced)} is quantized, but is no plain linear layer, embedding or expert of "
                f"{type(self._model).__name__}"
            )
        return located

    def expert_projections(self, stored: str) -> tuple[str, ...]:
        """The names under which this model's checkpoints keep an expert's three matrices."""
        known = (names for names in EXPERT_PROJECTIONS if self.parameter(f"{stored}.0.{names[0]}.weight")[1])
        return next(known, EXPERT_PROJECTIONS[0])

    def stored_names(self, modules: Iterable[str]) -> dict[str, str]:
        """What `save_pretrained` will call each."""
        marks = {module: torch.zeros((), device="cpu") for module in modules}
        try:
            reverted = revert_weight_conversion(self._model, {f"{module}.mark": mark for module, mark in marks.items()})
        except RuntimeError as error:
            kind = type(self._model).__name__
            raise CheckpointError(f"transformers joins layers of {kind} as it saves, so they must be dense") from error
        names = {id(mark): key.removesuffix(".mark") for key, mark in reverted.items()}
        return {module: names.get(id(mark), module) for module, mark in marks.items()}

    def _renamed(self, key: str) -> tuple[str, str | None]:
        """With the pattern of the converter that takes it, if one does."""
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        return (key, None) if name not in self._state and key in self._state else (name, pattern)

    def _is_known(self, key: str) -> bool:
        return self.parameter(key)[0] in self._parameters

    def _experts_at(self, stored: str) -> str | None:
        parameter = self.parameter(f"{stored}.{FUSED_WEIGHTS[0]}")[0]
        name = parameter.rpartition(".")[0]
        return name if parameter in self._parameters and is_experts(self._modules[name]) else None

    def _expert_count(self, name: str) -> int:
        return len(self._parameters[f"{name}.{FUSED_WEIGHTS[0]}"])
