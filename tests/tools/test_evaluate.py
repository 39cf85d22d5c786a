"""The command `eval`, and the scoring behind it."""

import json
import math
import shutil
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from quantplug import load_model
from quantplug.checkpoint.hub import ModelFiles
from quantplug.hf import logits
from quantplug.hf.calibration.kl_estimate import fisher_information
from quantplug.hf.logits import Readout
from quantplug.tools import evaluate, score
from tests.commands import as_json, command, failure
from tests.support import DEVICE, save_tiny_llama, tiny_llama

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def saved(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for recipe in ("int8-g64", "int3-g64"):
        command("quantize", dense, folder / recipe, "--recipe", recipe)
    return folder / "int8-g64", folder / "int3-g64"


@pytest.fixture(scope="module")
def text(dense, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text"
    path.write_text(" ".join(AutoTokenizer.from_pretrained(dense).convert_ids_to_tokens(list(range(4, 100)))))
    return path


def options(text):
    return "--text", text, "--dtype", "float32", "--context", 16, "--max-tokens", 40


def perplexity(folder, windows):
    model = load_model(folder, torch.float32)
    batches = [torch.tensor([window], device=DEVICE) for window in windows]
    loss = sum(model(batch, labels=batch).loss.item() * (batch.numel() - 1) for batch in batches)
    return math.exp(loss / sum(len(window) - 1 for window in windows))


def test_recipes_and_stored_models_score_alike(dense, saved, text):
    report = as_json("eval", dense, *options(text), "--recipe", "int8", "--recipe", "int3-g64")
    assert (report["model"], report["text"], report["tokens"], report["context"]) == (str(dense), str(text), 40, 16)
    plain, fine, coarse = report["results"]
    windows = [list(range(4, 20)), list(range(19, 35)), list(range(34, 44))]
    assert plain["name"] == "dense" and plain["perplexity"] == pytest.approx(perplexity(dense, windows), rel=1e-4)
    assert plain["kl_divergence"] == 0 < fine["kl_divergence"] < coarse["kl_divergence"] / 10
    assert 0 < coarse["kl_divergence_error"] < coarse["kl_divergence"]
    stored = as_json("eval", saved[1], *options(text), "--reference", dense)["results"][1]
    assert stored["name"] == "as stored" and stored | {"name": "int3-g64", "disk_bytes": None} == coarse
    assert stored["disk_bytes"] == sum(path.stat().st_size for path in saved[1].glob("*.safetensors"))
    table = command("eval", saved[1], *options(text))
    assert "Perplexity" in table and "+/-" in table and "KL" not in table


def test_several_checkpoints_are_in_memory_one_at_a_time(dense, saved, text, monkeypatch):
    alone = [as_json("eval", model, *options(text), "--reference", dense)["results"][1] for model in saved]
    expected = [result | {"name": str(model)} for result, model in zip(alone, saved, strict=True)]
    blocks = []
    load_by_recipe = evaluate.load_by_recipe

    def load(*arguments):
        assert not any(block() for block in blocks)
        model = load_by_recipe(*arguments)
        blocks.append(weakref.ref(model.model.layers[0]))
        return model

    monkeypatch.setattr(evaluate, "load_by_recipe", load)
    assert as_json("eval", *saved, *options(text), "--reference", dense)["results"][1:] == expected
    assert len(blocks) == 3
    monkeypatch.setattr(score, "_SCRATCH_BYTES", 16 * 128 * 4)  # Two windows fill it, so the three take two rounds.
    assert as_json("eval", dense, *saved, *options(text))["results"][1:] == expected
    assert len(blocks) == 9


def test_each_window_starts_with_bos(dense, text, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(folder)
    report = as_json("eval", folder, *options(text))
    windows = [[1, *range(4, 19)], [1, *range(19, 34)], [1, *range(34, 43)]]
    assert report["tokens"] == 40
    assert report["results"][0]["perplexity"] == pytest.approx(perplexity(folder, windows), rel=1e-4)
    (tmp_path / "marked").write_text(f"<s> {text.read_text()}")  # A chat template starts so.
    assert as_json("eval", folder, *options(tmp_path / "marked"))["results"] == report["results"]


def test_records_score_as_their_text_and_only_the_start_is_read(dense, text, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": word}) for word in text.read_text().split()))
    (tmp_path / "long").write_bytes((text.read_bytes() + b" ") * 1000 + b"\xff")
    results = [as_json("eval", dense, *options(path))["results"] for path in (text, *tmp_path.iterdir())]
    assert results[0] == results[1] == results[2]


def test_models_with_different_tokenizers_are_refused(dense, text, tmp_path):
    path = shutil.copytree(dense, tmp_path / "model") / "tokenizer.json"
    content = json.loads(path.read_text())
    vocabulary = content["model"]["vocab"]
    first, second = text.read_text().split()[:2]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    path.write_text(json.dumps(content))
    assert "different tokenizers" in failure("eval", dense, path.parent, *options(text))


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own_llama"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_own_code_runs_only_when_trusted(dense, text, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(dense, tmp_path / "model")
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own_llama", "architectures": ["OwnModel"]}
    config["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in failure("eval", dense, folder, *options(text)) and not marker.exists()
    plain, own = as_json("eval", dense, folder, *options(text), "--trust-remote-code")["results"]
    assert marker.exists() and own["kl_divergence"] == 0 and own["perplexity"] == plain["perplexity"]


def test_a_finished_folder_is_measured_against_its_source(dense, saved, text):
    measured = evaluate.measure_divergence(saved[1], ModelFiles(dense), text, torch.device(DEVICE))
    result = as_json("eval", saved[1], "--text", text, "--reference", dense)["results"][1]
    assert measured == evaluate.Divergence(result["kl_divergence"], None, 96, str(text))


def tiny(kind, **own):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": 2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | own)).eval()


@pytest.mark.parametrize(
    ("kind", "own", "is_split"),
    [
        ("llama", {}, True),
        ("gemma2", {"final_logit_softcapping": 2.0}, True),
        ("granite", {"logits_scaling": 3.0}, True),
        ("cohere", {"logit_scale": 0.3}, True),
        ("llama", {"logit_scale": 0.3}, False),  # This model does not do what its config suggests.
    ],
)
@torch.no_grad()
def test_the_divergence_is_exact(kind, own, is_split, monkeypatch):
    monkeypatch.setattr(logits, "_CHUNK_LOGITS", 5 * 64)
    reference, model, ids = tiny(kind, **own), tiny(kind, **own), torch.randint(64, (1, 24))
    assert (Readout.of(model, ids).head is not None) == is_split
    wanted, given = (each(ids).logits[0, :-1].double().log_softmax(-1) for each in (reference, model))
    result = score.score({"a": lambda: reference, "b": lambda: model}, "a", score.windows_of(ids[0], 24))["b"]
    assert result.kl_divergence == pytest.approx((wanted.exp() * (wanted - given)).sum(-1).mean().item(), rel=1e-4)
    assert result.same_top_token == pytest.approx((wanted.argmax(-1) == given.argmax(-1)).double().mean().item())


def test_the_head_gets_few_positions_at_a_time(monkeypatch):
    monkeypatch.setattr(logits, "_CHUNK_LOGITS", 10 * 208)
    model, ids, positions = tiny_llama(), torch.randint(208, (4, 64)), []
    model.lm_head.register_forward_hook(lambda _, __, output: positions.append(output.numel() // 208))
    score.score({"a": lambda: model, "b": lambda: model}, "a", score.windows_of(ids[0], 64))
    fisher_information(model, ["model.layers.0.mlp.up_proj"], ids, CPU, 0)
    assert max(positions) == 10


def test_the_standard_error_is_the_spread_of_means_over_correlated_tokens():
    values = (torch.randn(2000, 12, 1) + torch.randn(2000, 12, 50)).double()  # trials, windows, tokens
    counts = torch.full([12], 50.0)
    means, errors = torch.tensor([score.mean_and_error(trial.sum(1), counts) for trial in values]).T
    assert errors.square().mean().sqrt().item() == pytest.approx(means.std().item(), rel=0.05)
