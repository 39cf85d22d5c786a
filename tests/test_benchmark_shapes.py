"""The models of benchmarks/tokens.py, at toy sizes: vLLM loads their files, which mean what the reference computes."""

from dataclasses import replace

import architectures
import pytest
import torch
from safetensors.torch import load_file, save_file
from shapes import SHAPES, reference_logprobs, write_checkpoint
from tokens import DENSE, INT4, Kernel, busy_microseconds, graph_microseconds
from transformers import AutoModelForCausalLM

from tests.engines import logits_of

TOY_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
TOY_SIZES |= {"head_dim": 32, "global_head_dim": 64, "num_global_key_value_heads": 1}
TOY_SIZES |= {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
TOY_SIZES |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
TOY_SIZES |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
IDS = list(range(3, 250, 11))


def toy(name):
    shape = SHAPES[name]
    sizes = {key: TOY_SIZES.get(key, size) for key, size in shape.sizes.items()}
    return replace(shape, layers=4, vocabulary=512, sizes=sizes)


def write_both(name, folder):
    for recipes, format in ((INT4, "gptq"), (DENSE, "dense")):
        (folder / format).mkdir(parents=True)
        write_checkpoint(folder / format, toy(name), recipes, format)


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
    write_checkpoint(tmp_path, toy(name), DENSE, "dense")
    tensors = {key: tensor for file in tmp_path.glob("*.safetensors") for key, tensor in load_file(file).items()}
    save_file(tensors, tmp_path / "model.safetensors")  # transformers reads several files only by an index
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = logits_of(model, IDS)[:-1].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]
    torch.testing.assert_close(reference_logprobs(toy(name), INT4[0], IDS), expected, atol=1e-4, rtol=0)


def test_a_steps_time_is_that_of_the_median_graph():
    """Each replay has three kernels that overlap. The first replay, and a kernel outside them, do not count."""
    kernels = [Kernel("sample", 0, 1, launch=0)]
    for launch, step in enumerate((50, 3, 2, 4), 1):
        starts = [1000 * launch + index * step for index in range(3)]
        kernels += [Kernel("gemm", start, start + 2 * step, launch) for start in starts]
    assert graph_microseconds(kernels) == 12
    assert busy_microseconds(kernels) == 1 + 4 * (50 + 3 + 2 + 4)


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
