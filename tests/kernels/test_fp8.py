"""FBGEMM FP8: the format against transformers' bytes, and the arithmetic on every kernel."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import CheckpointError, OptionError, QuantLinear, Scheme, decode, decode_experts, encode, quantize
from quantplug.kernels import KERNELS, Spec
from tests.support import DEVICE, MAIN_KERNELS, TOLERANCE, assert_right, read_fixture, relative_error

FP8 = torch.float8_e4m3fn
HALVES = [torch.float16, torch.bfloat16]
# `check` rounds its reference's input to FP8 too, so this bounds only the error of the sums and of the 16-bit result.
# FP8 tensor cores keep fewer bits in their sums than float32 has, and that error grows with the columns, of which these
# tests have up to 17,000. NVIDIA does not specify how many bits they keep, so the bound is empirical. It is well below
# the 2.6e-2 that quantizing the input costs, so a kernel that quantizes wrongly, or not at all, still fails.
FP8_SUMS_TOLERANCE = 7e-3
BATCHES = (1, 5, 16, 17, 40, 128, 129, 700)
kernels = pytest.mark.parametrize("kernel", MAIN_KERNELS)


def fp8_weight(rows, columns, limit=1200.0):
    dense = torch.randn(rows, columns, device=DEVICE) * torch.rand(rows, 1, device=DEVICE) / columns**0.5
    return quantize(dense, Scheme.of_fp8(limit))


# Every magnitude of E4M3, from its definition, in the order of the codes.
E4M3 = [2.0 ** (exponent - 7) * (1 + m / 8) if exponent else m / 2**9 for exponent in range(16) for m in range(8)][:-1]


def on_the_fp8_grid(x, limit, nudge=1.0):
    """Round each value to the nearest point of an E4M3 grid that ends at the token's peak, or at the limit."""
    x = x.double()
    points = torch.tensor(E4M3, dtype=torch.float64, device=x.device)
    step = x.abs().amax(1, keepdim=True).clamp(max=limit or torch.inf) / E4M3[-1]
    nearest = torch.bucketize((x.abs() / step * nudge).nan_to_num().contiguous(), (points[1:] + points[:-1]) / 2)
    return points[nearest] * step * x.sign()


def check(layer, x, weight, bias=None):
    quantizes = Spec.parse(layer.parts[0].spec).quantizes(len(x))
    limit = weight.scheme.activation_limit
    if quantizes:  # a value midway between two points may go to either
        x.masked_fill_(on_the_fp8_grid(x, limit, 1 - 1e-6) != on_the_fp8_grid(x, limit, 1 + 1e-6), 0)
    seen = on_the_fp8_grid(x, limit) if quantizes else x.double()
    expected = seen @ weight.dequantize(torch.float32).double().T + (0 if bias is None else bias)
    y = layer(x)
    # The torch kernel adds in float32, so it gains no error but the rounding of its result.
    uses_fp8_tensor_cores = quantizes and layer.kernels != ["torch"]
    bound = FP8_SUMS_TOLERANCE if uses_fp8_tensor_cores else TOLERANCE[x.dtype]
    assert y.dtype == x.dtype and relative_error(y, expected) <= bound, len(x)


def test_the_grid_on_values_worked_out_by_hand():
    x = torch.tensor([[448, -16.9, 19.1, 25.1, 0.003, 0], [2000, 1100, -99, 0, 0, 0]])
    assert on_the_fp8_grid(x, 896).tolist() == [[448, -16, 20, 26, 2 / 512, 0], [896, 896, -96, 0, 0, 0]]


@pytest.mark.parametrize("name", ["linear", "linear_bias_extreme_rows"])
def test_fixture_decodes_and_encodes(name):
    tensors, config, module, expected = read_fixture(f"fbgemm_fp8/{name}")
    weight = decode(tensors, config, module)
    assert torch.equal(weight.dequantize(), expected) and weight.scheme == Scheme.of_fp8(1200)
    encoded, written = encode(weight, "fbgemm_fp8")
    assert written == config
    assert all(torch.equal(tensor.float(), tensors[key].float()) for key, tensor in encoded.items())


