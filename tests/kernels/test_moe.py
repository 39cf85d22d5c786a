"""QuantExperts on every kernel, against a loop over dequantized experts."""

import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import CheckpointError, OptionError, QuantExperts, QuantLinear, kernels, quantize
from quantplug.kernels.activations import gated
from quantplug.kernels.cuda.gemm.layout import shape_of
from quantplug.layers.stacks import apply_stacks
from quantplug.weight import concat_rows
from tests.support import (
    DEVICE,
    MAIN_KERNELS,
    TOLERANCE,
    assert_right,
    float_weight,
    grouped_down_columns,
    make_weight,
    relative_error,
)

on_each_kernel = pytest.mark.parametrize("kernel", MAIN_KERNELS)
KINDS = {
    "symmetric": lambda n, k, **options: make_weight(n, k, 4, 128, "symmetric", **options),
    "3-bit asymmetric": lambda n, k, **options: make_weight(n, k, 3, 32, **options),
    "float zero-points": lambda n, k, **options: make_weight(n, k, 2, 64, "float", **options),
    "per channel": lambda n, k, **options: make_weight(n, k, 8, None, **options),
    "act-order": lambda n, k, **options: make_weight(n, k, 4, 32, shuffled=True, **options),
    "act-order shard": lambda n, k, **options: make_weight(n, 4 * k, shuffled=True, **options).slice_columns(k, 2 * k),
    "fp8": lambda n, k, dtype, device: quantize(torch.randn(n, k, device=device) / k**0.5, "fp8-weight-only"),
    **{
        recipe: lambda n, k, dtype, device, recipe=recipe: float_weight(recipe, n, k, device)
        for recipe in ("nvfp4", "mxfp4", "nf4", "fp8-block-weight-only")
    },
}


def make_experts(kind, count=6, hidden=264, inner=136, dtype=torch.bfloat16):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    make = KINDS.get(kind, kind)
    return [[make(*shape, dtype=dtype, device=DEVICE) for _ in range(count)] for shape in shapes]


def inputs(tokens, hidden, count, slots=2, dtype=torch.bfloat16):
    """Return tokens, ids and routing weights. Some ids name no expert, and some experts get most of the tokens."""
    ids = (torch.rand(tokens, slots, device=DEVICE) ** 2 * (count + 2)).long()
    x = torch.randn(tokens, hidden, dtype=dtype, device=DEVICE)
    return x, ids.masked_fill(ids == count + 1, -1), torch.rand(tokens, slots, device=DEVICE)


def reference(projections, x, ids, weights, activation="silu", biases=None):
    y = 0
    for expert, own in enumerate(zip(*projections, strict=True)):
        gate, up, down = ((w if torch.is_tensor(w) else w.dequantize(torch.float32)).double() for w in own)
        of_gate, of_up, of_down = (*biases[0][expert].chunk(2), biases[1][expert]) if biases else (0, 0, 0)
        hidden = gated(x.double() @ gate.T + of_gate, x.double() @ up.T + of_up, activation)
        y = y + (hidden @ down.T + of_down) * (weights * (ids == expert)).sum(1, keepdim=True)
    return y


def check(layer, projections, x, ids, weights):
    y = layer(x, ids, weights)
    error = relative_error(y, reference(projections, x, ids, weights, layer.activation))
    assert y.dtype == x.dtype and error <= 2 * TOLERANCE[x.dtype], f"{error} at {len(x)} tokens"  # two GEMMs deep


@on_each_kernel
@pytest.mark.parametrize("kind", KINDS)
def test_odd_shapes_of_every_kind(kernel, kind):
    dtype = torch.float16 if len(kind) % 2 else torch.bfloat16
    projections = make_experts(kind, dtype=dtype)
    layer = QuantExperts(*projections, dtype, kernel)
    for tokens in (1, 4, 20, 50, 80, 110, 700):
        check(layer, projections, *inputs(tokens, 264, 6, dtype=dtype))
    for restored, experts in zip(layer.weights(4), projections, strict=True):
        assert torch.equal(restored.dequantize(), experts[4].dequantize())


