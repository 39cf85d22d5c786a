"""The commands `inspect` and `generate`, and what all commands share."""

import io
import json
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from quantplug import __version__, load_model
from quantplug.layers import PackedModule
from tests.commands import as_json, command, failure
from tests.support import DATA, MODEL_FIXTURES, SMOLLM, save_tiny_llama

GPTQ = DATA / "models/gptq_v1_b3_g32_asym_actorder"
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("dense"), torch.bfloat16)


@pytest.mark.parametrize("name", MODEL_FIXTURES)
def test_inspect_foretells_what_loading_does(name, tmp_path):
    folder = DATA / "models" / name
    report, model = as_json("inspect", folder, "--dtype", "bfloat16"), load_model(folder, torch.bfloat16)
    assert not report["faults"] and name.startswith(report["format"].removeprefix("fbgemm_"))
    assert report["bytes"] == sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    layers = {layer["name"]: layer for layer in report["layers"] if layer["kernel"]}
    for module_name, module in model.named_modules():
        if isinstance(module, PackedModule):
            own = [layers.pop(key) for key in list(layers) if f"{key}.".startswith(f"{module_name}.")]
            assert {layer["kernel"] for layer in own} == set(module.kernels)
            described = sorted((layer["scheme"].removesuffix(", act-order"), tuple(layer["shape"])) for layer in own)
            assert described == sorted((str(weight.scheme), weight.shape) for weight in module.all_weights())
    assert not layers


def test_inspect_reads_no_weights(tmp_path):
    shard = shutil.copytree(GPTQ, tmp_path / "model") / "model.safetensors"
    content = shard.read_bytes()
    header_end = 8 + int.from_bytes(content[:8], "little")
    shard.write_bytes(content[:header_end] + b"\xff" * (len(content) - header_end))
    output = command("inspect", shard.parent)
    assert output == command("inspect", GPTQ) and "int3-g32, act-order" in output and "No fault" in output


@pytest.mark.parametrize(
    ("tensors", "config", "fault"),
    [
        ({f"{UP}.scales": None}, {}, f"{UP}: tensor 'scales' is missing"),
        ({f"{UP}.qweight": None}, {}, f"{UP}.weight is missing"),
        ({f"{UP}.qzeros": torch.zeros(1, 1, dtype=torch.int32)}, {}, "contradict"),
        ({"model.norm.weight": None}, {}, "model.norm.weight is missing"),
        ({}, {"intermediate_size": 32}, "does not fit the model's config"),
        ({}, {"vocab_size": 8}, "but the model's config has [8,"),
        ({}, {"quantization_config": {"bits": 11}}, "1 to 8"),
        (None, {}, "model.safetensors (Error while deserializing header: incomplete"),
    ],
)
def test_inspect_finds_faults(tensors, config, fault, tmp_path):
    shard = shutil.copytree(GPTQ, tmp_path / "model") / "model.safetensors"
    if tensors is None:
        shard.write_bytes(shard.read_bytes()[:-1])
    else:
        save_file({key: t.clone() for key, t in (load_file(shard) | tensors).items() if t is not None}, shard)
    path = shard.parent / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert fault in "\n".join(as_json("inspect", shard.parent, status=1)["faults"])


def test_generate_streams_and_reports(dense, tmp_path):
    arguments = "generate", dense, "--recipe", "int4-g64", "--prompt", "one two", "--max-new-tokens", 6, "--ignore-eos"
    results = as_json(*arguments, "--batch-size", 2, "--samples", 2, "--kv-cache", "int8")
    assert [len(tokens) for tokens in results["tokens"]] == [6] * 4 and len(set(map(tuple, results["tokens"]))) == 4
    assert all(results[key] > 0 for key in results if key.endswith(("_s", "_gb"))) and results["kernels"]
    output = command(*arguments, "--profile", tmp_path / "trace.json")
    assert as_json(*arguments)["texts"][0] in output and "Decode tokens/s" in output
    assert "quantplug::matmul" in (tmp_path / "trace.json").read_text()
    assert as_json(*arguments, "--seed", 1)["tokens"] != as_json(*arguments)["tokens"]


def test_recorded_command_reproduces_the_run(dense, tmp_path):
    record = tmp_path / "runs.jsonl"
    first = as_json("generate", dense, "--prompt=-it's", "--max-new-tokens", 5, "--seed", 7, "--record", record)
    words = shlex.split(json.loads(record.read_text())["command"])
    assert json.loads(command(*words[words.index("quantplug") + 1 :]))["tokens"] == first["tokens"]
    assert len(record.read_text().splitlines()) == 2


