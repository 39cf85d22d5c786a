"""Watches an eager engine's 4-bit KV cache from inside its workers, and drives it through a seeded, crowded load."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import pytest
import torch

from quantplug.kernels.attention import MAX_QUERIES, ReferenceKernels
from quantplug.kernels.attention.reference import is_recent
from tests.engines import start_engine
from tests.kernels.test_attention import EIGHT_BITS, FOUR_BITS, plain_attention, worst_error

needs_vllm_0_36 = pytest.mark.skipif(version("vllm").startswith("0.35"), reason="the cache is refused on vLLM 0.35")
CACHE = {"kv_cache_dtype": "quantplug_int4", "block_size": 16}  # On a CPU, vLLM would take blocks of 128.
CROWDED = {"enable_prefix_caching": True, "max_num_batched_tokens": 32, "max_num_seqs": 6, "max_model_len": 128}


@dataclass
class Stay:
    """A request's time in the model runner, which a preemption ends."""

    first_written: int
    first_corrected: int | None = None
    length: int = 0
    first_draft: int | None = None


class Audit:
    """Checks all that each request reads against the keys and values that were computed for its own tokens."""

    def __init__(self, worker):
        self.events = Counter()
        self.written = defaultdict(list)  # by layer and by the text up to the token
        self.stays, self.blocks, self.addresses, self.requests = {}, {}, {}, []
        runner = worker.model_runner
        self.states = runner.req_states
        self.states.add_request = partial(self.add_request, self.states.add_request)
        runner.prepare_attn = partial(self.prepare_attn, runner.prepare_attn)
        for layer in worker.vllm_config.compilation_config.static_forward_context.values():
            if hasattr(getattr(layer, "impl", None), "holder") and not layer.is_draft_layer:
                layer.impl.forward = partial(self.forward, layer.impl.forward)

    def add_request(self, add, *, req_id, num_computed_tokens, **others):
        self.events["resumed" if req_id in self.stays else "started"] += 1
        self.events["prefix hit"] += num_computed_tokens > 0
        self.stays[req_id] = Stay(num_computed_tokens)
        add(req_id=req_id, num_computed_tokens=num_computed_tokens, **others)

    def prepare_attn(self, prepare, batch):
        known = getattr(self.states.all_token_ids, "gpu", self.states.all_token_ids)
        self.requests = []
        for number, (name, index) in enumerate(zip(batch.req_ids, batch.idx_mapping_np, strict=True)):
            rows = slice(*batch.query_start_loc_np[number : number + 2].tolist())
            first = int(batch.positions[rows.start])
            text = (*known[index, :first].tolist(), *batch.input_ids[rows].tolist())
            stay = self.stays[name]
            self.events["rejected draft"] += first < stay.length
            self.events["accepted draft"] += stay.first_draft is not None and first > stay.first_draft
            has_drafts = first >= batch.prefill_len_np[number] and len(text) > first + 1
            stay.first_draft = first + 1 if has_drafts else None
            self.events["later chunk"] += 0 < first == stay.length and len(text) - first > MAX_QUERIES
            stay.length = len(text)
            self.requests.append((stay, text, rows))
        return prepare(batch)

    def forward(self, forward, layer, query, key, value, pages, step, output, **options):
        forward(layer, query, key, value, pages, step, output, **options)
        if not step.prompts:  # A CUDA graph is replayed with the addresses that it was captured with.
            addresses = [each.data_ptr() for each in (step.slots, *vars(step.decodes[0].batch).values())]
            assert self.addresses.setdefault(layer, addresses) == addresses
        holder, scoring = layer.impl.holder, layer.impl.scoring
        cache = layer.impl.cache_in(pages)
        batches = [step.batch.of_requests(slice(number, number + 1)) for number in range(len(self.requests))]
        new = torch.stack([key, value], -2).float() if holder is layer.impl else None
        if new is not None:  # A request may hit a prefix that another one writes in this very step.
            for batch, (stay, text, rows) in zip(batches, self.requests, strict=True):
                self.record(holder, batch, stay, text, new[rows])
        for batch, (stay, text, rows) in zip(batches, self.requests, strict=True):
            count = rows.stop - rows.start
            seen = min(len(text), count + scoring.window - 1) if scoring.window else len(text)
            tokens = self.check_tokens(holder, cache, batch, stay, text, seen)
            if count > MAX_QUERIES:  # A prompt reads its prefix in the model's type, and its own chunk exactly.
                tokens = tokens.to(query.dtype)
                if new is not None:
                    tokens[-count:] = new[rows]
            assert worst_error(output[rows], plain_attention(query[rows], tokens, scoring)) < 0.02
            self.events["shared read"] += new is None

    def record(self, holder, batch, stay, text, new):
        first = len(text) - len(new)
        for end, token in enumerate(holder.statistics.transform(new), first + 1):
            self.written[holder, text[:end]].append(token)
        has_row = bool(batch.owners[0, 0] >= 0)
        self.events["no row"] += not has_row
        if has_row and stay.first_corrected is None:
            stay.first_corrected = first
        block = holder, int(batch.table[0, (len(text) - 1) // 16])
        self.events["block reused"] += self.blocks.get(block, stay) is not stay
        self.blocks[block] = stay

    def check_tokens(self, holder, cache, batch, stay, text, seen):
        """Return the last `seen` tokens as the request reads them."""
        tokens = read(cache, batch, seen)
        positions = torch.arange(len(text) - seen, len(text), device=tokens.device)
        is_foreign = positions < stay.first_written
        pages_alone = read(cache, replace(batch, owners=torch.full_like(batch.owners, -1)), seen)
        assert tokens[is_foreign].equal(pages_alone[is_foreign]), "it reads a correction that it did not write"
        first_corrected = len(text) if stay.first_corrected is None else stay.first_corrected
        is_corrected = is_recent(positions, len(text) - 1) & (positions >= first_corrected)
        is_corrected &= positions >= len(text) - 17  # A rejected draft may have taken the place of one before these.
        # The same text may have been computed several times, from keys that were rounded in other ways.
        versions = [self.written[holder, text[: position + 1]] for position in positions.tolist()]
        places = torch.tensor([at for at, each in enumerate(versions) for _ in each], device=tokens.device)
        true = torch.stack([token for each in versions for token in each])
        errors = (holder.statistics.transform(tokens)[places] - true).norm(dim=-1) / true.norm(dim=-1)
        errors = errors.new_ones(seen).scatter_reduce(0, places, errors.flatten(1).amax(1), "amin")
        assert (errors < torch.where(is_corrected, EIGHT_BITS, FOUR_BITS)).all(), errors
        return tokens


def read(cache, batch, count):
    tokens = torch.empty(count, *cache.statistics.means.shape, device=cache.pages.device)
    ReferenceKernels().unpack(cache, batch, torch.tensor([0, count]), *tokens.unbind(-2))
    return tokens


def begin_audit(worker):
    worker.audit = Audit(worker)


def audit_events(worker):
    return worker.audit.events


def crowded_load(seed, requests):
    """Return prompts that branch off two texts at any place, and how many tokens each is to get."""
    draw = random.Random(seed)
    texts = [draw.choices(range(3, 200), k=70) for _ in range(2)]
    tails = (draw.choices(range(3, 200), k=draw.choice([0, 1, 5, 30])) for _ in range(requests))
    prompts = [draw.choice(texts)[: draw.choice([1, 16, 33, draw.randint(1, 70)])] + tail for tail in tails]
    return prompts, [draw.choice([1, 12, 26, 26]) for _ in prompts]


def enqueue(engine, prompts, lengths, **options):
    from vllm import SamplingParams

    sampling = [
        SamplingParams(max_tokens=n, temperature=0, ignore_eos=True, detokenize=False, **options) for n in lengths
    ]
    engine.enqueue([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)


def generate(engine, prompts, lengths, **options):
    enqueue(engine, prompts, lengths, **options)
    return engine.wait_for_completion(use_tqdm=False)


def run_audited(model, seed, requests, options):
    """Serve a crowded load, and return how often each event happened in the first worker."""
    engine = start_engine(model, **CACHE | CROWDED | {"enforce_eager": True} | options)
    try:
        engine.collective_rpc(begin_audit)
        enqueue(engine, *crowded_load(seed, requests))
        for _ in range(4):
            engine.llm_engine.step()
        engine.reset_prefix_cache(reset_running_requests=True)  # This preempts, even if the blocks never run out.
        engine.wait_for_completion(use_tqdm=False)
        return +engine.collective_rpc(audit_events)[0]
    finally:
        engine.llm_engine.engine_core.shutdown()
