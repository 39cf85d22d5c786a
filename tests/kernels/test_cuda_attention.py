"""What is particular to the 4-bit KV cache's CUDA kernels. test_attention.py holds them to the specification."""

import random
from dataclasses import astuple
from itertools import cycle

import pytest
import torch

from quantplug import KernelError
from quantplug.kernels.attention import HEAD_SIZES, MAX_QUERIES, Batch, Scoring
from quantplug.kernels.cuda.attention import CudaCacheKernels
from quantplug.kernels.cuda.attention.arguments import rows_struct
from quantplug.kernels.cuda.attention.build import Heads, build_decode, build_merge, build_tokens
from quantplug.kernels.cuda.attention.tiles import DecodeTile, choose_tile
from tests.kernels.test_attention import (
    EIGHT_BITS,
    REFERENCE,
    Bench,
    Request,
    check_decode,
    each_dtype,
    each_size,
    worst_error,
)
from tests.support import GPUS, H100


def cuda_bench(tile=None, **options):
    return Bench(CudaCacheKernels if tile is None else lambda: CudaCacheKernels(lambda *_: tile), "cuda", **options)


def check_against_reference(bench, batch, queries, scoring, out):
    """Check the rows of the batch's requests, and that the others are still NaN."""
    expected = torch.full_like(queries, torch.nan, dtype=torch.float32)
    REFERENCE.decode(bench.cache, batch, queries, MAX_QUERIES, scoring, expected)
    assert out.isnan().equal(expected.isnan())
    rows = slice(int(batch.starts[0]), int(batch.starts[-1]))
    assert worst_error(out[rows], expected[rows]) < 0.01


@each_size
def test_kernels_compile_with_no_warning(size, caplog, tmp_path, monkeypatch):
    """The sizes take turns on the GPUs. Compiling also checks the size of the shared memory."""
    monkeypatch.setenv("QUANTPLUG_CACHE_DIR", str(tmp_path))
    turn = HEAD_SIZES.index(size)
    gpus = cycle(GPUS[turn:] + GPUS[:turn])
    heads = Heads(size, (torch.float16, torch.bfloat16)[turn % 2])
    cubins = [build_tokens(heads, next(gpus)), build_merge(heads, next(gpus))]
    for queries, has_softcap in (4, False), (16, True), (96, False):
        gpu = next(gpus)
        cubins.append(build_decode(heads, choose_tile(size, queries, gpu), has_softcap, gpu))
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins) and not caplog.records


@each_size
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.architecture)
def test_all_blocks_fit_at_once_and_none_lacks_queries(size, gpu):
    for queries in range(1, 200):
        tile = choose_tile(size, queries, gpu)
        assert tile.blocks * (tile.shared_bytes(size) + 1024) <= gpu.shared_bytes
        assert tile.stages >= 2 and tile.queries < queries + 8


def test_what_the_kernels_cannot_take_is_refused():
    with pytest.raises(KernelError, match=r"not torch\.float32 of size 128"):
        build_tokens(Heads(128, torch.float32), H100)
    with pytest.raises(KernelError, match="of size 96"):
        build_tokens(Heads(96, torch.float16), H100)
    wide = torch.zeros(2, 2, 256, dtype=torch.float16)
    for tensor in wide[..., ::2], wide[..., 4:132], torch.zeros(2, 2, 132, dtype=torch.float16)[..., :128]:
        with pytest.raises(KernelError, match="contiguous heads"):
            rows_struct(tensor)
    bench = Bench(CudaCacheKernels, "cpu")
    with pytest.raises(KernelError, match="up to 8 new tokens"):
        bench.decode([Request()], [9], bench.queries(9, 1), Scoring(0.1))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_many_requests_of_odd_shapes(seed):
    """Some have no new tokens, and the batch is the middle of a larger one."""
    draw = random.Random(seed)
    bench = cuda_bench(size=HEAD_SIZES[seed % 4], heads=draw.randint(1, 3), blocks=900)
    requests = [Request(row) for row in range(8)] + [Request() for _ in range(draw.randint(30, 70))]
    draw.shuffle(requests)
    bench.write(requests, [draw.choice([0, 15, 16, 33, draw.randint(0, 150)]) for _ in requests])
    counts = [draw.choice([0, 1, 1, 1 + seed]) for _ in requests]
    bench.write(requests, counts)

    batch = bench.batch(requests, counts).of_requests(slice(3, len(requests) - 2))
    queries = bench.queries(sum(counts), draw.choice([1, 3, 6]))
    scoring = Scoring(0.1, draw.choice([None, 50]))
    out = torch.full_like(queries, torch.nan)
    bench.kernels.decode(bench.cache, batch, queries, 1 + seed, scoring, out)
    check_against_reference(bench, batch, queries, scoring, out)

    wanted = [draw.randint(0, len(request.tokens)) for request in requests]
    expected = bench.unpack(requests, wanted, REFERENCE, torch.float32)
    assert worst_error(bench.unpack(requests, wanted), expected) < 0.005


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tile",
    [
        DecodeTile(tiles=1, warps=4, blocks=1, stages=3, least_share=1000),  # A warp looks up pages more than once.
        DecodeTile(tiles=2, warps=3, blocks=1, stages=2, least_share=7, request_cost=0),
        DecodeTile(tiles=1, warps=2, blocks=8, stages=5, least_share=1, request_cost=3),
        DecodeTile(tiles=3, warps=8, blocks=1, stages=4, least_share=33, prefetches=False),
    ],
    ids=lambda tile: str(astuple(tile)),
)
@pytest.mark.parametrize("window", [None, 700])
def test_any_tile_is_right_on_odd_shapes(tile, window):
    bench = cuda_bench(tile, size=64, heads=1, blocks=400)
    requests = [Request(0), Request(1), Request(), Request(2)]
    bench.write(requests, [3, 4500, 100, 830])
    check_decode(bench, requests, [3, 2, 1, 3], 3, Scoring(0.3, window))


