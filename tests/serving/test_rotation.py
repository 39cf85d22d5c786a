"""Calibrated and rotated checkpoints in the real engine."""

import os
import subprocess
import sys

import pytest
import torch
from local_server import HAS_GPU

from quantplug import dequantize_model, quantize_model, save_model
from tests.checkpoints import write_lora
from tests.children import ENVIRONMENT
from tests.engines import LOGPROB_TOLERANCE, inherent_gap, largest_gap, logits_of, several_ranks, use_stock_vllm
from tests.support import gptqmodel_fixture, tiny_llama, tiny_model

pytestmark = pytest.mark.engine
each_size = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=several_ranks)])
IDS = list(range(3, 200, 7))


def write_calibrated(model, folder, recipe, format):
    """Returns its dense twin."""
    limit, model.config.max_position_embeddings = model.config.max_position_embeddings, 16  # for short samples
    quantize_model(model, recipe, calibration="self", kernel="torch")
    model.config.max_position_embeddings = limit
    save_model(model, folder, format)
    return dequantize_model(model).float()


@each_size
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_our_rotation_is_served_with_no_flag(engines, kind, ranks, tmp_path):
    """Two ranks cut a block of the down projection."""
    torch.manual_seed(0)
    model = tiny_llama(num_key_value_heads=2) if kind == "llama" else tiny_model(kind)
    twin = write_calibrated(model.half(), tmp_path / "model", "int4-g32+rotate", "quantplug")
    has_lora = (kind, ranks) == ("llama", 1)
    steps = [{"lora": write_lora(tmp_path / "adapter", twin)} if has_lora else {}]
    options = {"enable_lora": True, "max_lora_rank": 8} if has_lora else {}
    (served,) = engines.run(tmp_path / "model", IDS, steps, tensor_parallel_size=ranks, **options)
    assert largest_gap(served, logits_of(twin, IDS)) <= LOGPROB_TOLERANCE and "int4-g32+rotate" in engines.log


def test_stock_vllm_refuses_it(tmp_path):
    """In a new interpreter, since those that run our engines have loaded the plugin."""
    save_model(quantize_model(tiny_llama().half(), "int4-g64-sym+rotate"), tmp_path / "model")
    command = [sys.executable, "-c", "import sys, vllm; vllm.LLM(sys.argv[1])", tmp_path / "model"]
    variables = os.environ | ENVIRONMENT | {"VLLM_PLUGINS": "" if HAS_GPU else "cpu_standins"}
    assert (
        "Unknown quantization method: quantplug"
        in subprocess.run(command, env=variables, capture_output=True, text=True).stderr
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "format"),
    [("int4-g64-sym", "gptq"), ("int4-g64", "compressed-tensors"), ("int4-g128-sym-a8", "compressed-tensors")],
)
def test_stock_vllm_serves_a_calibrated_file_with_no_rotation(engines, recipe, format, tmp_path, monkeypatch):
    """Half of the symmetric scales are negative. Stock's kernel for FP8 activations takes only bfloat16."""
    has_fp8 = recipe.endswith("-a8")
    dtype = torch.bfloat16 if has_fp8 else torch.float16
    model = tiny_llama(hidden_size=256, intermediate_size=512, num_key_value_heads=2, initializer_range=0.04)
    twin = write_calibrated(model.to(dtype), tmp_path / "model", recipe, format)
    use_stock_vllm(monkeypatch)
    (served,) = engines.run(tmp_path / "model", IDS, dtype=dtype, enforce_eager=True)
    inherent = inherent_gap(twin, IDS, served, dtype, has_fp8)
    assert largest_gap(served, logits_of(twin, IDS)) <= 2 * inherent
    assert "Kernel cuda" not in engines.log


@each_size
def test_gptqmodels_rotation_is_served_with_no_flag(engines, ranks):
    folder, ids, logits = gptqmodel_fixture("rotated")
    (served,) = engines.run(folder, ids, tensor_parallel_size=ranks, max_model_len=64)
    assert largest_gap(served, logits) <= LOGPROB_TOLERANCE


def test_eora_is_served_as_lora(engines):
    folder, ids, logits = gptqmodel_fixture("eora")
    options = {"quantization": "quantplug", "enable_lora": True, "max_lora_rank": 8, "max_model_len": 64}
    plain, adapted = engines.run(folder, ids, [{}, {"lora": folder / "eora"}], **options)
    assert largest_gap(adapted, logits) <= LOGPROB_TOLERANCE < largest_gap(plain, logits)
