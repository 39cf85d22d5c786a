"""Loading in two steps: quantized layers leave the empty model, transformers fills the rest, and they return packed."""

import logging
import re
from typing import Any

import torch
from torch import nn

from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import NONE_QUANTIZED
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format
from quantplug.hf.modules import (
    biases_of,
    can_pack,
    check_shapes,
    forget_tie,
    output_head,
    packed_replacement,
    token_embedding,
    untie_config,
)
from quantplug.hf.naming import Naming
from quantplug.hf.replace import replace_modules
from quantplug.layers import PackedModule
from quantplug.module_names import CACHE_SCALES
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


class _Placeholder(nn.Module):
    """Its buffer holds the layer's place in a device map."""

    reserved: Any

    def __init__(self, original: nn.Module, size: int) -> None:
        super().__init__()
        self.register_buffer("reserved", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        # A model's initializer may reach into its children. On the meta device, that does nothing.
        self.__dict__ |= {"original": original, "bias": None, **dict(original.named_parameters(recurse=False))}


class PlaceholderLayers:
    """Making it takes the checkpoint's quantized layers out of the empty model; `fill` puts them back."""

    def __init__(self, model: Any, checkpoint: Checkpoint, fmt: Format, activations: str | None) -> None:
        self._checkpoint, self._fmt, self._activations = checkpoint, fmt, activations
        naming = Naming(model)
        self.layers = naming.locate_quantized(checkpoint, fmt)
        self._sources = naming.sources(key for key in checkpoint.entries if key.endswith((".weight", ".bias")))
        if not self.layers:
            logger.warning(NONE_QUANTIZED)
        for note in fmt.config.notes:
            logger.info(note)
        if any(key.endswith(CACHE_SCALES) for key in checkpoint.entries):
            logger.warning("The checkpoint's KV-cache scales are for vLLM. They are not loaded, nor saved again")
        ends = token_embedding(model), output_head(model)
        self._ends = {name for name, module in model.named_modules() if module in ends}  # they keep 16-bit inputs
        self._tied = self._follow_tie(model, naming)
        for name, layer in self.layers.items():
            if can_pack(module := model.get_submodule(name)):
                size = sum(checkpoint.entries[key].nbytes for key in layer.keys(checkpoint, fmt))
                model.set_submodule(name, _Placeholder(module, size))
            else:  # such as a router: transformers loads all of it but the weight
                module.__dict__["weight"] = module._parameters.pop("weight")
        # One pattern for like layers, since transformers tries each on every key.
        names = {own for name, layer in self.layers.items() for own in (name, layer.name)}
        ours = (r"(^|\.)" + re.sub(r"\d+", r"\\d+", re.escape(name)) + r"\." for name in names)
        unused = (f"{re.escape(end)}$" for end in (*CACHE_SCALES, *(f".{name}" for name in fmt.unused_names)))
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours, *unused}

    def fill(self, model: Any, dtype: torch.dtype, device: torch.device | str | None, kernel: str | None) -> None:
        """With no device, each layer goes where transformers has put its placeholder."""
        replacements = {}
        for name in self.layers:
            placeholder: Any = model.get_submodule(name)
            if type(placeholder) is not _Placeholder:
                self._unpack(name, placeholder, dtype, device or model.device)
                continue
            own_device, placeholder.reserved = device or placeholder.reserved.device, None
            replacements[name] = self._load(name, placeholder.original, dtype, own_device, kernel).train(model.training)
        if dropped := [name for name, packed in replacements.items() if self._drops_bias(name, packed)]:
            logger.warning(
                "Ignoring the checkpoint's biases, such as that of %s: the model's config has none", dropped[0]
            )
        replace_modules(model, replacements, self._tied)

    def _unpack(self, name: str, module: nn.Module, dtype: torch.dtype, device: torch.device | str) -> None:
        (weight,) = self.layers[name].decode(self._checkpoint, self._fmt, device)
        with with_layer_name(self.layers[name].name):
            check_shapes(module, [weight.shape])
        module.weight = nn.Parameter(weight.dequantize(dtype) if isinstance(weight, QuantWeight) else weight)

    def _drops_bias(self, name: str, packed: PackedModule) -> bool:
        """transformers reports no tensor of our layers as unexpected. AutoGPTQ writes a bias of zeros for each."""
        key = f"{self.layers[name].name}.bias"
        is_unused = key in self._checkpoint.entries and getattr(packed, "bias", None) is None
        return is_unused and bool(self._checkpoint.read(key).any())

    def _follow_tie(self, model: Any, naming: Naming) -> tuple[str, str] | None:
        """The embedding and the head, if the head is to share a quantized embedding's weight."""
        names = {module: name for name, module in model.named_modules()}
        embedding, head = names.get(token_embedding(model)), names.get(output_head(model))
        if not (embedding and head and self.layers.keys() & {embedding, head}):
            return None
        if model.all_tied_weights_keys.get(f"{head}.weight") != f"{embedding}.weight":
            return None
        forget_tie(model, head)
        is_dense = naming.parameter(self._sources.get(f"{head}.weight", ""))[0] == f"{head}.weight"
        if head in self.layers or is_dense:  # the file outranks the config
            untie_config(model.config)
            return None
        self.layers[head] = self.layers[embedding]
        return embedding, head

    def _load(
        self, name: str, original: Any, dtype: torch.dtype, device: torch.device | str, kernel: str | None
    ) -> PackedModule:
        layer = self.layers[name]
        weights = layer.decode(self._checkpoint, self._fmt, device)
        if name not in self._ends:
            weights = [w.with_activations(self._activations) if isinstance(w, QuantWeight) else w for w in weights]
        with with_layer_name(layer.name):
            check_shapes(original, [weight.shape for weight in weights])
            biases = {}
            for leaf, wanted in biases_of(original).items():
                biases[leaf] = self._checkpoint.read(self._sources.get(f"{name}.{leaf}", f"{layer.name}.{leaf}"))
                if biases[leaf].shape != wanted.shape:
                    raise CheckpointError(f"its {leaf} has shape {list(biases[leaf].shape)}, not {list(wanted.shape)}")
            return packed_replacement(original, weights, biases, dtype, kernel)
