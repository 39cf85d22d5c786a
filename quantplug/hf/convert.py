"""Quantize a model in memory, or make it dense again."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from quantplug.errors import CheckpointError
from quantplug.hf.configs import is_causal_lm
from quantplug.hf.modules import choose_recipes, has_quantized_layers, is_transformers_model, matrices_of, unwrap_model
from quantplug.hf.origin import origin_of
from quantplug.hf.replace import dequantize_modules, quantize_modules
from quantplug.hf.request import Calibration, Request, calibration_for, record_request
from quantplug.kernels import requested_kernel
from quantplug.layers import PackedModule
from quantplug.layers.lazy import unpacked
from quantplug.quantizers import quantize_alike
from quantplug.quantizers.recipes import DEFAULT_RECIPE, Recipe
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight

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
    samples: int | None = None,
    sample_length: int | None = None,
) -> Model:
    """Quantize a model's layers in place, and return the model. On an error, the model is left as it was.

    Each entry of `skip` is a run of whole name parts, such as `mlp` or `layers.0`, and may be a glob. A head is
    quantized only if the recipe asks for that.

    With a `device`, each layer is quantized there and the model follows, so the dense model never has to fit on it.

    `calibration` is "self", for samples that the model writes from `seed`, or a source of text. A recipe that rotates
    implies "self", unless it is "none".
    """
    parsed = Recipe.parse(recipe)
    base = unwrap_model(model)
    options = calibration_for(calibration, implies_calibration(parsed, base), seed, samples, sample_length)
    entries = [skip] if skip and isinstance(skip, str) else list(skip or ())
    apply_request(base, Request(parsed, entries, options), device, kernel)
    return model if device is None else model.to(device)


def implies_calibration(recipe: Recipe, model: Any) -> bool:
    """Return whether a model is calibrated for this recipe unasked. A rotation does harm without calibration."""
    return bool(recipe.scheme.rotation) and is_causal_lm(model) and not has_quantized_layers(model)


def apply_request(model: Any, request: Request, device: torch.device | str | None, kernel: str | None) -> None:
    """Quantize a model's layers in place, each on `device` if there is one. Other tensors stay where they are."""
    requested_kernel(kernel)  # An unknown kernel should fail before the long work.
    recipes = choose_recipes(model, request.recipe, request.skip, _mtp_layers(model) if request.skip else ())
    calibrated = _calibrated_weights(model, recipes, request.calibration, device) if request.calibration else {}
    quantize_modules(model, recipes, device, kernel, calibrated)
    if is_transformers_model(model):
        record_request(model, replace(request, layers=recipes))
    _enable_save_pretrained(model)


def dequantize_model(model: Model) -> Model:
    """Restore `nn.Linear`, `nn.Embedding` and the original experts modules in place, and return the model."""
    base = unwrap_model(model)
    dequantize_modules(base)
    if hasattr(base, "hf_quantizer"):
        from quantplug.hf.quantizer import detach_quantizer

        detach_quantizer(base)
    return model


def _mtp_layers(model: Any) -> list[str]:
    """Return the names of the MTP layers in the model's source, which take the recipe when the model is saved."""
    if not is_transformers_model(model):
        return []
    from quantplug.hf.left_out import source_with_more

    try:
        source = source_with_more(model)
    except CheckpointError:  # Saving reports that the source is gone.
        return []
    return list(source.drafter_layers) if source else []


def _calibrated_weights(
    model: Any, recipes: Mapping[str, Recipe], options: Calibration, device: torch.device | str | None
) -> dict[str, list[QuantWeight]]:
    """Return calibrated weights for each layer in `recipes` that is in one of the model's blocks, by name.

    An `auto` recipe gets the width that plain rounding would choose. A layer for which that finds none is left out.
    """
    from quantplug.hf.calibration import CalibrationRun
    from quantplug.hf.calibration.sequential import check_calibratable, layers_in_blocks

    check_calibratable(model)
    device = torch.device(device or model.device)
    schemes = {}
    for name in layers_in_blocks(model, list(recipes)):
        recipe = recipes[name]
        if recipe.least_decibels is None:
            schemes[name] = recipe.scheme
            continue
        matrices = [unpacked(matrix).detach().to(device) for matrix in matrices_of(model.get_submodule(name))]
        if rounded := quantize_alike(matrices, recipe):
            schemes[name] = replace(recipe.scheme, bits=rounded[0].scheme.bits)
    results = CalibrationRun(model, schemes, options, origin_of(model), device).calibrate()
    return {name: result.weights for name, result in results.items()}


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
