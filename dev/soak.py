"""Keeps `vllm serve` under load, and fails on an error, a NaN, a changed answer, or growth in device memory.

    python dev/soak.py [--seconds 300] [--clients 64] [MODEL [-- VLLM_OPTION ...]]

With no MODEL, it serves four random layers of Llama-3.1-8B's shape with every option of quantplug, the 4-bit KV cache,
a draft model and prefix caching. It then also fails if no prefix was hit, or if no draft was accepted or rejected.
"""

import argparse
import http.client
import json
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from local_server import HAS_GPU, Server, excerpt, serve

sys.path.insert(0, str(Path(__file__).parent.parent / "benchmarks"))

from report import markdown
from shapes import SHAPES, write_checkpoint

DROPPED_SHARE = 0.15
MOST_NEW_TOKENS = 64
TOKEN_IDS = range(10, 200)  # in every vocabulary
PREFIXES = 8  # with which half of the prompts begin
TEMPERATURES = (0, 1, 2)  # at the last, a good drafter is often wrong too
WARM_UP_SECONDS = 30  # in which torch's allocator meets each size of batch
RECIPE = "int4-g128-sym"
OUR_OPTIONS = {"recipe": RECIPE, "activations": "fp8", "head": "int8"}  # the others are on by default
COUNTERS = {
    "Tokens from cached prefixes": "prefix_cache_hits",
    "Drafts": "spec_decode_num_draft_tokens",
    "Accepted drafts": "spec_decode_num_accepted_tokens",
}


def random_prompt(rng: random.Random, longest_prompt: int) -> list[int]:
    """Return a prompt of any length, which may begin as others do."""
    length = round(longest_prompt ** rng.random())
    shared = rng.randrange(length) if rng.random() < 0.5 else 0
    prefix = random.Random(rng.randrange(PREFIXES)).choices(TOKEN_IDS, k=shared)
    return prefix + rng.choices(TOKEN_IDS, k=length - shared)


def one_request(server: Server, rng: random.Random, longest_prompt: int) -> str:
    """Send a random request, and return "completed", "dropped", or what went wrong."""
    new_tokens = rng.randint(1, MOST_NEW_TOKENS)
    body = {"prompt": random_prompt(rng, longest_prompt), "max_tokens": new_tokens, "ignore_eos": True}
    body |= {"temperature": rng.choice(TEMPERATURES), "logprobs": 1, "return_tokens_as_token_ids": True, "stream": True}
    drop_after = rng.randrange(new_tokens) if rng.random() < DROPPED_SHARE else math.inf
    logprobs = []
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            if response.status != 200:
                return f"status {response.status}: {response.read(200)}"
            while len(logprobs) < drop_after and (line := response.readline()):
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        return f"error: {event['error']!s:.200}"
                    logprobs += event["choices"][0]["logprobs"]["token_logprobs"]
    if not all(value is not None and -9999 < value <= 0 for value in logprobs):  # vLLM sends -inf as -9999
        return "a logprob is not finite"
    if drop_after < math.inf:
        return "dropped"
    return "completed" if len(logprobs) == new_tokens else "the answer is cut short"


def client(server: Server, seed: int, deadline: float, longest_prompt: int) -> Counter[str]:
    """Send one request after another until the deadline, and count their outcomes."""
    rng = random.Random(seed)
    outcomes = Counter()
    while time.monotonic() < deadline:
        try:
            outcomes[one_request(server, rng, longest_prompt)] += 1
        except (OSError, http.client.HTTPException) as error:
            outcomes[repr(error)] += 1
            time.sleep(1)
    return outcomes


def device_mebibytes(server: Server) -> int:
    """Return the GPU memory of the server's processes, or all that is used where a container hides their ids."""
    command = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    own = 0
    for process, size in re.findall(r"(\d+), (\d+)", subprocess.check_output(command, text=True)):
        with suppress(ProcessLookupError):
            own += int(size) if os.getsid(int(process)) == server.pid else 0
    if own:
        return own
    free, total = torch.cuda.mem_get_info()
    return (total - free) >> 20


