"""Swaps a model's linear layers for quantized ones, and back."""

import logging
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from quantplug.errors import CheckpointError, blaming
from quantplug.layers import QuantLinear
from quantplug.quantizer import DEFAULT_RECIPE, parse_recipe, quantize
from quantplug.weight import QuantWeight, Scheme

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, recipe: str | Scheme = DEFAULT_RECIPE, skip: Sequence[str] | None = None) -> Model:
    """In place. Each entry of `skip` is a run of whole name parts, such as `mlp` or `layers.0`.

    By default the output head is skipped. On any error, the model is left as it was.
    """
    scheme, head = parse_recipe(recipe), output_head(model)
    # Not subclasses: their owners may read `.weight` themselves.
    linears = {name: module for name, module in model.named_modules() if name and type(module) is nn.Linear}
    skipped = {name for name, module in linears.items() if skip is None and module is head}
    for entry in [skip] if isinstance(skip, str) else skip or ():
        matches = {name for name in linears if f".{entry}." in f".{name}."}
        if not matches:
            raise CheckpointError(f"skip entry {entry!r} matches no linear layer, such as {list(linears)[-3:]}")
        skipped |= matches
    if skipped == linears.keys():
        raise CheckpointError("the model has no nn.Linear layer left to quantize")

    others = {
        type(module).__name__
        for module in model.modules()
        if type(module) not in (nn.Linear, QuantLinear) and not isinstance(module, nn.Embedding)
        if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    }
    if others:
        logger.warning("Only nn.Linear is quantized; these stay dense: %s", ", ".join(sorted(others)))

    replacements = {}
    for name, linear in linears.items():
        if name not in skipped:
            with blaming(name):
                weight = quantize(linear.weight, scheme)
            replacements[name] = QuantLinear.from_weight(weight, linear.bias, linear.weight.dtype)
    for name, replacement in replacements.items():
        model.set_submodule(name, replacement)
    if output_head(model) is not head:
        config: Any = model.config
        config.tie_word_embeddings = False
    return model


def dequantize_model(model: Model) -> Model:
    """In place: every QuantLinear becomes an nn.Linear."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, QuantLinear):
            parts = [
                part.dequantize(layer.dtype) if isinstance(part, QuantWeight) else part for part in layer.weights()
            ]
            linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            linear.weight = nn.Parameter(torch.cat(parts))
            if layer.bias is not None:
                linear.bias = nn.Parameter(layer.bias)
            model.set_submodule(name, linear)
    return model


def output_head(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
