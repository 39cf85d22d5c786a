"""How a checkpoint's tensors reach a vLLM layer, on first load and on reload. For linear layers and experts alike.

vLLM's own slicing cannot cut a group or a packed word, so a layer loads first and converts after:

1. `start_loading` registers an empty placeholder parameter for each tensor that may come.
2. vLLM calls their `weight_loader`s, which hand each tensor whole to the layer's `LayerLoader.receive`. In an engine,
   model_loading.py has joined a module's tensors into one. Otherwise the loader waits until they are all there.
3. The loader decodes the module, and keeps this rank's slice of the `QuantWeight`.
4. The method's `process_weights_after_loading` prepares the slices for a kernel, and calls `install_prepared`.
"""

import hashlib
import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config_or_none

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format, StoredTensor
from quantplug.layers.parts import Part, Weight
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.methods.fusion import source_digest
from quantplug.methods.tracking import TrackedWeight
from quantplug.methods.unsupported import check_engine
from quantplug.quantizers import random_weight
from quantplug.scheme import ZeroPoint

logger = logging.getLogger(__name__)

Shard = TypeVar("Shard", bound=Hashable)  # says which of a layer's modules a tensor belongs to

_PROGRESS = "quantplug_progress"
_CACHE_KEY = "quantplug_digest"
_OFFLOADED = "_vllm_is_uva_offloaded"
_MAX_IDLE_BYTES = 256 << 20


class LayerLoader(ABC, Generic[Shard]):
    """One instance for each vLLM layer. `slots` counts the checkpoint's modules in it: three for q, k and v."""

    def __init__(self, config: CheckpointQuantConfig, prefix: str, dtype: torch.dtype, slots: int) -> None:
        self.config, self.prefix, self.dtype, self._slot_count = config, prefix, dtype, slots
        self._waiting: dict[Shard, dict[str, Tensor]] = {}
        self._announced: dict[Hashable, set[str]] = {}
        self._complete: set[Hashable] = set()
        self._reload: object = None
        self.engine = get_current_vllm_config_or_none()  # in a multimodal model, a copy for this layer's part
        self.has_received = False

    @property
    def wants_dummies(self) -> bool:
        engine = get_current_vllm_config_or_none()
        return bool(engine and engine.load_config.load_format == "dummy" and not self.has_received)

    def receive(self, layer: Any, name: str, tensor: Tensor, shard: Shard, device: torch.device) -> None:
        self.has_received = True
        if self.config.format.is_dense(name, tensor.dtype):
            weight = tensor.resolve(device) if isinstance(tensor, TrackedWeight) else tensor
            with with_layer_name(self._module_name(shard)):
                self._keep_slice(layer, weight, shard, device)
            return
        tensors = self._waiting.setdefault(shard, {})
        tensors[name] = tensor.detach().to("cpu", copy=True)  # some loaders reuse their buffers
        if self.config.format.is_complete(tensors):
            self._decode(layer, shard, device)

    def count_reload_tensor(self, name: str, tensor: Tensor, shard: Shard, reload: object) -> int:
        """Notes a tensor that a reload will bring. Counts 1 for its first, and 1 for the one that completes it."""
        if begins := reload is not self._reload:
            self._announced, self._complete, self._reload = {}, set(), reload
            self.config.reloads += 1
        before = len(self._complete)
        for slot in self._slots(shard):
            self._announced.setdefault(slot, set()).add(name)
            if self.config.format.is_dense(name, tensor.dtype) or self.config.format.is_complete(self._announced[slot]):
                self._complete.add(slot)
        return begins + (before < len(self._complete) == self._slot_count)

    def adopt_weight_loader(self, layer: Any) -> None:
        """Called once the model is built, since its class may have put a loader of its own on a placeholder."""

    def clear(self) -> None:
        self._waiting, self._reload, self.has_received = {}, None, False

    @abstractmethod
    def _module_name(self, shard: Shard) -> str: ...

    @abstractmethod
    def _slots(self, shard: Shard) -> Collection[Hashable]: ...

    @abstractmethod
    def _keep_slice(self, layer: Any, weight: Weight, shard: Shard, device: torch.device) -> None:
        """Keeps this rank's slice of a whole module."""

    def _decode_the_rest(self, layer: Any, device: torch.device) -> None:
        """Some formats have tensors that may be absent, so a module is not always known to be complete."""
        for shard in list(self._waiting):
            self._decode(layer, shard, device)

    def _decode(self, layer: Any, shard: Shard, device: torch.device) -> None:
        tensors = {name: tensor.to(device) for name, tensor in self._waiting.pop(shard).items()}
        with with_layer_name(self._module_name(shard)):
            module = self.config.index.checkpoint_name(self._module_name(shard))
            self._keep_slice(layer, self.config.format_for(tensors).decode(tensors, module), shard, device)

    def _dummy(self, module: str, rows: int, columns: int, device: torch.device) -> Weight:
        """In the form that a real weight would arrive in, so that one can be loaded over it."""
        settings = self.config.format.config.settings_for(module)
        if settings is None or self.config.recipe is not None:
            return torch.randn(rows, columns, dtype=self.dtype, device=device) / columns**0.5
        dtype = self.dtype if settings.scheme.zero_point is ZeroPoint.FLOAT else torch.float16
        form = {"act_order": bool(settings.act_order), "down_columns": settings.down_columns}
        return random_weight(settings.scheme, rows, columns, dtype, device, **form)


