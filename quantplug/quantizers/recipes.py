"""Recipes: how to quantize, as one word. docs/quantize.md gives the grammar."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal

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
    r"(-g(?P<group>[1-9][0-9]{0,8}))?((?P<symmetric>-sym|-absmax)|(?P<hqq>-hqq))?(?P<a8>-a8)?"
)
_FLOAT_RECIPES = {
    str(scheme): scheme
    for scheme in (
        Scheme.of_fp8(),
        Scheme.of_fp8(None),
        *(each.with_activations(name) for each in FLOAT_SCHEMES.values() for name in (None, "fp8")),
    )
}


@dataclass(frozen=True)
class Recipe:
    """A parsed recipe: a scheme, and whether the embedding and the head are quantized too."""

    scheme: Scheme
    least_decibels: float | None = None  # for `auto`: each layer gets the fewest bits that keep this ratio to noise
    embeddings: bool = False
    head: bool = False
    absmax: bool = False  # rounding gives a symmetric scheme positive scales. Calibration chooses scales for itself

    def __str__(self) -> str:
        """Return the word that `parse` turns into this recipe.

        A scheme that no word stands for is spelt as it spells itself, with remarks in brackets.
        """
        text = str(self.scheme)
        if self.scheme.zero_point is ZeroPoint.FLOAT:
            text = str(replace(self.scheme, zero_point=ZeroPoint.SYMMETRIC)).replace("-sym", "-hqq")
        if self.absmax:
            text = text.replace("-sym", "-absmax")
        if self.least_decibels is not None:
            text = f"auto-{Decimal(str(self.least_decibels)).normalize():f}db{text.removeprefix('int8')}"
        if self.embeddings:
            text += "+embeddings"
        if self.head:
            text += "+head"
        return text

    def for_vocabulary(self) -> "Recipe":
        """Return the recipe for the head and the embedding, which `-a8` and `+rotate` do not apply to.

        The recipe `fp8` keeps its FP8 activations there.
        """
        activations = self.scheme.activations if self.scheme.activation_limit else None
        return replace(self, scheme=replace(self.scheme, activations=activations, rotation=0))

    @classmethod
    def parse(cls, recipe: "str | Scheme | Recipe") -> "Recipe":
        """Return the recipe that a word or a scheme stands for. Raise CheckpointError if it stands for none."""
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, Scheme):
            return cls(recipe)
        base, options = split_options(recipe) if isinstance(recipe, str) else ("", {})
        rotation = BLOCK if options.pop("rotate", False) else 0
        if base in _FLOAT_RECIPES:
            return cls(replace(_FLOAT_RECIPES[base], rotation=rotation), None, **options)
        match = _GRAMMAR.fullmatch(base)
        if match is None:
            raise CheckpointError(
                f"unknown recipe {recipe!r}. A recipe is int1 to int8 or auto-NNdb, then optionally -gN for groups of "
                "N columns, then optionally -sym, -absmax or -hqq, then optionally -a8 for FP8 activations: for "
                "example int4-g128-sym-a8, int4-g64-hqq, int8-sym or auto-25db. Or it is one of "
                f"{', '.join(_FLOAT_RECIPES)}"
            )
        if match["bits"] == "1" and match["symmetric"]:
            raise CheckpointError(f"recipe {recipe!r} could give only the values -1 and 0; drop {match['symmetric']}")
        if match["symmetric"]:
            zero_point = ZeroPoint.SYMMETRIC
        elif match["hqq"]:
            zero_point = ZeroPoint.FLOAT
        else:
            zero_point = ZeroPoint.INTEGER
        group_size = int(match["group"]) if match["group"] else None
        activations = ActivationQuant() if match["a8"] else None
        scheme = Scheme(int(match["bits"] or 8), group_size, zero_point, activations=activations, rotation=rotation)
        absmax = match["symmetric"] == "-absmax"
        if match["bits"]:
            return cls(scheme, None, absmax=absmax, **options)
        scheme = replace(scheme, group_size=group_size or _AUTO_GROUP)
        return cls(scheme, float(match["decibels"] or _AUTO_DECIBELS), absmax=absmax, **options)


def split_options(recipe: str) -> tuple[str, dict[str, bool]]:
    """Split a recipe into the part before any `+`, and the options after it. Refuse an unknown or repeated option."""
    base, *options = recipe.split("+")
    if not set(options) <= set(_OPTIONS) or len(set(options)) < len(options):
        raise CheckpointError(f"unknown recipe {recipe!r}; it may end in +rotate, +embeddings and +head, once each")
    return base, dict.fromkeys(options, True)


def parse_recipe(recipe: str | Scheme) -> Scheme:
    """Return the one scheme that a recipe gives all layers. Refuse `auto`, `-absmax`, `+embeddings` and `+head`."""
    parsed = Recipe.parse(recipe)
    if parsed != Recipe(parsed.scheme):
        raise CheckpointError(
            f"recipe {recipe!r} has auto, -absmax, +embeddings or +head, which cannot be followed here; "
            "write the model with `quantplug quantize` first"
        )
    return parsed.scheme
