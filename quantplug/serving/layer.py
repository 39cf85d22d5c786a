"""How a weight gets into one of our layers, on the first load and on every reload. For linear layers and experts alike.

vLLM's own slicing cannot cut a group or a packed word, so a layer takes whole weights and cuts them itself:

1. While the model's `load_weights` runs, the layer's parameters are empty placeholders.
2. Their `weight_loader`s pass each whole weight to `LayerLoader.receive`, which keeps this rank's slice.
3. Once all slices are there, they are prepared for a kernel: at once, and not in `process_weights_after_loading`. A
   reload writes the result over the old tensors, so captured CUDA graphs stay valid.
4. When `load_weights` returns, the prepared tensors take the place of the placeholders.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.layers.parts import Part, Weight
from quantplug.quantizers import random_weight
from quantplug.scheme import ZeroPoint, is_code_dtype
from quantplug.serving import internals
from quantplug.serving.state import ModelState
from quantplug.serving.tracking import TrackedWeight

logger = logging.getLogger(__name__)

Shard = TypeVar("Shard", bound=Hashable)  # says which of a layer's modules a weight is, such as "q" of q, k and v


class LayerLoader(ABC, Generic[Shard]):
    """Fills one of vLLM's layers, which holds it as `layer.quantplug`. It also keeps the `parts` that a call needs."""

    def __init__(self, layer: Any, state: ModelState, name: str, dtype: torch.dtype) -> None:
        self.layer = layer
        self.state = state
        self.name = name
        self.dtype = dtype
        self.device = torch.get_default_device()
        self.parts: tuple[Part, ...] = ()  # empty until the first load is complete
        self.is_fresh = False  # whether it was filled since the last load ended
        self.stored_modules: set[str] = set()  # the checkpoint's quantized modules that it has received
        self.placeholders: dict[str, nn.Parameter] = {}
        self._prepared = nn.Module()  # holds the tensors of `parts`
        self._slices: dict[Any, Weight] = {}
        internals.exempt_from_layerwise_reload(layer)

    def add_placeholder(self, name: str, weight_loader: Callable[..., Any], data: Tensor | None = None) -> Any:
        """Give the layer a parameter that it has only while it loads. By default that is empty."""
        placeholder: Any = nn.Parameter(torch.empty(0, dtype=self.dtype) if data is None else data, requires_grad=False)
        placeholder.weight_loader = weight_loader
        self.placeholders[name] = placeholder
        self.layer.register_parameter(name, placeholder)
        return placeholder

    def after_model_is_built(self) -> None:
        """Forbid transfers that would bypass this loader. That must wait until the model's constructor has returned."""
        internals.refuse_load_plans(self.layer)

    def show_placeholders(self) -> None:
        """Make the placeholders the layer's parameters, for a call of the model's `load_weights`."""
        self._swap(dict(self._prepared.named_parameters()), self.placeholders)

    def show_prepared(self) -> None:
        """Make the prepared tensors the layer's parameters, if there are any yet.

        A placeholder must not stay: model classes take a layer with a 16-bit `weight` for a dense one.
        """
        if self.parts:
            self._swap(self.placeholders, dict(self._prepared.named_parameters()))

    def receive(self, weight: Weight, shard: Shard) -> None:
        """Keep this rank's slice of a whole module's weight, and prepare the layer if that completes it."""
        with with_layer_name(self.module_name(shard)):
            if isinstance(weight, TrackedWeight):
                self.stored_modules.update(module.name for module in weight.modules)
                self._keep_stored(weight, shard)
            elif isinstance(weight, Tensor) and is_code_dtype(weight.dtype):
                raise CheckpointError(f"the weight is {weight.dtype}, but the model's config says that it is dense")
            else:
                self._keep_slice(weight, shard)
        if self.state.in_engine and self._is_complete():
            self.prepare()

    def prepare(self) -> None:
        """Prepare the slices for a kernel, and keep the result. A failure leaves the layer as it was."""
        if missing := self._missing():
            raise CheckpointError(missing)
        staged = nn.Module()
        parts = self._prepare_parts(staged)
        self._slices = {}
        if self.parts:
            self._overwrite(staged, parts)
        else:
            self._offload(staged)
            self._prepared = staged
            self.parts = parts
        self.is_fresh = True

    def end_load(self, is_required: bool) -> None:
        """Raise if the load that has ended brought only some of the layer, or none of a layer that `is_required`."""
        is_incomplete = bool(self._slices) or (is_required and not self.is_fresh)
        missing = self._missing()
        self.abandon_load()
        if is_incomplete:
            raise CheckpointError(missing)

    def abandon_load(self) -> None:
        """Forget the slices of an unfinished load, so that they cannot mix with those of the next."""
        self._slices = {}
        self.is_fresh = False

    def describe(self) -> str:
        """Return all that a compiled graph assumes of the layer: its schemes, its kernels and its tensors' shapes."""
        return _describe(self._prepared, self.parts)

    @abstractmethod
    def module_name(self, shard: Shard) -> str:
        """Return the name of the checkpoint's module that a shard stands for."""

    @abstractmethod
    def fill_with_dummies(self) -> None:
        """Prepare the layer from random weights, for `--load-format dummy`."""

    @abstractmethod
    def _keep_slice(self, weight: Weight, shard: Shard) -> None:
        """Put this rank's slice of a whole weight in `_slices`, with the options applied. Refuse a wrong shape."""

    @abstractmethod
    def _missing(self) -> str | None:
        """Return a message that names the first weight that has not arrived, or None if all have."""

    @abstractmethod
    def _prepare_parts(self, staged: nn.Module) -> tuple[Part, ...]:
        """Prepare `_slices` for their kernels, and register the resulting tensors on `staged`."""

    def _is_complete(self) -> bool:
        """Return whether all weights have arrived. It is asked after each."""
        return self._missing() is None

    def _keep_stored(self, weight: TrackedWeight, shard: Shard) -> None:
        """Decode a quantized module, and keep this rank's slice of it."""
        self._keep_slice(weight.resolve(self.device), shard)

    def _dummy(self, module: str, rows: int, columns: int) -> Weight:
        """Return a random weight in the form that a real one would arrive in, so that one can be loaded over it."""
        settings = self.state.format.config.settings_for(module) if self.state.format else None
        if settings is None:
            return torch.randn(rows, columns, dtype=self.dtype, device=self.device) / columns**0.5
        scale_dtype = self.dtype if settings.scheme.zero_point is ZeroPoint.FLOAT else torch.float16
        grouping = {"act_order": bool(settings.act_order), "down_columns": settings.down_columns}
        return random_weight(settings.scheme, rows, columns, scale_dtype, self.device, **grouping)

    def _swap(self, old: dict[str, nn.Parameter], new: dict[str, nn.Parameter]) -> None:
        """Take the `old` parameters off the layer, and register the `new` ones."""
        for name in old:
            if hasattr(self.layer, name):
                delattr(self.layer, name)
        for name, parameter in new.items():
            self.layer.register_parameter(name, parameter)

    def _offload(self, staged: nn.Module) -> None:
        """Move the prepared tensors to the host, if vLLM chose this layer for `--cpu-offload-gb`."""
        if not any(map(internals.is_offloaded, self.placeholders.values())):
            return
        total = internals.offload(staged, self.name)
        if total is not None:
            logger.info("Up to %s, vLLM has offloaded %.1f MiB", self.name, total / 2**20)

    def _overwrite(self, staged: nn.Module, parts: tuple[Part, ...]) -> None:
        """Copy newly prepared tensors over the old ones, which they must match in all but their values."""
        new = _describe(staged, parts)
        if new != self.describe():
            raise CheckpointError(
                f"{self.name}: the new weights differ from the old in scheme, dtype or packed size, and compiled "
                f"graphs depend on those; restart the engine on them. Old: {self.describe()}. New: {new}"
            )
        overwrite_parameters(self._prepared, staged)


def loader_of(layer: nn.Module) -> LayerLoader[Any] | None:
    """Return a layer's loader, or None if quantplug does not serve the layer."""
    return vars(layer).get("quantplug")


def layer_loaders(model: nn.Module) -> Iterator[LayerLoader[Any]]:
    """Yield the loader of each layer that quantplug serves in the model. A layer that its class dropped has none."""
    for layer in model.modules():
        if loader := loader_of(layer):
            yield loader


@torch.inference_mode()
def overwrite_parameters(old: nn.Module, new: nn.Module) -> None:
    """Copy the parameters of `new` into those of `old`, and wait until that is done.

    The wait is needed because our kernels read their weights before they wait for earlier work on the stream.
    """
    for name, parameter in old.named_parameters():
        parameter.data.copy_(new.get_parameter(name))
    device = next(old.parameters()).device
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _describe(host: nn.Module, parts: tuple[Part, ...]) -> str:
    return repr((parts, [tuple(parameter.shape) for parameter in host.parameters()]))
