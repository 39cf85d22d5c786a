"""How well models predict a text, and how far they are from a reference."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import CheckpointError, as_checkpoint_error
from quantplug.hf.source import check_length, check_tokens, longest_sequence, required_tokenizer, tokens_of
from quantplug.packing import row_chunks

_DEFAULT_CONTEXT = 2048
_FIRST_CHARACTERS = 1 << 14


@dataclass(frozen=True)
class Score:
    perplexity: float
    kl_divergence: float | None  # in nats a token
    same_top_token: float | None  # the share of positions


def read_tokens(model: str, config: Any, text: Path, max_tokens: int | None, context: int | None) -> tuple[Tensor, int]:
    """The text's tokens, and the length of a window."""
    try:
        ids = torch.tensor(_first_tokens(required_tokenizer(model, config), text, max_tokens))
    except UnicodeError as error:
        raise CheckpointError(f"{text} is not UTF-8: {error}") from error
    if len(ids) < 2:
        raise CheckpointError(f"{text} has fewer than 2 tokens")
    context = context or min(_DEFAULT_CONTEXT, longest_sequence(config))
    check_length(config, context)
    check_tokens(config, ids.tolist())
    return ids, context


def _first_tokens(tokenizer: Any, text: Path, count: int | None) -> list[int]:
    """Reads on until there are twice as many, so that the cut is too far off to change any of them."""
    content = ""
    with text.open(encoding="utf-8-sig") as file:
        while True:
            content += (more := file.read(max(len(content), _FIRST_CHARACTERS) if count else -1))
            ids = tokens_of(tokenizer, content)
            if not (count and more) or len(ids) > 2 * count:
                return ids[:count]


def windows_of(ids: Tensor, context: int) -> list[Tensor]:
    """They share only their ends, so every token but the first is predicted once."""
    return [ids[start : start + context] for start in range(0, len(ids) - 1, context - 1)]


@torch.no_grad()
def score(models: Mapping[str, Any], reference: Any, windows: Iterable[Tensor]) -> dict[str, Score]:
    """`reference` may be None, or one of the models."""
    sums, count = {name: torch.zeros(3, dtype=torch.float64) for name in models}, 0
    for window in windows:
        expected = None if reference is None else _logits(reference, window)
        for name, model in models.items():
            logits = expected if model is reference else _logits(model, window)
            sums[name] += _sums(logits, expected, window[1:].to(model.device))
        count += len(window) - 1
    means = {name: (total / count).tolist() for name, total in sums.items()}
    return {
        name: Score(math.exp(min(loss, 700)), *((None, None) if reference is None else (divergence, agreement)))
        for name, (loss, divergence, agreement) in means.items()
    }


def _logits(model: Any, window: Tensor) -> Any:
    with as_checkpoint_error(f"this {type(model).__name__} does not run"):
        return model(input_ids=window[None, :-1].to(model.device), use_cache=False).logits[0]


def _sums(logits: Any, expected: Tensor | None, targets: Tensor) -> Tensor:
    """Of the loss, the divergence and the agreement."""
    if expected is not None and expected.shape != logits.shape:
        raise CheckpointError(f"the reference has {expected.shape[1]} tokens, but the model {logits.shape[1]}")
    sums = [0.0, 0.0, 0.0]
    for rows in row_chunks(*logits.shape):
        own = logits[rows].float().log_softmax(-1)
        sums[0] -= own.gather(-1, targets[rows, None]).sum().item()
        if expected is not None:
            wanted = expected[rows].float().log_softmax(-1)
            sums[1] += (wanted.exp() * (wanted - own)).sum().item()
            sums[2] += (wanted.argmax(-1) == own.argmax(-1)).sum().item()
    return torch.tensor(sums, dtype=torch.float64)
