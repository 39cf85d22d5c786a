"""Quantizes a model in memory, and turns it dense again."""

import gc
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from quantplug.checkpoint.targets import Targets
from quantplug.hf.modules import output_head, tied_pair, token_embedding
from quantplug.hf.replace import choose_modules, dequantize_modules, quantize_modules
from quantplug.kernels import requested_kernel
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
    """In place. Each entry of `skip` is a run of whole name parts, such as `mlp` or `layers.0`.

    By default every head is skipped; a `skip` has to name a language model's. With a `device`, each layer is quantized
    there and the model follows, so the dense model never has to fit. On any error, the model is left as it was.

    `calibration` is "self", for samples that the model writes from `seed`, or a file of text or JSON lines.
    """
    parsed, base = Recipe.parse(recipe), _unwrapped(model)
    skipped = (skip,) if skip and isinstance(skip, str) else tuple(skip or ())
    ends = output_head(base), token_embedding(base)
    chosen = choose_modules(
        base, Targets(skipped, parsed.head or bool(ends[0] and skip is not None), parsed.embeddings)
    )
    head = next((name for name, module in chosen.items() if module is ends[0]), None)
    if head and skipped and not (parsed.head or (parsed.embeddings and tied_pair(base))):
        logger.warning("skip replaces the default, so %s is quantized too; add it to skip, or say +head", head)
    recipes = {name: parsed.for_vocabulary() if module in ends else parsed for name, module in chosen.items()}
    calibrated = {}
    if calibration is not None:
        from quantplug.hf.calibration import calibrated_weights

        requested_kernel(kernel)  # before the long work
        calibrated = calibrated_weights(base, recipes, calibration, device, seed)
    quantize_modules(base, recipes, device, kernel, calibrated)
    for owner in _transformers_models_around(base):
        from quantplug.hf.quantizer import attach_quantizer

        attach_quantizer(owner)
    return model if device is None else model.to(device)


def dequantize_model(model: Model) -> Model:
    """In place: back to nn.Linear, nn.Embedding and the model's own experts."""
    dequantize_modules(base := _unwrapped(model))
    if hasattr(base, "hf_quantizer"):
        from quantplug.hf.quantizer import detach_quantizer

        detach_quantizer(base)
    return model


def _unwrapped(model: Any) -> nn.Module:
    """The wrappers of PEFT and `torch.compile` pass on reads of the model's attributes, but hide its class."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _transformers_models_around(module: nn.Module) -> list[Any]:
    """Those whose `save_pretrained` would save it, itself included."""
    if "transformers.modeling_utils" not in sys.modules:
        return []
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    if isinstance(module, kind) and module.can_generate():
        return [module]
    # It may be a part, such as a vision tower. A module cannot see its owner, but the garbage collector can.
    if gc.get_freeze_count():
        logger.warning("After gc.freeze(), a model of which this is a part can be saved by quantplug.save_model only")
    models = (
        each for each in (module, *gc.get_objects()) if issubclass(type(each), kind) and hasattr(each, "_modules")
    )
    return [model for model in models if module in model.modules()]
