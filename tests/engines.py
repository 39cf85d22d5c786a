"""Runs real vLLM engines, each in a process of its own."""

import copy
import os
import socket
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
from local_server import CPU_OPTIONS, HAS_GPU, OPTIONS

from tests import children

LOGPROB_TOLERANCE = 0.05
KERNEL_LINE = "Kernel cuda" if HAS_GPU else "Kernel torch serves"
several_ranks = pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 3, reason="needs three GPUs, or none")


class Engines:
    def __init__(self, log):
        self._log = log

    def call(self, function, *arguments):
        """Call a function in a child, with its output in `log`."""
        try:
            return children.call(function, *arguments, log=self._log)
        except BaseException:
            print(self.log[-12000:])
            raise

    def run(self, model, ids, steps=({},), imports=(), **options):
        """Start one engine, and return the prompt's logprobs after each step.

        A step may name a `lora`, weights to `reload`, or a function to call `first` with the engine. One with a
        function to `ask` gives what that returns for the model instead. `imports` run before the engine starts.
        """
        return self.call(_run, model, ids, steps, imports, options)

    @property
    def log(self):
        """Of the last run."""
        return self._log.read_text()


def run_data_parallel(model, prompts, logs, **options):
    """One engine for each prompt, as the ranks of one data-parallel group."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"SIZE": len(prompts), "MASTER_IP": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1]}
    ranks = [
        children.start(
            _run_rank, group | {"RANK": rank, "RANK_LOCAL": rank}, str(model), ids, options, log=logs / f"{rank}.log"
        )
        for rank, ids in enumerate(prompts)
    ]
    try:  # a rank whose peer has failed would wait for ever
        first = wait([results for _, results in ranks])
        outcomes = {rank: children.result_of(*rank)[0] for rank in sorted(ranks, key=lambda rank: rank[1] not in first)}
    finally:
        for process, _ in ranks:
            process.terminate()
    return [outcomes[rank] for rank in ranks]


def _run_rank(group, model, ids, options):
    os.environ |= {f"VLLM_DP_{name}": str(value) for name, value in group.items()}
    os.environ["VLLM_CPU_SIM_MULTI_NUMA"] = "0"  # its mere presence lets CPU ranks share a memory node
    return _run(model, ids, [{}], (), options)


def largest_gap(served, logits):
    """`served` is {(position, token): logprob}."""
    expected = logits.float().log_softmax(-1)
    return max(abs(logprob - expected[place].item()) for place, logprob in served.items())


def rounding_gap(model, ids, places, dtype):
    """Return the largest logprob gap at `places` that merely running the dense float32 model in `dtype` causes."""
    rounded = logits_of(copy.deepcopy(model).to(dtype), ids).float().log_softmax(-1)
    return largest_gap({place: rounded[place].item() for place in places}, logits_of(model, ids))


def fp8_activation_gap(model, ids, places):
    """Return the largest logprob gap at `places` that rounding the layers' inputs to FP8, by token, causes."""

    def to_fp8(_, inputs):
        scales = inputs[0].abs().amax(-1, keepdim=True) / 448
        return (inputs[0] / scales).to(torch.float8_e4m3fn).float() * scales

    twin = copy.deepcopy(model)
    for layer in twin.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(to_fp8)
    rounded = logits_of(twin, ids).log_softmax(-1)
    return largest_gap({place: rounded[place].item() for place in places}, logits_of(model, ids))


def inherent_gap(model, ids, places, dtype, has_fp8_activations):
    """Return the logprob gap that an engine's number formats explain: `dtype`, and FP8 activations if it has them."""
    gap = rounding_gap(model, ids, places, dtype)
    return gap + fp8_activation_gap(model, ids, places) if has_fp8_activations else gap


def use_stock_vllm(monkeypatch):
    """Have the test's engines start without our plugin."""
    monkeypatch.setenv("VLLM_PLUGINS", "")
    # Stock's W4A8 kernel packs its scales without waiting for vLLM's stream, which a busy GPU may delay.
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def start_engine(model, imports=(), **options):
    """Start an engine in this process, which must be a child."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int("VLLM_DP_SIZE" in os.environ))
    from vllm import LLM

    if not HAS_GPU:  # the model is eager there, but the sampler would be traced
        torch.compiler.set_stance("force_eager")
    for module in imports:
        __import__(module)
    usual = OPTIONS | ({"dtype": "float16"} if HAS_GPU else CPU_OPTIONS) | {"enable_prefix_caching": False}
    return LLM(str(model), **usual | {"skip_tokenizer_init": True} | options)


def sleep_then_wake(engine, level):
    """Put an engine of this process to sleep, and wake it with its weights."""
    # vLLM asserts that the whole GPU's free memory does not fall meanwhile, but other tests' engines share the GPU.
    with mock.patch("torch.accelerator.get_memory_info", return_value=torch.accelerator.get_memory_info()):
        engine.sleep(level)
    engine.wake_up()
    if level == 2:
        engine.collective_rpc("reload_weights")


def _run(model, ids, steps, imports, options):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    engine = start_engine(model, imports, **options)
    results = []
    try:
        for step in steps:
            if "first" in step:
                step["first"](engine)
            if "reload" in step:
                engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
                engine.collective_rpc("reload_weights", kwargs={"weights_path": str(step["reload"])})
            if "ask" in step:
                results += engine.apply_model(step["ask"])
                continue
            lora = LoRARequest("adapter", 1, str(step["lora"])) if "lora" in step else None
            sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=5, detokenize=False)
            (output,) = engine.generate({"prompt_token_ids": ids}, sampling, lora_request=lora, use_tqdm=False)
            rows = enumerate(output.prompt_logprobs[1:])
            results.append({(at, token): entry.logprob for at, row in rows for token, entry in row.items()})
    finally:
        engine.llm_engine.engine_core.shutdown()
    return results