class Receiver:
    """What a placeholder's `weight_loader` calls. It takes the tensors of one name to the layer's loader."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        self._layer: Any = weakref.ref(layer)  # vLLM keeps a weight_loader for as long as its layer lives
        self._name = name

    @property
    def loader(self) -> Any:
        return self._layer().quantplug_loader

    def __call__(self, param: Tensor, tensor: Tensor, shard: Hashable) -> None:
        layer = self._layer()
        if not placeholders(layer):
            _refuse_plain_reload()
        if not param.is_meta:
            self.loader.receive(layer, self._name, tensor, shard, param.device)
            return
        from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

        progress = get_layerwise_info(layer)
        # vLLM makes this list anew for each reload.
        progress.load_numel += self.loader.count_reload_tensor(
            self._name, tensor, shard, reload=progress.loaded_weights
        )


def start_loading(
    layer: Any,
    loader: LayerLoader[Any],
    weight_loader_for: Callable[[nn.Module, str], Callable[..., Any]],
    prefixes: Sequence[str] = ("",),
) -> None:
    """Gives the layer its loader, and a placeholder for each tensor that may come, a dense weight included."""
    check_engine()
    layer.quantplug_loader, layer.quantplug_parts = loader, None
    loader.config.summary.expect(loader.prefix)
    fmt, dense = loader.config.format, StoredTensor("weight", loader.dtype, 0)
    # Some formats' codes are `weight` too. No parameter can have a dot in its name, so those arrive only joined.
    by_name = {each.name: each for each in (*fmt.stored_tensors(), dense) if "." not in each.name}
    for prefix, stored in product(prefixes, by_name.values()):
        data, named = torch.empty(0, dtype=stored.usual_dtype), replace(stored, name=prefix + stored.name)
        register_placeholder(layer, named, data, weight_loader_for(layer, stored.name), fmt)
    # vLLM's reload gives a layer its placeholders back, on the meta device, and tries each loader once to count the
    # elements that it copies. When the count reaches the layer's size, it loads the layer for real. Ours copy
    # nothing, so this gives the layer two elements, "begun" and "complete", and we do the counting.
    layer.register_buffer(_PROGRESS, torch.zeros(2), persistent=False)


def install_prepared(layer: Any, staged: nn.Module, parts: Sequence[Part]) -> None:
    """Moves prepared tensors onto the layer. They are staged apart, so that a failure leaves the layer as it was."""
    loader: LayerLoader[Any] = layer.quantplug_loader
    form = repr((parts, [tuple(parameter.shape) for parameter in staged.parameters()]))
    loader.clear()
    if layer.quantplug_parts is None:
        _add_to_compile_cache_key(form, loader.engine)
        loader.config.summary.add(loader.prefix, parts)
        _release_idle_memory(next(staged.parameters()).device)
    elif form != layer.quantplug_form:
        raise CheckpointError(
            f"{loader.prefix}: the new weights differ from the old in scheme, dtype or packed size, and compiled "
            f"graphs depend on those; restart the engine on them. Old: {layer.quantplug_form}. New: {form}"
        )
    is_offloadable = layer.quantplug_parts is None and any(hasattr(each, _OFFLOADED) for each in layer.parameters())
    drop_placeholders(layer)
    for name, parameter in staged.named_parameters():
        parameter.weight_loader = _refuse_plain_reload  # type: ignore[attr-defined]
        layer.register_parameter(name, parameter)
    if is_offloadable:
        _offload(layer)
    layer.quantplug_parts, layer.quantplug_form = parts, form


def register_placeholder(
    layer: nn.Module, stored: StoredTensor, data: Tensor, weight_loader: Callable[..., None], fmt: Format
) -> None:
    parameter: Any = nn.Parameter(data, requires_grad=False)
    parameter.weight_loader, parameter.quantplug_placeholder = weight_loader, True
    # Code outside an engine may slice a tensor itself, by these.
    if stored.output_axis is not None:
        parameter.output_dim, parameter.input_dim = stored.output_axis, 1 - stored.output_axis
    layer.register_parameter(stored.name, parameter)


def placeholders(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {
        name: held for name, held in layer.named_parameters(recurse=False) if hasattr(held, "quantplug_placeholder")
    }


def drop_placeholders(layer: nn.Module) -> None:
    for name in (*placeholders(layer), _PROGRESS):
        if hasattr(layer, name):
            delattr(layer, name)


def _refuse_plain_reload(*_: Any, **__: Any) -> None:
    raise NotImplementedError("this layer is already prepared; load new weights through vLLM's reload_weights")


def _release_idle_memory(device: torch.device) -> None:
    """The blocks that held the parts of fused layers are too small to hold the layers, and would pile up."""
    if (
        device.type == "cuda"
        and torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) > _MAX_IDLE_BYTES
    ):
        torch.cuda.empty_cache()


def _offload(layer: Any) -> None:
    """vLLM has chosen the layer for `--cpu-offload-gb`, but counted its empty placeholders. It counts again."""
    from vllm.model_executor.offloader import get_offloader

    offloader: Any = get_offloader()
    before = offloader.cpu_offload_bytes
    offloader._maybe_offload_to_cpu(layer, f"{layer.quantplug_loader.prefix}.")
    if before < offloader.cpu_offload_max_bytes <= offloader.cpu_offload_bytes:
        logger.info(
            "Up to %s, vLLM has offloaded %.1f MiB", layer.quantplug_loader.prefix, offloader.cpu_offload_bytes / 2**20
        )
    for parameter in layer.parameters():
        setattr(parameter, _OFFLOADED, True)  # or vLLM would offload all that share a name with a placeholder


def _add_to_compile_cache_key(form: str, own_engine: Any) -> None:
    """A compiled graph has each layer's scheme and kernel built in, and our pass. vLLM's own key knows of none."""
    for engine in (own_engine, get_current_vllm_config_or_none()):
        if engine and isinstance(extra := engine.additional_config, dict):
            extra[_CACHE_KEY] = hashlib.sha256((extra.get(_CACHE_KEY, source_digest()) + form).encode()).hexdigest()
