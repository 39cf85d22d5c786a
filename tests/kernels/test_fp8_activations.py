"""FP8 activations on low-bit weights, and the norm or gate that a GEMM takes before it."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from quantplug import OptionError, QuantExperts, QuantLinear, kernels, quantize
from quantplug.kernels import Spec
from quantplug.kernels.cuda.gemm import linear as launch
from quantplug.kernels.cuda.gemm.layout import row_scales_for_8bit
from quantplug.kernels.cuda.gemm.prologue import InputQuantization, run_prologue
from quantplug.kernels.cuda.gemm.tile_choice import tiles_to_try
from quantplug.kernels.cuda.runtime.device import gpu_of
from quantplug.kernels.prologues import Gate, Norm
from quantplug.packing import round_up
from tests.kernels.test_fp8 import HALVES, check, fp8_weight, on_the_fp8_grid
from tests.kernels.test_moe import inputs, make_experts, reference
from tests.support import DEVICE, MAIN_KERNELS, TOLERANCE, assert_right, make_weight, relative_error

each_kernel = pytest.mark.parametrize("kernel", MAIN_KERNELS)
KINDS = {
    "symmetric": {"zero": "symmetric"},
    "3 bits, groups of 32": {"bits": 3, "group": 32},
    "2 bits, groups of 16": {"bits": 2, "group": 16},
    "1 bit, one scale a row": {"bits": 1, "group": None},
    "act-order": {"group": 64, "shuffled": True},
}


@pytest.fixture(autouse=True)
def few_tiles(monkeypatch):
    monkeypatch.setattr(launch, "BATCH_BOUNDS", (1, 16, 128, 384))


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")


def exact_in_fp8(weight):
    """Return a weight that rounding to E4M3 leaves exact: a row's scales differ only in sign and by powers of two."""
    factors = torch.tensor([1, -1, 0.5, -0.25], device=DEVICE)[torch.randint(4, weight.scales.shape)]
    return replace(weight, scales=(weight.scales[:, :1] * factors).to(weight.scales.dtype)).with_activations("fp8")


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def test_nothing_is_quantized_unless_asked(always):
    weight = make_weight(16, 128, device=DEVICE)
    x = randn(300, 128, dtype=torch.float16)
    assert_right(QuantLinear.from_weight(weight)(x), x, weight)
    assert relative_error(QuantLinear.from_weight(weight, activations="fp8")(x), x @ weight.dequantize().T) > 0.02
    assert str(quantize(torch.ones(4, 128), "int4-g128-sym-a8").scheme) == "int4-g128-sym-a8"
    with pytest.raises(OptionError, match="the only value is 'fp8'"):
        QuantLinear.from_weight(weight, activations="int8")


@pytest.mark.parametrize("zero", ["symmetric", "integer", "float"])
def test_row_scales_fill_the_range_of_e4m3(zero):
    weight = make_weight(20, 256, 4, 32, zero)
    weight.scales[0] = 0
    weight.scales[1] = -weight.scales[1]
    scales = row_scales_for_8bit([weight])
    peaks = (weight.dequantize(torch.float32) / scales[:20, None]).abs().amax(1)
    assert len(scales) == 32 and peaks[0] == 0 and ((peaks[1:] > 150) & (peaks[1:] <= 448)).all()


@each_kernel
@pytest.mark.parametrize("kind", KINDS)
def test_odd_shapes_of_every_kind(kernel, kind, always):
    dtype = HALVES[len(kind) % 2]
    for shape in ((264, 1100), (7, 130)):
        weight = exact_in_fp8(make_weight(*shape, dtype=dtype, device=DEVICE, **KINDS[kind]))
        bias = randn(shape[0])
        layer = QuantLinear.from_weight(weight, bias, dtype, kernel=kernel)
        for tokens in (1, 13, 100, 701):
            check(layer, randn(tokens, shape[1] + 3, dtype=dtype)[:, 3:], weight, bias.to(dtype))


