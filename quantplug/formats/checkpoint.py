"""A checkpoint's tensors, read one at a time, so that memory holds only what the caller keeps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats.base import Format
from quantplug.formats.files import shard_paths
from quantplug.formats.headers import Entry, read_header

Opener = Callable[[Path], AbstractContextManager[Any]]


class Checkpoint:
    def __init__(self, shards: Iterable[Path] = (), opener: Opener = lambda shard: shard.open("rb")) -> None:
        """Reads the headers alone. `opener` gives a binary file that can seek."""
        self.entries: dict[str, Entry] = {}
        self.homes: dict[str, Path] = {}
        self._opener = opener
        for shard in shards:
            self.add(shard)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        if not (shards := shard_paths(folder)):
            raise CheckpointError(f"{folder} holds no safetensors file")
        return cls(shards)

    def add(self, shard: Path) -> None:
        with self._open(shard) as file:
            entries = read_header(file)
        if repeated := sorted(self.entries.keys() & entries.keys()):
            raise CheckpointError(f"{shard} repeats tensor {repeated[0]!r}; keep one model in {shard.parent}")
        self.entries |= entries
        self.homes |= dict.fromkeys(entries, shard)

    def read(self, key: str) -> Tensor:
        if key not in self.entries:
            raise CheckpointError(f"tensor {key!r} is missing. Is a shard absent?")
        with self._open(self.homes[key]) as file:
            return self.entries[key].read(file)

    def leaves(self, module: str, names: Iterable[str]) -> dict[str, str]:
        """The keys of those of a module's tensors that are there."""
        return {name: f"{module}.{name}" for name in names if f"{module}.{name}" in self.entries}

    def packed_leaves(self, module: str, stored_as: Format) -> dict[str, str]:
        return self.leaves(module, (tensor.name for tensor in stored_as.stored_tensors()))

    def quantized_modules(self, stored_as: Format) -> list[str]:
        suffix = f".{stored_as.marker_name}"
        return [key.removesuffix(suffix) for key in self.entries if key.endswith(suffix)]

    @contextmanager
    def _open(self, shard: Path) -> Iterator[Any]:
        try:
            with self._opener(shard) as file:
                yield file
        except (OSError, CheckpointError) as error:
            raise CheckpointError(f"cannot read {shard} ({error}); download it again") from error
