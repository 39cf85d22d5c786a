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
    """Return a modular kernel that runs our experts through `run`."""
    dispatch: Any = maybe_make_prepare_finalize(moe, FUSED_MOE_UNQUANTIZED_CONFIG, allow_new_interface=True)
    return modular_kernel.FusedMoEKernel(dispatch, AdaptableExperts(moe, run))


class AdaptableExperts(LoRAExpertsMixin, modular_kernel.FusedMoEExpertsModular):
    """The experts' step of a modular kernel. It has vLLM add its adapters' results after each of our two GEMMs."""

    def __init__(self, moe: Any, run: Run) -> None:
        super().__init__(moe, FUSED_MOE_UNQUANTIZED_CONFIG)
        self._run = run
        inner = moe.intermediate_size_per_partition
        first_rows = 2 * inner if moe.is_act_and_mul else inner
        # vLLM's LoRA kernels choose their tiles by the shapes of the dense weights.
        self._dense_shapes = {
            "w1": torch.empty(moe.num_local_experts, first_rows, moe.hidden_dim, device="meta"),
            "w2": torch.empty(moe.num_local_experts, moe.hidden_dim, inner, device="meta"),
        }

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
        """Write the weighted sum of each token's experts, with their adapters, into `output`."""
        adapters = self._adapters(topk_ids, topk_weights, expert_map) if self._lora_context else None
        weights = None if apply_router_weight_on_input else topk_weights  # vLLM has then applied them
        output.copy_(self._run(hidden_states, topk_ids, weights, adapters))

    def _adapters(self, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> tuple[Addition, Addition]:
        """Return the two functions that add the adapters' results to those of the first and the second GEMM."""
        context: Any = self._lora_context
        # We weight each expert's result afterwards, with its adapter's share.
        shared: Any = {"topk_weights": torch.ones_like(weights), "num_tokens": len(ids), "top_k_num": ids.shape[1]}
        shared |= self._dense_shapes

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
        """Return the shapes of the two workspaces, which we do not use, and of the output."""
        return (0,), (0,), (tokens, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        """Tell vLLM that the output is already weighted and summed."""
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    # vLLM asks these only when it chooses among its own kernels.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)
