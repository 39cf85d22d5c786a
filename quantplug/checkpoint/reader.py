"""A checkpoint's tensors, read one at a time, so that memory holds only what the caller keeps."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from quantplug.checkpoint.config import read_json
from quantplug.errors import CheckpointError, as_checkpoint_error
from quantplug.formats import Format
from quantplug.scheme import E8M0, FP8

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # this key of config.json gives the single file or the index another name
MODEL_FILES = ["*.json", "*.safetensors"]

# safetensors names a tensor's dtype without reading it, but keeps its own table private.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": FP8,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": E8M0,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_SECOND_COPIES = ["original/*", "consolidated*"]  # the same weights again, for the code of the model's makers
# An empty tensor may claim any shape, even one that torch cannot represent.
_MAX_AXES = 16
_MAX_ELEMENTS = 1 << 56


@dataclass(frozen=True)
class Entry:
    """What a safetensors header says of one tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    shard: Path

    @property
    def nbytes(self) -> int:
        """Return the size of the tensor's data."""
        return math.prod(self.shape) * self.dtype.itemsize

    def on_meta_device(self) -> Tensor:
        """Return a tensor of this shape and dtype that holds no data."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class Checkpoint:
    """The tensors of some safetensors files. Only the headers are read until a tensor is asked for."""

    def __init__(self, shards: Iterable[Path] = ()) -> None:
        self.entries: dict[str, Entry] = {}
        # Opening parses a whole header, so the latest shards stay open. Mapping them would add to resident memory.
        self._open = lru_cache(4)(partial(safe_open, framework="pt", backend="pread"))
        for shard in shards:
            self.add(shard)

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        """Open the weight files that transformers would read from this folder."""
        return cls(weight_files(folder))

    @property
    def shards(self) -> list[Path]:
        """Return the files that hold the tensors, sorted."""
        return sorted({entry.shard for entry in self.entries.values()})

    @property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Return each tensor's dtype, by key."""
        return {key: entry.dtype for key, entry in self.entries.items()}

    def add(self, shard: Path) -> None:
        """Read the header of one more file, and add its tensors to `entries`.

        Refuse a repeated or unsupported tensor.
        """
        with _reading(shard):
            header = self._read_header(shard)
        if repeated := sorted(self.entries.keys() & header.keys()):
            raise CheckpointError(f"{shard} repeats tensor {repeated[0]!r}; keep one model in {shard.parent}")
        for key, (dtype, shape) in header.items():
            if dtype not in DTYPES or len(shape) > _MAX_AXES or math.prod(filter(None, shape)) >= _MAX_ELEMENTS:
                raise CheckpointError(f"{shard}: tensor {key!r:.200} is {dtype} {shape!s:.80}, which is not supported")
        self.entries |= {key: Entry(DTYPES[dtype], tuple(shape), shard) for key, (dtype, shape) in header.items()}

    def read(self, key: str) -> Tensor:
        """Read one tensor into CPU memory. Raise CheckpointError if it is missing."""
        if key not in self.entries:
            raise CheckpointError(f"tensor {key!r} is missing")
        entry = self.entries[key]
        if not entry.nbytes:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        with _reading(entry.shard):
            return self._read_tensor(entry, key)

    def map_tensors(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Return these tensors memory-mapped from their files, and not copied."""
        open_mapped = cache(partial(safe_open, framework="pt"))
        tensors = {}
        for key in keys:
            shard = self.entries[key].shard
            with _reading(shard):
                tensors[key] = open_mapped(shard).get_tensor(key)
        return tensors

    def keys_of(self, module: str, names: Iterable[str]) -> dict[str, str]:
        """Return the full key of each of the module's tensors in `names` that the checkpoint has, by name."""
        return {name: f"{module}.{name}" for name in names if f"{module}.{name}" in self.entries}

    def packed_keys_of(self, module: str, fmt: Format) -> dict[str, str]:
        """Return `keys_of` for the tensors that the format stores for a quantized layer."""
        return self.keys_of(module, (tensor.name for tensor in fmt.stored_tensors()))

    def _read_header(self, shard: Path) -> Mapping[str, tuple[str, Sequence[int]]]:
        """Return the safetensors dtype and the shape of each tensor in a file."""
        file = self._open(shard)
        slices = {key: file.get_slice(key) for key in file.offset_keys()}
        return {key: (each.get_dtype(), each.get_shape()) for key, each in slices.items()}

    def _read_tensor(self, entry: Entry, key: str) -> Tensor:
        return self._open(entry.shard).get_tensor(key)


class HubCheckpoint(Checkpoint):
    """A checkpoint on the hub, of which only the requested bytes are fetched. Shards are paths in the repository."""

    def __init__(self, model: str) -> None:
        from huggingface_hub import HfFileSystem

        super().__init__()
        self._model = model
        self._hub = HfFileSystem()
        self._offsets: dict[str, int] = {}

    def shard_paths(self, configs: Path) -> list[Path]:
        """Return the weight files' paths in the repository. `configs` is a folder with the model's JSON files."""
        with as_checkpoint_error(f"cannot list the files of {self._model}"):
            present = [Path(path).name for path in self._hub.glob(f"{self._model}/*.safetensors")]
        return [shard.relative_to(configs) for shard in weight_files(configs, present)]

    def _read_header(self, shard: Path) -> Mapping[str, tuple[str, Sequence[int]]]:
        from huggingface_hub import errors, parse_safetensors_file_metadata

        try:
            tensors: dict[str, Any] = parse_safetensors_file_metadata(self._model, shard.as_posix()).tensors
        except errors.SafetensorsParsingError as error:
            raise SafetensorError(str(error)) from error
        with self._open_remote(shard) as file:
            # Offsets count from the end of the header, which the hub's client does not report.
            start = 8 + int.from_bytes(file.read(8), "little")
            end = start + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
            if file.size != end:
                raise SafetensorError(f"it has {file.size} bytes, but its header describes {end}")
        self._offsets |= {key: start + tensor.data_offsets[0] for key, tensor in tensors.items()}
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    def _open_remote(self, shard: Path) -> Any:
        return self._hub.open(f"{self._model}/{shard.as_posix()}", block_size=1 << 18)

    def _read_tensor(self, entry: Entry, key: str) -> Tensor:
        with self._open_remote(entry.shard) as file:  # the hub's client has no call for one tensor
            file.seek(self._offsets[key])
            return torch.frombuffer(bytearray(file.read(entry.nbytes)), dtype=entry.dtype).view(entry.shape)


def local_folder(
    path_or_hub_id: str | Path, patterns: list[str], revision: str | None = None, token: str | bool | None = None
) -> Path:
    """Return a local folder as it is. For a model on the hub, fetch the files that match `patterns` into one."""
    from huggingface_hub import snapshot_download

    if Path(path_or_hub_id).is_dir():
        return Path(path_or_hub_id)
    options = {"revision": revision, "token": token, "allow_patterns": patterns, "ignore_patterns": _SECOND_COPIES}
    with as_checkpoint_error(f"{path_or_hub_id} is neither a folder nor a model on the hub"):
        return Path(snapshot_download(str(path_or_hub_id), **options))


def weight_files(folder: Path, present: Collection[str] | None = None) -> list[Path]:
    """Return the weight files that transformers would read, or else the safetensors files that the folder has.

    transformers' own function for this is private, and refuses shards with no index, which vLLM serves. `present`
    names the safetensors files, if they are elsewhere than in `folder`.
    """
    if present is None:
        present = [path.name for path in folder.glob("*.safetensors")]
    config = folder / "config.json"
    index = folder / INDEX_FILE
    named = read_json(config).get(WEIGHTS_KEY) if config.exists() else None
    if named is not None:
        path = _path_inside(folder, named, config)
        return _indexed_shards(path) if path.name.endswith(".index.json") else [path]
    if SINGLE_FILE in present:
        shards = _indexed_shards(index) if index.exists() else []
        if folder / SINGLE_FILE in shards:
            return shards
        # `save_pretrained` removes the shards of an earlier model, but neither its index nor its single file.
        if shards and all(shard.name in present for shard in shards):
            raise CheckpointError(
                f"{folder} holds two models: transformers reads {SINGLE_FILE}, and vLLM the shards of {INDEX_FILE}; "
                "remove the stale one"
            )
        return [folder / SINGLE_FILE]
    if index.exists():
        shards = _indexed_shards(index)
    else:
        shards = _without_second_copies(folder / name for name in present if not name.startswith("adapter_"))
    if not shards:
        raise CheckpointError(f"{folder} holds no safetensors file of a model")
    return shards


def shard_paths(folder: Path) -> list[Path]:
    """Return the weight files that vLLM reads."""
    index = folder / INDEX_FILE
    return _indexed_shards(index) if index.exists() else _without_second_copies(folder.glob("*.safetensors"))


def _indexed_shards(index: Path) -> list[Path]:
    """Return the files that a safetensors index names."""
    try:  # an index lists every tensor, so the size limit of a config does not apply
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot read {index} ({error!r}); download it again") from error
    return [_path_inside(index.parent, name, index) for name in names]


def _path_inside(folder: Path, name: object, source: Path) -> Path:
    """Return `folder / name`, and refuse a name that leads out of the folder. `source` is the file that gave it."""
    if not (isinstance(name, str) and name.isprintable()) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise CheckpointError(f"{source} names the weight file {name!r:.80}, which is no file inside its folder")
    return folder / name


def _without_second_copies(shards: Iterable[Path]) -> list[Path]:
    """Drop the `consolidated` files, in which Mistral repeats a model's weights, unless there are no others."""
    found = sorted(shards)
    return [shard for shard in found if not shard.name.startswith("consolidated")] or found


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    """Turn a failure to read this file into a CheckpointError."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {shard} ({error!s:.200}); download it again") from error
