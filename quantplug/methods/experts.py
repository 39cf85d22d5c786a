"""The mixture-of-experts method, for all schemes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from quantplug.errors import blaming
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.expert_loader import ExpertLoader
from quantplug.methods.install import begin_layer, install
from quantplug.methods.placeholders import Delivery, placeholders, register_placeholders
from quantplug.stacks import apply_stacks, install_stacks


class QuantplugMoEMethod(FusedMoEMethodBase):
    def __init__(self, quant_config: QuantplugConfig, moe: Any) -> None:
        super().__init__(moe)
        self.quant_config = quant_config

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        begin_layer(layer, ExpertLoader(self.quant_config, layer, params_dtype))
        register_placeholders(layer, _receiver, prefixes=("w13_", "w2_"))

    def process_weights_after_loading(self, layer: Any) -> None:
        if waiting := placeholders(layer):
            loader: ExpertLoader = layer.quantplug_loader
            (gate, up, down), staged = loader.finish(layer, next(iter(waiting.values())).device), nn.Module()
            with blaming(loader.prefix):
                stacks = install_stacks(staged, gate, up, down, loader.dtype)
            del gate, up, down
            install(layer, staged, stacks)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """vLLM runs shared experts itself."""
        ids = topk_ids if topk_ids.dtype in (torch.int32, torch.int64) else topk_ids.int()
        if layer.expert_map is not None:
            ids = torch.where(ids < 0, -1, layer.expert_map[ids])  # -1 for other ranks' experts too
        stacks, activation = layer.quantplug_parts, layer.activation.value
        if not layer.apply_router_weight_on_input:
            return apply_stacks(layer, stacks, x, ids, topk_weights, activation)
        weighted = (x[:, None] * topk_weights[..., None]).to(x.dtype)
        y = apply_stacks(layer, stacks, weighted, ids[..., None], None, activation)
        return y[:, 0] if y.shape[1] == 1 else y.sum(1)


def _receiver(layer: nn.Module, name: str) -> Callable[..., bool]:
    delivery = Delivery(layer, name)

    def weight_loader(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        own = list(delivery.loader.own_tensors(name, loaded_weight, shard_id, expert_id))
        for tensor, shard in own:
            delivery(param, tensor, shard)
        return bool(own)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    return weight_loader
