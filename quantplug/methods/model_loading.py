"""Stands between vLLM's loader and the model's own `load_weights`, which knows nothing of quantized tensors.

It joins each quantized module's tensors into one `weight`, a `TrackedWeight`. The class then renames, moves and
places that as it does a dense weight. vLLM has no hook for this, so the model is found while it builds its layers.
"""

import inspect
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from quantplug.errors import with_layer_name
from quantplug.formats import Format
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.methods.tracking import Stored, TrackedWeight
from quantplug.module_names import CACHE_SCALES, EMBEDDING, EXPERT_BIASES, HEAD, OLD_CACHE_SCALES
from quantplug.weight import QuantWeight

NamedTensors = Iterable[tuple[str, Tensor]]

_MAPPED_LOAD_FORMATS = ("auto", "hf", "safetensors")  # the others may reuse their buffers
_CONV1D_MODELS = ("gpt2", "jais")  # their dense weights are transposed, and quantized ones are not


def intercept_loading(config: CheckpointQuantConfig) -> None:
    """For the outermost model whose constructor is running, if there is one."""
    frame, found = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        own = frame.f_locals if frame.f_code.co_name == "__init__" else {}
        if isinstance(own.get("self"), nn.Module) and hasattr(own["self"], "load_weights") and own.get("vllm_config"):
            found = own["self"], own["vllm_config"]
    if found and "load_weights" not in vars(found[0]):
        vars(found[0])["load_weights"] = _LoadWeights(config, *found)


class _LoadWeights:
    def __init__(self, config: CheckpointQuantConfig, model: Any, engine: Any) -> None:
        self._config, self._model, self._engine = config, model, engine
        self._is_main_model = config.source == engine.model_config.model  # or a drafter

    def __call__(self, weights: NamedTensors, *args: Any, **kwargs: Any) -> Any:
        if self._is_main_model:
            self._config.follow(self._engine.model_config.model)  # a reload writes its path there
        for layer in self._model.modules():
            if loader := getattr(layer, "quantplug_loader", None):
                loader.adopt_weight_loader(layer)
        joined = weights if self._config.recipe else self._joined(weights)
        if ignores_tie := self._ignores_tie():
            joined = _with_embedding_as_head(joined, self._model.lm_head.weight)
        loaded = type(self._model).load_weights(self._model, joined, *args, **kwargs)
        return {*loaded, "lm_head.weight"} if ignores_tie and loaded else loaded

    def _ignores_tie(self) -> bool:
        """As gpt-oss's class does. Its head would stay unloaded, and vLLM reports that for dense models only."""
        head, index = getattr(self._model, "lm_head", None), self._config.index
        is_tied = self._is_main_model and getattr(self._engine.model_config.hf_config, "tie_word_embeddings", False)
        if not (is_tied and isinstance(head, ParallelLMHead)) or index.is_empty():
            return False
        users = sum(weight is head.weight for _, weight in self._model.named_parameters(remove_duplicate=False))
        return users == 1 and index.is_quantized("lm_head") is None

    def _joined(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        fmt, index = self._config.format, self._config.index
        names = {each.name for each in fmt.stored_tensors()}
        is_mapped = self._engine.load_config.load_format in _MAPPED_LOAD_FORMATS
        waiting: dict[str, dict[str, Tensor]] = {}
        fused_names = (*fmt.fused_names, *EXPERT_BIASES) if fmt.has_expert_biases else ()
        for key, tensor in weights:
            key = next((key.replace(old, new) for old, new in OLD_CACHE_SCALES.items() if key.endswith(old)), key)
            module, name = fmt.split_key(key)
            is_dense = fmt.is_dense(name, tensor.dtype) and not index.is_quantized(module)
            if name in fmt.unused_names:
                continue
            if name not in fused_names and (name not in names or is_dense or tensor.dim() > 2):
                # vLLM's general method has one scale for all heads. The largest lets none overflow.
                yield key, tensor.amax() if key.endswith(CACHE_SCALES) and index.has_cache_scales else tensor
                continue
            tensors = waiting.setdefault(module, {})
            tensors[name] = tensor if is_mapped else tensor.to("cpu", copy=True)
            if name in fused_names:
                if len(tensors) == len(fused_names):
                    self._deliver_experts(module, waiting.pop(module))
            elif fmt.is_complete(tensors) or len(tensors) == index.tensor_count(module):
                yield from self._as_weight(fmt, module, waiting.pop(module))
        for module, tensors in waiting.items():
            if tensors.keys() & fused_names:
                self._deliver_experts(module, tensors)
            else:
                yield from self._as_weight(fmt, module, tensors)

    def _deliver_experts(self, module: str, tensors: dict[str, Tensor]) -> None:
        """Past gpt-oss's class, which would cut them for its own kernels. Another pipeline stage has no such layer."""
        for layer in self._model.modules():
            if (loader := getattr(layer, "quantplug_loader", None)) and loader.prefix == module:
                with with_layer_name(module):
                    loader.receive_fused(layer, tensors)

    def _as_weight(self, fmt: Format, module: str, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        # A model's own parameter may share a name with a format's, and vLLM may withhold other ranks' experts' codes.
        is_partial_expert = ".experts." in module and len(tensors) < self._config.index.tensor_count(module)
        if not fmt.has_marker(tensors) or is_partial_expert:
            yield from ((f"{module}.{name}", tensor) for name, tensor in tensors.items())
            return
        blanks = {name: tensor if name in fmt.header_names else tensor.to("meta") for name, tensor in tensors.items()}
        with with_layer_name(module):
            stored = Stored(module, fmt.layer_info(blanks, module).shape, partial(_decode, fmt, module, tensors))
        model = self._engine.model_config
        weight = TrackedWeight.of(stored, model.dtype)
        is_conv1d = model.hf_config.model_type in _CONV1D_MODELS and not (
            HEAD.search(module) or EMBEDDING.search(module)
        )
        yield f"{module}.weight", weight.t() if is_conv1d else weight


def _with_embedding_as_head(weights: NamedTensors, head: Any) -> Iterator[tuple[str, Tensor]]:
    """Past the class, which may skip the head of a tied model."""
    for key, tensor in weights:
        yield key, tensor
        if EMBEDDING.search(key.removesuffix(".weight")):
            head.weight_loader(head, tensor)


def _decode(fmt: Format, module: str, tensors: dict[str, Tensor], device: torch.device) -> QuantWeight:
    with with_layer_name(module):
        return fmt.decode({name: tensor.to(device) for name, tensor in tensors.items()}, module)
