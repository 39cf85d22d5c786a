"""Chooses which of a model's modules to quantize, and swaps them for their replacements, or back."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from quantplug.checkpoint.targets import Role, Targets, is_in_router
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.hf.modules import (
    biases_of,
    can_pack,
    can_quantize,
    dense_replacement,
    forget_tie,
    head_modules,
    matrices_of,
    output_head,
    packed_replacement,
    recall_tie,
    tied_pair,
    token_embedding,
    untie_config,
)
from quantplug.layers import PackedModule, QuantEmbedding
from quantplug.quantizers import Recipe, quantize_alike
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)

_ADAPTED = re.compile(r"(.+\.)(base_layer|original_module)")  # what PEFT calls a layer that it wraps


def choose_modules(model: nn.Module, targets: Targets) -> dict[str, Any]:
    """By name. A head goes with the embedding that it is tied to."""
    table, head = _plain_embedding(model) if targets.embeddings else None, output_head(model)
    in_head = head_modules(model)
    roles = dict.fromkeys(in_head, Role.HEAD)
    if table:
        roles |= dict.fromkeys([table, *(head.modules() if tied_pair(model) else ())], Role.EMBEDDING)
    everything = dict(model.named_modules())
    adapters = _adapters(everything)
    modules = {name: m for name, m in everything.items() if name not in adapters and not is_in_router(name, everything)}
    packable = {
        name: module
        for name, module in modules.items()
        if name and can_quantize(module) and (module is table or type(module) is not nn.Embedding)
    }
    targets.check_skip([name for name, m in modules.items() if name in packable or isinstance(m, PackedModule)])
    wanted = {
        name: module
        for name, module in packable.items()
        if targets.includes(name, roles.get(module, Role.LINEAR), everything)
    }
    in_language_model = _language_modules(model, in_head)
    chosen = {name: module for name, module in wanted.items() if module in in_language_model}
    if outside := wanted.keys() - chosen.keys():
        logger.warning("Layers outside the language model, such as %s, stay dense", min(outside))

    unpackable = _unpackable_kinds([module for module in modules.values() if module in in_language_model])
    if not chosen and packable and targets.config:
        raise CheckpointError(f"the quantization config selects none of the layers, such as {next(iter(packable))}")
    if not chosen:
        cause = f"; {unpackable} cannot be quantized" if unpackable else ""
        raise CheckpointError(f"the model has no nn.Linear layer left to quantize{cause}")
    if unpackable:
        logger.warning("These cannot be quantized, and stay dense: %s", unpackable)
    return chosen


def quantize_modules(
    model: nn.Module,
    recipes: Mapping[str, Recipe],
    device: torch.device | str | None,
    kernel: str | None,
    calibrated: Mapping[str, list[QuantWeight]] | None = None,
) -> None:
    replacements = {}
    for name, recipe in recipes.items():
        module = model.get_submodule(name)
        matrices = matrices_of(module)
        with with_layer_name(name):
            if matrices[0].is_meta:
                raise CheckpointError("its weight is offloaded or was never loaded; use load_model with a recipe")
            if calibrated and name in calibrated:
                weights: Any = [weight.to(device or matrices[0].device) for weight in calibrated[name]]
            else:
                weights = quantize_alike([matrix.to(device) for matrix in matrices], recipe)
            if weights is None:
                warn_of_dense(name, recipe)
            else:
                replacements[name] = packed_replacement(module, weights, biases_of(module), matrices[0].dtype, kernel)
    replace_modules(model, replacements, tied_pair(model))


def warn_of_dense(name: str, recipe: Recipe) -> None:
    logger.warning("%s stays dense: not even 8 bits keep %g dB", name, recipe.least_decibels)


def replace_modules(model: Any, replacements: Mapping[str, PackedModule], tied: tuple[str, str] | None) -> None:
    """`tied` names an embedding and a head that were one matrix. If both are replaced, they hold the same weight."""
    _swap(model, {model.get_submodule(name): new for name, new in replacements.items()})
    if tied and replacements.keys() & tied:
        forget_tie(model, tied[1])
        if replacements.keys() >= set(tied):
            replacements[tied[1]].__dict__["is_tied"] = True
        else:
            untie_config(model.config)


def dequantize_modules(model: nn.Module) -> None:
    tied = tied_pair(model)
    for name in [name for name, module in model.named_modules() if name and isinstance(module, PackedModule)]:
        if (dense := dense_replacement(module := model.get_submodule(name))) is None:
            logger.warning("%s stays quantized: it was not made from a dense module", name)
        else:
            _swap(model, {module: dense})
    if tied:
        model.get_submodule(tied[1]).weight = model.get_submodule(tied[0]).weight
        recall_tie(model)


def _swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Under every name, since a model may use one module in several places."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])


def _plain_embedding(model: nn.Module) -> nn.Module:
    table = token_embedding(model)
    if table is None or not (can_pack(table) or isinstance(table, QuantEmbedding)):
        raise CheckpointError(f"only a plain nn.Embedding can be quantized, and the model has {type(table).__name__}")
    return table


def _adapters(names: Collection[str]) -> set[str]:
    """All that PEFT has put around a layer. It is there to be trained."""
    adapted = {match[0]: match[1] for name in names if (match := _ADAPTED.fullmatch(name))}
    return {name for name in names if f"{name}.".startswith(tuple(adapted.values())) and name not in adapted}


def _language_modules(model: Any, head: set[nn.Module]) -> set[nn.Module]:
    """Not a language model's vision or audio tower, which other readers expect dense."""
    is_language_model = head or hasattr(model, "language_model")
    has_towers = is_language_model and hasattr(getattr(model, "config", None), "text_config")
    return head | set((model.get_decoder() if has_towers and hasattr(model, "get_decoder") else model).modules())


def _unpackable_kinds(modules: Collection[nn.Module]) -> str:
    """Lists the classes that hold a matrix, but have no quantized replacement."""
    kinds = {
        type(module).__name__
        for module in modules
        if not can_quantize(module) and not isinstance(module, nn.Embedding | PackedModule)
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    }
    return ", ".join(sorted(kinds))
