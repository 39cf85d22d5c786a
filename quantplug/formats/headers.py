"""The header of a safetensors file. Reading it here costs no mapping of the file, and works on a remote one."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch
from torch import Tensor

from quantplug.errors import CheckpointError
from quantplug.weight import FP8

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_MOST_AXES = 16
_DTYPES = {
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


@dataclass(frozen=True)
class Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int  # in the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def outline(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def read(self, file: Any) -> Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        content = bytearray(self.nbytes)
        file.seek(self.start)
        if file.readinto(content) != self.nbytes:
            raise CheckpointError("the file has become shorter")
        return torch.frombuffer(content, dtype=self.dtype).view(self.shape)


def read_header(file: BinaryIO) -> dict[str, Entry]:
    """Checks that the tensors fill the file exactly."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if not 0 < length <= min(size - 8, _MOST_HEADER_BYTES):
        raise CheckpointError("it is no safetensors file, or is cut short")
    try:
        header = json.loads(file.read(length))
        entries = {name: _entry(name, fields, 8 + length) for name, fields in header.items() if name != "__metadata__"}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"its header is damaged: {error!s:.200}") from error
    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda pair: (pair[1].start, pair[1].nbytes)):
        if entry.start != end:
            raise CheckpointError(f"tensor {name!r:.200} overlaps another, or follows a gap")
        end += entry.nbytes
    if end != size:
        raise CheckpointError(f"it has {size} bytes, but its header describes {end}")
    return entries


def header_for(entries: Mapping[str, Entry]) -> bytes:
    """Of a file that holds these tensors in this order, wherever they are now."""
    names, end = {dtype: name for name, dtype in _DTYPES.items()}, 0
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for key, entry in entries.items():
        header[key] = {"dtype": names[entry.dtype], "shape": entry.shape, "data_offsets": (end, end + entry.nbytes)}
        end += entry.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _entry(name: str, fields: Any, first_byte: int) -> Entry:
    (start, stop), shape = fields["data_offsets"], tuple(fields["shape"])
    if fields["dtype"] not in _DTYPES:
        raise ValueError(f"tensor {name!r} has the unknown dtype {fields['dtype']!r}")
    if len(shape) > _MOST_AXES or not all(type(n) is int and n >= 0 for n in (start, stop, *shape)):
        raise ValueError(f"tensor {name!r} has no valid shape and offsets")
    entry = Entry(_DTYPES[fields["dtype"]], shape, first_byte + start)
    if entry.nbytes != stop - start or math.prod(filter(None, shape)) >= 1 << 56:
        raise ValueError(f"the shape of tensor {name!r} contradicts its {stop - start} bytes")
    return entry
