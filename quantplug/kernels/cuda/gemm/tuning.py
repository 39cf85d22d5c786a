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
from quantplug.errors import OptionError
from quantplug.kernels.cuda.gemm.layout import Shape
from quantplug.kernels.cuda.gemm.tile_choice import BATCH_BOUNDS, valid_tiles
from quantplug.kernels.cuda.gemm.tiles import Tile
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.scheme import Code

logger = logging.getLogger(__name__)

VERSION = 1


def tuned_tiles(shape: Shape, gpu: Gpu) -> dict[int, Tile | None]:
    """Return the tuning file's tiles for this shape and GPU, by batch bound.

    A bad file costs speed at worst, so it gets a warning rather than an error.
    """
    path = settings.tuning_file()
    try:
        entries = read_entries(path)
    except OptionError as error:
        logger.warning("Using the built-in tiles: %s", error)
        return {}
    layer = _layer_key(shape, gpu)
    tuned = {}
    for entry in entries:
        if entry.get("layer") != layer:
            continue
        # An entry only ever picks from tiles known to be valid; nothing in it reaches the compiler.
        tokens = next((bound for bound in BATCH_BOUNDS if bound == entry.get("tokens")), 0)
        valid = valid_tiles(shape, tokens, gpu) if tokens else []
        matches = [tile for tile in valid if _tile_fields(tile) == entry.get("tile")]
        if matches:
            tuned[tokens] = matches[0]
        else:
            logger.warning("%s names a tile that cannot serve its layer; ignoring %.300s", path, entry)
    if tuned:
        logger.info("Using %d tuned tiles from %s for layers of %d rows", len(tuned), path, shape.rows)
    return tuned


def save_tiles(shape: Shape, gpu: Gpu, tiles: Mapping[int, Tile | None]) -> None:
    """Write these tiles, by batch bound, to the tuning file. Entries for other layers, batch sizes and GPUs stay."""
    path = settings.tuning_file()
    layer = _layer_key(shape, gpu)
    entries = [
        entry for entry in read_entries(path) if entry.get("layer") != layer or entry.get("tokens") not in list(tiles)
    ]
    entries += [{"layer": layer, "tokens": tokens, "tile": _tile_fields(tile)} for tokens, tile in tiles.items()]
    lines = ",\n".join(json.dumps(entry) for entry in entries)
    write_atomically(path, f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n'.encode())


def read_entries(path: Path) -> list[dict[str, Any]]:
    """Return a tuning file's entries, or none if there is no such file. Raise OptionError if it is unusable."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read the tuning file {path} ({error}); repair or remove it") from error
    has_our_version = isinstance(content, dict) and content.get("version") == VERSION
    entries = content.get("entries") if has_our_version else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise OptionError(f"{path} is not a tuning file of version {VERSION}; upgrade quantplug, or remove it")
    return entries


def _layer_key(shape: Shape, gpu: Gpu) -> dict[str, Any]:
    """Return the `layer` field of the entries that apply to this shape and GPU."""
    encoding = shape.encoding
    key: dict[str, Any] = {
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
    }
    # The other fields are written only where they apply, so that stored keys without them still match.
    if encoding.quantized_x:
        key["fp8_activations"] = True  # Despite its name, this key is set for int8 activations too.
    if encoding.int8_x:
        key["int8_activations"] = True
    if encoding.code is Code.E4M3:
        key["fp8"] = True
    if encoding.fp8_groups:
        key["fp8_groups"] = True
    if encoding.code in (Code.E2M1, Code.NF4):
        key["code"] = encoding.code.value
    return key


def _tile_fields(tile: Tile | None) -> dict[str, Any]:
    """Return the `tile` field of an entry. None, which stands for cuBLAS, is stored as the kernel `unpack`."""
    return {"kernel": "unpack"} if tile is None else {"kernel": tile.source, **asdict(tile)}
