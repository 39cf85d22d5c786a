"""The mixture-of-experts method of every format. loading.py tells the steps."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from quantplug.checkpoint.stored_layer import StoredLayer
from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import require, require_present, require_shape
from quantplug.kernels.base import CLAMPED_GATE
from quantplug.layers.parts import Weight, register_tensors
from quantplug.layers.stacks import Addition, apply_stacks, prepare_stacks
from quantplug.methods.base_config import CheckpointQuantConfig
from quantplug.methods.loading import LayerLoader, Receiver, install_prepared, placeholders, start_loading
from quantplug.methods.moe_activations import activation_of
from quantplug.module_names import EXPERT_BIASES
from quantplug.scheme import FLOAT_DTYPES
from quantplug.weight import QuantWeight

Projection = tuple[int, str]  # an expert's number among all ranks', and one of these:
GATE, UP, DOWN = ("w1", "w3", "w2")


class QuantplugMoEMethod(FusedMoEMethodBase):
    moe_kernel: Any  # only under LoRA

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
        loader = ExpertLoader(self.quant_config, layer, params_dtype)
        start_loading(layer, loader, _weight_loader_for, prefixes=("w13_", "w2_"))
        # gpt-oss's class calls no loader, but copies this rank's slice of all experts into these.
        layer.w13_weight.copy_ = partial(loader.receive_sliced, loader.projections[:-1], layer.w13_weight.device)
        layer.w2_weight.copy_ = partial(loader.receive_sliced, (DOWN,), layer.w2_weight.device)
        widths = {"w13_bias": len(loader.projections[:-1]) * intermediate_size_per_partition, "w2_bias": hidden_size}
        for name, width in widths.items() if self.moe.has_bias else ():
            bias = nn.Parameter(torch.zeros(num_experts, width, dtype=params_dtype), requires_grad=False)
            layer.register_parameter(name, bias)
            set_weight_attrs(bias, extra_weight_attrs)
        self._activation = activation_of(layer) or ""

    def process_weights_after_loading(self, layer: Any) -> None:
        if waiting := placeholders(layer):
            loader: ExpertLoader = layer.quantplug_loader
            (gate, up, down), staged = loader.collect_slices(layer, next(iter(waiting.values())).device), nn.Module()
            with with_layer_name(loader.prefix):
                stacks = prepare_stacks(staged, gate, up, down, loader.dtype)
            del gate, up, down
            if loader.alternates and self.moe.has_bias:
                layer.w13_bias.data = _in_halves(layer.w13_bias.data, 1)
            if self.moe.is_lora_enabled:
                self._offer_to_adapters(layer, staged)
            install_prepared(layer, staged, stacks)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Any:
        """vLLM runs shared experts itself, and under data parallelism it gathers all ranks' tokens."""
        if self.moe_kernel is not None:
            routing = topk_weights, topk_ids, layer.activation, layer.global_num_experts, layer.expert_map
            weights = layer.w13_weight, layer.w2_weight
            return self.moe_kernel.apply(x, *weights, *routing, layer.apply_router_weight_on_input)
        if not layer.apply_router_weight_on_input:
            return self._run(layer, x, topk_ids, topk_weights)
        y = self._run(layer, (x[:, None] * topk_weights[..., None]).to(x.dtype), topk_ids[..., None], None)
        return y[:, 0] if y.shape[1] == 1 else y.sum(1)

    def _run(
        self,
        layer: Any,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        additions: tuple[Addition, Addition] | None = None,
    ) -> Tensor:
        ids = ids if ids.dtype in (torch.int32, torch.int64) else ids.int()
        if layer.expert_map is not None:
            ids = torch.where(ids < 0, -1, layer.expert_map[ids])  # -1 for other ranks' experts too
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else ()
        if additions and layer.quantplug_loader.alternates:
            additions = partial(_add_alternating, additions[0]), additions[1]
        return apply_stacks(layer, layer.quantplug_parts, x, ids, weights, self._activation, biases, additions)

    def _offer_to_adapters(self, layer: Any, staged: nn.Module) -> None:
        from quantplug.methods.moe_lora import adaptable_kernel

        self.moe_kernel = self.moe_kernel or adaptable_kernel(self.moe, partial(self._run, layer))
        counted = torch.empty(self.moe.num_local_experts, 0, 0, device=next(staged.parameters()).device)
        register_tensors(staged, {"w13_weight": counted, "w2_weight": counted.clone()})  # vLLM reads no more of them


