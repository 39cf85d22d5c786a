"""The mixture-of-experts method of every format. layer.py tells the steps."""

from collections.abc import Mapping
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
from quantplug.formats import Format
from quantplug.formats.base import require, require_present, require_shape
from quantplug.kernels.activations import CLAMPED_GATE
from quantplug.layers.parts import Part, Weight, register_tensors
from quantplug.layers.stacks import Addition, apply_stacks, prepare_stacks
from quantplug.module_names import EXPERT_BIASES, FUSED_WEIGHTS
from quantplug.scheme import FLOAT_DTYPES
from quantplug.serving.layer import LayerLoader
from quantplug.serving.moe_activations import activation_of
from quantplug.serving.state import ModelState
from quantplug.weight import QuantWeight

GATE, UP, DOWN = ("w1", "w3", "w2")  # vLLM's names for an expert's projections
Projection = tuple[int, str]  # an expert's number among all ranks' experts, and one of those names

_PLAIN_DISPATCH = ("allgather_reducescatter", "naive")


class QuantplugMoEMethod(FusedMoEMethodBase):
    """Creates and calls the quantized experts of one layer."""

    moe_kernel: Any  # None unless LoRA is on

    def __init__(self, state: ModelState, moe: Any) -> None:
        super().__init__(moe)
        self._state = state

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """Give the layer an `ExpertLoader` with its empty placeholders, and dense biases if the model has them."""
        loader = layer.quantplug = ExpertLoader(layer, self._state, params_dtype)
        self._activation = activation_of(layer) or ""
        if not self.moe.has_bias:
            return
        first_width = len(loader.first_projections) * intermediate_size_per_partition
        for name, width in (("w13_bias", first_width), ("w2_bias", hidden_size)):
            bias = nn.Parameter(torch.zeros(num_experts, width, dtype=params_dtype), requires_grad=False)
            layer.register_parameter(name, bias)
            set_weight_attrs(bias, extra_weight_attrs)

    def process_weights_after_loading(self, layer: Any) -> None:
        """Under LoRA, wrap the experts in the kind of kernel that vLLM gives adapters to."""
        if self.moe.is_lora_enabled and self.moe_kernel is None:
            from quantplug.serving.moe_lora import adaptable_kernel  # its imports are slow

            self.moe_kernel = adaptable_kernel(self.moe, partial(self._run, layer))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Return None: vLLM's own kernels never see these weights."""
        return

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Any:
        """Return the weighted sum of each token's experts.

        vLLM runs shared experts itself, and under data parallelism it gathers all ranks' tokens.
        """
        if self.moe_kernel is not None:
            return self.moe_kernel.apply(
                x,
                layer.w13_weight,
                layer.w2_weight,
                topk_weights,
                topk_ids,
                layer.activation,
                layer.global_num_experts,
                layer.expert_map,
                layer.apply_router_weight_on_input,
            )
        if not layer.apply_router_weight_on_input:
            return self._run(layer, x, topk_ids, topk_weights)
        weighted = (x[:, None] * topk_weights[..., None]).to(x.dtype)
        y = self._run(layer, weighted, topk_ids[..., None], None)
        return y[:, 0] if y.shape[1] == 1 else y.sum(1)

    def _run(
        self,
        layer: Any,
        x: Tensor,
        ids: Tensor,
        weights: Tensor | None,
        additions: tuple[Addition, Addition] | None = None,
    ) -> Tensor:
        """Run this rank's experts on the tokens that `ids` routes to them. `additions` are LoRA's, one a GEMM."""
        if ids.dtype not in (torch.int32, torch.int64):
            ids = ids.int()
        if layer.expert_map is not None:
            ids = torch.where(ids < 0, -1, layer.expert_map[ids])  # -1 for other ranks' experts too
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else ()
        if additions and layer.quantplug.is_interleaved:
            additions = partial(_add_interleaved, additions[0]), additions[1]
        return apply_stacks(layer, layer.quantplug.parts, x, ids, weights, self._activation, biases, additions)


