"""Low-first bit packing: value `i` is bits `i*b` to `i*b + b - 1` of a little-endian byte string."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK_VALUES = 1 << 24
CPU_CACHE_VALUES = 1 << 19


def ceil_div(count: int, unit: int) -> int:
    """Return `count / unit`, rounded up."""
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    """Return the smallest multiple of `unit` that is at least `count`."""
    return ceil_div(count, unit) * unit


def row_chunks(rows: int, columns: int, *, multiple: int = 1, values: int = CHUNK_VALUES) -> Iterator[slice]:
    """Yield slices of rows that hold about `values` values each, which bounds the memory of a conversion.

    Every slice but the last has a multiple of `multiple` rows.
    """
    step = max(values // max(columns, 1) // multiple, 1) * multiple
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def working_values(device: torch.device) -> int:
    """Return the chunk size for code that makes many passes over a chunk. On a CPU, a chunk should fit the cache."""
    return CPU_CACHE_VALUES if device.type == "cpu" else CHUNK_VALUES


def _run(bits: int) -> tuple[int, int]:
    """Return the fewest values that fill whole bytes, and the number of those bytes."""
    values = 8 // math.gcd(bits, 8)
    return values, values * bits // 8


def pack(values: Tensor, bits: int) -> Tensor:
    """Pack uint8 `[..., n]` values, each below `2**bits`, into uint8 `[..., ceil(n * bits / 8)]`."""
    count = values.shape[-1]
    run_values, run_bytes = _run(bits)
    runs = pad(values, (0, -count % run_values)).unflatten(-1, (-1, run_values))
    if bits == 4 and runs.numel():  # the commonest width has a faster path, with no strided access
        pairs = runs.contiguous().view(torch.int16)[..., 0]
        return (pairs | pairs >> 4).to(torch.uint8)
    packed = runs.new_zeros(*runs.shape[:-1], run_bytes)
    for i in range(run_values):
        byte, shift = divmod(i * bits, 8)
        packed[..., byte] |= runs[..., i] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= runs[..., i] >> (8 - shift)
    return packed.flatten(-2)[..., : ceil_div(count * bits, 8)].contiguous()


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Unpack the first `count` values of uint8 `[..., bytes]`, as uint8 `[..., count]`."""
    if packed.shape[-1] * 8 < count * bits:
        raise ValueError(f"{packed.shape[-1]} bytes cannot hold {count} values of {bits} bits")
    if bits == 4 and packed.numel():
        pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)[..., None]
        return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8).flatten(-2)[..., :count]
    run_values, run_bytes = _run(bits)
    runs = pad(packed, (0, -packed.shape[-1] % run_bytes)).unflatten(-1, (-1, run_bytes))
    fields = []
    for i in range(run_values):
        byte, shift = divmod(i * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << (8 - shift)
        fields.append(field & ((1 << bits) - 1))
    return torch.stack(fields, -1).flatten(-2)[..., :count]


def interleave(packed: Tensor, bits: int) -> Tensor:
    """Put packed rows into BitBLAS's float16 order, in which each run of 8 values goes 0 2 4 6 1 3 5 7."""
    return _transpose_runs(packed, bits, (4, 2))


def deinterleave(packed: Tensor, bits: int) -> Tensor:
    """Undo `interleave`."""
    return _transpose_runs(packed, bits, (2, 4))


def _transpose_runs(packed: Tensor, bits: int, run_shape: tuple[int, int]) -> Tensor:
    """View each run of 8 packed values as a matrix of `run_shape`, and transpose it."""
    count = packed.shape[1] * 8 // bits
    chunks = []
    for rows in row_chunks(len(packed), count):
        runs = unpack(packed[rows], bits, count).unflatten(1, (-1, *run_shape))
        chunks.append(pack(runs.transpose(2, 3).flatten(1), bits))
    return torch.cat(chunks)


def transpose(packed: Tensor, bits: int, columns: int) -> Tensor:
    """Transpose a matrix of `columns` columns. The rows of both the input and the result are packed."""
    strips = row_chunks(len(packed), columns, multiple=8)  # 8 values fill whole bytes
    return torch.cat([pack(unpack(packed[rows], bits, columns).T, bits) for rows in strips], dim=1)


def as_bytes(words: Tensor) -> Tensor:
    """View the last axis as uint8, with each word's low byte first."""
    # Flatten first, because torch refuses the view when an axis of length 1 has an odd stride.
    flat = words.contiguous().view(-1).view(torch.uint8)
    return flat.view(*words.shape[:-1], words.shape[-1] * words.element_size())


def as_words(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Join the bytes of the last axis into words of `dtype`, as the inverse of `as_bytes`. Zeros fill the last word."""
    padded = pad(packed, (0, -packed.shape[-1] % dtype.itemsize)).contiguous()
    return padded.view(-1).view(dtype).view(*packed.shape[:-1], padded.shape[-1] // dtype.itemsize)
