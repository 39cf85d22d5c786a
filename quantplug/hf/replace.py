"""Swap a model's dense modules for packed ones, or back, and keep the tie between embedding and head in order."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.errors import OptionError, with_layer_name
from quantplug.hf.experts import ModelExperts, is_experts
from quantplug.hf.modules import biases_of, matrices_of, tied_pair
from quantplug.hf.request import forget_requests
from quantplug.hf.ties import forget_tie, recall_tie, stays_tied, untie_config
from quantplug.layers import PackedModule, QuantEmbedding, QuantLinear
from quantplug.layers.lazy import unpacked
from quantplug.layers.parts import Weight
from quantplug.quantizers import Recipe, quantize_alike
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


def quantize_modules(
    model: nn.Module,
    recipes: Mapping[str, Recipe],
    device: torch.device | str | None,
    kernel: str | None,
    calibrated: Mapping[str, list[QuantWeight]] | None = None,
) -> None:
    """Replace each module that `recipes` names with a quantized one. On an error, none is replaced.

    A module takes its weights from `calibrated` if they are there, and is otherwise rounded by its recipe.
    """
    replacements = {}
    for name, recipe in recipes.items():
        module = model.get_submodule(name)
        matrices = matrices_of(module)
        if matrices[0].is_meta:
            raise OptionError(f"{name}: its weight is offloaded or was never loaded; use load_model with a recipe")
        with with_layer_name(name):
            weights: list[QuantWeight] | None
            if calibrated and name in calibrated:
                weights = [weight.to(device or matrices[0].device) for weight in calibrated[name]]
            else:
                weights = quantize_alike([unpacked(matrix).to(device) for matrix in matrices], recipe)
            if weights is None:
                warn_stays_dense(name, recipe)
            else:
                replacements[name] = packed_replacement(module, weights, biases_of(module), matrices[0].dtype, kernel)
    replace_modules(model, replacements, tied_pair(model))


def warn_stays_dense(name: str, recipe: Recipe) -> None:
    """Warn that an `auto` recipe found no width for a layer."""
    logger.warning("%s stays dense: not even 8 bits keep %g dB", name, recipe.least_decibels)


def dequantize_modules(model: nn.Module) -> None:
    """Replace each packed module with a dense one, and tie the head again if it was tied.

    A module that was not made from a dense one stays, with a warning.
    """
    forget_requests(model)
    tied = tied_pair(model)
    # Only the names are kept, so that each packed module is freed as soon as it is replaced.
    packed_names = [name for name, module in model.named_modules() if name and isinstance(module, PackedModule)]
    for name in packed_names:
        packed = model.get_submodule(name)
        dense = _dense_replacement(packed)
        if dense is None:
            logger.warning("%s stays quantized: it was not made from a dense module", name)
        else:
            _swap(model, {packed: dense})
    if tied:
        embedding, head = tied
        model.get_submodule(head).weight = model.get_submodule(embedding).weight
        recall_tie(model)


def packed_replacement(
    module: Any, weights: Sequence[Weight], biases: Mapping[str, Tensor], dtype: torch.dtype, kernel: str | None
) -> PackedModule:
    """Return a packed module that can take a dense module's place, on the device of the weights.

    `weights` and `biases` stand for `matrices_of(module)` and `biases_of(module)`.
    """
    packed: PackedModule
    if is_experts(module):
        packed = ModelExperts(module, weights, biases, dtype, kernel)
    elif isinstance(module, nn.Embedding) and isinstance(weights[0], QuantWeight):
        # A kernel that the caller names is meant for the linear layers.
        packed = QuantEmbedding(weights[0], dtype, None, module.padding_idx)
    else:
        packed = QuantLinear(weights, biases.get("bias"), dtype, kernel)
    packed.takes_float32 = True
    packed.__dict__["frozen"] = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    return packed.train(module.training)


def _dense_replacement(module: nn.Module) -> nn.Module | None:
    """Return the dense counterpart of a packed module, or None if torch and transformers have none.

    The parameters that were frozen before `packed_replacement` are frozen again.
    """
    if isinstance(module, ModelExperts):
        dense = module.to_dense()
    elif isinstance(module, QuantEmbedding):
        dense = nn.Embedding.from_pretrained(module.dequantize(), freeze=False, padding_idx=module.padding_idx)
    elif isinstance(module, QuantLinear):
        dense = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
        dense.weight = nn.Parameter(module.dequantize())
        if module.bias is not None:
            dense.bias = nn.Parameter(module.bias)
    else:
        return None
    frozen = module.__dict__.get("frozen", ())
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_(name not in frozen)
    return dense.train(module.training)


def replace_modules(model: Any, replacements: Mapping[str, PackedModule], tied: tuple[str, str] | None) -> None:
    """Put packed modules into the model under the given names.

    `tied` names an embedding and a head that shared one matrix. If both are replaced, they must hold the same weight,
    and count as tied still. If only one is, the config is untied.
    """
    _swap(model, {model.get_submodule(name): packed for name, packed in replacements.items()})
    if tied is None or replacements.keys().isdisjoint(tied):
        return
    _, head = tied
    forget_tie(model, head)
    if stays_tied(tied, replacements):
        replacements[head].__dict__["is_tied"] = True
    else:
        untie_config(model.config)


def _swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Replace modules under every name that they have, since a model may use one module in several places."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])
