"""Symmetric rounding with signed scales, and what reads them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import QuantLinear, formats, load_model, quantize
from quantplug.quantizers import signal_to_noise
from tests.commands import command
from tests.support import DEVICE, MAIN_KERNELS, relative_error, save_tiny_llama

GROUPS = st.sampled_from(["", "-g16", "-g50"])


@given(st.integers(2, 8), GROUPS, st.integers(1, 130))
def test_each_weight_gets_the_nearest_value_and_the_largest_stays(bits, group, columns):
    dense = torch.randn(5, columns, generator=torch.Generator().manual_seed(columns))
    dense[0], dense[1], dense[2] = 0, dense[1].abs(), -dense[2].abs()
    weight = quantize(dense, f"int{bits}{group}-sym")
    error = (weight.dequantize(torch.float32) - dense).abs()
    steps = torch.arange(2**bits) - 2 ** (bits - 1)
    values = weight.scales.float()[:, weight.column_groups(), None] * steps
    torch.testing.assert_close(error, (values - dense[..., None]).abs().amin(-1))
    peaks, places = dense.abs().max(1, keepdim=True)
    assert (error.gather(1, places) <= peaks * 2**-11 + 2**bits * 2**-26).all()  # the rounding of the scale to float16


@pytest.mark.parametrize("bits", range(2, 7))
def test_signed_scales_are_more_accurate_than_positive_ones(bits):
    dense = torch.distributions.StudentT(6).sample((256, 512))
    signed, positive = (quantize(dense, f"int{bits}-g64-{ending}") for ending in ("sym", "absmax"))
    assert signal_to_noise(dense, signed) > signal_to_noise(dense, positive)


def test_scales_that_are_all_negative_stay_in_float16():
    scales = quantize(torch.rand(4, 64) + 1, "int4-g32-sym").scales
    assert scales.dtype == torch.float16 and (scales < 0).all()


@pytest.mark.parametrize("recipe", ["int4-g32-absmax", "auto-15db-g32-absmax"])
def test_the_command_writes_gptqs_own_grid_on_request(recipe, tmp_path):
    command("quantize", save_tiny_llama(tmp_path / "dense"), tmp_path / "out", "--recipe", recipe)
    dense, quantized = (load_model(tmp_path / name).model.layers[0].mlp.up_proj for name in ("dense", "out"))
    (weight,) = quantized.all_weights()
    assert torch.equal(weight.scales, (dense.weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5).half())


@pytest.mark.parametrize("format", ["gptq", "hqq", "bitblas", "compressed-tensors", "quantplug"])
@pytest.mark.parametrize("recipe", ["int4-g64-sym", "int2-g32-sym", "int8-sym"])
def test_every_format_keeps_negative_scales(recipe, format):
    weight = quantize(torch.randn(32, 128), recipe)
    decoded = formats.decode(*formats.encode(weight, format))
    assert (weight.scales < 0).any()
    assert torch.equal(decoded.dequantize(torch.float32), weight.dequantize(torch.float32))


@pytest.mark.parametrize("kernel", [*MAIN_KERNELS, "cpu"])
@pytest.mark.parametrize("recipe", ["int4-g64-sym", "int8-sym"])
def test_kernels_take_negative_scales(recipe, kernel):
    device = "cpu" if kernel == "cpu" else DEVICE
    weight = quantize(torch.randn(128, 256, device=device).bfloat16(), recipe)
    x = torch.randn(3, 256, device=device).bfloat16()
    layer = QuantLinear.from_weight(weight, dtype=torch.bfloat16, kernel=kernel)
    assert (weight.scales < 0).any()
    assert relative_error(layer(x), x.float() @ weight.dequantize(torch.float32).T) < 0.01
