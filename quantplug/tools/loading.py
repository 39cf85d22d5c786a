"""Load the model that `generate` or `eval` runs, under a recipe of ours or of torchao's."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import CheckpointError, OptionError
from quantplug.hf.configs import ModelConfigs
from quantplug.hf.load import load_model
from quantplug.quantizers.recipes import Recipe
from quantplug.tools.torchao import TORCHAO_PREFIX, TorchaoRecipe


def check_recipe(recipe: str) -> None:
    """Raise unless the recipe is one of ours, or one of torchao's with torchao installed."""
    if recipe.startswith(TORCHAO_PREFIX):
        TorchaoRecipe(recipe)
    else:
        Recipe.parse(recipe)


def load_by_recipe(
    model: ModelFiles | str | Path,
    dtype: torch.dtype | None,
    device: torch.device,
    recipe: str | None,
    kernel: str | None = None,
) -> Any:
    """Load a model as `load_model` does, but take torchao's recipes too. Those refuse a `kernel`."""
    files = ModelFiles.of(model)
    load = partial(
        load_model,
        files.name,
        dtype,
        device,
        revision=files.revision,
        token=files.token,
        trust_remote_code=files.trust_remote_code,
    )
    if recipe is None or not recipe.startswith(TORCHAO_PREFIX):
        return load(recipe, kernel=kernel)
    torchao_recipe = TorchaoRecipe(recipe)
    if kernel:
        raise OptionError(f"{recipe} runs on torchao's kernels, so it takes no --kernel")
    if ModelConfigs(files).stored_config is not None:
        raise CheckpointError(f"{files.name} is already quantized, so it takes no recipe of torchao's")
    loaded = load()
    torchao_recipe.apply(loaded)
    return loaded
