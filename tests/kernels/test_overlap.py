"""Our launches may start before the kernel ahead of them has ended, so they must wait before they read its result."""

import pytest
import torch

from quantplug import kernels, quantize
from quantplug.kernels.cuda.gemm.top_experts import top_experts
from tests.support import DEVICE, relative_error

triton = pytest.importorskip("triton")
tl = triton.language
WIDTH = 1024


@triton.jit
def late_copy(source, destination, WIDTH: tl.constexpr):
    """Let the next kernel start at once, and write a row a millisecond later, as FlashInfer's all-reduce may."""
    tl.extra.cuda.gdc_launch_dependents()
    zero = tl.inline_asm_elementwise("nanosleep.u32 1000000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH) + zero
    tl.store(destination + places, tl.load(source + places))


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0), reason="no overlap before Hopper")
@pytest.mark.parametrize("recipe", ["int4-g128", "int4-g128-sym-a8"])
@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_after_a_foreign_kernel_that_signals_early(recipe, tokens):
    prepared = kernels.prepare(quantize(torch.randn(512, WIDTH, device="cuda") / 32, recipe), torch.bfloat16)
    layer = list(prepared.tensors.values()), None, prepared.spec.serialize()
    source, residual = torch.randn(2, tokens, WIDTH, device="cuda").bfloat16()
    norm_weight = torch.ones(WIDTH, device="cuda").bfloat16()
    for call in (
        lambda x: torch.ops.quantplug.matmul(x, *layer),
        lambda x: torch.ops.quantplug.norm_matmul(x, residual, norm_weight, 1e-5, 0.0, *layer)[0],
        lambda x: top_experts(x, None, 8, True)[0],
    ):
        expected = call(source)
        for _ in range(3):
            x = torch.full_like(source, torch.nan)
            late_copy[(tokens,)](source, x, WIDTH)
            assert relative_error(call(x), expected) == 0
