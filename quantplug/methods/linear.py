"""The part of a `LinearMethod` that all schemes share. It serves output heads and embeddings too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantplug.methods.config import QuantplugConfig
from quantplug.methods.install import begin_layer, install
from quantplug.methods.loader import LayerLoader
from quantplug.methods.placeholders import Delivery, placeholders, register_placeholders
from quantplug.methods.shares import ShardId
from quantplug.parts import Weight, apply_parts, install_parts


class QuantplugLinearMethod(LinearMethodBase):
    """Keeps its state on the layer, so one instance may serve many."""

    def __init_subclass__(cls) -> None:
        register_weight_loader_v2_supported_method(cls)  # vLLM goes by the name of the class

    def __init__(self, quant_config: QuantplugConfig) -> None:
        self.quant_config = quant_config

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Registers a placeholder for each tensor that may come."""
        config = self.quant_config
        is_embedding = isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)
        prefix = getattr(layer, "prefix", "") or config.unnamed_layer(layer)
        loader = LayerLoader(
            config,
            prefix,
            list(output_partition_sizes),
            input_size_per_partition,
            input_size,
            params_dtype,
            extra_weight_attrs.get("weight_loader", _copy_into),
            is_embedding,
        )
        begin_layer(layer, loader)
        register_placeholders(layer, receiver)

    def process_weights_after_loading(self, layer: Any) -> None:
        if waiting := placeholders(layer):
            self._prepare(layer, next(iter(waiting.values())).device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, x.device)
        return apply_parts(layer, layer.quantplug_parts, x, bias)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        if layer.quantplug_parts is None:
            self._prepare(layer, input_.device)
        (table,) = layer.quantplug_parts
        return table.lookup(layer, input_)

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A quantized embedding is its own head."""
        self.quant_config.summary.forget(layer.quantplug_loader.prefix)
        embed_tokens.bias = getattr(layer, "bias", None)
        return embed_tokens

    def _loaded_parts(self, layer: Any, device: torch.device) -> list[Weight]:
        return layer.quantplug_loader.finish(layer, device)

    def _prepare(self, layer: Any, device: torch.device) -> None:
        loader: LayerLoader = layer.quantplug_loader
        weights, staged = [weight.to(device) for weight in self._loaded_parts(layer, device)], nn.Module()
        parts = install_parts(staged, weights, loader.dtype, for_lookups=loader.is_embedding)
        del weights
        if isinstance(layer, VocabParallelEmbedding) and not hasattr(staged, "weight"):
            # vLLM's LoRA layers ask it for its dtype and device.
            staged.weight = nn.Parameter(torch.empty(0, dtype=loader.dtype, device=device), requires_grad=False)
        install(layer, staged, parts)


def receiver(layer: nn.Module, name: str) -> Callable[..., None]:
    """A `weight_loader` that hands its tensor on whole."""
    delivery = Delivery(layer, name)

    def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        delivery(param, loaded_weight, loaded_shard_id)

    return weight_loader


def _copy_into(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)
