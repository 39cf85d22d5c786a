"""Progress bars with the time left. They go to standard error, and only if that is a terminal."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import Progress


@contextmanager
def progress_bar(steps: int, description: str) -> Iterator[Callable[[], None]]:
    """Show a progress bar while the block runs, and yield the function to call after each step."""
    console = Console(stderr=True)
    # By default the estimate forgets steps after 30 seconds, so slower ones would never get any.
    bar = Progress(console=console, transient=True, disable=not console.is_terminal, speed_estimate_period=math.inf)
    with bar:
        yield partial(bar.advance, bar.add_task(description, total=steps))


def track(items: Sequence[Any], description: str) -> Iterator[Any]:
    """Yield each item, and show the progress through them."""
    with progress_bar(len(items), description) as advance:
        for item in items:
            yield item
            advance()
