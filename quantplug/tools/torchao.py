"""torchao's own recipes, so that they can be timed and scored in the same way as ours."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantplug.checkpoint.config import read_configs
from quantplug.checkpoint.reader import local_folder
from quantplug.checkpoint.targets import Targets
from quantplug.errors import CheckpointError
from quantplug.hf.load import load_model
from quantplug.hf.modules import output_head
from quantplug.hf.replace import choose_modules
from quantplug.quantizers.recipes import Recipe, split_options

logger = logging.getLogger(__name__)

PREFIX = "torchao:"

_NAMES = re.compile(
    r"int4wo(-(?P<group>32|64|128|256))?(?P<hqq>-hqq)?|int8wo|int8dq|float8wo|float8dq(?P<row>-row)?|sparse"
)


def check_recipe(recipe: str) -> None:
    """Ours or torchao's."""
    _parse(recipe) if recipe.startswith(PREFIX) else Recipe.parse(recipe)


def load_by_recipe(
    model: str | Path, dtype: torch.dtype | None, device: torch.device, recipe: str | None, kernel: str | None = None
) -> Any:
    """As `load_model`, and with torchao's recipes too."""
    if recipe is None or not recipe.startswith(PREFIX):
        return load_model(model, dtype, device, recipe, kernel=kernel)
    apply, with_head = _parse(recipe)
    if kernel:
        raise CheckpointError(f"{recipe} runs on torchao's kernels, so it takes no --kernel")
    read_configs(local_folder(model, ["*.json"]), recipe)  # refuses a model that is quantized already
    dense = load_model(model, dtype, device)
    chosen = choose_modules(dense, Targets(head=with_head)).values()
    linears = {module for module in chosen if isinstance(module, nn.Linear)}
    if len(linears) < len(chosen):
        logger.warning("%s leaves the experts dense", recipe)
    if with_head:  # it may share the embedding's parameter
        output_head(dense).weight = nn.Parameter(output_head(dense).weight.detach().clone())
    try:
        apply(dense, lambda module, _: module in linears)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise CheckpointError(f"torchao cannot apply {recipe} on {device}: {error}") from error
    if untouched := [module for module in linears if type(module.weight) is nn.Parameter]:
        raise CheckpointError(f"{recipe} passed over {len(untouched)} layers, such as {untouched[0]}; try another")
    return dense


def _parse(recipe: str) -> tuple[Callable[[nn.Module, Callable[[nn.Module, str], bool]], None], bool]:
    """A function that applies it to the modules that pass a filter, and whether the head is among them."""
    name, options = split_options(recipe.removeprefix(PREFIX))
    if (match := _NAMES.fullmatch(name)) is None or options.keys() - {"head"}:
        raise CheckpointError(
            f"unknown recipe {recipe!r}; torchao's are int4wo[-32|-64|-128|-256][-hqq], int8wo, int8dq, float8wo, "
            "float8dq[-row] and sparse, each optionally with +head"
        )
    try:
        from torchao import quantization, sparsity
    except ImportError as error:
        raise CheckpointError(f"recipe {recipe!r} needs the package torchao ({error})") from error

    def apply(model: nn.Module, is_chosen: Callable[[nn.Module, str], bool]) -> None:
        if name == "sparse":  # prunes two weights of every four
            sparsity.apply_fake_sparsity(model, filter_fn=is_chosen)
            sparsity.sparsify_(model, sparsity.semi_sparse_weight(), is_chosen)
        else:
            quantization.quantize_(model, _config(quantization, match), is_chosen)

    return apply, "head" in options


def _config(quantization: Any, match: re.Match[str]) -> Any:
    kind = match[0].partition("-")[0]
    if kind == "int4wo":  # in the one packing that needs no further library
        fit = "hqq" if match["hqq"] else "tinygemm"
        options = {"int4_packing_format": "tile_packed_to_4d", "int4_choose_qparams_algorithm": fit}
        return quantization.Int4WeightOnlyConfig(int(match["group"] or 128), **options)
    if kind == "float8dq":
        granularity = quantization.PerRow() if match["row"] else quantization.PerTensor()
        return quantization.Float8DynamicActivationFloat8WeightConfig(granularity=granularity)
    names = {"int8wo": "Int8WeightOnly", "int8dq": "Int8DynamicActivationInt8Weight", "float8wo": "Float8WeightOnly"}
    return getattr(quantization, f"{names[kind]}Config")()
