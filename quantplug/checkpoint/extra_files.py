"""The files of a model's folder that are neither its config nor its weights."""

import logging
import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from quantplug.checkpoint.config import side_files
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import weight_files
from quantplug.errors import printable

logger = logging.getLogger(__name__)

CARD = "README.md"
SOURCE_CARD = "SOURCE_README.md"  # A result has a card of its own, and keeps the original model's under this name.
# A PEFT adapter goes here. Beside the weights, vLLM would take its tensors for the model's.
ADAPTER_FOLDER = "adapter"
_ADAPTER_CONFIG = "adapter_config.json"
_MODEL_FILES = ("model*", "consolidated*")  # These hold the model, or a second copy of it.
_ADAPTER_FILES = (_ADAPTER_CONFIG, "adapter_model.*")

LICENCES = ("*licen[cs]e*", "notice*", "copying*")

# What no tokenizer's `save_pretrained` writes: processors, the setup of an embedding model, the terms of use and more.
BESIDE_TOKENIZER = [
    *("*processor*.json", "chat_template.json", "modules.json", "*sentence*.json", "*_linear.pt", "spk_dict.pt"),
    *(*LICENCES, "*prompt*.txt", "*.md", "*.py", ADAPTER_FOLDER, "*_tokenizer"),
]
TOKENIZER = [
    *(f"*.{suffix}" for suffix in ("json", "txt", "model", "spm", "vocab", "codes", "jinja", "tiktoken", "tokenizer")),
    "tokenizer*",
    "additional_chat_templates",
]
EVERYTHING = [*BESIDE_TOKENIZER, *TOKENIZER]


def copy_extra_files(files: ModelFiles, draft: Path, patterns: list[str]) -> None:
    """Copy the files and folders that match `patterns` into `draft`, except the config and the weights.

    The folders that an embedding model's modules.json names are copied too. Warn of files that cannot be had offline.
    """
    folder = files.fetch(wanted=["modules.json"])
    modules_file = folder / "modules.json"
    modules = modules_file.read_text(errors="replace") if modules_file.is_file() else ""
    top_names = {path.partition("/")[0] for path in files.paths(folder)}
    patterns = [*patterns, *(name for name in top_names if f'"{name}"' in modules)]
    left_out = ("config.json", *side_files(), "*.index.json", "*.safetensors", ".*")
    copied = {name for name in top_names if matches(name, patterns) and not matches(name, left_out)}
    copied |= {name for name in top_names if matches(name, _ADAPTER_FILES)}
    if SOURCE_CARD in copied:  # The source is a result of ours.
        copied.discard(CARD)
    folder = files.fetch(wanted=copied)
    files.warn_of_missing(files.missing(folder, copied))
    for path in folder.iterdir():
        if path.name not in copied or draft.is_relative_to(path.resolve()):
            continue
        # Copy file by file, because `copytree` would bring along the modes of a read-only source.
        for file in filter(Path.is_file, (path, *path.rglob("*"))):
            copy = draft / _name_in_result(file.relative_to(folder))
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not copy.exists():  # What the caller has written outranks the source's.
                shutil.copyfile(file, copy)
    if ADAPTER_FOLDER in patterns:  # A caller that copies in two steps is warned once.
        _warn_of_other_weights(folder, top_names - copied)
        if _ADAPTER_CONFIG in copied:
            logger.warning("The PEFT adapter of %s is copied, as it is, into the folder %r", files.name, ADAPTER_FOLDER)


def _warn_of_other_weights(folder: Path, names: Iterable[str]) -> None:
    """Warn of safetensors files that are not the model's. Beside a result's weights, vLLM would load them."""
    present = [name for name in names if name.endswith(".safetensors")]
    others = {name for name in present if not matches(name, _MODEL_FILES)}
    if others and (unread := others - {path.name for path in weight_files(folder, present)}):
        logger.warning(
            "The source's %s is no part of its model, and is not copied", printable(", ".join(sorted(unread)))
        )


def _name_in_result(path: Path) -> Path:
    """Return where a result keeps a file of its source."""
    if path == Path(CARD):
        return Path(SOURCE_CARD)
    return ADAPTER_FOLDER / path if matches(str(path), _ADAPTER_FILES) else path


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a file's name matches any of the globs, in any case."""
    return any(fnmatch(name.lower(), pattern.lower()) for pattern in patterns)


def warn_of_adapter(folder: Path) -> None:
    """Warn if the folder holds a PEFT adapter. We leave it out, while transformers' `from_pretrained` applies it."""
    if (folder / _ADAPTER_CONFIG).exists():
        logger.warning("%s also holds a PEFT adapter, which is left out; add it with the model's load_adapter", folder)
