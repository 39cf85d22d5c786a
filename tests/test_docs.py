"""The manual's Python examples run as they stand, its links hold, and its tables are those that were measured."""

import json
import re
from pathlib import Path

import figures
import publish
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


@pytest.mark.parametrize("page", [*publish.PAGES, DOCS.parent / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_tables_are_those_of_the_results_file(page):
    assert publish.filled(page.read_text(), json.loads(figures.FILE.read_text())) == page.read_text()
