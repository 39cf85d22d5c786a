"""Our experts as one of vLLM's modular kernels, which is the only form that it gives LoRA adapters to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from quantplug.layers.stacks import Addition

# Takes the tokens, vLLM's expert ids, their weights, and what to add to the two GEMMs' results.
Run = Callable[[Tensor, Tensor, Tensor | None, tuple[Addition, Addition] | None], Tensor]


def adaptable_kernel(moe: Any, run: Run) -> Any:
    dispatch: Any = maybe_make_prepare_finalize(moe, FUSED_MOE_UNQUANTIZED_CONFIG, allow_new_interface=True)
    return modular_kernel.FusedMoEKernel(dispatch, AdaptableExperts(moe, run))


class AdaptableExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    def __init__(self, moe: Any, run: Run) -> None:
        super().__init__(moe, FUSED_MOE_UNQUANTIZED_CONFIG)
        self._run = run
        experts, hidden, inner = moe.num_local_experts, moe.hidden_dim, moe.intermediate_size_per_partition
        shapes = {"w1": (experts, (1 + moe.is_act_and_mul) * inner, hidden), "w2": (experts, hidden, inner)}
        self._outlines = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}  # pick its tiles

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        adapters = self._adapters(topk_ids, topk_weights, expert_map) if self._lora_context else None
        weights = None if apply_router_weight_on_input else topk_weights  # vLLM has then applied them
        output.copy_(self._run(hidden_states, topk_ids, weights, adapters))

    def _adapters(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> tuple[Addition, Addition]:
        context: Any = self._lora_context
        # We weight each expert's result afterwards, with its adapter's share.
        shared: Any = {"topk_weights": torch.ones_like(weights), "num_tokens": len(ids), "top_k_num": ids.shape[1]}
        shared |= self._outlines

        def first(x: Tensor, y: Tensor) -> Tensor:
            order = self.apply_w13_lora(context, y=y, x=x, topk_ids=ids, expert_map=expert_map, **shared)
            names = "sorted_token_ids_lora", "expert_ids_lora", "num_tokens_post_padded_lora", "token_lora_mapping"
            shared.update(zip(names, order, strict=True))
            return y

        def second(x: Tensor, y: Tensor) -> Tensor:
            self.apply_w2_lora(context, y=y.view(*ids.shape, -1), x=x, **shared)
            return y

        return first, second

    def workspace_shapes(self, tokens: int, _: int, hidden: int, *__: Any) -> Any:
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    # vLLM asks these only when it chooses among its own kernels.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)
