"""Tokens/s in vLLM on one GPTQ checkpoint of Llama-3.1-8B's shape: quantplug beside stock vLLM.

    python benchmarks/tokens.py [--sides quantplug gptq humming]

docs/performance.md gives the method.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from report import markdown
from safetensors.torch import save_file

import quantplug

SIDES = {"quantplug": "bitblas", "gptq": None, "humming": "humming"}  # and their --quantization
BATCHES = (1, 16, 64)
PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 16, 256, 4096
HIDDEN, INTERMEDIATE, KV_WIDTH, LAYERS, VOCABULARY = 4096, 14336, 1024, 32, 128256


def write_checkpoint(folder):
    """Real tensors, since dummy ones differ between methods, and a GPU runs faster on zeros."""

    def normal(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02

    shapes = {"q": (HIDDEN, HIDDEN), "k": (KV_WIDTH, HIDDEN), "v": (KV_WIDTH, HIDDEN), "o": (HIDDEN, HIDDEN)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    shapes |= {f"mlp.{name}_proj": (INTERMEDIATE, HIDDEN) for name in ("gate", "up")}
    shapes["mlp.down_proj"] = (HIDDEN, INTERMEDIATE)
    ones = torch.ones(HIDDEN, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for index in range(LAYERS):
        tensors = {f"{name}_layernorm.weight": ones.clone() for name in ("input", "post_attention")}
        for name, shape in shapes.items():
            # Small outputs keep the residual stream, and so the comparison of the sides, stable.
            dense = normal(*shape) * (0.1 if name.endswith(("o_proj", "down_proj")) else 0.5)
            encoded, stored_config = quantplug.encode(quantplug.quantize(dense, "int4-g128-sym"), "gptq")
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in encoded.items()}
        save_file(
            {f"model.layers.{index}.{key}": tensor for key, tensor in tensors.items()}, folder / f"{index}.safetensors"
        )
    ends = {"model.embed_tokens.weight": normal(VOCABULARY, HIDDEN) * 50, "lm_head.weight": normal(VOCABULARY, HIDDEN)}
    save_file(ends | {"model.norm.weight": ones}, folder / "ends.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "torch_dtype": "bfloat16",
        "quantization_config": stored_config,
    }
    (folder / "config.json").write_text(json.dumps(config))


class Inspector:
    """Joins vLLM's worker class, to say what really serves."""

    def serving_method(self):
        method = next(module for name, module in self.get_model().named_modules() if "down_proj" in name).quant_method
        return type(method).__name__ + (f" ({type(method.kernel).__name__})" if hasattr(method, "kernel") else "")


def measure(side, folder, log, pipe):
    """Runs in a process of its own, and sends its figures down the pipe."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ["VLLM_PLUGINS"] = "quantplug" if side == "quantplug" else ""
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder),
        quantization=SIDES[side],
        skip_tokenizer_init=True,
        max_model_len=LONG_PROMPT_TOKENS + 16,
        max_num_batched_tokens=2 * LONG_PROMPT_TOKENS,
        max_num_seqs=max(BATCHES),
        gpu_memory_utilization=0.2,
        kv_cache_memory_bytes=4 << 30,
        enable_prefix_caching=False,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        worker_extension_cls="tokens.Inspector",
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


def run_side(side, folder, log):
    """One engine at a time: vLLM's compiler times its own kernels as it starts, and a busy GPU can skew that."""
    context = multiprocessing.get_context("spawn")
    results, pipe = context.Pipe(duplex=False)
    engine = context.Process(target=measure, args=(side, folder, log, pipe))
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
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))

    columns, first_logprobs = {}, None
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_checkpoint(folder)
        for side in options.sides:
            figures, logprobs = run_side(side, folder, (options.logs or folder) / f"{side}.log")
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