@on_each_kernel
@pytest.mark.parametrize("activation", kernels.GATES)
def test_many_experts_and_each_activation(kernel, activation):
    projections = make_experts("symmetric", 70, 256, 128)
    fused = [concat_rows(pair) for pair in zip(*projections[:2], strict=True)]
    layer = QuantExperts.from_weights(fused, projections[2], kernel=kernel, activation=activation)
    for tokens in (3, 600):
        x, ids, weights = inputs(tokens, 256, 70, slots=8)
        check(layer, projections, x, ids.int(), weights)
        assert all(
            torch.equal(layer(x, ids, weights), layer(x, ids, weights)) for _ in range(2 if kernel == "torch" else 50)
        )
    assert not layer(x, torch.full_like(ids, -1), weights).any()
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 256)


@on_each_kernel
@pytest.mark.parametrize("kind", ["mxfp4", "act-order"])
def test_odd_shapes_with_biases_and_the_clamped_gate(kernel, kind):
    projections = make_experts(kind)
    layer = QuantExperts(*projections, torch.bfloat16, kernel)
    biases = [4 * torch.randn(6, width, dtype=torch.bfloat16, device=DEVICE) for width in (2 * 136, 264)]
    for tokens in (1, 20, 110, 700):
        arguments = inputs(tokens, 264, 6)
        y = apply_stacks(layer, layer.parts, *arguments, "swigluoai", biases)
        assert relative_error(y, reference(projections, *arguments, "swigluoai", biases)) <= 8e-3


def by_pair_and_sorted(run, kernel):
    """Return a call's result. On a GPU, assert that it needs no sort, and that a sort gives the same bits."""
    with mock.patch("quantplug.kernels.cuda.gemm.moe.Routing", side_effect=AssertionError("the batch was sorted")):
        y = run()
    if kernel != "torch":
        with mock.patch("quantplug.kernels.cuda.gemm.pairs._MOST_PAIRS", 0):
            assert torch.equal(run(), y)
    return y


@on_each_kernel
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "act-order" not in kind])
def test_odd_shapes_with_no_more_pairs_than_experts(kernel, kind):
    """The last block of each GEMM steps back over its neighbour's rows, and the last case has one crowded expert."""
    dtype = torch.float16 if len(kind) % 2 else torch.bfloat16
    projections = make_experts(kind, count=20, inner=144, dtype=dtype)
    layer = QuantExperts(*projections, dtype, kernel)
    biases = [torch.randn(20, width, dtype=dtype, device=DEVICE) for width in (2 * 144, 264)]
    for tokens, slots, activation in ((1, 1, "silu"), (1, 8, "gelu"), (6, 3, "swigluoai"), (10, 2, "gelu_tanh")):
        x, ids, weights = inputs(tokens, 264, 20, slots, dtype)
        ids[0] = 19 - torch.arange(slots)
        if tokens == 10:
            ids[1:] = 19
        arguments = x, ids, weights, activation, biases if slots % 2 else ()
        y = by_pair_and_sorted(partial(apply_stacks, layer, layer.parts, *arguments), kernel)
        assert relative_error(y, reference(projections, *arguments)) <= 2 * TOLERANCE[dtype]


@on_each_kernel
def test_odd_shapes_with_the_most_pairs_that_need_no_sort(kernel):
    projections = make_experts("symmetric", count=260, hidden=40, inner=32)
    layer = QuantExperts(*projections, torch.bfloat16, kernel)
    x, ids, weights = inputs(4, 40, 260, slots=8)
    ids[:, 5:] = 259
    ids[3, 0] = 2**31 - 1
    y = by_pair_and_sorted(partial(layer, x, ids, weights), kernel)
    assert relative_error(y, reference(projections, x, ids, weights)) <= 8e-3
    assert not layer(x, torch.full_like(ids, -1), weights).any()


@on_each_kernel
@pytest.mark.parametrize("kind", ["symmetric", "nvfp4", "act-order"])
def test_odd_shapes_with_no_gate(kernel, kind):
    _, up, down = make_experts(kind)
    layer = QuantExperts([], up, down, torch.bfloat16, kernel, "relu2")
    for tokens in (3, 20, 300):
        x, ids, weights = inputs(tokens, 264, 6)
        with mock.patch("quantplug.layers.stacks.unfused_experts", side_effect=AssertionError("not the fused op")):
            y = layer(x, ids, weights)
        assert relative_error(y, reference([up, up, down], x, ids, weights, "relu2")) <= 1e-2