@each_kernel
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("zero", ["symmetric", "integer", "float"])
def test_rounding_any_weights_costs_no_more_than_rounding_x(kernel, zero, dtype, always):
    weight = make_weight(256, 1024, 4, 64, zero, dtype=dtype, device=DEVICE)
    x = randn(200, 1024, dtype=dtype)
    y = QuantLinear.from_weight(weight, kernel=kernel, activations="fp8")(x)
    assert relative_error(y, on_the_fp8_grid(x, None) @ weight.dequantize(torch.float32).double().T) <= 0.03


@each_kernel
@pytest.mark.parametrize("dtype", HALVES)
def test_token_of_zeros_and_token_with_one_huge_value(kernel, dtype, always):
    weight = exact_in_fp8(make_weight(64, 512, dtype=dtype, device=DEVICE))
    bias = randn(64, dtype=dtype)
    layer = QuantLinear.from_weight(weight, bias, kernel=kernel)
    x = randn(200, 512, dtype=dtype)
    x[0] = 0
    x[1, 77] = 60_000
    y = layer(x)
    assert y.isfinite().all() and torch.equal(y[0], bias)
    assert relative_error(y[1], x[1].double() @ weight.dequantize(torch.float32).double().T + bias) <= 7e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "quantizes"), [(4, True), (5, False)])
def test_only_large_batches_of_few_bits_are_quantized(bits, quantizes):
    weight = make_weight(256, 512, bits, device="cuda")
    layer = QuantLinear.from_weight(weight, activations="fp8")
    x = randn(16, 512, dtype=torch.float16)
    assert Spec.parse(layer.parts[0].spec).quantizes(300) == (
        quantizes and torch.cuda.get_device_capability() >= (8, 9)
    )
    assert_right(layer(x), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [96, 1000])
@pytest.mark.parametrize("code", ["integer", "fp8"])
def test_every_tile_that_tuning_tries(code, tokens, always):
    weight = fp8_weight(1000, 2048) if code == "fp8" else exact_in_fp8(make_weight(1000, 2048, device="cuda"))
    prepared = kernels.prepare(weight, torch.float16)
    x = randn(tokens, 2048, dtype=torch.float16)
    gemm = kernels.KERNELS[prepared.spec.kernel].gemm_for(prepared, tokens)
    tiles = tiles_to_try(gemm.shape, tokens, gemm.gpu)
    gemm.load(tiles)
    expected = on_the_fp8_grid(x, None) @ weight.dequantize(torch.float32).double().T
    for tile in tiles:
        y = gemm.run(tile, x, prepared.tensors, None)
        assert relative_error(y, expected) <= 7e-3, tile
        assert all(torch.equal(y, gemm.run(tile, x, prepared.tensors, None)) for _ in range(20)), tile


@each_kernel
@pytest.mark.parametrize("kind", ["symmetric", "float zero-points", "act-order", "fp8"])
def test_odd_shapes_of_experts(kernel, kind, always):
    projections = [[weight.with_activations("fp8") for weight in each] for each in make_experts(kind)]
    layer = QuantExperts(*projections, torch.bfloat16, kernel)
    for tokens in (2, 150, 700):
        arguments = inputs(tokens, 264, 6)
        arguments[1][0] = 0
        assert 0.02 < relative_error(layer(*arguments), reference(projections, *arguments)) < 0.08


def layer_for(kind, columns, dtype, kernel):
    options = {"dtype": dtype, "device": DEVICE, "shuffled": "act-order" in kind}
    weight = make_weight(72, columns, 4, 64, **options).with_activations("fp8" if "fp8" in kind else None)
    layer = QuantLinear.from_weight(weight, randn(72), kernel=kernel)
    return layer, (layer.parts[0].tensors(layer), layer.bias, layer.parts[0].spec)


def assert_same_layer(y, expected, kind):
    """Assert that two results agree. FP8 gets more room: inputs that differ in 16 bits may round apart in 8."""
    bound = 0.015 if "fp8" in kind else 2 * TOLERANCE[y.dtype]
    assert y.dtype == expected.dtype and relative_error(y, expected) <= bound


