"""Every script in examples/."""

import importlib
import os
import threading

import pytest
import torch
from local_server import CPU_OPTIONS, HAS_GPU, OPTIONS, request_json
from transformers import AutoTokenizer

import quantplug
from tests import children
from tests.commands import as_json, failure
from tests.engines import LOGPROB_TOLERANCE, largest_gap, logits_of
from tests.support import DATA, SMOLLM, assert_same_weights, save_tiny_llama

IDS = list(range(3, 200, 7))


@pytest.mark.parametrize("name", ["bitblas_b4_g64_sym", "gptq_v1_b3_g32_asym_actorder"])
def test_own_server(name):
    folder = DATA / "models" / name
    with importlib.import_module("own_server").serve(folder, 0) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        answer = request_json(f"http://127.0.0.1:{server.server_port}", {"prompt": "one two", "max_tokens": 4})
    model, tokenizer = quantplug.load_model(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("one two", return_tensors="pt").input_ids.to(model.device)
    assert answer["text"] == tokenizer.decode(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :])


def _quantize_then_serve(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    options = OPTIONS | ({} if HAS_GPU else CPU_OPTIONS)
    torch.compiler.set_stance("default" if HAS_GPU else "force_eager")  # as in engines.py
    return importlib.import_module("quantize_then_serve").main(SMOLLM, folder, **options)


@pytest.mark.engine
def test_quantize_then_serve(tmp_path):
    assert "Paris" in children.call(_quantize_then_serve, tmp_path / "model")


def _use_the_toy_format(dense, out):
    """In a child, since a format stays registered."""
    toy = importlib.import_module("toy_format")
    assert as_json("quantize", dense, out, "--format", "toy", "--skip", "k_proj", "--device", "cpu")["format"] == "toy"
    report, model = as_json("inspect", out), quantplug.load_model(out, torch.float32, "cpu")
    assert (report["format"], report["faults"]) == ("toy", [])
    assert {layer["scheme"] for layer in report["layers"] if layer["kernel"]} == {"int8-g32-sym"}
    expected = quantplug.load_model(dense, torch.float32, "cpu")
    assert_same_weights(model, quantplug.quantize_model(expected, "int8-g32-sym", ["k_proj", "lm_head"]))
    assert "holds plain int8-g32-sym only" in failure(
        "quantize", dense, out / "x", "--format", "toy", "--recipe", "int4-g32"
    )
    with pytest.raises(ValueError, match="'toy' is taken"):
        quantplug.register_format(type("Rival", (toy.ToyFormat,), {}))
    return logits_of(model, IDS).tolist()


@pytest.mark.engine
def test_toy_format_works_everywhere(engines, tmp_path):
    logits = children.call(_use_the_toy_format, save_tiny_llama(tmp_path / "dense"), tmp_path / "toy")
    (served,) = engines.run(tmp_path / "toy", IDS, imports=["toy_format"])
    assert largest_gap(served, torch.tensor(logits)) <= LOGPROB_TOLERANCE
    assert "claims this toy checkpoint for quantplug" in engines.log and "serves int8-g32-sym" in engines.log
    with pytest.raises(quantplug.CheckpointError, match="quant_method is 'toy'"):
        quantplug.load_model(tmp_path / "toy")


def test_format_that_lacks_a_part_is_not_registered():
    with pytest.raises(TypeError, match=r"Half must define from_config, stored_tensors$"):
        quantplug.register_format(type("Half", (quantplug.Format,), {"name": "half", "decode": print}))


def test_train_lora(tmp_path):
    peft = pytest.importorskip("peft")
    source = save_tiny_llama(tmp_path / "dense", torch.bfloat16)
    model, losses = importlib.import_module("train_lora").main(source, tmp_path / "adapter")
    assert losses[-1] < losses[0] / 2
    reloaded = peft.PeftModel.from_pretrained(quantplug.load_model(source, recipe="int4-g64-hqq"), tmp_path / "adapter")
    ids = torch.arange(3, 20, device=model.device)[None]
    assert torch.equal(reloaded(input_ids=ids).logits, model(input_ids=ids).logits)
    with pytest.raises(RuntimeError, match="dequantize_model first"):
        reloaded.merge_and_unload()
    merged = quantplug.dequantize_model(model).float()
    expected = merged(input_ids=ids).logits
    torch.testing.assert_close(merged.merge_and_unload()(input_ids=ids).logits, expected, atol=1e-3, rtol=0)
