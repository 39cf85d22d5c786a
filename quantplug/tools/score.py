"""Measure how well models predict a text, and how far they are from a reference model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import OptionError, as_checkpoint_error
from quantplug.hf.text import check_length, check_token_ids, max_sequence_length, required_tokenizer, tokenize
from quantplug.packing import row_chunks

_DEFAULT_CONTEXT = 2048
_FIRST_READ_CHARACTERS = 1 << 14
_MAX_LOSS = 700  # `math.exp` overflows a little above this.


@dataclass(frozen=True)
class Score:
    """One model's result. The last two fields compare it with the reference, and are None without one."""

    perplexity: float
    kl_divergence: float | None  # This is in nats a token.
    same_top_token: float | None  # This is the share of positions where both models favour the same token.


def read_tokens(
    files: ModelFiles, config: Any, text: Path, max_tokens: int | None, context: int | None
) -> tuple[Tensor, int]:
    """Return a text file's tokens, and the length of a window, which is `context` or else a default.

    Raise if the text is not UTF-8 or too short, or if its tokens or the window do not fit the model.
    """
    try:
        ids = torch.tensor(_first_tokens(required_tokenizer(files, config), text, max_tokens))
    except UnicodeError as error:
        raise OptionError(f"{text} is not UTF-8: {error}") from error
    if len(ids) < 2:
        raise OptionError(f"{text} has fewer than 2 tokens")
    context = context or min(_DEFAULT_CONTEXT, max_sequence_length(config))
    check_length(config, context)
    check_token_ids(config, ids.tolist())
    return ids, context


def _first_tokens(tokenizer: Any, text: Path, count: int | None) -> list[int]:
    """Return the file's first `count` tokens, or all of them, without tokenizing much more of it than that.

    It reads on until there are twice as many, so that the cut is too far off to change any of them.
    """
    with text.open(encoding="utf-8-sig") as file:
        if not count:
            return tokenize(tokenizer, file.read())[:count]
        content = ""
        while True:
            more = file.read(max(len(content), _FIRST_READ_CHARACTERS))
            content += more
            ids = tokenize(tokenizer, content)
            if not more or len(ids) > 2 * count:
                return ids[:count]


def windows_of(ids: Tensor, context: int) -> list[Tensor]:
    """Cut the tokens into windows that overlap by one token, so that every token but the first is predicted once."""
    return [ids[start : start + context] for start in range(0, len(ids) - 1, context - 1)]


@torch.no_grad()
def score(models: Mapping[str, Any], reference: Any, windows: Iterable[Tensor]) -> dict[str, Score]:
    """Return each model's score on the windows. `reference` is a model, which may be one of `models`, or None."""
    totals = {name: torch.zeros(3, dtype=torch.float64) for name in models}
    positions = 0
    for window in windows:
        reference_logits = None if reference is None else _logits(reference, window)
        for name, model in models.items():
            logits = reference_logits if model is reference else _logits(model, window)
            totals[name] += _window_totals(logits, reference_logits, window[1:].to(model.device))
        positions += len(window) - 1

    scores = {}
    for name, total in totals.items():
        loss, divergence, agreement = (total / positions).tolist()
        perplexity = math.exp(min(loss, _MAX_LOSS))
        scores[name] = Score(perplexity, None, None) if reference is None else Score(perplexity, divergence, agreement)
    return scores


def _logits(model: Any, window: Tensor) -> Any:
    """Return the model's prediction of each token in the window but the first."""
    with as_checkpoint_error(f"this {type(model).__name__} does not run"):
        return model(input_ids=window[None, :-1].to(model.device), use_cache=False).logits[0]


def _window_totals(logits: Any, reference_logits: Tensor | None, targets: Tensor) -> Tensor:
    """Return three sums over a window: the loss, the KL divergence, and the positions with the same top token."""
    if reference_logits is not None and reference_logits.shape != logits.shape:
        raise OptionError(f"the reference has {reference_logits.shape[1]} tokens, but the model {logits.shape[1]}")
    loss = 0.0
    divergence = 0.0
    agreement = 0.0
    for rows in row_chunks(*logits.shape):
        logprobs = logits[rows].float().log_softmax(-1)
        loss -= logprobs.gather(-1, targets[rows, None]).sum().item()
        if reference_logits is not None:
            reference_logprobs = reference_logits[rows].float().log_softmax(-1)
            divergence += (reference_logprobs.exp() * (reference_logprobs - logprobs)).sum().item()
            agreement += (reference_logprobs.argmax(-1) == logprobs.argmax(-1)).sum().item()
    return torch.tensor([loss, divergence, agreement], dtype=torch.float64)
