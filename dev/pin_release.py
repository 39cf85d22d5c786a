"""Records a release for tests/test_released.py: its public interface, and one file of each kind that it stores.

cd tests/data/released && python ../../../dev/pin_release.py VERSION

Run it on the release's own code. A folder that it wrote never changes afterwards.
"""

import dataclasses
import importlib
import inspect
import json
import sys
import typing
from enum import EnumType
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

import quantplug

PACKAGES = [f"quantplug{name}" for name in ("", ".formats", ".hf", ".kernels", ".layers", ".methods")]
RECIPES = {"gptq": "int3-g32", "bitblas": "int4-g32", "hqq": "int2-g16-hqq+embeddings", "fbgemm_fp8": "fp8"}
RECIPES |= {"compressed-tensors": "nvfp4-a8", "bitsandbytes": "nf4", "quantplug": "int4-g32+rotate"}
IDS = torch.arange(3, 30, 3)[None]


def parameters(function):
    """One line each: its name, its kind and any default."""
    listed = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" = {p.default!r}") for p in listed]


def members(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("quantplug")]
    names = {name for base in own for name in vars(base) if name == "__init__" or not name.startswith("_")}
    return sorted(names | {field.name for field in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ())})


def python_interface():
    """Each public name, with its parameters if it is a function."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = found[f"{package.__name__}.{name}"] = getattr(package, name)
            for member in members(value) if inspect.isclass(value) else ():
                found[f"{package.__name__}.{name}.{member}"] = getattr(value, member, None)
    return {
        name: parameters(value) if inspect.isroutine(value) and callable(value) else None
        for name, value in found.items()
    }


def choices(annotation):
    kinds = (annotation, *typing.get_args(annotation))
    return [member.value for kind in kinds if isinstance(kind, EnumType) for member in kind]


def command_interface():
    from quantplug.cli import app

    return {
        f"{name} {flag if flag.startswith('-') else place}": {
            "default": None if option.required else str(option.default),
            "takes": "nothing" if getattr(option, "is_flag", False) else "many" if option.multiple else "one",
            "choices": choices(typing.get_type_hints(command.callback)[option.name]),
        }
        for name, command in typer.main.get_command(app).commands.items()
        for place, option in enumerate(command.params)
        for flag in (*option.opts, *option.secondary_opts)
    }


def tiny_moe(width=32):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": width, "moe_intermediate_size": width, "head_dim": width // 2, "vocab_size": 32}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    config = Qwen3MoeConfig(**sizes, **counts, num_hidden_layers=1, attention_bias=True, initializer_range=0.2)
    return Qwen3MoeForCausalLM(config).eval()


def mixed_moe():
    """Every kind of module, and every kind of code and zero-point."""
    model = quantplug.quantize_model(tiny_moe(), "fp8", ["q_proj", "k_proj", "v_proj", "experts", "lm_head"])
    quantplug.quantize_model(model, "fp8-weight-only", ["k_proj", "v_proj", "experts", "lm_head"])
    quantplug.quantize_model(model, "int4-g16-hqq", ["v_proj", "experts", "lm_head"])
    quantplug.quantize_model(model, "int8-sym", ["experts", "lm_head"])
    return quantplug.quantize_model(model, "int3-g16+embeddings")


@torch.no_grad()
def main(folder):
    folder.mkdir(parents=True)
    for name, interface in (("python", python_interface()), ("commands", command_interface())):
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")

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
