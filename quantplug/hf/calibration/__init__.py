"""Calibration of a language model: samples of text, and quantized weights that keep its outputs on them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantplug.hf.calibration.samples import SELF, read_samples, write_samples
from quantplug.hf.calibration.sequential import calibrate, check_calibratable, layers_in_blocks
from quantplug.hf.modules import matrices_of
from quantplug.hf.source import load_tokenizer
from quantplug.quantizers import Recipe, quantize_alike
from quantplug.weight import QuantWeight


def calibrated_weights(
    model: Any, recipes: Mapping[str, Recipe], source: str | Path, device: torch.device | str | None, seed: int
) -> dict[str, list[QuantWeight]]:
    """For those of the layers that are in the model's blocks."""
    check_calibratable(model)
    device, names = torch.device(device or model.device), layers_in_blocks(model, list(recipes))
    revision = getattr(model, "source_revision", None)
    tokenizer = load_tokenizer(model.name_or_path, model.config, revision) if model.name_or_path else None
    if source == SELF:
        samples = write_samples(model, tokenizer, device, seed)
    else:
        samples = read_samples(Path(source), model, tokenizer)
    schemes = {}
    for name in names:
        if (recipe := recipes[name]).least_decibels is None:
            schemes[name] = recipe.scheme
        elif plain := quantize_alike([m.detach().to(device) for m in matrices_of(model.get_submodule(name))], recipe):
            schemes[name] = replace(recipe.scheme, bits=plain[0].scheme.bits)
    return {name: result.weights for name, result in calibrate(model, schemes, samples, device).items()}