@pytest.mark.gpu
def test_generate_compiled_with_a_memory_snapshot(dense, tmp_path):
    options = "--compile", "--prompt-length", 9, "--recipe", "int4-g64", "--memory-snapshot", tmp_path / "memory"
    assert (
        as_json("generate", dense, *options)["kernels"][0].startswith("cuda") and (tmp_path / "memory").stat().st_size
    )


def test_chat_remembers_until_the_context_is_full(monkeypatch, capsys):
    lines = ["My name is Ada.", "", "What is my name?", "word " * 100, "What is the capital of France? " * 3]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    options = "--interactive", "--temperature", 0, "--max-new-tokens", 12, "--context", 90, "--dtype", "float32"
    answers = command("generate", SMOLLM, *options).split("\n\n")
    notices = capsys.readouterr().err
    assert "Ada" in answers[1] and "Paris" in answers[2] and "longer than" in notices and "forgotten" in notices


def test_streamed_text_has_whole_characters(monkeypatch):
    tokenizer, text = AutoTokenizer.from_pretrained(SMOLLM), "a \N{LLAMA} in \N{CJK UNIFIED IDEOGRAPH-9F8D} land"
    tokens = tokenizer(text).input_ids
    monkeypatch.setattr("quantplug.tools.decoding.Decoder.stream", lambda *_: ([token] for token in tokens))
    assert command("generate", SMOLLM).startswith(f"{text}\n\n")


@pytest.mark.parametrize(
    "name", ["int8wo+head", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("int4wo-64", "float8dq-row", "sparse"))]
)
def test_torchao_recipe(name, dense):
    pytest.importorskip("torchao")
    options = "generate", dense, "--prompt-length", 4, "--max-new-tokens", 3
    results = as_json(*options, "--recipe", f"torchao:{name}")
    assert results["model_size_gb"] != as_json(*options)["model_size_gb"] and not results["kernels"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate DENSE --recipe int4-g6e", "unknown recipe"),
        ("generate DENSE --recipe torchao:int4", "torchao's are int4wo"),
        ("generate DENSE --kernel marlin", "the kernels are"),
        ("generate DENSE --device gpu", "cannot be used here"),
        ("generate DENSE --prompt a --interactive", "give one of"),
        ("generate DENSE --prompt-length 900", "more than the 256"),
        ("generate DENSE --chat", "no chat template"),
        ("generate DENSE --batch-size 0", "--batch-size"),
        ("generate DENSE --record DENSE/absent/file", "No such file"),
        ("generate FP8", "no tokenizer"),
        ("generate", "Missing argument"),
        ("eval DENSE --text DENSE/absent", "No such file"),
        ("eval DENSE --text DENSE/model.safetensors", "not UTF-8"),
        ("inspect DENSE/absent", "neither a folder nor"),
        ("inspect DENSE --jsn", "No such option"),
    ],
)
def test_errors_take_one_line(arguments, cause, dense):
    for name, folder in {"DENSE": dense, "GPTQ": GPTQ, "FP8": DATA / "models/fp8_llama"}.items():
        arguments = arguments.replace(name, shlex.quote(str(folder)))
    assert cause in failure(*shlex.split(arguments))


def test_version():
    assert command("--version") == f"quantplug {__version__}\n"


@pytest.mark.parametrize(
    ("file", "content", "options", "cause"),
    [
        ("unread", "", ["--prompt", "\udcff"], "not UTF-8"),
        ("unread", "", ["--batch-size", 10**14], f"does not run on {10**14} x"),
        ("unread", "", ["--prompt-length", 10**14], "more than the 256"),
        ("chat_template.jinja", "{{ 1/0 }}", ["--chat"], "division by zero"),
        ("generation_config.json", '{"eos_token_id": [[1]]}', [], "eos_token_id"),
        ("config.json", {"text_config": 3}, [], "no text_config"),
    ],
)
def test_odd_input_to_generate_takes_one_line(file, content, options, cause, dense, tmp_path):
    path = shutil.copytree(dense, tmp_path / "model") / file
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    assert cause in failure("generate", path.parent, *options)


def test_config_that_asks_for_tuples(dense, tmp_path):
    path, options = shutil.copytree(dense, tmp_path / "model") / "config.json", ("--max-new-tokens", 2)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"return_dict": False}))
    assert as_json("generate", path.parent, *options)["tokens"] == as_json("generate", dense, *options)["tokens"]
