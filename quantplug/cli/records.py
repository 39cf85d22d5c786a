"""What `generate` can leave on disk: a profiler trace, a memory snapshot and a line of results."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import typer


def check_writable(*paths: Path | None) -> None:
    """Before minutes of loading and compiling."""
    for path in filter(None, paths):
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()


def write_trace(path: Path, run: Callable[[], object]) -> None:
    with torch.profiler.profile() as profile:
        run()
    profile.export_chrome_trace(str(path))


def write_memory_snapshot(path: Path, run: Callable[[], object]) -> None:
    torch.cuda.memory._record_memory_history()
    try:
        run()
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def command_line(context: typer.Context, **settled: Any) -> str:
    """With every default spelled out, so that it means the same in a later release."""
    words, values = ["quantplug", str(context.info_name)], context.params | settled
    for parameter in context.command.params:
        value, flag = values[parameter.name], parameter.opts[0]
        if not flag.startswith("-"):
            words.append(str(value))
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return shlex.join(words)
