"""Checks and times decode attention on the 4-bit KV cache, beside vLLM's FlashAttention on an FP8 cache.

    python benchmarks/attention.py [--suite SUITE ...] [--peers [VERSION ...]] [--sweep] [--json FILE]

All sides get the same random tokens, in shuffled pages of 16. A time is that of one layer in a CUDA graph, which
cycles through enough copies of the cache that none is in the L2. Ours includes the rotation, the first token and the
recent tokens' corrections. The file gets one line of JSON for each result, as soon as there is one.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch
from gemm import take_turns

from quantplug.kernels.attention import (
    PAGE_TOKENS,
    RECENT_PAGES,
    Batch,
    Cache,
    ReferenceKernels,
    Scoring,
    Statistics,
    page_bytes,
    recent_page_bytes,
)
from quantplug.kernels.attention.reference import attend_causally
from quantplug.kernels.cuda.attention import CudaCacheKernels
from quantplug.kernels.cuda.attention.build import Heads, build_decode
from quantplug.kernels.cuda.attention.tiles import choose_tile
from quantplug.kernels.cuda.runtime.device import gpu_of
from quantplug.packing import ceil_div
from quantplug.scheme import FP8
from quantplug.tools.timing import Replay, cold_copy_count

DEVICE = torch.device("cuda", 0)
DTYPE = torch.bfloat16
OURS = "quantplug"
TOLERANCE = 1e-2  # against the reference on the same bytes
FP8_TOLERANCE = 6e-2  # FlashAttention also rounds the softmax's weights to FP8.
FOUR_BIT_TOLERANCE = 0.2  # against the tokens that were written


@dataclass(frozen=True)
class Case:
    requests: int
    context: int
    shortest: int | None = None  # If it is set, the lengths go from this to `context` in equal ratios.
    new_tokens: int = 1
    size: int = 128
    kv_heads: int = 8
    group: int = 4

    def lengths(self):
        ratio = (self.shortest or self.context) / self.context
        lengths = self.context * ratio ** torch.linspace(0, 1, self.requests, dtype=torch.float64)
        return lengths.round().int()[torch.randperm(self.requests)]

    def __str__(self):
        context = f"{self.shortest} to {self.context}" if self.shortest else self.context
        heads = f"{self.kv_heads * self.group}/{self.kv_heads} heads of {self.size}"
        return f"{self.requests} x {context}, {heads}, {self.new_tokens} new"


SOME_BATCHES = (64, 4096), (1, 32768), (1, 512)
SUITES = {
    "main": [Case(64, 4096), Case(256, 2048), Case(24, 16384), Case(1, 32768), Case(64, 1152)],
    "small": [Case(1, 512), Case(1, 4096), Case(16, 4096), Case(256, 128)],
    "mixed": [Case(64, 30000, shortest=100), Case(8, 30000, shortest=100)],
    "drafts": [Case(*batch, new_tokens=4) for batch in SOME_BATCHES],
    "heads64": [Case(*batch, size=64, group=8) for batch in SOME_BATCHES],
    "heads256": [Case(*batch, size=256, kv_heads=4, group=6) for batch in SOME_BATCHES],
}


class Step:
    """A case's requests, their true tokens, and the queries of one decode step."""

    def __init__(self, case):
        self.case = case
        self.scoring = Scoring(case.size**-0.5)
        lengths = case.lengths()
        self.checked = sorted({0, int(lengths.argmin()), int(lengths.argmax()), case.requests - 1})
        is_used = torch.arange(ceil_div(case.context, PAGE_TOKENS)) * PAGE_TOKENS < lengths[:, None]
        self.blocks = int(is_used.sum())
        table = torch.zeros(is_used.shape, dtype=torch.int32)
        table[is_used] = torch.randperm(self.blocks, dtype=torch.int32)
        slots = (table.long()[..., None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten(1)
        self.slots = slots[torch.arange(slots.shape[1]) < lengths[:, None]].to(DEVICE)

        requests = torch.arange(case.requests + 1)
        owners = torch.stack([requests[:-1], requests[1:]], 1)
        self.batch = Batch(*(each.int().to(DEVICE) for each in (requests * case.new_tokens, lengths, table, owners)))
        self.token_starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(DEVICE)
        self.tokens = torch.randn(len(self.slots), case.kv_heads, 2, case.size, dtype=DTYPE, device=DEVICE)
        shape = case.requests * case.new_tokens, case.kv_heads * case.group, case.size
        self.queries = torch.randn(shape, dtype=DTYPE, device=DEVICE)

    def checked_rows(self, rows):
        """Return the checked requests' part of the queries or of a result."""
        return rows.unflatten(0, (self.case.requests, -1))[self.checked]

    def attention(self, dtype):
        """Return the checked requests' attention, with the queries and the tokens rounded to this type."""
        results = []
        for request, queries in zip(self.checked, self.checked_rows(self.queries), strict=True):
            tokens = self.tokens[self.token_starts[request] : self.token_starts[request + 1]].to(dtype)
            results.append(attend_causally(queries.to(dtype).float(), *tokens.float().unbind(-2), self.scoring))
        return torch.stack(results)

    def check(self, name, out, expected, tolerance):
        """Raise an AssertionError unless all of `out` is finite, and each checked request is near `expected`."""
        errors = (self.checked_rows(out) - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        assert out.isfinite().all() and errors.max() < tolerance, f"{name} is wrong: its errors are {errors.tolist()}"


class Ours:
    """A step's tokens in copies of the 4-bit cache."""

    def __init__(self, step):
        self.step = step
        case = step.case
        zeros = partial(torch.zeros, dtype=torch.uint8, device=DEVICE)
        statistics = Statistics.neutral(case.kv_heads, case.size, DEVICE).with_first_token(step.tokens[0])
        pages = zeros(step.blocks, case.kv_heads, page_bytes(case.size))
        recent = zeros(case.requests, case.kv_heads, RECENT_PAGES, recent_page_bytes(case.size))
        cache = Cache(pages, recent, statistics)
        prompts = replace(step.batch, starts=step.token_starts)
        CudaCacheKernels().write(cache, prompts, *step.tokens.unbind(-2), step.slots)
        self.copies = [
            Cache(pages.clone(), recent.clone(), Statistics(**asdict(statistics)))
            for _ in range(cold_copy_count(pages.nbytes))
        ]

        expected = torch.empty_like(step.queries, dtype=torch.float32)
        for request in step.checked:
            one = step.batch.of_requests(slice(request, request + 1))
            ReferenceKernels().decode(cache, one, step.queries, case.new_tokens, step.scoring, expected)
        self.expected = step.checked_rows(expected)
        self.exact = step.attention(DTYPE)

    def replay(self, kernels, writes=False):
        """Return the checked graph of the decode kernels. With `writes`, it first stores the new tokens again."""
        step = self.step
        new_tokens = step.case.new_tokens
        new_rows = (step.token_starts[1:, None] + torch.arange(-new_tokens, 0, device=DEVICE)).flatten()
        new = *step.tokens[new_rows].unbind(-2), step.slots[new_rows]
        out = torch.empty_like(step.queries)

        def layer(cache):
            if writes:
                kernels.write(cache, step.batch, *new)
            kernels.decode(cache, step.batch, step.queries, new_tokens, step.scoring, out)

        replay = CheckedReplay([partial(layer, cache) for cache in self.copies], out)
        step.check(OURS, out, self.expected, TOLERANCE)
        step.check(OURS, out, self.exact, FOUR_BIT_TOLERANCE)
        return replay


class CheckedReplay(Replay):
    """A graph that has run once, so that `out` holds its own result. It keeps its calls' tensors alive."""

    def __init__(self, calls, out):
        super().__init__(calls, tokens=1)
        self.calls = calls
        out.fill_(torch.nan)
        self.microseconds(1)


def flash_replays(step, version):
    """Return the checked graphs of this version of FlashAttention on an FP8 cache, in each of vLLM's settings."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    case, batch = step.case, step.batch
    pages = torch.zeros(step.blocks, case.kv_heads, PAGE_TOKENS, 2 * case.size, dtype=torch.uint8, device=DEVICE)
    pages[step.slots // PAGE_TOKENS, :, step.slots % PAGE_TOKENS] = step.tokens.flatten(2).to(FP8).view(torch.uint8)
    copies = [pages.clone().view(FP8).transpose(1, 2).chunk(2, -1) for _ in range(cold_copy_count(pages.nbytes))]
    queries = step.queries.to(FP8)
    out = torch.empty_like(step.queries)
    ones = torch.ones(case.requests, case.kv_heads, device=DEVICE)
    replays = {}
    for splits in (1, 32) if version == 3 else (0,):  # With 0 it chooses.
        common = {"cu_seqlens_q": batch.starts, "causal": True, "num_splits": splits}
        common |= {"max_seqlen_q": case.new_tokens, "max_seqlen_k": case.context}
        plan = None
        if version == 3:
            heads = {"num_heads_q": queries.shape[1], "num_heads_kv": case.kv_heads, "headdim": case.size}
            plan = get_scheduler_metadata(
                case.requests, cache_seqlens=batch.lengths, qkv_dtype=FP8, page_size=PAGE_TOKENS, **heads, **common
            )
        options = {"seqused_k": batch.lengths, "block_table": batch.table, "scheduler_metadata": plan, "out": out}
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
        attend = partial(flash_attn_varlen_func, queries, fa_version=version, **options, **common)
        name = f"FlashAttention-{version}, FP8" + (f", num_splits={splits}" if splits else "")
        replays[name] = CheckedReplay([partial(attend, *copy) for copy in copies], out)
        step.check(name, out, step.attention(FP8), FP8_TOLERANCE)
    return replays


def other_tiles(case):
    """Return the settings near the chosen ones that fit the GPU, by what they change. They are compiled already."""
    gpu = gpu_of(DEVICE)
    chosen = choose_tile(case.size, case.new_tokens * case.group, gpu)
    changes = [{"stages": stages} for stages in (2, 3, 4, 5, 8)]
    changes += [{"blocks": max(chosen.blocks + step, 1)} for step in (-2, -1, 1)]
    changes += [{"warps": 8, "blocks": max(chosen.blocks // 2, 1)}, {"warps": 2, "blocks": 2 * chosen.blocks}]
    changes += [{"warps": 1, "blocks": 3 * chosen.blocks}]
    changes += [{"least_share": 8}, {"full_share": 4}, {"full_share": 16}, {"request_cost": 2}, {"request_cost": 24}]
    changes += [{"prefetches": False}, {"tiles": 1}]
    tiles = {f"{OURS} with {change}": replace(chosen, **change) for change in changes}
    tiles = {name: tile for name, tile in tiles.items() if tile != chosen and tile.fits(case.size, gpu)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: build_decode(Heads(case.size, DTYPE), tile, False, gpu), tiles.values()))
    return tiles


def measure(case, peers, sweeps):
    """Return each side's microseconds, and the error of each peer that could not run the case or got it wrong."""
    torch.manual_seed(0)
    step = Step(case)
    ours = Ours(step)
    replays = {OURS: ours.replay(CudaCacheKernels()), f"{OURS} and its write": ours.replay(CudaCacheKernels(), True)}
    for name, tile in other_tiles(case).items() if sweeps else ():
        replays[name] = ours.replay(CudaCacheKernels(lambda *_, tile=tile: tile))
    failures = {}
    for version in peers:
        try:
            replays |= flash_replays(step, version)
        except (AssertionError, NotImplementedError, RuntimeError, ValueError) as error:
            failures[f"FlashAttention-{version}, FP8"] = repr(error)
    return take_turns(replays, repeats=3), failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--peers", nargs="*", type=int, choices=(3, 4), default=[4, 3], help="FlashAttention versions")
    parser.add_argument("--sweep", action="store_true", help="also time other settings of our kernel")
    parser.add_argument("--json", type=Path, help="the file to append the results to")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    gpu = gpu_of(DEVICE).name
    print(f"{gpu}. Microseconds a layer, and that time over ours.")
    for case in (case for suite in options.suite for case in SUITES[suite]):
        times, failures = measure(case, options.peers, options.sweep)
        lines = [f"{time:9.1f} {time / times[OURS]:5.2f}  {name}" for name, time in times.items()]
        lines += [f"   failed        {name}: {error}" for name, error in failures.items()]
        print(case, *lines, sep="\n", flush=True)
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps({"gpu": gpu, **asdict(case), "microseconds": times, "failures": failures}), file=file)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
