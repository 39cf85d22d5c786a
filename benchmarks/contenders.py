"""The kernels that gemm.py compares. All get the same quantized weight.

A contender takes a weight, and returns a maker of independent copies of the layer,
or None if it has no kernel for that weight.
"""

import copy
import ctypes
import json
import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import torch
from vllm_layers import stock_linear

from quantplug import QuantLinear
from quantplug.kernels.bitblas.kernel import rejects_weight
from quantplug.kernels.cuda.runtime import driver, jit
from quantplug.packing import as_words
from quantplug.scheme import FP8

DTYPE = torch.bfloat16


def ours(weight, kernel=None, activations=None):
    layer = QuantLinear.from_weight(weight, dtype=DTYPE, kernel=kernel, activations=activations)
    return lambda: copy.deepcopy(layer)


def bitblas(weight):
    """In float16, which is all that its fast paths take."""
    if rejects_weight(weight, torch.float16):
        return None
    layer = QuantLinear.from_weight(weight, dtype=torch.float16, kernel="bitblas")
    return lambda: copy.deepcopy(layer)


def dtype_of(name):
    return torch.float16 if name == "BitBLAS" else DTYPE


def cublas(weight):
    dense = weight.dequantize(DTYPE)
    return lambda: partial(torch.nn.functional.linear, weight=dense.clone())


