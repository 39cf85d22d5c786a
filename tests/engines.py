"""Runs real vLLM engines one after another in a child process, which saves most of the cost of each start."""

import gc
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import torch
from local_server import CPU_ENVIRONMENT, CPU_OPTIONS, HAS_GPU, OPTIONS, PRIVATE_ENVIRONMENT

LOGPROB_TOLERANCE = 0.05
KERNEL_LINE = "Kernel cuda" if HAS_GPU else "Kernel torch serves"


class Engines:
    def __init__(self, log):
        self._log, self._pool = log, None

    def run(self, model, ids, steps=({},), **options):
        """One engine, and the prompt's logprobs after each step. A step may name a `lora`, or weights to `reload`."""
        self._pool = self._pool or ProcessPoolExecutor(1, get_context("spawn"), _start_child, (self._log,))
        self._log.write_text("")
        try:
            return self._pool.submit(_run, str(model), ids, steps, options).result()
        except BaseException:
            print(self.log[-12000:])
            self.close()  # a start that failed leaves vLLM's globals in any state
            raise
        finally:
            if HAS_GPU:  # vLLM keeps one pool for graphs a process, which dies with the first engine
                self.close()

    @property
    def log(self):
        """Of the last run."""
        return self._log.read_text()

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def largest_gap(served, logits):
    """`served` is {(position, token): logprob}."""
    expected = logits.float().log_softmax(-1)
    return max(abs(logprob - expected[place].item()) for place, logprob in served.items())


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def _start_child(log):
    os.environ |= PRIVATE_ENVIRONMENT | ({} if HAS_GPU else CPU_ENVIRONMENT) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    if not HAS_GPU:
        _share_imports_between_ranks()


def _share_imports_between_ranks():
    """A spawned rank spends most of its time importing vLLM. Each still unpickles its config and loads the plugin."""
    from vllm.v1.executor import multiproc_executor

    context = get_context("forkserver")
    context.set_forkserver_preload([multiproc_executor.__name__, "vllm.v1.worker.gpu_worker"])
    multiproc_executor.get_mp_context = lambda: context


@contextmanager
def _engine(model, options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    from quantplug.kernels import selection
    from quantplug.methods.config import QuantplugConfig

    for once_a_process in (QuantplugConfig._log_claim, selection._log_once):
        once_a_process.cache_clear()
    usual = OPTIONS | ({"dtype": "float16"} if HAS_GPU else CPU_OPTIONS) | {"enable_prefix_caching": False}
    engine = LLM(model, **usual | {"skip_tokenizer_init": True} | options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        gc.collect()
        torch.compiler.reset()


def _run(model, ids, steps, options):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    results = []
    with _engine(model, options) as engine:
        for step in steps:
            if "reload" in step:
                engine.collective_rpc("reload_weights", kwargs={"weights_path": str(step["reload"])})
            lora = LoRARequest("adapter", 1, str(step["lora"])) if "lora" in step else None
            sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=5, detokenize=False)
            (output,) = engine.generate({"prompt_token_ids": ids}, sampling, lora_request=lora, use_tqdm=False)
            rows = enumerate(output.prompt_logprobs[1:])
            results.append({(at, token): entry.logprob for at, row in rows for token, entry in row.items()})
    return results
