"""Which modules of a model can be quantized, and what stands in for each."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError
from quantplug.hf.experts import ModelExperts, is_experts, split_fused, unsupported
from quantplug.layers import PackedModule, QuantEmbedding, QuantLinear
from quantplug.stacks import ROUTERS
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_ADAPTED = re.compile(r"(.+\.)(base_layer|original_module)")  # what PEFT calls a layer that it wraps


def output_head(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def token_embedding(model: Any) -> Any:
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def tied_pair(model: nn.Module) -> tuple[str, str] | None:
    """The names of the embedding and the head, if they are one matrix."""
    if (head := output_head(model)) is None:
        return None
    embedding, names = token_embedding(model), {module: name for name, module in model.named_modules()}
    is_tied = getattr(head, "weight", 0) is getattr(embedding, "weight", 1) or getattr(head, "is_tied", False)
    return (names[embedding], names[head]) if is_tied else None


def can_pack(module: nn.Module) -> bool:
    """Not subclasses: they compute more, or their owners read `.weight` themselves."""
    if type(module) is nn.Embedding:
        return module.max_norm is None
    is_linear = type(module) is nn.Linear or type(module).__name__ == "FalconLinear"  # which only rounds otherwise
    return is_linear or (is_experts(module) and not unsupported(module))


def choose_modules(
    model: nn.Module, skip: Sequence[str] = (), *, embeddings: bool = False, head: bool = False
) -> dict[str, Any]:
    """Those to quantize, by name. A head goes with the embedding that it is tied to."""
    modules, table = dict(model.named_modules()), token_embedding(model) if embeddings else None
    if embeddings and not (table is not None and (can_pack(table) or isinstance(table, QuantEmbedding))):
        raise CheckpointError(f"only a plain nn.Embedding can be quantized, and the model has {type(table).__name__}")
    spared = _routers_and_adapters(modules)
    chosen = {
        name: module
        for name, module in modules.items()
        if name and name not in spared and can_pack(module) and (module is table or type(module) is not nn.Embedding)
    }
    takes_head, own_head = head or (embeddings and tied_pair(model)), output_head(model)
    in_head = set(own_head.modules()) if own_head else set()
    language = _language_modules(model, in_head)
    skipped = {name for name, module in chosen.items() if module in in_head and not takes_head}
    for entry in [skip] if isinstance(skip, str) else skip:
        if not (matches := {name for name in chosen if f".{entry}." in f".{name}."}):
            raise CheckpointError(f"skip entry {entry!r} matches no linear layer, such as {list(chosen)[-3:]}")
        skipped |= matches
    if outside := {name for name, module in chosen.items() if module not in language} - skipped:
        logger.warning("Layers outside the language model, such as %s, stay dense", min(outside))
        skipped |= outside

    others = {
        type(module).__name__
        for name, module in modules.items()
        if module in language and name not in spared
        if not can_pack(module) and not isinstance(module, nn.Embedding | PackedModule)
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    }
    if skipped == chosen.keys():
        cause = f"; {', '.join(sorted(others))} cannot be quantized" if others else ""
        raise CheckpointError(f"the model has no nn.Linear layer left to quantize{cause}")
    if others:
        logger.warning("These cannot be quantized, and stay dense: %s", ", ".join(sorted(others)))
    return {name: module for name, module in chosen.items() if name not in skipped}


def _routers_and_adapters(names: Collection[str]) -> set[str]:
    """With all that they hold. A small error changes a router's choice, and an adapter is there to be trained."""
    beside_experts = [name.rpartition(".")[0] for name in names if name.endswith(".experts")]
    adapted = {match[0]: match[1] for name in names if (match := _ADAPTED.fullmatch(name))}
    prefixes = (*(f"{parent}{leaf}." for parent in beside_experts for leaf in ROUTERS), *adapted.values())
    return {name for name in names if f"{name}.".startswith(prefixes) and name not in adapted}


def _language_modules(model: Any, head: set[nn.Module]) -> set[nn.Module]:
    """Not a language model's vision or audio tower, which other readers expect dense."""
    has_towers = head and hasattr(getattr(model, "config", None), "text_config") and hasattr(model, "get_decoder")
    return head | set((model.get_decoder() if has_towers else model).modules())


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