each_form = pytest.mark.parametrize("kind", ["plain", "fp8", "act-order", "act-order, fp8"])
each_width = pytest.mark.parametrize(
    ("columns", "dtype"), [(200, HALVES[0]), (4096, HALVES[1]), (9000, HALVES[1]), (130, HALVES[0])]
)


@each_kernel
@each_form
@each_width
def test_odd_shapes_after_a_norm(kernel, kind, columns, dtype, always):
    layer, arguments = layer_for(kind, columns, dtype, kernel)
    for tokens, adds, offset in ((1, True, 0.0), (5, False, 1.0), (150, True, 1.0)):
        x = randn(tokens, columns, dtype=dtype)
        residual = randn(tokens, 2 * columns, dtype=dtype)[:, columns:]
        weight = randn(columns, dtype=dtype)
        y, sums = torch.ops.quantplug.norm_matmul(x, residual if adds else None, weight, 0.1, offset, *arguments)
        total = x.double() + residual * adds
        normed = total / (total.square().mean(1, keepdim=True) + 0.1).sqrt() * (weight.double() + offset)
        assert_same_layer(y, layer(normed.to(dtype)), kind)
        assert torch.equal(sums, x + residual) if adds else not sums.numel()


@each_kernel
@each_form
@each_width
def test_odd_shapes_after_a_gate(kernel, kind, columns, dtype, always):
    layer, arguments = layer_for(kind, columns, dtype, kernel)
    exact = {"silu": functional.silu, "gelu": functional.gelu, "gelu_tanh": torch.nn.GELU("tanh")}
    for tokens, (name, activation) in zip((1, 150, 5), exact.items(), strict=True):
        gate, up = (3 * randn(tokens, 2 * columns, dtype=dtype)).chunk(2, 1)
        gate[0, :2] = torch.tensor([-200, 200])
        y = torch.ops.quantplug.gated_matmul(gate, up, name, *arguments)
        assert_same_layer(y, layer((activation(gate.double()) * up).to(dtype)), kind)


@pytest.mark.gpu
@pytest.mark.parametrize(("columns", "activation"), [(17408, "silu"), (21504, "gelu_tanh"), (24584, "silu")])
def test_odd_shapes_of_wide_gates_on_many_tokens(columns, activation):
    """Their threads hold five, six and four vectors. A token alone takes other blocks, and must get the same bits."""
    gate, up = (3 * randn(300, 2 * columns, dtype=torch.bfloat16)).chunk(2, 1)
    quantization = InputQuantization(round_up(columns, 128), None, False)
    gpu = gpu_of(gate.device)
    result = torch.empty_like(gate, memory_format=torch.contiguous_format)
    codes, scales = run_prologue(gate, Gate(up, activation), None, quantization, gpu, step_out=result)
    assert relative_error(result, Gate(up, activation)(gate)) <= TOLERANCE[torch.bfloat16]
    last_codes, last_scale = run_prologue(gate[-1:], Gate(up[-1:], activation), None, quantization, gpu)
    assert torch.equal(codes[-1:], last_codes) and torch.equal(scales[-1:], last_scale)


@each_kernel
@each_form
@each_width
@torch.inference_mode()
def test_odd_shapes_of_a_step_ahead_of_its_matmul(kernel, kind, columns, dtype, always):
    layer, (tensors, bias, spec) = layer_for(kind, columns, dtype, kernel)
    for tokens in (1, 5, 150):
        x, up = randn(tokens, 2 * columns, dtype=dtype).chunk(2, 1)
        weight = randn(columns, dtype=dtype)
        residual = up.clone(memory_format=torch.contiguous_format)
        steps = {Gate(up, "silu"): Gate(up, "silu"), Norm(weight, 0.1, 1, residual, residual): Norm(weight, 0.1, 1, up)}
        for step, reference_step in steps.items():
            result, pending = kernels.run_step(step, x, tensors, spec)
            assert relative_error(result, reference_step(x)) <= TOLERANCE[dtype]
            if pending:
                assert result._version >= 0 and torch.equal(pending(bias), layer(result))
            elif kernel.startswith("cuda") and torch.cuda.get_device_capability() >= (9, 0):
                assert "fp8" not in kind
        assert torch.equal(residual, x + up)
