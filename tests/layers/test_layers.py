"""QuantLinear, kernel selection and the custom op, on the torch kernel."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import KernelError, OptionError, QuantLinear, packing
from quantplug.kernels import KERNELS, reference
from quantplug.layers.parts import prepare_parts
from tests.support import TOLERANCE, assert_right, grouped_down_columns, make_weight, weights


@given(weights(), st.sampled_from(list(TOLERANCE)), st.booleans())
def test_torch_kernel_serves_everything(weight, dtype, biased):
    bias = torch.randn(weight.out_features, dtype=dtype) if biased else None
    x = torch.randn(2, 9, 2 * weight.in_features, dtype=dtype)[..., ::2].transpose(0, 1)
    layer = QuantLinear.from_weight(weight, bias, dtype)
    assert_right(layer(x), x, weight, bias)
    assert layer(x[:0]).shape == (0, 2, weight.out_features)
    assert torch.equal(layer.all_weights()[0].dequantize(), weight.dequantize())


def test_torch_kernel_unpacks_in_chunks(monkeypatch):
    monkeypatch.setattr(packing, "CPU_CACHE_VALUES", 1000)
    weight = make_weight(50, 300)
    x = torch.randn(3, 300)
    bias = torch.randn(50)
    assert_right(QuantLinear.from_weight(weight, bias, torch.float32)(x), x, weight, bias)


def test_like_neighbours_merge_and_unlike_parts_join():
    parts = [make_weight(8, 256), make_weight(5, 256), torch.randn(3, 256), make_weight(4, 256, bits=8)]
    x = torch.randn(2, 256)
    bias = torch.randn(20)
    layer = QuantLinear(parts, bias, torch.float32)
    dense = torch.cat([part if torch.is_tensor(part) else part.dequantize(torch.float32) for part in parts])
    assert [part.out_features for part in layer.parts] == [13, 3, 4]
    torch.testing.assert_close(layer(x), x @ dense.T + bias)


def test_compiles_into_one_op_for_all_batch_sizes():
    layer = QuantLinear.from_weight(make_weight(8, 64), dtype=torch.float32)
    graphs = []
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for tokens in (500, 2):
        x = torch.randn(tokens, 64)
        assert torch.equal(compiled(x), layer(x))
    assert len(graphs) == 1 and "quantplug.matmul" in graphs[0].code


def test_lookup_unpacks_only_its_rows_whatever_kernel_is_forced(monkeypatch):
    monkeypatch.setenv("QUANTPLUG_KERNEL", "cuda")
    weight = grouped_down_columns(5000, 20)
    host = torch.nn.Module()
    ids = torch.tensor([[7, 4999], [7, 0]])
    (table,) = prepare_parts(host, [weight], torch.float32, for_lookups=True)
    expected = weight.dequantize(torch.float32)
    unpacked = []
    monkeypatch.setattr(
        "quantplug.weight.unpack", lambda codes, *rest: unpacked.append(len(codes)) or packing.unpack(codes, *rest)
    )
    assert torch.equal(table.lookup(host, ids), expected[ids]) and unpacked == [4]
    assert table.lookup(host, ids[:0]).shape == (0, 2, 20)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        table.lookup(host, ids + 1)


def test_gradient_reaches_the_input():
    weight = make_weight(8, 64)
    x = torch.randn(3, 64, requires_grad=True)
    QuantLinear.from_weight(weight, dtype=torch.float32)(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.dequantize(torch.float32).sum(0).expand(3, 64))


def test_wrong_inputs_are_named():
    layer = QuantLinear.from_weight(make_weight(8, 64))
    with pytest.raises(ValueError, match="takes 64 features"):
        layer(torch.ones(2, 128).half())
    with pytest.raises(TypeError, match=r"prepared for torch\.float16"):
        layer(torch.ones(2, 64))
    with pytest.raises(ValueError, match="8 outputs"):
        QuantLinear.from_weight(make_weight(8, 64), bias=torch.ones(7))


def test_forced_kernel_fails_with_its_reason(monkeypatch):
    monkeypatch.setenv("QUANTPLUG_KERNEL", "cuda")
    with pytest.raises(KernelError, match="needs an NVIDIA GPU"):
        QuantLinear.from_weight(make_weight(8, 64))
    assert QuantLinear.from_weight(make_weight(8, 64), kernel="torch").kernels == ["torch"]
    with pytest.raises(OptionError, match="cuda_hopper, cuda, cuda_unpack, bitblas, cpu, torch, dense"):
        QuantLinear.from_weight(make_weight(8, 64), kernel="marlin")


def test_failed_build_falls_to_the_next_kernel_with_one_warning(monkeypatch, caplog):
    class Broken(reference.TorchKernel):
        name = "cuda"

        def prepare(self, weight, dtype):
            raise KernelError("no compiler")

    monkeypatch.setitem(KERNELS, "cuda", Broken())
    for _ in range(2):
        assert QuantLinear.from_weight(make_weight(8, 64)).kernels == ["torch"]
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert "Kernel torch serves int4-g128" in warning and "not cuda: no compiler" in warning
