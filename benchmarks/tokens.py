"""What a user of vLLM feels: a chat load, a long prompt and decoding, with quantplug beside stock vLLM.

    python benchmarks/tokens.py [--model MODEL] [--sides SIDE ...] [--logs FOLDER] [--load LOAD] [--mtp]

docs/performance.md gives the method. The loads `long` and `crowded` compare KV caches: see docs/kv-cache.md.
`requests` gives the tokens/s of a whole model, and `layers` the GPU's time for a layer, from a model of four.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import timeit
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from report import markdown
from shapes import SHAPES, reference_logprobs, write_checkpoint

INT4, FP8 = ("int4-g128-sym",), ("int4-g128-sym", "fp8")  # the FP8 file holds the same model, rounded once more
AWQ, ROTATED = ("int4-g128",), ("int4-g128-sym+rotate",)
DENSE = ("int4-g128-sym", "dense")
FORMATS = {INT4: "gptq", FP8: "fbgemm_fp8", AWQ: "awq", ROTATED: "quantplug", DENSE: "dense"}


class Kernel(NamedTuple):
    name: str
    start: float  # in microseconds
    end: float
    launch: int  # the same for all kernels of one replay of a CUDA graph


@dataclass(frozen=True)
class Side:
    title: str
    recipes: tuple[str, ...]
    options: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)


def ours(title, recipes, speculation=None, **options):
    given = {"quantization": "quantplug", "additional_config": {"quantplug": options}}
    return Side(
        f"quantplug, {title}", recipes, given | {"speculative_config": speculation}, {"VLLM_PLUGINS": "quantplug"}
    )


def with_cache(side, dtype):
    return with_options(side, f"{dtype} cache", kv_cache_dtype=dtype)


def with_options(side, title, **options):
    return replace(side, title=f"{side.title}, {title}", options=side.options | options)


def for_model(side, model, drafts):
    """Return the side with what the model needs, and with its MTP layer if it `drafts`."""
    options = dict(side.options)
    if model.is_hybrid:  # vLLM's default needs a CUDA compiler
        options["additional_config"] = options.get("additional_config", {}) | {"gdn_prefill_backend": "triton"}
    if drafts:
        options["speculative_config"] = MTP | (options.get("speculative_config") or {})
    return replace(side, options=options)


HUMMING, HUMMING_FP8 = {"quantization": "humming"}, {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}
NGRAM = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
MTP |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3.0}  # random weights draft badly
INT8_HEAD = {"lm_head": {"weight": "int8_per_channel_static"}}
FP8_LAYERS = {r"re:.*(_proj|in_proj_qkvz|\.fc|experts)$": "fp8_per_channel"}
STOCK_FP8 = Side("Stock FP8 weights", DENSE, {"quantization": "fp8_per_channel"})
FP8_WITH_HEAD = with_options(
    STOCK_FP8, "int8 head", quantization="online", quantization_config={"targets": FP8_LAYERS | INT8_HEAD}
)
SIDES = {
    "quantplug": ours("4 bits", INT4),
    "quantplug-a8": ours("4 bits, both options", INT4, activations="fp8", head="int8"),
    "quantplug-fp8": ours("FP8 weights", FP8),
    "gptq": Side("Stock GPTQ", INT4),
    "humming": Side("Stock Humming", INT4, HUMMING),
    "humming-a8": Side("Stock Humming, FP8 activations", INT4, HUMMING, HUMMING_FP8),
    "fp8": Side("Stock FP8 weights", FP8, {"allow_deprecated_quantization": True}),
}
ON_REQUEST = {
    "quantplug-awq": ours("AWQ", AWQ),
    "awq": Side("Stock AWQ", AWQ),
    "quantplug-rotated": ours("4 bits, rotated", ROTATED),
    "quantplug-unfused": ours("4 bits, no compiler pass", INT4, fuse=False),
    "quantplug-ngram": ours("4 bits, n-gram speculation", INT4, NGRAM),
    "quantplug-a8-kv4": with_cache(SIDES["quantplug-a8"], "quantplug_int4"),
    "quantplug-a8-kv8": with_cache(SIDES["quantplug-a8"], "fp8"),
    "fp8-kv8": with_cache(STOCK_FP8, "fp8"),
    "fp8-online": STOCK_FP8,
    "fp8-head": FP8_WITH_HEAD,
    "fp8-triton": with_options(STOCK_FP8, "Triton's experts", moe_backend="triton"),
    "humming-head": with_options(SIDES["humming"], "int8 head", quantization_config={"targets": INT8_HEAD}),
    "humming-a8-head": with_options(SIDES["humming-a8"], "int8 head", quantization_config={"targets": INT8_HEAD}),
}
ONLY_WITH_MTP = {
    "quantplug-a8-stored": ours(
        "both options, the drafter as stored", INT4, activations="fp8", head="int8", quantize_drafter=False
    ),
    # vLLM makes this copy only from a dense head.
    "fp8-draft4": with_options(
        STOCK_FP8, "4-bit draft head", speculative_config={"draft_lm_head_quantization": "nvfp4"}
    ),
}
ALL_SIDES = SIDES | ON_REQUEST | ONLY_WITH_MTP
SIDES_BY_LOAD = {
    "chat": list(SIDES),
    "long": ["quantplug-a8", "quantplug-a8-kv4", "fp8-kv8"],
    "crowded": ["quantplug-a8-kv4", "fp8-kv8"],
    "requests": ["quantplug-a8", "fp8-online", "fp8-head", "humming-head", "humming-a8-head"],
    "layers": ["quantplug-a8", "fp8-online", "gptq", "humming", "humming-a8"],
}
BATCHES, PROFILED_BATCHES = (1, 16, 64), (1, 64)
NEW_TOKENS, CHAT_REQUESTS, CHAT_PROMPT_TOKENS, LONG_PROMPT_TOKENS = 256, 64, 1024, 4096
LONG_ANSWER_TOKENS = 2048
PROFILED_TOKENS = 128  # decoded around LONG_PROMPT_TOKENS, so that the median step has the whole batch and no prompt
FEW_REQUESTS = 16  # of the load `requests`
FEW_LAYERS, SMALL_VOCABULARY = 4, 32768  # of the load `layers`
CONTEXTS = {1: 200, 16: 1100, 64: 1100}  # of the load `layers`, by batch size
CHECKED_TOKENS = 300
CROWDED_REQUESTS = 256
CROWDED_BYTES = 24 * 2**30  # for a whole engine
CACHE_WRITERS = ("reshape_and_cache", "write_tokens")  # stock's kernel and ours
LEAST_SECONDS, MAX_ROUNDS = 3, 9  # of each timing
TOLERANCE = 0.3  # of a logprob
ENGINE_BYTES = 2.2 * 2**30  # that a waiting engine holds beside its weights


def random_prompts(model, batch, tokens):
    return torch.randint(model.vocabulary, (batch, tokens), generator=torch.Generator().manual_seed(0)).tolist()


def requests_at_once(load):
    return {"crowded": CROWDED_REQUESTS, "requests": FEW_REQUESTS}.get(load, CHAT_REQUESTS)


def cache_bytes(model, load):
    """For all of a load's requests at once, in 16 bits."""
    tokens = LONG_PROMPT_TOKENS + PROFILED_TOKENS if load == "long" else CHAT_PROMPT_TOKENS + NEW_TOKENS
    drafts = MTP["num_speculative_tokens"] if model.has_mtp and load == "requests" else 0
    return requests_at_once(load) * model.cache_bytes(tokens, drafts)