def test_fused_experts_decode():
    tensors, config, _, _ = read_fixture("fbgemm_fp8/llama4_experts")
    for name, experts in decode_experts(tensors, config).items():
        expected = tensors[f"expected_{name.removesuffix('_proj')}_weight"]
        assert torch.equal(torch.stack([expert.dequantize() for expert in experts]), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"weight_scale": None}, "'weight_scale' is missing"),
        ({"weight": torch.zeros(4, 4)}, "beside a scale"),
        ({"weight_scale": torch.ones(3, 1)}, "contradicts"),
        ({"weight_scale": torch.full((4, 1), torch.inf)}, "NaN or infinite"),
        ({"weight": torch.full((4, 4), torch.nan).to(FP8)}, "NaN or infinite values"),
        ({"activation_scale_ub": 0}, "positive number"),
        ({"activation_scale_ub": "high"}, "positive number"),
        ({"modules_to_not_convert": "lm_head"}, "list of names"),
    ],
)
def test_damage_is_named(changes, cause):
    tensors, config = encode(quantize(torch.ones(4, 4), "fp8"), "fbgemm_fp8")
    tensors = {name: tensor for name, tensor in (tensors | changes).items() if torch.is_tensor(tensor)}
    with pytest.raises(CheckpointError, match=cause):
        decode(tensors, config | {key: value for key, value in changes.items() if not key.startswith("weight")})


@pytest.mark.parametrize(("limit", "read"), [(None, 1200), ("30", 30), (30.5, 30.5)])
def test_config_as_people_save_it(limit, read):
    tensors, _ = encode(quantize(torch.ones(4, 4), "fp8"), "fbgemm_fp8")
    config = {"quant_method": "FBGEMM_FP8", "activation_scale_ub": limit, "modules_to_not_convert": None}
    assert decode(tensors, config).scheme.activation_limit == read


@pytest.mark.parametrize("format", ["gptq", "bitblas", "hqq"])
def test_codes_never_cross_formats(format):
    with pytest.raises(CheckpointError, match="files cannot hold fp8, but only plain integer codes"):
        encode(quantize(torch.ones(16, 16), "fp8"), format)
    with pytest.raises(CheckpointError, match="cannot hold int8-sym"):
        encode(quantize(torch.ones(16, 16), "int8-sym"), "fbgemm_fp8")


@given(st.integers(1, 40), st.integers(2, 300))
def test_slicing_and_packing_lose_nothing(rows, columns):
    whole = quantize(torch.randn(rows, columns), "fp8-weight-only")
    weight = whole.slice_columns(columns // 3, columns)
    restored = KERNELS["cuda"].restore(KERNELS["cuda"].pack(weight, torch.float16))
    assert torch.equal(restored.dequantize(), whole.dequantize()[:, columns // 3 :])
    assert decode(*encode(restored, "fbgemm_fp8")).scheme == whole.scheme


def test_packed_rows_hold_a_lanes_codes_in_one_word():
    weight = replace(fp8_weight(1, 16).to("cpu"), codes=torch.arange(16, dtype=torch.uint8)[None])
    stored = KERNELS["cuda"].pack(weight, torch.float16).tensors["qweight"]
    assert stored[:16].tolist() == [2 * t + offset for t in range(4) for offset in (0, 1, 8, 9)]


def test_unknown_setting(monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "yes")
    with pytest.raises(OptionError, match="auto or always"):
        QuantLinear.from_weight(fp8_weight(8, 64), dtype=torch.float16)


@kernels
@pytest.mark.parametrize("dtype", HALVES)
def test_every_code_is_exact(kernel, dtype):
    codes = torch.arange(256, device=DEVICE).masked_fill(torch.arange(256, device=DEVICE) % 128 == 127, 0).byte()
    weight = replace(fp8_weight(16, 256, None), codes=codes.repeat(16, 1), scales=torch.ones(16, 1, device=DEVICE))
    layer = QuantLinear.from_weight(weight, dtype=dtype, kernel=kernel)
    x = torch.eye(256, dtype=dtype, device=DEVICE)
    for tokens in (8, 256):
        assert torch.equal(torch.cat([layer(part) for part in x.split(tokens)]).T, weight.dequantize(dtype))


@kernels
@pytest.mark.parametrize("setting", ["auto", "always", "weight-only"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((528, 1152), torch.bfloat16),
        ((264, 1100), torch.float16),
        ((7, 30), torch.bfloat16),
        ((40, 17000), torch.float16),
    ],
)
def test_odd_shapes_on_both_sides_of_the_threshold(kernel, setting, shape, dtype, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always" if setting == "always" else "auto")
    weight = fp8_weight(*shape, None if setting == "weight-only" else 1200)
    bias = torch.randn(shape[0]).to(DEVICE, dtype)
    layer = QuantLinear.from_weight(weight, bias, dtype, kernel=kernel)
    assert Spec.parse(layer.parts[0].spec).quantizes(1) == (setting == "always")
    for tokens in BATCHES[:2] if kernel == "torch" else BATCHES:
        check(layer, torch.randn(tokens, shape[1] + 3, dtype=dtype, device=DEVICE)[:, 3:], weight, bias)


@kernels
@pytest.mark.parametrize("dtype", HALVES)
def test_rows_of_zeros_give_exactly_the_bias(kernel, dtype):
    dense = torch.randn(32, 256, device=DEVICE)
    bias = torch.randn(32, dtype=dtype, device=DEVICE)
    dense[3] = 0
    layer = QuantLinear.from_weight(quantize(dense, "fp8"), bias, dtype, kernel=kernel)
    for tokens in (2, 40, 300):
        x = torch.randn(tokens, 256, dtype=dtype, device=DEVICE)
        x[1] = 0
        assert torch.equal(layer(x)[1], bias) and (layer(x)[:, 3] == bias[3]).all()


@kernels
def test_activation_past_the_limit_saturates(kernel, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    weight = fp8_weight(32, 256, limit=10)
    x = torch.randn(3, 256, dtype=torch.bfloat16, device=DEVICE)
    layer = QuantLinear.from_weight(weight, dtype=x.dtype, kernel=kernel)
    x[0, 5] = 1e30
    check(layer, x, weight)
    assert torch.equal(layer(x), layer(x.clamp(max=10)))


@kernels
def test_extreme_rows_keep_their_precision(kernel):
    tensors, config, _, _ = read_fixture("fbgemm_fp8/linear_bias_extreme_rows")
    weight = decode(tensors, config).to(DEVICE)
    layer = QuantLinear.from_weight(weight, dtype=torch.bfloat16, kernel=kernel)
    for tokens in (8, 16):
        x = torch.randn(tokens, weight.in_features, dtype=torch.bfloat16, device=DEVICE)
        y = layer(x)
        for row in range(weight.out_features):
            assert_right(y[:, row : row + 1], x, weight.slice_rows(row, row + 1))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096), (6144, 4096)])
def test_tiles_of_short_layers_at_one_token(shape):
    weight = fp8_weight(*shape)
    x = torch.randn(1, shape[1], dtype=torch.bfloat16, device="cuda")
    check(QuantLinear.from_weight(weight, dtype=torch.bfloat16), x, weight)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 14336), (1000, 28672), (128, 128)])
