"""The quantized modules behave as torch modules should."""

import copy
import io
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from quantplug import KernelError, QuantEmbedding, QuantExperts, QuantLinear, quantize
from tests.support import DEVICE, assert_right, grouped_down_columns, make_weight, weights

BF16 = torch.bfloat16


def linear(dtype=BF16, device="cpu", kernel=None):
    return QuantLinear.from_weight(make_weight(64, 256), torch.randn(64), dtype, device, kernel)


def unlike_parts(dtype=BF16, device="cpu"):
    parts = [make_weight(32, 256, shuffled=True), torch.randn(8, 256), quantize(torch.randn(24, 256), "fp8")]
    return QuantLinear([part.to(device) for part in parts], None, dtype)


def embedding(dtype=BF16, device="cpu"):
    return QuantEmbedding.from_weight(grouped_down_columns(50, 64), dtype, device)


def experts(dtype=BF16, device="cpu"):
    gate_up, down = ([make_weight(*shape, 3, 32) for _ in range(3)] for shape in ((128, 256), (256, 64)))
    return QuantExperts.from_weights(gate_up, down, dtype, device)


every_module = pytest.mark.parametrize("make", [linear, unlike_parts, embedding, experts])


def inputs_of(module):
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(1)).to(module.device, module.dtype)
    ids = torch.tensor([[0, 2], [1, 0], [2, 1]], device=module.device)
    if isinstance(module, QuantEmbedding):
        return (ids,)
    return (x, ids) if isinstance(module, QuantExperts) else (x,)


def assert_same(first, second):
    assert first.kernels == second.kernels and torch.equal(first(*inputs_of(first)), second(*inputs_of(second)))


def assert_same_state(first, second):
    assert list(first) == list(second)
    assert all(first[key].dtype == second[key].dtype and first[key].cpu().equal(second[key].cpu()) for key in first)


def twins(make, *arguments):
    """Return two modules from the same seed: one made with no arguments, and one with these."""
    made = []
    for own in ((), arguments):
        torch.manual_seed(0)
        made.append(make(*own))
    return made


@every_module
def test_state_dict_goes_through_safetensors_into_another_module(make):
    source = torch.nn.Sequential(make(device=DEVICE))
    target = torch.nn.Sequential(make(device=DEVICE))
    addresses = [buffer.data_ptr() for buffer in target.buffers()]
    target.load_state_dict(load(save(source.state_dict())))
    assert_same(source[0], target[0])
    assert addresses == [buffer.data_ptr() for buffer in target.buffers()]


@pytest.mark.parametrize(
    "kernel", ["cpu", "dense", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda_unpack"))]
)
def test_state_dict_does_not_depend_on_the_kernel(kernel):
    weight = make_weight(64, 256, shuffled=kernel != "cpu")
    device = "cuda" if "cuda" in kernel else "cpu"
    plain, other = (
        QuantLinear.from_weight(weight, None, BF16, *where) for where in (("cpu", "torch"), (device, kernel))
    )
    assert other.kernels == [kernel]
    assert_same_state(plain.state_dict(), other.state_dict())


def test_state_dict_of_version_1():
    scheme = b'{"version": 1, "in_features": 2, "bits": 4, "group_size": null, "zero_point": "integer"}'
    state = {"scheme": list(scheme), "codes": [[0x52]], "zeros": [[3]]}
    layer = QuantLinear.from_weight(make_weight(1, 2, bits=8), dtype=torch.float32)
    layer.load_state_dict(
        {key: torch.tensor(v, dtype=torch.uint8) for key, v in state.items()} | {"scales": torch.ones(1, 1)}
    )
    assert layer.dequantize().tolist() == [[-1, 2]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scales": None}, "scales is missing"),
        ({"zeros": None}, "zero-points are missing"),
        (dict.fromkeys(("scheme", "codes", "scales", "zeros")), 'Missing key.*"codes"'),
        ({"scheme": torch.zeros(3, dtype=torch.uint8)}, "no quantized weight"),
        ({"column_group": torch.full((256,), 2, dtype=torch.int32)}, "groups that its scales do not have"),
        (QuantLinear.from_weight(make_weight(8, 256)).state_dict(), "size mismatch"),
    ],
)
def test_bad_state_is_named_and_changes_no_weight(change, cause):
    layer = linear()
    before = layer.dequantize()
    state = linear().state_dict() | change
    with pytest.raises(RuntimeError, match=cause):
        layer.load_state_dict({key: tensor for key, tensor in state.items() if tensor is not None})
    assert torch.equal(layer.dequantize(), before)


@every_module
def test_change_of_dtype_leaves_the_scales_alone(make):
    module, wide = twins(make, torch.float32)
    for name, tensor in (*wide.named_parameters(), *wide.named_buffers()):
        if name in ("bias", "weight_1"):  # these are not quantized
            tensor.data = tensor.bfloat16().float()
    assert_same(module.float(), wide)
    assert_same_state(module.state_dict(), wide.state_dict())
    with pytest.raises(TypeError, match="float64"):
        module.double()
    assert_same(module, wide)


@pytest.mark.gpu
@every_module
def test_moves_to_the_gpu_and_back(make):
    module, native = twins(make, BF16, "cuda")
    original = copy.deepcopy(module)
    assert_same(module.cuda(), native)
    assert_same_state(module.state_dict(), original.state_dict())
    assert_same(module.cpu(), original)


@pytest.mark.gpu
def test_requested_kernel_returns_with_its_device():
    layer = linear(device="cuda", kernel="cuda_unpack")
    assert (layer.cpu().kernels, layer.cuda().kernels) == (["cpu"], ["cuda_unpack"])
    assert linear(kernel="dense").cuda().kernels == ["dense"]


