"""Each CUDA kernel against `dequantize()`. On a Hopper GPU, `cuda` runs the paths that other GPUs take."""

import math
import threading
from dataclasses import replace

import pytest
import torch

from quantplug import QuantLinear, kernels, quantize
from quantplug.kernels.cuda.gemm import linear as launch
from quantplug.kernels.cuda.gemm.columns import GRANULE_WIDTHS, plan_columns
from quantplug.kernels.cuda.gemm.tile_choice import BATCH_BOUNDS, tiles_to_try
from quantplug.kernels.cuda.gemm.tiles import BatchMmaTile
from tests.support import assert_right, grouped_down_columns, make_weight

pytestmark = pytest.mark.gpu

HALVES = [torch.float16, torch.bfloat16]
ONE_BATCH_A_PATH = (1, 5, 16, 29, 100, 300)
AROUND_THRESHOLDS = sorted({bound + offset for bound in BATCH_BOUNDS for offset in (0, 1)})


@pytest.fixture(params=["cuda_hopper", "cuda"])
def kernel(request):
    if request.param == "cuda_hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param


@pytest.fixture
def few_tiles(monkeypatch):
    """Cut down the batch bounds, or tests of many encodings would spend minutes compiling tiles they never run."""
    monkeypatch.setattr(launch, "BATCH_BOUNDS", (1, 8, 16, 32, 128, 384))


def gpu_weight(*arguments, dtype=torch.bfloat16, **options):
    return make_weight(*arguments, dtype=dtype, device="cuda", **options)


def activations(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype, device="cuda")


def check(weight, kernel, batches=ONE_BATCH_A_PATH, dtype=None, biased=False):
    dtype = dtype or weight.scales.dtype
    bias = activations(weight.out_features, dtype=dtype) if biased else None
    layer = QuantLinear.from_weight(weight, bias, dtype, kernel=kernel)
    for tokens in batches:
        x = activations(tokens, weight.in_features, dtype=dtype)
        # Freed at once, so that an output the kernel fails to write is likely to be NaN.
        torch.full((tokens, weight.out_features), torch.nan, dtype=dtype, device="cuda")
        assert_right(layer(x), x, weight, bias)
    return layer


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("zero", ["symmetric", "integer", "float"])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width(kernel, few_tiles, bits, zero, dtype):
    check(gpu_weight(264, 640, bits, 128, zero, dtype=dtype), kernel)


@pytest.mark.parametrize("zero", ["symmetric", "integer"])
@pytest.mark.parametrize("group", [16, 32, 48, 64, 256, None])
def test_every_group_size(kernel, few_tiles, group, zero):
    check(gpu_weight(264, 1536, 4, group, zero), kernel)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shape", [(1000, 1100), (4096, 4096), (6144, 1024), (28672, 512)])
def test_both_sides_of_every_threshold(kernel, shape, dtype):
    """The largest batch comes first, so that the others reuse its memory."""
    check(gpu_weight(*shape, dtype=dtype), kernel, AROUND_THRESHOLDS[::-1], biased=True)


@pytest.mark.parametrize(
    "shape", [(1, 64), (7, 1), (40, 192), (17, 130), (333, 1001), (576, 576), (8, 20000), (1544, 700)]
)
def test_odd_shapes(kernel, few_tiles, shape):
    check(gpu_weight(*shape, 4, 64), kernel, (3, *ONE_BATCH_A_PATH[1:]), biased=True)


@pytest.mark.parametrize(("whole", "columns"), [(300, (0, 300)), (2048, (3, 515))])
def test_odd_shapes_that_gather(kernel, few_tiles, whole, columns):
    check(gpu_weight(40, whole, shuffled=True).slice_columns(*columns), kernel)


@pytest.mark.parametrize("tokens", [4, 16, 48, 96, 192, 1024])
def test_every_tile_that_tuning_may_pick(kernel, tokens):
    weight = gpu_weight(712, 2300)
    bias = activations(712)
    prepared = kernels.prepare(weight, torch.bfloat16, kernel)
    gemm = kernels.KERNELS[kernel].gemm_for(prepared, tokens)
    tiles = tiles_to_try(gemm.shape, tokens, gemm.gpu)
    gemm.load(tiles)
    for tile in tiles:
        x = activations(tokens * 3 // 4, 2300)
        assert_right(gemm.run(tile, x, prepared.tensors, bias), x, weight, bias)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "recipe", ["int3-g16", "int4-g64-hqq", "int8-sym", "nvfp4", "mxfp4", "nf4", "fp8", "fp8-block"]
)
def test_odd_shapes_on_warps_that_share_x(few_tiles, recipe, dtype):
    weight = quantize(activations(203, 1152, dtype=dtype) * 0.02, recipe)
    bias = activations(203, dtype=dtype)
    prepared = kernels.KERNELS["cuda"].pack(weight, dtype)
    torch.cuda.synchronize()
    gemm = kernels.KERNELS["cuda"].gemm_for(prepared, 1)
    tiles = [tile for tile in tiles_to_try(gemm.shape, 96, gemm.gpu) if isinstance(tile, BatchMmaTile)]
    ends = (tiles[0], tiles[-1])
    gemm.load(ends)
    for tile in ends:
        x = activations(71, 1152, dtype=dtype)
        assert_right(gemm.run(tile, x, prepared.tensors, bias), x, weight, bias)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("columns", [(0, 2048), (448, 896), (3, 1030), (512, 1024)])