def test_library_takes_every_batch_size_in_a_graph(shape, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    weight = fp8_weight(*shape)
    layer = QuantLinear.from_weight(weight, dtype=torch.bfloat16, kernel="cuda")
    x = torch.randn(600, shape[1], dtype=torch.bfloat16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [layer(x[:tokens]) for tokens in range(1, 600, 3)]
    check(layer, x, weight)  # it changes x
    graph.replay()
    assert all(relative_error(y, layer(x)[: len(y)]) <= 1e-2 for y in results)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_agrees_with_fbgemm_itself(tokens, monkeypatch, record_property):
    pytest.importorskip("fbgemm_gpu.experimental.gen_ai", reason="needs the fbgemm extra")
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    weight = fp8_weight(4096, 4096, limit=3)
    x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device="cuda")
    codes, scales = torch.ops.fbgemm.quantize_fp8_per_row(x, None, torch.tensor([3.0], device="cuda"))
    theirs = torch.ops.fbgemm.f8f8bf16_rowwise(
        codes, weight.codes.view(FP8), scales, weight.scales, use_fast_accum=True
    )
    error = relative_error(QuantLinear.from_weight(weight, dtype=x.dtype, kernel="cuda")(x), theirs)
    record_property("relative difference", error)
    assert error <= 1e-2  # quantizing the activations at all makes 3e-2


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["writes bfloat16", "refuses"])
def test_faulty_library_gemm_leaves_our_weight_only_kernel(fault, monkeypatch, caplog):
    def faulty(*arguments, out_dtype, sound=torch._scaled_mm, **options):
        if fault == "refuses":
            raise RuntimeError("no such GEMM")
        return sound(*arguments, out_dtype=torch.bfloat16, **options).view(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", faulty)
    weight = fp8_weight(128, 256)
    x = torch.randn(700, 256, dtype=torch.float16, device="cuda")
    layer = QuantLinear.from_weight(weight, dtype=x.dtype)
    assert layer.kernels[0] in ("cuda", "cuda_hopper") and "keeps 16-bit activations" in caplog.text
    assert_right(layer(x), x, weight)
