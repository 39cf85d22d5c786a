"""Rewrites the stream of a checkpoint's tensors for the model's own `load_weights`, which knows no quantized tensor.

The tensors of each quantized module become one `weight`, a `TrackedWeight`. The model's class then renames, moves
and places that as it does a dense weight.
"""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats import Format
from quantplug.formats.base import as_headers
from quantplug.formats.experts import is_stack, split_key
from quantplug.formats.joining import layer_kind
from quantplug.module_names import CACHE_SCALES, EMBEDDING, HEAD, canonical_key
from quantplug.serving.chunked_qkv import is_chunked_qkv, separately_scaled_parts, sort_chunks
from quantplug.serving.expert_tensors import ExpertTensors
from quantplug.serving.state import ModelState
from quantplug.serving.tracking import StoredModule, TrackedWeight
from quantplug.weight import QuantWeight

NamedTensors = Iterable[tuple[str, Tensor]]

_CONV1D_MODELS = ("gpt2", "jais")  # their dense weights are transposed, and quantized ones are not


class TensorJoiner:
    """Joins the tensors of one load. A weight transfer may spread a module's tensors over several calls of `join`.

    `ExpertTensors` gives some tensors straight to their layers. `delivered` names the parameters that were filled so.
    """

    def __init__(self, model: nn.Module, state: ModelState, model_config: Any, copies: bool) -> None:
        """With `copies`, a tensor is copied before it is kept, because its source may reuse the buffer."""
        self.dtypes: dict[str, torch.dtype] = {}  # of every tensor so far, by key
        self.delivered: set[str] = set()
        self.biased_modules: set[str] = set()  # those whose bias is not zero
        self._state = state
        self._dtype = model_config.dtype
        self._text_config = model_config.hf_text_config
        self._is_conv1d_model = model_config.hf_config.model_type in _CONV1D_MODELS
        self._copies = copies
        self._stored_names = {each.name for each in state.format.stored_tensors()} if state.format else set()
        self._waiting: dict[str, dict[str, Tensor]] = {}  # by module, then by name
        self._keys: dict[tuple[str, str], str] = {}  # of those tensors
        self._joined: set[str] = set()
        # Each `layer_kind` so far, with its shape. Thousands of like experts are then checked once, and share both.
        self._kinds: dict[Hashable, tuple[Hashable, tuple[int, int]]] = {}
        self._experts = ExpertTensors(model, state, self._dtype, self.delivered)

    @property
    def is_waiting(self) -> bool:
        """Whether it holds tensors that `flush` has yet to pass on."""
        return bool(self._waiting) or self._experts.is_waiting

    def join(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Yield the dense tensors as they come, and each quantized module as soon as its tensors are all there."""
        fmt = self._state.format
        for key, tensor in weights:
            key = canonical_key(key)
            self.dtypes[key] = tensor.dtype
            if fmt is None:
                yield from self._pass_dense(key, tensor)
            elif key.endswith(CACHE_SCALES):
                yield key, tensor.amax()  # vLLM has one scale for all heads. The largest lets none overflow
            else:
                yield from self._add(fmt, key, tensor)

    def flush(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the modules that still wait, at the end of a load. Some formats have tensors that may be absent."""
        fmt = self._state.format
        while fmt and self._waiting:
            yield from self._release(fmt, next(iter(self._waiting)))
        if fmt:
            yield from self._experts.flush(fmt)

    def _pass_dense(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield a dense tensor, unless it goes straight to a layer of experts."""
        module, name = split_key(self._state.format, key)
        if name == "bias" and tensor.any():
            self.biased_modules.add(module)
        if not self._experts.take_dense(module, name, tensor):
            yield key, tensor

    def _add(self, fmt: Format, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield a dense tensor. Keep a quantized module's, and yield that module if it is now complete."""
        module, name = split_key(fmt, key)
        if name in fmt.unused_names:
            return
        if not self._is_packed(fmt, module, name, tensor):
            yield from self._pass_dense(key, tensor)
            return
        if module in self._joined:
            raise CheckpointError(
                f"{key} arrived after its layer was complete. Send each tensor once, and the same tensors as the "
                "checkpoint that the engine started on has"
            )
        tensors = self._waiting.setdefault(module, {})
        tensors[name] = tensor.to("cpu", copy=True) if self._copies else tensor
        self._keys[module, name] = key
        is_dense_stack = fmt.is_dense(name, tensor.dtype) and not self._state.index.is_quantized(module)
        if is_dense_stack or fmt.is_complete(tensors) or tensors.keys() == self._state.index.tensor_names(module):
            yield from self._release(fmt, module)

    def _is_packed(self, fmt: Format, module: str, name: str, tensor: Tensor) -> bool:
        """Return whether a tensor is one that the format stores for a module, or a dense stack beside such stacks."""
        if fmt.is_dense(name, tensor.dtype) and not self._state.index.is_quantized(module):
            return self._experts.completes_quantized_stacks(module, tensor)
        return name in self._stored_names

    def _release(self, fmt: Format, module: str) -> Iterator[tuple[str, Tensor]]:
        """Pass on the tensors that were kept for a module, or refuse them if its codes are missing."""
        tensors = self._waiting.pop(module)
        keys = {name: self._keys.pop((module, name)) for name in tensors}
        if is_stack(module, (tensor.dim() for tensor in tensors.values())):
            self._joined.add(module)
            yield from self._experts.add_stack(fmt, module, tensors)
        elif ".experts." in module and tensors.keys() < self._state.index.tensor_names(module):
            return  # vLLM withheld the codes of another rank's expert. If it is this rank's, its layer reports that
        elif fmt.has_marker(tensors) and is_chunked_qkv(self._text_config, module, tensors):
            self._joined.add(module)
            parts = separately_scaled_parts(self._text_config, tensors)
            weight = torch.cat([self._as_weight(fmt, module, part) for part in parts])
            yield from sort_chunks(self._text_config, module, weight).items()
        elif fmt.has_marker(tensors):
            self._joined.add(module)
            weight = self._as_weight(fmt, module, tensors)
            if not self._experts.take_matrix(module, weight):
                yield f"{module}.weight", weight
        elif self._state.index.is_quantized(module):
            raise CheckpointError(f"{module}: tensor {fmt.marker_name!r} is missing; found {sorted(tensors)}")
        else:  # the model's own parameters, which share a name with one of the format's tensors
            yield from ((keys[name], tensor) for name, tensor in tensors.items())

    def _as_weight(self, fmt: Format, module: str, tensors: dict[str, Tensor]) -> Tensor:
        """Return a quantized module as a `TrackedWeight`. It is decoded only if a layer of this rank takes it."""
        kind = layer_kind(fmt, tensors, module)
        kind, shape = self._kinds.get(kind) or (kind, _checked_shape(fmt, module, tensors))
        if kind is not None:
            self._kinds[kind] = kind, shape
        stored = StoredModule(module, shape, partial(_decode, fmt, module, tensors), kind, tensors)
        weight = TrackedWeight.of(stored, self._dtype)
        is_transposed = self._is_conv1d_model and not (HEAD.search(module) or EMBEDDING.search(module))
        return weight.t() if is_transposed else weight


def _checked_shape(fmt: Format, module: str, tensors: dict[str, Tensor]) -> tuple[int, int]:
    """Return a module's rows and columns, after the checks that need none of its values."""
    with with_layer_name(module):
        return fmt.layer_info(as_headers(fmt, tensors), module).shape


def _decode(fmt: Format, module: str, tensors: dict[str, Tensor], device: torch.device) -> QuantWeight:
    """Copy a module's tensors to the device, and decode them there."""
    with with_layer_name(module):
        return fmt.decode({name: tensor.to(device) for name, tensor in tensors.items()}, module)
