"""Apply torchao's recipes to the layers that ours would take, so that both can be timed and scored in the same way."""

import logging
import re
from typing import Any

from torch import nn

from quantplug.checkpoint.targets import Targets
from quantplug.errors import CheckpointError
from quantplug.hf.modules import choose_modules, output_head
from quantplug.quantizers.recipes import split_options

logger = logging.getLogger(__name__)

TORCHAO_PREFIX = "torchao:"

_NAMES = re.compile(
    r"int4wo(-(?P<group>32|64|128|256))?(?P<hqq>-hqq)?|int8wo|int8dq|float8wo|float8dq(?P<row>-row)?|sparse"
)


class TorchaoRecipe:
    """A recipe such as `torchao:int4wo-64`. The constructor raises if it is unknown, or if torchao is not installed."""

    def __init__(self, recipe: str) -> None:
        name, options = split_options(recipe.removeprefix(TORCHAO_PREFIX))
        match = _NAMES.fullmatch(name)
        if match is None or options.keys() - {"head"}:
            raise CheckpointError(
                f"unknown recipe {recipe!r}; torchao's are int4wo[-32|-64|-128|-256][-hqq], int8wo, int8dq, float8wo, "
                "float8dq[-row] and sparse, each optionally with +head"
            )
        try:
            from torchao import quantization, sparsity
        except ImportError as error:
            raise CheckpointError(f"recipe {recipe!r} needs the package torchao ({error})") from error
        self._quantization = quantization
        self._sparsity = sparsity
        self._text = recipe
        self._match = match
        self._kind = name.partition("-")[0]
        self._includes_head = "head" in options

    def apply(self, model: Any) -> None:
        """Quantize or prune a dense model's linear layers in place, and raise if torchao passes over any.

        Experts stay dense, with a warning.
        """
        chosen = choose_modules(model, Targets(head=self._includes_head)).values()
        linears = {module for module in chosen if isinstance(module, nn.Linear)}
        if len(linears) < len(chosen):
            logger.warning("%s leaves the experts dense", self._text)
        if self._includes_head:  # The head gets a copy, because it may share the embedding's parameter.
            head = output_head(model)
            head.weight = nn.Parameter(head.weight.detach().clone())

        def is_chosen(module: nn.Module, _name: str) -> bool:
            return module in linears

        try:
            if self._kind == "sparse":  # This prunes two weights of every four.
                self._sparsity.apply_fake_sparsity(model, filter_fn=is_chosen)
                self._sparsity.sparsify_(model, self._sparsity.semi_sparse_weight(), is_chosen)
            else:
                self._quantization.quantize_(model, self._quantization_config(), is_chosen)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise CheckpointError(f"torchao cannot apply {self._text} on {model.device}: {error}") from error
        untouched = [module for module in linears if type(module.weight) is nn.Parameter]
        if untouched:
            raise CheckpointError(
                f"{self._text} passed over {len(untouched)} layers, such as {untouched[0]}; try another"
            )

    def _quantization_config(self) -> Any:
        """Return torchao's config object for the recipe."""
        quantization = self._quantization
        if self._kind == "int4wo":
            return quantization.Int4WeightOnlyConfig(
                int(self._match["group"] or 128),
                int4_packing_format="tile_packed_to_4d",  # This is the one packing that needs no further library.
                int4_choose_qparams_algorithm="hqq" if self._match["hqq"] else "tinygemm",
            )
        if self._kind == "int8wo":
            return quantization.Int8WeightOnlyConfig()
        if self._kind == "int8dq":
            return quantization.Int8DynamicActivationInt8WeightConfig()
        if self._kind == "float8wo":
            return quantization.Float8WeightOnlyConfig()
        granularity = quantization.PerRow() if self._match["row"] else quantization.PerTensor()
        return quantization.Float8DynamicActivationFloat8WeightConfig(granularity=granularity)
