"""The models of benchmarks/tokens.py, at toy sizes: vLLM loads their files, which mean what the reference computes."""

import json
import multiprocessing
import os
from unittest import mock

import architectures
import figures
import pytest
import release_check
import stock_loading
import tokens
import torch
import turns
from gates import wait_for
from loads import CHECKED_TOKENS, engine_options, random_prompts
from local_server import HAS_GPU
from safetensors.torch import load_file, save_file
from shapes import SHAPES, reference_logprobs, write_checkpoint
from sides import DENSE, FP8, INT4, RECIPE, SIDES
from traces import Kernel, busy_microseconds, graph_microseconds, layer_microseconds
from transformers import AutoModelForCausalLM

from tests.engines import logits_of

IDS = list(range(3, 250, 11))


def write_both(name, folder):
    for files in (INT4, DENSE):
        (folder / files.format).mkdir(parents=True)
        write_checkpoint(folder / files.format, SHAPES[name].toy(), files.recipes, files.format)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        *(("Llama-3.1-8B", 8), ("Qwen3-32B", 33), ("Qwen3-30B-A3B", 31), ("Qwen3.5-27B", 27)),
        *(("Qwen3.5-35B-A3B", 35), ("Gemma-4-31B", 31), ("gpt-oss-20b", 21)),
    ],
)
def test_a_shape_has_the_size_of_its_model(name, billions):
    assert round(SHAPES[name].checkpoint_bytes(16) / 2e9) == billions


@pytest.mark.parametrize("name", SHAPES)
def test_the_reference_is_the_model_of_the_dense_files(name, tmp_path):
    write_checkpoint(tmp_path, SHAPES[name].toy(), DENSE.recipes, "dense")
    tensors = {key: tensor for file in tmp_path.glob("*.safetensors") for key, tensor in load_file(file).items()}
    save_file(tensors, tmp_path / "model.safetensors")  # transformers reads several files only by an index
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = logits_of(model, IDS)[:-1].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    torch.testing.assert_close(reference_logprobs(SHAPES[name].toy(), RECIPE, IDS), expected, atol=1e-4, rtol=0)


def test_a_steps_time_is_that_of_the_median_graph():
    """Each replay has three kernels that overlap. The first replay, and a kernel outside them, do not count."""
    kernels = [Kernel("sample", 0, 1, launch=0)]
    for launch, step in enumerate((50, 3, 2, 4), 1):
        starts = [1000 * launch + index * step for index in range(3)]
        kernels += [Kernel("gemm", start, start + 2 * step, launch) for start in starts]
    assert graph_microseconds(kernels) == 12
    assert busy_microseconds(kernels) == 1 + 4 * (50 + 3 + 2 + 4)


def test_a_layers_time_is_that_of_the_median_step():
    kernels = []
    for duration in (50, 3, 2, 4, 1):
        for name in ("gemm", "write_tokens") * 4:
            start = kernels[-1].end if kernels else 0
            kernels.append(Kernel(name, start, start + duration, launch=0))
    assert layer_microseconds(kernels, layers=4) == 6


def test_a_small_gpu_gets_the_sides_that_fit_and_hears_of_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (23 * 2**30, 24 * 2**30))
    monkeypatch.setattr(turns.shutil, "disk_usage", lambda _: mock.Mock(free=2**40))
    options, model, sides = tokens.parse(release_check.HEADLINE["long-answers"].split()[1:])
    assert list(turns.sides_that_fit(sides, model, options.load, tmp_path)) == ["quantplug-a8-kv4"]
    assert figures.results_in(capsys.readouterr().out)["unfit"] == [
        f"Stock {title}, int8 head, FP8 cache does not fit: it needs about {size} GiB of GPU memory, where 23 are free."
        for title, size in (("FP8 weights", 29), ("Humming", 30))
    ]


def pass_the_gates(side, model, load, options, folder, gate, log):
    os.environ["BENCHMARK_GATE"] = str(gate)
    for signal in ("files", "load", "go"):
        wait_for(signal)
        assert (folder / "config.json").exists()
        with (gate.parent / "events").open("a") as events:
            print(signal, gate.name, file=events)


@pytest.fixture
def statuses(tmp_path, monkeypatch):
    """The exit statuses of three sides in two groups, whose engines only pass their gates."""
    monkeypatch.setattr(turns, "measure", pass_the_gates)
    monkeypatch.setattr(turns, "groups_that_fit", lambda *_: [["quantplug", "fp8"], ["gptq"]])
    monkeypatch.setattr(turns, "multiprocessing", mock.Mock(get_context=lambda _: multiprocessing.get_context("fork")))
    sides = {name: SIDES[name] for name in ("quantplug", "gptq", "fp8")}
    return turns.run_sides(sides, SHAPES["Llama-3.1-8B"].toy(), "chat", tmp_path, tmp_path)


def test_engines_find_their_files_and_nothing_loads_beside_a_turn(statuses, tmp_path):
    assert list(statuses) == [("quantplug", 0), ("fp8", 0), ("gptq", 0)]
    assert (tmp_path / "events").read_text().splitlines()[5:] == ["go quantplug", "go fp8", "load gptq", "go gptq"]


