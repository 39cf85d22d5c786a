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
from typing import Any, Self

from filelock import FileLock
from torch import Tensor

from quantplug import formats
from quantplug.atomic import DRAFT_SUFFIX, resume_folder
from quantplug.checkpoint.reader import DTYPES, INDEX_FILE, SINGLE_FILE, Entry
from quantplug.errors import OptionError
from quantplug.packing import as_bytes

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 1 << 22


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a draft that becomes `folder` on success, so that no reader sees half a checkpoint.

    An existing empty folder is filled and not replaced, because it has a mode and an owner, and may be a mount point.
    """
    folder = Path(os.path.realpath(folder))
    exists = os.path.lexists(folder)
    _remove_abandoned_drafts(folder)
    _check_free(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft_parent = folder if exists else folder.parent
    with TemporaryDirectory(DRAFT_SUFFIX, f".{folder.name}-", draft_parent) as hidden, ExitStack() as locks:
        draft = Path(hidden) / folder.name
        with suppress(OSError):  # on a mount with no locks, no other writer gets one either
            locks.enter_context(FileLock(f"{draft}.lock"))
        draft.mkdir()
        yield draft
        for shard in draft.glob("*.safetensors"):  # safetensors leaves them readable by their owner alone
            shard.chmod(draft.stat().st_mode & 0o666)
        _check_free(folder, draft.parent.name)
        if not exists:
            draft.rename(folder)
            return
        # config.json moves last, because readers start from it.
        for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):
            path.rename(folder / path.name)


def _check_free(folder: Path, draft_name: str = "") -> None:
    """Refuse a `folder` that exists, unless it is empty but for this writer's draft and its resume folder."""
    ignored = {"lost+found", draft_name, resume_folder(folder).name}
    if os.path.lexists(folder) and (not folder.is_dir() or set(os.listdir(folder)) - ignored):
        raise OptionError(f"{folder} already exists; choose a new or empty folder")


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove the drafts of writers that were killed. A living writer holds a lock from before it makes its draft."""
    name = glob.escape(folder.name)
    pattern = f".{name}-*{DRAFT_SUFFIX}/{name}"
    for draft in (*folder.parent.glob(pattern), *folder.glob(pattern)):
        with suppress(OSError), FileLock(f"{draft}.lock", blocking=False):
            shutil.rmtree(draft.parent, ignore_errors=True)


def warn_unless_finite(key: str, tensor: Tensor) -> None:
    """Warn if a dense tensor holds NaN or infinity. That is no error: a model may ignore it, or use it as a mask."""
    is_checked = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
    if is_checked and not all(bound.isfinite() for bound in tensor.aminmax()):
        logger.warning("%r holds NaN or infinite values, so the model's output may too", key)


class ShardWriter:
    """A context that writes safetensors shards of about `shard_bytes` each. After an error, it leaves no file.

    Tensors wait in a spool file until they fill a shard, because safetensors' `save_file` needs a shard in memory.
    """

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._spool = folder / "spool"
        self._waiting: dict[str, tuple[Entry, int]] = {}  # each tensor in the spool, with its offset there
        self._waiting_bytes = 0
        self._written: list[list[str]] = []  # the keys of each finished shard
        self.total_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._finish()
            return
        for path in (self._spool, *(self._folder / str(number) for number in range(len(self._written)))):
            path.unlink(missing_ok=True)

    @property
    def keys(self) -> set[str]:
        """Return the keys of all tensors that were added."""
        return set(self._waiting).union(*self._written)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Add tensors that all go into the same shard, because some readers need a layer's tensors together."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if not tensors:
            return
        if self._waiting_bytes + size > self._shard_bytes:
            self._flush()
        with self._spool.open("ab") as spool:
            for key, tensor in tensors.items():
                self._waiting[key] = Entry(tensor.dtype, tuple(tensor.shape), self._spool), spool.tell()
                if tensor.numel():
                    spool.write(as_bytes(tensor.cpu().reshape(-1)).numpy().data)
        self._waiting_bytes += size
        self.total_bytes += size

    def _finish(self) -> None:
        """Write the last shard, give the shards their final names, and write an index if there are several."""
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._written):
            name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self._folder / str(number)).rename(self._folder / name)
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            _write_json(self._folder / INDEX_FILE, index)

    def _flush(self) -> None:
        """Move the waiting tensors from the spool into a shard, which has its number for a name until the end."""
        if not self._waiting:
            return
        # The widest dtypes come first, so that a reader that maps the file finds every tensor aligned.
        entries = {key: entry for key, (entry, _) in self._waiting.items()}
        keys = sorted(entries, key=lambda key: -entries[key].dtype.itemsize)
        path = self._folder / str(len(self._written))
        with self._spool.open("rb") as spool, path.open("wb") as shard:
            shard.write(_header({key: entries[key] for key in keys}))
            for key in keys:
                entry, offset = self._waiting[key]
                spool.seek(offset)
                for bytes_left in range(entry.nbytes, 0, -_BLOCK_BYTES):
                    shard.write(spool.read(min(bytes_left, _BLOCK_BYTES)))
        self._spool.unlink()
        self._written.append(keys)
        self._waiting = {}
        self._waiting_bytes = 0


def write_configs(folder: Path, model_config: Mapping[str, Any], quantization_config: Mapping[str, Any]) -> None:
    """Write config.json with the quantization config inside it, and the format's side file if it has one."""
    side_files = formats.format_of(quantization_config).side_files
    if side_files:
        _write_json(folder / side_files[0], quantization_config)
    _write_json(folder / "config.json", {**model_config, "quantization_config": quantization_config})


def _header(entries: Mapping[str, Entry]) -> bytes:
    """Return the header of a safetensors file that holds these tensors in this order."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    end = 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for key, entry in entries.items():
        header[key] = {"dtype": names[entry.dtype], "shape": entry.shape, "data_offsets": (end, end + entry.nbytes)}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
