"""Imports point one way, and only a format's own files know its name."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import quantplug

ROOT = Path(quantplug.__file__).parent
FILES = {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py"))}
LEVELS = [
    {"errors", "logs", "module_names", "atomic", "version", "progress"},
    {"settings", "packing", "hadamard"},
    {"rotation"},
    {"scheme"},
    {"weight"},
    {"quantizers", "serialization"},
    {"formats", "kernels"},
    {"checkpoint", "layers"},
    {"serving", "hf"},
    {"methods"},
    {"tools"},
    {"cli", "__init__"},
]
IMPORTERS = {
    "vllm": {"serving", "methods"},
    "transformers": {"hf", "tools"},
    "cuda": {"kernels"},
    "bitblas": {"kernels"},
}

GPTQ_FAMILY = {
    "formats/gptq.py",
    "formats/gptq_config.py",
    "formats/bitblas.py",
    "methods/gptq.py",
    "methods/bitblas.py",
    "serving/claim_gptq.py",
    "formats/awq.py",
    "formats/autoround.py",
}
OWN_FILES = {
    "gptq": GPTQ_FAMILY,  # they share their config
    "bitblas": GPTQ_FAMILY,
    "hqq": {"formats/hqq.py", "methods/hqq.py"},
    "awq": GPTQ_FAMILY,
    "autoround": GPTQ_FAMILY,
    "fbgemm": {"formats/fbgemm.py", "methods/fbgemm.py"},
    "compressed": {f"formats/compressed_tensors{part}.py" for part in ("", "_config", "_readers")},
    **{name: {f"formats/{name}.py"} for name in ("modelopt", "bitnet", "bitsandbytes")},
}
TENSOR_NAMES = {
    "gptq": ("qzeros", ".g_idx"),
    "hqq": ("W_q",),
    "compressed": ("weight_shape",),
    "bitsandbytes": ("absmax",),
}
NAMESAKES = {  # not the format: the library and its kernel, and the way of quantizing
    "bitblas": ("kernels/bitblas/", "tools/doctor.py", "settings.py"),
    "hqq": ("quantizers/recipes.py", "tools/torchao.py"),
}
REGISTRIES = ("formats/__init__.py", "methods/__init__.py")

each_file = pytest.mark.parametrize("file", FILES)


def level(unit):
    return next(index for index, units in enumerate(LEVELS) if unit in units)


def imported_names(tree):
    """Those inside functions, and those for type checkers, too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def imported_files(tree):
    for package, *parts in imported_names(tree):
        paths = ("/".join([*parts[:end], "__init__.py"]) for end in range(len(parts), -1, -1))
        candidates = (file for path in paths for file in (path.replace("/__init__", ""), path))
        if package == "quantplug":
            yield next(file for file in candidates if file in FILES)


def words_in_code(tree):
    """Strings of one word. An argument's default is the caller's choice, and no test."""
    defaults = {default for node in ast.walk(tree) if isinstance(node, ast.arguments) for default in node.defaults}
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in defaults)
    return {value for value in constants if isinstance(value, str) and value.replace(".", "").isidentifier()}


def format_mentions(file, tree):
    for name, own in OWN_FILES.items():
        if file not in own and file not in REGISTRIES:
            yield from own & set(imported_files(tree))
            yield from (part for *_, part in imported_names(tree) if part.lower().startswith(f"{name}format"))
        if file not in own and not file.startswith(("__init__", *REGISTRIES, *NAMESAKES.get(name, ()))):
            marks = name, *TENSOR_NAMES.get(name, ())
            yield from (word for word in words_in_code(tree) if any(mark.lower() in word.lower() for mark in marks))


@each_file
def test_imports_point_down(file):
    unit = Path(file).parts[0].removesuffix(".py")
    for package, *rest in imported_names(FILES[file]):
        assert unit in IMPORTERS.get(package, {unit})
        if package == "quantplug" and rest[0] != unit:
            assert level(rest[0]) < level(unit), f"{unit} imports {rest[0]}"


def test_no_files_import_each_other_in_a_circle():
    graph = {file: set(imported_files(tree)) for file, tree in FILES.items()}
    assert {"serving/moe_lora.py", "formats/base.py"} <= graph["serving/moe.py"]  # one is imported in a function
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


@each_file
def test_only_a_formats_own_files_know_it(file):
    assert not list(format_mentions(file, FILES[file]))


@pytest.mark.parametrize(
    "code",
    [
        "if layout in ('hqq', 'other'): pass",
        "recipe = {'fbgemm_fp8': 'fp8'}[name]",
        "is_packed = key.endswith('.g_idx')",
        "from quantplug.formats.gptq import GPTQFormat",
        "from quantplug.formats import HQQFormat",
    ],
)
def test_a_mention_of_a_format_would_be_found(code):
    assert list(format_mentions("checkpoint/index.py", ast.parse(code)))


def test_import_needs_torch_alone():
    code = (
        "import sys, torch; before = set(sys.modules); import quantplug; new = set(sys.modules) - before;"
        "print([name for name in new if name.split('.')[0] in ('vllm', 'transformers', 'cuda')],"
        "torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] False"
