"""The KL divergence that a quantized KV cache adds to a dense model: the 4-bit cache beside stock vLLM's FP8 cache.

    python benchmarks/kv_quality.py MODEL TEXT [--tokens 2048] [--numbers] [--engine]

By default both caches are simulated, as by `quantplug eval --kv-cache`. --numbers replaces the text by a list of
numbers, and scores its second half, which repeats them in another order. --engine also has vLLM decode the text's end
token by token with the 4-bit cache, once after a new prompt and once after a prefix hit, and scores only that end.
"""

import argparse
import os
import random
import sys
from pathlib import Path

import torch
from report import markdown
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantplug.hf.kv_cache import KVCache, simulate_kv_cache
from quantplug.hf.load import default_device

DECODED_TOKENS = 512
ROWS_AT_ONCE = 256


def numbers_text(tokenizer, tokens):
    """Return a text of about so many tokens whose second half must be looked up in the first."""
    draw = random.Random(0)
    lines = [f"The code of locker {locker} is {draw.randrange(10**5, 10**6)}.\n" for locker in range(100, 1000)]
    lines = lines[: tokens // 2 // len(tokenizer(lines[0]).input_ids) + 1]
    return "".join(lines + draw.sample(lines, len(lines)))


@torch.no_grad()
def logits_in_pieces(name, ids, first, cache=None):
    """Run a model on the text, and return an iterator over its logits from position `first` on."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(default_device())
    if cache:
        simulate_kv_cache(model, cache)
    states = model.base_model(torch.tensor([ids], device=model.device), use_cache=False).last_hidden_state[0, first:]
    head = model.get_output_embeddings().requires_grad_(False)
    return lambda: (head(rows).cpu() for rows in states.split(ROWS_AT_ONCE))


def engine_logits(name, ids, first):
    """Yield the logits from position `first` on, as vLLM gives them when it is made to decode the text, twice."""
    sys.path.append(str(Path(__file__).parents[1] / "dev"))
    from local_server import CPU_ENVIRONMENT, CPU_OPTIONS, HAS_GPU, OPTIONS, PRIVATE_ENVIRONMENT

    os.environ |= PRIVATE_ENVIRONMENT | ({} if HAS_GPU else CPU_ENVIRONMENT) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM, SamplingParams

    options = OPTIONS | ({"dtype": "float16"} if HAS_GPU else CPU_OPTIONS)
    del options["max_model_len"]  # The statistics are spread over the model's own context.
    llm = LLM(name, kv_cache_dtype="quantplug_int4", enable_prefix_caching=True, max_num_batched_tokens=8192, **options)
    (model,) = llm.apply_model(lambda model: model)
    compute_logits = model.compute_logits
    recorded = []

    def record_and_force(states):
        recorded.append(compute_logits(states)[0].float().cpu())
        forced = states.new_zeros(1, len(recorded[0]))
        forced[0, ids[(first + len(recorded)) % len(ids)]] = 1
        return forced

    model.compute_logits = record_and_force
    sampling = SamplingParams(max_tokens=len(ids) - first, temperature=0, ignore_eos=True)
    for title in ("after a new prompt", "after a prefix hit"):
        recorded.clear()
        (output,) = llm.generate({"prompt_token_ids": ids[: first + 1]}, sampling, use_tqdm=False)
        assert list(output.outputs[0].token_ids[:-1]) == ids[first + 1 :]
        yield f"int4 in vLLM, {title} ({output.num_cached_tokens} tokens cached)", torch.stack(recorded)


def divergence(expected, actual):
    """Return the mean KL divergence between two models' logits, which come in like pieces."""
    rows = []
    for reference, own in zip(expected, actual, strict=True):
        reference, own = reference.log_softmax(-1), own.log_softmax(-1)
        rows.append((reference.exp() * (reference - own)).sum(-1))
    return torch.cat(rows).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--numbers", action="store_true")
    parser.add_argument("--engine", action="store_true")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = numbers_text(tokenizer, options.tokens) if options.numbers else options.text.read_text()
    ids = tokenizer(text, truncation=True, max_length=options.tokens).input_ids
    first = len(ids) - DECODED_TOKENS if options.engine else len(ids) // 2 if options.numbers else 0

    dense = logits_in_pieces(options.model, ids, first)
    results = {cache: divergence(dense(), logits_in_pieces(options.model, ids, first, cache)()) for cache in KVCache}
    if options.engine:
        for title, logits in engine_logits(options.model, ids, first):
            results[title] = divergence(dense(), logits.split(ROWS_AT_ONCE))
    print(f"\n{options.model}, positions {first} to {len(ids)} of {'numbers' if options.numbers else options.text}\n")
    print(markdown(["Cache", "KL divergence"], [[cache, f"{kl:.4f}"] for cache, kl in results.items()]))
    if max(results.values()) > results[KVCache.FP8]:
        raise SystemExit("The 4-bit cache diverges more than FP8.")


if __name__ == "__main__":
    main()
