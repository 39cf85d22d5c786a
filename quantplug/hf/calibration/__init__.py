"""Calibrate a language model: get samples of text, and find quantized weights that keep the model's outputs on them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantplug.hf.calibration.samples import SELF, read_samples, write_samples
from quantplug.hf.calibration.sequential import calibrate, check_calibratable, layers_in_blocks
from quantplug.hf.modules import matrices_of
from quantplug.hf.origin import origin_of
from quantplug.hf.text import load_tokenizer
from quantplug.quantizers import Recipe, quantize_alike
from quantplug.weight import QuantWeight


def calibrated_weights(
    model: Any, recipes: Mapping[str, Recipe], source: str | Path, device: torch.device | str | None, seed: int
) -> dict[str, list[QuantWeight]]:
    """Return calibrated weights, by name, for each layer in `recipes` that is inside one of the model's blocks.

    A layer that an `auto` recipe leaves dense is left out too. `source` is "self" or a file of samples. This runs the
    whole calibration, and refuses what cannot be calibrated.
    """
    check_calibratable(model)
    device = torch.device(device or model.device)
    names = layers_in_blocks(model, list(recipes))
    origin = origin_of(model)
    tokenizer = load_tokenizer(origin, model.config) if origin else None
    if source == SELF:
        samples = write_samples(model, tokenizer, device, seed)
    else:
        samples = read_samples(Path(source), model, tokenizer)

    schemes = {}
    for name in names:
        recipe = recipes[name]
        if recipe.least_decibels is None:
            schemes[name] = recipe.scheme
            continue
        # An `auto` recipe gets the width that plain rounding would choose.
        matrices = matrices_of(model.get_submodule(name))
        rounded = quantize_alike([matrix.detach().to(device) for matrix in matrices], recipe)
        if rounded:
            schemes[name] = replace(recipe.scheme, bits=rounded[0].scheme.bits)
    return {name: result.weights for name, result in calibrate(model, schemes, samples, device).items()}
