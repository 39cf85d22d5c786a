"""Runs the real `vllm serve` on this machine alone, for the demo and the tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HAS_GPU = torch.cuda.is_available()

PRIVATE_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
CPU_ENVIRONMENT = {"CPU_STANDINS": "1", "VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

# vLLM checks that its share of the memory is free, even when the size of the cache is given.
OPTIONS = {
    "max_model_len": 256,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 200_000_000,
    "gpu_memory_utilization": 0.03,
}
CPU_OPTIONS = {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}

COMMAND_MODULE = "vllm.entrypoints.cli.main"
_START_SECONDS = 900


def request_text(url: str, body: dict[str, Any] | None = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
        return response.read().decode()


def request_json(url: str, body: dict[str, Any] | None = None) -> Any:
    return json.loads(request_text(url, body) or "null")


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    pid: int  # and the id of its workers' session

    def request(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return request_json(self.url + route, body)

    def text(self, route: str) -> str:
        return request_text(self.url + route)

    def ask(self, question: str, max_tokens: int = 24) -> str:
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens, "temperature": 0}
        return self.request("/v1/chat/completions", body)["choices"][0]["message"]["content"]


def launch_afresh(arguments: list[str], variables: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    """Runs the command `vllm`, as the leader of a session."""
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # with it, every start takes minutes
    with log.open("w") as output:
        command = [sys.executable, "-m", COMMAND_MODULE, *arguments]
        return subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)


@contextmanager
def serve(
    model: str | Path,
    *arguments: str,
    log: Path,
    on_cpu: bool = not HAS_GPU,
    launch: Callable[[list[str], dict[str, str], Path], Any] = launch_afresh,
    **variables: str,
) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["serve", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += [*_as_flags(OPTIONS | (CPU_OPTIONS if on_cpu else {})), *arguments]
    process = launch(command, PRIVATE_ENVIRONMENT | (CPU_ENVIRONMENT if on_cpu else {}) | variables, log)
    try:
        server = Server(f"http://127.0.0.1:{port}", log, process.pid)
        _wait_until_ready(server, process)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # any workers that it left
        process.wait()


def excerpt(log: str) -> str:
    """Return a log's first traceback and its end, since vLLM's last traceback seldom names the cause."""
    first = re.search(r"(?m)^(?!.*WARNING).*Traceback (?s:.*?)(?:Error|Exception)(?:: .*|$)", log)
    split = first.end() if first else 0
    return f"{log[:split][-6000:]}\n...\n{log[split:][-3000:]}"


def _as_flags(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield value if isinstance(value, str) else json.dumps(value)


def _wait_until_ready(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            return server.request("/health")
        time.sleep(0.5)
    raise RuntimeError(f"vllm serve did not start. From {server.log}:\n{excerpt(server.log.read_text())}")
