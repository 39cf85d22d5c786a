"""Format the commands' results for standard output."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from quantplug.errors import printable

_PIPE_WIDTH = 400  # Where the output is no terminal, tables are wide enough not to wrap.
_SIZE_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with control characters escaped and None as an empty cell."""
    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    width = None if Console().is_terminal else _PIPE_WIDTH
    Console(markup=False, highlight=False, width=width).print(table)


def to_json(content: Any) -> str:
    """Return one line of JSON. Objects that JSON lacks, such as paths, become strings."""
    return json.dumps(_without_non_finite(content), default=str)


def size_text(count: float) -> str:
    """Format a number of bytes in decimal units, such as "1.50 GB"."""
    for unit, unit_bytes in _SIZE_UNITS.items():
        if count >= unit_bytes:
            return f"{count / unit_bytes:.2f} {unit}"
    return f"{count:.0f} B"


def _without_non_finite(content: Any) -> Any:
    """Replace NaN and infinity with None throughout, because JSON has neither."""
    if isinstance(content, dict):
        return {key: _without_non_finite(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_without_non_finite(item) for item in content]
    if isinstance(content, float) and not math.isfinite(content):
        return None
    return content
