"""The 4-bit KV cache's operations. Each implementation meets the true keys and values, and the reference's bytes."""

import random
from dataclasses import dataclass, field, replace
from itertools import accumulate, count

import pytest
import torch

from quantplug.kernels.attention import (
    HEAD_SIZES,
    RECENT_PAGES,
    Batch,
    Cache,
    ReferenceKernels,
    Scoring,
    Statistics,
    page_bytes,
    recent_page_bytes,
)
from quantplug.kernels.attention.layout import pack_recent_pages, unpack_pages, unpack_recent_pages
from quantplug.kernels.attention.rounding import Coded
from quantplug.kernels.cuda.attention import CudaCacheKernels

IMPLEMENTATIONS = [
    pytest.param((ReferenceKernels, "cpu"), id="reference"),
    pytest.param((CudaCacheKernels, "cuda"), id="cuda", marks=pytest.mark.gpu),
]
REFERENCE = ReferenceKernels()
FOUR_BITS = 0.2  # no vector's relative error is larger; it is 0.1 on average
EIGHT_BITS = 0.025
NO_BLOCK = 2**30
TICKETS = count(1)

each_size = pytest.mark.parametrize("size", HEAD_SIZES)
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@dataclass
class Request:
    row: int = -1
    blocks: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    ticket: int = field(default_factory=lambda: next(TICKETS))