def test_act_order_and_cut_groups(kernel, few_tiles, columns, shuffled):
    weight = gpu_weight(200, 2048, shuffled=shuffled).slice_columns(*columns)
    layer = check(weight, kernel)
    assert torch.equal(layer.all_weights()[0].dequantize(), weight.dequantize())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("bits", "zero"), [(4, "symmetric"), (3, "integer"), (4, "float")])
def test_act_order_shard_in_granules_of_mixed_widths(kernel, few_tiles, bits, zero, dtype):
    weight = gpu_weight(264, 4096, bits, 128, zero, dtype=dtype, shuffled=True).slice_columns(1024, 2048)
    assert len(set(GRANULE_WIDTHS[plan_columns(weight).granule])) > 1
    check(weight, kernel)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bits", range(1, 9))
def test_odd_shapes_and_groupings_on_the_unpacking_kernel(bits, dtype):
    options = {"dtype": dtype, "device": "cuda"}
    for weight in (
        grouped_down_columns(264, 640, bits, **options),
        grouped_down_columns(77, 4128, bits, zero="integer" if bits % 2 else "symmetric", **options),
        grouped_down_columns(33, 1101, bits, zero="integer", **options),
        make_weight(7, 203, bits, 2, "symmetric", shuffled=True, **options),
    ):
        assert check(weight, None, (1, 13, 300), biased=True).kernels == ["cuda_unpack"]
        table = kernels.prepare(weight, dtype, for_lookups=True)
        ids = torch.tensor([6, 0, 6, 3], device="cuda")
        rows = kernels.lookup(ids, list(table.tensors.values()), table.spec.serialize())
        assert torch.equal(rows, weight.dequantize(dtype)[ids])


