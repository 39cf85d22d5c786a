"""The simulated KV caches of `quantplug eval`. tests/serving/test_kv_cache.py compares int4 with the engine."""

import copy

import pytest
import torch
from transformers import AutoTokenizer

from quantplug import OptionError
from quantplug.hf import kv_cache
from quantplug.hf.kv_cache import KVCache, simulate_kv_cache
from tests.commands import as_json, command, failure
from tests.support import save_tiny_llama, tiny_cached_model

IDS = torch.randint(3, 200, (2, 150), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model, cache=None):
    if cache:
        simulate_kv_cache(model := copy.deepcopy(model), cache)
    return model(IDS, use_cache=False).logits


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gemma4_text"])
def test_without_its_rounding_it_is_the_models_own_attention(kind, monkeypatch):
    """These have windows, a cap, sinks and shared caches."""
    monkeypatch.setattr(kv_cache, "_as_fp8", lambda x: x)
    model = tiny_cached_model(kind)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(logits(model, KVCache.FP8), logits(model), atol=2e-3, rtol=0)


def test_the_4_bit_cache_has_8_bits_until_a_third_page_begins():
    model = tiny_cached_model("llama")
    errors = (logits(model, KVCache.INT4) - logits(model)).norm(dim=-1).mean(0)
    assert 0 < errors[:32].max() < errors[64:].min() / 3


@pytest.mark.parametrize(
    ("kind", "sizes", "named"),
    [
        ("llama", {"head_dim": 96}, "heads of size 96"),
        ("deepseek_v2", {"num_key_value_heads": 4, "first_k_dense_replace": 2}, "MLA"),
        ("bloom", {}, "cannot reach the attention of a Bloom"),
    ],
)
def test_what_it_cannot_simulate_is_refused(kind, sizes, named):
    with pytest.raises(OptionError, match=named):
        simulate_kv_cache(tiny_cached_model(kind, **sizes), KVCache.INT4)


def test_eval_scores_each_model_with_each_cache(tmp_path):
    dense = save_tiny_llama(tmp_path / "dense")
    words = AutoTokenizer.from_pretrained(dense).convert_ids_to_tokens(list(range(4, 100)))
    (tmp_path / "text").write_text(" ".join(words))
    options = "--text", tmp_path / "text", "--dtype", "float32", "--kv-cache", "int4"
    results = as_json("eval", dense, *options, "--kv-cache", "fp8", "--recipe", "int8")["results"]
    divergences = {each["name"]: each["kl_divergence"] for each in results}
    assert list(divergences) == [
        name + cache for name in ("dense", "int8") for cache in ("", ", int4 cache", ", fp8 cache")
    ]
    assert len(set(divergences.values())) == 6 and max(divergences.values()) < 0.02

    command("quantize", dense, tmp_path / "int3", "--recipe", "int3-g64")
    stored, cached = as_json("eval", tmp_path / "int3", *options)["results"]
    assert stored["kl_divergence"] == 0 < cached["kl_divergence"] < 0.02
    assert "int3" in failure("eval", dense, *options, "--kv-cache", "int3")
