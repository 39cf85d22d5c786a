"""Remembers where a model came from, for calibration and saving, which fetch more of its files.

All of it is kept on the model in plain types, because users pickle their models.
"""

import os
from typing import Any, Self

from quantplug.checkpoint.hub import ModelFiles


class _Token:
    """Holds a hub token for a model and its copies. It does not print the token, and it is pickled as None."""

    def __init__(self, value: str | bool) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def set_origin(model: Any, files: ModelFiles) -> None:
    """Record on the model which files it was loaded from."""
    model.name_or_path = str(files.name)
    model.source_folder = os.path.abspath(files.name) if files.is_local else None
    model.source_revision = files.revision
    model.source_token = None if files.token is None else _Token(files.token)
    model.source_is_trusted = files.trust_remote_code


def has_own_code(model: Any) -> bool:
    """Return whether the model's class came from Python files in its source."""
    return type(model).__module__.startswith("transformers_modules.")


def origin_of(model: Any) -> ModelFiles | None:
    """Return the files that a transformers model was loaded from, or None if it was built from a config."""
    if not model.name_or_path:
        return None
    # A model from `from_pretrained` has only the name. If its class is the source's own code, that code has run.
    name = getattr(model, "source_folder", None) or model.name_or_path
    revision = getattr(model, "source_revision", None)
    token = getattr(model, "source_token", None)
    is_trusted = getattr(model, "source_is_trusted", has_own_code(model))
    return ModelFiles(name, revision, token.value if token else None, is_trusted)
