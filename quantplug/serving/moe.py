"""The mixture-of-experts method of every format. layer.py tells the steps."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from quantplug import module_names
from quantplug.checkpoint.targets import Role
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import require, require_shape
from quantplug.formats.experts import half_rows
from quantplug.formats.joining import decode_together
from quantplug.kernels.activations import CLAMPED_GATE
from quantplug.layers.parts import Part, Weight, register_tensors
from quantplug.layers.stacks import Addition, apply_stacks, prepare_stacks
from quantplug.packing import row_chunks
from quantplug.scheme import FLOAT_DTYPES
from quantplug.serving.layer import LayerLoader
from quantplug.serving.moe_activations import activation_of
from quantplug.serving.state import ModelState
from quantplug.serving.tracking import StoredModule, TrackedWeight
from quantplug.weight import QuantWeight

GATE, UP, DOWN = ("w1", "w3", "w2")  # vLLM's names for an expert's projections
Projection = tuple[int, str]  # an expert's number among all ranks' experts, and one of those names

_PLAIN_DISPATCH = ("allgather_reducescatter", "naive")
_BATCH_VALUES = 1 << 27  # Experts are decoded whole, also for a rank's slice, so this bounds the memory that it takes.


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
    """Turns the experts of a layer into this rank's slices of them. `_slices` is keyed by `Projection`.

    Modules that can be decoded together wait there as `StoredModule`s, until the layer is complete.
    """

    _slices: dict[Projection, Any]

    def __init__(self, layer: Any, state: ModelState, dtype: torch.dtype) -> None:
        super().__init__(layer, state, state.layer_name(layer, layer.layer_name), dtype)
        self._moe = layer.moe_config
        self.first_projections = (GATE, UP) if self._moe.is_act_and_mul else (GATE,)  # of an expert's first GEMM
        # In gpt-oss's files and adapters, the rows of gate and up alternate. We keep gate above up.
        self.is_interleaved = self._moe.activation.value == CLAMPED_GATE
        self.class_transposes = getattr(layer, "is_fused_checkpoint_transposed", False)
        self.has_biases = self._moe.has_bias
        self._projections = (*self.first_projections, DOWN)
        usual_names = module_names.EXPERT_PROJECTIONS[0][-len(self._projections) :]
        self.shard_ids = dict(zip(usual_names, self._projections, strict=True))  # by a projection's usual name
        self._names = {GATE: layer.ckpt_gate_proj_name, UP: layer.ckpt_up_proj_name, DOWN: layer.ckpt_down_proj_name}
        by_place = {layer.expert_map_manager.map_global_to_local(each): each for each in range(self._moe.num_experts)}
        self.own_experts = [by_place[place] for place in range(self._moe.num_local_experts)]  # this rank's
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
        elif len(loaded_weight) == len(self.own_experts):
            by_expert = dict(zip(self.own_experts, loaded_weight, strict=True))
        else:
            self.check_expert_count(weight_name, loaded_weight.shape)
            by_expert = dict(enumerate(loaded_weight))
        own = [expert for expert in by_expert if expert in self.own_experts]
        for expert in own:
            self.receive(by_expert[expert], (expert, shard_id))
        return bool(own)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def receive_matrix(self, expert: int, projection: str, weight: Tensor) -> None:
        """Take one expert's projection, by its usual name, if this rank holds the expert. It may be gate and up."""
        with with_layer_name(self.name):
            shards = self._own_shards(expert, projection, weight)
        for shard_id, matrix in shards.items():
            self.receive(matrix, (expert, shard_id))

    def receive_bias(self, expert: int, projection: str, bias: Tensor) -> None:
        """Copy this rank's share of the bias of one expert's projection into the layer. Refuse a wrong shape."""
        require({"bias": bias}, "bias", FLOAT_DTYPES, axes=1)
        for shard_id, whole in self._own_shards(expert, projection, bias).items():
            require_shape("bias", whole, self._whole_shape(shard_id)[:1], "the model's config")
            place = self.own_experts.index(expert)
            if shard_id == DOWN:  # the ranks' results are summed, so only one rank adds it
                self.layer.w2_bias.data[place] = whole if self._moe.tp_rank == 0 else 0
            else:
                halves = self.layer.w13_bias.data[place].chunk(len(self.first_projections))
                halves[self.first_projections.index(shard_id)].copy_(whole.chunk(self._moe.tp_size)[self._moe.tp_rank])

    def check_expert_count(self, name: str, shape: Sequence[int]) -> None:
        """Raise unless the first axis of a tensor with this shape runs over all experts of the layer."""
        if tuple(shape[:1]) != (self._moe.num_experts,):
            found = shape[0] if shape else "no"
            raise CheckpointError(f"{name} holds {found} experts, but the model's config has {self._moe.num_experts}")

    def stored_name(self, projection: str) -> str:
        """Return the class's name for a projection with this usual name. Refuse a gate if the experts have none."""
        return self._names[self._shard_id(projection)]

    def module_name(self, shard: Projection) -> str:
        expert, projection = shard
        return f"{self.name}.{expert}.{self._names[projection]}"

    def fill_with_dummies(self) -> None:
        for shard in product(self.own_experts, self._projections):
            self.receive(self._dummy(self.module_name(shard), *self._whole_shape(shard[1])), shard)

    def _keep_stored(self, weight: TrackedWeight, shard: Projection) -> None:
        """Let a module wait for others of its kind. A recipe must see each alone, since it may scale a whole matrix."""
        module = weight.modules[0]
        fits = weight.is_as_stored and module.shape == self._whole_shape(shard[1])
        if fits and module.kind is not None and not self.state.options.recipe:
            self._slices[shard] = module
        else:
            super()._keep_stored(weight, shard)

    def _decode_waiting(self) -> None:
        """Replace the modules that wait in `_slices` by this rank's slices, in batches of one projection and kind."""
        waiting: defaultdict[tuple[str, Hashable], list[Projection]] = defaultdict(list)
        for shard, module in self._slices.items():
            if isinstance(module, StoredModule):
                waiting[shard[1], module.kind].append(shard)
        for (projection, _), shards in waiting.items():
            rows, columns = self._whole_shape(projection)
            for batch in row_chunks(len(shards), rows * columns, values=_BATCH_VALUES):
                self._decode_batch(shards[batch])

    def _decode_batch(self, shards: list[Projection]) -> None:
        """Replace like modules by this rank's slices of them. They are decoded and cut as one matrix, if possible."""
        assert self.state.format
        modules: list[StoredModule] = [self._slices[shard] for shard in shards]
        tensors = [module.tensors for module in modules]
        joined = decode_together(self.state.format, tensors, modules[0].name, modules[0].shape[0], self.device)
        if joined is None:
            for shard, module in zip(shards, modules, strict=True):
                with with_layer_name(self.module_name(shard)):
                    self._keep_slice(module.decode(self.device), shard)
            return
        own = self._own_slice(joined, shards[0])
        assert isinstance(own, QuantWeight)
        rows = own.out_features // len(shards)
        for place, shard in enumerate(shards):
            self._slices[shard] = own.slice_rows(place * rows, (place + 1) * rows)

    def _keep_slice(self, weight: Weight, shard: Projection) -> None:
        projection = shard[1]
        if tuple(weight.shape) != self._whole_shape(projection):
            raise CheckpointError(
                f"the weight is {list(weight.shape)}, but the expert is {list(self._whole_shape(projection))}; "
                "check that the config belongs to these weights"
            )
        self._slices[shard] = self._own_slice(weight, shard)

    def _own_slice(self, weight: Weight, shard: Projection) -> Weight:
        """Apply the options to a projection of one expert, or of several joined by rows. Return this rank's slice."""
        projection = shard[1]
        weight = self.state.apply_options(weight, self.module_name(shard), Role.LINEAR, self.dtype, self.device)
        width = self._moe.intermediate_size_per_partition
        start = self._moe.tp_rank * width
        if not isinstance(weight, QuantWeight):
            own: Weight = weight.narrow(1 if projection == DOWN else 0, start, width)
        elif projection == DOWN:
            own = weight.slice_columns(start, start + width)
        else:
            rows = torch.arange(weight.out_features, device=weight.device).view(-1, self._moe.tp_size, width)
            own = weight.take_rows(rows[:, self._moe.tp_rank].flatten()).without_unused_scales()
        return own.to(self.device, copy=True)  # a view would keep all ranks' rows

    def _is_complete(self) -> bool:
        return len(self._slices) == len(self.own_experts) * len(self._projections)

    def _missing(self) -> str | None:
        if self._is_complete():
            return None
        absent = (
            shard for shard in product(reversed(self.own_experts), self._projections) if shard not in self._slices
        )
        return f"{self.module_name(next(absent))}: the checkpoint has no weights for it"

    def _prepare_parts(self, staged: nn.Module) -> tuple[Part, ...]:
        self._decode_waiting()
        weights = {each: [self._slices[expert, each] for expert in self.own_experts] for each in self._projections}
        with with_layer_name(self.name):
            if UP in weights:
                stacks = prepare_stacks(staged, weights[GATE], weights[UP], weights[DOWN], self.dtype)
            else:  # with no gate, vLLM gives the up projection the gate's name
                stacks = prepare_stacks(staged, [], weights[GATE], weights[DOWN], self.dtype)
        if self._moe.is_lora_enabled:  # vLLM's modular kernel reads the number of experts from these, and no more
            stand_in = torch.empty(len(self.own_experts), 0, 0, device=self.device)
            register_tensors(staged, {"w13_weight": stand_in, "w2_weight": stand_in.clone()})
        return stacks

    def _shard_id(self, projection: str) -> str:
        if projection not in self.shard_ids:
            raise CheckpointError("the checkpoint's experts have a gate, but the model's have none")
        return self.shard_ids[projection]

    def _own_shards(self, expert: int, projection: str, tensor: Tensor) -> dict[str, Tensor]:
        """Return a weight or a bias by shard id, with gate and up apart. It is empty for another rank's expert."""
        if expert >= self._moe.num_experts:
            raise CheckpointError(f"the checkpoint has expert {expert}, but the model only {self._moe.num_experts}")
        if expert not in self.own_experts:
            return {}
        if projection != module_names.GATE_UP:
            return {self._shard_id(projection): tensor}
        halves = module_names.unfused_projections([projection])
        return {self._shard_id(half): tensor[half_rows(len(tensor), half, self.is_interleaved)] for half in halves}

    def _whole_shape(self, projection: str) -> tuple[int, int]:
        """Return the rows and columns of an expert's projection, before it is split among ranks."""
        hidden = self._moe.hidden_dim
        inner = self._moe.intermediate_size_per_partition * self._moe.tp_size
        return (hidden, inner) if projection == DOWN else (inner, hidden)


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
