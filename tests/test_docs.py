"""The manual's Python examples run as they stand."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in sorted(DOCS.glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(EXAMPLES[name], variables)
    assert variables["y"].isfinite().all() if "y" in variables else list(tmp_path.glob("*/tokenizer.json"))
