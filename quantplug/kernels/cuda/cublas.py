"""Multiplies by a weight that is unpacked for cuBLAS, a chunk of rows at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from quantplug.kernels.cuda.layout import TILE_ROWS
from quantplug.packing import round_up, row_chunks

_SCRATCH_VALUES = 1 << 26  # the most that is unpacked at once


def multiply_unpacked(
    x: Tensor, bias: Tensor | None, y: Tensor, width: int, unpack: Callable[[slice, Tensor], None]
) -> None:
    """`unpack(rows, scratch)` writes those rows at the top of `scratch`, which is `width` wide and in whole tiles."""
    chunks = list(row_chunks(y.shape[1], width, multiple=256, values=_SCRATCH_VALUES))
    scratch = x.new_empty(round_up(chunks[0].stop, TILE_ROWS), width)
    for rows in chunks:
        unpack(rows, scratch)
        dense = scratch[: rows.stop - rows.start, : x.shape[1]].T
        with _sums_in_float32():
            if bias is None:
                torch.mm(x, dense, out=y[:, rows])
            else:
                torch.addmm(bias[rows], x, dense, out=y[:, rows])


@contextmanager
def _sums_in_float32() -> Iterator[None]:
    """By default cuBLAS may add its partial sums in 16 bits, where they can overflow."""
    options = torch.backends.cuda.matmul
    names = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
    allowed = [name for name in names if getattr(options, name)]
    for name in allowed:
        setattr(options, name, False)
    try:
        yield
    finally:
        for name in allowed:
            setattr(options, name, True)
