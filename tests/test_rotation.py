"""Rotated weights, from the transform up to whole models."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from quantplug import (
    CheckpointError,
    QuantEmbedding,
    QuantExperts,
    QuantLinear,
    formats,
    kernels,
    load_model,
    quantize,
    quantize_model,
    save_model,
)
from quantplug.hadamard import hadamard
from quantplug.kernels.base import TOLERANCE_8BIT
from quantplug.kernels.prologues import Gate
from quantplug.quantizers import Recipe, signal_to_noise
from quantplug.quantizers.calibrated import Statistics, quantize_calibrated
from quantplug.rotation import Rotation
from quantplug.weight import concat_rows
from tests import children
from tests.commands import as_json, failure
from tests.support import (
    DATA,
    DEVICE,
    MAIN_KERNELS,
    TOLERANCE,
    assert_same_weights,
    gptqmodel_fixture,
    make_weight,
    relative_error,
    save_tiny_llama,
    tiny_llama,
)

each_kernel = pytest.mark.parametrize("kernel", [*MAIN_KERNELS, pytest.param("cuda_unpack", marks=pytest.mark.gpu)])


def rotated(weight, order=64):
    scales = 2 ** torch.empty(weight.in_features, device=weight.device).uniform_(-2, 2)
    return weight.with_rotation(Rotation(order, scales.half()))


def assert_close(y, expected):
    """The rotated input is rounded once more."""
    assert y.shape == expected.shape and relative_error(y, expected) <= 2 * TOLERANCE[y.dtype]


def test_the_transform_is_gptqmodels():
    for order, (x, expected) in load_file(DATA / "gptqmodel/hadamard.safetensors").items():
        torch.testing.assert_close(hadamard(x, int(order)), expected)
        torch.testing.assert_close(hadamard(expected, int(order), inverse=True), x)


def test_the_weight_is_its_codes_times_the_transform():
    weight = rotated(plain := make_weight(5, 128, group=32))
    sylvester = torch.tensor([[(-1) ** (i & j).bit_count() / 8 for j in range(64)] for i in range(64)])
    expected = plain.dequantize(torch.float32) @ torch.block_diag(sylvester, sylvester) * weight.input_scales
    torch.testing.assert_close(weight.dequantize(torch.float32), expected)


@given(st.sampled_from([4, 12, 64, 192]), st.booleans(), st.data())
def test_a_slice_of_columns_is_that_of_the_matrix(order, shuffled, data):
    torch.manual_seed(0)
    weight = rotated(make_weight(3, 384, 3, 32, shuffled=shuffled), order)
    dense = weight.dequantize(torch.float32)
    for _ in range(2):
        start = data.draw(st.integers(0, dense.shape[1] - 1))
        stop = data.draw(st.integers(start + 1, dense.shape[1]))
        weight, dense = weight.slice_columns(start, stop), dense[:, start:stop]
        torch.testing.assert_close(weight.dequantize(torch.float32), dense)
        assert weight.in_features < dense.shape[1] + 2 * order


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("order", "columns", "shuffled"),
    [(64, (0, 576), False), (64, (0, 4608), True), (64, (100, 500), False), (576, (0, 288), True)],
)
def test_odd_shapes_alone_and_after_a_norm_or_a_gate(kernel, dtype, order, columns, shuffled):
    whole = make_weight(72, 4608, group=64, device=DEVICE, shuffled=shuffled and order == 64)
    weight = rotated(whole, order).slice_columns(*columns)
    layer, dense = QuantLinear.from_weight(weight, dtype=dtype, kernel=kernel), weight.dequantize(torch.float32)
    arguments = layer.parts[0].tensors(layer), None, layer.parts[0].spec
    assert torch.equal(layer.all_weights()[0].dequantize(torch.float32), dense)
    assert_close(layer.dequantize(), dense)
    for tokens in (1, 40, 300):
        x, up = torch.randn(2, tokens, dense.shape[1], dtype=dtype, device=DEVICE)
        assert_close(layer(x), x.float() @ dense.T)
        normed = torch.nn.functional.rms_norm(x.float() + up, x.shape[1:], up[0].float(), 0.1)
        assert_close(torch.ops.quantplug.norm_matmul(x, up, up[0], 0.1, 0.0, *arguments)[0], normed @ dense.T)
        gated = torch.nn.functional.silu(x.float()) * up
        assert_close(torch.ops.quantplug.gated_matmul(x, up, "silu", *arguments), gated @ dense.T)
        result, pending = kernels.run_step(Gate(up, "silu"), x, arguments[0], arguments[2])
        assert_close(result, gated)
        assert_close(pending(None) if pending else layer(result), gated @ dense.T)


@pytest.mark.parametrize("kernel", MAIN_KERNELS)
def test_fp8_activations_are_rounded_after_the_rotation(kernel, monkeypatch):
    monkeypatch.setenv("QUANTPLUG_FP8_ACTIVATIONS", "always")
    weight = rotated(make_weight(64, 256, zero="symmetric", device=DEVICE))
    layer = QuantLinear.from_weight(weight, kernel=kernel, activations="fp8")
    x = torch.randn(200, 256, dtype=torch.float16, device=DEVICE)
    assert 1e-2 < relative_error(layer(x), x.float() @ weight.dequantize(torch.float32).T) <= TOLERANCE_8BIT


@each_kernel
@pytest.mark.parametrize("inner", [(0, 192), (96, 192)])
def test_experts(kernel, inner):
    dense = torch.randn(3, 5, 192, 192, device=DEVICE) / 192**0.5
    gate, up, down = ([quantize(matrix, "int4-g32+rotate") for matrix in each] for each in dense)
    gate, up = ([weight.slice_rows(*inner) for weight in each] for each in (gate, up))
    down = [weight.slice_columns(*inner) for weight in down]
    layer = QuantExperts.from_weights(
        gate_up := list(map(concat_rows, zip(gate, up, strict=True))), down, dtype=torch.float16, kernel=kernel
    )
    assert all(map(torch.equal, *([w.dequantize() for w in each] for each in (layer.all_weights(), gate + up + down))))
    x, ids = torch.randn(30, 192, device=DEVICE).half(), torch.randint(5, (30, 1), device=DEVICE)
    first, second, last = (torch.stack([w.dequantize(torch.float32) for w in ws])[ids[:, 0]] for ws in (gate, up, down))
    hidden = torch.nn.functional.silu(first @ x.float()[..., None]) * (second @ x.float()[..., None])
    assert_close(layer(x, ids, torch.ones_like(ids).half()), (last @ hidden)[..., 0])
    with pytest.raises(CheckpointError, match="same input_scales"):
        QuantExperts.from_weights(
            gate_up, [replace(w, input_scales=w.input_scales * (i + 1)) for i, w in enumerate(down)]
        )


@pytest.mark.gpu
def test_first_use_in_a_graph_compiles_nothing(monkeypatch):
    weight = quantize(torch.randn(320, 320, device=DEVICE) / 320**0.5, "int4-g64+rotate")
    linear = QuantLinear.from_weight(weight, dtype=torch.float16)
    experts = QuantExperts.from_weights([concat_rows([weight] * 2)], [weight], torch.float16, activation="gelu")
    x, ids = torch.randn(5, 320, device=DEVICE).half(), torch.zeros(5, 1, dtype=torch.int32, device=DEVICE)
    monkeypatch.delattr("quantplug.kernels.cuda.runtime.jit.build")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = linear(x), experts(x, ids, ids + 1.0)
    graph.replay()
    assert all(map(torch.equal, results, (linear(x), experts(x, ids, ids + 1.0))))


def test_layers_keep_their_rotation_wherever_they_go():
    parts = [rotated(make_weight(8, 128, group=32)).slice_columns(10, 100) for _ in range(2)]
    layer, dense = QuantLinear(parts, None, torch.float32), torch.cat([w.dequantize(torch.float32) for w in parts])
    other = QuantLinear([make_weight(8, 90, bits) for bits in (2, 3)], None, torch.float32)
    other.load_state_dict(layer.state_dict())
    x = torch.randn(3, 90, requires_grad=True)
    for each in (layer, other, pickle.loads(pickle.dumps(layer)), torch.compile(layer, backend="aot_eager")):
        assert_close(y := each(x), x @ dense.T)
        assert_close(torch.autograd.grad(y.sum(), x)[0], dense.sum(0).expand(3, -1))
    assert_close(QuantEmbedding.from_weight(parts[0], torch.float32)(torch.tensor([7, 2])), dense[[7, 2]])


def test_the_rotation_spreads_outliers():
    dense = torch.randn(64, 256)
    dense[:, ::64] *= 20
    plain, turned = (signal_to_noise(dense, quantize(dense, recipe)) for recipe in ("int4-g64", "int4-g64+rotate"))
    assert turned > plain + 4


def test_calibration_balances_columns_that_differ_in_strength():
    dense = torch.randn(48, 128) * 3 ** torch.randn(128)
    x, unseen = torch.randn(2, 4000, 128) * 2 ** torch.randn(128)
    x[:, 5] = 0

    def error(recipe, is_expert=False):
        (statistics := Statistics([dense], is_expert)).add(x)
        (result,) = quantize_calibrated([statistics], Recipe.parse(recipe).scheme, torch.float32)[0]
        return relative_error(unseen @ result.weights[0].dequantize(torch.float32).T, unseen @ dense.T)

    assert error("int3-g64+rotate") < 0.7 * min(error("int3-g64"), error("int3-g64+rotate", is_expert=True))


@pytest.mark.parametrize("recipe", ["int4-g32", "int3-g64-hqq-a8", "int1", "fp8", "fp8-block", "nvfp4", "mxfp4", "nf4"])
def test_only_our_own_format_holds_a_rotation(recipe, tmp_path):
    weight = quantize(dense := torch.randn(128, 128), f"{recipe}+rotate")
    assert signal_to_noise(dense, weight) > signal_to_noise(dense, quantize(dense, recipe)) - 1
    assert str(weight.scheme).split()[0] == recipe.replace("-hqq", "") + "+rotate"
    for name in set(formats.written_formats()) - {"quantplug"}:
        with pytest.raises(CheckpointError, match="a rotation needs the format quantplug"):
            formats.encode(weight, name)
        assert not formats.named(name).holds(weight.scheme, False)
    model = quantize_model(tiny_llama(num_hidden_layers=1), f"{recipe}+rotate+head", kernel="torch")
    save_model(model, tmp_path / "model")
    assert_same_weights(load_model(tmp_path / "model", device="cpu", kernel="torch"), model)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("input_scales", None, "input_scales must be"),
        ("input_scales", lambda scales: scales / 0, "NaN or infinite"),
        ("scales", None, "'scales' is missing"),
        ("zeros", lambda zeros: zeros + 16, "exceed the codes"),
        ("weight", lambda codes: codes[1:], "no quantized weight"),
        ("weight_header", lambda header: header[1:], "no quantized weight"),
    ],
)
def test_a_damaged_layer_is_refused(name, change, cause):
    tensors, config = formats.encode(rotated(make_weight(8, 128)), "quantplug")
    tensor = tensors.pop(name)
    with pytest.raises(CheckpointError, match=cause):
        formats.decode(tensors | ({name: change(tensor)} if change else {}), config)
    with pytest.raises(CheckpointError, match="upgrade quantplug"):
        formats.format_of(config | {"version": 2})


def _load_without_quantplug(folder):
    from transformers import AutoModelForCausalLM
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

    for table in (AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING):
        table.pop("quantplug", None)
    with pytest.raises(RuntimeError, match="mismatch"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_the_command_writes_a_file_that_transformers_reads_only_with_us(tmp_path):
    from transformers import AutoModelForCausalLM

    source, out, recipe = save_tiny_llama(tmp_path / "dense"), tmp_path / "out", "int4-g64-a8+rotate+head"
    report = as_json("quantize", source, out, "--recipe", recipe, "--device", "cpu")
    assert (report["format"], report["readers"], report["schemes"]["lm_head"]) == ("quantplug", [], "int4-g64")
    expected = quantize_model(load_model(source, device="cpu"), recipe)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(out), expected)
    assert "int4-g64-a8+rotate" in json.dumps(as_json("inspect", out))
    children.call(_load_without_quantplug, str(out), log=tmp_path / "log")
    assert "needs the format quantplug" in failure(
        "quantize", out, tmp_path / "again", "--format", "compressed-tensors"
    )


def test_a_width_that_is_no_multiple_of_the_block_is_refused_by_name(tmp_path):
    source = save_tiny_llama(tmp_path / "dense", intermediate_size=96)
    message = failure("quantize", source, tmp_path / "out", "--recipe", "int4-g32+rotate", "--calibration", "self")
    assert "mlp.down_proj: +rotate needs a multiple of 64 inputs, not 96" in message


def logit_error(model, name):
    _, ids, logits = gptqmodel_fixture(name)
    return relative_error(model(torch.tensor([ids], device=model.device)).logits[0].cpu(), logits)


def test_gptqmodels_rotated_file_gives_its_logits_and_saves(tmp_path):
    model = load_model(gptqmodel_fixture("rotated")[0], dtype=torch.float16)
    assert logit_error(model, "rotated") < 3e-3
    save_model(model, tmp_path / "model")
    model.save_pretrained(tmp_path / "again")
    for name in ("model", "again"):
        assert_same_weights(load_model(tmp_path / name, dtype=torch.float16), model)


def test_gptqmodels_rotation_is_never_dropped(tmp_path):
    folder = gptqmodel_fixture("rotated")[0]
    content, tensors = (folder / "config.json").read_text(), load_file(folder / "model.safetensors")
    down = "model.layers.0.mlp.down_proj."
    layer = {key.removeprefix(down): tensors.pop(key) for key in list(tensors) if key.startswith(down)}
    with pytest.raises(CheckpointError, match="needs its full name"):
        formats.decode(layer, json.loads(content)["quantization_config"])
    (tmp_path / "config.json").write_text(content)
    save_file(tensors | {f"{down}weight": torch.zeros(128, 192)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"down_proj\.weight is dense, but 'rotation' is set"):
        load_model(tmp_path)


def test_eora_loads_as_lora():
    peft, folder = pytest.importorskip("peft"), gptqmodel_fixture("eora")[0]
    model = load_model(folder, dtype=torch.float16)
    assert logit_error(model, "eora") > 3e-2
    assert logit_error(peft.PeftModel.from_pretrained(model, folder / "eora"), "eora") < 3e-3
