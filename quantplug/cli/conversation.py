"""Text in and out of the decoder: prompts, streaming and chat."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import TemplateError

from quantplug.errors import CheckpointError
from quantplug.hf.measuring import Run

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Printer:
    """Prints a growing sequence of tokens. A character may take several, so it waits for whole ones."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._start, self._shown = tokenizer, 0, 0

    def __call__(self, tokens: list[int], is_last: bool = False) -> None:
        # With the tokens before them, since those decide on a leading space.
        before, text = (text_of(self._tokenizer, tokens[self._start : end]) for end in (self._shown, None))
        if len(text) > len(before) and (is_last or not text.endswith(_UNFINISHED)):
            print(text[len(before) :], end="", flush=True)
            self._start, self._shown = self._shown, len(tokens)


def text_of(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=True)


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    stated = model.generation_config.eos_token_id
    return {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}


def chat_tokens(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    if not tokenizer.chat_template:
        raise CheckpointError("this model has no chat template; give it a plain --prompt")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    except TemplateError as error:
        raise CheckpointError(f"the model's chat template fails: {error}") from error


def chat(tokenizer: Any, answer: Callable[[list[int]], Run], room: int) -> Iterator[Run]:
    """Until the input ends. `room` is the longest prompt."""
    history: list[dict[str, str]] = []
    while (line := _ask()) is not None:
        if not line.strip():
            continue
        question = [{"role": "user", "content": line}]
        if len(chat_tokens(tokenizer, question)) > room:
            print(f"That is longer than the {room} tokens that --context leaves room for.", file=sys.stderr)
            continue
        while len(ids := chat_tokens(tokenizer, history + question)) > room:
            print("The context is full, so the oldest exchange is forgotten.", file=sys.stderr)
            del history[:2]
        run = answer(ids)
        history += [*question, {"role": "assistant", "content": text_of(tokenizer, run.tokens[0])}]
        yield run


def _ask() -> str | None:
    print("> ", end="", file=sys.stderr, flush=True)
    try:
        return input()
    except (EOFError, KeyboardInterrupt):
        return None
