"""End to end through the real `vllm serve`: on the GPU if there is one, and otherwise on CPU stand-ins."""

import json
import re
from functools import partial
from statistics import fmean

import pytest
import torch
from local_server import HAS_GPU, serve
from safetensors.torch import load_file
from transformers import AutoTokenizer

import quantplug
from quantplug import quantize
from tests import children
from tests.checkpoints import write_gptq
from tests.commands import command
from tests.engines import KERNEL_LINE, LOGPROB_TOLERANCE, largest_gap, logits_of, use_stock_vllm
from tests.support import SMOLLM, tiny_llama

pytestmark = pytest.mark.engine

TEXT = "Paris is the capital of France, and its largest city. It lies on the Seine, in the north of the country."
FLOAT16 = ("--dtype", "float16") if HAS_GPU else ()


def served_logprobs(server, ids):
    """{(position, token): logprob}, for each next token of the prompt and the 5 likeliest."""
    body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 5}
    rows = server.request("/v1/completions", body)["choices"][0]["prompt_logprobs"][1:]
    assert len(rows) == len(ids) - 1
    return {
        (position, int(token)): entry["logprob"] for position, row in enumerate(rows) for token, entry in row.items()
    }


def dequantized(folder):
    return quantplug.dequantize_model(quantplug.load_model(folder, dtype=torch.float32, device="cpu"))


def save_smollm(folder, recipe, format):
    quantplug.save_model(quantplug.load_model(SMOLLM, device="cpu", recipe=recipe), folder, format)
    return folder


def test_dummy_weights_under_a_config_in_the_side_file_alone(tmp_path):
    """vLLM's own dummy head is almost zero, so only real weights that are loaded over ours show what they compute."""
    model, ids = tiny_llama(), [5, 6, 7, 8]
    real = write_gptq(
        tmp_path / "real", model, lambda name, w: quantize(w, "int2-g32-sym") if "layers" in name else None
    )
    config = json.loads((real / "config.json").read_text())
    del config["quantization_config"]
    (dummy := tmp_path / "dummy").mkdir()
    (dummy / "config.json").write_text(json.dumps(config))
    (dummy / "quantize_config.json").write_text('{"bits": 2, "group_size": 32, "sym": true}')
    flags = ("--quantization", "bitblas", "--load-format", "dummy", "--skip-tokenizer-init", *FLOAT16)
    options = {"log": tmp_path / "log", "launch": children.launch_vllm, "VLLM_SERVER_DEV_MODE": "1"}
    with serve(dummy, *flags, "--no-enable-prefix-caching", **options) as server:
        assert largest_gap(served_logprobs(server, ids), torch.zeros(len(ids), model.config.vocab_size)) <= 0.05
        server.request(
            "/collective_rpc", {"method": "update_config", "args": [{"load_config": {"load_format": "auto"}}]}
        )
        server.request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(real)}})
        assert largest_gap(served_logprobs(server, ids), logits_of(model, ids)) <= LOGPROB_TOLERANCE
    assert "serves int2-g32-sym" in server.log.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("flag", ["quantplug", "bitblas"])
def test_dense_model_is_served_on_the_tuned_kernels(flag, tmp_path):
    with serve(SMOLLM, "--quantization", flag, log=tmp_path / "log") as server:
        assert "Paris" in server.ask("What is the capital of France?")
    assert KERNEL_LINE in server.log.read_text() and "Kernel torch" not in server.log.read_text()