@on_each_kernel
def test_grouped_matmul(kernel):
    experts = make_experts("act-order")[0]
    (x, ids, _) = inputs(40, 264, 6)
    y = kernels.grouped_matmul(x, kernels.prepare_stack(experts, x.dtype, kernel), ids)
    for index, expert in enumerate(experts):
        assert_right(y[ids == index], x[torch.where(ids == index)[0]], expert)
    assert not y[(ids < 0) | (ids >= 6)].any()


@on_each_kernel
def test_fp8_activations_when_asked(kernel, monkeypatch):
    projections = [[weight.with_activations("fp8") for weight in each] for each in make_experts("fp8")]
    arguments = inputs(9, 264, 6)
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    y = QuantExperts(*projections, torch.bfloat16, kernel)(*arguments)
    assert 0.02 < relative_error(y, reference(projections, *arguments)) < 0.08


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["symmetric", "act-order", grouped_down_columns, "unlike"])
def test_first_use_in_a_graph_that_is_replayed_on_other_routes(kind):
    projections = (
        unlike_experts() if kind == "unlike" else make_experts(kind, inner=144 if kind == "symmetric" else 136)
    )
    layer = QuantExperts(*projections, torch.bfloat16)
    square = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
    square @ square  # cuBLAS cannot start inside a capture
    for tokens in (2, 200):
        arguments = inputs(tokens, 264, 6)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [layer(*arguments) for _ in range(4)]
        for _ in range(3):
            for held, new in zip(arguments, inputs(tokens, 264, 6), strict=True):
                held.copy_(new)
            graph.replay()
            assert all(relative_error(y, reference(projections, *arguments)) <= 8e-3 for y in results)


@given(st.sampled_from(list(KINDS)), st.sampled_from([8, 16, 40]), st.sampled_from([32, 136, 256]))
def test_packing_a_stack_loses_nothing(kind, rows, columns):
    cuda = kernels.KERNELS["cuda"]
    experts = [KINDS[kind](rows, columns, dtype=torch.float16, device="cpu") for _ in range(3)]
    stack = cuda.pack_stack(experts, torch.float16)
    assert all(torch.equal(cuda.restore_expert(stack, i).dequantize(), w.dequantize()) for i, w in enumerate(experts))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "act-order" not in kind])
@pytest.mark.parametrize(("rows", "columns"), [(32, 256), (48, 136), (40, 128)])
def test_a_stack_has_the_bytes_of_its_experts_packed_one_by_one(kind, rows, columns):
    torch.manual_seed(0)
    cuda = kernels.KERNELS["cuda"]
    experts = [KINDS[kind](rows, columns, dtype=torch.float16, device="cpu") for _ in range(5)]
    stack = cuda.pack_stack(experts, torch.float16, quantizes_from=1).tensors
    alone = [cuda.pack_stack([expert], torch.float16, quantizes_from=1) for expert in experts]
    assert stack.keys() == alone[0].tensors.keys()
    shape = shape_of(alone[0].spec, alone[0].tensors["qweight"].numel())
    # Within each step of columns, the experts' tiles follow one another.
    steps = {
        "qweight": 1 if shape.encoding.is_row_major else shape.steps,
        "scales": shape.steps if experts[0].scales.shape[1] > 1 else 1,
    }
    for name, tensor in stack.items():
        pieces = [each.tensors[name].view(steps.get(name, 1), -1) for each in alone]
        assert torch.equal(tensor.flatten(), torch.cat(pieces, 1).flatten()), name


@pytest.mark.parametrize(("recipe", "size", "reason"), [("int4-g32", 1e5, "too large"), ("mxfp4", 1e-6, "too small")])
def test_one_extreme_expert_makes_the_cuda_kernel_refuse_its_stack(recipe, size, reason, monkeypatch):
    cuda = kernels.KERNELS["cuda"]
    monkeypatch.setattr(cuda, "rejects", lambda *_: None)  # which sees the first expert, and asks for a GPU
    experts = [quantize(torch.randn(16, 64) * each, recipe) for each in (1, 1, size, 1)]
    if recipe == "int4-g32":
        experts = [expert.with_float32_scales() for expert in experts]
    assert cuda.rejects_stack(experts[:2], torch.float16) is None
    assert reason in cuda.rejects_stack(experts, torch.float16)


