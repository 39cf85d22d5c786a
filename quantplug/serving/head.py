"""Quantized copies of a head whose own weight has to stay: for the option `head`, and for a drafter."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from quantplug.checkpoint.targets import Role
from quantplug.errors import OptionError
from quantplug.layers.parts import Part, apply_parts, prepare_parts
from quantplug.module_names import EMBEDDING
from quantplug.quantizers import quantize
from quantplug.scheme import Scheme
from quantplug.serving import internals
from quantplug.serving.layer import layer_loaders, overwrite_parameters
from quantplug.serving.linear import LinearLoader
from quantplug.serving.state import ModelState

logger = logging.getLogger(__name__)


class QuantizedCopy:
    """A quantized copy of a weight that may change. It is no part of a model, so vLLM neither loads nor discards it."""

    def __init__(self, read_weight: Callable[[], Tensor], scheme: Scheme) -> None:
        self._read_weight = read_weight
        self._scheme = scheme
        self._host = nn.Module()
        self._parts: tuple[Part, ...] = ()

    @property
    def mebibytes(self) -> float:
        """The memory that the copy takes."""
        return sum(tensor.nbytes for tensor in self._host.parameters()) / 2**20

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`."""
        return apply_parts(self._host, self._parts, x, bias)

    @torch.no_grad()
    def refresh(self) -> None:
        """Quantize the weight anew. A later copy overwrites the first, which a drafter's graph may hold."""
        dense = self._read_weight()
        staged = nn.Module()
        parts = prepare_parts(staged, [quantize(dense, self._scheme)], dense.dtype)
        if parts == self._parts:
            overwrite_parameters(self._host, staged)
        else:
            self._host = staged
            self._parts = parts


class HeadCopyMethod(UnquantizedEmbeddingMethod):
    """Computes the logits from a quantized copy of a head that vLLM loads dense.

    That serves a head that shares the embedding's weight, one whose class builds it dense, and one that vLLM
    quantizes again for a drafter.
    """

    def __init__(self, head: Any, scheme: Scheme) -> None:
        super().__init__()
        self.is_stale = True
        self._copy = QuantizedCopy(lambda: head.weight.data, scheme)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the logits."""
        if self.is_stale:  # the model's `load_weights` was called outside a reload
            self.refresh()
        return self._copy.apply(x, bias)

    def refresh(self) -> None:
        """Quantize the dense weight anew."""
        self._copy.refresh()
        self.is_stale = False


def set_up_head(model: nn.Module, state: ModelState, model_config: Any) -> HeadCopyMethod | None:
    """Make the option `head` take effect in a model that was just built, and refuse a head that cannot be served.

    Returns the head's new method, if the option needs a copy.
    """
    is_quantized = any(
        isinstance(loader, LinearLoader) and (loader.role is Role.HEAD or loader.is_head_too)
        for loader in layer_loaders(model)
    )
    is_generative = model_config.runner_type != "pooling"
    if is_generative and (is_quantized or state.options.head) and model_config.head_dtype != model_config.dtype:
        raise OptionError(
            f"head_dtype is {model_config.head_dtype}, but a quantized head computes in {model_config.dtype}; "
            "drop head_dtype, or keep the head dense"
        )
    if state.options.head is None or is_quantized or not get_pp_group().is_last_rank:
        return None
    head = _find_dense_head(model) if is_generative else None
    if head is None:
        raise OptionError(f"the option 'head' cannot apply: {type(model).__name__} has no head over a vocabulary")
    logger.info("The head's dense weight stays, and logits come from a copy in %s", state.options.head)
    method = HeadCopyMethod(head, state.options.head)
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and layer.weight is head.weight:
            layer.quant_method = method  # a class may compute the logits from either of two tied layers
    internals.call_after_every_load(head, method.refresh)
    return method


def _find_dense_head(model: nn.Module) -> Any:
    """Return the layer that the logits come from: the head, or else the token embedding. None if there is neither."""
    tables = {name: layer for name, layer in model.named_modules() if isinstance(layer, VocabParallelEmbedding)}
    heads = [layer for layer in tables.values() if isinstance(layer, ParallelLMHead)]
    embeddings = [layer for name, layer in tables.items() if EMBEDDING.search(name)]
    return next(iter(heads + embeddings), None)
