"""The mixture-of-experts method of every format. loading.py tells the steps."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError, blaming
from quantplug.layers.parts import Weight, apply_stacks, prepare_stacks
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.methods.loading import LayerLoader, Receiver, install_prepared, placeholders, start_loading
from quantplug.methods.unsupported import check_routers
from quantplug.weight import QuantWeight

Projection = tuple[int, str]  # an expert's number among all ranks', and one of these:
GATE, UP, DOWN = PROJECTIONS = ("w1", "w3", "w2")


class QuantplugMoEMethod(FusedMoEMethodBase):
    def __init__(self, quant_config: CheckpointQuantConfig, moe: Any) -> None:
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
        start_loading(
            layer, ExpertLoader(self.quant_config, layer, params_dtype), _weight_loader_for, prefixes=("w13_", "w2_")
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        if waiting := placeholders(layer):
            loader: ExpertLoader = layer.quantplug_loader
            (gate, up, down), staged = loader.collect_slices(layer, next(iter(waiting.values())).device), nn.Module()
            with blaming(loader.prefix):
                stacks = prepare_stacks(staged, gate, up, down, loader.dtype)
            del gate, up, down
            install_prepared(layer, staged, stacks)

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


class ExpertLoader(LayerLoader[Projection]):
    """Turns the experts of a layer into this rank's slices of them."""

    def __init__(self, config: CheckpointQuantConfig, layer: Any, dtype: torch.dtype) -> None:
        self._moe = layer.moe_config
        places = {layer._map_global_expert_id_to_local_expert_id(e): e for e in range(self._moe.num_experts)}
        self._own = [places[place] for place in range(self._moe.num_local_experts)]
        self._names = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
        self._slices: dict[Projection, QuantWeight] = {}
        super().__init__(config, layer.layer_name, dtype, len(PROJECTIONS) * len(self._own))

    def own_tensors(
        self, name: str, tensor: Tensor, projection: str, expert: int
    ) -> Iterator[tuple[Tensor, Projection]]:
        """What this rank needs of a tensor, which holds one expert or, in Llama 4, all or all of this rank's."""
        if not self.has_received:
            check_routers(self.prefix, self.config)
        if tensor.dim() < 3:
            by_expert = {expert: tensor}
        elif len(tensor) in (len(self._own), self._moe.num_experts):
            by_expert = dict(
                zip(self._own if len(tensor) == len(self._own) else range(len(tensor)), tensor, strict=True)
            )
        else:
            raise CheckpointError(f"{self.prefix}: {name!r} holds {len(tensor)} experts, not {self._moe.num_experts}")
        for number, own in by_expert.items():
            if number in self._own:
                yield self.config.format.unfused_tensor(name, own), (number, projection)

    def collect_slices(self, layer: Any, device: torch.device) -> list[list[QuantWeight]]:
        """This rank's gate, up and down projections."""
        self._decode_the_rest(layer, device)
        for shard in product(self._own, PROJECTIONS):
            if self.wants_dummies:
                self._keep_slice(
                    layer, self._dummy(self._module_name(shard), *self._shape(shard), device), shard, device
                )
            if shard not in self._slices:
                raise CheckpointError(f"{self._module_name(shard)}: the checkpoint has no weights for it")
        return [[self._slices[expert, projection].to(device) for expert in self._own] for projection in PROJECTIONS]

    def clear(self) -> None:
        super().clear()
        self._slices = {}

    def _module_name(self, shard: Projection) -> str:
        return f"{self.prefix}.{shard[0]}.{self._names[shard[1]]}"

    def _slots(self, shard: Projection) -> tuple[Projection]:
        return (shard,)

    def _shape(self, shard: Projection) -> tuple[int, int]:
        hidden, inner = self._moe.hidden_dim, self._moe.intermediate_size_per_partition * self._moe.tp_size
        return (hidden, inner) if shard[1] == DOWN else (inner, hidden)

    def _keep_slice(self, layer: Any, weight: Weight, shard: Projection, device: torch.device) -> None:
        if tuple(weight.shape) != self._shape(shard):
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the expert is {list(self._shape(shard))}; "
                "check that the config belongs to these weights"
            )
        weight = self.config.as_asked(weight, self._module_name(shard), Role.LINEAR, self.dtype, device)
        if not isinstance(weight, QuantWeight):
            raise CheckpointError("it is dense, but the experts of one layer must be all dense or all quantized")
        width = self._moe.intermediate_size_per_partition
        span = self._moe.tp_rank * width, (self._moe.tp_rank + 1) * width
        own = weight.slice_columns(*span) if shard[1] == DOWN else weight.slice_rows(*span).without_unused_scales()
        self._slices[shard] = own.to(device, copy=True)  # a view would keep all ranks' rows


def _weight_loader_for(layer: nn.Module, name: str) -> Callable[..., bool]:
    receiver = Receiver(layer, name)

    def weight_loader(
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        own = list(receiver.loader.own_tensors(name, loaded_weight, shard_id, expert_id))
        for tensor, shard in own:
            receiver(param, tensor, shard)
        return bool(own)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    return weight_loader
