"""Checks and times one expert layer of gpt-oss-20b's shape in MXFP4, and of Qwen3-30B-A3B's in block FP8 and int4.

    python benchmarks/experts.py [MODEL ...]

Every side is the whole block of vLLM's own model, router included. The stock sides differ in `--moe-backend`. For int4,
quantplug also runs on the kernels that serve GPUs other than Hopper.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from gemm import take_turns
from report import markdown
from safetensors.torch import save_file
from synthetic import encode, normal
from transformers import AutoConfig, AutoModelForCausalLM, GptOssConfig, Qwen3MoeConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_layers import configured

import quantplug
from quantplug.tools.timing import Replay

BATCHES = (1, 16, 256, 4096)
LAYERS, ROUTES = 2, 24  # so that no call finds its weights in the L2
TOLERANCE = 0.08  # FP8 activations are rounded twice
SIZES = {"num_hidden_layers": LAYERS, "vocab_size": 256, "max_position_embeddings": 4096, "dtype": "bfloat16"}
OTHER_GPUS = "quantplug, as on other GPUs"


def mxfp4_experts(config):
    count, hidden, inner, tensors = config.num_local_experts, config.hidden_size, config.intermediate_size, {}
    for name, rows, columns in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
        weight = quantplug.quantize(normal(count * rows, columns), "mxfp4")
        tensors[f"{name}_blocks"] = weight.codes.view(count, rows, -1, 16)
        tensors[f"{name}_scales"] = weight.scales.view(torch.uint8).view(count, rows, -1)
        tensors[f"{name}_bias"] = normal(count, rows)
    return tensors, {"quant_method": "mxfp4"}


def qwen_experts(config, recipe, format):
    """Return the experts' tensors, what their format states, and the names of the layers that stay dense."""
    shape, tensors = (config.moe_intermediate_size, config.hidden_size), {}
    for expert in range(config.num_experts):
        for name, own in (("gate_proj", shape), ("up_proj", shape), ("down_proj", shape[::-1])):
            stored, stated = encode(normal(*own), recipe, format)
            tensors |= {f"{expert}.{name}.{leaf}": tensor for leaf, tensor in stored.items()}
    attention = [f"model.layers.{index}.self_attn.{name}_proj" for index in range(LAYERS) for name in "qkvo"]
    routers = [f"model.layers.{index}.mlp.gate" for index in range(LAYERS)]
    return tensors, stated, attention + routers


def block_fp8_experts(config):
    tensors, stated, dense = qwen_experts(config, "fp8-block", "fp8")
    return tensors, stated | {"activation_scheme": "dynamic", "ignored_layers": dense}


def int4_experts(config):
    tensors, stated, dense = qwen_experts(config, "int4-g128-sym", "compressed-tensors")
    return tensors, stated | {"ignore": [*dense, "lm_head"]}


MODELS = {  # the config, its experts, and the backends that stock vLLM has for them on Hopper
    "gpt-oss-20b": (GptOssConfig(num_local_experts=32, **SIZES), mxfp4_experts, ("triton", "marlin", "humming")),
    "Qwen3-30B-A3B": (Qwen3MoeConfig(**SIZES), block_fp8_experts, ("triton", "deep_gemm", "marlin", "humming")),
    "Qwen3-30B-A3B-int4": (Qwen3MoeConfig(**SIZES), int4_experts, ("triton", "marlin", "humming")),
}


def write_checkpoint(folder, config, make_experts):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {key: normal(*each.shape) for key, each in model.state_dict().items() if ".experts." not in key}
    for index in range(LAYERS):
        experts, config.quantization_config = make_experts(config)
        tensors |= {f"model.layers.{index}.mlp.experts.{key}": tensor for key, tensor in experts.items()}
    save_file(tensors, folder / "model.safetensors")
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)


def load_blocks(folder, **arguments):
    with configured(folder, max_num_batched_tokens=max(BATCHES), **arguments) as config:
        model = get_model(vllm_config=config)

    def run(block, x):
        with set_forward_context(None, config, num_tokens=len(x)):
            return block(x.clone())  # some backends overwrite it

    return [partial(run, layer.mlp) for layer in model.model.layers]


def load_sides(folder, backends, hidden):
    method = AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
    options = {"quantplug": {"activations": "fp8"}} if method == "fp8" else {}  # stock quantizes them too
    sides = {"quantplug": load_blocks(folder, quantization="quantplug", additional_config=options)}
    if method == "compressed-tensors":
        with mock.patch.dict(os.environ, QUANTPLUG_KERNEL="cuda"):
            sides[OTHER_GPUS] = load_blocks(folder, quantization="quantplug")
    for backend in backends:
        try:
            blocks = load_blocks(folder, kernel_config={"moe_backend": backend})
            for tokens in BATCHES:
                blocks[0](normal(tokens, hidden))
            sides[f"stock {backend}"] = blocks
        except Exception as error:
            print(f"Stock {backend} cannot run here: {error!r:.300}")
    return sides


def check(sides, reference, x):
    """By the median token, since rounding sends a few to other experts."""
    expected = reference(x[None])
    expected = (expected[0] if isinstance(expected, tuple) else expected)[0].float()
    for name, blocks in sides.items():
        if not (error := ((blocks[0](x) - expected).norm(dim=1) / expected.norm(dim=1)).median()) <= TOLERANCE:
            raise SystemExit(f"{name} is wrong by {error:.2g} at {len(x)} tokens")


def measure(folder, backends, hidden):
    sides = load_sides(folder, backends, hidden)
    reference = quantplug.load_model(folder, kernel="torch").model.layers[0].mlp
    for tokens in BATCHES:
        inputs = normal(ROUTES, tokens, hidden) * 50
        check(sides, reference, inputs[0])
        calls = {name: [partial(own[i % LAYERS], x) for i, x in enumerate(inputs)] for name, own in sides.items()}
        yield take_turns({name: Replay(own, tokens) for name, own in calls.items()}, repeats=3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    models = parser.parse_args().models or list(MODELS)
    if unknown := set(models) - MODELS.keys():
        parser.error(f"unknown: {', '.join(unknown)}; the models are {', '.join(MODELS)}")
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    torch.manual_seed(0)
    init_workspace_manager(torch.device("cuda", 0))
    for model in models:
        config, make_experts, backends = MODELS[model]
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), config, make_experts)
            times = list(measure(folder, backends, config.hidden_size))
        rows = [[name, *(f"{us[name]:.1f}" for us in times)] for name in times[0]]
        if peers := times[0].keys() - {"quantplug", OTHER_GPUS}:
            ratios = (min(us[name] for name in peers) / us["quantplug"] for us in times)
            rows.append(["**speed over the best peer**", *(f"**{ratio:.2f}**" for ratio in ratios)])
        print(f"\n{model}, in microseconds a layer:\n")
        print(markdown(["Tokens", *BATCHES], rows))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
