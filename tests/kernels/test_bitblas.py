"""The kernel on the BitBLAS library. What needs the library itself needs a GPU too."""

import subprocess

import pytest
import torch

from quantplug import KernelError, OptionError, QuantLinear, decode, quantize
from quantplug.kernels import KERNELS, Spec
from quantplug.kernels.bitblas import kernel, library, tuning_for
from quantplug.kernels.bitblas.builder import check
from quantplug.kernels.bitblas.library import Problem, operands
from quantplug.packing import deinterleave
from quantplug.scheme import Scheme
from quantplug.weight import QuantWeight
from tests.support import assert_right, make_weight, read_fixture

CPU = torch.device("cpu")
PROBLEM = Problem(32, 64, 4, 32, "float16", (16,), interleaved=True)
needs_library = pytest.mark.skipif(library.why_unusable() is not None, reason="needs the bitblas extra")


def right_operator(x, tensors, out):
    codes = deinterleave(tensors["qweight"].view(32, -1), 4)
    weight = QuantWeight(Scheme(4, 32, "float"), 64, codes, tensors["scales"], tensors["zeros"])
    out.copy_(x.float() @ weight.dequantize(torch.float32).T)


def wrong_in_one_value(x, tensors, out):
    right_operator(x, tensors, out)
    out[-1, -1] += len(x) > 1000


def skipping_a_partial_tile(x, tensors, out):
    whole = max(len(x) // 16 * 16, min(len(x), 16))
    right_operator(x[:whole], tensors, out[:whole])


def writing_past_the_end(x, tensors, out):
    right_operator(x, tensors, out)
    out.as_strided((out.numel() + 1,), (1,))[-1] = 0


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (wrong_in_one_value, "wrong at 1023 tokens"),
        (skipping_a_partial_tile, "wrong at 17 tokens"),
        (writing_past_the_end, "writes outside"),
    ],
)
def test_check_tells_right_from_wrong(operator, message):
    check(right_operator, PROBLEM, CPU)
    with pytest.raises(KernelError, match=message):
        check(operator, PROBLEM, CPU)


@pytest.mark.parametrize("name", ["gen1_b4_g32_asym", "gen2_b2_g32_asym", "gen2_b4_g32_asym_bf16", "gen2_b8_g128_asym"])
def test_codes_are_in_the_library_s_own_order(name):
    tensors, config, _, _ = read_fixture(f"bitblas/{name}")
    dtype = tensors["scales"].dtype
    codes = operands(decode(tensors, config), dtype, dtype == torch.float16 and config["bits"] < 8)["qweight"]
    assert torch.equal(codes, tensors["qweight"].view(torch.uint8).flatten())


@pytest.fixture
def asked(monkeypatch):
    """Stand in for the library with `right_operator`, and return the list of problems that it is asked for."""
    problems = []
    monkeypatch.setattr(library, "operator_for", lambda problem, device: problems.append(problem) or right_operator)
    for cached in ("_operators", "_fastest_working_spec"):
        monkeypatch.setattr(kernel, cached, getattr(kernel, cached).__wrapped__)
    monkeypatch.setattr(KERNELS["bitblas"], "rejects", kernel.rejects_weight)
    monkeypatch.setenv("QUANTPLUG_KERNEL", "bitblas")
    return problems


@pytest.mark.parametrize("zero", ["symmetric", "integer", "float"])
def test_restores_the_weight_and_cuts_large_batches(zero, asked):
    weight = make_weight(32, 64, 4, 32, zero)
    prepared = KERNELS["bitblas"].prepare(weight, torch.float16)
    torch.testing.assert_close(KERNELS["bitblas"].restore(prepared).tensors(), weight.tensors(), rtol=0, atol=0)
    x = torch.randn(64, 2049).half().T
    bias = torch.randn(32).half()
    assert_right(KERNELS["bitblas"].matmul(x, prepared, bias), x, weight, bias)


@pytest.mark.parametrize(
    ("weight", "reason"),
    [
        (make_weight(32, 64, 3, 32), "1, 2, 4 or 8 bits"),
        (quantize(torch.ones(32, 64), "fp8"), "1, 2, 4 or 8 bits"),
        (make_weight(32, 64, 4, 32, shuffled=True), "consecutive"),
        (make_weight(32, 80, 4, 32), "whole"),
        (make_weight(24, 64, 4, 32), "multiples of 16"),
        (make_weight(32, 64, 4, 32, dtype=torch.float32), "would round the scales"),
    ],
    ids=str,
)
def test_weights_that_it_refuses(weight, reason):
    assert reason in kernel.rejects_weight(weight, torch.float16)


@pytest.mark.parametrize(
    ("version", "reason"), [("0.0.1.dev15", "not 0.0.1.dev15"), ("0.2.0", "not 0.2.0"), ("0.1.0.post1", "nvcc")]
)
def test_version_and_compiler_are_checked(version, reason, monkeypatch):
    monkeypatch.setattr(library.metadata, "version", lambda name: version)
    monkeypatch.setenv("PATH", "")
    assert reason in library.why_unusable()


