"""Recipes: how to quantize, as one word. docs/quantize.md gives the grammar."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

from quantplug.errors import CheckpointError
from quantplug.rotation import BLOCK
from quantplug.scheme import FLOAT_SCHEMES, ActivationQuant, Scheme, ZeroPoint

DEFAULT_RECIPE = "int4-g64"  # every format can store it
DEFAULT_RECIPE_ON_LOAD = "int4-g64-hqq"

_AUTO_DECIBELS = 20.0  # about what int4-g64 keeps
_AUTO_GROUP = 64
_OPTIONS = ("rotate", "embeddings", "head")
_GRAMMAR = re.compile(
    r"(int(?P<bits>[1-8])|auto(-(?P<decibels>[0-9]{1,2}(\.[0-9]+)?)db)?)"
    r"(-g(?P<group>[1-9][0-9]{0,8}))?((?P<symmetric>-sym)|(?P<hqq>-hqq))?(?P<a8>-a8)?"
)
_FLOAT_RECIPES = {
    str(scheme): scheme
    for scheme in (
        *(Scheme.of_fp8(), Scheme.of_fp8(None)),
        *(each.with_activations(name) for each in FLOAT_SCHEMES.values() for name in (None, "fp8")),
    )
}


class Method(Enum):
    ROUNDING = auto()
    HQQ = auto()


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    least_decibels: float | None = None  # if set, each layer gets the fewest bits that keep it, not the scheme's
    embeddings: bool = False
    head: bool = False

    @property
    def method(self) -> Method:
        return Method.HQQ if self.scheme.zero_point is ZeroPoint.FLOAT else Method.ROUNDING

    def for_vocabulary(self) -> "Recipe":
        """For the head and the embedding, which `-a8` and `+rotate` leave alone. `fp8` keeps its FP8 activations."""
        activations = self.scheme.activations if self.scheme.activation_limit else None
        return replace(self, scheme=replace(self.scheme, activations=activations, rotation=0))

    @classmethod
    def parse(cls, recipe: "str | Scheme | Recipe") -> "Recipe":
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, Scheme):
            return cls(recipe)
        method, options = split_options(recipe) if isinstance(recipe, str) else ("", {})
        rotation = BLOCK * options.pop("rotate", False)
        if method in _FLOAT_RECIPES:
            return cls(replace(_FLOAT_RECIPES[method], rotation=rotation), None, **options)
        if (match := _GRAMMAR.fullmatch(method)) is None:
            raise CheckpointError(
                f"unknown recipe {recipe!r}. A recipe is int1 to int8 or auto-NNdb, then optionally -gN for groups of "
                "N columns, then optionally -sym or -hqq, then optionally -a8 for FP8 activations: for example "
                f"int4-g128-sym-a8, int4-g64-hqq, int8-sym or auto-25db. Or it is one of {', '.join(_FLOAT_RECIPES)}"
            )
        if match["bits"] == "1" and match["symmetric"]:
            raise CheckpointError(f"recipe {recipe!r} could give only the values -1 and 0; drop -sym")
        kind = ZeroPoint.SYMMETRIC if match["symmetric"] else ZeroPoint.FLOAT if match["hqq"] else ZeroPoint.INTEGER
        group_size = int(match["group"]) if match["group"] else None
        activations = ActivationQuant() if match["a8"] else None
        scheme = Scheme(int(match["bits"] or 8), group_size, kind, activations=activations, rotation=rotation)
        if match["bits"]:
            return cls(scheme, None, **options)
        scheme = replace(scheme, group_size=group_size or _AUTO_GROUP)
        return cls(scheme, float(match["decibels"] or _AUTO_DECIBELS), **options)


def split_options(recipe: str) -> tuple[str, dict[str, bool]]:
    """The part before any `+`, and the options after it."""
    method, *options = recipe.split("+")
    if not set(options) <= set(_OPTIONS) or len(set(options)) < len(options):
        raise CheckpointError(f"unknown recipe {recipe!r}; it may end in +rotate, +embeddings and +head, once each")
    return method, dict.fromkeys(options, True)


def parse_recipe(recipe: str | Scheme) -> Scheme:
    """For callers that can apply only one scheme to all layers."""
    parsed = Recipe.parse(recipe)
    if parsed != Recipe(parsed.scheme):
        raise CheckpointError(
            f"recipe {recipe!r} decides layer by layer, which cannot be done here; "
            "write the model with `quantplug quantize` first"
        )
    return parsed.scheme
