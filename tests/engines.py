"""Runs real vLLM engines, each in a process of its own."""

import os

import torch
from local_server import CPU_OPTIONS, HAS_GPU, OPTIONS

from tests import children

LOGPROB_TOLERANCE = 0.05
KERNEL_LINE = "Kernel cuda" if HAS_GPU else "Kernel torch serves"


class Engines:
    def __init__(self, log):
        self._log = log

    def run(self, model, ids, steps=({},), imports=(), **options):
        """One engine, and the prompt's logprobs after each step. A step may name a `lora`, or weights to `reload`."""
        try:
            return children.call(_run, str(model), ids, steps, imports, options, log=self._log)
        except BaseException:
            print(self.log[-12000:])
            raise

    @property
    def log(self):
        """Of the last run."""
        return self._log.read_text()


def largest_gap(served, logits):
    """`served` is {(position, token): logprob}."""
    expected = logits.float().log_softmax(-1)
    return max(abs(logprob - expected[place].item()) for place, logprob in served.items())


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0]


def _run(model, ids, steps, imports, options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    if not HAS_GPU:  # the model is eager there, but the sampler would be traced
        torch.compiler.set_stance("force_eager")
    for module in imports:
        __import__(module)
    usual = OPTIONS | ({"dtype": "float16"} if HAS_GPU else CPU_OPTIONS) | {"enable_prefix_caching": False}
    engine, results = LLM(model, **usual | {"skip_tokenizer_init": True} | options), []
    try:
        for step in steps:
            if "reload" in step:
                engine.collective_rpc("reload_weights", kwargs={"weights_path": str(step["reload"])})
            lora = LoRARequest("adapter", 1, str(step["lora"])) if "lora" in step else None
            sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=5, detokenize=False)
            (output,) = engine.generate({"prompt_token_ids": ids}, sampling, lora_request=lora, use_tqdm=False)
            rows = enumerate(output.prompt_logprobs[1:])
            results.append({(at, token): entry.logprob for at, row in rows for token, entry in row.items()})
    finally:
        engine.llm_engine.engine_core.shutdown()
    return results