@pytest.mark.gpu
def test_ngram_speculation_gives_the_greedy_text(tmp_path):
    """Each token must be the reference's likeliest after those before it, or tie with that."""
    folder = save_smollm(tmp_path / "model", "int4-g64", "bitblas")
    ids, texts = AutoTokenizer.from_pretrained(folder)(f"{TEXT}\n{TEXT}\nParis is").input_ids, []
    speculation = json.dumps({"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_max": 4})
    for flags in ((), ("--speculative-config", speculation)):
        with serve(folder, *FLOAT16, *flags, log=tmp_path / "log") as server:
            body = {"prompt": ids, "max_tokens": 96, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            texts.append(server.request("/v1/completions", body)["choices"][0]["token_ids"])
            metrics = server.text("/metrics")
        logits = logits_of(dequantized(folder), ids + texts[-1])[len(ids) - 1 : -1]
        assert (logits.amax(1) - logits[range(96), texts[-1]]).max() <= LOGPROB_TOLERANCE
    accepted = float(re.search(r"^vllm:spec_decode_num_accepted_tokens_total\S* (\S+)", metrics, re.MULTILINE)[1])
    print(f"the same text: {texts[0] == texts[1]}; accepted drafts: {accepted}")
    assert accepted >= 10 and texts[0][:16] == texts[1][:16]


@pytest.mark.gpu
def test_real_model_with_compilation_and_graphs(tmp_path):
    folder = save_smollm(tmp_path / "model", "int4-g64", "bitblas")
    ids, reference = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids, dequantized(folder)
    with serve(folder, log=tmp_path / "log") as server:
        answer = server.ask("What is the capital of France?")
        served = served_logprobs(server, ids)
        # Decoding replays the captured graphs, which a prompt's logprobs do not reach.
        body = {"prompt": ids, "max_tokens": 16, "temperature": 0, "logprobs": 1, "return_token_ids": True}
        choice = server.request("/v1/completions", body)["choices"][0]
    steps = enumerate(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True), len(ids) - 1)
    served |= {(position, token): logprob for position, (token, logprob) in steps}
    places = tuple(torch.tensor(list(served)).T)
    exact, rounded = (
        logits_of(reference.to(dtype), ids + choice["token_ids"]).float().log_softmax(-1)[places]
        for dtype in (torch.float32, torch.bfloat16)
    )
    gaps, dense_gaps = (torch.tensor(list(served.values())) - exact).abs(), (rounded - exact).abs()
    print(f"answer: {answer!r}; mean logprob gap: {gaps.mean():.3f}, and {dense_gaps.mean():.3f} for dense bfloat16")
    assert "Paris" in answer
    # bfloat16 itself moves this model's logprobs by up to 0.4, also in stock vLLM, and which ones is chance.
    assert gaps.mean() <= 1.5 * dense_gaps.mean() and gaps.max() <= 2 * dense_gaps.max()
    log = server.log.read_text()
    assert KERNEL_LINE in log and "Kernel torch" not in log
    assert "torch.compile" in log and "Capturing CUDA graphs" in log


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "options"), [("bfloat16", ""), ("float16", ""), ("float16", "--calibration self")])
def test_stock_vllm_serves_what_quantize_writes(engines, dtype, options, tmp_path):
    command("quantize", SMOLLM, folder := tmp_path / "model", "--format", "gptq", *options.split())
    ids = AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    with serve(folder, "--dtype", dtype, "--enforce-eager", log=tmp_path / "log", VLLM_PLUGINS="") as server:
        answer, served = server.ask("What is the capital of France?"), served_logprobs(server, ids)
    dense = dequantized(folder)
    gap = largest_gap(served, logits_of(dense, ids))
    print(
        f"answer: {answer!r}; largest logprob gap: {gap:.3f}", *re.findall(r"Using \w+ for \w+", server.log.read_text())
    )
    assert "Paris" in answer and "quantplug serves" not in server.log.read_text()
    limit = 0.1
    if dtype == "bfloat16":  # what that type costs in this engine, with no quantization
        dense.save_pretrained(tmp_path / "dense")
        (control,) = engines.run(tmp_path / "dense", ids, dtype=dtype, enforce_eager=True, max_model_len=512)
        limit = largest_gap(control, logits_of(dense, ids)) + LOGPROB_TOLERANCE
        exact = logits_of(dense, ids).log_softmax(-1)
        means = [fmean(abs(own[place] - exact[place].item()) for place in own) for own in (served, control)]
        print(f"mean gaps, quantized and dense: {means}")  # They tell a misread file from one unlucky token.
    assert gap <= limit


def check_weights(dense_file, model):
    """Compare the weights that each projection multiplies by with the file's. Return how many were compared."""
    stored = load_file(dense_file)
    fused = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    for name, layer in layers.items():
        parent, _, leaf = name.rpartition(".")
        expected = torch.cat([stored[f"{parent}.{part}.weight"] for part in fused.get(leaf, [leaf])])
        identity = torch.eye(layer.input_size, dtype=torch.bfloat16, device="cuda")
        used = layer.quant_method.apply(layer, identity).T.float().cpu()
        torch.testing.assert_close(used, expected, rtol=2**-7, atol=0)  # the scale is rounded, and then the product
    return len(layers)


@pytest.mark.gpu
def test_stock_vllm_serves_the_files_weights_in_bfloat16(engines, tmp_path, monkeypatch):
    """Check the weights themselves, since in that type the largest logprob gap moves by 0.1 from run to run."""
    command("quantize", SMOLLM, folder := tmp_path / "model", "--format", "gptq")
    dense = dequantized(folder)
    dense.save_pretrained(tmp_path / "dense")
    use_stock_vllm(monkeypatch)
    steps = [{"ask": partial(check_weights, tmp_path / "dense/model.safetensors")}]
    (compared,) = engines.run(folder, [], steps, dtype="bfloat16", enforce_eager=True)
    assert compared == 4 * dense.config.num_hidden_layers and "quantplug serves" not in engines.log
