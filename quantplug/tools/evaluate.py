"""Compare checkpoints and recipes on one text: the work of `quantplug eval`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import fetch_model, weight_files
from quantplug.errors import OptionError
from quantplug.hf.card import Divergence
from quantplug.hf.configs import ModelConfigs
from quantplug.hf.corpus import HUB_CHARACTERS, check_text_source, read_text
from quantplug.hf.corpus.tokens import first_tokens, leading_tokens
from quantplug.hf.kv_cache import KVCache, simulate_kv_cache
from quantplug.hf.text import check_length, check_token_ids, load_tokenizer, max_sequence_length, required_tokenizer
from quantplug.tools.generate import size_of
from quantplug.tools.loading import check_recipe, load_by_recipe
from quantplug.tools.score import Score, score, windows_of

_DEFAULT_CONTEXT = 2048
_REFERENCE = "reference"
# Short windows make the measurement for a model card quick, and give its standard error enough observations.
_CARD_TOKENS = 16384
_CARD_CONTEXT = 512


@dataclass(frozen=True)
class Result:
    """One model's size and score."""

    name: str
    bytes: int
    disk_bytes: int | None  # A model that a recipe made is on no disk.
    score: Score


@dataclass(frozen=True)
class Evaluation:
    """The results for all the models, with the reference first, and the extent of the text."""

    tokens: int
    context: int
    results: list[Result]


@dataclass(frozen=True)
class _Candidate:
    """A model to score: a checkpoint as it is stored, or under a recipe, and perhaps with a quantized KV cache."""

    files: ModelFiles
    recipe: str | None = None
    kv_cache: KVCache | None = None


def evaluate_models(
    models: Sequence[ModelFiles],
    text: str | Path,
    device: torch.device,
    *,
    recipes: Sequence[str] = (),
    kv_caches: Sequence[KVCache] = (),
    reference: ModelFiles | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    dtype: torch.dtype | None = None,
) -> Evaluation:
    """Score each model, as it is stored and under each recipe, on the tokens that the first one's tokenizer gives.

    Each of those is scored again with each KV cache. They are compared with `reference`, or else with the first model
    if that is dense or there are caches. The text and the configs are checked before any weights are fetched.
    """
    for recipe in recipes:
        check_recipe(recipe)
    check_text_source(text)
    first = models[0]
    checkpoints = dict.fromkeys([*models, reference] if reference else models)
    opened = {files: ModelConfigs(files) for files in checkpoints}
    configs = {files: each.causal_lm_config() for files, each in opened.items()}
    is_first_dense = opened[first].stored_config is None

    context = context or min(_DEFAULT_CONTEXT, *map(max_sequence_length, configs.values()))
    for config in configs.values():
        check_length(config, context)
    tokenizer = required_tokenizer(first, configs[first])
    prefix = leading_tokens(tokenizer)
    if context <= len(prefix):
        raise OptionError(f"a window needs more than the {len(prefix)} tokens that the tokenizer starts it with")
    ids = read_tokens(tokenizer, text, max_tokens)
    _check_tokens_fit([*prefix, *ids.unique().tolist()], tokenizer, configs)

    candidates = _candidates(list(dict.fromkeys(models)), recipes, is_first_dense)
    candidates = _with_caches(candidates, kv_caches)
    if reference:
        candidates = {_REFERENCE: _Candidate(reference)} | candidates
    baseline = next(iter(candidates)) if reference or is_first_dense or kv_caches else None
    sizes = {}

    def load(name: str) -> Any:
        model = load_by_recipe(candidates[name].files, dtype, device, candidates[name].recipe)
        if cache := candidates[name].kv_cache:
            simulate_kv_cache(model, cache)
        sizes[name] = size_of(model)
        return model

    scores = score({name: partial(load, name) for name in candidates}, baseline, windows_of(ids, context, prefix))
    results = [Result(name, sizes[name], _disk_bytes(each), scores[name]) for name, each in candidates.items()]
    return Evaluation(len(prefix) + len(ids), context, results)


def measure_divergence(
    folder: Path, source: ModelFiles, text: str | Path, device: torch.device, max_tokens: int = _CARD_TOKENS
) -> Divergence:
    """Measure a finished folder against the model that it was made from, on the start of a text."""
    config = ModelConfigs(source).causal_lm_config()
    context = min(_CARD_CONTEXT, max_sequence_length(config))
    result = replace(source, name=folder, revision=None)  # It has the source's own code, if that has any.
    evaluation = evaluate_models([result], text, device, reference=source, context=context, max_tokens=max_tokens)
    measured = evaluation.results[-1].score
    assert measured.kl_divergence is not None
    return Divergence(measured.kl_divergence, measured.kl_divergence_error, evaluation.tokens, str(text))


def read_tokens(tokenizer: Any, text: str | Path, max_tokens: int | None) -> Tensor:
    """Return a source's tokens. The tokenizer's leading tokens count toward `max_tokens`, but are not returned."""
    leading = len(leading_tokens(tokenizer))
    count = None if max_tokens is None else max(max_tokens - leading, 1)
    with closing(read_text(text, tokenizer, HUB_CHARACTERS if count is None else math.inf)) as pieces:
        ids = first_tokens(tokenizer, pieces, count)
    if len(ids) < (1 if leading else 2):
        raise OptionError(f"{text} has fewer than 2 tokens")
    return ids


def _check_tokens_fit(ids: list[int], tokenizer: Any, configs: Mapping[ModelFiles, Any]) -> None:
    """Raise unless the ids mean the same to every model. `tokenizer` is the first one's, and others may have none."""
    first, *others = configs
    check_token_ids(configs[first], ids)
    tokens = tokenizer.convert_ids_to_tokens(ids)
    for files in others:
        other = load_tokenizer(files, configs[files])
        if other is not None and other.convert_tokens_to_ids(tokens) != tokenizer.convert_tokens_to_ids(tokens):
            raise OptionError(f"{files.name} and {first.name} have different tokenizers, so they cannot be compared")
        check_token_ids(configs[files], ids)


def _candidates(models: Sequence[ModelFiles], recipes: Sequence[str], is_first_dense: bool) -> dict[str, _Candidate]:
    """Return the models to score, by the names that they get in the results."""
    if len(models) == 1:
        stored = {"dense" if is_first_dense else "as stored": _Candidate(models[0])}
        return stored | {recipe: _Candidate(models[0], recipe) for recipe in recipes}
    candidates = {}
    for files in models:
        name = f"./{_REFERENCE}" if str(files.name) == _REFERENCE else str(files.name)
        candidates[name] = _Candidate(files)
        candidates |= {f"{name} as {recipe}": _Candidate(files, recipe) for recipe in recipes}
    return candidates


def _with_caches(candidates: Mapping[str, _Candidate], caches: Sequence[KVCache]) -> dict[str, _Candidate]:
    """Return the candidates, each followed by itself with each of the KV caches."""
    extended = {}
    for name, candidate in candidates.items():
        extended[name] = candidate
        extended |= {f"{name}, {cache} cache": replace(candidate, kv_cache=cache) for cache in caches}
    return extended


def _disk_bytes(candidate: _Candidate) -> int | None:
    """Return the size of a stored model's weight files."""
    if candidate.recipe:
        return None
    return sum(path.stat().st_size for path in weight_files(fetch_model(candidate.files)))
