"""Writes a checkpoint's files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quantplug.formats.files import INDEX_FILE, SIDE_FILES
from quantplug.formats.headers import Entry, header_for
from quantplug.packing import as_bytes

_BLOCK_BYTES = 1 << 22


class ShardWriter:
    """Tensors wait on disk, not in memory, until they fill a shard: its header has to come first."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self._folder, self._shard_bytes, self._spool = folder, shard_bytes, folder / "spool"
        self._waiting: dict[str, Entry] = {}
        self._written: list[list[str]] = []
        self.total_bytes = self._waiting_bytes = 0

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """They go into one shard, since some readers need a layer's tensors together."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._waiting_bytes + size > self._shard_bytes:
            self._flush()
        with self._spool.open("ab") as spool:
            for key, tensor in tensors.items():
                self._waiting[key] = Entry(tensor.dtype, tuple(tensor.shape), spool.tell())
                if tensor.numel():
                    spool.write(as_bytes(tensor.cpu().reshape(-1)).numpy().data)
        self._waiting_bytes += size
        self.total_bytes += size

    def finish(self) -> None:
        self._flush()
        count = len(self._written)
        homes: dict[str, str] = {}
        for number, keys in enumerate(self._written):
            name = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"
            (self._folder / str(number)).rename(self._folder / name)
            homes |= dict.fromkeys(keys, name)
        if count > 1:
            _write_json(self._folder / INDEX_FILE, {"metadata": {"total_size": self.total_bytes}, "weight_map": homes})

    def _flush(self) -> None:
        if not self._waiting:
            return
        # Widest first, so that a reader that maps the file finds every tensor aligned.
        entries = dict(sorted(self._waiting.items(), key=lambda pair: -pair[1].dtype.itemsize))
        with self._spool.open("rb") as spool, (self._folder / str(len(self._written))).open("wb") as shard:
            shard.write(header_for(entries))
            for entry in entries.values():
                spool.seek(entry.start)
                for left in range(entry.nbytes, 0, -_BLOCK_BYTES):
                    shard.write(spool.read(min(left, _BLOCK_BYTES)))
        self._spool.unlink()
        self._written.append(list(entries))
        self._waiting, self._waiting_bytes = {}, 0


def write_configs(folder: Path, model_config: Mapping[str, Any], quantization_config: Mapping[str, Any]) -> None:
    if quantization_config["quant_method"] == "gptq":
        _write_json(folder / SIDE_FILES[0], quantization_config)
    _write_json(folder / "config.json", {**model_config, "quantization_config": quantization_config})


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