def test_no_engine_is_left_waiting_for_files_that_cannot_be_written(statuses, monkeypatch):
    others = set(multiprocessing.active_children())
    monkeypatch.setattr(turns, "write_checkpoint", mock.Mock(side_effect=OSError("the disk is full")))
    with pytest.raises(OSError, match="disk is full"):
        next(statuses)
    assert set(multiprocessing.active_children()) <= others


def test_only_a_side_with_the_right_logprobs_keeps_its_figures(tmp_path, monkeypatch, capsys):
    """The side `gptq` fails after its first figure, and `fp8` before it."""
    model = SHAPES["Llama-3.1-8B"].toy()
    right = reference_logprobs(model, RECIPE, random_prompts(model, 1, CHECKED_TOKENS)[0])
    outcomes = {"quantplug": (0, right), "humming": (0, right + 1), "gptq": (1, right), "fp8": (1, None)}

    def run_sides(*_):
        for name, (status, logprobs) in outcomes.items():
            (tmp_path / name).mkdir()
            (tmp_path / f"{name}.log").write_text("ValueError: the cause\n" + "| and more |\n" * 1000)
            if logprobs is not None:
                result = {"logprobs": logprobs.tolist(), "figures": {"a": "1"} if status else {"a": "2", "b": "3"}}
                (tmp_path / name / "result.json").write_text(json.dumps(result))
            yield name, status

    monkeypatch.setattr(tokens, "run_sides", run_sides)
    table, failed = tokens.compare(SIDES, model, "chat", tmp_path, tmp_path)
    assert table.splitlines()[2:] == ["| quantplug, 4 bits | 2 | 3 | 0.000 |", "| Stock GPTQ | 1 |  | 0.000 |"]
    assert failed == ["humming", "gptq", "fp8"]
    output = capsys.readouterr().out
    absent = ["Stock FP8 weights", "Stock GPTQ", "Stock Humming"]
    assert "the cause" in output and figures.results_in(output) == {"tables": [], "absent": absent, "unfit": []}


def stock_methods(step, folder):
    """Load the side `fp8-head` as an H100 would, and return each kind of layer's method, or the head's kernel."""
    from vllm.model_executor.kernels.linear.mixed_precision.machete import MacheteLinearKernel
    from vllm.model_executor.layers.quantization import get_quantization_config

    arguments = [word for word in release_check.HEADLINE[step].split()[1:] if word != "--mtp"]
    options, model, sides = tokens.parse([*arguments, "--sides", "fp8-head"])
    write_checkpoint(folder, model.toy(), FP8.recipes, FP8.format)
    given = engine_options(sides["fp8-head"], model.toy(), options.load)
    with (
        stock_loading.choosing_kernels_for_an_h100(get_quantization_config(FP8.format)),
        stock_loading.choosing_kernels_for_an_h100(get_quantization_config("online")),
        mock.patch.multiple(MacheteLinearKernel, __init__=lambda *_, **__: None, process_weights_after_loading=id),
    ):
        loaded = architectures.load(folder, 0, 1, **given, dtype="bfloat16")
    methods = {name.rpartition(".")[2]: getattr(each, "quant_method", None) for name, each in loaded.named_modules()}
    return {name: getattr(method, "kernel_cls", type(method)).__name__ for name, method in methods.items()}


@pytest.mark.engine
@pytest.mark.skipif(HAS_GPU, reason="its GPU is only described")
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ("hybrid", {"in_proj_qkvz": "CompressedTensorsLinearMethod", "in_proj_ba": "UnquantizedLinearMethod"}),
        ("mixture", {"routed_experts": "CompressedTensorsW8A8Fp8MoEMethod", "gate": "UnquantizedLinearMethod"}),
    ],
)
def test_stock_vllm_takes_the_headlines_fp8_files_with_an_int8_head(engines, step, expected, tmp_path):
    methods = engines.call(stock_methods, step, tmp_path)
    assert methods.items() >= (expected | {"lm_head": "MacheteLinearKernel"}).items()


def compare_in_vllm(folder):
    """Return, by shape, the tensors in which our model of the 4-bit files differs from stock's of the dense ones."""
    options = {"additional_config": {"gdn_prefill_backend": "triton"}}
    faults = {}
    for name in reversed(SHAPES):  # a mixture comes first, so that vLLM makes the group of ranks for experts
        ours = architectures.load(folder / name / "gptq", 0, 1, quantization="quantplug", **options)
        stock = architectures.load(folder / name / "dense", 0, 1, **options)
        held = architectures.held_weights(ours)
        faults[name] = [
            key
            for key, dense in stock.named_parameters()
            if not torch.allclose(held[key].float(), dense.float(), rtol=0.01)
        ]
    return faults


@pytest.mark.engine
def test_vllm_loads_the_files_of_every_shape(engines, tmp_path):
    for name in SHAPES:
        write_both(name, tmp_path / name)
    assert engines.call(compare_in_vllm, tmp_path) == {name: [] for name in SHAPES}
