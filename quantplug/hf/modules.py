"""The kinds of module that can be quantized, the replacement of each, and the tie between embedding and head."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError
from quantplug.hf.experts import ModelExperts, has_biases, is_experts, split_fused, unsupported
from quantplug.layers import PackedModule, QuantEmbedding, QuantLinear
from quantplug.layers.parts import Weight
from quantplug.weight import QuantWeight

POOLER = r"^pooler\."  # a head inside a bare encoder. Embedding models often come without it


def can_pack(module: nn.Module) -> bool:
    """Not subclasses: they compute more, or their owners read `.weight` themselves."""
    if type(module) is nn.Embedding:
        return module.max_norm is None
    is_linear = type(module) is nn.Linear or type(module).__name__ == "FalconLinear"  # which only rounds otherwise
    return is_linear or (is_experts(module) and not unsupported(module))


def matrices_of(module: Any) -> list[Tensor]:
    """`[out, in]` views, in the order that `packed_replacement` takes."""
    return split_fused(module, module.gate_up_proj, module.down_proj) if is_experts(module) else [module.weight]


def biases_of(module: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in module.named_parameters(recurse=False) if name.endswith("bias")}


def can_quantize(module: nn.Module) -> bool:
    """Experts with biases are served packed, but have a format only if all else stays dense."""
    return can_pack(module) and not has_biases(module)


def check_shapes(module: nn.Module, shapes: Sequence[tuple[int, ...]]) -> None:
    expected = [tuple(matrix.shape) for matrix in matrices_of(module)]
    if len(shapes) != len(expected):
        raise CheckpointError(f"the file has {len(shapes) // 3} experts, but the model's config {len(expected) // 3}")
    for found, wanted in zip(shapes, expected, strict=True):
        if tuple(found) != wanted:
            raise CheckpointError(f"its shape {list(found)} does not fit the model's config, which has {list(wanted)}")


def packed_replacement(
    module: Any, weights: Sequence[Weight], biases: Mapping[str, Tensor], dtype: torch.dtype, kernel: str | None
) -> PackedModule:
    """On the device of the weights. `biases` take the place of `biases_of(module)`."""
    if is_experts(module):
        packed: PackedModule = ModelExperts(module, weights, biases, dtype, kernel)
    elif isinstance(module, nn.Embedding) and isinstance(weights[0], QuantWeight):
        packed = QuantEmbedding(weights[0], dtype, None, module.padding_idx)  # a named kernel is for the linear layers
    else:
        packed = QuantLinear(weights, biases.get("bias"), dtype, kernel)
    packed.takes_float32 = True
    packed.__dict__["frozen"] = [name for name, own in module.named_parameters() if not own.requires_grad]
    return packed.train(module.training)


def dense_replacement(module: nn.Module) -> nn.Module | None:
    """None if torch and transformers have none. What was frozen before `packed_replacement` is frozen again."""
    if isinstance(module, ModelExperts):
        dense = module.to_dense()
    elif isinstance(module, QuantEmbedding):
        dense = nn.Embedding.from_pretrained(module.dequantize(), False, module.padding_idx)
    elif isinstance(module, QuantLinear):
        dense = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
        dense.weight = nn.Parameter(module.dequantize())
        if module.bias is not None:
            dense.bias = nn.Parameter(module.bias)
    else:
        return None
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_(name not in module.__dict__.get("frozen", ()))
    return dense.train(module.training)


def output_head(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def head_modules(model: Any) -> set[nn.Module]:
    """Of any kind: for tokens, labels or scores. That is all that a class for a task adds to its base model."""
    head = output_head(model)
    in_head = set(head.modules()) if head else set()
    if not hasattr(model, "base_model_prefix") or (head and hasattr(model.config, "text_config")):
        return in_head  # a tower may be outside the base model too
    body = set(model.base_model.modules())
    return in_head | {m for name, m in model.named_modules() if name and (m not in body or ".pooler." in f".{name}")}


def token_embedding(model: Any) -> Any:
    if not hasattr(model, "get_input_embeddings"):
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    with suppress(NotImplementedError):  # it takes no tokens
        return model.get_input_embeddings()
    return None


def tied_pair(model: nn.Module) -> tuple[str, str] | None:
    """The names of the embedding and the head, if they are one matrix."""
    if (head := output_head(model)) is None:
        return None
    embedding, names = token_embedding(model), {module: name for name, module in model.named_modules()}
    is_tied = getattr(head, "weight", 0) is getattr(embedding, "weight", 1) or getattr(head, "is_tied", False)
    return (names[embedding], names[head]) if is_tied else None


def forget_tie(model: Any, head: str) -> None:
    """transformers can tie only parameters."""
    ties = {name: getattr(model, name, None) for name in ("_tied_weights_keys", "all_tied_weights_keys")}
    model.__dict__.setdefault("forgotten_ties", ties)
    for name, targets in ties.items():
        setattr(model, name, {key: source for key, source in (targets or {}).items() if not key.startswith(f"{head}.")})


def recall_tie(model: nn.Module) -> None:
    """Undoes `forget_tie`."""
    model.__dict__.update(model.__dict__.pop("forgotten_ties", {}))


def untie_config(config: Any) -> None:
    """Readers differ in which of the two they go by."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