def test_expert_with_tiny_weights():
    projections = make_experts(
        lambda n, k, dtype, device: quantize(torch.randn(n, k, device=device) / 16, "int4-g64-hqq")
    )
    projections[0][2] = quantize(torch.randn(136, 264, device=DEVICE) * 1e-9, "int4-g64-hqq")
    assert projections[0][2].scales.dtype != projections[0][0].scales.dtype
    check(QuantExperts(*projections, torch.bfloat16), projections, *inputs(9, 264, 6))


def unlike_experts(dtype=torch.bfloat16):
    """Return experts in three schemes, with one wholly dense expert and one more dense matrix."""
    projections = make_experts("symmetric", dtype=dtype)
    for own, other, fp8 in zip(projections, *(make_experts(k, dtype=dtype) for k in ("act-order", "fp8")), strict=True):
        own[1] = other[1]
        own[5] = fp8[5]
        own[3] = other[3].dequantize(dtype)
    projections[1][4] = projections[1][4].dequantize(dtype)
    return projections


@on_each_kernel
def test_unlike_and_dense_experts(kernel):
    projections = unlike_experts()
    layer = QuantExperts(*projections, torch.bfloat16, kernel)
    loaded = QuantExperts(*make_experts("symmetric"), torch.bfloat16, kernel)
    loaded.load_state_dict(layer.state_dict())
    for each, tokens in ((layer, 1), (layer, 90), (loaded, 20), (pickle.loads(pickle.dumps(layer)), 20)):
        check(each, projections, *inputs(tokens, 264, 6))
    assert torch.equal(layer.weights(4)[1], projections[1][4]) and layer.weights(5)[2].scheme.fp8


each_mix = pytest.mark.parametrize("make", [partial(make_experts, "3-bit asymmetric"), unlike_experts])


@each_mix
def test_torch_func(make):
    projections = make(dtype=torch.float32)
    (x, ids, weights) = inputs(9, 264, 6, dtype=torch.float32)
    experts = QuantExperts(*projections, torch.float32)
    linear = QuantLinear([projections[0][0]], None, torch.float32)
    for ours, exact in (
        (lambda x: experts(x, ids, weights), lambda x: reference(projections, x, ids, weights)),
        (linear, lambda x, dense=projections[0][0].dequantize(torch.float32): x @ dense.T),  # noqa: B008
    ):
        assert relative_error(*(torch.func.jvp(f, (x,), (x.cos(),))[1] for f in (ours, exact))) < 1e-4
        assert relative_error(*(torch.func.grad(lambda x, f=f: f(x).sum())(x) for f in (ours, exact))) < 1e-4


@each_mix
def test_gradients_and_compilation(make):
    projections = make(dtype=torch.float32)
    (x, ids, weights) = inputs(9, 264, 6, dtype=torch.float32)
    layer = QuantExperts(*projections, torch.float32)
    leaves = (x.requires_grad_(), weights.requires_grad_())
    ours, expected = (
        torch.autograd.grad(y.sum(), leaves) for y in (layer(x, ids, weights), reference(projections, x, ids, weights))
    )
    assert all(relative_error(*pair) < 1e-4 for pair in zip(ours, expected, strict=True))
    with torch.no_grad():
        assert torch.equal(
            torch.compile(layer, fullgraph=True, backend="eager")(x, ids, weights), layer(x, ids, weights)
        )


def test_misuse_is_named():
    gate, up, down = make_experts("symmetric")
    with pytest.raises(CheckpointError, match="must be alike"):
        kernels.prepare_stack([*down[:5], make_weight(264, 136, 8, device=DEVICE)], torch.bfloat16)
    with pytest.raises(CheckpointError, match="do not fit together"):
        QuantExperts(gate, up, gate, torch.bfloat16)
    with pytest.raises(OptionError, match="silu, gelu"):
        QuantExperts(gate, up, down, torch.bfloat16, activation="relu")
    with pytest.raises(OptionError, match="for experts with no gate"):
        QuantExperts(gate, up, down, torch.bfloat16, activation="relu2")
    x, ids, weights = inputs(4, 264, 6)
    with pytest.raises(ValueError, match="weights must be"):
        QuantExperts(gate, up, down, torch.bfloat16)(x, ids, weights[:, :1])
