"""The manual's Python examples run, its commands parse, its links hold, and its tables are the measured ones."""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path

import figures
import publish
import pytest
import typer

from quantplug import cli
from quantplug.formats import FORMATS
from quantplug.quantizers import Recipe

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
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


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    commands = typer.main.get_command(cli.app).commands
    for line in re.findall(r"^quantplug (.*)", "".join(page.read_text().split("```")[1::2]), re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_recipes_parse(page):
    for recipe in re.findall(r"--recipe ([a-z][\w+-]*)(?=[\s`])", page.read_text()):
        Recipe.parse(recipe)


def test_every_format_is_listed():
    listed = re.findall(r"^\| `([\w-]+)` \|", (DOCS / "formats.md").read_text(), re.MULTILINE)
    built_in = [name for name, cls in FORMATS.items() if cls.__module__.startswith("quantplug.")]
    assert sorted(listed) == sorted(built_in)


def test_every_serving_option_is_listed():
    options = pytest.importorskip("quantplug.serving.options")
    page = (DOCS / "serve.md").read_text()
    assert not [field.name for field in fields(options.Options) if f"\n| `{field.name}` |" not in page]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in DOCS.glob("*.md") if f"](docs/{page.name})" not in readme]


def test_pages_that_the_package_names_exist():
    for file in (ROOT / "quantplug").rglob("*.py"):
        for page in re.findall(r"docs/([\w-]+\.md)", file.read_text()):
            assert (DOCS / page).exists(), file


@pytest.mark.parametrize("page", [*publish.PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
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