class Bench:
    """A cache of 0xFF bytes, which are NaN as scales, with gaps between its pages, and the true tokens beside it."""

    def __init__(self, kernels, device, size=128, heads=2, dtype=torch.bfloat16, blocks=64, neutral=False):
        self.kernels, self.device, self.dtype = kernels(), device, dtype
        self.shape = heads, 2, size
        statistics = Statistics.neutral(heads, size, device)
        if not neutral:
            gains = statistics.gains * (torch.rand(self.shape, device=device) * 4 - 2).exp2()
            statistics = replace(statistics, means=torch.randn_like(gains) / gains, gains=gains)
            statistics = statistics.with_first_token(torch.randn_like(gains) / gains / 2 + statistics.means)
        pages = torch.full((blocks, heads + 1, page_bytes(size) + 16), 255, dtype=torch.uint8, device=device)
        recent = torch.zeros(8, heads + 1, RECENT_PAGES, recent_page_bytes(size), dtype=torch.uint8, device=device)
        self.cache = Cache(pages[:, 1:, :-16], recent[:, 1:], statistics)
        self.free = torch.randperm(blocks).tolist()

    def ints(self, numbers):
        return torch.tensor(list(numbers), dtype=torch.int32, device=self.device)

    def tokens(self, number):
        statistics = self.cache.statistics
        noise = torch.randn(number, *self.shape, device=self.device)
        return (noise / statistics.gains + statistics.means).to(self.dtype)

    def queries(self, number, group):
        gains = self.cache.statistics.gains[:, 0].repeat_interleave(group, 0)
        wide = torch.randn(number, 2, *gains.shape, device=self.device) * gains
        return wide.to(self.dtype)[:, 0]

    def batch(self, requests, counts):
        width = max(len(request.blocks) for request in requests) + 1
        table = self.ints((request.blocks + [NO_BLOCK] * (width + 1))[: width + 1] for request in requests)
        return Batch(
            self.ints(accumulate(counts, initial=0)),
            self.ints(len(request.tokens) for request in requests),
            table[:, :width],
            self.ints((request.row, request.ticket) for request in requests),
        )

    def append(self, requests, counts, tokens=None):
        """Give each request more tokens, and return the arguments of `write` that store them."""
        tokens = self.tokens(sum(counts)) if tokens is None else tokens.to(self.device, self.dtype)
        slots = []
        for request, new in zip(requests, tokens.split(counts), strict=True):
            for position, token in enumerate(new, len(request.tokens)):
                if position // 16 == len(request.blocks):
                    request.blocks.append(self.free.pop())
                slots.append(request.blocks[position // 16] * 16 + position % 16)
                request.tokens.append(token)
        return self.batch(requests, counts), *tokens.unbind(-2), self.ints(slots).long()

    def write(self, requests, counts, tokens=None):
        self.kernels.write(self.cache, *self.append(requests, counts, tokens))

    def unpack(self, requests, counts, kernels=None, dtype=None):
        out = torch.full((sum(counts), *self.shape), torch.nan, dtype=dtype or self.dtype, device=self.device)
        batch = self.batch(requests, counts)
        (kernels or self.kernels).unpack(self.cache, batch, batch.starts, *out.unbind(-2))
        return out

    def stored(self, request):
        """What the cache's bytes mean, with no further rounding."""
        return self.unpack([request], [len(request.tokens)], REFERENCE, torch.float32)

    def errors(self, request):
        """The largest relative error of each token's keys and values."""
        true, read = map(self.cache.statistics.transform, (torch.stack(request.tokens), self.stored(request)))
        return ((read - true).norm(dim=-1) / true.norm(dim=-1)).flatten(1).amax(1)

    def decode(self, requests, counts, queries, scoring):
        out = torch.full_like(queries, torch.nan)
        self.kernels.decode(self.cache, self.batch(requests, counts), queries, max(counts), scoring, out)
        return out


@pytest.fixture(params=IMPLEMENTATIONS)
def make_bench(request):
    return lambda **options: Bench(*request.param, **options)


def plain_attention(queries, tokens, scoring):
    """The attention of a request's last tokens, one query at a time, in float64."""
    keys, values = tokens.double().repeat_interleave(queries.shape[1] // tokens.shape[1], 1).unbind(-2)
    rows = []
    for end, query in enumerate(queries.double(), len(tokens) - len(queries) + 1):
        seen = slice(max(end - (scoring.window or end), 0), end)
        scores = (keys[seen] * query).sum(-1) * scoring.scale
        if scoring.softcap:
            scores = (scores / scoring.softcap).tanh() * scoring.softcap
        total = scores.logsumexp(0) if scoring.sinks is None else scores.logsumexp(0).logaddexp(scoring.sinks.double())
        rows.append(((scores - total).exp()[..., None] * values[seen]).sum(0))
    return torch.stack(rows)


def worst_error(actual, expected):
    return ((actual.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def check_decode(bench, requests, counts, group, scoring):
    queries = bench.queries(sum(counts), group)
    expected = [
        plain_attention(own, bench.stored(request), scoring)
        for request, own in zip(requests, queries.split(counts), strict=True)
    ]
    if scoring.window:  # vLLM frees the blocks that have left the window
        requests = [replace(request, blocks=list(request.blocks)) for request in requests]
        for request, new in zip(requests, counts, strict=True):
            gone = max(len(request.tokens) - new - scoring.window + 1, 0) // 16
            request.blocks[:gone] = [NO_BLOCK] * gone
    assert worst_error(bench.decode(requests, counts, queries, scoring), torch.cat(expected)) < 0.01


@each_size
def test_a_lane_finds_its_operands_where_the_layout_says(size):
    codes = torch.randint(16, (16, 2, size), dtype=torch.uint8)
    scales = torch.randn(16, 2, 2).bfloat16()
    tags = torch.randint(2**31, (16, 2), dtype=torch.int32)
    page = pack_recent_pages(Coded(codes, scales), tags)
    assert len(page) == recent_page_bytes(size)
    nibbles = (page.view(torch.int32)[: 4 * size, None] >> torch.arange(0, 32, 4) & 15).view(2, -1, 32, 4, 8)
    for tile, (keys, values) in enumerate(part.unbind(1) for part in codes.split(64, -1)):
        for lane in range(32):
            g, t = divmod(lane, 4)
            for word in range(4):
                half, part = divmod(word, 2)
                assert nibbles[0, tile, lane, word].tolist() == keys[g + 8 * half, 16 * t + 8 * part :][:8].tolist()
                pair = values[2 * t + 8 * half :, 8 * g + 4 * part :][:2, :4]
                assert nibbles[1, tile, lane, word].tolist() == pair.flatten().tolist()
    for g in range(8):
        assert page[16 * size :].view(torch.bfloat16)[8 * g :][:8].equal(scales[[g, g + 8]].flatten())
        assert page[page_bytes(size) :].view(torch.int32)[4 * g :][:4].equal(tags[[g, g + 8]].flatten())
    unpacked, unpacked_tags = unpack_recent_pages(page)
    assert unpacked.codes.equal(codes) and unpacked.scales.equal(scales) and unpacked_tags.equal(tags)


@each_size
@each_dtype
def test_old_tokens_have_four_bits_and_the_last_two_pages_eight(make_bench, size, dtype):
    bench = make_bench(size=size, dtype=dtype)
    requests = [Request(3), Request(0), Request(), Request(1)]
    bench.write(requests, [70, 1, 20, 32])
    bench.write(requests, [1, 0, 5, 1])
    for request, first_recent in zip(requests, [48, 0, 25, 16], strict=True):
        old, recent = bench.errors(request).tensor_split([first_recent])
        assert ((old > EIGHT_BITS) & (old < FOUR_BITS)).all() and (recent < EIGHT_BITS).all()


@each_size
def test_write_gives_the_references_bytes_and_touches_no_others(make_bench, size):
    bench = make_bench(size=size, heads=3)
    requests = [Request(2), Request(), Request(5), Request()]
    bench.write(requests, [5, 17, 0, 0])
    twin = replace(bench.cache, pages=bench.cache.pages.clone(), recent=bench.cache.recent.clone())
    before = unpack_pages(twin.pages)
    batch, keys, values, slots = bench.append(requests, [60, 1, 3, 0])
    slots[[7, 62]] = -1
    padded = [torch.cat([each, each[:2]]) for each in (keys, values)]
    padded.append(torch.cat([slots, slots.new_tensor([-1, bench.free[0] * 16])]))
    bench.kernels.write(bench.cache, batch, *padded)
    REFERENCE.write(twin, batch, keys, values, slots)

    written, expected = unpack_pages(bench.cache.pages), unpack_pages(twin.pages)
    is_new = torch.zeros(len(twin.pages) * 16, dtype=torch.bool, device=bench.device)
    is_new[slots[slots >= 0]] = True
    is_new = is_new.view(-1, 1, 16).expand(-1, 3, -1)
    for old, new in zip(before, written, strict=True):
        assert old[~is_new].view(torch.uint8).equal(new[~is_new].view(torch.uint8))
    assert (written.codes != expected.codes)[is_new].float().mean() < 1e-3
    assert worst_error(written.decoded()[is_new], expected.decoded()[is_new]) < 0.06
    assert unpack_recent_pages(bench.cache.recent)[1].equal(unpack_recent_pages(twin.recent)[1])


@each_size
@each_dtype
def test_unpack_gives_each_requests_last_tokens(make_bench, size, dtype):
    bench = make_bench(size=size, dtype=dtype, heads=3)
    requests, counts = [Request(1), Request(), Request(0), Request(2)], [75, 3, 0, 30]
    bench.write(requests, [75, 16, 9, 100])
    expected = torch.cat([bench.stored(each)[len(each.tokens) - n :] for each, n in zip(requests, counts, strict=True)])
    requests[3].blocks[:4] = [NO_BLOCK] * 4
    assert worst_error(bench.unpack(requests, counts), expected) < 0.005
    bench.cache, bench.shape = bench.cache.of_heads(slice(1, 3)), (2, 2, size)
    assert worst_error(bench.unpack(requests, counts), expected[:, 1:]) < 0.005


@each_size
@each_dtype
@pytest.mark.parametrize("group, counts", [(1, [1, 1, 1, 1]), (4, [1, 1, 1, 1]), (7, [1, 3, 2, 3]), (16, [1, 8, 8, 5])])
def test_decode_attends_to_what_is_stored(make_bench, size, dtype, group, counts):
    bench = make_bench(size=size, dtype=dtype)
    requests = [Request(0), Request(4), Request(), Request(2)]
    bench.write(requests, [0, 14, 47, 200])
    bench.write(requests, counts)
    check_decode(bench, requests, counts, group, Scoring(size**-0.5))


@pytest.mark.parametrize("seed", range(24))
def test_decode_with_windows_sinks_and_caps_on_odd_shapes(make_bench, seed):
    draw = random.Random(seed)
    size, heads, group = draw.choice(HEAD_SIZES), draw.randint(1, 3), draw.choice([1, 2, 3, 5, 8, 9, 20])
    bench = make_bench(size=size, heads=heads)
    requests = [Request(draw.choice([row, row, -1])) for row in range(draw.randint(1, 5))]
    counts = [draw.randint(1, 8) for _ in requests]
    bench.write(requests, [draw.choice([1, 15, 16, 31, draw.randint(0, 150)]) for _ in requests])
    bench.write(requests, counts)
    sinks = torch.randn(heads * group, device=bench.device) * 3 if seed % 2 else None
    window, softcap = draw.choice([None, 1, 5, 16, 40, 128]), draw.choice([None, 2.0, 50.0])
    check_decode(bench, requests, counts, group, Scoring(size**-0.5, window, softcap, sinks))


def test_decode_with_very_different_lengths(make_bench):
    bench = make_bench(size=64, heads=1, blocks=400)
    requests = [Request(0), Request(1), Request(2)]
    bench.write(requests, [3, 6000, 100])
    check_decode(bench, requests, [1, 1, 1], 4, Scoring(0.3))


def test_padding_gives_zeros_and_other_rows_stay(make_bench):
    bench = make_bench()
    request = Request(0)
    bench.write([request], [20])
    queries, scoring = bench.queries(5, 2), Scoring(0.1)
    out = bench.decode([request, Request(), Request()], [2, 0, 1], queries, scoring)
    assert worst_error(out[:2], plain_attention(queries[:2], bench.stored(request), scoring)) < 0.01
    assert not out[2].any() and out[3:].isnan().all()


def test_a_usual_first_token_is_nearly_exact_after_a_prefix_hit(make_bench):
    bench = make_bench()
    tokens = bench.tokens(64)
    bench.cache = replace(bench.cache, statistics=bench.cache.statistics.with_first_token(tokens[0]))
    writer = Request()
    bench.write([writer], [64], tokens)
    reader = Request(0, writer.blocks[:3], writer.tokens[:48])
    bench.write([reader], [2])
    assert bench.errors(reader)[0] < EIGHT_BITS < bench.errors(reader)[1]
    check_decode(bench, [reader], [2], 4, Scoring(0.1))


def test_a_correction_is_not_read_by_the_next_request_in_its_row_and_its_blocks(make_bench):
    bench = make_bench()
    gone = Request(0)
    bench.write([gone], [32])
    writer = Request(1, gone.blocks)
    bench.write([writer], [32])
    reader = Request(0, list(writer.blocks), list(writer.tokens))
    assert bench.unpack([reader], [32]).equal(bench.unpack([replace(reader, row=-1)], [32]))
    check_decode(bench, [reader], [1], 4, Scoring(0.1))


@pytest.mark.parametrize("seed", range(4))
def test_rejected_drafts_leave_nothing_behind(make_bench, seed):
    draw, bench, request = random.Random(seed), make_bench(size=64), Request(0)
    bench.write([request], [draw.randint(1, 40)])
    for _ in range(20):
        drafts = draw.randint(0, 7)
        bench.write([request], [1 + drafts])
        errors = bench.errors(request)
        assert errors.max() < FOUR_BITS and errors[-17:].max() < EIGHT_BITS
        check_decode(bench, [request], [1 + drafts], 2, Scoring(0.1))
        del request.tokens[len(request.tokens) - draw.randint(0, drafts) :]


@each_dtype
@pytest.mark.parametrize("number", [0.0, 1e-6, -3.0, 60000.0])
@pytest.mark.parametrize("channels", [1, 128])
def test_equal_keys_of_any_size_give_the_mean_of_the_values(make_bench, dtype, number, channels):
    bench, request = make_bench(dtype=dtype, neutral=True), Request()
    tokens = bench.tokens(50)
    tokens[:, :, 0] = 0
    tokens[:, :, 0, :channels] = number
    bench.write([request], [50], tokens)
    stored = bench.unpack([request], [50]).float()
    assert ((stored - tokens)[:, :, 0].norm(dim=-1) <= FOUR_BITS * abs(number) * channels**0.5).all()
    out = bench.decode([request], [1], bench.queries(1, 1), Scoring(0.1))
    assert worst_error(out[0], stored[:, :, 1].mean(0)) < 0.01


@pytest.mark.parametrize("size_of_keys, size_of_queries", [(1e10, 1), (1, 1e10), (1e-10, 1e13)])
def test_huge_scores_pick_the_one_matching_key(make_bench, size_of_keys, size_of_queries):
    bench, request = make_bench(neutral=True), Request(0)
    tokens = bench.tokens(90)
    queries = tokens[37:38, :, 0] * size_of_queries
    tokens[:, :, 0] *= size_of_keys
    tokens[:, :, 1] *= 1000
    bench.write([request], [90], tokens)
    assert worst_error(bench.decode([request], [1], queries, Scoring(0.1)), tokens[37:38, :, 1].double()) < FOUR_BITS


@each_dtype
def test_the_largest_numbers_give_finite_results(make_bench, dtype):
    bench, request = make_bench(dtype=dtype), Request(0)
    bench.write([request], [50], torch.randn(50, *bench.shape).sign() * torch.finfo(dtype).max)
    assert bench.unpack([request], [50]).isfinite().all()
    assert bench.decode([request], [1], bench.queries(1, 4), Scoring(0.1)).isfinite().all()
