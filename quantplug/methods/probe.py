"""The part of `quantplug doctor` that needs vLLM, as a program: `python -m quantplug.methods.probe FOLDER IDS`.

It loads plugins as vLLM does, serves the checkpoint in FOLDER, and prints what it finds as lines of JSON.
"""

import json
import sys
from contextlib import suppress
from typing import Any

from vllm import LLM, SamplingParams
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from quantplug.methods import CONFIGS


def registered_names() -> dict[str, bool]:
    """Return, for each of our method names, whether it leads to our class."""
    load_general_plugins()
    found = dict.fromkeys((config.get_name() for config in CONFIGS), False)
    for config in CONFIGS:
        with suppress(ValueError):  # an unknown name
            found[config.get_name()] = get_quantization_config(config.get_name()) is config
    return found


def served_logprobs(folder: str, ids: list[int]) -> list[float]:
    """Start a small engine, and return the logprob that it gives to each token of the prompt but the first."""
    options: dict[str, Any] = {"dtype": "float16"}  # with vLLM's compiler and CUDA graphs, as when serving
    if current_platform.is_cpu():
        options = {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    engine = LLM(
        folder,
        quantization="quantplug",
        skip_tokenizer_init=True,
        max_model_len=64,
        max_num_seqs=16,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.02,  # vLLM checks that this share is free, and the GPU may be in use
        **options,
    )
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = engine.generate({"prompt_token_ids": ids}, sampling, use_tqdm=False)
    engine.llm_engine.engine_core.shutdown()
    return [row[token].logprob for token, row in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]


def _report(**findings: Any) -> None:
    print("\n" + json.dumps({"quantplug": findings}), flush=True)


if __name__ == "__main__":
    names = registered_names()
    _report(names=names, device=current_platform.device_type)
    if all(names.values()) and current_platform.device_type:
        _report(logprobs=served_logprobs(sys.argv[1], json.loads(sys.argv[2])))
