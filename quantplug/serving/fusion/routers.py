"""Puts the small steps beside our GEMMs on kernels whose launches overlap: narrow dense layers, and a router's top-k.

cuBLAS and vLLM's top-k take about 4 microseconds each for one token, which is a sixth of a small mixture's layer.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from quantplug import settings
from quantplug.kernels.cuda.gemm.top_experts import MOST_SLOTS, top_experts
from quantplug.kernels.cuda.runtime.device import rejects_device
from quantplug.serving import internals
from quantplug.serving.moe import QuantplugMoEMethod

logger = logging.getLogger(__name__)

# About the sizes for which vLLM has tuned its low-latency GEMM. It uses that only for routers with float32 logits.
_MOST_TOKENS = 16
_MOST_ROWS = 512
_FEWEST_COLUMNS = 2048


def speed_up_routers(model: nn.Module, is_compiled: bool) -> None:
    """Replace the top-k of each softmax router of our experts, and the GEMM of each narrow dense layer.

    In a compiled model only routers can have their GEMM replaced, since they run inside an op that is not traced.
    """
    blocks = [module for module in model.modules() if _has_our_experts(module)]
    routers = sum(map(_replace_top_k, blocks))
    candidates = [block.gate for block in blocks] if is_compiled else list(model.modules())
    layers = sum(map(_replace_gemm, candidates))
    if routers or layers:
        logger.info("Low-latency kernels serve the top-k of %d routers, and %d narrow dense layers", routers, layers)


def _has_our_experts(module: nn.Module) -> bool:
    """Return whether the module is a mixture's block whose experts quantplug serves."""
    return isinstance(module, MoERunner) and isinstance(module.routed_experts.quant_method, QuantplugMoEMethod)


def _replace_top_k(block: Any) -> bool:
    """Have our kernel choose a block's experts if its router is a plain softmax, and return whether it will."""
    router = block.router
    if not internals.is_softmax_router(router) or router.top_k > MOST_SLOTS:
        return False
    if rejects_device(block.routed_experts.quantplug.device):
        return False
    internals.replace_top_k(router, partial(top_experts, slots=router.top_k, renormalizes=router.renormalize))
    return True


def _replace_gemm(layer: Any) -> bool:
    """Have vLLM's low-latency GEMM take a layer's small batches if the layer suits it, and return whether it will."""
    if not isinstance(layer, LinearBase) or type(layer.quant_method) is not UnquantizedLinearMethod:
        return False
    weight = layer.weight
    if weight.dim() != 2 or weight.dtype != torch.bfloat16 or not weight.is_cuda or settings.is_batch_invariant():
        return False
    rows, columns = weight.shape
    is_narrow = rows <= _MOST_ROWS and columns >= _FEWEST_COLUMNS and rows % 8 == 0 and columns % 8 == 0
    gemm = internals.low_latency_gemm() if is_narrow else None
    if gemm is not None:
        # The method keeps its class, by which vLLM chooses loaders and streams.
        layer.quant_method.apply = partial(_apply, gemm, layer.quant_method.apply)
    return gemm is not None


def _apply(
    gemm: Callable[[Tensor, Tensor], Tensor],
    stock_apply: Callable[..., Tensor],
    layer: Any,
    x: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """Multiply a small, plain batch by `gemm`, and any other by the layer's own method."""
    if torch.compiler.is_compiling():
        return stock_apply(layer, x, bias)
    is_plain = type(x) is Tensor and x.dim() == 2 and x.dtype == layer.weight.dtype and x.is_contiguous()
    if is_plain and bias is None and 0 < len(x) <= _MOST_TOKENS and x.data_ptr() % 16 == 0:
        return gemm(x, layer.weight)
    return stock_apply(layer, x, bias)
