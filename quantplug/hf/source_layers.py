"""Find a checkpoint's layers, and read each as a list of matrices, however it is stored."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantplug.checkpoint.index import keys_by_module
from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import StoredLayer, stored_layers
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format
from quantplug.formats.experts import is_stack, split_key
from quantplug.hf.experts import has_biases, is_experts, split_by_projection, split_fused, weight_names
from quantplug.hf.modules import check_shapes, matrices_of
from quantplug.hf.naming import Naming
from quantplug.layers.parts import Weight
from quantplug.module_names import EXPERT_BIASES, EXPERT_MATRIX, MTP, experts_module
from quantplug.weight import QuantWeight

_IN_BLOCK = re.compile(r"(?P<block>(?P<blocks>.*?)\.[0-9]+\.)(?P<tail>.+)")
_DRAFTER_PROJECTION = re.compile(r"\.(self_attn|mlp)\.(.+\.)?\w+_proj$")


@dataclass(frozen=True)
class SourceLayer:
    """A linear layer, an embedding or a layer's experts in a checkpoint. Its matrices are in `matrices_of`'s order."""

    target: StoredLayer  # This says where, and in what arrangement, a result stores it when quantized.
    keys: list[str]  # These hold its weights, and the biases of experts.
    shapes: list[tuple[int, ...]]
    is_quantized: bool
    read_weights: Callable[[torch.device | str], Sequence[Weight]]
    read_biases: Callable[[], Sequence[Tensor]] = tuple  # Only the biases of experts count as part of a layer.

    def read_matrices(self, dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
        """Read the dense matrices. Quantized ones are decoded to `dtype`, and others keep the dtype that they have."""
        weights = self.read_weights(device)
        return [weight.dequantize(dtype) if isinstance(weight, QuantWeight) else weight for weight in weights]


def name_in_block(name: str) -> str | None:
    """Return the part of a module's name after its block's number, such as `mlp.up_proj`, or None if it has none."""
    match = _IN_BLOCK.fullmatch(name)
    return match["tail"] if match else None


class LayerFinder:
    """The layers of one checkpoint, which is dense if it has no format."""

    def __init__(self, checkpoint: Checkpoint, fmt: Format | None) -> None:
        self._checkpoint = checkpoint
        self._fmt = fmt

    def model_layers(self, naming: Naming, quantized: Mapping[str, StoredLayer]) -> dict[str, SourceLayer]:
        """Return the model's layers by name. One that transformers splits or reorders as it loads is left out."""
        stacks = naming.locate_dense_stacks(self._checkpoint.entries)
        layers = {}
        for name, layer in (naming.locate(self._checkpoint.entries) | dict(quantized)).items():
            is_only_tied = not layer.keys(self._checkpoint, self._fmt)
            if name in quantized or not (name in stacks or is_only_tied):
                layers[name] = self._stored_layer(layer, name in quantized, naming, name)
        for name in stacks.keys() - layers.keys():
            layers[name] = self._dense_stacks({key: key for key in stacks[name]}, naming, name)
        return layers

    def dense_layer(self, naming: Naming, name: str) -> SourceLayer | None:
        """Return the dense weight of any of the model's modules as a layer, or None if the checkpoint lacks it."""
        for key in self._checkpoint.entries:
            if naming.parameter_name(key) == f"{name}.weight":
                return self._stored_layer(StoredLayer(key.removesuffix(".weight")), is_quantized=False)
        return None

    def mtp_layers(
        self, naming: Naming, model_layers: Mapping[str, SourceLayer], keys: Iterable[str]
    ) -> dict[str, SourceLayer]:
        """Return the layers of multi-token prediction among `keys`, by their stored names.

        transformers has no class for them. But an MTP block is built like the model's blocks, so each layer has a twin
        of the same name there, which tells what it is. Layers with no twin, such as `eh_proj`, are left out.
        """
        twins = {name_in_block(layer.target.name): name for name, layer in model_layers.items()}
        twins.pop(None, None)
        found: defaultdict[str, dict[str, Mapping[str, str]]] = defaultdict(dict)
        for module, module_keys in keys_by_module(keys, self._fmt).items():
            name = module if name_in_block(module) in twins else self._experts_of(module, module_keys.values())
            found[name][module] = module_keys

        layers = {}
        for name, modules in found.items():
            place = _IN_BLOCK.fullmatch(name)
            if place is None or place["tail"] not in twins:
                continue
            twin = twins[place["tail"]]
            twin_block = model_layers[twin].target.name.removesuffix(place["tail"])
            is_numbered_on = twin_block.startswith(f"{place['blocks']}.")
            if not (is_numbered_on or MTP.search(place["blocks"])):  # It is a tower's.
                continue
            if is_experts(naming.module(twin)):
                layers[name] = self._mtp_experts(name, modules, naming, twin, (place["block"], twin_block))
            else:
                layers[name] = self._stored_layer(StoredLayer(name), name in self._quantized)
        return layers

    def projections(self) -> dict[str, SourceLayer]:
        """Return the linear layers of each attention and MLP, going by their names alone."""
        modules = filter(_DRAFTER_PROJECTION.search, keys_by_module(self._checkpoint.entries, self._fmt))
        layers = {name: self._stored_layer(StoredLayer(name), name in self._quantized) for name in modules}
        return {name: layer for name, layer in layers.items() if len(layer.shapes[0]) == 2}

    def quantized_layers(self) -> list[SourceLayer]:
        """Return every quantized layer, as far as the tensors alone describe it."""
        return [self._stored_layer(layer, is_quantized=True) for layer in self._quantized.values()]

    @cached_property
    def _quantized(self) -> dict[str, StoredLayer]:
        layers = stored_layers(self._checkpoint, self._fmt) if self._fmt else []
        return {experts_module(layer.name) if layer.stacks else layer.name: layer for layer in layers}

    def _experts_of(self, module: str, keys: Iterable[str]) -> str:
        """Return the name of the layer of experts to which a stored module belongs, or else the module's name."""
        if matrix := EXPERT_MATRIX.fullmatch(module):
            return matrix["layer"]
        is_a_stack = is_stack(module, (len(self._checkpoint.entries[key].shape) for key in keys))
        return experts_module(module.rpartition(".")[0]) if is_a_stack else module

    def _mtp_experts(
        self, name: str, modules: Mapping[str, Mapping[str, str]], naming: Naming, twin: str, blocks: tuple[str, str]
    ) -> SourceLayer:
        """Return an MTP block's experts. `blocks` has the prefixes of its block and of its twin's."""
        if name in self._quantized:
            return self._stored_layer(naming.with_layout_of(twin, self._quantized[name]), True, naming, twin)
        if all(map(EXPERT_MATRIX.fullmatch, modules)):
            layer = naming.expert_modules(twin, name, "0", modules)
            return self._stored_layer(layer, any(module in self._quantized for module in modules), naming, twin)
        keys = [key for module_keys in modules.values() for key in module_keys.values()]
        return self._dense_stacks({key.replace(*blocks, 1): key for key in keys}, naming, twin)

    def _stored_layer(
        self, layer: StoredLayer, is_quantized: bool, naming: Naming | None = None, name: str = ""
    ) -> SourceLayer:
        """Return a layer that can be decoded without transformers. `name` is the model's module like it, if any."""
        checkpoint = self._checkpoint
        keys = layer.keys(checkpoint, self._fmt)
        if naming is None:
            return self._layer_without_module(layer, keys, is_quantized)
        module = naming.module(name)

        def read_weights(device: torch.device | str) -> Sequence[Weight]:
            weights = layer.decode(checkpoint, self._fmt, device)
            with with_layer_name(layer.name):
                check_shapes(module, [weight.shape for weight in weights])
            return weights

        # A bias that the module lacks is zero, as in AutoGPTQ's files, and is dropped.
        if layer.experts or getattr(module, "bias", None) is None:
            keys += layer.bias_keys(checkpoint).values()
        parent = experts_module(layer.name) if layer.stacks else layer.name
        read_biases = partial(layer.read_biases, checkpoint, checkpoint.read) if has_biases(module) else tuple
        return SourceLayer(
            naming.layout(module, parent), keys, _shapes(module), is_quantized, read_weights, read_biases
        )

    def _layer_without_module(self, layer: StoredLayer, keys: list[str], is_quantized: bool) -> SourceLayer:
        """Return a layer of which only the tensors are known."""
        checkpoint = self._checkpoint
        if is_quantized and self._fmt:
            shapes = layer.matrix_shapes(checkpoint, self._fmt, layer.read_outlines(checkpoint, self._fmt))
        elif f"{layer.name}.weight" in keys:
            shapes = [checkpoint.entries[f"{layer.name}.weight"].shape]
        else:
            raise CheckpointError(f"{layer.name}.weight is missing")
        read_weights = partial(layer.decode, checkpoint, self._fmt)
        if not layer.has_biases:
            return SourceLayer(layer, keys, shapes, is_quantized, read_weights)
        keys += layer.bias_keys(checkpoint).values()
        read_biases = partial(layer.read_biases, checkpoint, checkpoint.read)
        return SourceLayer(layer, keys, shapes, is_quantized, read_weights, read_biases)

    def _dense_stacks(self, keys: Mapping[str, str], naming: Naming, name: str) -> SourceLayer:
        """Return dense experts that share tensors, which transformers converts to the layout of the module `name`.

        `keys` maps each key, as it would be spelt for that module, to the key in the checkpoint.
        """
        module = naming.module(name)

        def read(leaves: Sequence[str], device: torch.device | str = "cpu") -> list[Tensor]:
            parameters = [f"{name}.{leaf}" for leaf in leaves]
            wanted = {key: stored for key, stored in keys.items() if naming.parameter_name(key) in parameters}
            converted = naming.convert({key: self._checkpoint.read(stored) for key, stored in wanted.items()})
            if missing := [each for each in parameters if each not in converted]:
                raise CheckpointError(f"{parent}.{missing[0].rpartition('.')[2]} is missing")
            return [converted[each].to(device) for each in parameters]

        def read_weights(device: torch.device | str) -> list[Tensor]:
            matrices = split_fused(module, *read(weight_names(module), device))
            with with_layer_name(parent):
                check_shapes(module, [matrix.shape for matrix in matrices])
            return matrices

        def read_biases() -> list[Tensor]:
            return split_by_projection(module, *read(EXPERT_BIASES)) if has_biases(module) else []

        stack, _ = split_key(None, next(iter(keys.values())))
        parent = experts_module(stack.rpartition(".")[0])
        target = naming.layout(module, parent)
        return SourceLayer(target, list(keys.values()), _shapes(module), False, read_weights, read_biases)


def _shapes(module: Any) -> list[tuple[int, ...]]:
    return [tuple(matrix.shape) for matrix in matrices_of(module)]
