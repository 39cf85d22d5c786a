"""Checks and times one 4-bit expert layer of Qwen3-30B-A3B's shape, beside vLLM's Marlin MoE.

    python benchmarks/experts.py

A figure covers all that follows the router: sorting, both GEMMs, the activation and the weighted sum.
On Hopper, the driver first spends about three minutes compiling Marlin.
"""

import copy
from functools import partial

import torch
from contenders import DTYPE
from gemm import random_dense, symmetric_weight, take_turns
from report import markdown

from quantplug import QuantExperts
from quantplug.packing import as_words
from quantplug.tools.timing import Replay

EXPERTS, ROUTED, HIDDEN, INNER = 128, 8, 2048, 768
BATCHES = (1, 4, 16, 64, 256, 1024, 4096)
COPIES, ROUTES = 4, 24  # so that no call finds its weights in the L2
TOLERANCE = 1e-2


def ours(gate_up, down):
    layer = QuantExperts.from_weights(gate_up, down, DTYPE)
    return [copy.deepcopy(layer) for _ in range(COPIES)]


def marlin(gate_up, down):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    def repack(experts):
        sizes = dict(zip(("size_n", "size_k"), experts[0].shape, strict=True))
        words = torch.stack([as_words(expert.codes, torch.int32).T for expert in experts])
        codes = ops.gptq_marlin_moe_repack(words, num_bits=4, **sizes)
        scales = torch.stack([expert.scales.T for expert in experts])
        return codes, marlin_utils.marlin_moe_permute_scales(scales, group_size=128, **sizes)

    tensors, workspace = (*repack(gate_up), *repack(down)), marlin_utils.marlin_make_workspace_new(down[0].device, 4)

    def run(w1, w1_scale, w2, w2_scale, x, ids, weights):
        kind = scalar_types.uint4b8.id
        return fused_marlin_moe(x, w1, w2, None, None, w1_scale, w2_scale, weights, ids, kind, workspace=workspace)

    return [partial(run, *(tensor.clone() for tensor in tensors)) for _ in range(COPIES)]


def routed_inputs(tokens):
    weights, ids = torch.randn(tokens, EXPERTS, device="cuda").topk(ROUTED)
    return torch.randn(tokens, HIDDEN, dtype=DTYPE, device="cuda"), ids.int(), weights.softmax(-1)


def reference(gate_up, down, x, ids, weights):
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens].float() @ gate_up[expert].dequantize(torch.float32).T).chunk(2, 1)
        output = torch.nn.functional.silu(gate) * up @ down[expert].dequantize(torch.float32).T
        y[tokens] += output * weights[tokens, slots, None]
    return y


def make_weights():
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    return [[symmetric_weight(random_dense(shape), 4) for _ in range(EXPERTS)] for shape in shapes]


def checked_replay(name, layers, weights, routes):
    expected = reference(*weights, *routes[0])
    if not (error := (layers[-1](*routes[0]) - expected).norm() / expected.norm()) <= TOLERANCE:
        raise SystemExit(f"{name} is wrong by {error:.2g} at {len(expected)} tokens")
    return Replay([partial(layers[i % COPIES], *route) for i, route in enumerate(routes)], len(expected))


def main():
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    torch.manual_seed(0)
    weights, times = make_weights(), []
    field = {"quantplug": ours(*weights), "Marlin MoE": marlin(*weights)}
    for tokens in BATCHES:
        routes = [routed_inputs(tokens) for _ in range(ROUTES)]
        replays = {name: checked_replay(name, layers, weights, routes) for name, layers in field.items()}
        times.append(take_turns(replays, repeats=3))
    rows = [[name, *(f"{us[name]:.1f}" for us in times)] for name in field]
    rows.append(["**speed over Marlin**", *(f"**{us['Marlin MoE'] / us['quantplug']:.2f}**" for us in times)])
    print(f"{torch.cuda.get_device_name()}. Microseconds a layer.\n\n{markdown(['Tokens', *BATCHES], rows)}")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