@pytest.mark.parametrize("rows", [6000, 12000, 30000])
def test_tall_weights_grouped_down_columns(rows):
    weight = grouped_down_columns(rows, 1120, period=rows // 60, dtype=torch.bfloat16, device="cuda")
    assert "block_rows" in kernels.prepare(weight, torch.bfloat16).tensors
    check(weight, None, (1, 13), biased=True)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("served", HALVES)
def test_scales_stored_in_another_dtype(kernel, few_tiles, stored, served):
    check(gpu_weight(264, 640, zero="float", dtype=stored), kernel, dtype=served)
    check(grouped_down_columns(264, 640, dtype=stored, device="cuda"), None, (5,), dtype=served)


@pytest.mark.parametrize("dtype", HALVES)
def test_negative_zero_and_tiny_scales_and_far_zero_points(kernel, dtype):
    weight = gpu_weight(264, 640, zero="float", dtype=dtype)
    factors = torch.tensor([1, -1, 0, 1e-4, -1], dtype=dtype, device="cuda")
    check(replace(weight, scales=weight.scales * factors), kernel)
    check(replace(weight, zeros=weight.zeros * 300 - 2000), kernel)


@pytest.mark.parametrize("zero", ["symmetric", "integer"])
@pytest.mark.parametrize("scale", [2.0**18, -(2.0**18), 2.0**-80])
def test_the_most_extreme_scales_in_bfloat16(kernel, scale, zero):
    weight = gpu_weight(264, 640, zero=zero)
    check(replace(weight, scales=torch.full_like(weight.scales, scale)), kernel)


@pytest.mark.parametrize("dtype", HALVES)
def test_inputs_of_one_sign_keep_their_precision(kernel, dtype):
    weight = gpu_weight(256, 8192, zero="symmetric", dtype=dtype)
    layer = QuantLinear.from_weight(weight, kernel=kernel)
    for tokens in ONE_BATCH_A_PATH:
        x = activations(tokens, 8192, dtype=dtype) + 20
        assert_right(layer(x), x, weight)


def test_partial_sums_past_the_range_of_float16(kernel):
    weight = gpu_weight(128, 8192, zero="symmetric", dtype=torch.float16)
    ones = replace(weight, codes=torch.full_like(weight.codes, 0x99), scales=torch.ones_like(weight.scales))
    layer = QuantLinear.from_weight(ones, kernel=kernel)
    row = torch.tensor([30, -30], dtype=torch.float16, device="cuda").repeat_interleave(4096)
    for tokens in AROUND_THRESHOLDS:
        assert not layer(row.repeat(tokens, 1)).any()


def test_same_bits_on_every_repeat(kernel):
    layer = QuantLinear.from_weight(gpu_weight(4096, 4096), kernel=kernel)
    for tokens in (*ONE_BATCH_A_PATH, 64, 1024):
        x = activations(tokens, 4096)
        first, *others = [layer(x) for _ in range(100)]
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("shuffled", [False, True])
def test_strided_inputs_with_nan_around_them(kernel, shuffled):
    weight = gpu_weight(264, 200, group=64, shuffled=shuffled)
    layer = QuantLinear.from_weight(weight, kernel=kernel)
    for tokens in ONE_BATCH_A_PATH:
        for columns in (slice(8, 208), slice(3, 203), slice(0, 400, 2)):
            x = torch.full((tokens + 2, 408), torch.nan, dtype=torch.bfloat16, device="cuda")[1:-1, columns]
            x.copy_(activations(tokens, 200))
            assert_right(layer(x), x, weight)
        repeated = activations(1, 200).expand(tokens, 200)
        assert_right(layer(repeated), repeated, weight)
    x = activations(2, 3, 5, 200).transpose(1, 2)
    assert_right(layer(x), x, weight)
    assert layer(activations(0, 200)).shape == (0, 264)


def test_output_past_two_to_the_31(kernel):
    weight = gpu_weight(28672, 128)
    x = activations(75000, 128)
    assert_right(QuantLinear.from_weight(weight, kernel=kernel)(x)[-64:], x[-64:], weight)


def test_weight_that_unpacks_in_several_chunks(kernel):
    for name in (kernel, "cuda_unpack"):
        check(gpu_weight(20008, 4096), name, (1, 300), biased=True)


def test_layer_on_a_device_that_is_not_the_current_one(kernel):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weight = gpu_weight(264, 640).to("cuda:1")
    x = activations(40, 640).to("cuda:1")
    assert_right(QuantLinear.from_weight(weight, kernel=kernel)(x), x, weight)


@pytest.mark.parametrize("shuffled", [False, True])
def test_chained_layers_whose_first_use_is_in_a_graph_capture(kernel, shuffled):
    """Each launch overlaps the one that makes its input, and reuses the memory of the one before that."""
    layer = QuantLinear.from_weight(gpu_weight(2048, 2048, shuffled=shuffled), kernel=kernel)
    activations(64, 64) @ activations(64, 64)  # cuBLAS cannot start inside a capture
    for tokens in ONE_BATCH_A_PATH:
        x = activations(tokens, 2048)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chained = x
            for _ in range(8):
                chained = layer(chained)
        for _ in range(3):
            stepwise = x.copy_(activations(tokens, 2048))
            graph.replay()
            for _ in range(8):
                stepwise = layer(stepwise)
                torch.cuda.synchronize()
            assert torch.equal(chained, stepwise)


def test_new_thread_and_side_stream(kernel):
    weight = gpu_weight(264, 640)
    x = activations(40, 640)
    stream = torch.cuda.Stream()
    results = []
    layer = QuantLinear.from_weight(weight, kernel=kernel)
    stream.wait_stream(torch.cuda.current_stream())

    def run():
        results.append(layer(x))
        with torch.cuda.stream(stream):
            results.append(layer(x * 2) / 2)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    torch.cuda.synchronize()
    assert_right(results[0], x, weight)
    assert torch.equal(*results)


def test_compiled_at_a_large_batch_then_run_at_a_small_one(kernel):
    layer = QuantLinear.from_weight(gpu_weight(264, 640), kernel=kernel)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (8192, 2):
        x = activations(tokens, 640)
        assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("recipe", ["int4-g128", "fp8"])
@pytest.mark.parametrize("shape", [(256,), (1, 1, 256), (2, 9, 256)])
def test_calls_that_skip_the_checks_use_their_own_arguments(recipe, shape):
    weights = [quantize(torch.randn(72, 256, device="cuda").half() / 16, recipe) for _ in range(3)]
    biases = [None, *torch.randn(2, 72, device="cuda").half()]
    layers = [QuantLinear.from_weight(*each, torch.float16) for each in zip(weights, biases, strict=True)]
    for offset in (0, 8, 3, 0):  # 3 is not on 16 bytes
        for layer, weight, bias in zip(layers, weights, biases, strict=True):
            x = torch.randn(offset + math.prod(shape), device="cuda").half()[offset:].view(shape)
            y = layer(x)
            assert y.shape == (*shape[:-1], 72)
            assert_right(y.view(-1, 72), x.view(-1, 256), weight, bias)
    with pytest.raises(TypeError, match="bfloat16"):
        layers[0](x.bfloat16())