def read_floor(weight):
    capability, out = torch.cuda.get_device_capability(), torch.zeros(1, device="cuda")
    cubin = jit.build(Path(__file__).with_name("floor.cu"), {}, "sm_{}{}".format(*capability))
    function = driver.Function(cubin, "read_floor", out.device.index, overlap=capability >= (9, 0))
    blocks = 2 * torch.cuda.get_device_properties().multi_processor_count

    def read(stored, x):
        arguments = (ctypes.c_int64 * 3)(stored.data_ptr(), out.data_ptr(), stored.nbytes // 16)
        function.launch((blocks, 1), 512, 0, ctypes.addressof(arguments))

    size = weight.codes.nbytes + weight.scales.nbytes
    return lambda: partial(read, torch.randint(256, (size,), dtype=torch.uint8, device="cuda"))


def humming(weight, overlap=False, activations=None):
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    def make():
        config = {"dtype": f"uint{weight.scheme.bits}", "group_size": weight.scheme.group_size}
        inputs = {"dtype": activations} if activations else None
        layer = HummingLayer(*weight.shape, weight_config=config, input_config=inputs, torch_dtype=DTYPE).cuda()
        layer.load_from_tensors({"weight": as_words(weight.codes, torch.int32), "weight_scale": weight.scales})
        layer.transform()
        return lambda x: layer(x, tuning_config=tiles(layer, len(x)))

    chosen = {}

    def tiles(layer, tokens):
        # Humming's own choice, asked for one batch size at a time so that it compiles no other.
        if tokens not in chosen:
            own = dict(get_heuristics_config(layer.humming_config, shape_m=tokens))
            chosen[tokens] = json.dumps(own | ({"use_pdl": True} if overlap else {}))
        return chosen[tokens]

    return make


def _vllm_type(weight):
    from vllm.scalar_type import scalar_types

    return {4: scalar_types.uint4b8, 8: scalar_types.uint8b128}.get(weight.scheme.bits)


def marlin(weight):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    if (kind := _vllm_type(weight)) is None:
        return None
    rows, columns = weight.shape
    codes = ops.gptq_marlin_repack(
        as_words(weight.codes, torch.int32).T.contiguous(), columns, rows, weight.scheme.bits
    )
    scales = marlin_utils.marlin_permute_scales(weight.scales.T.contiguous(), columns, rows, weight.scheme.group_size)
    no_zeros = torch.empty(0, dtype=torch.int32, device="cuda")
    workspace = marlin_utils.marlin_make_workspace_new(weight.device)

    def run(codes, scales, x):
        return marlin_utils.apply_gptq_marlin_linear(x, codes, scales, no_zeros, workspace, kind, rows, columns)

    return lambda: partial(run, codes.clone(), scales.clone())


def machete(weight):
    from vllm import _custom_ops as ops

    if (kind := _vllm_type(weight)) is None or torch.cuda.get_device_capability() != (9, 0):
        return None

    def make():
        words = as_words(weight.codes, torch.int32).T
        codes = ops.machete_prepack_B(words, a_type=DTYPE, b_type=kind, group_scales_type=DTYPE)
        scales, group_size = weight.scales.T.contiguous(), weight.scheme.group_size
        return lambda x: ops.machete_mm(a=x, b_q=codes, b_type=kind, b_group_scales=scales, b_group_size=group_size)

    return make


def cutlass_w4a8(weight):
    """It takes signed codes, and group scales in FP8 under a scale a row."""
    from vllm import _custom_ops as ops

    if torch.cuda.get_device_capability() != (9, 0):
        return None
    words = as_words(weight.codes ^ 0x88, torch.int32)
    row_scales = weight.scales.float().abs().amax(1) / 56  # a code of -8 then reaches FP8's limit
    group_scales = (weight.scales / row_scales[:, None]).to(FP8).T.contiguous()

    def run(codes, scales, x):
        tokens, token_scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
        return ops.cutlass_w4a8_mm(tokens, codes, scales, weight.scheme.group_size, row_scales, token_scales)

    return lambda: partial(
        run, ops.cutlass_encode_and_reorder_int4b(words.clone().T), ops.cutlass_pack_scale_fp8(group_scales)
    )


def cutlass_w8a8(weight):
    from vllm import _custom_ops as ops

    def run(codes, scales, x):
        tokens, token_scales, _ = ops.scaled_int8_quant(x)
        return ops.cutlass_scaled_mm(tokens, codes.T, token_scales, scales, DTYPE)

    if weight.scheme.bits != 8:
        return None
    return lambda: partial(run, (weight.codes ^ 0x80).view(torch.int8), weight.scales.float())


def _fp8_peer(weight, multiply):
    """`multiply(x, codes, scales, limit)` quantizes `x` too."""
    limit = torch.tensor([weight.scheme.activation_limit], device="cuda")
    return lambda: partial(multiply, codes=weight.codes.view(FP8).clone(), scales=weight.scales.clone(), limit=limit)


def _by_cutlass(x, codes, scales, limit):
    from vllm import _custom_ops as ops

    tokens, token_scales = ops.scaled_fp8_quant(x, scale_ub=limit, use_per_token_if_dynamic=True)
    return ops.cutlass_scaled_mm(tokens, codes.T, token_scales, scales, DTYPE)


def _by_torch(x, codes, scales, limit):
    from vllm import _custom_ops as ops

    tokens, token_scales = ops.scaled_fp8_quant(x, scale_ub=limit, use_per_token_if_dynamic=True)
    return torch._scaled_mm(tokens, codes.T, token_scales, scales.T, out_dtype=DTYPE, use_fast_accum=True)


def _by_fbgemm(x, codes, scales, limit):
    import fbgemm_gpu.experimental.gen_ai  # noqa: F401 (registers the ops)

    tokens, token_scales = torch.ops.fbgemm.quantize_fp8_per_row(x, None, limit)
    return torch.ops.fbgemm.f8f8bf16_rowwise(tokens, codes, token_scales, scales, use_fast_accum=True)


def if_it_runs(weight, backend, contender):
    """Return what a stock contender makes of the weight, or None if this machine cannot run it."""
    try:
        if make := contender(weight):
            make()(torch.zeros(64, weight.in_features, dtype=DTYPE, device=weight.device))
    except Exception as error:
        print(f"Stock {backend} cannot run {weight} here: {error!r:.300}")
        return None
    return make


def stock(weight, backend):
    return if_it_runs(weight, backend, partial(stock_linear, backend=backend))


def ours_always_quantizing(weight):
    with patch.dict(os.environ, QUANTPLUG_FP8_ACTIVATIONS="always"):
        return ours(weight, activations="fp8")


def ours_batch_invariant(weight):
    with patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        return ours(weight)


# The kernels that "speed over the best peer" counts.
PEERS = {
    **({"humming": humming, "humming, PDL": partial(humming, overlap=True)} if find_spec("humming") else {}),
    **({"machete": machete} if find_spec("vllm") else {}),
    **({"marlin": partial(if_it_runs, backend="marlin", contender=marlin)} if find_spec("vllm") else {}),
    **({"BitBLAS": bitblas} if find_spec("bitblas") else {}),
}
W4A8_PEERS = {
    **({"humming W4A8": partial(humming, activations="float8e4m3")} if find_spec("humming") else {}),
    **({"CUTLASS W4A8": cutlass_w4a8} if find_spec("vllm") else {}),
}
INT8_PEERS = {"vLLM's CUTLASS": cutlass_w8a8} if find_spec("vllm") else {}
FLOAT_PEERS = {
    recipe: {f"stock {backend}": partial(stock, backend=backend) for backend in backends if find_spec("vllm")}
    for recipe, backends in {
        "nvfp4": ("humming", "marlin"),
        "mxfp4": ("humming", "marlin"),
        "fp8-block": ("deep_gemm", "cutlass", "triton", "humming", "marlin"),
    }.items()
}
FP8_PEERS = {
    name: partial(_fp8_peer, multiply=multiply)
    for name, multiply, package in (
        ("vLLM's CUTLASS", _by_cutlass, "vllm"),
        ("torch._scaled_mm", _by_torch, "vllm"),
        ("FBGEMM", _by_fbgemm, "fbgemm_gpu"),
    )
    if find_spec(package)
}
