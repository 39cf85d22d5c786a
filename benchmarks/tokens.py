"""Times what a user of vLLM feels, with quantplug beside stock vLLM, on random weights in the shape of a real model.

    python benchmarks/tokens.py [--model MODEL] [--load LOAD] [--mtp] [--sides SIDE ...] [--logs FOLDER]

The loads are:

    chat      64 requests of 1024 tokens in and 256 out, a long prompt, and decoding in batches of 1, 16 and 64
    requests  one request, and 16 of 1024 tokens in and 256 out
    long      64 requests of 1024 tokens in and 2048 out, to compare KV caches
    crowded   256 such requests, with each engine held to 24 GiB
    layers    the GPU's time for a layer, from a model of four

Every side serves the same model, in bfloat16: the 4-bit sides from one GPTQ file in symmetric groups of 128, and the
FP8 sides from that model rounded once more. They take turns alone on the GPU. A time is the median of the runs that
fill 3 s, up to 9. A side counts only if its logprobs are within 0.3 of the dequantized model's, by transformers in
float32. A side that fails or does not fit is named, and does not stop the others. The files go to TMPDIR.
"""

import argparse
import gc
import json
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import textwrap
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gates import wait_for
from report import markdown
from shapes import SHAPES, Shape, reference_logprobs, write_checkpoint

RECIPE = "int4-g128-sym"
GIB = 2**30

Run = Callable[[], Any]
Figures = Iterator[tuple[str, str]]  # each with its label


class Files(NamedTuple):
    format: str
    recipes: tuple[str, ...]  # that the weights go through in turn
    bits: float  # of a weight, with its share of the scales


INT4 = Files("gptq", (RECIPE,), 4.2)
FP8 = Files("compressed-tensors", (RECIPE, "fp8"), 8)
DENSE = Files("dense", (RECIPE, "dense"), 16)


class Kernel(NamedTuple):
    name: str
    start: float  # in microseconds
    end: float
    launch: int  # the same for all kernels of one replay of a CUDA graph


@dataclass(frozen=True)
class Side:
    title: str
    files: Files
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


def ours(title: str, files: Files, **options: Any) -> Side:
    """Return a side that quantplug serves, with those of our options."""
    given = {"quantization": "quantplug", "additional_config": {"quantplug": options}}
    return Side(f"quantplug, {title}", files, given, {"VLLM_PLUGINS": "quantplug"})


def with_options(side: Side, title: str, **options: Any) -> Side:
    """Return the side with more of vLLM's options, which `title` names."""
    return replace(side, title=f"{side.title}, {title}", options=side.options | options)


def with_cache(side: Side, dtype: str) -> Side:
    """Return the side with a quantized KV cache."""
    return with_options(side, "FP8 cache" if dtype == "fp8" else "4-bit cache", kv_cache_dtype=dtype)


def with_head(side: Side) -> Side:
    """Return a stock side whose head vLLM quantizes to int8 as it loads."""
    targets = {"lm_head": {"weight": "int8_per_channel_static"}}
    return with_options(side, "int8 head", quantization_config={"targets": targets})


def for_model(side: Side, model: Shape, drafts: bool) -> Side:
    """Return the side with what the model needs, and with its MTP layer if it `drafts`."""
    options = dict(side.options)
    if model.is_hybrid:  # vLLM's default needs a CUDA compiler
        options["additional_config"] = options.get("additional_config", {}) | {"gdn_prefill_backend": "triton"}
    if model.model_type == "gpt_oss" and options.get("quantization") == "humming":  # vLLM refuses that flag for it
        options["moe_backend"] = options.pop("quantization")
    if drafts:
        options["speculative_config"] = MTP | options.get("speculative_config", {})
    return replace(side, options=options)


