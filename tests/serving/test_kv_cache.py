"""`--kv-cache-dtype quantplug_int4` in the real engine: on our kernels with a GPU, and otherwise on the reference."""

import copy
import sys
from multiprocessing import get_context

import pytest
import torch
from local_server import HAS_GPU, serve
from transformers import AutoConfig, AutoModelForCausalLM

from quantplug import OptionError
from quantplug.hf.kv_cache import KVCache, simulate_kv_cache
from quantplug.kernels.attention import page_bytes
from tests import children
from tests.engines import several_ranks, sleep_then_wake, start_engine
from tests.serving.kv_audit import CACHE, generate, needs_vllm_0_36, run_audited
from tests.serving.test_drafters import engine_options, write_pair
from tests.support import CACHED_SIZES, tiny_cached_model

pytestmark = [pytest.mark.engine, needs_vllm_0_36]

PROMPT = list(range(3, 60))
SMALL_CACHE = {"kv_cache_memory_bytes": 1_000_000, "num_gpu_blocks_override": 10}
CROWDING = {"prefix hit", "resumed", "later chunk", "block reused"}
EIGHT_DRAFTS = {"method": "ngram", "num_speculative_tokens": 8}
BFLOAT16_ON_GPU = {"dtype": "bfloat16"} if HAS_GPU else {}


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "options", "events"),
    [
        ("llama", {}, {"no row"}),
        pytest.param("llama", {"tensor_parallel_size": 2}, set(), marks=several_ranks),
        ("gemma2", {"num_gpu_blocks_override": 18} | BFLOAT16_ON_GPU, set()),
        ("gpt_oss", {"num_gpu_blocks_override": 18, "quantization": "quantplug"} | BFLOAT16_ON_GPU, set()),
        ("gemma4_text", {"num_gpu_blocks_override": 18} | BFLOAT16_ON_GPU, {"shared read"}),
        ("nemotron_h", {}, set()),
        pytest.param("llama", {"quantization": "fp8_per_channel"}, set(), marks=pytest.mark.gpu),
    ],
    ids=["plain", "two ranks", "window and cap", "sinks", "shared caches", "hybrid", "stock weights"],
)
def test_in_a_crowded_engine_each_request_reads_its_own_keys(engines, tmp_path, kind, options, events):
    seen = engines.call(run_audited, saved(tiny_cached_model(kind), tmp_path), 1, 10, SMALL_CACHE | options)
    assert seen.keys() >= CROWDING | events


@pytest.mark.parametrize(
    "kind", ["llama", *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("ngram", "glm4_moe", "qwen3_5_text"))]
)
def test_no_request_reads_a_rejected_draft(engines, tmp_path, monkeypatch, kind):
    """Only the GPU's model runner can speculate. With Triton's interpreter, vLLM takes that runner for a CPU too."""
    if not HAS_GPU:
        monkeypatch.setattr(children, "context", lambda: get_context("spawn"))
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pair = write_pair(tmp_path, "llama" if kind == "ngram" else kind, is_quantized=False)
    if kind == "ngram":
        pair.speculation = {"method": "ngram", "num_speculative_tokens": 7, "prompt_lookup_min": 1}
    options = engine_options(pair, None) | BFLOAT16_ON_GPU | {"num_gpu_blocks_override": 24 if "qwen" in kind else 12}
    assert engines.call(run_audited, pair.target, 0, 6, options).keys() >= {"rejected draft", "accepted draft"}


def decode(model, lengths, options):
    """Continue prompts of one token together, and return each text with its new tokens' five best logprobs."""
    engine = start_engine(model, **CACHE | options)
    outputs = generate(engine, [[first] for first in range(1, len(lengths) + 1)], lengths, logprobs=5)
    engine.llm_engine.engine_core.shutdown()
    return [
        (
            [*output.prompt_token_ids, *output.outputs[0].token_ids],
            {
                (at, token): each.logprob
                for at, row in enumerate(output.outputs[0].logprobs)
                for token, each in row.items()
            },
        )
        for output in outputs
    ]


