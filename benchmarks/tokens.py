"""Tokens/s in vLLM on one checkpoint of Llama-3.1-8B's shape: quantplug beside stock vLLM.

    python benchmarks/tokens.py [--format gptq|fbgemm_fp8] [--sides SIDE ...]

docs/performance.md gives the method.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from llama import write_checkpoint
from report import markdown

FORMATS = {  # the recipe, and each side's options
    "gptq": (
        "int4-g128-sym",
        {"quantplug": {"quantization": "gptq_torch"}, "gptq": {}, "humming": {"quantization": "humming"}},
    ),
    "fbgemm_fp8": ("fp8", {"quantplug": {}, "stock": {"allow_deprecated_quantization": True}}),
}
BATCHES = (1, 16, 64)
PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 16, 256, 4096


class Inspector:
    """Joins vLLM's worker class, to say what really serves."""

    def serving_method(self):
        method = next(module for name, module in self.get_model().named_modules() if "down_proj" in name).quant_method
        return type(method).__name__ + (f" ({type(method.kernel).__name__})" if hasattr(method, "kernel") else "")


def measure(side, side_options, folder, log, pipe):
    """Runs in a process of its own, and sends its figures down the pipe."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["VLLM_PLUGINS"] = "quantplug" if side == "quantplug" else ""
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=LONG_PROMPT_TOKENS + 16,
        max_num_batched_tokens=2 * LONG_PROMPT_TOKENS,
        max_num_seqs=max(BATCHES),
        gpu_memory_utilization=0.2,
        kv_cache_memory_bytes=4 << 30,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        worker_extension_cls="tokens.Inspector",
        **side_options,
    )

    def generate(batch, prompt_tokens, new_tokens, **options):
        prompts = [{"prompt_token_ids": list(range(5 + i, 5 + i + prompt_tokens))} for i in range(batch)]
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, temperature=0, detokenize=False, **options)
        return llm.generate(prompts, sampling, use_tqdm=False)

    def seconds(rounds, *request):
        timings = timeit.repeat(lambda: generate(*request), number=1, repeat=1 + rounds)
        return statistics.median(timings[1:])

    (checked,) = generate(1, 64, 1, prompt_logprobs=0)
    logprobs = [
        row[token].logprob for token, row in zip(checked.prompt_token_ids, checked.prompt_logprobs, strict=True) if row
    ]
    figures = {"Method": llm.collective_rpc("serving_method")[0]}
    for batch in BATCHES:
        figures[f"Tokens/s, batch {batch}"] = f"{batch * NEW_TOKENS / seconds(3, batch, PROMPT_TOKENS, NEW_TOKENS):.0f}"
    figures[f"A {LONG_PROMPT_TOKENS}-token prompt, ms"] = f"{1e3 * seconds(15, 1, LONG_PROMPT_TOKENS, 1):.1f}"
    figures["Loaded weights, GiB"] = re.search(r"Model loading took ([\d.]+) GiB", log.read_text())[1]
    pipe.send((figures, logprobs))
    llm.llm_engine.engine_core.shutdown()


def run_side(side, side_options, folder, log):
    """One engine at a time: vLLM's compiler times its own kernels as it starts, and a busy GPU can skew that."""
    context = multiprocessing.get_context("spawn")
    results, pipe = context.Pipe(duplex=False)
    engine = context.Process(target=measure, args=(side, side_options, folder, log, pipe))
    engine.start()
    pipe.close()
    try:
        return results.recv()
    except EOFError:
        raise SystemExit(f"The {side} engine failed:\n{log.read_text()[-6000:]}") from None
    finally:
        engine.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", choices=FORMATS, default="gptq")
    parser.add_argument("--sides", nargs="+", choices={side for _, sides in FORMATS.values() for side in sides})
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    options = parser.parse_args()
    recipe, sides = FORMATS[options.format]
    options.sides = [side for side in options.sides or sides if side in sides]
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))

    columns, first_logprobs = {}, None
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_checkpoint(folder, recipe, options.format)
        for side in options.sides:
            figures, logprobs = run_side(side, sides[side], folder, (options.logs or folder) / f"{side}.log")
            first_logprobs = first_logprobs or logprobs
            gap = (torch.tensor(logprobs) - torch.tensor(first_logprobs)).abs().max()
            if not gap <= 0.3:
                raise SystemExit(f"The logprobs of {side} are up to {gap:.2f} from those of {options.sides[0]}")
            columns[side] = figures | {"Largest logprob gap to the first side": f"{gap:.3f}"}
            print(side, columns[side], flush=True)
    rows = [[name, *(column[name] for column in columns.values())] for name in columns[options.sides[0]]]
    print(f"\n{torch.cuda.get_device_name()}\n\n{markdown(['', *columns], rows)}")


if __name__ == "__main__":
    main()