class ExpertLoader(LayerLoader[Projection]):
    """Turns the experts of a layer into this rank's slices of them."""

    def __init__(self, config: CheckpointQuantConfig, layer: Any, dtype: torch.dtype) -> None:
        self._moe = layer.moe_config
        places = {layer._map_global_expert_id_to_local_expert_id(e): e for e in range(self._moe.num_experts)}
        self._own = [places[place] for place in range(self._moe.num_local_experts)]
        self._names = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
        self.projections = (GATE, UP, DOWN) if self._moe.is_act_and_mul else (GATE, DOWN)  # vLLM's names
        self._slices: dict[Projection, Weight] = {}
        self._was_loaded = False
        self.alternates = self._moe.activation.value == CLAMPED_GATE  # vLLM then has gate and up in alternate rows
        super().__init__(config, layer.layer_name, dtype, len(self.projections) * len(self._own))

    def own_tensors(
        self, name: str, tensor: Tensor, projection: str, expert: int
    ) -> Iterator[tuple[Tensor, Projection]]:
        """What this rank needs of a tensor, which holds one expert or, in Llama 4, all or all of this rank's."""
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

    def receive_sliced(self, projections: tuple[str, ...], device: torch.device, experts: Tensor) -> None:
        """Dense, and already cut to this rank. Groups then start at the cut."""
        self._start_receiving_all()
        for expert, matrices in zip(self._own, experts, strict=True):
            matrices = _in_halves(matrices, 0) if self.alternates and len(projections) == 2 else matrices
            for shard, matrix in zip(product([expert], projections), matrices.chunk(len(projections)), strict=True):
                name = self._module_name(shard)
                self._slices[shard] = self.config.as_asked(matrix.to(device), name, Role.LINEAR, self.dtype, device)

    def receive_fused(self, layer: Any, tensors: Mapping[str, Tensor]) -> None:
        """All of the layer's tensors, as the checkpoint has them, with the biases."""
        self._start_receiving_all()
        fmt, device, experts = self.config.format, layer.w2_bias.device, self._moe.num_experts
        inner, hidden = self._shape((0, GATE))
        for name, shape in zip(EXPERT_BIASES, ((experts, 2 * inner), (experts, hidden)), strict=True):
            require_shape(name, require(tensors, name, FLOAT_DTYPES), shape, "the model's config")
        if any(require_present(tensors, name).shape[:1] != (experts,) for name in fmt.fused_names):
            raise CheckpointError(f"the file does not hold the {experts} experts of the model's config")
        for expert in self._own:
            one = {name: tensors[name][expert : expert + 1].to(device) for name in fmt.fused_names}
            for projection, weight in zip(self.projections, StoredLayer.unfuse(fmt, one), strict=True):
                self._keep_slice(layer, weight, (expert, projection), device)
        gate_up, down = (tensors[name][self._own] for name in EXPERT_BIASES)
        layer.w13_bias.data.copy_(gate_up.chunk(self._moe.tp_size, 1)[self._moe.tp_rank])
        layer.w2_bias.data.copy_(down * (self._moe.tp_rank == 0))  # the ranks' results are summed

    def collect_slices(self, layer: Any, device: torch.device) -> list[list[Weight]]:
        """This rank's gate, up and down projections. The first is empty for experts with no gate."""
        self._decode_the_rest(layer, device)
        for shard in product(self._own, self.projections):
            if self.wants_dummies:
                self._keep_slice(
                    layer, self._dummy(self._module_name(shard), *self._shape(shard), device), shard, device
                )
            if shard not in self._slices:
                raise CheckpointError(f"{self._module_name(shard)}: the checkpoint has no weights for it")
        found = [[self._slices[expert, each].to(device) for expert in self._own] for each in self.projections]
        return [[], *found][-3:]

    def clear(self) -> None:
        super().clear()
        self._slices, self._was_loaded = {}, True

    def _start_receiving_all(self) -> None:
        if self._was_loaded:
            raise CheckpointError(
                f"{self.prefix}: vLLM's class for this model cannot reload experts; restart the engine"
            )
        self.has_received = True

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
        width = self._moe.intermediate_size_per_partition
        span = self._moe.tp_rank * width, (self._moe.tp_rank + 1) * width
        if not isinstance(weight, QuantWeight):
            own: Weight = weight.narrow(int(shard[1] == DOWN), span[0], width)
        else:
            own = weight.slice_columns(*span) if shard[1] == DOWN else weight.slice_rows(*span).without_unused_scales()
        self._slices[shard] = own.to(device, copy=True)  # a view would keep all ranks' rows


def _in_halves(alternating: Tensor, axis: int) -> Tensor:
    return alternating.unflatten(axis, (-1, 2)).transpose(axis, axis + 1).flatten(axis, axis + 1)


def _add_alternating(adapter: Addition, x: Tensor, y: Tensor) -> Tensor:
    return _in_halves(adapter(x, torch.stack(y.chunk(2, 2), 3).flatten(2)), 2)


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
