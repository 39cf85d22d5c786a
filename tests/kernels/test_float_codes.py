"""NVFP4, MXFP4, NF4 and FP8 in blocks, on the tuned kernels."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantplug import Code, QuantExperts, QuantLinear, QuantWeight
from quantplug.formats import decode
from quantplug.kernels import KERNELS, Spec
from quantplug.kernels.cuda.gemm.kernel import rejects_weight
from quantplug.kernels.cuda.gemm.layout import Encoding
from quantplug.packing import pack
from quantplug.scheme import E8M0, FLOAT_SCHEMES, FP8
from tests import scaled_files
from tests.kernels.test_cuda import HALVES, ONE_BATCH_A_PATH, activations, check, few_tiles, kernel  # noqa: F401
from tests.kernels.test_fp8 import on_the_fp8_grid
from tests.kernels.test_moe import inputs, make_experts, reference
from tests.support import H100, float_weight, relative_error

RECIPES = ["nvfp4", "mxfp4", "nf4", "fp8-block-weight-only"]
CUDA = KERNELS["cuda"]

pytestmark = pytest.mark.usefixtures("few_tiles")
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@given(st.sampled_from(RECIPES), st.integers(1, 40), st.integers(1, 300), st.data())
def test_packing_loses_nothing(recipe, rows, columns, data):
    experts = [float_weight(recipe, rows, columns, "cpu") for _ in range(2)]
    first = data.draw(st.integers(0, columns - 1))
    experts = [expert.slice_columns(first, columns) for expert in experts]
    stack = CUDA.pack_stack(experts, torch.float16)
    assert Spec.parse(stack.spec.serialize()) == stack.spec
    for restored in (CUDA.restore(CUDA.pack(experts[1], torch.float16)), CUDA.restore_expert(stack, 1)):
        assert restored.scales.dtype == experts[1].scales.dtype
        assert torch.equal(restored.dequantize(), experts[1].dequantize())


@each_recipe
def test_codes_and_scales_take_only_their_own_bytes(recipe):
    weight = float_weight(recipe, 64, 1024, "cpu")
    tensors = CUDA.pack(weight, torch.float16).tensors
    assert (tensors["qweight"].nbytes, tensors["scales"].nbytes) == (weight.codes.nbytes, weight.scales.nbytes)


def e2m1_of(word, register, parity):
    """Decode one E2M1 code of a packed word, by way of bfloat16 as csrc/float_codes.cuh does."""
    shift = 6 - (6, 3, 0, 9)[register]
    sign_shift = (0, 3, 1, 2)[register]
    pair = (word << shift if shift >= 0 else word >> -shift) & 0x01C001C0 | word << sign_shift & 0x80008000
    return torch.tensor(pair >> 16 * parity & 0xFFFF, dtype=torch.uint16).view(torch.bfloat16).item() * 2.0**126


def nf4_of(word, register, parity):
    words = Encoding(4, 64, torch.float32, None, torch.bfloat16, Code.NF4).defines()["VALUE_BYTES"].split(",")
    table = b"".join(int(text[:-1]).to_bytes(4, "little") for text in words)
    code = word >> 8 * register + 4 * parity & 15
    return torch.tensor([table[code], table[16 + code]], dtype=torch.uint8).view(torch.bfloat16).item()


@pytest.mark.parametrize(("recipe", "value_of"), [("mxfp4", e2m1_of), ("nf4", nf4_of)])
def test_each_lane_holds_its_mma_fragments(recipe, value_of):
    weight = float_weight(recipe, 16, 128, "cpu")
    words = CUDA.pack(weight, torch.bfloat16).tensors["qweight"].view(torch.uint32).view(2, 32, 4).tolist()
    values = weight.scheme.code.values(weight.unpack_codes(), torch.bfloat16)
    for lane, fragment, register, parity in torch.cartesian_prod(*map(torch.arange, (32, 8, 4, 2))).tolist():
        row = lane // 4 + 8 * (register % 2)
        column = 16 * fragment + 2 * (lane % 4) + 8 * (register // 2) + parity
        assert value_of(words[fragment // 4][lane][fragment % 4], register, parity) == values[row, column]


def every_code_under(recipe, scales, device):
    """Return a weight with one row for each scale. Each row holds every code that is a number."""
    scheme = replace(FLOAT_SCHEMES[recipe.removesuffix("-weight-only")], block_rows=1)
    fields = (torch.arange(256, device=device) % (1 << scheme.bits)).byte()
    codes = pack(fields.masked_fill(fields & 0x7F == 0x7F, 0).expand(len(scales), -1), scheme.bits)
    table = scales.to(device)[:, None].expand(-1, 256 // scheme.group_size).contiguous()
    row_scale = torch.full((len(scales),), 2.0**-4, device=device) if recipe == "nvfp4" else None
    return QuantWeight(scheme, 256, codes, table, row_scale=row_scale)


def powers_of_two(first, last):
    return torch.arange(first + 127, last + 128).byte().view(E8M0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "dtype", "scales"),
    [
        *(("nvfp4", dtype, (torch.arange(128) % 127).byte().view(FP8)) for dtype in HALVES),
        ("mxfp4", torch.bfloat16, powers_of_two(-111, 8)),
        ("mxfp4", torch.float16, powers_of_two(-15, 8)),
        *((recipe, torch.bfloat16, torch.logspace(-30, 2, 64)) for recipe in RECIPES[2:]),
        *((recipe, torch.float16, torch.logspace(-2, 2, 64)) for recipe in RECIPES[2:]),
    ],
    ids=lambda value: "" if torch.is_tensor(value) else None,
)
def test_every_code_under_every_scale(kernel, recipe, dtype, scales):  # noqa: F811
    weight = every_code_under(recipe, scales, "cuda")
    layer = QuantLinear.from_weight(weight, dtype=dtype, kernel=kernel)
    identity = torch.eye(256, dtype=dtype, device="cuda")
    expected = weight.dequantize(torch.float32).T
    limits = torch.finfo(dtype)
    rtol = 0 if weight.scheme.code is Code.E2M1 else 2 * limits.eps  # FP4 is exact
    for tokens in (1, 8, 32, 256):
        y = torch.cat([layer(x) for x in identity.split(tokens)])
        torch.testing.assert_close(
            y.float(), expected, rtol=rtol, atol=limits.smallest_normal * limits.eps * bool(rtol)
        )


@pytest.mark.parametrize(
    ("recipe", "dtype", "scales", "reason"),
    [
        ("mxfp4", torch.bfloat16, powers_of_two(9, 9), "scales from 0 to 448"),
        ("mxfp4", torch.bfloat16, powers_of_two(127, 127), "too large"),
        ("mxfp4", torch.float16, powers_of_two(-30, -11), "too small"),
        ("mxfp4", torch.float16, torch.ones(2), "scales of NVFP4 or MXFP4"),
        ("nvfp4", torch.float16, torch.tensor([1, -1.0]).to(FP8), "scales from 0 to 448"),
        ("nf4", torch.float16, torch.tensor([1e5]), "too large"),
        ("fp8-block", torch.bfloat16, torch.tensor([300.0]), "up to 128"),
    ],
    ids=lambda value: "" if torch.is_tensor(value) else None,
)
def test_scales_past_the_kernels_are_refused(recipe, dtype, scales, reason):
    assert reason in rejects_weight(every_code_under(recipe, scales, "cpu"), dtype, H100)


def mxfp8_weight(device):
    tensors, _ = scaled_files.mxfp8((264, 1056))
    return decode(tensors, {"quant_method": "mxfp8"}).to(device)


@pytest.mark.parametrize("dtype", HALVES)
def test_mxfp8_is_packed_for_the_tuned_kernels(dtype):
    weight = mxfp8_weight("cpu")
    assert rejects_weight(weight, dtype, H100) is None
    assert torch.equal(CUDA.restore(CUDA.pack(weight, dtype)).dequantize(), weight.dequantize())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALVES)
def test_mxfp8(kernel, dtype):  # noqa: F811
    check(mxfp8_weight("cuda"), kernel, dtype=dtype, biased=True)


@pytest.mark.gpu
@each_recipe
def test_odd_shapes_and_cut_groups(kernel, recipe):  # noqa: F811
    dtype = HALVES[len(recipe) % 2]
    for weight in (
        float_weight(recipe, 1544, 2100),
        float_weight(recipe, 7, 130),
        float_weight(recipe, 264, 1024).slice_columns(200, 904),
    ):
        check(weight, kernel, dtype=dtype, biased=True)


@pytest.mark.gpu
@each_recipe
def test_same_bits_on_every_repeat_and_for_each_layers_own_weights(kernel, recipe):  # noqa: F811
    layers = [check(float_weight(recipe, 4096, 4096), kernel, ONE_BATCH_A_PATH * 2, torch.bfloat16) for _ in range(2)]
    for tokens in ONE_BATCH_A_PATH:
        x = activations(tokens, 4096)
        first, *others = [layers[0](x) for _ in range(100)]
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@each_recipe
def test_odd_shapes_with_fp8_activations(kernel, recipe, monkeypatch):  # noqa: F811
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    weight = float_weight(recipe, 264, 1100)
    if weight.scheme.fp8:  # its blocks would all have about the same scale
        weight = replace(weight, scales=weight.scales * torch.randn_like(weight.scales))
    layer = QuantLinear.from_weight(weight, dtype=torch.bfloat16, kernel=kernel, activations="fp8")
    for x in (activations(13, 1100), activations(300, 1100)):
        error = relative_error(layer(x), on_the_fp8_grid(x, None) @ weight.dequantize(torch.float32).double().T)
        assert error <= (0.03 if recipe in ("nvfp4", "nf4") else 0.007)  # the others' weights are not rounded
    projections = [[each.with_activations("fp8") for each in experts] for experts in make_experts(recipe)]
    arguments = inputs(300, 264, 6)
    y = QuantExperts(*projections, torch.bfloat16, kernel)(*arguments)
    assert 0.02 < relative_error(y, reference(projections, *arguments)) < 0.09
