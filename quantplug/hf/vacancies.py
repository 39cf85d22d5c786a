"""Loading in two steps: quantized layers leave the empty model, transformers fills the rest, and they return packed."""

import logging
import re
from typing import Any

import torch
from torch import nn

from quantplug.errors import CheckpointError, blaming
from quantplug.formats import Format
from quantplug.formats.checkpoint import Checkpoint
from quantplug.hf.convert import install_twins
from quantplug.hf.modules import check_shapes, packed_twin
from quantplug.hf.naming import Naming
from quantplug.hf.stored import NONE_QUANTIZED
from quantplug.hf.ties import forget_tie, output_head, token_embedding, untie_config
from quantplug.layers import PackedModule

logger = logging.getLogger(__name__)


class _Vacancy(nn.Module):
    """Its buffer holds the layer's place in a device map."""

    def __init__(self, original: nn.Module, size: int) -> None:
        super().__init__()
        self.register_buffer("reserved", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        # A model's initializer may reach into its children. On the meta device, that does nothing.
        self.__dict__ |= {"original": original, "bias": None, **dict(original.named_parameters(recurse=False))}


class Vacancies:
    def __init__(self, model: Any, checkpoint: Checkpoint, stored_as: Format) -> None:
        self._checkpoint, self._stored_as = checkpoint, stored_as
        naming = Naming(model)
        self.layers = naming.locate_quantized(checkpoint, stored_as)
        self._sources = naming.sources(key for key in checkpoint.entries if key.endswith((".weight", ".bias")))
        if not self.layers:
            logger.warning(NONE_QUANTIZED)
        self._tied = self._follow_tie(model, naming)
        for name, layer in self.layers.items():
            size = sum(checkpoint.entries[key].nbytes for key in layer.keys(checkpoint, stored_as))
            model.set_submodule(name, _Vacancy(model.get_submodule(name), size))
        ignored = model._keys_to_ignore_on_load_unexpected
        ours = (rf"(^|\.){re.escape(own)}\." for name, layer in self.layers.items() for own in {name, layer.name})
        model._keys_to_ignore_on_load_unexpected = {*(ignored or ()), *ours}

    def fill(self, model: Any, dtype: torch.dtype, device: torch.device | str | None, kernel: str | None) -> None:
        """With no device, each layer goes where transformers has put its vacancy."""
        twins = {}
        for name in self.layers:
            vacancy = model.get_submodule(name)
            own_device, vacancy.reserved = device or vacancy.reserved.device, None
            twins[name] = self._load(name, vacancy.original, dtype, own_device, kernel).train(model.training)
        if dropped := [name for name, twin in twins.items() if self._drops_bias(name, twin)]:
            logger.warning(
                "Ignoring the checkpoint's biases, such as that of %s: the model's config has none", dropped[0]
            )
        install_twins(model, twins, self._tied)

    def _drops_bias(self, name: str, twin: PackedModule) -> bool:
        """transformers reports no tensor of our layers as unexpected. AutoGPTQ writes a bias of zeros for each."""
        key = f"{self.layers[name].name}.bias"
        is_unused = key in self._checkpoint.entries and getattr(twin, "bias", None) is None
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
        weights = layer.decode(self._checkpoint, self._stored_as, device)
        with blaming(layer.name):
            check_shapes(original, [weight.shape for weight in weights])
            bias = None
            if getattr(original, "bias", None) is not None:
                bias = self._checkpoint.read(self._sources.get(f"{name}.bias", f"{layer.name}.bias"))
                if bias.shape != original.bias.shape:
                    raise CheckpointError(f"its bias has shape {list(bias.shape)}, not {list(original.bias.shape)}")
            return packed_twin(original, weights, bias, dtype, kernel)
