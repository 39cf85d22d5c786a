"""Load quantized layers around transformers: take them out of the empty model, and put them back packed at the end."""

import logging
import re
from typing import Any

import torch
from torch import nn

from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import NONE_QUANTIZED
from quantplug.errors import with_layer_name
from quantplug.formats import Format
from quantplug.hf.modules import can_pack, check_shapes, output_head, token_embedding
from quantplug.hf.naming import Naming
from quantplug.hf.replace import packed_replacement, replace_modules
from quantplug.hf.ties import forget_tie, stays_tied, untie_config
from quantplug.hf.validate import find_stray_tensors, raise_first_fault, read_biases
from quantplug.layers import PackedModule
from quantplug.module_names import CACHE_SCALES
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


class _Placeholder(nn.Module):
    """A stand-in for a quantized layer, with a buffer of the layer's size that holds its place in a device map."""

    reserved: Any

    def __init__(self, original: nn.Module, size: int) -> None:
        super().__init__()
        self.register_buffer("reserved", torch.empty(size, dtype=torch.uint8, device="meta"), persistent=False)
        self.__dict__["original"] = original
        # A model's initializer may reach for its children's parameters. On the meta device, that does no harm.
        self.__dict__["bias"] = None
        self.__dict__.update(original.named_parameters(recurse=False))


class PlaceholderLayers:
    """A checkpoint's quantized layers. The constructor takes them out of the empty model, and `fill` puts them back."""

    def __init__(self, model: Any, checkpoint: Checkpoint, fmt: Format, activations: str | None) -> None:
        self._checkpoint = checkpoint
        self._fmt = fmt
        self._activations = activations
        naming = self._naming = Naming(model)
        self._layers = naming.locate_quantized(checkpoint, fmt)
        raise_first_fault(find_stray_tensors(model, naming, checkpoint, fmt, self._layers))
        self._source_keys = naming.source_keys(key for key in checkpoint.entries if key.endswith((".weight", ".bias")))
        self._log_notes()
        embedding_and_head = (token_embedding(model), output_head(model))
        self._vocabulary_layers = {name for name, module in model.named_modules() if module in embedding_and_head}
        self._tied = self._settle_tie(model, naming)
        self._remove_layers(model)
        self._hide_quantized_keys(model)

    def fill(self, model: Any, dtype: torch.dtype, device: torch.device | str | None, kernel: str | None) -> None:
        """Load the quantized layers into the model. With no `device`, each goes where its placeholder is."""
        replacements = {}
        for name in self._layers:
            module: Any = model.get_submodule(name)
            if type(module) is not _Placeholder:
                self._load_dequantized(name, module, dtype, device or model.device)
                continue
            layer_device = device or module.reserved.device
            module.reserved = None  # This frees the room for the real weight.
            packed = self._load_packed(name, module.original, dtype, layer_device, kernel)
            replacements[name] = packed.train(model.training)
        replace_modules(model, replacements, self._tied)

    def _log_notes(self) -> None:
        """Log what a user should know about this checkpoint."""
        if not self._layers:
            logger.warning(NONE_QUANTIZED)
        for note in self._fmt.config.notes:
            logger.info(note)

    def _settle_tie(self, model: Any, naming: Naming) -> tuple[str, str] | None:
        """Take a tie that involves a quantized layer away from transformers.

        If the head is to share the quantized embedding's weight, this returns the names of the two.
        """
        names = {module: name for name, module in model.named_modules()}
        embedding = names.get(token_embedding(model))
        head = names.get(output_head(model))
        if not embedding or not head:
            return None
        if embedding not in self._layers and head not in self._layers:
            return None
        head_weight = f"{head}.weight"
        if model.all_tied_weights_keys.get(head_weight) != f"{embedding}.weight":
            return None
        forget_tie(model, head)
        has_dense_head = naming.parameter_name(self._source_keys.get(head_weight, "")) == head_weight
        has_own_head = head in self._layers or has_dense_head  # A head in the file outranks the tie in the config.
        if not stays_tied((embedding, head), {*self._layers, head}, is_one_matrix=not has_own_head):
            untie_config(model.config)
            return None
        self._layers[head] = self._layers[embedding]
        return embedding, head

    def _remove_layers(self, model: Any) -> None:
        """Take the quantized layers' weights out of the model, so that transformers does not look for them."""
        for name, layer in self._layers.items():
            module = model.get_submodule(name)
            if can_pack(module):
                size = sum(self._checkpoint.entries[key].nbytes for key in layer.keys(self._checkpoint, self._fmt))
                model.set_submodule(name, _Placeholder(module, size))
            else:
                # A module such as a router stays, and transformers loads all of it but the weight.
                module.__dict__["weight"] = module._parameters.pop("weight")

    def _hide_quantized_keys(self, model: Any) -> None:
        """Keep transformers from reporting the quantized layers' tensors, or a format's unused ones, as unexpected."""
        patterns = set(model._keys_to_ignore_on_load_unexpected or ())
        for name, layer in self._layers.items():
            for module_name in (name, layer.name):
                # Layers that differ only in a number share a pattern, since transformers tries each on every key.
                any_number = re.sub(r"\d+", r"\\d+", re.escape(module_name))
                patterns.add(rf"(^|\.){any_number}\.")
        unused_suffixes = [*CACHE_SCALES, *(f".{name}" for name in self._fmt.unused_names)]
        patterns.update(f"{re.escape(suffix)}$" for suffix in unused_suffixes)
        model._keys_to_ignore_on_load_unexpected = patterns

    def _load_packed(
        self, name: str, original: Any, dtype: torch.dtype, device: torch.device | str, kernel: str | None
    ) -> PackedModule:
        """Read a layer's weights and biases, and return the packed module that replaces `original`."""
        layer = self._layers[name]
        weights = layer.decode(self._checkpoint, self._fmt, device)
        if name not in self._vocabulary_layers:  # The head and the embedding keep 16-bit inputs.
            weights = [
                weight.with_activations(self._activations) if isinstance(weight, QuantWeight) else weight
                for weight in weights
            ]
        with with_layer_name(layer.name):
            check_shapes(original, [weight.shape for weight in weights])
            biases = read_biases(original, name, layer, self._checkpoint, self._naming)
            return packed_replacement(original, weights, biases, dtype, kernel)

    def _load_dequantized(self, name: str, module: nn.Module, dtype: torch.dtype, device: torch.device | str) -> None:
        """Dequantize a layer into the `weight` of a module that has no packed replacement."""
        layer = self._layers[name]
        (weight,) = layer.decode(self._checkpoint, self._fmt, device)
        with with_layer_name(layer.name):
            check_shapes(module, [weight.shape])
            read_biases(module, name, layer, self._checkpoint, self._naming, on_meta_device=True)  # to check them
        module.weight = nn.Parameter(weight.dequantize(dtype) if isinstance(weight, QuantWeight) else weight)
