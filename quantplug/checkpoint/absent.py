"""Tells whether a checkpoint that is refused lacks tensors that its own index file lists."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantplug.checkpoint.reader import INDEX_FILE, SINGLE_FILE
from quantplug.errors import CheckpointError


def absent_shard_hint(folder: Path, keys: Collection[str]) -> str | None:
    """Return a message that names a tensor which the folder's index lists and `keys` lacks, or None if there is none.

    That is no fault in itself, since a tensor that nothing needs may have been deleted.
    """
    try:
        files = dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    except (OSError, ValueError, RecursionError, LookupError, TypeError):  # there is no index to compare with
        return None
    if (folder / SINGLE_FILE).exists() and SINGLE_FILE not in files.values():  # the index is an earlier model's
        return None
    absent = next((key for key in files if key not in keys), None)
    if absent is None:
        return None
    return f"{INDEX_FILE} lists {absent!r:.200} in {files[absent]!r:.200}, but it is not there. Is a shard absent?"


@contextmanager
def with_absent_shard_hint(folder: Path, keys: Collection[str]) -> Iterator[None]:
    """Add `absent_shard_hint`, if there is one, to the message of any CheckpointError that the block raises."""
    try:
        yield
    except CheckpointError as error:
        if hint := absent_shard_hint(folder, keys):
            error.args = (f"{error}. {hint}",)
        raise
