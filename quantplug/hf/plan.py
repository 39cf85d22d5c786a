"""Plan a checkpoint from its source: which layers take a recipe, which keep their codes, and what is only copied."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from quantplug.checkpoint.reader import WEIGHTS_KEY
from quantplug.checkpoint.stored_layer import StoredLayer, outline_of
from quantplug.checkpoint.targets import Targets
from quantplug.errors import CheckpointError, OptionError, with_layer_name
from quantplug.hf.configs import sanitize_config
from quantplug.hf.contents import Contents, PlannedLayer, PlannedTensors
from quantplug.hf.experts import fused_parameters, is_experts, join_fused
from quantplug.hf.modules import choose_recipes, tied_pair
from quantplug.hf.replace import warn_stays_dense
from quantplug.hf.request import Request
from quantplug.hf.source import Source
from quantplug.hf.source_layers import SourceLayer, name_in_block
from quantplug.hf.spelling import Spelling
from quantplug.hf.ties import stays_tied, untie_config
from quantplug.layers.parts import Weight
from quantplug.module_names import EXPERT_BIASES
from quantplug.progress import track
from quantplug.quantizers import Recipe, quantize_alike, random_weight
from quantplug.weight import QuantWeight

_ALL_WIDTHS = tuple(range(1, 9))


class Planner:
    """The contents of a result, as they are gathered from one source. Every tensor of the source is accounted for."""

    def __init__(self, source: Source, device: torch.device | str = "cpu", widths: Sequence[int] = _ALL_WIDTHS) -> None:
        """Layers are decoded and quantized on `device`. An `auto` recipe chooses among `widths`."""
        self._source = source
        self._device = device
        self._widths = widths
        self._taken_keys = set(source.scale_keys)
        self._contents = Contents(
            _result_config(source.model_config),
            source.config if source.has_model else None,
            type(source.empty_model) if source.has_model else None,
            scales={key: source.checkpoint.read(key) for key in source.scale_keys},
            source_format=source.format,
        )

    def plan_converting(self) -> Contents:
        """Plan a checkpoint with the same weights as the source."""
        for name, layer in track(list(self._source.layers.items()), "Reading layers"):
            self._keep(layer, name)
        self._add_other_parts([], decodes=False)
        self._contents.is_converted = True
        return self._copy(self._source.checkpoint.entries)

    def plan_quantizing(self, recipe: Recipe, skip: Sequence[str]) -> Contents:
        """Plan a checkpoint whose layers take the recipe. The others are dense, even if the source has them quantized.

        An `auto` recipe quantizes every layer here, to find its width.
        """
        source = self._source
        recipes = self._choose_recipes(recipe, skip)
        layers = dict(source.layers)
        tied = tied_pair(source.empty_model) if source.has_model else None
        if tied and not recipes.keys().isdisjoint(tied):
            self._settle_tie(tied, recipes, layers, wants_head=recipe.head)
        if unplaced := [name for name in recipes if name not in layers]:
            raise CheckpointError(f"{unplaced[0]} is stored in a layout of its own, so it must stay dense; skip it")

        names = [*recipes, *(name for name in layers if name not in recipes)]
        for name in track(names, "Choosing widths") if recipe.least_decibels else names:
            if not (name in recipes and self._quantize(layers[name], recipes[name], name)):
                self._leave_dense(layers[name], name)
        self._add_other_parts([Request(recipe, skip, layers=recipes)], decodes=True)
        return self._copy(source.checkpoint.entries)

    def plan_left_out_parts(self, requests: Sequence[Request]) -> Contents:
        """Plan only what the model has no place for. `requests` are the recipes that the loaded model has taken."""
        layers = self._source.layers
        is_requantized = any(layers[name].is_quantized for each in requests for name in each.layers if name in layers)
        self._add_other_parts(requests, decodes=is_requantized)
        self._contents.is_converted = not is_requantized
        return self._copy(self._source.left_out_keys)

    def _choose_recipes(self, recipe: Recipe, skip: Sequence[str]) -> dict[str, Recipe]:
        """Return the recipe of each layer of the model that takes one. A drafter has no such layers."""
        source = self._source
        if not source.is_drafter:
            return choose_recipes(source.empty_model, recipe, skip, source.drafter_layers)
        if recipe.head or recipe.embeddings:
            raise OptionError("vLLM may give a drafter its target's head and embedding; drop +head and +embeddings")
        Targets(tuple(skip)).check_skip(source.drafter_layers)
        return {}

    def _settle_tie(
        self, tied: tuple[str, str], recipes: dict[str, Recipe], layers: dict[str, SourceLayer], wants_head: bool
    ) -> None:
        """Change `recipes` and `layers` so that the head is either not stored at all, or stored apart and untied."""
        embedding, head = tied
        layers |= {name: layer for name in tied if (layer := self._source.find_layer(name))}
        stored = [layers[name] for name in tied if name in layers]
        # Where a file has two matrices that differ, transformers does not tie them either.
        is_one_matrix = len(stored) < 2 or torch.equal(*(self._matrices(layer)[0] for layer in stored))
        if not (is_one_matrix or wants_head):
            recipes.pop(head, None)  # It was chosen only because the config says that it is tied.
        for name, stored_name in self._spelling.stored_names(tied).items():
            if name not in layers:
                layers[name] = replace(stored[0], target=StoredLayer(stored_name), keys=[])
        if stays_tied(tied, recipes, is_one_matrix):
            del recipes[head]
            self._taken_keys.update(layers.pop(head).keys)
        elif f"{head}.bias" in self._source.empty_model.all_tied_weights_keys:
            raise CheckpointError(f"{head} has a tied bias too, so it cannot be untied from {embedding}; drop +head")
        else:
            untie_config(self._contents.model_config)

    def _add_other_parts(self, requests: Sequence[Request], decodes: bool) -> None:
        """Plan the layers outside the model. With `decodes`, quantized ones that take no recipe become dense."""
        leave = self._leave_dense if decodes else self._keep
        for name, layer in self._source.drafter_layers.items():
            recipe = next((each.recipe for each in requests if self._reaches(each, name)), None)
            if not (recipe and self._quantize(layer, recipe)):
                leave(layer)
        for layer in self._source.other_layers:
            leave(layer)

    def _reaches(self, request: Request, name: str) -> bool:
        """Return whether a drafter's layer takes a recipe. In an MTP block it does if its like in the model did."""
        if not Targets(tuple(request.skip)).includes(name):
            return False
        layers = self._source.layers
        twins = (layers[twin].target.name for twin in request.layers if twin in layers)
        return self._source.is_drafter or name_in_block(name) in map(name_in_block, twins)

    def _quantize(self, layer: SourceLayer, recipe: Recipe, module_name: str = "") -> bool:
        """Plan to quantize a layer. If an `auto` recipe finds no width for it, warn and return False."""
        if recipe.least_decibels is not None:
            weights = self._round(layer, recipe)
            if weights is None:
                warn_stays_dense(module_name or layer.target.name, recipe)
                return False
            recipe = replace(recipe, scheme=replace(recipe.scheme, bits=weights[0].scheme.bits), least_decibels=None)
        meta = torch.device("meta")
        with with_layer_name(module_name or layer.target.name):
            outlines = [
                random_weight(recipe.scheme, rows, columns, torch.float16, meta) for rows, columns in layer.shapes
            ]
        make_weights: Any = partial(self._round, layer, recipe)  # With a fixed width, it never gives None.
        planned = PlannedLayer(layer.target, outlines, make_weights, layer.read_biases(), module_name)
        self._contents.layers.append(planned)
        self._taken_keys.update(layer.keys)
        return True

    def _keep(self, layer: SourceLayer, module_name: str = "") -> None:
        """Plan to write a layer as the source has it. A quantized one is decoded here, and again when it is written."""
        if not layer.is_quantized:
            return

        def decode() -> list[Weight]:
            weights = layer.read_weights(self._device)
            return [weight.with_plainest_zeros() if isinstance(weight, QuantWeight) else weight for weight in weights]

        outlines = list(map(outline_of, decode()))
        self._contents.layers.append(PlannedLayer(layer.target, outlines, decode, layer.read_biases(), module_name))
        self._taken_keys.update(layer.keys)

    def _leave_dense(self, layer: SourceLayer, module_name: str = "") -> None:
        """Plan to write a layer dense. One that the source has dense, under keys of its own, needs only be copied."""
        if layer.keys and not layer.is_quantized:
            return
        biases = layer.read_biases()
        module = self._source.naming.module(module_name) if module_name else None

        def dense_tensors(matrices: Sequence[Tensor]) -> dict[str, Tensor]:
            if module is None or not is_experts(module):
                return layer.target.dense_tensors(matrices, biases)
            parameters = fused_parameters(module, matrices)
            if biases:
                parameters |= zip(EXPERT_BIASES, join_fused(module, biases), strict=True)
            return self._spelling.stored_tensors({f"{module_name}.{leaf}": each for leaf, each in parameters.items()})

        outlines = dense_tensors(
            [torch.empty(shape, dtype=self._source.dtype, device="meta") for shape in layer.shapes]
        )
        self._contents.tensors.append(PlannedTensors(outlines, lambda: dense_tensors(self._matrices(layer))))
        self._taken_keys.update(layer.keys)

    def _copy(self, keys: Iterable[str]) -> Contents:
        """Plan to copy those of the keys that no layer has taken, and return the finished contents."""
        checkpoint = self._source.checkpoint

        def read(key: str) -> dict[str, Tensor]:
            return {key: checkpoint.read(key)}

        for key in keys:
            if key not in self._taken_keys:
                outline = checkpoint.entries[key].on_meta_device()
                self._contents.tensors.append(PlannedTensors({key: outline}, partial(read, key)))
        return self._contents

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._source.empty_model, self._source.checkpoint.entries)

    def _matrices(self, layer: SourceLayer) -> list[Tensor]:
        return layer.read_matrices(self._source.dtype, self._device)

    def _round(self, layer: SourceLayer, recipe: Recipe) -> list[QuantWeight] | None:
        """Read a layer and quantize it. Return None if an `auto` recipe finds no width."""
        matrices = self._matrices(layer)
        with with_layer_name(layer.target.name):
            return quantize_alike(matrices, recipe, self._widths)


def _result_config(model_config: dict[str, Any]) -> dict[str, Any]:
    """Return the model's config without the source's weight file, and without float64, which no kernel takes."""
    config = sanitize_config(model_config)
    config.pop(WEIGHTS_KEY, None)
    for key in ("dtype", "torch_dtype"):
        if config.get(key) == "float64":
            config[key] = "float32"
    return config
