"""A checkpoint's tensors, read one at a time, so that memory holds only what the caller keeps."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.formats import Format
from quantplug.scheme import FP8

INDEX_FILE = "model.safetensors.index.json"
MODEL_FILES = ["*.json", "*.safetensors"]

# safetensors names a tensor's dtype without reading it, but keeps its own table private.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": FP8,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_SECOND_COPIES = ["original/*", "consolidated*"]  # of the weights, for their makers' own code
_MAX_AXES, _MAX_ELEMENTS = 16, 1 << 56  # an empty tensor may claim any shape, which torch could not hold


@dataclass(frozen=True)
class Entry:
    """What a header says of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    shard: Path

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def on_meta_device(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class Checkpoint:
    def __init__(self, shards: Iterable[Path] = ()) -> None:
        """Reads the headers alone."""
        self.entries: dict[str, Entry] = {}
        # Opening parses a whole header, so the latest shards stay open. Mapped ones would count as resident memory.
        self._open = lru_cache(4)(partial(safe_open, framework="pt", backend="pread"))
        for shard in shards:
            self.add(shard)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        if not (shards := shard_paths(folder)):
            raise CheckpointError(f"{folder} holds no safetensors file")
        return cls(shards)

    @property
    def shards(self) -> list[Path]:
        return sorted({entry.shard for entry in self.entries.values()})

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        return {key: entry.dtype for key, entry in self.entries.items()}

    def add(self, shard: Path) -> None:
        with _reading(shard):
            header = self._read_header(shard)
        if repeated := sorted(self.entries.keys() & header.keys()):
            raise CheckpointError(f"{shard} repeats tensor {repeated[0]!r}; keep one model in {shard.parent}")
        for key, (dtype, shape) in header.items():
            if dtype not in DTYPES or len(shape) > _MAX_AXES or math.prod(filter(None, shape)) >= _MAX_ELEMENTS:
                raise CheckpointError(f"{shard}: tensor {key!r:.200} is {dtype} {shape!s:.80}, which is not supported")
        self.entries |= {key: Entry(DTYPES[dtype], tuple(shape), shard) for key, (dtype, shape) in header.items()}

    def read(self, key: str) -> Tensor:
        if key not in self.entries:
            raise CheckpointError(f"tensor {key!r} is missing. Is a shard absent?")
        entry = self.entries[key]
        if not entry.nbytes:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        with _reading(entry.shard):
            return self._read_tensor(entry, key)

    def map_tensors(self) -> dict[str, Tensor]:
        """All of them, mapped from the files and not copied."""
        tensors: dict[str, Tensor] = {}
        for shard in self.shards:
            with _reading(shard):
                tensors |= load_file(shard)
        return tensors

    def keys_of(self, module: str, names: Iterable[str]) -> dict[str, str]:
        """Name -> key, for those of a module's tensors that are there."""
        return {name: f"{module}.{name}" for name in names if f"{module}.{name}" in self.entries}

    def packed_keys_of(self, module: str, fmt: Format) -> dict[str, str]:
        return self.keys_of(module, (tensor.name for tensor in fmt.stored_tensors()))

    def _read_header(self, shard: Path) -> Mapping[str, tuple[str, Sequence[int]]]:
        file = self._open(shard)
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        return {key: (each.get_dtype(), each.get_shape()) for key, each in slices.items()}

    def _read_tensor(self, entry: Entry, key: str) -> Tensor:
        return self._open(entry.shard).get_tensor(key)


class HubCheckpoint(Checkpoint):
    """Fetches only the bytes that it is asked for. Its shards are paths within the repository."""

    def __init__(self, model: str) -> None:
        from huggingface_hub import HfFileSystem

        super().__init__()
        self._model, self._hub = model, HfFileSystem()
        self._offsets: dict[str, int] = {}

    def shard_paths(self, configs: Path) -> list[Path]:
        """`configs` is a folder with the model's JSON files."""
        if (configs / INDEX_FILE).exists():
            return [shard.relative_to(configs) for shard in shard_paths(configs)]
        return _without_second_copies(Path(Path(path).name) for path in self._hub.glob(f"{self._model}/*.safetensors"))

    def _read_header(self, shard: Path) -> Mapping[str, tuple[str, Sequence[int]]]:
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            tensors: dict[str, Any] = parse_safetensors_file_metadata(self._model, shard.as_posix()).tensors
        except errors.SafetensorsParsingError as error:
            raise SafetensorError(str(error)) from error
        with self._open_remote(shard) as file:  # offsets count from the header's end, which the client does not tell
            start = 8 + int.from_bytes(file.read(8), "little")
            if file.size != (end := start + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)):
                raise SafetensorError(f"it has {file.size} bytes, but its header describes {end}")
        self._offsets |= {key: start + tensor.data_offsets[0] for key, tensor in tensors.items()}
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    def _open_remote(self, shard: Path) -> Any:
        return self._hub.open(f"{self._model}/{shard.as_posix()}", block_size=1 << 18)

    def _read_tensor(self, entry: Entry, key: str) -> Tensor:
        with self._open_remote(entry.shard) as file:  # the hub's client has no call for one tensor
            file.seek(self._offsets[key])
            return torch.frombuffer(bytearray(file.read(entry.nbytes)), dtype=entry.dtype).view(entry.shape)


def local_folder(path_or_hub_id: str | Path, patterns: list[str]) -> Path:
    """The folder itself, or one with the files of a model on the hub that match `patterns`."""
    from huggingface_hub import snapshot_download

    if Path(path_or_hub_id).is_dir():
        return Path(path_or_hub_id)
    try:
        return Path(snapshot_download(str(path_or_hub_id), allow_patterns=patterns, ignore_patterns=_SECOND_COPIES))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path_or_hub_id} is neither a folder nor a model on the hub: {error}") from error


def shard_paths(folder: Path) -> list[Path]:
    """The weight files. transformers' own choice is private, and refuses folders with no index, which vLLM serves."""
    index = folder / INDEX_FILE
    if not index.exists():
        return _without_second_copies(folder.glob("*.safetensors"))
    try:  # not held to a config's limit: it lists every tensor
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    except (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot read {index} ({error!r}); download it again") from error


def _without_second_copies(shards: Iterable[Path]) -> list[Path]:
    """Mistral's models come with one, for their maker's own code."""
    found = sorted(shards)
    return [shard for shard in found if not shard.name.startswith("consolidated")] or found


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {shard} ({error!s:.200}); download it again") from error