@pytest.mark.gpu
@pytest.mark.parametrize("first, last", [(1e-12, 1e-12), (1e-5, 1e-5), (1e-6, 1e3), (1e3, 1e-6)])
def test_values_of_any_size_keep_their_precision(first, last):
    bench = cuda_bench(DecodeTile(tiles=1, warps=4, blocks=1, stages=2, least_share=1000), neutral=True)
    request = Request(0)
    tokens = bench.tokens(300).float()
    sizes = first * (last / first) ** torch.linspace(0, 1, 300, device=bench.device)
    tokens[:, :, 1] *= sizes[:, None, None]
    bench.write([request], [300], tokens)
    check_decode(bench, [request], [2], 4, Scoring(0.1))


@pytest.mark.gpu
@each_dtype
def test_nan_in_one_request_shows_there_and_nowhere_else(dtype):
    bench = cuda_bench(dtype=dtype)
    requests = [Request(0), Request(1), Request(2)]
    tokens = bench.tokens(210)
    tokens[20, :, 0, 5] = tokens[90, :, 1, 5] = torch.nan
    bench.write(requests, [70, 70, 70], tokens)
    out = bench.decode(requests, [1, 1, 1], bench.queries(3, 4), Scoring(0.1))
    assert out[:2].isnan().any(-1).all() and out[2].isfinite().all()


@pytest.mark.gpu
def test_a_graph_of_several_layers_serves_other_requests():
    """Each layer's kernels overlap those of the one before, whose scratch memory they reuse."""
    bench = cuda_bench(blocks=1500)
    scoring = Scoring(0.1)
    keys, values = bench.tokens(4).unbind(-2)
    queries = torch.stack([bench.queries(4, 4) for _ in range(3)])
    outs = torch.empty_like(queries)
    slots = bench.ints([-1] * 4).long()
    batch = Batch(bench.ints([0] * 5), bench.ints([0] * 4), bench.ints([[0] * 600] * 4), bench.ints([[-1, 1]] * 4))

    def layers():
        for own, out in zip(queries, outs, strict=True):
            bench.kernels.write(bench.cache, batch, keys, values, slots)
            bench.kernels.decode(bench.cache, batch, own, 1, scoring, out)

    layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers()

    for lengths in [40, 40, 40, 40], [9000, 1, 300], [15]:
        requests = [Request(row) for row in range(len(lengths))]
        padding = 4 - len(requests)
        bench.write(requests, lengths)
        step, *new = bench.append(requests + [Request(0)] * padding, [1] * len(requests) + [0] * padding)
        slots.fill_(-1)
        for kept, given in zip((keys, values, slots), new, strict=True):
            kept[: len(given)] = given
        batch.starts.copy_(step.starts)
        batch.lengths.copy_(step.lengths)
        batch.owners.copy_(step.owners)
        batch.table[:, : step.table.shape[1]] = step.table
        outs.fill_(torch.nan)
        graph.replay()
        assert all(bench.errors(request)[-1] < EIGHT_BITS for request in requests)
        for own, out in zip(queries, outs, strict=True):
            check_against_reference(bench, batch, own, scoring, out)
