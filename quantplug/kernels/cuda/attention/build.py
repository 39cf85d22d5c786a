"""Compiles the sources in csrc/. Needs no GPU."""

from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch

from quantplug.errors import KernelError
from quantplug.kernels.attention import HEAD_SIZES
from quantplug.kernels.attention.rounding import CLIP, LARGEST_CODE
from quantplug.kernels.attention.statistics import KEY_LIMIT, VALUE_LIMIT
from quantplug.kernels.cuda.attention.tiles import DecodeTile
from quantplug.kernels.cuda.runtime import jit
from quantplug.kernels.cuda.runtime.device import Gpu
from quantplug.kernels.cuda.runtime.numbers import CUDA_TYPES, PTX_TYPES

TOKEN_THREADS = 128
MOST_WAYS = 16  # the most warps that merge one query's parts

_SOURCES = Path(__file__).parent / "csrc"


class Heads(NamedTuple):
    """What every kernel is compiled for."""

    size: int
    dtype: torch.dtype

    @property
    def lane_channels(self) -> int:
        """Return how many channels a lane writes or unpacks. More slow a small batch down, and fewer a prompt."""
        return max(self.size // 32, 8)


def build_tokens(heads: Heads, gpu: Gpu) -> bytes:
    """Return the cubin of `write_tokens` and `unpack_tokens`."""
    constants = {"CLIP": CLIP, "LARGEST_CODE": LARGEST_CODE, "KEY_LIMIT": KEY_LIMIT, "VALUE_LIMIT": VALUE_LIMIT}
    constants |= {"THREADS": TOKEN_THREADS, "LANE_CHANNELS": heads.lane_channels}
    return _build("tokens.cu", heads, gpu, **{key: repr(x) for key, x in constants.items()})


def build_decode(heads: Heads, tile: DecodeTile, has_softcap: bool, gpu: Gpu) -> bytes:
    """Return the cubin of `attend_pages`."""
    settings = {name.upper(): int(value) for name, value in asdict(tile).items()}
    settings |= {"SOFTCAP": int(has_softcap), "SHARED_BYTES": tile.shared_bytes(heads.size)}
    return _build("decode.cu", heads, gpu, MMA_TYPE='"f16"', **settings)


def build_merge(heads: Heads, gpu: Gpu) -> bytes:
    """Return the cubin of `merge_parts`."""
    return _build("merge.cu", heads, gpu, MOST_WAYS=MOST_WAYS)


def _build(source: str, heads: Heads, gpu: Gpu, **defines: int | str) -> bytes:
    if heads.size not in HEAD_SIZES or heads.dtype not in PTX_TYPES:
        raise KernelError(
            f"the 4-bit KV cache's kernels take float16 or bfloat16 heads of the sizes {HEAD_SIZES}, "
            f"not {heads.dtype} of size {heads.size}"
        )
    defines |= {"HEAD_SIZE": heads.size, "ACTIVATION_TYPE": CUDA_TYPES[heads.dtype]}
    return jit.build(_SOURCES / source, defines, gpu.architecture)
