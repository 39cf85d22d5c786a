"""How tokens.py tells an engine to go on. Each engine has a folder, its gate, and a signal is a file there."""

import os
import time
from pathlib import Path


def wait_for(signal: str) -> None:
    """Say that this process's engine awaits a signal, and return when it is there."""
    gate = Path(os.environ["BENCHMARK_GATE"])
    (gate / f"awaits-{signal}").touch()
    while not (gate / signal).exists():
        time.sleep(0.1)
