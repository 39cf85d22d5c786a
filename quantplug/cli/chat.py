"""Hold the conversation in the terminal for `quantplug generate --interactive`."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from quantplug.tools.generate import Run, chat_tokens, detokenize


def chat(tokenizer: Any, answer: Callable[[list[int]], Run], max_prompt_tokens: int) -> Iterator[Run]:
    """Answer each line of the input until it ends, and yield each answer's run."""
    history: list[dict[str, str]] = []
    while (line := _read_line()) is not None:
        if not line.strip():
            continue
        question = [{"role": "user", "content": line}]
        if len(chat_tokens(tokenizer, question)) > max_prompt_tokens:
            print(
                f"That is longer than the {max_prompt_tokens} tokens that --context leaves room for.", file=sys.stderr
            )
            continue
        while len(chat_tokens(tokenizer, history + question)) > max_prompt_tokens:
            print("The context is full, so the oldest exchange is forgotten.", file=sys.stderr)
            del history[:2]
        run = answer(chat_tokens(tokenizer, history + question))
        history += [*question, {"role": "assistant", "content": detokenize(tokenizer, run.tokens[0])}]
        yield run


def _read_line() -> str | None:
    """Prompt for a line and return it, or None at the end of the input or on Ctrl-C."""
    print("> ", end="", file=sys.stderr, flush=True)
    try:
        return input()
    except (EOFError, KeyboardInterrupt):
        return None
