"""Takes the experts' tensors that a model's class would misplace out of a load, and gives them to their layers.

Classes cut stacks for vLLM's own kernels, only some split an expert's fused gate and up, and gpt-oss's calls no loader.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format
from quantplug.formats.base import LayerInfo
from quantplug.formats.experts import StackedExperts, is_gpt_oss_stack, is_stack
from quantplug.module_names import (
    DOWN,
    EXPERT_MATRIX,
    GATE,
    GATE_UP,
    PROJECTIONS,
    UP,
    experts_module,
    unfused_projections,
)
from quantplug.serving.layer import loader_of
from quantplug.serving.moe import ExpertLoader
from quantplug.serving.state import ModelState
from quantplug.serving.tracking import StoredModule, TrackedWeight


class ExpertTensors:
    """The experts' tensors of one load. It adds the names of the parameters that it fills to `delivered`."""

    def __init__(self, model: nn.Module, state: ModelState, dtype: torch.dtype, delivered: set[str]) -> None:
        self._state = state
        self._dtype = dtype
        self._delivered = delivered
        self._paths = {
            loader: path
            for path, layer in model.named_modules()
            if isinstance(loader := loader_of(layer), ExpertLoader)
        }
        self._any_loader = next(iter(self._paths), None)  # it stands for layers that are not found by their names
        # A drafter is shown the target's tensors too, and only its class knows which are its own.
        self._loaders = {
            name: loader
            for loader in self._paths
            if loader.is_interleaved or not state.is_drafter
            for name in self._stored_names(loader.name)
        }
        self._stacks: dict[str, dict[str, Mapping[str, Tensor]]] = {}  # by layer, then by module
        self._biases: defaultdict[ExpertLoader, set[tuple[int, str]]] = defaultdict(set)

    @property
    def is_waiting(self) -> bool:
        """Whether it holds the stacks of a layer that is not complete."""
        return bool(self._stacks)

    def completes_quantized_stacks(self, module: str, weight: Tensor) -> bool:
        """Return whether a dense weight is a stack of a layer whose other stacks are quantized."""
        layer = module.rpartition(".")[0]
        is_quantized = self._state.index.is_quantized
        return is_stack(module, [weight.dim()]) and any(is_quantized(f"{layer}.{name}") for name in PROJECTIONS)

    def add_stack(self, fmt: Format, module: str, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Keep a stack, and pass on the experts of its layer if that completes them."""
        layer = module.rpartition(".")[0]
        stacks = self._stacks.setdefault(layer, {})
        stacks[module] = tensors
        present = unfused_projections(PROJECTIONS[name.rpartition(".")[2]] for name in stacks)
        if set(present) >= set(self._any_loader.shard_ids if self._any_loader else (GATE, UP, DOWN)):
            yield from self._release(fmt, layer)

    def flush(self, fmt: Format) -> Iterator[tuple[str, Tensor]]:
        """Pass on the stacks that still wait at the end of a load, or refuse them if they are no whole experts."""
        for layer in list(self._stacks):
            yield from self._release(fmt, layer)

    def take_matrix(self, module: str, weight: Tensor) -> bool:
        """Give one expert's matrix to its layer if the class may not place it, and return whether it did."""
        matrix = EXPERT_MATRIX.fullmatch(module)
        loader = self._loaders.get(matrix["layer"]) if matrix else None
        if matrix is None or loader is None:
            return False
        projection = PROJECTIONS[matrix["projection"]]
        if projection != GATE_UP and not loader.is_interleaved:
            return False
        self._deliver(loader, int(matrix["expert"]), projection, weight)
        return True

    def take_dense(self, module: str, name: str, tensor: Tensor) -> bool:
        """Give a bias of experts, or a dense weight of gpt-oss's, to its layer. Return whether the tensor was one."""
        if name == "weight" and self.take_matrix(module, tensor):
            return True
        matrix = EXPERT_MATRIX.fullmatch(module)
        layer, _, projection = module.rpartition(".")
        loader = self._loaders.get(matrix["layer"] if matrix else layer)
        if loader is None or projection not in PROJECTIONS:
            return False
        projection = PROJECTIONS[projection]
        if matrix:
            if name != "bias" or not (loader.has_biases or tensor.any()):  # AutoGPTQ gives every layer a zero bias
                return False
            self._deliver_bias(loader, int(matrix["expert"]), projection, tensor)
        elif name == "bias" and is_stack(module, [tensor.dim() + 1]):
            loader.check_expert_count(f"{module}.bias", tensor.shape)
            for expert, bias in enumerate(tensor):
                self._deliver_bias(loader, expert, projection, bias)
        elif name == "weight" and loader.is_interleaved:
            loader.check_expert_count(module, tensor.shape)
            for expert in loader.own_experts:
                self._deliver(loader, expert, projection, tensor[expert].to(loader.device).T)
        else:
            return False
        return True

    def _stored_names(self, layer: str) -> set[str]:
        """Return the names that a checkpoint may have for a layer of experts."""
        names = {layer, layer.removesuffix(".experts")}
        for name, projection in product(list(names), PROJECTIONS):
            if stored := self._state.index.checkpoint_name(f"{name}.{projection}"):
                names.add(stored.rpartition(".")[0])
        return names

    def _release(self, fmt: Format, layer: str) -> Iterator[tuple[str, Tensor]]:
        """Give each matrix of a layer's stacks to that layer. With no layer of its name, yield it as a module's weight.

        The class then renames it, or drops it if it belongs to another pipeline stage or to a drafter.
        """
        loader = self._loaders.get(layer)
        like = loader or self._any_loader
        stacks = self._stacks.pop(layer)
        if like:
            experts = StackedExperts(fmt, stacks, like.is_interleaved, like.class_transposes)
        else:
            experts = StackedExperts(fmt, stacks, any(is_gpt_oss_stack(fmt, each) for each in stacks.values()))
        if loader:
            loader.check_expert_count(layer, (experts.count,))
        for expert, projection in product(loader.own_experts if loader else range(experts.count), experts.projections):
            module = f"{experts_module(layer)}.{expert}.{like.stored_name(projection) if like else projection}"
            outline = experts.outline(projection)
            decode = partial(experts.decode, expert, projection)
            if isinstance(outline, LayerInfo):
                weight = TrackedWeight.of(StoredModule(module, outline.shape, decode), self._dtype)  # type: ignore[arg-type]
            else:
                weight = decode("cpu")  # type: ignore[assignment]
            if loader:
                self._deliver(loader, expert, projection, weight)
            else:
                yield f"{module}.weight", weight

    def _deliver(self, loader: ExpertLoader, expert: int, projection: str, weight: Tensor) -> None:
        loader.receive_matrix(expert, projection, weight)
        self._delivered |= {f"{self._paths[loader]}.{name}" for name in loader.placeholders}

    def _deliver_bias(self, loader: ExpertLoader, expert: int, projection: str, bias: Tensor) -> None:
        """Give a layer one bias. Its parameters count as filled only when all of this rank's biases have come."""
        if not loader.has_biases:
            raise CheckpointError(f"{loader.name}: the checkpoint has biases for these experts, but the model has none")
        with with_layer_name(loader.name):
            loader.receive_bias(expert, projection, bias)
        received = self._biases[loader]
        if expert in loader.own_experts:
            received.update((expert, name) for name in unfused_projections([projection]))
        if len(received) == len(loader.own_experts) * len(loader.shard_ids):
            self._delivered |= {f"{self._paths[loader]}.{name}" for name in ("w13_bias", "w2_bias")}
