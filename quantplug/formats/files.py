"""A checkpoint's folder: its config files and its shards."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.config import stated_layout
from quantplug.staging import staged

SIDE_FILES = ("quantize_config.json", "quant_config.json")


def parse_json(content: bytes, source: object) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {source}: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{source} must hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes(), path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def merge_side_file(embedded: Mapping[str, Any] | None, read: Callable[[str], bytes | None]) -> dict[str, Any] | None:
    """`config.json`'s quantization_config, completed from the file beside it. `read` gives None for no file."""
    name, content = next(((name, content) for name in SIDE_FILES if (content := read(name)) is not None), ("", None))
    if content is None:
        return None if embedded is None else dict(embedded)
    side = parse_json(content, name)
    own = {key: value for key, value in (embedded or {}).items() if value is not None}
    if len(layouts := {stated_layout(own), stated_layout(side)} - {None}) > 1:
        raise CheckpointError(f"config.json and {name} disagree on the layout ({layouts}); correct one of them")
    # Writers may sort the keys of config.json, and the order of the rules matters.
    if side.get("dynamic") == own.get("dynamic"):
        own.pop("dynamic", None)
    return side | own


def read_quantization_config(folder: Path, embedded: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return merge_side_file(embedded, lambda name: (folder / name).read_bytes() if (folder / name).exists() else None)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Mapped from the files, not copied."""
    index = folder / "model.safetensors.index.json"
    if index.exists():
        shards = [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
    else:
        shards = sorted(folder.glob("*.safetensors"))
    if not shards:
        raise CheckpointError(f"{folder} holds no safetensors file")
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        try:
            loaded = load_file(shard)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {shard} ({error}); download it again") from error
        if repeated := sorted(tensors.keys() & loaded.keys()):
            raise CheckpointError(f"{shard} repeats tensor {repeated[0]!r}; keep one model in {folder}")
        tensors |= loaded
    return tensors


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft that is renamed to `folder` on success, so that no reader sees half a checkpoint."""
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} already exists; choose a new or empty folder")
    with staged(folder) as draft:
        draft.mkdir()
        yield draft