MTP = {"method": "mtp", "num_speculative_tokens": 3}
MTP |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3.0}  # random weights draft badly
BOTH_OPTIONS = ours("4 bits, both options", INT4, activations="fp8", head="int8")
STOCK_FP8 = Side("Stock FP8 weights", FP8)
ONLINE_FP8 = Side("Stock FP8 weights, from dense files", DENSE, {"quantization": "fp8_per_channel"})
HUMMING = Side("Stock Humming", INT4, {"quantization": "humming"})
HUMMING_A8 = Side(
    "Stock Humming, FP8 activations",
    INT4,
    HUMMING.options,
    {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'},
)
ONLY_WITH_MTP = {
    "quantplug-a8-stored": ours(
        "both options, the drafter as stored", INT4, activations="fp8", head="int8", quantize_drafter=False
    ),
    # vLLM makes this copy only from a dense head.
    "fp8-draft4": with_options(
        STOCK_FP8, "4-bit draft head", speculative_config={"draft_lm_head_quantization": "nvfp4"}
    ),
}
SIDES = {
    "quantplug": ours("4 bits", INT4),
    "quantplug-a8": BOTH_OPTIONS,
    "quantplug-a8-kv4": with_cache(BOTH_OPTIONS, "quantplug_int4"),
    "quantplug-a8-kv8": with_cache(BOTH_OPTIONS, "fp8"),
    "quantplug-fp8": ours("FP8 weights", FP8),
    "quantplug-unfused": ours("4 bits, no fusion", INT4, fuse=False),
    "gptq": Side("Stock GPTQ", INT4),
    "humming": HUMMING,
    "humming-head": with_head(HUMMING),
    "humming-head-kv8": with_cache(with_head(HUMMING), "fp8"),
    "humming-a8": HUMMING_A8,
    "humming-a8-head": with_head(HUMMING_A8),
    "fp8": STOCK_FP8,
    "fp8-head": with_head(STOCK_FP8),
    "fp8-kv8": with_cache(STOCK_FP8, "fp8"),
    "fp8-head-kv8": with_cache(with_head(STOCK_FP8), "fp8"),
    "fp8-head-triton": with_options(with_head(STOCK_FP8), "Triton's experts", moe_backend="triton"),
    "fp8-online": ONLINE_FP8,
    "fp8-online-triton": with_options(ONLINE_FP8, "Triton's experts", moe_backend="triton"),
    **ONLY_WITH_MTP,
}
SIDES_BY_LOAD = {
    "chat": ["quantplug", "quantplug-a8", "quantplug-fp8", "gptq", "humming", "humming-a8", "fp8"],
    "requests": ["quantplug-a8", "fp8-head", "humming-head", "fp8"],
    "long": ["quantplug-a8", "quantplug-a8-kv4", "fp8-kv8"],
    "crowded": ["quantplug-a8-kv4", "fp8-kv8"],
    "layers": ["quantplug-a8", "fp8-online", "fp8-online-triton", "gptq", "humming", "humming-a8"],
}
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
CACHE_WRITERS = ("reshape_and_cache", "write_tokens")  # stock's kernel and ours
LEAST_SECONDS = 3  # of each timing
MAX_ROUNDS = 9
TOLERANCE = 0.3  # of a logprob


def random_prompts(model: Shape, batch: int, tokens: int) -> list[list[int]]:
    """Return seeded prompts, so that every side gets the same."""
    return torch.randint(model.vocabulary, (batch, tokens), generator=torch.Generator().manual_seed(0)).tolist()


def drafts_of(side: Side) -> int:
    """Return how many tokens the side drafts in a round."""
    return side.options.get("speculative_config", {}).get("num_speculative_tokens", 0)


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


def busy_microseconds(kernels: list[Kernel]) -> float:
    """Return for how long any of the kernels ran. The log gets each one's share, counted from the last one's end."""
    shares = {}
    last_end = kernels[0].start
    for kernel in kernels:
        shares.setdefault(kernel.name[:80], []).append(kernel.end - max(kernel.start, last_end))
        last_end = kernel.end
    for name, times in sorted(shares.items(), key=lambda item: -sum(item[1])):
        print(f"Profile: {sum(times):9.1f} us {len(times):4}x {name}")
    return sum(map(sum, shares.values()))


def graph_microseconds(kernels: list[Kernel]) -> float:
    """Return the duration of the median decoding step, whose kernels all come from one launch of a CUDA graph."""
    launches = {}
    for kernel in kernels:
        launches.setdefault(kernel.launch, []).append(kernel)
    longest = max(map(len, launches.values()))
    steps = [each for each in launches.values() if len(each) > 0.8 * longest][1:6]  # while no request has ended
    durations = [step[-1].end - min(kernel.start for kernel in step) for step in steps]
    median = statistics.median_low(durations)
    busy_microseconds(steps[durations.index(median)])
    return median


def layer_microseconds(kernels: list[Kernel], layers: int) -> float:
    """Return the time for one layer in the median step. The log gets each kernel's share of all layers but one."""
    marks = [index for index, kernel in enumerate(kernels) if any(each in kernel.name for each in CACHE_WRITERS)]
    steps = zip(marks[::layers], marks[layers - 1 :: layers], strict=True)
    by_duration = sorted((kernels[last].end - kernels[first].end, first, last) for first, last in steps)
    duration, first, last = statistics.median_low(by_duration)
    busy_microseconds(kernels[first:last])
    return duration / (layers - 1)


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


def sides_that_fit(sides: dict[str, Side], model: Shape, load: str, work: Path) -> dict[str, Side]:
    """Return the sides for which the GPU and the disk have room, and say what each of the others lacks."""
    fitting = {}
    for name, side in sides.items():
        all_files = {each.files for each in (*fitting.values(), side)}
        disk_bytes = 1.03 * sum(model.checkpoint_bytes(files.bits) for files in all_files)  # with an MTP layer
        needs = {
            "GPU memory": (needed_bytes([side], model, load), torch.cuda.mem_get_info()[0]),
            "disk in TMPDIR": (disk_bytes, shutil.disk_usage(work).free),
        }
        lacks = [
            f"about {needed / GIB:.0f} GiB of {what}, where {free / GIB:.0f} are free"
            for what, (needed, free) in needs.items()
            if needed > free
        ]
        if lacks:
            print(f"{side.title} does not fit: it needs {', and '.join(lacks)}.")
        else:
            fitting[name] = side
    return fitting


def groups_that_fit(sides: dict[str, Side], model: Shape, load: str) -> list[list[str]]:
    """Return the sides' names, in groups that can load together."""
    if load == "crowded":  # an engine that measures its own memory must load alone, after the files are written
        return [[], *([name] for name in sides)]
    free = torch.cuda.mem_get_info()[0]
    groups = []
    for name, side in sides.items():
        for group in groups:
            if needed_bytes([*(sides[each] for each in group), side], model, load) <= free:
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def free_memory() -> None:
    """Give the engines the GPU memory that this process no longer uses."""
    gc.collect()
    torch.cuda.empty_cache()


def write_files(sides: dict[str, Side], model: Shape, work: Path) -> None:
    """Write each checkpoint that the sides need, and tell each side's engine as soon as its own is there."""
    for name, side in sides.items():
        folder = work / "models" / side.files.format
        if not folder.exists():
            folder.mkdir(parents=True)
            write_checkpoint(folder, model, side.files.recipes, side.files.format)
            free_memory()
            print(f"Wrote the {side.files.format} files.", flush=True)
        (work / name / "files").touch()


def take_turns(engines: dict[str, BaseProcess], group: list[str], work: Path) -> Iterator[tuple[str, int]]:
    """Have a group's engines load at once and then run in turn, and yield each one's name and exit status."""
    for name in group:
        (work / name / "load").touch()
    for name, engine in engines.items():  # nothing may be busy beside a timing
        while engine.is_alive() and not (work / name / ("awaits-go" if name in group else "awaits-load")).exists():
            time.sleep(0.2)
    for name in group:
        (work / name / "go").touch()
        engines[name].join()
        yield name, engines[name].exitcode


def kill(engine: BaseProcess) -> None:
    """End an engine's process, and those that it started."""
    from vllm.utils.system_utils import kill_process_tree

    kill_process_tree(engine.pid)
    engine.join()


def run_sides(sides: dict[str, Side], model: Shape, load: str, work: Path, logs: Path) -> Iterator[tuple[str, int]]:
    """Run each side's engine, and yield its name and exit status. They all import while the files are written."""
    groups = groups_that_fit(sides, model, load)
    engines = {}
    for name, side in sides.items():
        gate = work / name
        gate.mkdir()
        if name in groups[0]:
            (gate / "load").touch()
        folder = work / "models" / side.files.format
        arguments = side, model, load, engine_options(side, model, load), folder, gate, logs / f"{name}.log"
        engines[name] = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        engines[name].start()
    try:
        write_files(sides, model, work)
        for group in groups:
            yield from take_turns(engines, group, work)
    finally:  # after an error here, they would wait for ever
        for engine in filter(BaseProcess.is_alive, engines.values()):
            kill(engine)


def report_failure(side: Side, log: str) -> None:
    """Print the errors in a side's log, and its end. The cause is often far above the last traceback."""
    errors = list(dict.fromkeys(re.findall(r"\w+(?:Error|Exception): .{0,400}", log)))
    print(f"{side.title} cannot run to the end. Its log has:")
    print(textwrap.indent("\n".join([*errors[:5], "...", log[-2500:]]), "    "), flush=True)
    if "out of memory" in log:
        print(f"{side.title} does not fit: it ran out of memory.")


def compare(sides: dict[str, Side], model: Shape, load: str, work: Path, logs: Path) -> tuple[str, list[str]]:
    """Return the table of the sides whose logprobs are right, and the names of the sides that failed."""
    (checked,) = random_prompts(model, 1, CHECKED_TOKENS)
    reference = reference_logprobs(model, RECIPE, checked)
    free_memory()
    results = {}
    failed = []
    for name, status in run_sides(sides, model, load, work, logs):
        title = sides[name].title
        if status:
            report_failure(sides[name], (logs / f"{name}.log").read_text())
        if (file := work / name / "result.json").exists():
            result = json.loads(file.read_text())
            gap = (torch.tensor(result["logprobs"]) - reference).abs().max().item()
            print(name, result["figures"], flush=True)
            if gap <= TOLERANCE:
                results[title] = result["figures"] | {"Logprob gap": f"{gap:.3f}"}
            else:
                print(f"{title} cannot run correctly: a logprob is off by {gap:.2f}, so its figures do not count.")
        if status or title not in results:
            failed.append(name)
    labels = max(results.values(), key=len, default=())
    rows = [[title, *(own.get(label, "") for label in labels)] for title, own in results.items()]
    return markdown(["", *labels], rows) if rows else "", failed


def parse(arguments: list[str] | None = None) -> tuple[argparse.Namespace, Shape, dict[str, Side]]:
    """Return the command's options, and the model and the sides that they ask for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default=next(iter(SHAPES)))
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a trial")
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="by default, those that suit the load")
    parser.add_argument("--load", choices=SIDES_BY_LOAD, default="chat")
    parser.add_argument("--mtp", action="store_true", help="every side drafts 3 tokens, and gains 3 a round")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs, with their profiles, in this folder")
    options = parser.parse_args(arguments)
    model = SHAPES[options.model]
    names = options.sides or SIDES_BY_LOAD[options.load]
    if options.mtp and not (model.has_mtp and options.load == "requests"):
        parser.error("--mtp needs --load requests, and a model with an MTP layer")
    if not options.mtp and ONLY_WITH_MTP.keys() & names:
        parser.error(f"the sides {' and '.join(ONLY_WITH_MTP)} need --mtp")
    if model.is_hybrid and options.load in ("chat", "long"):
        parser.error("this load finds layers by their KV cache, so a hybrid model needs --load requests or layers")
    if model.model_type == "gpt_oss" and any(SIDES[name].files is FP8 for name in names):
        parser.error("gpt-oss has no FP8 files, so its FP8 side is fp8-online")
    if options.load == "layers":
        model = replace(model, **FEW_LAYERS)
    model = replace(model, layers=options.layers or model.layers)
    return options, model, {name: for_model(SIDES[name], model, options.mtp) for name in names}


def main() -> None:
    options, model, sides = parse()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        logs = options.logs or work
        logs.mkdir(parents=True, exist_ok=True)
        sides = sides_that_fit(sides, model, options.load, work)
        if not sides:
            return
        table, failed = compare(sides, model, options.load, work, logs)
    print(f"\n{options.model}, {model.layers} layers, {torch.cuda.get_device_name()}\n\n{table}")
    if failed:
        raise SystemExit(f"These sides failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