def fixed_answer(server: Server, salt: str) -> list[float]:
    """Return the logprobs of one answer, which must not change. A new `salt` keeps it from any cached prefix."""
    body = {"prompt": list(TOKEN_IDS[:12]), "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 1, "return_tokens_as_token_ids": True, "cache_salt": salt}
    return server.request("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]


def counters(server: Server) -> dict[str, int]:
    """Return the server's counts of cached and drafted tokens."""
    metrics = server.text("/metrics")
    found = {label: re.findall(rf"(?m)^vllm:{name}_total\S* (\S+)", metrics) for label, name in COUNTERS.items()}
    return {label: round(sum(map(float, values))) for label, values in found.items()}


def soak(server: Server, seconds: float, clients: int, longest_prompt: int) -> tuple[dict[str, Any], list[str]]:
    """Keep the server under load, and return the run's figures and its faults."""
    before = fixed_answer(server, "before")
    deadline = time.monotonic() + seconds
    memory = []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, server, seed, deadline, longest_prompt) for seed in range(clients)]
        time.sleep(min(WARM_UP_SECONDS, seconds / 2))
        while HAS_GPU and time.monotonic() < deadline:
            memory.append(device_mebibytes(server))
            time.sleep(2)
        outcomes = sum((each.result() for each in running), Counter())
    time.sleep(1)  # for the dropped requests to leave the engine
    figures = {"Seconds": seconds, "Clients": clients}
    figures |= {outcome.capitalize(): outcomes.pop(outcome, 0) for outcome in ("completed", "dropped")}
    faults = [f"{count} times: {outcome}" for outcome, count in outcomes.items()]
    if not faults:  # or else the server may be gone
        figures |= counters(server)
        if fixed_answer(server, "after") != before:
            faults.append("one request gets another answer than before")
    if memory:
        figures |= {"First MiB": memory[0], "Peak MiB": max(memory)}
        if max(memory) > memory[0]:
            faults.append("device memory grew")
    return figures, faults


def write_models(folder: Path) -> list[str]:
    """Write a dense model and its drafter, and return the arguments that serve them with everything on."""
    shape = SHAPES["Llama-3.1-8B"]
    shape = replace(shape, vocabulary=32768) if HAS_GPU else shape.toy()
    for name, layers in (("model", 4), ("drafter", 1)):  # they have the same embedding and head, so they often agree
        (folder / name).mkdir()
        write_checkpoint(folder / name, replace(shape, layers=layers), ("dense",), "dense")
    speculation = {"method": "draft_model", "model": str(folder / "drafter"), "num_speculative_tokens": 3}
    arguments = [str(folder / "model"), "--skip-tokenizer-init", "--quantization", "quantplug"]
    arguments += ["--additional-config", json.dumps({"quantplug": OUR_OPTIONS}), "--kv-cache-dtype", "quantplug_int4"]
    # The cache is so small that its blocks are reused.
    arguments += ["--kv-cache-memory-bytes", str(256 << 20), "--block-size", "16", "--enable-prefix-caching"]
    return [*arguments, "--speculative-config", json.dumps(speculation)]


def unused_features(figures: dict[str, Any], log: str) -> list[str]:
    """Return a fault for each feature that a run with everything on did not exercise."""
    used = {
        "no prefix was hit": figures["Tokens from cached prefixes"] > 0,
        "no draft was accepted": figures["Accepted drafts"] > 0,
        "no draft was rejected": figures["Accepted drafts"] < figures["Drafts"],
        "the KV cache did not have 4 bits": "Measured the 4-bit KV cache" in log,
    }
    return [fault for fault, is_used in used.items() if not is_used]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in a request")
    parser.add_argument("vllm_options", nargs="*")
    options = parser.parse_intermixed_args()
    flags = ["--max-model-len", str(options.context), "--max-num-seqs", str(options.clients)]
    with tempfile.TemporaryDirectory() as folder:
        if options.model:
            model = options.model
            flags += ["--kv-cache-memory-bytes", str(4 << 30), *options.vllm_options]
        else:
            model, *own_flags = write_models(Path(folder))
            flags += own_flags
        # vLLM speculates only on the GPU's model runner, which it takes for a CPU too if Triton interprets.
        variables = {} if HAS_GPU or options.model else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        with serve(model, *flags, log=Path(folder) / "log", **variables) as server:
            figures, faults = soak(server, options.seconds, options.clients, options.context - MOST_NEW_TOKENS)
            log = server.log.read_text()
    if "as quantplug serves them" not in log:
        faults.append("quantplug did not serve the model")
    if not options.model and not faults:
        faults = unused_features(figures, log)
    if faults:
        print(excerpt(log))
    print(markdown(figures, [figures.values()]), flush=True)
    if faults:
        raise SystemExit(f"The soak failed: {'; '.join(faults)}.")


if __name__ == "__main__":
    main()
