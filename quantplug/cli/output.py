"""Results, which go to standard output."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from quantplug.errors import printable

_UNLIMITED_WIDTH = 400


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    Console(markup=False, highlight=False, width=None if Console().is_terminal else _UNLIMITED_WIDTH).print(table)


def to_json(content: Any) -> str:
    return json.dumps(_finite(content), default=str)


def size_text(count: float) -> str:
    unit, size = next(pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= pair[1])
    return f"{count / (size or 1):.{0 if unit == 'B' else 2}f} {unit}"


def _finite(content: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(content, dict):
        return {key: _finite(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(_finite, content))
    return None if isinstance(content, float) and not math.isfinite(content) else content