class ExpertLoader(LayerLoader[Projection]):
    """Turns the experts of a layer into this rank's slices of them. `_slices` is keyed by `Projection`."""

    def __init__(self, layer: Any, state: ModelState, dtype: torch.dtype) -> None:
        super().__init__(layer, state, state.layer_name(layer, layer.layer_name), dtype)
        self._moe = layer.moe_config
        self.first_projections = (GATE, UP) if self._moe.is_act_and_mul else (GATE,)  # of an expert's first GEMM
        # In gpt-oss's files and adapters, the rows of gate and up alternate. We keep gate above up.
        self.is_interleaved = self._moe.activation.value == CLAMPED_GATE
        self._projections = (*self.first_projections, DOWN)
        self._names = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
        by_place = {layer.expert_map_manager.map_global_to_local(each): each for each in range(self._moe.num_experts)}
        self._experts = [by_place[place] for place in range(self._moe.num_local_experts)]  # this rank's
        for name in ("w13_weight", "w2_weight"):
            self.add_placeholder(name, self.weight_loader)

    def weight_loader(
        self,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """Take one projection from the model's `load_weights`, and return whether this rank holds its expert.

        Llama 4's class passes that projection of all experts at once, or of all of this rank's.
        """
        if shard_id not in self._projections:
            raise CheckpointError(f"{weight_name}: quantplug does not read an expert's projection {shard_id!r}")
        if loaded_weight.dim() < 3:
            by_expert = {expert_id: loaded_weight}
        elif len(loaded_weight) == len(self._experts):
            by_expert = dict(zip(self._experts, loaded_weight, strict=True))
        else:
            self._check_expert_count(weight_name, loaded_weight)
            by_expert = dict(enumerate(loaded_weight))
        own = [expert for expert in by_expert if expert in self._experts]
        for expert in own:
            self.receive(by_expert[expert], (expert, shard_id))
        return bool(own)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def receive_fused(self, fmt: Format, tensors: Mapping[str, Tensor]) -> None:
        """Decode this rank's experts from the quantized tensors that hold all experts of the layer."""
        with with_layer_name(self.name):
            for name in fmt.fused_names:
                self._check_expert_count(name, require_present(tensors, name))
        for expert in self._experts:
            own = {name: tensors[name][expert : expert + 1].to(self.device) for name in fmt.fused_names}
            with with_layer_name(self.name):
                weights = StoredLayer.unfuse(fmt, own)
            for projection, weight in zip(self._projections, weights, strict=True):
                self.receive(weight, (expert, projection))

    def receive_interleaved(self, name: str, tensor: Tensor) -> str:
        """Take one of gpt-oss's dense tensors that hold all experts, and return the name of the parameter it fills.

        The weights are `[experts, in, out]`. gpt-oss's class would copy them into the parameter with no loader.
        """
        with with_layer_name(self.name):
            self._check_expert_count(name, tensor)
            if name in EXPERT_BIASES:
                return self._receive_bias(name, tensor)
        is_down = name == FUSED_WEIGHTS[1]
        for expert in self._experts:
            matrix = tensor[expert].to(self.device).T
            if is_down:
                self.receive(matrix, (expert, DOWN))
            else:
                self.receive(matrix[0::2], (expert, GATE))
                self.receive(matrix[1::2], (expert, UP))
        return "w2_weight" if is_down else "w13_weight"

    def module_name(self, shard: Projection) -> str:
        expert, projection = shard
        return f"{self.name}.{expert}.{self._names[projection]}"

    def fill_with_dummies(self) -> None:
        for shard in product(self._experts, self._projections):
            self.receive(self._dummy(self.module_name(shard), *self._whole_shape(shard[1])), shard)

    def _keep_slice(self, weight: Weight, shard: Projection) -> None:
        projection = shard[1]
        if tuple(weight.shape) != self._whole_shape(projection):
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the expert is {list(self._whole_shape(projection))}; "
                "check that the config belongs to these weights"
            )
        weight = self.state.apply_options(weight, self.module_name(shard), Role.LINEAR, self.dtype, self.device)
        width = self._moe.intermediate_size_per_partition
        start = self._moe.tp_rank * width
        if not isinstance(weight, QuantWeight):
            own: Weight = weight.narrow(1 if projection == DOWN else 0, start, width)
        elif projection == DOWN:
            own = weight.slice_columns(start, start + width)
        else:
            own = weight.slice_rows(start, start + width).without_unused_scales()
        self._slices[shard] = own.to(self.device, copy=True)  # a view would keep all ranks' rows

    def _missing(self) -> str | None:
        count = len(self._experts) * len(self._projections)
        if len(self._slices) == count:
            return None
        # From the end, where the gap usually is: this runs after each weight.
        absent = (shard for shard in product(reversed(self._experts), self._projections) if shard not in self._slices)
        return f"{self.module_name(next(absent))}: the checkpoint has no weights for it"

    def _prepare_parts(self, staged: nn.Module) -> tuple[Part, ...]:
        weights = {each: [self._slices[expert, each] for expert in self._experts] for each in self._projections}
        with with_layer_name(self.name):
            if UP in weights:
                stacks = prepare_stacks(staged, weights[GATE], weights[UP], weights[DOWN], self.dtype)
            else:  # with no gate, vLLM gives the up projection the gate's name
                stacks = prepare_stacks(staged, [], weights[GATE], weights[DOWN], self.dtype)
        if self._moe.is_lora_enabled:  # vLLM's modular kernel reads the number of experts from these, and no more
            stand_in = torch.empty(len(self._experts), 0, 0, device=self.device)
            register_tensors(staged, {"w13_weight": stand_in, "w2_weight": stand_in.clone()})
        return stacks

    def _receive_bias(self, name: str, tensor: Tensor) -> str:
        """Copy this rank's share of one of gpt-oss's biases into the layer, and return the parameter's name."""
        inner, hidden = self._whole_shape(GATE)
        is_down = name == EXPERT_BIASES[1]
        shape = (self._moe.num_experts, hidden if is_down else 2 * inner)
        require_shape(name, require({name: tensor}, name, FLOAT_DTYPES), shape, "the model's config")
        own = tensor[self._experts]
        if is_down:  # the ranks' results are summed, so only one rank adds it
            self.layer.w2_bias.data.copy_(own if self._moe.tp_rank == 0 else torch.zeros_like(own))
            return "w2_bias"
        own = own.chunk(self._moe.tp_size, 1)[self._moe.tp_rank]
        self.layer.w13_bias.data.copy_(_deinterleave(own))
        return "w13_bias"

    def _whole_shape(self, projection: str) -> tuple[int, int]:
        """Return the rows and columns of an expert's projection, before it is split among ranks."""
        hidden = self._moe.hidden_dim
        inner = self._moe.intermediate_size_per_partition * self._moe.tp_size
        return (hidden, inner) if projection == DOWN else (inner, hidden)

    def _check_expert_count(self, name: str, tensor: Tensor) -> None:
        if tensor.shape[:1] != (self._moe.num_experts,):
            raise CheckpointError(
                f"{name!r} is {list(tensor.shape)}, but the model's config has {self._moe.num_experts} experts"
            )


def unsupported_feature(layer: Any) -> str | None:
    """Return the feature of a mixture-of-experts layer that our method lacks, or None if it can serve the layer."""
    moe = layer.moe_config
    parallel = moe.moe_parallel_config
    if activation_of(layer) is None:
        return f"the activation {moe.activation.value}"
    if (parallel.dp_size > 1 or parallel.sp_size > 1) and parallel.all2all_backend not in _PLAIN_DISPATCH:
        return f"--all2all-backend {parallel.all2all_backend}"
    if parallel.pcp_size > 1:
        return "context parallelism"
    if parallel.enable_eplb:
        return "expert load balancing"
    return None


def _deinterleave(values: Tensor) -> Tensor:
    """Reorder the last axis from gate, up, gate, up to all of the gate, then all of the up projection."""
    return torch.cat([values[..., 0::2], values[..., 1::2]], -1)


def _add_interleaved(adapter: Addition, x: Tensor, y: Tensor) -> Tensor:
    """Add an adapter whose gate and up outputs alternate to `y`, which has them in halves."""
    interleaved = torch.stack(y.chunk(2, -1), -1).flatten(-2)
    return _deinterleave(adapter(x, interleaved))
