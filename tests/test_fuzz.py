"""A short run of the fuzzer, in a process of its own because it caps the memory."""

import json
import subprocess
import sys
from pathlib import Path


def test_damaged_fixtures_load_or_are_refused():
    command = [sys.executable, Path(__file__).parent.parent / "dev/fuzz.py", "--cases", "500"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    counts = json.loads(process.stdout.splitlines()[-1])
    assert counts["loaded"] > 100 and counts["refused"] > 100
