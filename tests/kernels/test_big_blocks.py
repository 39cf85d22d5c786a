"""The `wgmma` tiles with big blocks, which only tall layers get unasked, against the tile that a small layer gets."""

import pytest
import torch

from quantplug import kernels, quantize
from quantplug.kernels.cuda.gemm import linear as launch
from quantplug.kernels.cuda.gemm.tile_choice import valid_tiles
from quantplug.kernels.cuda.gemm.tiles import WgmmaTile
from tests.kernels.test_int8_activations import int8_weight, on_hopper
from tests.support import TOLERANCE, relative_error

pytestmark = [pytest.mark.gpu, on_hopper]

ROWS = 712
COLUMNS = 2304


def one_of_each_kind(tiles):
    """Return a big-block tile for each arrangement of warpgroups, with and without a cluster."""
    big = [tile for tile in tiles if isinstance(tile, WgmmaTile) and tile.has_big_blocks]
    return list({(tile.warpgroups, tile.tiles, tile.teams, tile.split > 1): tile for tile in reversed(big)}.values())


@pytest.mark.parametrize("tokens", [16, 64])
@pytest.mark.parametrize("recipe", ["int4-g128-sym", "int3-g32-hqq", "nvfp4", "nf4", "int4-g128-sym-a8", "w8a8"])
def test_odd_shapes_on_big_blocks(recipe, tokens, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    monkeypatch.setattr(launch, "BATCH_BOUNDS", (16, 64))
    values = torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16, device="cuda") * 0.02
    weight = int8_weight(ROWS, COLUMNS, dtype=torch.bfloat16) if recipe == "w8a8" else quantize(values, recipe)
    prepared = kernels.prepare(weight, torch.bfloat16, "cuda_hopper")
    gemm = kernels.KERNELS["cuda_hopper"].gemm_for(prepared, tokens)
    built_in, *others = valid_tiles(gemm.shape, tokens, gemm.gpu)
    tiles = one_of_each_kind(others)
    assert len(tiles) >= 4
    gemm.load([built_in, *tiles])
    x = torch.randn(tokens - 3, COLUMNS, dtype=torch.bfloat16, device="cuda")
    bias = torch.randn(ROWS, dtype=torch.bfloat16, device="cuda")
    expected = gemm.run(built_in, x, prepared.tensors, bias)
    for tile in tiles:
        y = gemm.run(tile, x, prepared.tensors, bias)
        assert relative_error(y, expected) <= 2 * TOLERANCE[torch.bfloat16], tile  # both are rounded
        assert all(torch.equal(y, gemm.run(tile, x, prepared.tensors, bias)) for _ in range(10)), tile
