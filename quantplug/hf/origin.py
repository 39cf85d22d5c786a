"""Remembers where a model was loaded from, for calibration and saving, which fetch more of its files."""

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
    model.source_revision = files.revision
    model.source_token = None if files.token is None else _Token(files.token)


def origin_of(model: Any) -> ModelFiles | None:
    """Return the files that a transformers model was loaded from, or None if it was built from a config."""
    if not model.name_or_path:
        return None
    # A model from `from_pretrained` has only the name.
    revision = getattr(model, "source_revision", None)
    token = getattr(model, "source_token", None)
    return ModelFiles(model.name_or_path, revision, token.value if token else None)
