"""Checks that vLLM finds the plugin, and that a real engine gives the right answer for a tiny model."""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantplug.hf import dequantize_model, quantize_model, save_model

_SECONDS = 600  # the first start compiles kernels
_PROMPT = list(range(3, 200, 7))
_TOLERANCE = 0.05  # of a logprob. float16 causes a fifth of that, and one wrong layer far more
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): .*")
# One process, so that the engine's own error is the last line. It talks to this machine alone.
_VARIABLES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass(frozen=True)
class EngineReport:
    """What `check_engine` found, as two sentences for the user."""

    is_healthy: bool
    plugin: str
    engine: str = "not started"


def check_engine() -> EngineReport:
    """Serve a tiny 4-bit model in a fresh process, which a broken vLLM may take down with no harm."""
    with tempfile.TemporaryDirectory() as folder:
        expected = _write_tiny_model(Path(folder))
        findings, failure = _run_probe(folder)
    if "names" not in findings:
        return EngineReport(False, f"vLLM does not load with quantplug: {failure}")
    if missing := [name for name, is_ours in findings["names"].items() if not is_ours]:
        return EngineReport(
            False, f"vLLM does not get {', '.join(missing)} from quantplug; {_cure_for_missing_names()}"
        )
    plugin = f"vLLM gets {', '.join(findings['names'])} from quantplug"
    if not findings["device"]:
        return EngineReport(True, plugin, "not started, since vLLM finds no device that it can run on")
    if "logprobs" not in findings:
        return EngineReport(False, plugin, f"FAILED on a tiny model: {failure}")
    gap = (torch.tensor(findings["logprobs"]) - expected).abs().max().item()
    verdict = "right" if gap <= _TOLERANCE else "WRONG"
    return EngineReport(gap <= _TOLERANCE, plugin, f"{verdict} on a tiny model (logprobs within {gap:.3f})")


@torch.no_grad()
def _write_tiny_model(folder: Path) -> Tensor:
    """Write a random 4-bit Llama, and return the logprobs of the prompt's tokens under its unpacked twin."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.09,  # so that each layer changes the answer
    )
    torch.manual_seed(0)
    model = quantize_model(LlamaForCausalLM(config).half(), "int4-g64", kernel="torch")
    save_model(model, folder)
    ids = torch.tensor(_PROMPT)
    logits = dequantize_model(model).float()(ids[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def _run_probe(folder: str) -> tuple[dict[str, Any], str]:
    """Run `quantplug.methods.probe`, and return all that it reported, and why it stopped if it stopped early."""
    command = [sys.executable, "-P", "-m", "quantplug.methods.probe", folder, json.dumps(_PROMPT)]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, env=os.environ | _VARIABLES)
    except subprocess.TimeoutExpired:
        return {}, f"it did not answer within {_SECONDS} s"
    findings: dict[str, Any] = {}
    for line in probe.stdout.splitlines():
        if line.startswith('{"quantplug": '):
            findings |= json.loads(line)["quantplug"]
    errors = [match[0] for match in _ERROR_LINE.finditer(probe.stderr)]
    return findings, errors[-1] if errors else f"it ended with status {probe.returncode}"


def _cure_for_missing_names() -> str:
    """Return what the user should do when vLLM does not know quantplug's methods."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "quantplug" not in allowed.split(","):
        return "add quantplug to VLLM_PLUGINS"
    return "install quantplug beside it, with no rival plugin"