def limits(model, load):
    """The engine's memory and its number of requests."""
    if load == "crowded":
        share = CROWDED_BYTES / torch.cuda.get_device_properties().total_memory
        return {"gpu_memory_utilization": share, "max_num_seqs": CROWDED_REQUESTS}
    memory = {"gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": cache_bytes(model, load)}
    return memory | {"max_num_seqs": requests_at_once(load)}


def trace(llm, run):
    """Return the kernels that `run` launches, in the order in which they end."""
    llm.collective_rpc("start_trace")
    run()
    return [Kernel(*each) for each in llm.collective_rpc("stop_trace")[0]]


def busy_microseconds(kernels):
    """Return for how long any of the kernels ran. The log gets each one's share, counted from the last one's end."""
    shares, last_end = {}, kernels[0].start
    for kernel in kernels:
        shares.setdefault(kernel.name[:80], []).append(kernel.end - max(kernel.start, last_end))
        last_end = kernel.end
    for name, times in sorted(shares.items(), key=lambda item: -sum(item[1])):
        print(f"Profile: {sum(times):9.1f} us {len(times):4}x {name}")
    return sum(map(sum, shares.values()))


def graph_microseconds(kernels):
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


def profile_step(llm, run, layers):
    """Microseconds of the GPU for one layer, in the median step. The log gets each kernel's share of a whole step."""
    ends = [(kernel.name, kernel.end) for kernel in trace(llm, run)]
    marks = [index for index, (name, _) in enumerate(ends) if any(each in name for each in CACHE_WRITERS)]
    shares = {}
    for index in range(marks[-2 * layers], marks[-layers]):  # kernels overlap, so each counts from the last one's end
        shares.setdefault(ends[index][0][:80], []).append(ends[index][1] - ends[index - 1][1])
    for name, times in sorted(shares.items(), key=lambda item: -sum(item[1])):
        print(f"Profile: {sum(times):9.1f} us {len(times):4}x {name}")
    steps = zip(
        marks[::layers], marks[layers - 1 :: layers], strict=True
    )  # the first and last have a part of the batch
    return statistics.median(ends[last][1] - ends[first][1] for first, last in steps) / (layers - 1)