@torch.no_grad()
def mean_gap(texts, model):
    gaps = []
    for ids, served in texts:
        expected = model(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
        gaps += [abs(logprob - expected[place].item()) for place, logprob in served.items()]
    return sum(gaps) / len(gaps)


def simulated(model):
    twin = copy.deepcopy(model)
    simulate_kv_cache(twin, KVCache.INT4)
    return twin


@pytest.mark.parametrize("speculation", [None, pytest.param("ngram", marks=pytest.mark.gpu)])
def test_decoding_makes_the_errors_that_eval_simulates(engines, tmp_path, speculation):
    """On a GPU it runs in CUDA graphs, padded as the requests end."""
    model = tiny_cached_model("llama")
    options = {"speculative_config": {"method": speculation, "num_speculative_tokens": 3}} if speculation else {}
    texts = engines.call(decode, saved(model, tmp_path), [90, 70, 50], options)
    # In 16 bits some codes round the other way.
    assert mean_gap(texts, simulated(model)) < (0.7 if HAS_GPU else 0.1) * mean_gap(texts, model)


def test_zero_constant_and_huge_keys_cost_no_more_than_usual_ones(engines, tmp_path):
    """GPT-2 has no rope, so a bias gives constant keys. Neither a bias nor a factor on the keys changes the model."""
    config = AutoConfig.for_model("gpt2", n_embd=256, n_head=4, n_layer=2, n_positions=256, vocab_size=208)
    config.initializer_range = 0.06
    usual = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for block in usual.transformer.h:
        block.attn.c_attn.weight.view(256, 3, 4, 64)[:, 1, :2] = 0
    extreme = copy.deepcopy(usual)
    for block in extreme.transformer.h:
        queries, keys, _ = block.attn.c_attn.weight.view(256, 3, 4, 64).unbind(1)
        block.attn.c_attn.bias.view(3, 4, 64)[1, 1:3] = torch.tensor([[30000.0], [100.0]])
        keys[:, 3] *= 1024
        queries[:, 3] /= 1024
    texts = engines.call(decode, saved(extreme, tmp_path), [70], {})
    ((ids, served),) = texts
    with torch.no_grad():
        expected = simulated(usual)(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
    usual_texts = [(ids, {place: expected[place].item() for place in served})]
    assert mean_gap(texts, usual) < 1.5 * mean_gap(usual_texts, usual)


def statistics_of(worker):
    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    return [{name: each.cpu().numpy() for name, each in vars(layer.impl.statistics).items()} for layer in layers]


def statistics_after(model, new_weights, options):
    engine = start_engine(model, **CACHE | options)
    if new_weights:
        engine.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        engine.collective_rpc("reload_weights", kwargs={"weights_path": str(new_weights)})
    (statistics,) = engine.collective_rpc(statistics_of)
    engine.llm_engine.engine_core.shutdown()
    return statistics


def test_the_statistics_are_those_of_the_weights_whatever_the_seed_and_the_way_in(engines, tmp_path):
    model = saved(tiny_cached_model("llama"), tmp_path)
    first = engines.call(statistics_after, model, None, {})
    assert first[0]["means"].any()
    later = {"seed": 5, "load_format": "dummy"}
    torch.testing.assert_close(engines.call(statistics_after, model, model, later), first, rtol=0, atol=0)


def reload_while_cached(model):
    engine = start_engine(model, **CACHE, enable_prefix_caching=True)
    _, before = generate(engine, [PROMPT] * 2, [1, 1], logprobs=5)
    engine.collective_rpc("reload_weights")
    (after,) = generate(engine, [PROMPT], [1], logprobs=5)
    engine.llm_engine.engine_core.shutdown()
    return [(each.num_cached_tokens, each.outputs[0].cumulative_logprob) for each in (before, after)]


def test_a_reload_leaves_cached_prefixes_and_their_statistics_alone(engines, tmp_path):
    before, after = engines.call(reload_while_cached, saved(tiny_cached_model("llama"), tmp_path))
    assert before[0] == 48 and after == pytest.approx(before, abs=0.01)
    assert engines.log.count("Measured the 4-bit KV cache") == 1 and "keeps the statistics of the old" in engines.log


def around_a_sleep(model):
    engine = start_engine(model, **CACHE, enable_sleep_mode=True)
    texts = []
    for level in (1, 2, 1):
        texts.append(generate(engine, [PROMPT], [40])[0].outputs[0].token_ids)
        sleep_then_wake(engine, level)
    engine.llm_engine.engine_core.shutdown()
    return texts


@pytest.mark.gpu
def test_it_wakes_from_sleep(engines, tmp_path):
    first, *others = engines.call(around_a_sleep, saved(tiny_cached_model("llama"), tmp_path))
    assert others == [first, first]


def capacity(model, options):
    """Return the cache's tokens, and whether our back end was even imported."""
    limits = {"max_num_seqs": 2048, "max_num_batched_tokens": 2048}  # So that the corrections take all their share.
    engine = start_engine(model, **options, dtype="bfloat16", enforce_eager=True, **limits)
    cache = engine.llm_engine.vllm_config.cache_config
    tokens = cache.num_gpu_blocks * cache.block_size
    engine.llm_engine.engine_core.shutdown()
    return tokens, "quantplug.serving.attention.backend" in sys.modules


def test_it_is_off_unless_asked_for_and_then_holds_3_6_times_the_tokens(engines, tmp_path):
    model = saved(tiny_cached_model("llama", head_dim=128), tmp_path)
    dense, is_on = engines.call(capacity, model, {})
    assert not is_on
    ours, is_on = engines.call(capacity, model, CACHE)
    assert is_on and ours >= 3.6 * dense


def page_sizes(model):
    engine = start_engine(model, **CACHE, load_format="dummy")
    (groups,) = engine.collective_rpc(lambda worker: worker.model_runner.kv_cache_config.kv_cache_groups)
    engine.llm_engine.engine_core.shutdown()
    return [
        (spec.unpadded_page_size_bytes, spec.page_size_bytes)
        for each in groups
        for spec in each.kv_cache_specs.values()
    ]


def test_heads_of_256_beside_heads_of_512_need_no_padding(engines, tmp_path):
    sizes = engines.call(page_sizes, saved(tiny_cached_model("gemma4_text"), tmp_path))
    assert set(sizes) == {(4 * page_bytes(256),) * 2}


def test_vllm_serve_needs_only_the_flag(tmp_path):
    model = saved(tiny_cached_model("llama"), tmp_path / "model")
    flags = "--kv-cache-dtype", "quantplug_int4", "--skip-tokenizer-init"
    with serve(model, *flags, log=tmp_path / "log", launch=children.launch_vllm) as server:
        body = {"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True}
        assert server.request("/v1/completions", body)["usage"]["completion_tokens"] == 5
    assert "Measured the 4-bit KV cache's statistics" in server.log.read_text()


def start_bypassing(model, how):
    """Start as a model does whose own kernel writes the cache, or whose own kernel attends."""
    from vllm.model_executor.layers.attention import Attention

    forward = Attention.forward
    Attention.forward = lambda self, query, *_: forward(self, query, None, None) if how == "writes" else query
    start_engine(model, **CACHE, enforce_eager=True)


@pytest.mark.parametrize(
    ("how", "named"), [("writes", "writes its cache outside"), ("attends", "does not run through")]
)
def test_a_model_that_bypasses_the_back_end_is_refused(engines, tmp_path, how, named):
    with pytest.raises(OptionError, match=named):
        engines.call(start_bypassing, saved(tiny_cached_model("llama"), tmp_path), how)


def start(model, options):
    start_engine(model, **CACHE | options)


@pytest.mark.parametrize(
    ("kind", "sizes", "options", "named"),
    [
        ("deepseek_v2", {"num_key_value_heads": 4}, {}, "multi-head latent attention"),
        ("llama", {"head_dim": 96}, {}, "heads of size 96"),
        ("bloom", {"hidden_size": 256}, {}, "ALiBi"),
        ("llama", {}, {"kv_offloading_size": 1}, "KV connectors"),
        ("llama", {}, {"kv_cache_dtype_skip_layers": ["0"]}, "--kv-cache-dtype-skip-layers"),
        ("llama", {}, {"block_size": 8}, "--block-size"),
        ("llama", {}, {"max_model_len": 9}, "no prompt of 9 tokens"),
        ("llama4_text", {"attention_chunk_size": 32, "interleave_moe_layer_step": 9}, {}, "ChunkedLocalAttention"),
        pytest.param("llama", {}, {"speculative_config": EIGHT_DRAFTS}, "speculation with", marks=pytest.mark.gpu),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(engines, tmp_path, kind, sizes, options, named):
    config = AutoConfig.for_model(kind, **CACHED_SIZES | sizes)
    with torch.device("meta"):
        config.architectures = [type(AutoModelForCausalLM.from_config(config)).__name__]
    with pytest.raises(OptionError, match=f"quantplug_int4 does not support .*{named}"):
        engines.call(start, saved(config, tmp_path), options | {"load_format": "dummy"})
