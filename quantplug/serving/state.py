"""What the layers of one model share while vLLM builds and loads it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantplug.checkpoint.index import CheckpointIndex
from quantplug.checkpoint.targets import Role, Targets, is_in_router
from quantplug.errors import OptionError
from quantplug.formats import Format
from quantplug.layers.parts import Weight
from quantplug.logs import warn_once
from quantplug.module_names import LATENT_UP_PROJECTION
from quantplug.quantizers import Recipe, quantize
from quantplug.scheme import Scheme
from quantplug.serving.options import Options
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_being_built: ContextVar["ModelState | None"] = ContextVar("being_built", default=None)


@dataclass(eq=False)
class ModelState:
    """The checkpoint and the options of one model. A drafter has a state of its own.

    A layer that is built outside an engine gets one too, with no `vllm_config`, no options and an empty index.
    """

    format: Format | None  # None for a dense model
    recipe: Scheme | None  # what dense weights are quantized to as they load. None leaves them dense
    targets: Targets  # which layers are quantized, where no tensors tell
    options: Options = field(default_factory=Options)
    index: CheckpointIndex = field(default_factory=CheckpointIndex)
    vllm_config: Any = None
    prefix: str = ""  # that vLLM puts before the names of this model's layers
    is_drafter: bool = False
    draft_scheme: Scheme | None = None  # for a drafter's dense layers. It outranks `recipe` and `targets`
    layer_configs: list[Any] = field(default_factory=list)  # a multimodal model builds its parts under copies

    @classmethod
    def of_config(cls, config: Any) -> Self:
        """Return a new state for the checkpoint that a `QuantplugConfig` describes."""
        return cls(config.format, config.recipe, config.targets)

    @property
    def in_engine(self) -> bool:
        """Whether an engine's model loader builds and fills the layers."""
        return self.vllm_config is not None

    @contextmanager
    def building(self) -> Iterator[None]:
        """Make this the state of every layer that is built in the block."""
        token = _being_built.set(self)
        try:
            yield
        finally:
            _being_built.reset(token)

    def layer_name(self, layer: nn.Module, prefix: str) -> str:
        """Return the name under which the index knows a layer. Some classes give their embedding or head no prefix."""
        if prefix:
            return prefix.removeprefix(f"{self.prefix}.")
        if isinstance(layer, ParallelLMHead):
            return "lm_head"
        embedding = self.index.quantized_embedding() if isinstance(layer, VocabParallelEmbedding) else None
        return embedding or type(layer).__name__

    def unfused_names(self, name: str, packed_modules: dict[str, list[str]]) -> list[str]:
        """Return the checkpoint's modules that vLLM joins into the layer `name`, such as q, k and v."""
        if self.index.is_quantized(name) is not None:
            return [name]
        parent, dot, leaf = name.rpartition(".")
        return [parent + dot + part for part in packed_modules.get(leaf, [leaf])]

    def apply_options(
        self, weight: Weight, module: str, role: Role, dtype: torch.dtype, device: torch.device
    ) -> Weight:
        """Return the weight as it is to be served: quantized if a recipe asks, and with the activations asked for."""
        if not isinstance(weight, QuantWeight):
            scheme = self._scheme_for_dense(module, role)
            weight = quantize(weight.to(device), scheme) if scheme else weight
        elif role is Role.LINEAR and self.options.recipe:
            weight = _requantize(weight, self.options.recipe, dtype, device)
        if not isinstance(weight, QuantWeight) or role is not Role.LINEAR:
            return weight
        if module.endswith(LATENT_UP_PROJECTION):
            # MLA reads this weight back by multiplying an identity matrix. Our FP8 path would round it for good.
            return replace(weight, scheme=replace(weight.scheme, activations=None))
        return weight.with_activations(self.options.activations)

    def _scheme_for_dense(self, module: str, role: Role) -> Scheme | None:
        """Return the scheme that a dense weight is quantized to, or None if it stays dense."""
        if role is Role.HEAD and self.options.head:
            return self.options.head
        if role is Role.LINEAR and self.draft_scheme:
            return None if is_in_router(module) else self.draft_scheme
        if self.recipe is None or not self.targets.includes(module, role):
            return None
        scheme = self.options.recipe or self.recipe
        return scheme if role is Role.LINEAR else Recipe(scheme).for_vocabulary().scheme


def state_being_built() -> ModelState | None:
    """Return the state of the model that our loader is building, if it is building one."""
    return _being_built.get()


def state_for(config: Any) -> ModelState:
    """Return the state of the model that is being built, or a new one for a layer outside an engine.

    Raises an OptionError inside an engine whose model loader is not ours.
    """
    if state := state_being_built():
        return state
    if config.source is not None:
        raise OptionError(
            "this model is built by a loader that quantplug does not serve. The load formats sharded_state, "
            "tensorizer, ipc_cache and model_share hold one kernel's layout, and those of other plugins bypass ours; "
            "use --load-format auto"
        )
    return ModelState.of_config(config)


def _requantize(weight: QuantWeight, scheme: Scheme, dtype: torch.dtype, device: torch.device) -> QuantWeight:
    """Return the weight in `scheme`. It is quantized again only if more than its activations differ."""
    if replace(weight.scheme, activations=scheme.activations) == scheme:
        return replace(weight, scheme=scheme)
    warn_once(logger, f"Quantizing {weight.scheme} layers again, to {scheme}: the two errors add up")
    return quantize(weight.to(device).dequantize(dtype), scheme)
