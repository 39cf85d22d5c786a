"""Finds a checkpoint's `quantization_config`: in config.json, in its `text_config`, or in a file beside it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quantplug import formats
from quantplug.errors import CheckpointError
from quantplug.formats.config import MAX_BYTES, check_limits, too_large

ReadFile = Callable[[str], bytes | None]  # by its name in the model's folder; None if there is none


def read_configs(folder: Path, recipe: object = None) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The model's config, and apart from it the quantization config. A quantized model takes no `recipe`."""
    model_config = read_json(folder / "config.json")
    quantization_config = pop_quantization_config(model_config, files_of(folder))
    if quantization_config is not None and recipe is not None:
        raise CheckpointError(f"{folder} is already quantized, so it takes no recipe")
    return model_config, quantization_config


def pop_quantization_config(model_config: dict[str, Any], read: ReadFile) -> dict[str, Any] | None:
    """Takes it out of the content of config.json. None for a dense model."""
    parts = model_config, model_config.get("text_config")
    keys = "quantization_config", "compression_config"  # llm-compressor's first files have the second
    found = [part.pop(key, None) for key in keys for part in parts if isinstance(part, dict)]
    embedded = next((each for each in found if each is not None), None)
    if not isinstance(embedded, dict | None):
        raise CheckpointError("quantization_config in config.json must be a JSON object")
    return with_side_file(embedded, read)


def with_side_file(embedded: Mapping[str, Any] | None, read: ReadFile) -> dict[str, Any] | None:
    """The `quantization_config` of config.json, completed from the file beside it if its format has one."""
    recognized = formats.recognized_format(embedded or {})
    for cls in [recognized] if recognized else formats.FORMATS.values():
        for file in cls.side_files:
            if (content := read(file)) is not None:
                own = {key: value for key, value in (embedded or {}).items() if value not in (None, "")}
                return cls.merge_side_file(own, parse_json(content, file), file)
    return None if embedded is None else dict(embedded)


def side_files() -> list[str]:
    """Of all formats."""
    return sorted({file for cls in formats.FORMATS.values() for file in cls.side_files})


def files_of(folder: Path) -> ReadFile:
    return lambda name: _read_config_bytes(folder / name) if (folder / name).exists() else None


def parse_json(content: bytes, source: object) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise too_large(source)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {source}: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{source} must hold a JSON object")
    check_limits(value, str(source))
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(_read_config_bytes(path), path)


def _read_config_bytes(path: Path) -> bytes:
    """No more than it takes to tell that the file is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
