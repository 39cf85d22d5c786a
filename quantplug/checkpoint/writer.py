"""Writes a checkpoint's files."""

import glob
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from torch import Tensor

from quantplug import formats
from quantplug.atomic import DRAFT_SUFFIX, resume_folder
from quantplug.checkpoint.reader import DTYPES, INDEX_FILE, SINGLE_FILE, Entry
from quantplug.errors import CheckpointError
from quantplug.packing import as_bytes

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 1 << 22


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yields a draft that becomes `folder` on success, so that no reader sees half a checkpoint.

    An empty folder is filled, not replaced: it has its own mode and owner, and may be a mount point.
    """
    folder = Path(os.path.realpath(folder))
    is_there = os.path.lexists(folder)
    _remove_abandoned_drafts(folder)
    _check_free(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    home = folder if is_there else folder.parent
    with TemporaryDirectory(DRAFT_SUFFIX, f".{folder.name}-", home) as hidden, ExitStack() as held:
        draft = Path(hidden) / folder.name
        with suppress(OSError):  # on a mount with no locks, no other writer gets one either
            held.enter_context(FileLock(f"{draft}.lock"))
        draft.mkdir()
        yield draft
        for shard in draft.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
            shard.chmod(draft.stat().st_mode & 0o666)
        _check_free(folder, draft.parent.name)
        if not is_there:
            draft.rename(folder)
            return
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):  # readers start from it
            path.rename(folder / path.name)


def _check_free(folder: Path, own: str = "") -> None:
    harmless = {"lost+found", own, resume_folder(folder).name}
    if os.path.lexists(folder) and (not folder.is_dir() or set(os.listdir(folder)) - harmless):
        raise CheckpointError(f"{folder} already exists; choose a new or empty folder")


def _remove_abandoned_drafts(folder: Path) -> None:
    """Those of writers that were killed. A living writer holds a lock from before it makes its draft."""
    name = glob.escape(folder.name)
    pattern = f".{name}-*{DRAFT_SUFFIX}/{name}"
    for draft in (*folder.parent.glob(pattern), *folder.glob(pattern)):
        with suppress(OSError), FileLock(f"{draft}.lock", blocking=False):
            shutil.rmtree(draft.parent, ignore_errors=True)


def warn_unless_finite(key: str, tensor: Tensor) -> None:
    """For a tensor that is written as it is. No error, since a model may never read it, or use it as a mask."""
    is_checked = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
    if is_checked and not all(bound.isfinite() for bound in tensor.aminmax()):
        logger.warning("%r holds NaN or infinite values, so the model's output may too", key)


class ShardWriter:
    """Tensors wait on disk until they fill a shard. safetensors' own `save_file` needs a whole shard in memory."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes, self._spool = folder, shard_bytes, folder / "spool"
        self._waiting: dict[str, tuple[Entry, int]] = {}  # with its place in the spool
        self._written: list[list[str]] = []
        self.total_bytes = self._waiting_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """They go into one shard, since some readers need a layer's tensors together."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._waiting_bytes + size > self._shard_bytes:
            self._flush()
        with self._spool.open("ab") as spool:
            for key, tensor in tensors.items():
                self._waiting[key] = Entry(tensor.dtype, tuple(tensor.shape), self._spool), spool.tell()
                if tensor.numel():
                    spool.write(as_bytes(tensor.cpu().reshape(-1)).numpy().data)
        self._waiting_bytes += size
        self.total_bytes += size

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        homes: dict[str, str] = {}
        for number, keys in enumerate(self._written):
            name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self._folder / str(number)).rename(self._folder / name)
            homes |= dict.fromkeys(keys, name)
        if count > 1:
            _write_json(self._folder / INDEX_FILE, {"metadata": {"total_size": self.total_bytes}, "weight_map": homes})

    def _flush(self) -> None:
        if not self._waiting:
            return
        # Widest first, so that a reader that maps the file finds every tensor aligned.
        entries = dict(sorted(self._waiting.items(), key=lambda pair: -pair[1][0].dtype.itemsize))
        with self._spool.open("rb") as spool, (self._folder / str(len(self._written))).open("wb") as shard:
            shard.write(_header({key: entry for key, (entry, _) in entries.items()}))
            for entry, start in entries.values():
                spool.seek(start)
                for left in range(entry.nbytes, 0, -_BLOCK_BYTES):
                    shard.write(spool.read(min(left, _BLOCK_BYTES)))
        self._spool.unlink()
        self._written.append(list(entries))
        self._waiting, self._waiting_bytes = {}, 0


def write_configs(folder: Path, model_config: Mapping[str, Any], quantization_config: Mapping[str, Any]) -> None:
    for file in formats.format_of(quantization_config).side_files[:1]:
        _write_json(folder / file, quantization_config)
    _write_json(folder / "config.json", {**model_config, "quantization_config": quantization_config})


def _header(entries: Mapping[str, Entry]) -> bytes:
    """Of a file that holds these tensors in this order."""
    names, end = {dtype: name for name, dtype in DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for key, entry in entries.items():
        header[key] = {"dtype": names[entry.dtype], "shape": entry.shape, "data_offsets": (end, end + entry.nbytes)}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
