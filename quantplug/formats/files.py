"""A checkpoint's folder: its config files and its shards."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.config import SELF_NAMED_LAYOUTS, claimed_layout, stated_layout
from quantplug.formats.keys import MOST_BYTES, check_limits, too_large
from quantplug.staging import remove_abandoned_drafts, staged

SIDE_FILES = ("quantize_config.json", "quant_config.json")
INDEX_FILE = "model.safetensors.index.json"


def parse_json(content: bytes, source: object) -> dict[str, Any]:
    if len(content) > MOST_BYTES:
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
    return parse_json(read_config_bytes(path), path)


def read_config_bytes(path: Path) -> bytes:
    """No more than it takes to tell that the file is too large."""
    try:
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error


def merge_side_file(embedded: Mapping[str, Any] | None, read: Callable[[str], bytes | None]) -> dict[str, Any] | None:
    """`config.json`'s quantization_config, completed from the file beside it. `read` gives None for no file."""
    name, content = next(((name, content) for name in SIDE_FILES if (content := read(name)) is not None), ("", None))
    if content is None or claimed_layout(embedded or {}) in SELF_NAMED_LAYOUTS:
        return None if embedded is None else dict(embedded)
    side = parse_json(content, name)
    own = {key: value for key, value in (embedded or {}).items() if value not in (None, "")}
    if len(layouts := {stated_layout(own), stated_layout(side)} - {None}) > 1:
        raise CheckpointError(f"config.json and {name} disagree on the layout ({layouts}); correct one of them")
    # Writers may sort the keys of config.json, and the order of the rules matters.
    if side.get("dynamic") == own.get("dynamic"):
        own.pop("dynamic", None)
    return side | own


def read_quantization_config(folder: Path, embedded: Mapping[str, Any] | None) -> dict[str, Any] | None:
    return merge_side_file(
        embedded, lambda name: read_config_bytes(folder / name) if (folder / name).exists() else None
    )


def shard_paths(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        return without_second_copies(folder.glob("*.safetensors"))
    try:  # not held to a config's limit: it lists every tensor
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    except (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot read {index} ({error!r}); download it again") from error


def without_second_copies(shards: Iterable[Path]) -> list[Path]:
    """Mistral's models come with one, for their maker's own code."""
    found = sorted(shards)
    return [shard for shard in found if not shard.name.startswith("consolidated")] or found


def map_tensors(shards: Iterable[Path]) -> dict[str, Tensor]:
    """Mapped from the files, not copied."""
    tensors: dict[str, Tensor] = {}
    for shard in shards:
        try:
            tensors |= load_file(shard)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read {shard} ({error}); download it again") from error
    return tensors


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft that is renamed to `folder` on success, so that no reader sees half a checkpoint."""
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} already exists; choose a new or empty folder")
    remove_abandoned_drafts(folder)
    with staged(folder) as draft:
        draft.mkdir()
        yield draft
        for shard in draft.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
            shard.chmod(draft.stat().st_mode & 0o666)
