"""Checkpoints whose experts are quantized, in each arrangement, with the dense float32 model that they stand for."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from quantplug import encode, quantize

FP8 = torch.float8_e4m3fn


def by_recipe(recipe, format):
    """A writer takes a matrix, and returns its tensors, the matrix that they stand for, and the config."""

    def write(matrix):
        weight = quantize(matrix, recipe)
        tensors, config = encode(weight, format)
        return tensors, weight.dequantize(torch.float32), config

    return write


def block_fp8(matrix, size=32):
    blocks = matrix.unflatten(0, (-1, size)).unflatten(2, (-1, size))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    scales = scales * (1 + 3 * torch.rand_like(scales))  # so that a misplaced scale shows
    codes = (blocks / scales).to(FP8)
    tensors = {"weight": codes.reshape(matrix.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    config = {"quant_method": "fp8", "weight_block_size": [size, size]}
    return tensors, (codes.float() * scales).reshape(matrix.shape), config


def modelopt_fp8(matrix):
    """All experts get the same scale."""
    scale = torch.tensor(0.003)
    codes = (matrix / scale).to(FP8)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return tensors, codes.float() * scale, {"quant_method": "modelopt", "quant_algo": "FP8"}


def fp8_by_halves(matrix):
    """A fused matrix has one scale for the gate, and one for the up projection."""
    scales = torch.tensor([0.003, 0.007] if len(matrix) > matrix.shape[1] else [0.005]) * (1 + torch.rand(()))
    by_row = scales.repeat_interleave(len(matrix) // len(scales))[:, None]
    codes = (matrix / by_row).to(FP8)
    return {"weight": codes, "weight_scale": scales}, codes.float() * by_row, {"quant_method": "fp8"}


def plain_mxfp4(matrix):
    tensors, meant, _ = by_recipe("mxfp4", "compressed-tensors")(matrix)
    return (
        {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]},
        meant,
        {"quant_method": "mxfp4"},
    )


WRITERS = {
    "block_fp8": block_fp8,
    "modelopt_fp8": modelopt_fp8,
    "mxfp4": plain_mxfp4,
    "nvfp4": by_recipe("nvfp4", "compressed-tensors"),
    "packed": by_recipe("int4-g32", "compressed-tensors"),
    "gptq": by_recipe("int4-g32", "gptq"),
    "hqq": by_recipe("int4-g32", "hqq"),
    "fbgemm": by_recipe("fp8", "fbgemm_fp8"),
}
# "modules" and "fused_modules" have tensors for each expert. The others have stacks: "stacked" one for each projection,
# "fused" with gate and up in one, "parameters" the same under a parameter's names, and "transposed" those as [in, out].
ARRANGEMENTS = ("modules", "fused_modules", "stacked", "fused", "parameters", "transposed")


def arranged(layer, projection, experts, arrangement):
    """Return by key the tensors of one projection. `experts` has each expert's tensors by name."""
    if arrangement.endswith("modules"):
        return {f"{layer}.{n}.{projection}.{name}": t for n, own in enumerate(experts) for name, t in own.items()}
    tensors = {}
    for name, first in experts[0].items():
        each = [own[name].T if arrangement == "transposed" and first.dim() == 2 else own[name] for own in experts]
        is_shared = not first.dim() and all(torch.equal(first, other) for other in each)
        suffix = f".{name}"
        if arrangement in ("parameters", "transposed"):
            suffix = {"weight": "", "weight_scale_inv": "_scale_inv"}.get(name, f"_{name}")
        tensors[f"{layer}.{projection}{suffix}"] = first if is_shared else torch.stack(each)
    return tensors


@torch.no_grad()
def write_experts(folder, model, writer, arrangement, stored_as=None, dense=()):
    """Write the model with quantized experts, but for the `dense` projections. It becomes what the file means.

    `stored_as` gives the checkpoint's name for a module of experts.
    """
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    of_experts = re.compile(r"\.experts\.|\.moe\.\w+_proj|put_linear")
    tensors = {key: tensor.clone() for key, tensor in tensors.items() if not of_experts.search(key)}
    for name, module in model.named_modules():
        if not name.endswith(".experts"):
            continue
        for projection, (matrices, biases) in _projections(module, arrangement).items():
            experts = []
            for expert, matrix in enumerate(matrices):
                own = {"weight": matrix.clone()}
                if projection not in dense:
                    own, meant, quantization = writer(matrix.contiguous())
                    matrix.copy_(meant)
                experts.append(own if biases is None else own | {"bias": biases[expert]})
            tensors |= arranged(stored_as(name) if stored_as else name, projection, experts, arrangement)
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def _projections(module, arrangement):
    """Return views of each projection's `[experts, out, in]` weights, with its biases or None."""
    kind = type(module).__name__
    found = {}
    for name, weights in module.named_parameters():
        if not name.endswith("_bias"):
            is_transposed = kind.startswith(("Llama4", "GptOss"))
            found[name] = weights.mT if is_transposed else weights, getattr(module, f"{name}_bias", None)
    if "gate_up_proj" in found and arrangement in ("modules", "stacked"):
        weights, biases = found.pop("gate_up_proj")
        inner = weights.shape[1] // 2
        halves = (
            (slice(0, None, 2), slice(1, None, 2)) if kind == "GptOssExperts" else (slice(inner), slice(inner, None))
        )
        for name, rows in zip(("gate_proj", "up_proj"), halves, strict=True):
            found[name] = weights[:, rows], None if biases is None else biases[:, rows]
    return found


def with_random_biases(model):
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            parameter.data.normal_(std=0.3)
    return model
