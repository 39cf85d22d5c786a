"""Swaps a model's layers for quantized ones, and back."""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from quantplug.errors import CheckpointError, blaming
from quantplug.hf.choice import choose_modules
from quantplug.hf.modules import dense_twin, matrices_of, packed_twin
from quantplug.hf.ties import forget_tie, recall_tie, tied_pair, untie_config
from quantplug.layers import PackedModule
from quantplug.quantizer import quantize_alike
from quantplug.recipes import DEFAULT_RECIPE, Recipe
from quantplug.weight import Scheme

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    recipe: str | Scheme = DEFAULT_RECIPE,
    skip: Sequence[str] | None = None,
    *,
    device: torch.device | str | None = None,
    kernel: str | None = None,
) -> Model:
    """In place. Each entry of `skip` is a run of whole name parts, such as `mlp` or `layers.0`.

    By default the output head is skipped. With a `device`, each layer is quantized there and the model follows, so
    the dense model never has to fit. On any error in a layer, the model is left as it was.
    """
    parsed, base = Recipe.parse(recipe), _under_adapter(model)
    chosen = choose_modules(base, skip or (), embeddings=parsed.embeddings, head=parsed.head or skip is not None)
    quantize_modules(base, dict.fromkeys(chosen, parsed), device, kernel)
    if _may_be_a_part(base):
        logger.warning(
            "If this %s is a part of a larger model, save that with quantplug.save_model: "
            "its save_pretrained would write layers that nothing can load",
            type(base).__name__,
        )
    return model if device is None else model.to(device)


def quantize_modules(
    model: nn.Module, recipes: Mapping[str, Recipe], device: torch.device | str | None, kernel: str | None
) -> None:
    twins = {}
    for name, recipe in recipes.items():
        module = model.get_submodule(name)
        matrices = matrices_of(module)
        with blaming(name):
            if matrices[0].is_meta:
                raise CheckpointError("its weight is offloaded or was never loaded; use load_model with a recipe")
            weights = quantize_alike([matrix.to(device) for matrix in matrices], recipe)
            if weights is None:
                warn_of_dense(name, recipe)
            else:
                twins[name] = packed_twin(module, weights, getattr(module, "bias", None), matrices[0].dtype, kernel)
    install_twins(model, twins, tied_pair(model))


def warn_of_dense(name: str, recipe: Recipe) -> None:
    logger.warning("%s stays dense: not even 8 bits keep %g dB", name, recipe.least_decibels)


def install_twins(model: Any, twins: Mapping[str, PackedModule], tied: tuple[str, str] | None) -> None:
    """`tied` names an embedding and a head that were one matrix. If both have twins, they hold the same weight."""
    _swap(model, {model.get_submodule(name): twin for name, twin in twins.items()})
    if tied and twins.keys() & tied:
        forget_tie(model, tied[1])
        if twins.keys() >= set(tied):
            twins[tied[1]].__dict__["is_tied"] = True
        else:
            untie_config(model.config)
    if twins and _is_from_transformers(model):
        from quantplug.hf.quantizer import attach_quantizer

        attach_quantizer(model)


def dequantize_model(model: Model) -> Model:
    """In place: back to nn.Linear, nn.Embedding and the model's own experts."""
    base = _under_adapter(model)
    tied = tied_pair(base)
    for name in [name for name, module in base.named_modules() if name and isinstance(module, PackedModule)]:
        if (twin := dense_twin(module := base.get_submodule(name))) is None:
            logger.warning("%s stays quantized: it was not made from a dense module", name)
        else:
            _swap(base, {module: twin})
    if tied:
        base.get_submodule(tied[1]).weight = base.get_submodule(tied[0]).weight
        recall_tie(base)
    if _is_from_transformers(base):
        from quantplug.hf.quantizer import detach_quantizer

        detach_quantizer(base)
    return model


def _swap(model: nn.Module, twins: Mapping[nn.Module, nn.Module]) -> None:
    """Under every name, since a model may use one module in several places."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in twins:
            model.set_submodule(name, twins[module])


def _under_adapter(model: Any) -> nn.Module:
    """PEFT's wrapper passes on reads of the model's attributes, but not writes."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _may_be_a_part(model: Any) -> bool:
    """Of a transformers model. A module cannot see its owner, so the owner cannot be given our quantizer."""
    if _is_from_transformers(model):
        return not model.can_generate()
    return any(type(module).__module__.startswith("transformers.models.") for module in model.modules())


def _is_from_transformers(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)
