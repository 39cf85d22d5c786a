"""Find things in a model: its head, its embedding, and the modules to quantize. Nothing here changes the model."""

import logging
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from quantplug.checkpoint.targets import Role, Targets, is_in_router
from quantplug.errors import CheckpointError
from quantplug.hf.experts import has_gate, is_experts, split_fused, unsupported_feature, weight_names
from quantplug.layers import PackedModule, QuantEmbedding
from quantplug.module_names import TOKEN_SELECTOR
from quantplug.quantizers import Recipe

logger = logging.getLogger(__name__)

POOLER = r"^pooler\."  # This is a head inside a bare encoder. Embedding models often come without it.

# PEFT keeps a layer that it wraps under one of these two names.
_WRAPPED_BY_PEFT = re.compile(r"(?P<wrapper>.+\.)(base_layer|original_module)")


def is_transformers_model(module: nn.Module) -> bool:
    """Return whether the module is a `PreTrainedModel`, without importing transformers."""
    modeling_utils = sys.modules.get("transformers.modeling_utils")
    return modeling_utils is not None and isinstance(module, modeling_utils.PreTrainedModel)


def unwrap_model(model: Any) -> Any:
    """Return the model inside the wrappers of PEFT and `torch.compile`, which forward attributes but hide its class."""
    from torch._dynamo import OptimizedModule

    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def has_quantized_layers(model: nn.Module) -> bool:
    """Return whether the model is, or contains, one of our packed modules."""
    return any(isinstance(module, PackedModule) for module in model.modules())


def can_pack(module: nn.Module) -> bool:
    """Return whether one of our packed modules can take this module's place.

    Subclasses do not qualify: they compute more, or their parents read `.weight` directly. The exception is Falcon's
    linear layer, which differs only in how it rounds.
    """
    if type(module) is nn.Embedding:
        return module.max_norm is None
    if type(module) is nn.Linear or type(module).__name__ == "FalconLinear":
        return True
    return is_experts(module) and unsupported_feature(module) is None


def weights_of(module: Any) -> dict[str, Tensor]:
    """Return the parameters of a dense module that quantizing replaces, by name."""
    return {name: getattr(module, name) for name in (weight_names(module) if is_experts(module) else ["weight"])}


def matrices_of(module: Any) -> list[Tensor]:
    """Return `[out, in]` views of a dense module's weights: one matrix, or every gate, up and down projection."""
    weights = list(weights_of(module).values())
    return split_fused(module, *weights) if is_experts(module) else weights


def biases_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's bias parameters by name, without its children's."""
    return {name: parameter for name, parameter in module.named_parameters(recurse=False) if name.endswith("bias")}


def check_shapes(module: nn.Module, shapes: Sequence[tuple[int, ...]]) -> None:
    """Raise unless `shapes` are the shapes of `matrices_of(module)`."""
    expected = [tuple(matrix.shape) for matrix in matrices_of(module)]
    if len(shapes) != len(expected):
        each = 3 if has_gate(module) else 2
        raise CheckpointError(
            f"the file has {len(shapes)} matrices, but the model's config has {len(expected) // each} experts of {each}"
        )
    for found, wanted in zip(shapes, expected, strict=True):
        if tuple(found) != wanted:
            raise CheckpointError(f"its shape {list(found)} does not fit the model's config, which has {list(wanted)}")


def output_head(model: Any) -> Any:
    """Return the language-model head, or None if the model has none."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def token_embedding(model: Any) -> Any:
    """Return the token embedding, or None. In a plain torch module, that is the first `nn.Embedding`."""
    if not hasattr(model, "get_input_embeddings"):
        return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    try:
        return model.get_input_embeddings()
    except NotImplementedError:  # The model takes no tokens.
        return None


def tied_pair(model: nn.Module) -> tuple[str, str] | None:
    """Return the names of the embedding and the head if they share one matrix, and otherwise None."""
    head = output_head(model)
    if head is None:
        return None
    embedding = token_embedding(model)
    head_weight = getattr(head, "weight", None)
    shares_parameter = head_weight is not None and head_weight is getattr(embedding, "weight", None)
    # Packed modules share no parameter, so `replace_modules` marks a tied head instead.
    if not (shares_parameter or getattr(head, "is_tied", False)):
        return None
    names = {module: name for name, module in model.named_modules()}
    return names[embedding], names[head]


def choose_recipes(
    model: nn.Module, recipe: Recipe, skip: Sequence[str], other_layers: Collection[str] = ()
) -> dict[str, Recipe]:
    """Return the recipe of each module that `choose_modules` picks for this recipe and `skip`, by name."""
    chosen = choose_modules(model, Targets(tuple(skip), recipe.head, recipe.embeddings), other_layers)
    vocabulary = (output_head(model), token_embedding(model))
    return {name: recipe.for_vocabulary() if module in vocabulary else recipe for name, module in chosen.items()}


