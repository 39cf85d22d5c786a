"""Runs the loads of one model: the first, each reload from files, and each weight transfer."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantplug.errors import CheckpointError
from quantplug.module_names import CACHE_SCALES, EMBEDDING
from quantplug.serving import internals
from quantplug.serving.fusion.graph import source_digest
from quantplug.serving.head import set_up_head
from quantplug.serving.layer import LayerLoader, layer_loaders
from quantplug.serving.state import ModelState
from quantplug.serving.stream import NamedTensors, TensorJoiner
from quantplug.serving.summary import layer_table

logger = logging.getLogger(__name__)


class ModelLoading:
    """Stands in for the `load_weights` of a model that was just built. It is `model.quantplug_loading`.

    A load from files is one call of `load_weights`, announced by `expect_checkpoint`. A weight transfer is any number
    of calls, and lasts until vLLM runs the layers' hooks.
    """

    def __init__(self, model: Any, state: ModelState, model_config: Any, checks_dense_tensors: bool) -> None:
        self.state = state
        self.source: str = model_config.model  # the checkpoint that `state` describes
        self.is_loaded = False
        self._model = model
        self._model_config = model_config
        self._checks_dense_tensors = checks_dense_tensors
        self._class_load_weights = model.load_weights
        self._built_parameters = {name for name, _ in model.named_parameters()}
        self._joiner: TensorJoiner | None = None  # None between loads
        self._expects_checkpoint = False
        self._head_copy = set_up_head(model, state, model_config)
        self._untied_head = self._find_untied_head()

    def attach(self) -> None:
        """Take the place of the model's `load_weights`, and have vLLM call `end_transfer` when a load ends."""
        for loader in layer_loaders(self._model):
            loader.after_model_is_built()
            internals.call_after_every_load(loader.layer, self.end_transfer)
        self._model.load_weights = self.load_weights
        self._model.quantplug_loading = self

    def expect_checkpoint(self, reuses_buffers: bool) -> None:
        """Announce that the next call of `load_weights` brings a whole checkpoint."""
        self._abandon_load()
        self._joiner = self._new_joiner(copies=reuses_buffers)
        self._expects_checkpoint = True

    def load_weights(self, weights: NamedTensors, *args: Any, **kwargs: Any) -> set[str] | None:
        """Join the tensors of quantized modules, and pass all to the class's own `load_weights`."""
        joiner = self._joiner = self._joiner or self._new_joiner(copies=True)
        is_checkpoint = self._expects_checkpoint
        self._expects_checkpoint = False
        stream = chain(joiner.join(weights), joiner.flush()) if is_checkpoint else joiner.join(weights)
        with self._loading():
            loaded = self._class_load_weights(self._with_embedding_as_head(stream, joiner), *args, **kwargs)
            if loaded is not None:
                loaded = {*loaded, *joiner.delivered}
            if is_checkpoint:
                self._end_checkpoint(joiner, loaded)
        return loaded

    def end_transfer(self) -> None:
        """End a weight transfer, if one is under way: load the tensors that still wait, and refuse half a layer."""
        joiner = self._joiner
        if joiner is None:
            return
        with self._loading():
            if joiner.is_waiting:
                self._class_load_weights(joiner.flush())
            for loader in layer_loaders(self._model):
                loader.end_load(is_required=False)
        self._joiner = None

    def fill_with_dummies(self) -> None:
        """Give every layer of ours random weights."""
        with self._loading():
            for loader in layer_loaders(self._model):
                loader.fill_with_dummies()
        self._abandon_load()

    def end_first_load(self) -> None:
        """Log the table of layers, and add the layers' schemes and kernels to the key of vLLM's compile cache.

        A compiled graph has those built in, and our pass too. vLLM's own key knows of none of them.
        """
        self.is_loaded = True
        descriptions = [loader.describe() for loader in layer_loaders(self._model)]
        if not descriptions:
            return
        whose = "The drafter's layers" if self.state.is_drafter else "Layers"
        logger.info("%s, as quantplug serves them:\n%s", whose, layer_table(self._model))
        digest = hashlib.sha256(repr((source_digest(), descriptions)).encode()).hexdigest()
        key = "quantplug_drafter_digest" if self.state.is_drafter else "quantplug_digest"
        for vllm_config in (self.state.vllm_config, *self.state.layer_configs):
            vllm_config.additional_config[key] = digest

    @contextmanager
    def _loading(self) -> Iterator[None]:
        """Let the layers take weights during the block. A failure abandons the load."""
        loaders = list(layer_loaders(self._model))
        for loader in loaders:
            loader.show_placeholders()
        if self._head_copy:
            self._head_copy.is_stale = True
        try:
            with torch.no_grad():
                yield
        except BaseException:
            self._abandon_load()
            raise
        finally:
            for loader in loaders:
                loader.show_prepared()

    def _new_joiner(self, copies: bool) -> TensorJoiner:
        return TensorJoiner(self._model, self.state, self._model_config, copies)

    def _abandon_load(self) -> None:
        """Forget the tensors and slices of a load that did not end, so that they cannot mix with the next one's."""
        self._joiner = None
        self._expects_checkpoint = False
        for loader in layer_loaders(self._model):
            loader.abandon_load()

    def _end_checkpoint(self, joiner: TensorJoiner, loaded: set[str] | None) -> None:
        """Refuse a checkpoint that left any of the model unloaded, or that holds tensors which we would misread."""
        self._joiner = None
        if self.state.index.is_empty():  # its files have no headers that could be read beforehand
            self.state.index.read(joiner.dtypes, self.state.format)
        for loader in layer_loaders(self._model):
            loader.end_load(is_required=not self._may_come_from_target(loader))
            _check_no_bias_is_dropped(loader, joiner)
        if not self.is_loaded:
            self._check_dense_tensors(loaded)
            self._check_cache_scales(joiner)

    def _may_come_from_target(self, loader: LayerLoader[Any]) -> bool:
        """Return whether the layer is a drafter's head or embedding, which vLLM may replace by the target's."""
        return self.state.is_drafter and isinstance(loader.layer, VocabParallelEmbedding)

    def _check_dense_tensors(self, loaded: set[str] | None) -> None:
        """Refuse a checkpoint that lacks a norm, a bias, a dense head or the like."""
        if not self._checks_dense_tensors or (loaded is None and self.state.is_drafter):
            return
        if loaded is None:
            name = type(self._model).__name__
            logger.warning("vLLM's %s does not say what it loaded, so a missing dense tensor goes unnoticed", name)
            return
        # A classifier makes its bias as that arrives, and does not report it.
        made_in_load = dict(self._model.named_parameters()).keys() - self._built_parameters
        try:
            internals.check_all_loaded(self._model, loaded | made_in_load, linear_layers_too=not self.state.is_drafter)
        except ValueError as error:
            raise CheckpointError(f"{self.source} lacks tensors that the model needs. {error!s:.1000}") from error

    def _check_cache_scales(self, joiner: TensorJoiner) -> None:
        """Refuse to run an FP8 KV cache under scales of 1.0, if the checkpoint has scales that the class dropped."""
        scale = next((key for key in joiner.dtypes if key.endswith(CACHE_SCALES)), None)
        if scale is None or self.state.is_drafter:  # an MTP drafter is shown the target's scales
            return
        layers = [layer for layer in self._model.modules() if _has_scaled_cache(layer)]
        if layers and not any(map(_has_loaded_scale, layers)):
            raise CheckpointError(
                f"the checkpoint has scales for an FP8 KV cache, such as {scale}, but vLLM's "
                f"{type(self._model).__name__} loads none of them; use --kv-cache-dtype bfloat16"
            )

    def _find_untied_head(self) -> Any:
        """Return the head if the config ties it to the embedding but the class does not, as gpt-oss's does not."""
        head = getattr(self._model, "lm_head", None)
        is_tied = getattr(self._model_config.hf_config, "tie_word_embeddings", False)
        if self.state.is_drafter or not is_tied or not isinstance(head, ParallelLMHead):
            return None
        users = sum(weight is head.weight for _, weight in self._model.named_parameters(remove_duplicate=False))
        return head if users == 1 and self.state.index.is_quantized("lm_head") is None else None

    def _with_embedding_as_head(self, stream: NamedTensors, joiner: TensorJoiner) -> Iterator[tuple[str, Tensor]]:
        """Yield the stream, and also load its embedding into a head that the class has failed to tie."""
        head = self._untied_head
        for key, tensor in stream:
            yield key, tensor
            if head is not None and EMBEDDING.search(key.removesuffix(".weight")):
                head.weight.weight_loader(head.weight, tensor)
                joiner.delivered.add("lm_head.weight")


def loading_of(model: nn.Module) -> ModelLoading | None:
    """Return what runs a model's loads, or None if quantplug does not serve the model."""
    return vars(model).get("quantplug_loading")


def _check_no_bias_is_dropped(loader: LayerLoader[Any], joiner: TensorJoiner) -> None:
    """Refuse a bias, other than zeros, for a linear layer that was built with none. Many classes skip it in silence."""
    dropped = loader.stored_modules & joiner.biased_modules
    if dropped and isinstance(loader.layer, LinearBase) and getattr(loader.layer, "bias", None) is None:
        raise CheckpointError(f"{min(dropped)}.bias is not zero, but the model's config gives that layer no bias")


def _has_scaled_cache(layer: nn.Module) -> bool:
    """Return whether a module is an attention layer whose KV cache is FP8, under scales that a checkpoint gives."""
    return isinstance(layer, AttentionLayerBase) and getattr(layer, "kv_cache_dtype", None) in ("fp8", "fp8_e4m3")


def _has_loaded_scale(layer: Any) -> bool:
    """Return whether an attention layer has received the scale of its keys. vLLM's initial value is negative."""
    return isinstance(getattr(layer, "quant_method", None), BaseKVCacheMethod) and bool(layer.k_scale > 0)
