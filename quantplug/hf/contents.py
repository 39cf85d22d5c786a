"""What a checkpoint is to hold, before its format is known. Large tensors are made only when they are written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor

from quantplug import formats
from quantplug.checkpoint.stored_layer import StoredLayer, dense_modules
from quantplug.layers.parts import Weight
from quantplug.module_names import DOWN, EXPERT_PROJECTIONS, PROJECTIONS, experts_module
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight


@dataclass(frozen=True)
class PlannedLayer:
    """A quantized layer to write."""

    stored: StoredLayer
    outlines: Sequence[Weight]  # These have the weights' schemes, shapes and groups, but need not have their values.
    make_weights: Callable[[], Sequence[Weight]]
    biases: Sequence[Tensor] = ()  # Experts may have one for each matrix.
    module_name: str = ""  # This is the model's name for it, unless the model lacks it.

    @property
    def scheme(self) -> Scheme:
        """Return the scheme of the layer's first quantized matrix. A recipe gives all of them the same."""
        return next(outline.scheme for outline in self.outlines if isinstance(outline, QuantWeight))


@dataclass(frozen=True)
class PlannedTensors:
    """Dense tensors to write, which are read or computed together."""

    outlines: Mapping[str, Tensor]  # These have the tensors' shapes and dtypes, by key.
    make_tensors: Callable[[], Mapping[str, Tensor]]


@dataclass
class Contents:
    """Everything in a checkpoint but its small files. All names are the checkpoint's."""

    model_config: dict[str, Any]
    # If transformers has the model, these are its config, and the class whose names `PlannedLayer.module_name` has.
    config: Any = None
    model_class: Any = None
    layers: list[PlannedLayer] = field(default_factory=list)
    tensors: list[PlannedTensors] = field(default_factory=list)
    # These are the source's static scales for activations and the KV cache, and the format that gives them a meaning.
    scales: dict[str, Tensor] = field(default_factory=dict)
    source_format: formats.Format | None = None
    is_converted: bool = False  # What the source had quantized still holds its codes.

    def outlines(self, format: str) -> dict[str, QuantWeight]:
        """Return each quantized matrix as the format describes it, by name. Raise if it cannot hold a layer."""
        by_layer = (layer.stored.outlines(format, layer.outlines) for layer in self.layers)
        return {name: outline for outlines in by_layer for name, outline in outlines.items()}

    def dense_names(self) -> list[str]:
        """Return the modules that stay dense, and that a reader could take for quantized."""
        names = dense_modules(self._dense_shapes())
        names += [f"{layer}.0.{leaf}" for layer in self._dense_stacks() for leaf in EXPERT_PROJECTIONS[0]]  # for vLLM
        for layer in self.layers:
            matrices = zip(layer.stored.matrix_names, layer.outlines, strict=True)
            names += [name for name, outline in matrices if isinstance(outline, Tensor)]
        return names

    def _dense_shapes(self) -> dict[str, Size]:
        return {key: tensor.shape for each in self.tensors for key, tensor in each.outlines.items()}

    def _dense_stacks(self) -> list[str]:
        """Return the layers whose dense experts share tensors."""
        stacks = (key.removesuffix(".weight") for key, shape in self._dense_shapes().items() if len(shape) == 3)
        places = (stack.rpartition(".") for stack in stacks)
        return [experts_module(parent) for parent, _, leaf in places if PROJECTIONS.get(leaf) == DOWN]
