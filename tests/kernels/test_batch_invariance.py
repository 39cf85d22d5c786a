"""Under vLLM's switch, a row of `x` gives the same bits in any batch."""

import pytest
import torch

from quantplug import QuantExperts, QuantLinear, quantize
from quantplug.kernels.base import TOLERANCE_8BIT
from quantplug.kernels.cuda.gemm import linear as launch
from tests.checkpoints import with_act_order
from tests.kernels.test_moe import inputs, make_experts
from tests.support import TOLERANCE, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("kernel", [None, "cuda"])]


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(launch, "BATCH_BOUNDS", (1, 8, 64, 1024))


def assert_invariant(function, *arguments):
    whole = function(*arguments)
    for tokens in (1, 7, 64):
        assert torch.equal(function(*(each[-tokens:] for each in arguments)), whole[-tokens:]), tokens


@pytest.mark.parametrize(
    ("recipe", "rows"),
    [("int4-g128", 4096), ("int4-g128-sym-a8", 1024), ("fp8", 1024), ("fp8", 100), ("act-order", 512)],
)
def test_linear_layers(kernel, recipe, rows):
    dense, x = (torch.randn(count, 4096, dtype=torch.bfloat16, device="cuda") for count in (rows, 1000))
    weight = with_act_order(dense.cpu(), "int3-g32").to("cuda") if recipe == "act-order" else quantize(dense, recipe)
    layer = QuantLinear.from_weight(weight, dtype=x.dtype, kernel=kernel)
    limit = TOLERANCE_8BIT if weight.scheme.activations else TOLERANCE[x.dtype]
    assert relative_error(layer(x), x.float() @ weight.dequantize(torch.float32).T) <= limit
    assert_invariant(layer, x)
    own = layer.parts[0].tensors(layer), None, layer.parts[0].spec
    assert_invariant(lambda x: torch.ops.quantplug.norm_matmul(x, x.sin(), dense[0], 1e-5, 0, *own)[0], x)


def test_experts(kernel):
    layer = QuantExperts(*make_experts("symmetric", 8, 1024, 512), torch.bfloat16, kernel)
    assert_invariant(layer, *inputs(1000, 1024, 8))
