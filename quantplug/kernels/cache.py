"""Compiled code on disk. Files carry a checksum and are published by rename, so processes share them with no lock."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from quantplug import settings
from quantplug.atomic import write_atomically
from quantplug.logs import warn_once

logger = logging.getLogger(__name__)

_DIGEST_BYTES = 32


def cached_code(name: str, key: object, build: Callable[[], bytes]) -> bytes:
    """Return compiled code from the cache, or else call `build` and store its result.

    `repr(key)` must hold all that the code depends on. Warn if the cache cannot be used.
    """
    key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    path = settings.cache_folder() / "kernels" / f"{name}-{key_hash}.bin"
    if code := _read(path):
        return code
    code = build()
    try:
        write_atomically(path, _digest(path, code) + code)
    except OSError as error:
        cause = f"Cannot write to {path.parent} ({error.strerror})"
        warn_once(logger, f"{cause}, so kernels compile on every start. Set QUANTPLUG_CACHE_DIR.")
    return code


def _digest(path: Path, code: bytes) -> bytes:
    """Return a file's checksum. It covers the name, so that an intact file under another kernel's name is refused."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """Return the code in a cache file, or None if the file is unreadable or fails its checksum."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest = stored[:_DIGEST_BYTES]
    code = stored[_DIGEST_BYTES:]
    return code if digest == _digest(path, code) else None
