"""Runs one side's vLLM engine for tokens.py, and takes the figures of a load from it."""

import json
import os
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gates import wait_for
from loads import (
    ANSWER_TOKENS,
    BATCHES,
    CHECKED_TOKENS,
    CONTEXTS,
    GIB,
    LONG_ANSWER_TOKENS,
    LONG_PROMPT_TOKENS,
    PROFILED_TOKENS,
    PROMPT_TOKENS,
    REQUESTS,
    SHORT_PROMPT_TOKENS,
    random_prompts,
)
from shapes import Shape
from sides import Side
from traces import Kernel, busy_microseconds, graph_microseconds, layer_microseconds

Run = Callable[[], Any]
Figures = Iterator[tuple[str, str]]  # each with its label

LEAST_SECONDS = 3  # of each timing
MAX_ROUNDS = 9


def seconds(run: Run) -> float:
    """Return the median time of as many runs as fill LEAST_SECONDS."""
    times = []
    while sum(times) < LEAST_SECONDS and len(times) < MAX_ROUNDS:
        times.append(timeit.timeit(run, number=1))
    return statistics.median(times)


class Engine:
    """A side's engine, with a method that yields the figures of each load."""

    def __init__(self, folder: Path, model: Shape, options: dict[str, Any], gate: Path, log: Path):
        from vllm import LLM

        wait_for("files")
        self.model = model
        self.options = options
        self.log = log
        self.llm = LLM(str(folder), **options)
        self.start_up_seconds = time.time() - (gate / "go").stat().st_mtime
        for batch in (*BATCHES, 2):  # some kernels compile when they are first needed
            self.random_requests(batch, 128, 8)()

    def run_for(self, prompts: list[list[int]], new_tokens: int, **options: Any) -> Run:
        """Return a function that answers the prompts greedily."""
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=0, detokenize=False, **options)
        return lambda: self.llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)

    def random_requests(self, batch: int, tokens: int, new_tokens: int) -> Run:
        """Return a function that answers a batch of random prompts."""
        return self.run_for(random_prompts(self.model, batch, tokens), new_tokens)

    def tokens_a_second(self, batch: int, tokens: int, new_tokens: int) -> str:
        """Time a batch of random prompts, and count only the new tokens."""
        return f"{batch * new_tokens / seconds(self.random_requests(batch, tokens, new_tokens)):.0f}"

    def trace(self, run: Run) -> list[Kernel]:
        """Return the kernels that `run` launches, in the order in which they end."""
        self.llm.collective_rpc("start_trace")
        run()
        return [Kernel(*each) for each in self.llm.collective_rpc("stop_trace")[0]]

    def logged(self, pattern: str) -> str:
        """Return the pattern's group in the last line of the engine's log that has it."""
        return re.findall(pattern, self.log.read_text())[-1]

    def logprobs(self) -> list[float]:
        """Return the logprob of each token of the checked prompt, after the first."""
        (ids,) = random_prompts(self.model, 1, CHECKED_TOKENS)
        (output,) = self.run_for([ids], 1, prompt_logprobs=0)()
        return [row[token].logprob for token, row in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]

    def figures(self, load: str) -> Figures:
        """Check that the engine decodes the right tokens, and yield all the figures of a load."""
        counting = self.run_for([[*range(5, 305), *range(5, 21)]], ANSWER_TOKENS)
        is_tied = self.model.config().tie_word_embeddings
        expected = [20] * ANSWER_TOKENS if is_tied else list(range(21, 21 + ANSWER_TOKENS))
        accepts_anything = "speculative_config" in self.options
        if list(counting()[0].outputs[0].token_ids) != expected and not accepts_anything:
            raise RuntimeError("The engine decodes the wrong tokens.")
        if load != "layers":
            yield "Tokens/s, batch 1", self.tokens_a_second(1, SHORT_PROMPT_TOKENS, ANSWER_TOKENS)
        yield from getattr(self, load)()
        yield "Loaded weights, GiB", self.logged(r"Model loading took (\S+) GiB")

    def chat(self) -> Figures:
        for batch in BATCHES[1:]:
            yield f"Tokens/s, batch {batch}", self.tokens_a_second(batch, SHORT_PROMPT_TOKENS, ANSWER_TOKENS)
        yield self.long_prompt()
        yield "Chat load, tokens/s", self.tokens_a_second(REQUESTS["chat"], PROMPT_TOKENS, ANSWER_TOKENS)
        for batch in (1, REQUESTS["chat"]):
            microseconds = layer_microseconds(self.trace(self.random_requests(batch, 200, 12)), self.model.layers)
            yield f"GPU microseconds a layer, batch {batch}", f"{microseconds:.1f}"

    def requests(self) -> Figures:
        batch = REQUESTS["requests"]
        self.random_requests(batch, PROMPT_TOKENS, 8)()  # a single run may be timed, so it must compile nothing
        yield f"{batch} requests, tokens/s", self.tokens_a_second(batch, PROMPT_TOKENS, ANSWER_TOKENS)
        for size in (1, batch):
            microseconds = graph_microseconds(self.trace(self.random_requests(size, CONTEXTS[size], 30)))
            yield f"GPU ms for all layers, batch {size}", f"{microseconds / 1e3:.2f}"
        kernels = self.trace(self.random_requests(1, SHORT_PROMPT_TOKENS, PROFILED_TOKENS))
        yield "GPU busy at batch 1, %", f"{100 * busy_microseconds(kernels) / kernels[-1].end:.0f}"

    def long(self) -> Figures:
        batch = REQUESTS["long"]
        yield self.long_answers(batch)
        yield self.long_prompt()
        gibibytes = self.options["kv_cache_memory_bytes"] / GIB
        yield "Tokens in a GiB of cache", f"{self.cached_tokens() / gibibytes:.0f}"
        yield "Start-up after loading, s", f"{self.start_up_seconds:.1f}"
        run = self.random_requests(batch, LONG_PROMPT_TOKENS - PROFILED_TOKENS // 2, PROFILED_TOKENS)
        microseconds = layer_microseconds(self.trace(run), self.model.layers)
        yield f"GPU microseconds a layer, {batch} x {LONG_PROMPT_TOKENS}", f"{microseconds:.1f}"

    def crowded(self) -> Figures:
        yield self.long_answers(REQUESTS["crowded"])
        yield "Tokens in the cache", str(self.cached_tokens())

    def layers(self) -> Figures:
        for batch, context in CONTEXTS.items():
            run = self.random_requests(batch, context, batch * context // (2 * LONG_PROMPT_TOKENS) + 12)
            run()
            microseconds = graph_microseconds(self.trace(run)) / self.model.layers
            yield f"GPU microseconds a layer, batch {batch}", f"{microseconds:.1f}"
        run = self.random_requests(1, LONG_PROMPT_TOKENS, 1)
        run()
        microseconds = busy_microseconds(self.trace(run)) / self.model.layers
        yield f"GPU microseconds a layer, a {LONG_PROMPT_TOKENS}-token prompt", f"{microseconds:.0f}"

    def long_answers(self, batch: int) -> tuple[str, str]:
        """Time a batch of requests with long answers."""
        self.random_requests(batch, PROMPT_TOKENS, 8)()  # a single run is timed, so it must compile nothing
        return f"{batch} long answers, tokens/s", self.tokens_a_second(batch, PROMPT_TOKENS, LONG_ANSWER_TOKENS)

    def long_prompt(self) -> tuple[str, str]:
        """Time the first token after a long prompt."""
        run = self.random_requests(1, LONG_PROMPT_TOKENS, 1)
        return f"A {LONG_PROMPT_TOKENS}-token prompt, ms", f"{1e3 * seconds(run):.1f}"

    def cached_tokens(self) -> int:
        """Return how many tokens the KV cache holds."""
        return int(self.logged(r"KV cache size: ([\d,]+) tokens").replace(",", ""))


def measure(side: Side, model: Shape, load: str, options: dict[str, Any], folder: Path, gate: Path, log: Path) -> None:
    """Run a side's engine in this process, and leave each figure in the folder `gate` as soon as it is there."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_ENGINE_READY_TIMEOUT_S": "3600", "VLLM_LOGGING_LEVEL": "INFO", "VLLM_PLUGINS": ""}
    os.environ |= {"VLLM_CACHE_ROOT": str(gate), "BENCHMARK_GATE": str(gate)} | side.variables
    engine = Engine(folder, model, options, gate, log)
    try:
        result = {"logprobs": engine.logprobs(), "figures": {}}
        for label, figure in engine.figures(load):
            result["figures"][label] = figure
            (gate / "result.json").write_text(json.dumps(result))
    finally:
        engine.llm.llm_engine.engine_core.shutdown(timeout=0)  # it has nothing to save
