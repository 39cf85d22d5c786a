"""The decoding loop of `quantplug generate`, against one plain pass over the same tokens."""

import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM

from quantplug import quantize_model
from quantplug.tools.decoding import Decoder, Int8Layer, Sampling
from quantplug.tools.generate import Run, size_of, summarize, timed_run, weight_bytes_per_step
from tests.support import DEVICE, tiny_llama, tiny_moe


def sliding_window():
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 208}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 4, "initializer_range": 0.09}
    return MistralForCausalLM(MistralConfig(**sizes, **heads)).eval()


@pytest.mark.parametrize("make", [tiny_llama, sliding_window, tiny_moe])
@pytest.mark.parametrize(("compile", "int8"), [(False, False), (False, True), (True, False), (True, True)])
def test_greedy_tokens_are_the_likeliest(make, compile, int8, monkeypatch):
    if DEVICE == "cpu":  # tracing is what can go wrong here; inductor would need a C++ compiler
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, options, **rest: real(function, **rest, backend="eager"))
    torch.compiler.reset()
    model = quantize_model(make().to(DEVICE, torch.float16), "int4-g64+embeddings")
    decoder = Decoder(model, 2, 24, Sampling(), compile=compile, int8=int8)
    for length in (9, 3):  # the second must not see the first
        prompts = torch.randint(208, (2, length), device=DEVICE)
        tokens = torch.tensor(list(decoder.stream(prompts, 12)), device=DEVICE).T
        logits = model(torch.cat([prompts, tokens], 1)).logits[:, length - 1 : -1]
        assert (logits.amax(-1) - logits.gather(-1, tokens[..., None])[..., 0]).max() <= (0.1 if int8 else 0.02)
    with pytest.raises(ValueError, match="do not fit"):
        next(decoder.stream(prompts, 22))


@pytest.mark.gpu
def test_a_graph_samples_anew_at_each_step_and_follows_the_seed():
    decoder = Decoder(quantize_model(tiny_llama().cuda().half()), 1, 64, Sampling(100, 50), compile=True)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([token for (token,) in decoder.stream(torch.tensor([[5]]), 40)])
    assert runs[0] == runs[1] != runs[2] and len(set(runs[0])) > 20


def test_sampling_follows_the_tempered_top_k():
    logits = torch.tensor([0.0, 2, 1, 3])
    shares = Sampling(2, 3)(logits.expand(40_000, 4)).flatten().bincount() / 40_000
    torch.testing.assert_close(shares, torch.cat([torch.zeros(1), (logits[1:] / 2).softmax(0)]), atol=0.01, rtol=0)


def test_int8_cache_holds_bytes():
    layer, keys = Int8Layer(8), torch.randn(1, 2, 3, 64)
    held, zeros = layer.update(keys, torch.zeros_like(keys))
    assert layer.keys.dtype == layer.values.dtype == torch.int8 and not zeros.any()
    assert ((held[:, :, :3] - keys).abs() <= keys.abs().amax(-1, keepdim=True) / 253).all()


def test_figures_count_no_token_past_the_end():
    run = timed_run(iter([[1, 2], [9, 3], [4, 9], [5, 6]]), end_tokens={9})
    assert run.tokens == [[1, 9], [2, 3, 9]]
    model = tiny_llama()
    figures = summarize([Run(run.tokens, first_token_seconds=1, seconds=3)], model)
    assert (figures["decode_tokens_per_s"], figures["total_tokens_per_s"]) == (3 / 2, 5 / 3)
    assert figures["achieved_gb_per_s"] * 1e9 == pytest.approx(size_of(model) - 208 * 128 * 4)
    mixture = tiny_moe()
    assert weight_bytes_per_step(mixture, 1) < weight_bytes_per_step(mixture, 100) < size_of(mixture)
