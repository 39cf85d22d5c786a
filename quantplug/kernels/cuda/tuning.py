"""The tuning file: tiles that were measured to beat the built-in choice.

    {"version": 1, "entries": [{"layer": {...}, "tokens": 4096, "tile": {"kernel": "unpack"}}]}

An entry applies when `layer` equals `_layer_key`. `tokens` is one of `BATCH_BOUNDS`. `tile` names a kernel, with the
fields of its class in tiles.py.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantplug import settings
from quantplug.atomic import write_atomically
from quantplug.errors import CheckpointError
from quantplug.kernels.cuda.device import Gpu
from quantplug.kernels.cuda.layout import Shape
from quantplug.kernels.cuda.tiles import BATCH_BOUNDS, Tile, valid_tiles
from quantplug.scheme import Code

logger = logging.getLogger(__name__)

VERSION = 1


def tuned_tiles(shape: Shape, gpu: Gpu) -> dict[int, Tile | None]:
    """By batch bound. A bad file costs speed at worst, so it gets a warning rather than an error."""
    path, tuned = settings.tuning_file(), {}
    try:
        entries = read_entries(path)
    except CheckpointError as error:
        logger.warning("Using the built-in tiles: %s", error)
        return {}
    for entry in entries:
        if entry.get("layer") != _layer_key(shape, gpu):
            continue
        # An entry only ever picks from tiles known to be valid; nothing in it reaches the compiler.
        tokens = next((bound for bound in BATCH_BOUNDS if bound == entry.get("tokens")), 0)
        valid = valid_tiles(shape, tokens, gpu) if tokens else []
        if matches := [tile for tile in valid if _tile_fields(tile) == entry.get("tile")]:
            tuned[tokens] = matches[0]
        else:
            logger.warning("%s names a tile that cannot serve its layer; ignoring %.300s", path, entry)
    if tuned:
        logger.info("Using %d tuned tiles from %s for layers of %d rows", len(tuned), path, shape.rows)
    return tuned


def save_tiles(shape: Shape, gpu: Gpu, tiles: Mapping[int, Tile | None]) -> None:
    """Entries for other layers, batch sizes and GPUs stay."""
    path, layer = settings.tuning_file(), _layer_key(shape, gpu)
    entries = [
        entry for entry in read_entries(path) if entry.get("layer") != layer or entry.get("tokens") not in list(tiles)
    ]
    entries += [{"layer": layer, "tokens": tokens, "tile": _tile_fields(tile)} for tokens, tile in tiles.items()]
    lines = ",\n".join(json.dumps(entry) for entry in entries)
    write_atomically(path, f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n'.encode())


def read_entries(path: Path) -> list[dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read the tuning file {path} ({error}); repair or remove it") from error
    version, entries = (content.get(key) if isinstance(content, dict) else None for key in ("version", "entries"))
    if version != VERSION or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise CheckpointError(f"{path} is not a tuning file of version {VERSION}; upgrade quantplug, or remove it")
    return entries


def _layer_key(shape: Shape, gpu: Gpu) -> dict[str, Any]:
    encoding = shape.encoding
    return {
        "gpu": gpu.name,
        "multiprocessors": gpu.multiprocessors,
        "architecture": gpu.architecture,
        "rows": shape.rows,
        "steps": shape.steps,
        "gathers": shape.gathers,
        "bits": encoding.bits,
        "granule": encoding.granule,
        "scale_bytes": encoding.scale_dtype.itemsize,
        "zero_bytes": encoding.zero_dtype.itemsize if encoding.zero_dtype else 0,
        **({"fp8_activations": True} if encoding.fp8_x else {}),
        **({"int8_activations": True} if encoding.int8_x else {}),
        **({"fp8": True} if encoding.code is Code.E4M3 else {}),
        **({"fp8_groups": True} if encoding.fp8_groups else {}),
        **({"code": encoding.code.value} if encoding.code in (Code.E2M1, Code.NF4) else {}),
    }


def _tile_fields(tile: Tile | None) -> dict[str, Any]:
    return {"kernel": "unpack"} if tile is None else {"kernel": tile.source, **asdict(tile)}
