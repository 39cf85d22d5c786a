"""The kinds of module that can be quantized, and the twin that stands in for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError
from quantplug.hf.experts import ModelExperts, is_experts, split_fused, unsupported
from quantplug.layers import PackedModule, QuantEmbedding, QuantLinear
from quantplug.weight import QuantWeight


def can_pack(module: nn.Module) -> bool:
    """Not subclasses: they compute more, or their owners read `.weight` themselves."""
    if type(module) is nn.Embedding:
        return module.max_norm is None
    is_linear = type(module) is nn.Linear or type(module).__name__ == "FalconLinear"  # which only rounds otherwise
    return is_linear or (is_experts(module) and not unsupported(module))


def matrices_of(module: Any) -> list[Tensor]:
    """`[out, in]` views, in the order that `packed_twin` takes."""
    return split_fused(module, module.gate_up_proj, module.down_proj) if is_experts(module) else [module.weight]


def check_shapes(module: nn.Module, shapes: Sequence[tuple[int, ...]]) -> None:
    expected = [tuple(matrix.shape) for matrix in matrices_of(module)]
    if len(shapes) != len(expected):
        raise CheckpointError(f"the file has {len(shapes) // 3} experts, but the model's config {len(expected) // 3}")
    for found, wanted in zip(shapes, expected, strict=True):
        if tuple(found) != wanted:
            raise CheckpointError(f"its shape {list(found)} does not fit the model's config, which has {list(wanted)}")


def packed_twin(
    module: Any, weights: Sequence[QuantWeight], bias: Tensor | None, dtype: torch.dtype, kernel: str | None
) -> PackedModule:
    """On the device of the weights."""
    if is_experts(module):
        twin: PackedModule = ModelExperts(module, weights, dtype, kernel)
    elif isinstance(module, nn.Embedding):  # a named kernel is meant for the linear layers
        twin = QuantEmbedding(weights[0], dtype, None, module.padding_idx)
    else:
        twin = QuantLinear(weights, bias, dtype, kernel)
    return twin.train(module.training)


def dense_twin(module: nn.Module) -> nn.Module | None:
    """None if torch and transformers have none."""
    if isinstance(module, ModelExperts):
        return module.to_dense().train(module.training)
    if isinstance(module, QuantEmbedding):
        return nn.Embedding.from_pretrained(module.dequantize(), False, module.padding_idx).train(module.training)
    if not isinstance(module, QuantLinear):
        return None
    linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
    linear.weight = nn.Parameter(module.dequantize())
    if module.bias is not None:
        linear.bias = nn.Parameter(module.bias)
    return linear.train(module.training)
