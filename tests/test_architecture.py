"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import quantplug

ROOT = Path(quantplug.__file__).parent
LEVELS = [
    {"errors"},
    {"settings", "staging", "version", "packing"},
    {"weight", "solver"},
    {"recipes"},
    {"quantizer"},
    {"formats", "kernels"},
    {"parts", "selftest"},
    {"stacks"},
    {"layers"},
    {"methods", "hf"},
    {"cli", "__init__"},
]
OWNERS = {"vllm": "methods", "transformers": "hf", "cuda": "kernels", "bitblas": "kernels"}


def level(unit):
    return next(index for index, units in enumerate(LEVELS) if unit in units)


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda path: str(path.relative_to(ROOT)))
def test_imports(path):
    unit = path.relative_to(ROOT).parts[0].removesuffix(".py")
    for package, *rest in imported_names(path):
        assert OWNERS.get(package, unit) == unit
        if package == "quantplug" and rest[0] != unit:
            assert level(rest[0]) < level(unit), f"{unit} imports {rest[0]}"


def test_import_needs_torch_alone():
    code = (
        "import sys, torch; before = set(sys.modules); import quantplug; new = set(sys.modules) - before;"
        "print([name for name in new if name.split('.')[0] in ('vllm', 'transformers', 'cuda')],"
        "torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] False"