@every_module
def test_copies_are_equal_and_apart(make):
    module = make(device=DEVICE)
    file = io.BytesIO()
    torch.save(module, file)
    copied = copy.deepcopy(module)
    expected = module(*inputs_of(module))
    assert_same(copied, module)
    assert_same(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False), copy.deepcopy(module).cpu())
    copied.load_state_dict(make().state_dict())
    assert torch.equal(module(*inputs_of(module)), expected) and not torch.equal(copied(*inputs_of(module)), expected)


@every_module
@pytest.mark.parametrize("assign", [False, True])
def test_meta_device(make, assign):
    source = make(device=DEVICE)
    empty = make().to("meta") if assign else make(device="meta")
    result = empty(*inputs_of(empty))
    assert result.is_meta and result.shape == source(*inputs_of(source)).shape
    with pytest.raises(NotImplementedError, match="meta"):
        empty.to("cpu")
    with pytest.raises(RuntimeError, match="assign=True"):
        empty.load_state_dict(source.state_dict())
    (empty if assign else empty.to_empty(device=DEVICE)).load_state_dict(source.state_dict(), assign=assign)
    assert_same(empty, source)


@every_module
def test_compiles_whole(make):
    module = make(device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    torch.compiler.reset()
    torch.testing.assert_close(compiled(*inputs_of(module)), module(*inputs_of(module)))


def test_gradient_compiles_whole_and_so_does_asking_for_the_weight():
    layer = linear(device=DEVICE)
    x = inputs_of(layer)[0].float().requires_grad_()
    torch.compile(lambda x: layer(x.to(layer.weight.dtype)).sum(), fullgraph=True, backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, layer.dequantize().float().sum(0).expand(3, -1), rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@every_module
def test_cuda_graph_follows_a_loaded_state(make):
    module = make(device="cuda")
    other = make(device="cuda")
    graph = torch.cuda.CUDAGraph()
    inputs = inputs_of(module)
    module(*inputs)
    with torch.cuda.graph(graph):
        result = module(*inputs)
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(*inputs))


@pytest.mark.parametrize(("make", "shape"), [(linear, (64, 256)), (embedding, (50, 64))])
def test_weight_unpacks_only_to_be_read(make, shape, monkeypatch):
    module = make(device=DEVICE)
    dense = module.dequantize()
    with monkeypatch.context() as patch:
        patch.setattr(type(module), "dequantize", lambda _: pytest.fail("unpacked"))
        weight = module.weight
        assert (weight.shape, weight.dtype, weight.device, weight.T[1:].shape) == (
            shape,
            BF16,
            dense.device,
            dense.T[1:].shape,
        )
    weight = module.weight
    assert torch.equal(weight.T[1:].float(), dense.T[1:].float()) and weight.chunk(2)[1].equal(dense.chunk(2)[1])
    with torch.inference_mode():
        assert torch.equal(module.weight.float().cpu().reshape(-1), dense.float().cpu().reshape(-1))
    writes = [
        "weight.data += 1",
        "weight[0] = 0",
        "weight.T.zero_()",
        "weight.data = dense",
        "torch.neg(dense, out=weight)",
    ]
    for write in writes:
        with pytest.raises(RuntimeError, match="dequantize_model first"):
            exec(write)


def test_autocast_takes_a_wider_input():
    layer = linear(device=DEVICE)
    (x,) = inputs_of(layer)
    with torch.autocast(DEVICE, BF16):
        assert torch.equal(layer(x.float()), layer(x))


@given(weights())
def test_embedding_gives_the_rows(weight):
    ids = torch.randint(weight.out_features, (2, 5))
    table = QuantEmbedding.from_weight(weight, torch.float32)
    assert torch.equal(table(ids), weight.dequantize(torch.float32)[ids])


@given(weights())
def test_dense_kernel_serves_everything(weight):
    x = torch.randn(3, weight.in_features)
    layer = QuantLinear.from_weight(weight, None, torch.float32, kernel="dense")
    assert_right(layer(x), x, weight)
    assert torch.equal(layer.all_weights()[0].codes, weight.codes)


def test_dense_kernel_refuses_what_would_overflow():
    weight = make_weight(4, 64)
    with pytest.raises(KernelError, match="too large"):
        QuantLinear.from_weight(replace(weight, scales=weight.scales.float() * 1e7), None, torch.half, kernel="dense")


@given(
    st.sampled_from(
        [(4, size, zero) for size in (32, 256) for zero in ("symmetric", "integer", "float")] + [(8, None, "symmetric")]
    ),
    st.sampled_from([(64, 256), (192, 768)]),
    st.sampled_from([1, 7, 257]),
    st.sampled_from([torch.float16, BF16]),
)
def test_cpu_kernel(scheme, shape, tokens, scale_dtype):
    weight = make_weight(*shape, *scheme, dtype=scale_dtype)
    bias = torch.randn(shape[0], dtype=BF16)
    layer = QuantLinear.from_weight(weight, bias, BF16)
    x = torch.randn(tokens, shape[1] + 1, dtype=BF16)[:, 1:]
    assert layer.kernels == ["cpu"]
    assert_right(layer(x), x, weight, bias)
    assert_same_state(layer.all_weights()[0].tensors(), weight.tensors())


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_input_of_another_dtype_is_answered_with_the_argument_to_pass(dtype):
    layer = QuantLinear.from_weight(make_weight(8, 64))
    with pytest.raises(TypeError, match=f"dtype={dtype}"):
        layer(torch.ones(2, 64, dtype=dtype))
