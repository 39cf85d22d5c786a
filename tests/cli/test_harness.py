"""The command `lm-eval`, on a local task."""

import json
import sys
from functools import partialmethod

import pytest
import torch
from transformers import AutoTokenizer

from quantplug import load_model
from tests.commands import command, failure
from tests.support import save_tiny_llama

RECIPES = {
    "gptq": "int4-g64-sym",
    "compressed-tensors": "nvfp4",
    "hqq": "int4-g64-hqq+embeddings",
    "fbgemm_fp8": "fp8",
    "bitsandbytes": "nf4",
    "bitblas": "int4-g64",
    "quantplug": "int4-g64+rotate+head",
}
QUESTIONS = [([4, 5, 6], [[7, 8], [9]]), ([10, 11], [[12], [13, 14, 15]])]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("dense"), tie_word_embeddings=True, max_position_embeddings=16)


@pytest.fixture
def task(dense, tmp_path, monkeypatch):
    """The harness's options for a task of two questions."""
    from lm_eval.tasks import TaskManager

    # Listing the thousands of built-in tasks takes seconds.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    spell = AutoTokenizer.from_pretrained(dense).decode
    rows = [{"question": spell(question), "choices": list(map(spell, choices))} for question, choices in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl")}}
    config |= {"test_split": "train", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    config |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": 0}
    (tmp_path / "local.yaml").write_text(json.dumps(config))
    if "lm_eval.api.registry" in sys.modules:  # The harness registers a name once in a process.
        monkeypatch.delitem(sys.modules["lm_eval.api.registry"].model_registry._objs, "quantplug", raising=False)
    return "--tasks", tmp_path / "local.yaml", "--log_samples", "--output_path", tmp_path / "results"


@pytest.mark.parametrize("format", RECIPES)
def test_log_likelihoods_are_those_of_load_model(format, dense, task, tmp_path):
    folder = tmp_path / "my, model"
    command("quantize", dense, folder, "--recipe", RECIPES[format], "--format", format)
    assert "acc" in command("lm-eval", folder, "--dtype", "float32", *task, "--batch_size", 2)
    (samples,) = (tmp_path / "results").rglob("samples_*.jsonl")
    rows = map(json.loads, samples.read_text().splitlines())
    reported = [float(likelihood) for row in rows for likelihood, _ in row["filtered_resps"]]
    model, expected = load_model(folder, torch.float32), []
    for question, choices in QUESTIONS:
        for choice in choices:
            ids = torch.tensor([question + choice], device=model.device)
            logprobs = model(ids).logits[0, len(question) - 1 : -1].log_softmax(-1)
            expected.append(logprobs[range(len(choice)), choice].sum().item())
    assert reported == pytest.approx(expected, abs=1e-4)


def test_arguments_that_would_be_ignored_are_refused(dense, task):
    assert "cannot set peft" in failure("lm-eval", dense, *task, "--model_args", "peft=adapter")
    assert "leave out the harness's --model" in failure("lm-eval", dense, *task, "--model", "hf")


def test_another_model_cannot_take_the_credit(dense, task):
    assert "cannot set pretrained" in failure("lm-eval", dense, *task, "--model_args", "pretrained=other")


def test_without_the_harness_it_says_what_to_install(dense, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    assert "lm-eval[hf]" in failure("lm-eval", dense, "--tasks", "any")