def choose_modules(model: nn.Module, targets: Targets, other_layers: Collection[str] = ()) -> dict[str, Any]:
    """Return the modules that `targets` asks to quantize, by name, and warn of others that must stay dense.

    A tied head is chosen together with its embedding. Raise CheckpointError if no module is chosen.
    `other_layers` names layers that are quantized apart from the model, and that `skip` may name too.
    """
    embedding = _plain_embedding(model) if targets.embeddings else None
    heads = _head_modules(model)
    roles = _roles(model, heads, embedding)

    all_modules = dict(model.named_modules())
    adapters = _adapter_names(all_modules)
    candidates = {
        name: module
        for name, module in all_modules.items()
        if name not in adapters and not is_in_router(name, all_modules) and not TOKEN_SELECTOR.search(name)
    }
    quantizable = {
        name: module
        for name, module in candidates.items()
        if name and can_pack(module) and (module is embedding or type(module) is not nn.Embedding)
    }
    skippable = [name for name, module in candidates.items() if name in quantizable or isinstance(module, PackedModule)]
    targets.check_skip([*other_layers, *skippable])
    wanted = {
        name: module
        for name, module in quantizable.items()
        if targets.includes(name, roles.get(module, Role.LINEAR), all_modules)
    }

    in_language_model = _language_modules(model, heads)
    chosen = {name: module for name, module in wanted.items() if module in in_language_model}
    if outside := wanted.keys() - chosen.keys():
        logger.warning("Layers outside the language model, such as %s, stay dense", min(outside))

    unsupported = _unsupported_classes([module for module in candidates.values() if module in in_language_model])
    if not chosen and quantizable and targets.config:
        raise CheckpointError(f"the quantization config selects none of the layers, such as {next(iter(quantizable))}")
    if not chosen:
        cause = f"; {unsupported} cannot be quantized" if unsupported else ""
        raise CheckpointError(f"the model has no nn.Linear layer left to quantize{cause}")
    if unsupported:
        logger.warning("These module classes cannot be quantized, and stay dense: %s", unsupported)
    return chosen


def _plain_embedding(model: nn.Module) -> nn.Module:
    """Return the token embedding, or raise if it is of a class that cannot be quantized."""
    table = token_embedding(model)
    if table is None or not (can_pack(table) or isinstance(table, QuantEmbedding)):
        raise CheckpointError(f"only a plain nn.Embedding can be quantized, and the model has {type(table).__name__}")
    return table


def _head_modules(model: Any) -> set[nn.Module]:
    """Return the modules of every head, whether for tokens, labels or scores.

    A head is whatever a class for a task adds to its base model, and the pooler.
    """
    head = output_head(model)
    heads = set(head.modules()) if head else set()
    if not hasattr(model, "base_model_prefix"):
        return heads
    if head and hasattr(model.config, "text_config"):
        return heads  # A multimodal model may keep a tower outside its base model too.
    in_base_model = set(model.base_model.modules())
    for name, module in model.named_modules():
        if name and (module not in in_base_model or ".pooler." in f".{name}"):
            heads.add(module)
    return heads


def _roles(model: nn.Module, heads: set[nn.Module], embedding: nn.Module | None) -> dict[nn.Module, Role]:
    """Return the role of each module that is no ordinary layer. `embedding` is None unless it is to be quantized."""
    roles = dict.fromkeys(heads, Role.HEAD)
    if embedding is not None:
        roles[embedding] = Role.EMBEDDING
        if tied_pair(model):
            roles |= dict.fromkeys(output_head(model).modules(), Role.EMBEDDING)
    return roles


def _adapter_names(modules: Mapping[str, nn.Module]) -> set[str]:
    """Return the names of the modules that PEFT has put around layers. They stay dense, to be trained."""
    matches = [match for match in map(_WRAPPED_BY_PEFT.fullmatch, modules) if match]
    wrapped_layers = {match[0] for match in matches}
    wrapper_prefixes = tuple(match["wrapper"] for match in matches)
    return {name for name in modules if f"{name}.".startswith(wrapper_prefixes) and name not in wrapped_layers}


def _language_modules(model: Any, heads: set[nn.Module]) -> set[nn.Module]:
    """Return all modules but a language model's vision and audio towers, which other readers expect to be dense."""
    is_language_model = bool(heads) or hasattr(model, "language_model")
    has_towers = is_language_model and hasattr(getattr(model, "config", None), "text_config")
    language_model = model.get_decoder() if has_towers and hasattr(model, "get_decoder") else model
    return heads | set(language_model.modules())


def _unsupported_classes(modules: Collection[nn.Module]) -> str:
    """List, for a message, the classes that hold a matrix but cannot be quantized."""
    names = set()
    for module in modules:
        if can_pack(module) or isinstance(module, nn.Embedding | PackedModule):
            continue
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
            names.add(type(module).__name__)
    return ", ".join(sorted(names))