def test_the_method_s_attributes_ask_for_tuning(asked, monkeypatch):
    from quantplug.methods import BitBLASConfig, BitBLASLinearMethod

    def batches_tuned_for(**attributes):
        layer = torch.nn.Module()
        method = BitBLASLinearMethod(BitBLASConfig(4, 32, is_sym=True))
        vars(method).update(attributes)
        method.create_weights(layer, 64, [32], 64, 32, torch.float16)
        for parameter in (layer.qweight, layer.scales):
            parameter.data.fill_(1)
        asked.clear()
        method.process_weights_after_loading(layer)
        return sorted(size for problem in asked if problem.tuned for size in problem.batches)

    assert batches_tuned_for() == []
    assert batches_tuned_for(ENABLE_TUNING=True, OPT_FEATURES=[64, 1, 16]) == [1, 16, 64]
    with pytest.raises(ValueError, match="positive integers"):
        batches_tuned_for(ENABLE_TUNING=True, OPT_FEATURES=[0])
    monkeypatch.setenv("QUANTPLUG_BITBLAS_TUNING", "1")
    assert batches_tuned_for() == BitBLASLinearMethod.OPT_FEATURES
    monkeypatch.setenv("QUANTPLUG_BITBLAS_TUNING", "yes")
    with pytest.raises(OptionError, match="0 or 1"):
        batches_tuned_for()


def test_slower_operators_serve_with_a_warning_and_the_last_refusal_gives_every_reason(asked, monkeypatch, caplog):
    def operator_for(problem, device):
        if problem.tuned or problem.interleaved or problem.bits == 2:
            raise KernelError(f"no {problem}")

    monkeypatch.setattr(library, "operator_for", operator_for)
    weight = make_weight(32, 64, 4, 32)
    with tuning_for([16]):
        prepared = KERNELS["bitblas"].prepare(weight, torch.float16)
    assert not prepared.spec.tuned_for and torch.equal(prepared.tensors["qweight"], weight.codes.flatten())
    assert "Using slower operators" in caplog.text and caplog.text.count("no 32 x 64") == 3
    with pytest.raises(KernelError, match=r"cannot serve.*\(interleaved codes\); no .*\(plain codes\)"):
        QuantLinear.from_weight(make_weight(32, 64, 2, 32))


def test_a_failed_builder_s_reason_is_passed_on(monkeypatch):
    ended = subprocess.CompletedProcess([], 1, 'a.cu(2): error: "x" is undefined\n', "noise\nit does not build\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: ended)
    with pytest.raises(KernelError, match=r'^it does not build \("x" is undefined\)$'):
        library._run_builder(PROBLEM, CPU)


STAND_IN = """
import os

open("out.log", "w").close()  # as importing the library does
os.write(2, b"the stand-in ran")
os._exit(1)
"""


def test_the_builder_finds_our_modules_and_leaves_the_users_folder_alone(tmp_path, monkeypatch):
    (tmp_path / "out.log").write_text("a server's log")
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/sitecustomize.py").write_text(STAND_IN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("modules")
    with pytest.raises(KernelError, match="the stand-in ran"):
        library._run_builder(PROBLEM, CPU)
    assert (tmp_path / "out.log").read_text() == "a server's log"


@pytest.mark.gpu
@needs_library
@pytest.mark.parametrize(
    ("bits", "zero", "dtype"),
    [(4, "symmetric", "float16"), (2, "float", "float16"), (8, "integer", "float16"), (4, "integer", "bfloat16")],
)
def test_large_layer_is_right(bits, zero, dtype, monkeypatch, caplog):
    monkeypatch.setenv("QUANTPLUG_KERNEL", "bitblas")
    weight = make_weight(4096, 4096, bits, 128, zero, dtype=getattr(torch, dtype), device="cuda")
    bias = torch.randn(4096).to(weight.scales)
    layer = QuantLinear.from_weight(weight, bias)
    assert list(layer.kernels) == ["bitblas"]
    for tokens in (1, 3, 16, 129, 1025):
        x = torch.randn(tokens, 4096).to(bias)
        assert_right(layer(x), x, weight, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert_right(y, x, weight, bias)
    assert "refused" not in caplog.text


@pytest.mark.gpu
@needs_library
def test_the_library_writes_nothing_into_the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problem = Problem(1024, 1024, 4, 128, "float16", (1,), interleaved=True)
    assert library._run_builder(problem, torch.device("cuda", 0))
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@needs_library
def test_operator_that_the_library_gets_wrong_is_refused(caplog):
    weight = make_weight(48, 256, 4, 32, device="cuda")
    x = torch.randn(5, 256).half().cuda()
    layer = QuantLinear.from_weight(weight, kernel="bitblas")
    print(caplog.text)
    assert "48 x 256 for batches (interleaved codes) is refused, as it is wrong" in caplog.text
    assert_right(layer(x), x, weight)


@pytest.mark.gpu
@needs_library
def test_tuned_operator_is_right_and_is_kept_in_the_database(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("QUANTPLUG_CACHE_DIR", str(tmp_path / "own"))
    weight = make_weight(1024, 1024, device="cuda")
    x = torch.randn(1, 1024).half().cuda()
    with tuning_for([1]):
        layer = QuantLinear.from_weight(weight, kernel="bitblas")
    assert_right(layer(x), x, weight)
    assert Spec.parse(layer.parts[0].spec).tuned_for == (1,) and "refused" not in caplog.text
    (stored,) = tmp_path.glob(".cache/bitblas/*/*/*.so")
    problem = Problem(1024, 1024, 4, 128, "float16", (1,), interleaved=True, tuned=True)
    assert library._run_builder(problem, x.device) == stored.read_bytes()
