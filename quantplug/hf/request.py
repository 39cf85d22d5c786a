"""What a user asks of a model: a recipe, the layers to skip, and a calibration."""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from quantplug.errors import OptionError
from quantplug.quantizers import Recipe

SELF = "self"  # The model writes its own samples.
NONE = "none"  # There is no calibration, even if the recipe implies one.


@dataclass(frozen=True)
class Calibration:
    """The options of a calibrated run. By default, the model's shape decides the number and length of the samples."""

    source: str = SELF  # This is "self", or a source of text.
    seed: int = 0
    samples: int | None = None
    sample_length: int | None = None


@dataclass(frozen=True)
class Request:
    """One use of a recipe on a model."""

    recipe: Recipe
    skip: Sequence[str] = ()
    calibration: Calibration | None = None
    layers: Collection[str] = ()  # These are the model's names for the layers that it quantized.


def calibration_for(
    source: str | os.PathLike[str] | None, is_implied: bool, seed: int, samples: int | None, sample_length: int | None
) -> Calibration | None:
    """Return the calibration that the user's options ask for, if any. With `is_implied`, the default source is "self".

    Refuse a source that does not exist, and options that have no calibration to apply to.
    """
    from quantplug.hf.corpus import check_text_source

    if source is None and is_implied:
        source = SELF
    if source is None or source == NONE:
        if samples is not None or sample_length is not None:
            raise OptionError("the number and the length of samples apply only to a calibration")
        return None
    if source == SELF:
        return Calibration(SELF, seed, samples, sample_length)
    text = str(source)
    if text in (SELF, NONE):  # It is a `Path`, and so a file of that name.
        text = os.path.join(os.curdir, text)
    check_text_source(text)
    return Calibration(text, seed, samples, sample_length)


def record_request(model: Any, request: Request) -> None:
    """Note on a model that it has taken a request. The note is in plain types, because users pickle their models."""
    note = {
        "recipe": dict(vars(request.recipe)),
        "skip": list(request.skip),
        "calibration": request.calibration and asdict(request.calibration),
        "layers": list(request.layers),
    }
    model.quantization_requests = [*getattr(model, "quantization_requests", ()), note]


def requests_of(model: Any) -> list[Request]:
    """Return the requests that a model, or a part of it, has taken."""
    requests = []
    for name, part in model.named_modules():
        for note in vars(part).get("quantization_requests", ()):
            calibration = note["calibration"] and Calibration(**note["calibration"])
            layers = [f"{name}.{layer}".removeprefix(".") for layer in note["layers"]]
            requests.append(Request(Recipe(**note["recipe"]), note["skip"], calibration, layers))
    return requests


def forget_requests(model: Any) -> None:
    """Remove the notes of `record_request`, once the model is dense again."""
    for part in model.modules():
        vars(part).pop("quantization_requests", None)
