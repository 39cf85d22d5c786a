"""Every script in examples/."""

import importlib
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from local_server import CPU_ENVIRONMENT, CPU_OPTIONS, HAS_GPU, OPTIONS, PRIVATE_ENVIRONMENT, request_json
from support import DATA, SMOLLM, save_tiny_llama
from transformers import AutoTokenizer

import quantplug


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
    os.environ |= PRIVATE_ENVIRONMENT | ({} if HAS_GPU else CPU_ENVIRONMENT) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    return importlib.import_module("quantize_then_serve").main(
        SMOLLM, folder, **OPTIONS | ({} if HAS_GPU else CPU_OPTIONS)
    )


@pytest.mark.engine
def test_quantize_then_serve(tmp_path):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert "Paris" in pool.submit(_quantize_then_serve, tmp_path / "model").result()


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
