"""Which of a model's modules to quantize."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from quantplug.errors import CheckpointError
from quantplug.hf.modules import can_pack
from quantplug.hf.ties import output_head, tied_pair, token_embedding
from quantplug.layers import PackedModule, QuantEmbedding
from quantplug.stacks import ROUTERS

logger = logging.getLogger(__name__)

_ADAPTED = re.compile(r"(.+\.)(base_layer|original_module)")  # what PEFT calls a layer that it wraps


def choose_modules(
    model: nn.Module, skip: Sequence[str] = (), *, embeddings: bool = False, head: bool = False
) -> dict[str, Any]:
    """By name. A head goes with the embedding that it is tied to."""
    table = _plain_embedding(model) if embeddings else None
    spared = _routers_and_adapters(dict(model.named_modules()))
    modules = {name: module for name, module in model.named_modules() if name not in spared}
    packable = {
        name: module
        for name, module in modules.items()
        if name and can_pack(module) and (module is table or type(module) is not nn.Embedding)
    }
    takes_head, own_head = head or (embeddings and tied_pair(model)), output_head(model)
    in_head = set(own_head.modules()) if own_head else set()
    in_language_model = _language_modules(model, in_head)

    skipped = _matching(skip, packable)
    if not takes_head:
        skipped |= {name for name, module in packable.items() if module in in_head}
    if outside := {name for name, module in packable.items() if module not in in_language_model} - skipped:
        logger.warning("Layers outside the language model, such as %s, stay dense", min(outside))
    chosen = {name: module for name, module in packable.items() if name not in skipped and name not in outside}

    unpackable = _unpackable_kinds([module for module in modules.values() if module in in_language_model])
    if not chosen:
        cause = f"; {unpackable} cannot be quantized" if unpackable else ""
        raise CheckpointError(f"the model has no nn.Linear layer left to quantize{cause}")
    if unpackable:
        logger.warning("These cannot be quantized, and stay dense: %s", unpackable)
    return chosen


def _plain_embedding(model: nn.Module) -> nn.Module:
    table = token_embedding(model)
    if table is None or not (can_pack(table) or isinstance(table, QuantEmbedding)):
        raise CheckpointError(f"only a plain nn.Embedding can be quantized, and the model has {type(table).__name__}")
    return table


def _routers_and_adapters(names: Collection[str]) -> set[str]:
    """With all that they hold. A small error changes a router's choice, and an adapter is there to be trained."""
    experts = (name for name in names if name.rpartition(".")[2] == "experts")
    routers = (f"{name.removesuffix('experts')}{leaf.removeprefix('.')}." for name in experts for leaf in ROUTERS)
    adapted = {match[0]: match[1] for name in names if (match := _ADAPTED.fullmatch(name))}
    prefixes = (*routers, *adapted.values())
    return {name for name in names if f"{name}.".startswith(prefixes) and name not in adapted}


def _language_modules(model: Any, head: set[nn.Module]) -> set[nn.Module]:
    """Not a language model's vision or audio tower, which other readers expect dense."""
    has_towers = head and hasattr(getattr(model, "config", None), "text_config") and hasattr(model, "get_decoder")
    return head | set((model.get_decoder() if has_towers else model).modules())


def _matching(skip: Sequence[str], names: Collection[str]) -> set[str]:
    matching = set()
    for entry in [skip] if isinstance(skip, str) else skip:
        if not (matches := {name for name in names if f".{entry}." in f".{name}."}):
            raise CheckpointError(f"skip entry {entry!r} matches no linear layer, such as {list(names)[-3:]}")
        matching |= matches
    return matching


def _unpackable_kinds(modules: Collection[nn.Module]) -> str:
    """Lists the classes that hold a matrix, but have no quantized twin."""
    kinds = {
        type(module).__name__
        for module in modules
        if not can_pack(module) and not isinstance(module, nn.Embedding | PackedModule)
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    }
    return ", ".join(sorted(kinds))
