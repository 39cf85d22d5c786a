"""The sizes of the loads of tokens.py, and the engine options and memory that follow from them."""

from typing import Any

import torch
from shapes import Shape
from sides import Side, drafts_of

GIB = 2**30
REQUESTS = {"chat": 64, "requests": 16, "long": 64, "crowded": 256, "layers": 64}  # at once, by load
BATCHES = (1, 16, 64)
PROMPT_TOKENS = 1024
SHORT_PROMPT_TOKENS = 16  # so that only decoding is timed
ANSWER_TOKENS = 256
LONG_PROMPT_TOKENS = 4096
LONG_ANSWER_TOKENS = 2048
PROFILED_TOKENS = 128  # decoded around LONG_PROMPT_TOKENS, so that the median step has the whole batch and no prompt
CHECKED_TOKENS = 300
FEW_LAYERS = {"layers": 4, "vocabulary": 32768}  # of the load `layers`
CONTEXTS = {1: 200, 16: 1100, 64: 1100}  # of the profiled steps, by batch size
CROWDED_BYTES = 24 * GIB  # for a whole engine
ENGINE_BYTES = 2.2 * GIB  # that a waiting engine holds beside its weights. A running one needs as much again
CACHE_SHARES = {"auto": 1, "fp8": 1 / 2, "quantplug_int4": 1 / 3.3}  # of a 16-bit cache's bytes, at most


def random_prompts(model: Shape, batch: int, tokens: int) -> list[list[int]]:
    """Return seeded prompts, so that every side gets the same."""
    return torch.randint(model.vocabulary, (batch, tokens), generator=torch.Generator().manual_seed(0)).tolist()


def cache_bytes(side: Side, model: Shape, load: str) -> int:
    """Return the size of a KV cache that holds all of a load's requests at once."""
    tokens = LONG_PROMPT_TOKENS + PROFILED_TOKENS if load == "long" else PROMPT_TOKENS + ANSWER_TOKENS
    share = 1 if model.is_hybrid else CACHE_SHARES[side.options.get("kv_cache_dtype", "auto")]
    return int(share * REQUESTS[load] * model.cache_bytes(tokens, drafts_of(side)))


def waiting_bytes(side: Side, model: Shape) -> float:
    """Return about how much GPU memory an engine holds before it has a KV cache."""
    is_humming = side.options.get("quantization") == "humming"  # it holds the file's layout beside its own
    return model.checkpoint_bytes(2 * side.files.bits if is_humming else min(side.files.bits, 8)) + ENGINE_BYTES


def needed_bytes(sides: list[Side], model: Shape, load: str) -> float:
    """Return about how much GPU memory these sides need, if they load together and run in turns."""
    if load == "crowded":
        return CROWDED_BYTES
    largest_cache = max(cache_bytes(side, model, load) for side in sides)
    return sum(waiting_bytes(side, model) for side in sides) + largest_cache + ENGINE_BYTES


def engine_options(side: Side, model: Shape, load: str) -> dict[str, Any]:
    """Return the arguments of a side's engine."""
    batches = {batch for batch in BATCHES if batch <= REQUESTS[load]}
    memory = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": cache_bytes(side, model, load)}
    if load == "crowded":
        batches |= set(range(8, REQUESTS[load] + 1, 8))  # as many as the cache holds
        memory = {"gpu_memory_utilization": CROWDED_BYTES / torch.cuda.mem_get_info()[1]}
    usual = {
        "skip_tokenizer_init": True,
        "max_model_len": LONG_PROMPT_TOKENS + (PROFILED_TOKENS if load in ("long", "crowded") else 16),
        "max_num_batched_tokens": 2 * LONG_PROMPT_TOKENS,
        "max_num_seqs": REQUESTS[load],
        "enable_prefix_caching": False,
        "compilation_config": {"cudagraph_capture_sizes": [batch * (1 + drafts_of(side)) for batch in sorted(batches)]},
        "worker_cls": "gated_worker.GatedWorker",
    }
    return usual | memory | side.options
