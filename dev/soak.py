"""Keeps `vllm serve` under load, and fails on an error, a NaN, a changed answer, or growth in device memory.

python dev/soak.py MODEL [--seconds 300] [--clients 64] [-- VLLM_OPTION ...]
"""

import argparse
import http.client
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from local_server import HAS_GPU, serve

DROPPED_SHARE = 0.15
MOST_NEW_TOKENS = 64
TOKEN_IDS = range(10, 200)  # in every vocabulary
WARM_UP_SHARE = 0.1  # of the run, in which torch's allocator meets each size of batch


def one_request(server, rng, longest_prompt):
    """Gives "completed", "dropped", or what went wrong."""
    length, new_tokens = round(longest_prompt ** rng.random()), rng.randint(1, MOST_NEW_TOKENS)
    body = {"prompt": rng.choices(TOKEN_IDS, k=length), "max_tokens": new_tokens, "ignore_eos": True, "logprobs": 1}
    drop_after = rng.randrange(new_tokens) if rng.random() < DROPPED_SHARE else math.inf
    logprobs = []
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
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


def client(server, seed, deadline, longest_prompt):
    rng, outcomes = random.Random(seed), Counter()
    while time.monotonic() < deadline:
        try:
            outcomes[one_request(server, rng, longest_prompt)] += 1
        except (OSError, http.client.HTTPException) as error:
            outcomes[repr(error)] += 1
            time.sleep(1)
    return outcomes


def device_mebibytes(server):
    """Of the server's own processes, as the driver counts."""
    command = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    total = 0
    for line in subprocess.check_output(command, text=True).splitlines():
        process, size = line.split(",")
        with suppress(ProcessLookupError):
            total += int(size) if os.getsid(int(process)) == server.pid else 0
    if not total:
        raise SystemExit("nvidia-smi does not list the server. In a container, share the host's process ids.")
    return total


def fixed_answer(server):
    """Alone in its batch and with no cached prefix, a request gets the same bits every time."""
    body = {"prompt": list(TOKEN_IDS[:12]), "max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    return server.request("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]


def soak(server, seconds, clients, longest_prompt):
    before, start, memory = fixed_answer(server), time.monotonic(), []
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, server, seed, start + seconds, longest_prompt) for seed in range(clients)]
        time.sleep(seconds * WARM_UP_SHARE)
        while HAS_GPU and time.monotonic() < start + seconds:
            memory.append(device_mebibytes(server))
            time.sleep(2)
        outcomes = sum((each.result() for each in running), Counter())
    time.sleep(1)  # for the dropped requests to leave the engine
    counts = {outcome: outcomes.pop(outcome, 0) for outcome in ("completed", "dropped")}
    faults = [f"{count} times: {outcome}" for outcome, count in outcomes.items()]
    faults += ["one request gets another answer than before"] * (not faults and fixed_answer(server) != before)
    faults += ["device memory grew"] * (bool(memory) and max(memory) > memory[0])
    sizes = {"first_mib": memory[0], "peak_mib": max(memory), "last_mib": memory[-1]} if memory else {}
    return {"seconds": seconds, "clients": clients, **counts, **sizes, "faults": faults}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in a request")
    parser.add_argument("vllm_options", nargs="*")
    options = parser.parse_intermixed_args()
    flags = ["--max-model-len", str(options.context), "--max-num-seqs", str(options.clients)]
    flags += ["--kv-cache-memory-bytes", str(4 << 30), "--no-enable-prefix-caching", *options.vllm_options]
    with tempfile.TemporaryDirectory() as folder, serve(options.model, *flags, log=Path(folder) / "log") as server:
        report = soak(server, options.seconds, options.clients, options.context - MOST_NEW_TOKENS)
        log = server.log.read_text()
    report["faults"] += ["quantplug did not serve the model"] * ("as quantplug serves them" not in log)
    print(log[-6000:] * bool(report["faults"]), file=sys.stderr)
    print(json.dumps(report))
    sys.exit(bool(report["faults"]))


if __name__ == "__main__":
    main()
