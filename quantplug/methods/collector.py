"""Loads first and converts after: collects each unfused module's tensors whole, then decodes them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from quantplug.errors import blaming
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.dummy import dummy_weight
from quantplug.methods.quirks import model_config
from quantplug.parts import Weight
from quantplug.weight import FP8

Shard = TypeVar("Shard", bound=Hashable)  # says which of a layer's modules a tensor belongs to


class Collector(ABC, Generic[Shard]):
    """One a layer. `slots` counts the modules that the layer is made of."""

    def __init__(self, config: QuantplugConfig, prefix: str, dtype: torch.dtype, slots: int) -> None:
        self.config, self.prefix, self.dtype, self._slot_count = config, prefix, dtype, slots
        self._waiting: dict[Shard, dict[str, Tensor]] = {}
        self._announced: dict[Hashable, set[str]] = {}
        self._complete: set[Hashable] = set()
        self._reload: object = None
        self._model = model_config()  # a reload writes its path there
        self.has_received = False

    @property
    def wants_dummies(self) -> bool:
        engine = get_current_vllm_config_or_none()
        return bool(engine and engine.load_config.load_format == "dummy" and not self.has_received)

    def receive(self, layer: Any, name: str, tensor: Tensor, shard: Shard, device: torch.device) -> None:
        self.has_received = True
        if _is_dense(name, tensor):
            with blaming(self._label(shard)):
                self._place(layer, tensor, shard, device)
            return
        tensors = self._waiting.setdefault(shard, {})
        tensors[name] = tensor.detach().to("cpu", copy=True)  # some loaders reuse their buffers
        if self.config.format.is_complete(tensors):
            self._decode(layer, shard, device)

    def announce(self, name: str, tensor: Tensor, shard: Shard, reload: object) -> int:
        """Notes a tensor that a reload will bring. Counts 1 for its first, and 1 for the one that completes it."""
        if begins := reload is not self._reload:
            self._announced, self._complete, self._reload = {}, set(), reload
            if self._model is not None:
                self.config.follow(self._model.model)
        before = len(self._complete)
        for slot in self._slots(shard):
            self._announced.setdefault(slot, set()).add(name)
            if _is_dense(name, tensor) or self.config.format.is_complete(self._announced[slot]):
                self._complete.add(slot)
        return begins + (before < len(self._complete) == self._slot_count)

    def clear(self) -> None:
        self._waiting, self._reload, self.has_received = {}, None, False

    @abstractmethod
    def _label(self, shard: Shard) -> str:
        """The module's name."""

    @abstractmethod
    def _slots(self, shard: Shard) -> Collection[Hashable]: ...

    @abstractmethod
    def _place(self, layer: Any, weight: Weight, shard: Shard, device: torch.device) -> None:
        """Keeps this rank's share of a whole module."""

    def _decode_the_rest(self, layer: Any, device: torch.device) -> None:
        """Some formats have tensors that may be absent, so a module is not always known to be complete."""
        for shard in list(self._waiting):
            self._decode(layer, shard, device)

    def _decode(self, layer: Any, shard: Shard, device: torch.device) -> None:
        tensors = {name: tensor.to(device) for name, tensor in self._waiting.pop(shard).items()}
        with blaming(self._label(shard)):
            module = self.config.census.checkpoint_name(self._label(shard))
            self._place(layer, self.config.format_for(tensors).decode(tensors, module), shard, device)

    def _dummy(self, module: str, rows: int, columns: int, device: torch.device) -> Weight:
        """In the form that a real weight would arrive in, so that one can be loaded over it."""
        settings = self.config.format.config.settings_for(module)
        if settings is None or self.config.recipe is not None:
            return torch.randn(rows, columns, dtype=self.dtype, device=device) / columns**0.5
        return dummy_weight(settings, rows, columns, self.dtype if settings.float_zeros else torch.float16, device)


def _is_dense(name: str, tensor: Tensor) -> bool:
    return name == "weight" and tensor.dtype != FP8
