"""Quantize a model in memory, or make it dense again."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from quantplug.checkpoint.targets import Targets
from quantplug.hf.modules import choose_modules, is_transformers_model, output_head, tied_pair, token_embedding
from quantplug.hf.replace import dequantize_modules, quantize_modules
from quantplug.kernels import requested_kernel
from quantplug.layers import PackedModule
from quantplug.quantizers.recipes import DEFAULT_RECIPE, Recipe
from quantplug.scheme import Scheme

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    recipe: str | Scheme | Recipe = DEFAULT_RECIPE,
    skip: Sequence[str] | None = None,
    *,
    device: torch.device | str | None = None,
    kernel: str | None = None,
    calibration: str | Path | None = None,
    seed: int = 0,
) -> Model:
    """Quantize a model's layers in place, and return the model. On an error, the model is left as it was.

    Each entry of `skip` is a run of whole name parts, such as `mlp` or `layers.0`. By default every head is skipped,
    but a `skip` replaces that default for a language model's head, and so must name it to keep it dense.

    With a `device`, each layer is quantized there and the model follows, so the dense model never has to fit on it.

    `calibration` is "self", for samples that the model writes from `seed`, or a file of text or JSON lines.
    """
    parsed = Recipe.parse(recipe)
    base = _unwrap(model)
    recipes = _recipes_by_layer(base, parsed, skip)
    calibrated = {}
    if calibration is not None:
        from quantplug.hf.calibration import calibrated_weights

        requested_kernel(kernel)  # An unknown kernel should fail before the long work.
        calibrated = calibrated_weights(base, recipes, calibration, device, seed)
    quantize_modules(base, recipes, device, kernel, calibrated)
    _enable_save_pretrained(base)
    return model if device is None else model.to(device)


def dequantize_model(model: Model) -> Model:
    """Restore `nn.Linear`, `nn.Embedding` and the original experts modules in place, and return the model."""
    base = _unwrap(model)
    dequantize_modules(base)
    if hasattr(base, "hf_quantizer"):
        from quantplug.hf.quantizer import detach_quantizer

        detach_quantizer(base)
    return model


def _unwrap(model: Any) -> nn.Module:
    """Return the model inside the wrappers of PEFT and `torch.compile`, which forward attributes but hide its class."""
    from torch._dynamo import OptimizedModule

    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def _recipes_by_layer(model: nn.Module, recipe: Recipe, skip: Sequence[str] | None) -> dict[str, Recipe]:
    """Choose the layers to quantize, and return the recipe for each by name.

    Warn if `skip` makes the head quantized, by replacing the default that skips it.
    """
    if skip and isinstance(skip, str):
        skip = [skip]
    head = output_head(model)
    embedding = token_embedding(model)
    skip_replaces_default = skip is not None and bool(head)
    targets = Targets(tuple(skip or ()), head=recipe.head or skip_replaces_default, embeddings=recipe.embeddings)

    recipes = {}
    for name, module in choose_modules(model, targets).items():
        recipes[name] = recipe.for_vocabulary() if module in (head, embedding) else recipe
        if module is head and skip:
            recipe_includes_head = recipe.head or (recipe.embeddings and tied_pair(model))
            if not recipe_includes_head:
                logger.warning("skip replaces the default, so %s is quantized too; add it to skip, or say +head", name)
    return recipes


def _enable_save_pretrained(module: Any) -> None:
    """Make `save_pretrained` write a loadable checkpoint, both on this module and on any model that contains it."""
    if is_transformers_model(module):
        from quantplug.hf.quantizer import attach_quantizer

        attach_quantizer(module)
        if module.can_generate():
            return  # It is a whole model, and no part of another.
    for layer in module.modules():
        if isinstance(layer, PackedModule):
            layer.__dict__["save_hook"] = _SaveHook()


class _SaveHook:
    """A marker on the layers of a quantized part that calls `attach_quantizer_on_save` when made or unpickled."""

    def __init__(self) -> None:
        # Unless transformers is imported, no transformers model can contain the part.
        if "transformers.modeling_utils" in sys.modules:
            from quantplug.hf.quantizer import attach_quantizer_on_save

            attach_quantizer_on_save()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _SaveHook, ()
