"""The configs and methods as a custom server uses them: create, fill, apply."""

import pickle

import pytest
import torch

from quantplug import CheckpointError, decode
from quantplug.methods import BitBLASConfig, FbgemmFp8Config, GPTQTorchConfig, HQQConfig
from tests.support import assert_right, fixture_names, read_fixture


def create(config, rows, columns, dtype):
    layer, method = torch.nn.Module(), config.linear_method()
    method.create_weights(layer, columns, [rows], columns, rows, dtype, weight_loader=lambda p, w: p.data.copy_(w))
    return layer, method


def test_config_gives_back_its_arguments():
    config = BitBLASConfig(2, -1, True, True, "gptq", True)
    assert (config.desc_act, config.lm_head_quantized, config.zeros_mode) == (False, True, "quantized")
    assert (BitBLASConfig.get_name(), BitBLASConfig.get_min_capability()) == ("bitblas", 70)
    assert {torch.half, torch.bfloat16} <= set(BitBLASConfig.get_supported_act_dtypes())
    assert BitBLASConfig.get_config_filenames() == []
    read = pickle.loads(pickle.dumps(BitBLASConfig.from_config({"quant_method": "gptq", "bits": 8, "lm_head": True})))
    assert (read.weight_bits, read.group_size, read.is_sym, read.lm_head_quantized) == (8, -1, False, True)
    assert read.get_quant_method(torch.nn.LayerNorm(4), "norm") is None
    with pytest.raises(ValueError, match="1 to 8"):
        BitBLASConfig(weight_bits=16)


@pytest.mark.parametrize("name", [name for name in fixture_names("bitblas") if "floatzeros" not in name])
def test_create_fill_apply(name):
    tensors, stored, _, expected = read_fixture(name)
    config = BitBLASConfig(stored["bits"], stored["group_size"], False, stored["sym"], "gptq", False)
    layer, method = create(config, *expected.shape, tensors["scales"].dtype)
    assert list(layer.state_dict()) == ["qweight", "scales", "zeros"]
    for key in ("qweight", "scales") if stored["sym"] else tensors.keys() - {"bias"}:
        getattr(layer, key.replace("qzeros", "zeros")).data.copy_(tensors[key])
    x, bias = (torch.randn(shape).to(layer.scales) for shape in ((3, 5, expected.shape[1]), len(expected)))
    for _ in range(2):
        assert_right(method.apply(layer, x, bias).cpu(), x.cpu(), decode(tensors, stored), bias.cpu())


def test_float16_file_through_a_custom_loader_into_bfloat16(monkeypatch):
    monkeypatch.setenv("QUANTPLUG_KERNEL", "torch")  # the cpu kernel rounds each group's offset too
    tensors, stored, _, expected = read_fixture("bitblas/gen1_b4_g32_asym")
    layer, method = create(BitBLASConfig.from_config(stored), *expected.shape, torch.bfloat16)
    for name in ("qweight", "scales", "zeros"):
        getattr(layer, name).weight_loader(getattr(layer, name), tensors[name])
    held = method.apply(layer, torch.eye(expected.shape[1], dtype=torch.bfloat16)).T
    torch.testing.assert_close(held.float(), expected.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("forgotten", ["qweight", "scales", "zeros"])
def test_unfilled_tensor_is_refused(forgotten):
    layer, method = create(BitBLASConfig(), 16, 64, torch.float16)
    for name in {"qweight", "scales", "zeros"} - {forgotten}:
        getattr(layer, name).data.fill_(1)
    with pytest.raises(CheckpointError, match=f"fill {forgotten} before"):
        method.apply(layer, torch.ones(1, 64).half())


def test_asymmetric_zeros_in_a_symmetric_layer_are_refused():
    tensors, _, _, expected = read_fixture("bitblas/gen1_b4_g32_asym")
    layer, method = create(BitBLASConfig(4, 32, is_sym=True), *expected.shape, torch.float16)
    layer.load_state_dict({name: tensors[name] for name in ("qweight", "scales", "zeros")})
    with pytest.raises(CheckpointError, match="says symmetric"):
        method.process_weights_after_loading(layer)


@pytest.mark.parametrize(
    "name",
    [
        "gptq/v1_b2_g64_asym_zero0_actorder",
        "gptq/p_b5_g64_sym",
        "hqq/b3_g32_axis0",
        "hqq/b2_g16_axis1",
        "fbgemm_fp8/linear",
    ],
)
def test_state_dict_of_a_checkpoint_loads_strictly(name):
    tensors, stored, _, expected = read_fixture(name)
    config = {"gptq": GPTQTorchConfig, "hqq": HQQConfig, "fbgemm_fp8": FbgemmFp8Config}[
        stored["quant_method"]
    ].from_config(stored)
    layer, method = create(config, *expected.shape, torch.float16)
    x = torch.randn(3, expected.shape[1]).half().to(next(layer.parameters()).device)
    with pytest.raises(CheckpointError, match=r"fill .*(weight|W_q)"):
        method.apply(layer, x)
    layer.load_state_dict({key: tensor for key, tensor in tensors.items() if key != "bias"})
    assert_right(method.apply(layer, x).cpu(), x.cpu(), decode(tensors, stored))


@pytest.mark.parametrize(
    ("config", "name", "filled"),
    [
        (GPTQTorchConfig(4, 128), "gptq/v1_b4_g128_sym", ("qweight", "scales")),
        (HQQConfig(4, 64), "hqq/b4_g64_axis1", ("W_q", "scale", "zero")),
    ],
)
def test_tensors_that_the_config_implies_need_no_filling(config, name, filled):
    tensors, stored, _, expected = read_fixture(name)
    layer, method = create(config, *expected.shape, torch.float16)
    for key in filled:
        getattr(layer, key).data.copy_(tensors[key])
    x = torch.randn(3, expected.shape[1]).half()
    assert_right(method.apply(layer, x.to(next(layer.parameters()).device)).cpu(), x, decode(tensors, stored))
