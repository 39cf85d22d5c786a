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

from quantplug.checkpoint.config import read_configs, read_json, side_files
from quantplug.checkpoint.foreign import refuse_foreign_files
from quantplug.checkpoint.hub import ModelFiles, explaining_failures, local_paths
from quantplug.errors import CheckpointError
from quantplug.formats import Format, format_of
from quantplug.module_names import MTP
from quantplug.scheme import E8M0, FP8

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # this key of config.json gives the single file or the index another name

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

    def __init__(self, files: ModelFiles, configs: Path) -> None:
        """`configs` is the folder that `files.fetch_configs` returned. The tensors are read at the same commit."""
        from huggingface_hub import HfFileSystem

        super().__init__()
        self._files = files
        self._commit = configs.name
        self._hub = HfFileSystem(token=files.token)
        self._offsets: dict[str, int] = {}

    def _read_header(self, shard: Path) -> Mapping[str, tuple[str, Sequence[int]]]:
        from huggingface_hub import parse_safetensors_file_metadata

        with explaining_failures(self._files, shard.as_posix()):
            tensors: dict[str, Any] = parse_safetensors_file_metadata(
                str(self._files.name), shard.as_posix(), revision=self._commit, token=self._files.token
            ).tensors
        with self._open_remote(shard) as file:
            # Offsets count from the end of the header, which the hub's client does not report.
            start = 8 + int.from_bytes(file.read(8), "little")
            size = file.size
        end = start + max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
        if size != end:
            raise SafetensorError(f"it has {size} bytes, but its header describes {end}")
        self._offsets |= {key: start + tensor.data_offsets[0] for key, tensor in tensors.items()}
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    @contextmanager
    def _open_remote(self, shard: Path) -> Iterator[Any]:
        path = f"{self._files.name}@{self._commit}/{shard.as_posix()}"
        with explaining_failures(self._files, shard.as_posix()), self._hub.open(path, block_size=1 << 18) as file:
            yield file

    def _read_tensor(self, entry: Entry, key: str) -> Tensor:
        with self._open_remote(entry.shard) as file:  # the hub's client has no call for one tensor
            file.seek(self._offsets[key])
            return torch.frombuffer(bytearray(file.read(entry.nbytes)), dtype=entry.dtype).view(entry.shape)


def fetch_model(files: ModelFiles) -> Path:
    """Return a folder with the model's configs and the weight files that will be read. No other weights are fetched.

    A model on the hub whose quantization config we do not read is refused before its weights are downloaded.
    """
    folder = files.fetch_configs()
    if files.is_local:
        return folder
    _, quantization_config = read_configs(folder)
    if quantization_config is not None:
        format_of(quantization_config)
    shards = [shard.as_posix() for shard in hub_weight_files(files, folder)]
    folder = files.fetch([*side_files(), *shards], wanted=["*.json"])
    files.warn_of_missing(files.missing(folder, ["generation_config.json"]))
    return folder


def hub_weight_files(files: ModelFiles, configs: Path) -> list[Path]:
    """Return the repository's paths of the `weight_files`. `configs` is the result of `files.fetch_configs`.

    The index is fetched if it is not there yet.
    """
    index = str(_named_weights(configs) or INDEX_FILE)
    if index.endswith(".index.json") and files.missing(configs, [index]):
        configs = files.fetch([index])
    paths = files.paths(configs)
    refuse_foreign_files(files.name, paths)
    present = [path for path in paths if path.endswith(".safetensors") and "/" not in path]
    return [shard.relative_to(configs) for shard in weight_files(configs, present)]


def weight_files(folder: Path, present: Collection[str] | None = None) -> list[Path]:
    """Return the weight files that transformers would read, or else the safetensors files that the folder has.

    transformers' own function for this is private, and refuses shards with no index, which vLLM serves. `present`
    names the safetensors files, if they are elsewhere than in `folder`.
    """
    if present is None:
        present = [path.name for path in folder.glob("*.safetensors")]
    index = folder / INDEX_FILE
    named = _named_weights(folder)
    if named is not None:
        path = _path_inside(folder, named, folder / "config.json")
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
        # Some publishers add the MTP layers as a file beside it, which vLLM reads too.
        return [folder / name for name in (SINGLE_FILE, *sorted(filter(MTP.match, present)))]
    if index.exists():
        shards = _indexed_shards(index)
    else:
        shards = _without_second_copies(folder / name for name in present if not name.startswith("adapter_"))
    if not shards:
        refuse_foreign_files(folder, local_paths(folder))
        raise CheckpointError(f"{folder} holds no safetensors file of a model")
    return shards


def _named_weights(folder: Path) -> object:
    """Return what config.json gives as the name of the single file or the index, or None if it names neither."""
    config = folder / "config.json"
    return read_json(config).get(WEIGHTS_KEY) if config.exists() else None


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
