"""Tokenize a stream of text a chunk at a time, since a tokenizer takes over 100 bytes of memory for each character."""

import re
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from quantplug.hf.text import tokenize

_CHUNK_CHARACTERS = 1 << 15
_CONTEXT_CHARACTERS = 256  # Text further than this from the end of a word does not change the tokens there.
_END_OF_WORD = re.compile(r"(?<=\w)\W")


def leading_tokens(tokenizer: Any) -> list[int]:
    """Return the special tokens that the tokenizer puts before every text, which as a rule are none or BOS."""
    marked = tokenize(tokenizer, "a")
    plain = _tokens(tokenizer, "a")
    return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []


def first_tokens(tokenizer: Any, pieces: Iterable[str], count: int | None = None) -> Tensor:
    """Return the first `count` tokens of the joined pieces, or all, and read little more of them than that.

    The tokenizer adds no special tokens. The leading ones that a chat template has added at the start are dropped.
    """
    prefix = leading_tokens(tokenizer)
    ids = array("q")
    for chunk in _token_chunks(tokenizer, pieces):
        is_marked = not ids and chunk[: len(prefix)] == prefix
        ids.extend(chunk[len(prefix) :] if is_marked else chunk)
        if count is not None and len(ids) >= count:
            break
    return torch.frombuffer(ids, dtype=torch.long)[:count] if ids else torch.zeros(0, dtype=torch.long)


def in_chunks(pieces: Iterable[str], size: int) -> Iterator[str]:
    """Yield the joined pieces in chunks of `size` characters. The last may be shorter."""
    rest = ""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % size
        for start in range(0, whole, size):
            yield rest[start : start + size]
        rest = rest[whole:]
    if rest:
        yield rest


def _token_chunks(tokenizer: Any, pieces: Iterable[str]) -> Iterator[list[int]]:
    """Yield, in parts, the tokens that the whole text would give.

    Each part is tokenized after the end of the one before, because a tokenizer may treat the start of a text apart.
    """
    context = ""
    pending = ""
    for chunk in in_chunks(pieces, _CHUNK_CHARACTERS):
        pending += chunk
        cut = _last_cut(tokenizer, pending) if len(pending) >= _CHUNK_CHARACTERS else None
        if cut is not None:
            yield _tokens_after(tokenizer, context, pending[:cut])
            context = pending[cut - _CONTEXT_CHARACTERS : cut]
            pending = pending[cut:]
    yield _tokens_after(tokenizer, context, pending)


def _last_cut(tokenizer: Any, text: str) -> int | None:
    """Return a position near the text's end where both a word and a token end, or None if there is none."""
    end = len(text) - _CONTEXT_CHARACTERS
    for match in _END_OF_WORD.finditer(text, end - 8 * _CONTEXT_CHARACTERS, end):
        cut = match.start()
        before = _tokens(tokenizer, text[cut - _CONTEXT_CHARACTERS : cut])
        around = _tokens(tokenizer, text[cut - _CONTEXT_CHARACTERS : cut + _CONTEXT_CHARACTERS])
        if around[: len(before)] == before:
            return cut
    return None


def _tokens_after(tokenizer: Any, context: str, text: str) -> list[int]:
    return _tokens(tokenizer, context + text)[len(_tokens(tokenizer, context)) :]


def _tokens(tokenizer: Any, text: str) -> list[int]:
    return tokenize(tokenizer, text, add_special_tokens=False)
