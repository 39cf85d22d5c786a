"""transformers renames and fuses tensors as it loads them. This follows its own tables, both ways."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion

from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import StoredLayer, stored_layers
from quantplug.errors import CheckpointError
from quantplug.formats import Format
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import can_pack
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
        self._ties = dict(model.all_tied_weights_keys)

    def parameter(self, key: str) -> tuple[str, bool]:
        """The model's name for a checkpoint's tensor, and whether transformers reshapes it on the way."""
        prefix = self._model.base_model_prefix
        name, converter = rename_source_key(key, self._renamings, self._converters, prefix, self._parameters)
        if name not in self._parameters and key in self._parameters:
            return key, False
        return name, converter is not None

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
        optional = self._model._keys_to_ignore_on_load_missing or ()
        return [
            name
            for name, parameter in self._model.named_parameters()
            if id(parameter) not in held and not any(re.search(pattern, name) for pattern in optional)
        ]

    def locate(self, keys: Iterable[str]) -> dict[str, StoredLayer]:
        """How a checkpoint with these tensors holds each module that can be quantized, by the model's name for it."""
        keys, found = set(keys), {}
        for stored in dict.fromkeys(key.rpartition(".")[0] for key in sorted(keys)):
            if (expert := _EXPERT.fullmatch(stored)) and (name := self._experts_at(expert["layer"], fused=False)):
                names = next((names for names in EXPERT_PROJECTIONS if expert["leaf"] in names), EXPERT_PROJECTIONS[0])
                found[name] = StoredLayer(expert["layer"], self._expert_count(name), names)
            elif f"{stored}.{FUSED_WEIGHTS[0]}" in keys and (name := self._experts_at(stored, fused=True)):
                found[name] = StoredLayer(stored, self._expert_count(name), fused=True)
            else:
                parameter, is_reshaped = self.parameter(f"{stored}.weight")
                if parameter in self._parameters and parameter.endswith(".weight") and not is_reshaped:
                    found[parameter.rpartition(".")[0]] = StoredLayer(stored)
        return {name: layer for name, layer in found.items() if can_pack(self._model.get_submodule(name))}

    def locate_quantized(self, checkpoint: Checkpoint, fmt: Format) -> dict[str, StoredLayer]:
        """Refuses a quantized layer that the model needs but cannot hold. It needs no vision tower if it has none."""
        unplaced = {layer.name for layer in stored_layers(checkpoint, fmt)}
        located = {}
        for name, layer in self.locate(checkpoint.entries).items():
            own = {layer.name} if layer.fused else set(layer.matrix_names)
            if own & unplaced:
                located[name], unplaced = layer, unplaced - own
            elif not layer.keys(checkpoint, None) and f"{name}.weight" not in self._ties:
                raise CheckpointError(f"{layer.matrix_names[0]}: its weight is missing. Is a shard absent?")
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

    def _is_known(self, key: str) -> bool:
        return self.parameter(key)[0] in self._parameters

    def _experts_at(self, stored: str, fused: bool) -> str | None:
        parameter, is_reshaped = self.parameter(f"{stored}.{FUSED_WEIGHTS[0]}")
        name = parameter.rpartition(".")[0]
        usable = parameter in self._parameters and not (fused and is_reshaped)
        return name if usable and is_experts(self._model.get_submodule(name)) else None

    def _expert_count(self, name: str) -> int:
        return len(self._parameters[f"{name}.{FUSED_WEIGHTS[0]}"])
