"""Tokens/s in vLLM on one GPTQ checkpoint of Llama-3.1-8B's shape: quantplug beside stock vLLM.

    python benchmarks/tokens.py [--sides quantplug gptq humming]

All engines start together and then take turns on the GPU. docs/performance.md gives the method.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from report import markdown
from safetensors.torch import save_file

import quantplug

SIDES = {"quantplug": "bitblas", "gptq": None, "humming": "humming"}  # and their --quantization
BATCHES = (1, 16, 64)
PROMPT_TOKENS, NEW_TOKENS, LONG_PROMPT_TOKENS = 16, 256, 4096
ROUNDS = 3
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


def run_engine(side, folder, log, pipe):
    """Answers each (batch, prompt tokens, new tokens) from the pipe with the seconds that it took."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_PLUGINS": "quantplug" * (side == "quantplug"),
    }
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

    (checked,) = generate(1, 64, 1, prompt_logprobs=0)
    logprobs = [
        row[token].logprob for token, row in zip(checked.prompt_token_ids, checked.prompt_logprobs, strict=True) if row
    ]
    pipe.send((llm.collective_rpc("serving_method")[0], logprobs))
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        start = time.perf_counter()
        generate(*request)
        pipe.send(time.perf_counter() - start)


def take_turns(pipes, request, rounds):
    """Median seconds by side, after one round of warm-up."""
    seconds = {side: [] for side in pipes}
    for _ in range(1 + rounds):
        for side, pipe in pipes.items():
            pipe.send(request)
            seconds[side].append(pipe.recv())
    return {side: statistics.median(values[1:]) for side, values in seconds.items()}


def compare(pipes, logs):
    facts = {}
    for side, pipe in pipes.items():
        try:
            facts[side] = pipe.recv()
        except EOFError:
            raise SystemExit(f"The {side} engine did not start:\n{logs[side].read_text()[-6000:]}") from None
    first = next(iter(facts.values()))[1]
    gaps = {side: max(abs(a - b) for a, b in zip(first, own, strict=True)) for side, (_, own) in facts.items()}
    if not all(gap <= 0.3 for gap in gaps.values()):
        raise SystemExit(f"The sides disagree; their largest logprob gaps are {gaps}")

    rows = [["Method", *(method for method, _ in facts.values())]]
    for batch in BATCHES:
        seconds = take_turns(pipes, (batch, PROMPT_TOKENS, NEW_TOKENS), ROUNDS)
        rows.append([f"Tokens/s, batch {batch}", *(f"{batch * NEW_TOKENS / value:.0f}" for value in seconds.values())])
    seconds = take_turns(pipes, (1, LONG_PROMPT_TOKENS, 1), 5 * ROUNDS)
    rows.append([f"A {LONG_PROMPT_TOKENS}-token prompt, ms", *(f"{1e3 * value:.1f}" for value in seconds.values())])
    rows.append(
        [
            "Loaded weights, GiB",
            *(re.search(r"Model loading took ([\d.]+) GiB", logs[side].read_text())[1] for side in pipes),
        ]
    )
    rows.append(["Largest logprob gap to the first side", *(f"{gap:.3f}" for gap in gaps.values())])
    print(markdown(["", *pipes], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--logs", type=Path, help="keep the engines' logs in this folder")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))

    context, pipes, engines = multiprocessing.get_context("spawn"), {}, []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_checkpoint(folder)
        logs = {side: (options.logs or folder) / f"{side}.log" for side in options.sides}
        for side in options.sides:
            pipes[side], far_end = context.Pipe()
            engines.append(context.Process(target=run_engine, args=(side, folder, logs[side], far_end)))
            engines[-1].start()
            far_end.close()
        try:
            print(torch.cuda.get_device_name())
            compare(pipes, logs)
        finally:
            for pipe in pipes.values():
                pipe.close()  # the engine's next read fails, and it shuts down
            for engine in engines:
                engine.join()


if __name__ == "__main__":
    main()
