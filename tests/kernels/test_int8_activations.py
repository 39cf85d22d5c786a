"""The integer tensor cores, for W8A8 and BitNet."""

from dataclasses import replace

import pytest
import torch

from quantplug import QuantExperts, QuantLinear, load_model, save_model
from quantplug.kernels import Spec
from quantplug.kernels.cuda.gemm import linear as launch
from quantplug.layers.parts import rounded_to_int8
from quantplug.scheme import ActivationQuant
from tests.kernels.test_moe import inputs, make_experts, reference
from tests.support import DEVICE, TOLERANCE, assert_right, changed_fixture, make_weight, relative_error

on_hopper = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="not Hopper")


@pytest.fixture(autouse=True)
def few_tiles(monkeypatch):
    monkeypatch.setattr(launch, "BATCH_BOUNDS", (1, 16, 128, 384))


def int8_weight(rows, columns, bits=8, group=None, **options):
    weight = make_weight(rows, columns, bits, group, "symmetric", **{"device": DEVICE} | options)
    return replace(weight, scheme=replace(weight.scheme, activations=ActivationQuant(int8=True)))


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.bfloat16), (4, torch.float16), (2, torch.bfloat16)])
def test_odd_shapes_are_exact(bits, dtype):
    weight = int8_weight(264, 1100, bits, dtype=dtype)
    bias = torch.randn(264, device=DEVICE).to(dtype)
    weight.scales[0] = 0
    weight.scales[1] = -weight.scales[1]
    layer = QuantLinear.from_weight(weight, bias)
    for tokens in (130, 701):
        x = torch.randn(tokens, 1100, device=DEVICE).to(dtype)
        x[0] = 0
        x[1, 5] = torch.nan
        y = layer(x)
        expected = rounded_to_int8(x.float()).double() @ weight.dequantize(torch.float32).double().T + bias
        assert torch.equal(y[0], bias) and y[1].isnan().all()
        assert relative_error(y[2:], expected[2:]) <= TOLERANCE[dtype]


@pytest.mark.gpu
@on_hopper
def test_odd_shapes_of_experts():
    projections = make_experts(int8_weight)
    layer = QuantExperts(*projections, torch.bfloat16)
    arguments = inputs(700, 264, 6)
    assert 0.008 < relative_error(layer(*arguments), reference(projections, *arguments)) < 0.03


@pytest.mark.parametrize(("rows", "bits", "group"), [(7, 8, None), (64, 8, 128), (64, 3, None)])
def test_layers_with_no_such_kernel_keep_16_bits(rows, bits, group, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    weight = int8_weight(rows, 256, bits, group)
    x = torch.randn(300, 256, device=DEVICE).half()
    layer = QuantLinear.from_weight(weight)
    assert not Spec.parse(layer.parts[0].spec).quantizes(len(x))
    assert_right(layer(x), x, weight)


@pytest.mark.parametrize(
    ("stated", "is_allowed"),
    [({}, True), ({"strategy": "tensor"}, True), ({"symmetric": False}, False), ({"strategy": "group"}, False)],
)
def test_permission_is_read_and_saved(stated, is_allowed, tmp_path):
    def change(config):
        config["config_groups"]["group_0"]["input_activations"].update(stated)

    model = load_model(changed_fixture("ct_w8a8_int8", tmp_path / "source", change))
    save_model(model, tmp_path / "saved", "compressed-tensors")
    for each in (model, load_model(tmp_path / "saved")):
        assert each.model.layers[0].mlp.down_proj.all_weights()[0].scheme.int8_activations == is_allowed
