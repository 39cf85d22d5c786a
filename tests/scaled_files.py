"""Writes layers that are codes beside scales, as their tools store them, with none of quantplug's code.

A writer takes a shape, and returns random tensors by name and the float32 matrix that they stand for.
"""

import json
import re
from functools import partial

import torch
from safetensors.torch import save_file

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _grid(shape, block):
    return [-(-size // step) for size, step in zip(shape, block, strict=True)]


def _spread(scales, block, shape):
    return torch.kron(scales, torch.ones(block))[: shape[0], : shape[1]]


def _nibbles(fields):
    return (fields[:, 0::2] + 16 * fields[:, 1::2]).to(torch.uint8)


def _e2m1(shape):
    fields = torch.randint(16, shape)
    return _nibbles(fields), MAGNITUDES[fields % 8] * (1 - 2 * (fields // 8))


def fp8(shape, block=None, name="weight_scale", stored=lambda scales: scales):
    """With no `block`, the layer has one scale."""
    codes = (60 * torch.randn(shape)).to(E4M3)
    scales = (0.5 + torch.rand(_grid(shape, block or shape))) / 1500
    dense = codes.float() * _spread(scales, block or shape, shape)
    return {"weight": codes, name: stored(scales) if block else scales[0, 0]}, dense


def fp8_by_row(shape):
    return fp8(shape, (1, shape[1]), stored=torch.flatten)


def mxfp8(shape, block=(1, 32), name="weight_scale", dtype=torch.uint8):
    codes = (60 * torch.randn(shape)).to(E4M3)
    powers = torch.randint(-12, -9, _grid(shape, block))
    dense = codes.float() * _spread(2.0**powers, block, shape)
    return {"weight": codes, name: (powers + 127).byte().view(dtype)}, dense


def mxfp4(shape, names=("weight_packed", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    codes, values = _e2m1(shape)
    powers = torch.randint(-7, -5, _grid(shape, (1, 32)))
    tensors = {names[0]: codes.view(dtypes[0]), names[1]: (powers + 127).byte().view(dtypes[1])}
    return tensors, values * _spread(2.0**powers, (1, 32), shape)


def nvfp4(shape, divides=False):
    """With `divides`, it has compressed-tensors' names, and otherwise ModelOpt's."""
    codes, values = _e2m1(shape)
    scales = (20 + 40 * torch.rand(_grid(shape, (1, 16)))).to(E4M3)
    factor = (1 + torch.rand(())) / 4000
    dense = values * _spread(scales.float() * factor, (1, 16), shape)
    if divides:
        return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}, dense
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}, dense


def signed_integers(shape, bits, group_size, name="weight_scale"):
    limit = 2 ** (bits - 1)
    values = torch.randint(-limit, limit, shape)
    scales = (0.5 + torch.rand(_grid(shape, (1, group_size)))) / limit / 16
    codes = values.to(torch.int8) if bits == 8 else _nibbles(values % 16).view(torch.int8)
    return {"weight": codes, name: scales}, values * _spread(scales, (1, group_size), shape)


block_fp8 = partial(fp8, block=(128, 128), name="weight_scale_inv")
modelopt_block_fp8 = partial(fp8, block=(128, 128), stored=lambda scales: scales[:, None, :, None])
deepseek_fp8 = partial(mxfp8, block=(128, 128), name="scale", dtype=E8M0)
deepseek_fp4 = partial(mxfp4, names=("weight", "scale"), dtypes=(torch.int8, E8M0))


def write_model(folder, model, writers, config=None, side_file=None):
    """Write a model with the layers that match each regex of `writers` replaced. It becomes what the file means."""
    tensors = {}
    for key, parameter in model.state_dict().items():
        parameter.copy_(parameter.half())
        layer, _, leaf = key.rpartition(".")
        matrices = {layer: parameter}
        if parameter.dim() == 3:  # each expert's projection becomes a layer
            names = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            parts = zip(names, parameter.chunk(len(names), 1), strict=True)
            matrices = {f"{layer}.{number}.{name}": each for name, part in parts for number, each in enumerate(part)}
            leaf = "weight"
        for module, matrix in matrices.items():
            stored = {leaf: matrix.half()}
            if writer := next((each for pattern, each in writers.items() if re.search(pattern, module)), None):
                stored, dense = writer(tuple(matrix.shape))
                matrix.copy_(dense)
            tensors |= {f"{module}.{name}": tensor.contiguous().clone() for name, tensor in stored.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    settings = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(settings | ({"quantization_config": config} if config else {})))
    if side_file:
        content = {"producer": {"name": "modelopt"}, "quantization": side_file}
        (folder / "hf_quant_config.json").write_text(json.dumps(content))
    return folder
