"""Records a release for tests/test_released.py: its command-line flags, and one file of each kind that it stores.

cd tests/data/released && python ../../../dev/pin_release.py VERSION

Run it on the release's own code. A folder that it wrote never changes afterwards.
"""

import json
import sys
import typing
from enum import EnumType
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

import quantplug

RECIPES = {  # by format
    "gptq": "int3-g32",
    "bitblas": "int4-g32",
    "hqq": "int2-g16-hqq+embeddings",
    "fbgemm_fp8": "fp8",
    "compressed-tensors": "nvfp4-a8",
    "bitsandbytes": "nf4",
    "quantplug": "int4-g32+rotate",
}
IDS = torch.arange(3, 30, 3)[None]


def choices(annotation):
    """Return the values of the enums in a flag's type annotation."""
    kinds = (annotation, *typing.get_args(annotation))
    return [member.value for kind in kinds if isinstance(kind, EnumType) for member in kind]


def values_taken(option):
    if getattr(option, "is_flag", False):
        return "nothing"
    return "many" if option.multiple else "one"


def command_interface():
    """Return the default, the number of values and the choices of each flag and argument of each command."""
    from quantplug.cli import app

    return {
        f"{name} {flag if flag.startswith('-') else place}": {
            "default": None if option.required else str(option.default),
            "takes": values_taken(option),
            "choices": choices(typing.get_type_hints(command.callback)[option.name]),
        }
        for name, command in typer.main.get_command(app).commands.items()
        for place, option in enumerate(command.params)
        for flag in (*option.opts, *option.secondary_opts)
    }


def tiny_moe(width=32):
    """Return a dense Qwen3 MoE model with one layer, two experts and random weights."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": width, "moe_intermediate_size": width, "head_dim": width // 2, "vocab_size": 32}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(**sizes, **counts, num_hidden_layers=1, attention_bias=True, initializer_range=0.2)
    return Qwen3MoeForCausalLM(config).eval()


def mixed_moe():
    """Return a model with every kind of quantized module and zero-point, and with integer and FP8 codes."""
    model = quantplug.quantize_model(tiny_moe(), "fp8", ["q_proj", "k_proj", "v_proj", "experts", "lm_head"])
    quantplug.quantize_model(model, "fp8-weight-only", ["k_proj", "v_proj", "experts", "lm_head"])
    quantplug.quantize_model(model, "int4-g16-hqq", ["v_proj", "experts", "lm_head"])
    quantplug.quantize_model(model, "int8-sym", ["experts", "lm_head"])
    return quantplug.quantize_model(model, "int3-g16+embeddings")


@torch.no_grad()
def main(folder):
    folder.mkdir(parents=True)
    lines = ",\n".join(f"{json.dumps(flag)}: {json.dumps(value)}" for flag, value in command_interface().items())
    (folder / "commands.json").write_text(f"{{\n{lines}\n}}\n")

    torch.manual_seed(0)
    logits = {}
    for format, recipe in RECIPES.items():
        model = quantplug.quantize_model(tiny_moe(64), recipe, ["k_proj", "lm_head"])  # a rotation needs that width
        quantplug.save_model(model, folder / format, format)
        model = quantplug.load_model(folder / format, device="cpu")
        torch.save(model, folder / f"{format}.pt")  # a loaded model holds its format's classes too
        logits[format] = model(IDS).logits
    model = mixed_moe()
    save_file(model.state_dict(), folder / "state_dict.safetensors")
    torch.save(model, folder / "mixed.pt")
    save_file(logits | {"mixed": model(IDS).logits}, folder / "logits.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
