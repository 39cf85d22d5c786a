"""Measures tiles for one layer. Only `quantplug tune` comes here; serving never does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from quantplug.errors import KernelError
from quantplug.kernels.base import TOLERANCE
from quantplug.kernels.cuda.choice import tiles_to_try
from quantplug.kernels.cuda.kernel import CudaKernel
from quantplug.kernels.cuda.tiles import Tile
from quantplug.kernels.cuda.timing import Replay, cold_copy_count
from quantplug.kernels.cuda.tuning import save_tiles
from quantplug.kernels.selection import KERNELS, prepare
from quantplug.weight import QuantWeight

_LEAST_GAIN = 1.02  # less is noise


@dataclass(frozen=True)
class Finding:
    tokens: int
    built_in_microseconds: float
    best_microseconds: float


def tune_layer(weight: QuantWeight, dtype: torch.dtype, batch_bounds: Iterable[int]) -> Iterator[Finding]:
    """Saves each result as it is found, so an interrupted search keeps what it has."""
    prepared = prepare(weight, dtype)
    kernel = KERNELS[prepared.spec.kernel]
    if not isinstance(kernel, CudaKernel):
        raise KernelError(f"{weight} runs on the {kernel.name} kernel, which has nothing to tune")
    gemm, codes, groups = kernel.gemm(prepared), prepared.tensors["qweight"], prepared.tensors["scales"]
    copies = [(codes.clone(), groups.clone()) for _ in range(cold_copy_count(codes.nbytes))]
    dense = weight.dequantize(torch.float32)

    def call(tile: Tile | None, x: Tensor, codes: Tensor, groups: Tensor) -> Tensor:
        # In an engine, an ordinary kernel makes each input; that changes which tile wins.
        return gemm.run(tile, x * 1, codes, groups, prepared.tensors.get("gather"), None)

    for tokens in (bound for bound in batch_bounds if not prepared.spec.quantizes(bound)):
        x = torch.randn(tokens, weight.in_features, dtype=dtype, device=weight.device)
        reference, tiles, times = x.float() @ dense.T, tiles_to_try(gemm.shape, tokens, gemm.gpu), {}
        gemm.load(tiles)
        for tile in tiles:
            error = (call(tile, x, codes, groups) - reference).norm() / reference.norm()
            if not error <= TOLERANCE[dtype]:
                raise KernelError(f"{tile} is wrong by {error:.2g} on {weight}; please report it")
            times[tile] = Replay([partial(call, tile, x, *copy) for copy in copies], tokens).microseconds()
        best = min(tiles, key=lambda tile: times[tile] * (1 if tile == tiles[0] else _LEAST_GAIN))
        save_tiles(gemm.shape, gemm.gpu, {tokens: best})
        yield Finding(tokens, times[tiles[0]], times[best])
