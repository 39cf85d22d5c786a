"""Has stock vLLM's own quantization methods load a file, on a CPU that passes for an H100. No kernel runs."""

import json
import os
from contextlib import contextmanager
from unittest import mock

import architectures
import torch

from quantplug import decode

CAPABILITY_OPS = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_group_gemm_supported",
)


@contextmanager
def passing_for_an_h100():
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    described = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda cls, device_id=0: DeviceCapability(9, 0)),
        "supports_fp8": classmethod(lambda cls: True),
    }
    answers = dict.fromkeys(CAPABILITY_OPS, lambda capability: True)
    with (
        mock.patch.multiple(type(current_platform), **described),
        mock.patch.multiple(torch.ops._C, create=True, **answers),
        mock.patch.dict(os.environ, VLLM_USE_DEEP_GEMM="0", VLLM_DISABLED_KERNELS="HummingMxFp4LinearKernel"),
    ):
        yield


@contextmanager
def choosing_kernels_for_an_h100(config_class):
    """Only the quantization methods see the GPU. The rest of the model is built for the CPU."""
    choose = config_class.get_quant_method

    def get_quant_method(config, layer, prefix):
        with passing_for_an_h100():
            method = choose(config, layer, prefix)
        if method is not None and "Unquantized" not in type(method).__name__:
            method.create_weights = passing_for_an_h100()(method.create_weights)
        return method

    with mock.patch.object(config_class, "get_quant_method", get_quant_method):
        yield


def held_weights(folder, twin):
    """Return what stock vLLM holds of a file, decoded, under the names and in the shapes of the dense `twin`."""
    from vllm.model_executor.layers.quantization import get_quantization_config

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    method = config["quant_method"]
    with choosing_kernels_for_an_h100(get_quantization_config(method)):
        model = architectures.load(folder, 0, 1, quantization=method, dtype="bfloat16", language_model_only=True)
    assert not any(map(architectures.is_quantized, model.modules()))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    held = dict(parameters)
    for name, dense in twin.items():
        prefix = name.removesuffix("weight")
        own = {key.removeprefix(prefix): each.data for key, each in parameters.items() if key.startswith(prefix)}
        if not own.keys() & {"qweight", "weight_scale"}:
            continue
        if dense.dim() == 2:
            held[name] = _decoded(own, config, dense.shape)
            continue
        experts = ({leaf: stack[expert] for leaf, stack in own.items()} for expert in range(len(dense)))
        held[name] = torch.stack([_decoded(expert, config, dense.shape[1:]) for expert in experts])
    return held


def _decoded(tensors, config, shape):
    """Decode a matrix from a layer's parameters, which have a file's layout until vLLM prepares them for a kernel."""
    tensors = {leaf: tensor for leaf, tensor in tensors.items() if "bias" not in leaf and "input" not in leaf}
    if "weight_shape" in tensors:  # a fused layer keeps that of its last part
        tensors["weight_shape"] = torch.tensor(shape)
    if "weight_global_scale" in tensors:
        (tensors["weight_global_scale"],) = tensors["weight_global_scale"].unique().split(1)
    return decode(tensors, config).dequantize(torch.float32)
