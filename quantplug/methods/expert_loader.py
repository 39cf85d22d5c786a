"""Turns the experts of a layer into this rank's share of them."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.methods.collector import Collector
from quantplug.methods.config import QuantplugConfig
from quantplug.methods.quirks import check_routers
from quantplug.parts import Weight
from quantplug.quantizer import quantize
from quantplug.weight import QuantWeight

Projection = tuple[int, str]  # an expert's number among all ranks', and one of these:
GATE, UP, DOWN = PROJECTIONS = ("w1", "w3", "w2")


class ExpertLoader(Collector[Projection]):
    def __init__(self, config: QuantplugConfig, layer: Any, dtype: torch.dtype) -> None:
        self._moe = layer.moe_config
        places = {layer._map_global_expert_id_to_local_expert_id(e): e for e in range(self._moe.num_experts)}
        self._own = [places[place] for place in range(self._moe.num_local_experts)]
        self._names = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
        self._pieces: dict[Projection, QuantWeight] = {}
        super().__init__(config, layer.layer_name, dtype, len(PROJECTIONS) * len(self._own))

    def own_tensors(
        self, name: str, tensor: Tensor, projection: str, expert: int
    ) -> Iterator[tuple[Tensor, Projection]]:
        """What this rank needs of a tensor, which holds one expert or, in Llama 4, all or all of this rank's."""
        if not self.has_received:
            check_routers(self.prefix, self.config.census)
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
                # Llama 4 stores the down projection's scales on the other axis.
                yield own.squeeze(0) if name == "weight_scale" else own, (number, projection)

    def finish(self, layer: Any, device: torch.device) -> list[list[QuantWeight]]:
        """This rank's gate, up and down projections."""
        self._decode_the_rest(layer, device)
        for shard in product(self._own, PROJECTIONS):
            if self.wants_dummies:
                self._place(layer, self._dummy(self._label(shard), *self._shape(shard), device), shard, device)
            if shard not in self._pieces:
                raise CheckpointError(f"{self._label(shard)}: the checkpoint has no weights for it")
        return [[self._pieces[expert, projection].to(device) for expert in self._own] for projection in PROJECTIONS]

    def clear(self) -> None:
        super().clear()
        self._pieces = {}

    def _label(self, shard: Projection) -> str:
        return f"{self.prefix}.{shard[0]}.{self._names[shard[1]]}"

    def _slots(self, shard: Projection) -> tuple[Projection]:
        return (shard,)

    def _shape(self, shard: Projection) -> tuple[int, int]:
        hidden, inner = self._moe.hidden_dim, self._moe.intermediate_size_per_partition * self._moe.tp_size
        return (hidden, inner) if shard[1] == DOWN else (inner, hidden)

    def _place(self, layer: Any, weight: Weight, shard: Projection, device: torch.device) -> None:
        if tuple(weight.shape) != self._shape(shard):
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the expert is {list(self._shape(shard))}; "
                "check that the config belongs to these weights"
            )
        if not isinstance(weight, QuantWeight):
            if self.config.recipe is None:
                raise CheckpointError("it is dense, but the experts of one layer must be all dense or all quantized")
            weight = quantize(weight.to(device), self.config.recipe)
        width = self._moe.intermediate_size_per_partition
        share = self._moe.tp_rank * width, (self._moe.tp_rank + 1) * width
        piece = weight.slice_columns(*share) if shard[1] == DOWN else weight.slice_rows(*share).without_unused_scales()
        self._pieces[shard] = piece.to(device, copy=True)  # a view would keep all ranks' rows
