"""The files of a model's folder that are neither its config nor its weights."""

import logging
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from quantplug.checkpoint.config import side_files
from quantplug.checkpoint.reader import local_folder

logger = logging.getLogger(__name__)

# What no tokenizer's `save_pretrained` writes: processors, the setup of an embedding model, and the terms of use.
BESIDE_TOKENIZER = ["*processor*.json", "modules.json", "*sentence*.json", "*_linear.pt", "LICENSE*", "NOTICE*"]
EVERYTHING = [
    *BESIDE_TOKENIZER,
    *(f"*.{suffix}" for suffix in ("json", "txt", "md", "model", "spm", "vocab", "codes", "jinja", "tiktoken", "py")),
    "tokenizer*",
    "additional_chat_templates",
    "*_tokenizer",
]
_ADAPTER_CONFIG = "adapter_config.json"


def copy_extra_files(source: str | Path, draft: Path, patterns: list[str], revision: str | None = None) -> None:
    """Copy the files and folders that match `patterns` into `draft`, except the config, the weights and an adapter.

    The folders that an embedding model's modules.json names are copied too.
    """
    folder = local_folder(source, ["*.json"], revision)
    modules_file = folder / "modules.json"
    modules = modules_file.read_text(errors="replace") if modules_file.is_file() else ""
    module_folders = [path.name for path in folder.iterdir() if path.is_dir() and f'"{path.name}"' in modules]
    patterns = [*patterns, *module_folders]
    # Do not ask for the model card: offline, a model is in the cache without it.
    downloads = [pattern + suffix for pattern in patterns if pattern != "*.md" for suffix in ("", "/*")]
    folder = local_folder(source, downloads, revision)
    left_out = ("config.json", *side_files(), "*.index.json", _ADAPTER_CONFIG, "*.safetensors", ".*")
    for path in folder.iterdir():
        if not _matches(path, patterns) or _matches(path, left_out) or draft.is_relative_to(path.resolve()):
            continue
        # Copy file by file, because `copytree` would bring along the modes of a read-only source.
        for file in filter(Path.is_file, (path, *path.rglob("*"))):
            copy = draft / file.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)


def warn_of_adapter(folder: Path) -> None:
    """Warn if the folder holds a PEFT adapter. We leave it out, while transformers' `from_pretrained` applies it."""
    if (folder / _ADAPTER_CONFIG).exists():
        logger.warning("%s also holds a PEFT adapter, which is left out; add it with the model's load_adapter", folder)
