"""Reads a checkpoint into a transformers model whose quantized layers stay packed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import MODEL_FILES, Checkpoint, local_folder
from quantplug.errors import CheckpointError
from quantplug.formats import FORMATS
from quantplug.hf.convert import quantize_model
from quantplug.hf.source import load_configs, own_config, skeleton_of
from quantplug.kernels import requested_kernel
from quantplug.quantizers import Recipe
from quantplug.scheme import Scheme, check_activations

_displaced: list[tuple[dict[str, Any], str, Any]] = []  # by `register`


def load_model(
    path_or_hub_id: str | Path,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    recipe: str | Scheme | None = None,
    *,
    kernel: str | None = None,
    activations: str | None = None,
) -> Any:
    """A causal language model: a checkpoint in one of our formats, or a dense one, which `recipe` quantizes.

    By default the dtype is the checkpoint's, and the device is the GPU if there is one. With `activations="fp8"`,
    quantized layers take their input in FP8 at the batch sizes where that is faster.
    """
    from transformers import GenerationConfig

    from quantplug.hf.quantizer import OWN_METHOD

    parsed = None if recipe is None else Recipe.parse(recipe)  # before any download
    check_activations(activations)
    requested_kernel(kernel)
    folder = local_folder(path_or_hub_id, MODEL_FILES)
    config, stored_config = load_configs(folder, recipe)
    dtype, device = dtype or config.dtype or torch.float32, device or default_device()

    checkpoint = Checkpoint.in_folder(folder)
    model_class, config = type(skeleton_of(config)), own_config(config)
    if stored_config is not None:
        shards = list(map(str, checkpoint.shards))
        arguments = {"shards": shards, "device": str(device), "kernel": kernel, "stored": stored_config}
        arguments["activations"] = activations
        config.quantization_config = {"quant_method": OWN_METHOD, **arguments}
    elif activations and not parsed:
        raise CheckpointError(f"{folder} is dense, so it has no layer for activations={activations!r}; add a recipe")
    else:
        check_dense(checkpoint.dtypes)
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = model_class.from_pretrained(None, config=config, state_dict=checkpoint.map_tensors(), **options)
    if faults := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise CheckpointError(f"{folder}: {', '.join(faults[:3])} is missing, or does not fit the model's config")

    model.name_or_path = str(path_or_hub_id)
    if (folder / "generation_config.json").exists():
        try:
            model.generation_config = GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(f"transformers cannot use {folder / 'generation_config.json'}: {error}") from error
    if parsed is None:
        return model.to(device)
    parsed = replace(parsed, scheme=parsed.scheme.with_activations(activations))
    return quantize_model(model, parsed, device=device, kernel=kernel)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def register() -> None:
    """From now on, `from_pretrained` loads checkpoints of the registered formats through quantplug."""
    from quantplug.hf.quantizer import TABLES

    if _displaced:
        return
    for table, ours in TABLES:  # directly, since `register_quantizer` refuses a name that is taken
        for method in FORMATS:
            _displaced.append((table, method, table.get(method)))
            table[method] = ours


def unregister() -> None:
    """Undoes `register`. Models that are loaded keep working."""
    while _displaced:
        table, method, theirs = _displaced.pop()
        if theirs is None:
            del table[method]
        else:
            table[method] = theirs
