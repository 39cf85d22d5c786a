"""Compares our `-hqq` recipes with the `hqq` package and with plain rounding, on a real model's linear layers.

    python benchmarks/quantizers.py [MODEL]

The package runs at its defaults along axis 1, and keeps its scales and zero-points in float32.
"""

import argparse

import torch
from hqq.core.quantize import BaseQuantizeConfig, Quantizer
from transformers import AutoModelForCausalLM

import quantplug

SETTINGS = ((1, 32), (2, 16), (2, 64), (3, 64), (4, 64), (4, 32), (8, 64))


def by_package(dense, bits, group_size):
    options = BaseQuantizeConfig(bits, group_size, axis=1)["weight_quant_params"]
    codes, meta = Quantizer.quantize(dense.float(), **options, bitpack=False, device=dense.device.type)
    return ((codes - meta["zero"]) * meta["scale"]).view_as(dense)


def by_recipe(suffix):
    return lambda dense, bits, group: quantplug.quantize(dense, f"int{bits}-g{group}{suffix}").dequantize(torch.float32)


def relative_errors(dense, approximation):
    """In the 1-norm and in the 2-norm."""
    return [((approximation - dense).norm(p) / dense.float().norm(p)).item() for p in (1, 2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = AutoModelForCausalLM.from_pretrained(parser.parse_args().model)
    weights = [module.weight for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
    print(f"Mean relative error of {len(weights)} layers, 1-norm / 2-norm\n")
    print(
        "| Bits | Group | Rounding | `hqq` package | `-hqq` | Worst layer, ours over the package |\n" + "|---" * 6 + "|"
    )
    for setting in SETTINGS:
        methods = by_recipe(""), by_package, by_recipe("-hqq")
        errors = torch.tensor([[relative_errors(w, method(w, *setting)) for w in weights] for method in methods])
        cells = [*errors.mean(1), (errors[2] / errors[1]).amax(0)]
        print("|", " | ".join([*map(str, setting), *("{:#.3g} / {:#.3g}".format(*cell) for cell in cells)]), "|")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
