"""The terminal's side of `quantplug generate --interactive`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from quantplug.tools.generate import Run, chat_tokens, text_of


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
