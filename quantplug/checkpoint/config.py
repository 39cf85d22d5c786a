"""Finds a checkpoint's `quantization_config`: in config.json, in its `text_config`, or in a file beside it."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from quantplug import formats
from quantplug.checkpoint.mistral import PARAMS_FILE, is_mistral_layout
from quantplug.errors import CheckpointError
from quantplug.formats.config import MAX_BYTES, check_limits, too_large

# Returns the content of the file with this name in the model's folder, or None if there is no such file.
ReadFile = Callable[[str], bytes | None]


def read_configs(folder: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the model's config and, taken out of it, the quantization config, which is None for a dense model.

    Refuse Mistral's own layout.
    """
    if is_mistral_layout(folder):
        raise CheckpointError(
            f"{folder} is in Mistral's own layout, with {PARAMS_FILE} and no config.json, which transformers does not "
            "read; serve it in vLLM, or use the model's files for transformers"
        )
    model_config = read_json(folder / "config.json")
    quantization_config = pop_quantization_config(model_config, files_of(folder))
    return model_config, quantization_config


def pop_quantization_config(model_config: dict[str, Any], read: ReadFile) -> dict[str, Any] | None:
    """Remove the quantization config from the content of config.json, and return it completed from any side file.

    Return None for a dense model.
    """
    sections = [section for section in (model_config, model_config.get("text_config")) if isinstance(section, dict)]
    keys = "quantization_config", "compression_config"  # llm-compressor's early files have the second
    found = [section.pop(key, None) for key in keys for section in sections]
    embedded = next((config for config in found if config is not None), None)
    if not isinstance(embedded, dict | None):
        raise CheckpointError("quantization_config in config.json must be a JSON object")
    return with_side_file(embedded, read)


def with_side_file(embedded: Mapping[str, Any] | None, read: ReadFile) -> dict[str, Any] | None:
    """Return the `quantization_config` of config.json, completed from the file beside it if its format has one."""
    recognized = formats.recognized_format(embedded or {})
    candidates = [recognized] if recognized else list(formats.FORMATS.values())
    for cls in candidates:
        for file in cls.side_files:
            content = read(file)
            if content is not None:
                stated = {key: value for key, value in (embedded or {}).items() if value not in (None, "")}
                return cls.merge_side_file(stated, parse_json(content, file), file)
    return None if embedded is None else dict(embedded)


def side_files() -> list[str]:
    """Return the names of the files beside config.json in which any format may keep its config."""
    return sorted({file for cls in formats.FORMATS.values() for file in cls.side_files})


def files_of(folder: Path) -> ReadFile:
    """Return a function that reads the config files of a local folder."""
    return lambda name: _read_config_bytes(folder / name) if (folder / name).exists() else None


def parse_json(content: bytes, source: object) -> dict[str, Any]:
    """Parse a JSON object, within the limits on a config's size and depth. `source` names it in an error."""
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
    """Read a file that holds a JSON object, within the limits on a config's size and depth."""
    return parse_json(_read_config_bytes(path), path)


def _read_config_bytes(path: Path) -> bytes:
    """Read a file up to one byte past the size limit, which is enough to tell that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