def measure(side, model, load, engine_limits, folder, gate, log):
    """Runs in a process of its own, and leaves its figures in the folder `gate`."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENGINE_READY_TIMEOUT_S": "3600"}
    os.environ |= {"VLLM_PLUGINS": "", "VLLM_CACHE_ROOT": str(gate), "BENCHMARK_GATE": str(gate)} | side.variables
    from vllm import LLM, SamplingParams

    speculation = side.options.get("speculative_config")
    step_tokens = 1 + speculation["num_speculative_tokens"] if speculation else 1
    batches = [batch for batch in BATCHES if batch <= requests_at_once(load)]
    batches += range(8, CROWDED_REQUESTS + 1, 8) if load == "crowded" else ()  # as many as the cache holds
    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=LONG_PROMPT_TOKENS + (PROFILED_TOKENS if load in ("long", "crowded") else 16),
        max_num_batched_tokens=2 * LONG_PROMPT_TOKENS,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": [batch * step_tokens for batch in sorted(set(batches))]},
        worker_cls="gated_worker.GatedWorker",
        **engine_limits | side.options,
    )
    start_up_seconds = time.time() - (gate / "go").stat().st_mtime

    def request(prompts, new_tokens, **options):
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=0, detokenize=False, **options)
        return lambda: llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)

    def prompts(batch, tokens):
        return random_prompts(model, batch, tokens)

    def seconds(run):
        times = []
        while sum(times) < LEAST_SECONDS and len(times) < MAX_ROUNDS:
            times.append(timeit.timeit(run, number=1))
        return statistics.median(times)

    for batch in (*BATCHES, 2):  # some kernels compile when they are first needed
        request(prompts(batch, 128), 8)()
    (ids,) = prompts(1, CHECKED_TOKENS)
    (checked,) = request([ids], 1, prompt_logprobs=0)()
    logprobs = [row[token].logprob for token, row in zip(ids[1:], checked.prompt_logprobs[1:], strict=True)]

    copying, figures = request([[*range(5, 305), *range(5, 21)]], NEW_TOKENS), {}
    expected = [20] * NEW_TOKENS if model.config().tie_word_embeddings else list(range(21, 21 + NEW_TOKENS))
    accepts_anything = speculation and speculation.get("rejection_sample_method") == "synthetic"
    if list(copying()[0].outputs[0].token_ids) != expected and not accepts_anything:
        raise SystemExit("It decodes the wrong tokens.")
    if load != "layers":
        figures["Tokens/s, batch 1"] = f"{NEW_TOKENS / seconds(copying):.0f}"
    if load == "layers":
        for batch, context in CONTEXTS.items():
            run = request(prompts(batch, context), batch * context // (2 * LONG_PROMPT_TOKENS) + 12)
            run()
            microseconds = graph_microseconds(trace(llm, run)) / model.layers
            figures[f"GPU microseconds a layer, batch {batch}"] = f"{microseconds:.1f}"
        run = request(prompts(1, LONG_PROMPT_TOKENS), 1)
        run()
        microseconds = busy_microseconds(trace(llm, run)) / model.layers
        figures[f"GPU microseconds a layer, a {LONG_PROMPT_TOKENS}-token prompt"] = f"{microseconds:.0f}"
    if load == "requests":
        run = request(prompts(FEW_REQUESTS, CHAT_PROMPT_TOKENS), NEW_TOKENS)
        figures[f"{FEW_REQUESTS} requests, tokens/s"] = f"{FEW_REQUESTS * NEW_TOKENS / seconds(run):.0f}"
    if load in ("long", "crowded"):
        requests = requests_at_once(load)
        run = request(prompts(requests, CHAT_PROMPT_TOKENS), LONG_ANSWER_TOKENS)
        figures[f"{requests} long answers, tokens/s"] = f"{requests * LONG_ANSWER_TOKENS / seconds(run):.0f}"
        figures["Tokens in the cache"] = re.findall(r"KV cache size: ([\d,]+) tokens", log.read_text())[-1]
    if load == "long":
        run = request(prompts(CHAT_REQUESTS, LONG_PROMPT_TOKENS - PROFILED_TOKENS // 2), PROFILED_TOKENS)
        microseconds = profile_step(llm, run, model.layers)
        figures[f"GPU microseconds a layer, {CHAT_REQUESTS} x {LONG_PROMPT_TOKENS}"] = f"{microseconds:.1f}"
        run = request(prompts(1, LONG_PROMPT_TOKENS), 1)
        figures[f"A {LONG_PROMPT_TOKENS}-token prompt, ms"] = f"{1e3 * seconds(run):.1f}"
        figures["Start-up after loading, s"] = f"{start_up_seconds:.1f}"
    if load == "chat" and not speculation:
        for batch in BATCHES[1:]:
            run = request(prompts(batch, 16), NEW_TOKENS)
            figures[f"Tokens/s, batch {batch}"] = f"{batch * NEW_TOKENS / seconds(run):.0f}"
        run = request(prompts(1, LONG_PROMPT_TOKENS), 1)
        figures[f"A {LONG_PROMPT_TOKENS}-token prompt, ms"] = f"{1e3 * seconds(run):.1f}"
        profile_step(llm, lambda: (run(), run(), run()), model.layers)
        run = request(prompts(CHAT_REQUESTS, CHAT_PROMPT_TOKENS), NEW_TOKENS)
        figures["Chat load, tokens/s"] = f"{CHAT_REQUESTS * NEW_TOKENS / seconds(run):.0f}"
        for batch in PROFILED_BATCHES:
            microseconds = profile_step(llm, request(prompts(batch, 200), 12), model.layers)
            figures[f"GPU microseconds a layer, batch {batch}"] = f"{microseconds:.1f}"
    figures["Loaded weights, GiB"] = re.search(r"Model loading took ([\d.]+) GiB", log.read_text())[1]
    (gate / "result.json").write_text(json.dumps([figures, logprobs]))
    llm.llm_engine.engine_core.shutdown()


def groups_that_fit(sides, model, load):
    if load == "crowded":  # an engine that measures its own memory must load alone, after the files are written
        yield from [[], *([name] for name in sides)]
        return
    room = torch.cuda.mem_get_info()[0] - cache_bytes(model, load) - ENGINE_BYTES
    group, used = [], 0
    for name, side in sides.items():
        copies = (
            2 if side.options.get("quantization") == "humming" else 1
        )  # it holds the file's layout beside its own, at least for a time
        size = model.checkpoint_bytes(8 if side.recipes in (FP8, DENSE) else 4.2 * copies) + ENGINE_BYTES
        if group and used + size > room:
            yield group
            group, used = [], 0
        group, used = [*group, name], used + size
    yield group


def run_sides(sides, model, load, work, logs):
    """All import at once, a group compiles at once, and its engines take turns. Yields each one's name and results."""
    groups, engines = list(groups_that_fit(sides, model, load)), {}
    for name in sides:
        (work / name).mkdir()
    for name in groups[0]:
        (work / name / "load").touch()
    for name, side in sides.items():
        if not (folder := work / "models" / FORMATS[side.recipes]).exists():
            folder.mkdir(parents=True)
            write_checkpoint(folder, model, side.recipes, folder.name)
            torch.cuda.empty_cache()
        arguments = side, model, load, limits(model, load), folder, work / name, logs / f"{name}.log"
        engines[name] = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
        engines[name].start()
    for group in groups:
        for name in group:
            (work / name / "load").touch()
        for name, engine in engines.items():  # nothing may be busy beside a timing
            while engine.is_alive() and not (work / name / ("awaits-go" if name in group else "awaits-load")).exists():
                time.sleep(0.2)
        for name in group:
            (work / name / "go").touch()
            engines[name].join()
            if (result := work / name / "result.json").exists():
                yield name, json.loads(result.read_text())
            else:
                print(f"The {name} engine failed:\n{(logs / f'{name}.log').read_text()[-4000:]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default=next(iter(SHAPES)))
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a trial")
    parser.add_argument("--sides", nargs="+", choices=ALL_SIDES, help="by default, those that suit the load")
    parser.add_argument("--load", choices=SIDES_BY_LOAD, default="chat")
    parser.add_argument("--mtp", action="store_true", help="every side drafts 3 tokens, and gains 3 a round")
    parser.add_argument("--logs", type=Path, help="keep the engines' logs, with their profiles, in this folder")
    options = parser.parse_args()
    model = SHAPES[options.model]
    names = options.sides or SIDES_BY_LOAD[options.load]
    if options.mtp and not (model.has_mtp and options.load == "requests"):
        parser.error("--mtp needs --load requests, and a model with an MTP layer")
    if not options.mtp and ONLY_WITH_MTP.keys() & names:
        parser.error(f"the sides {' and '.join(ONLY_WITH_MTP)} need --mtp")
    if model.is_hybrid and options.load in ("chat", "long"):
        parser.error("this load finds layers by their KV cache, so a hybrid model needs --load requests or layers")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    if options.load == "layers":
        model = replace(model, layers=FEW_LAYERS, vocabulary=SMALL_VOCABULARY)
    model = replace(model, layers=options.layers or model.layers)
    sides = {name: for_model(ALL_SIDES[name], model, options.mtp) for name in names}
    (checked,) = random_prompts(model, 1, CHECKED_TOKENS)
    recipes = {side.recipes[0] for side in sides.values()}
    references = {recipe: reference_logprobs(model, recipe, checked) for recipe in recipes}
    torch.cuda.empty_cache()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))

    results, gaps = {}, {}
    with tempfile.TemporaryDirectory() as work:
        logs = options.logs or Path(work)
        for name, (figures, logprobs) in run_sides(sides, model, options.load, Path(work), logs):
            gaps[name] = (torch.tensor(logprobs) - references[sides[name].recipes[0]]).abs().max().item()
            results[name] = figures | {"Logprob gap": f"{gaps[name]:.3f}"}
            print(name, results[name], flush=True)
    labels = max(results.values(), key=len, default=())
    rows = [[sides[name].title, *(own.get(label, "") for label in labels)] for name, own in results.items()]
    print(f"\n{options.model}, {model.layers} layers, {torch.cuda.get_device_name()}\n")
    print(markdown(["", *labels], rows))
    if failed := [name for name in sides if not gaps.get(name, float("inf")) <= TOLERANCE]:
        raise SystemExit(f"These failed or gave wrong logprobs, so their figures do not count: {', '.join(failed)}")


if __name__ == "__main__":
    main()
