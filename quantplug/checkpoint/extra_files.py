"""The files of a model's folder that are neither its config nor its weights."""

import logging
import shutil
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
    """The files and folders that match, and the folders of an embedding model's further modules."""
    folder = local_folder(source, ["*.json"], revision)
    modules = (folder / "modules.json").read_text(errors="replace") if (folder / "modules.json").is_file() else ""
    patterns = [*patterns, *(path.name for path in folder.iterdir() if path.is_dir() and f'"{path.name}"' in modules)]
    # Offline, a model is in the cache without its card.
    folder = local_folder(source, [each + end for each in patterns if each != "*.md" for end in ("", "/*")], revision)
    left_out = ("config.json", *side_files(), "*.index.json", _ADAPTER_CONFIG, "*.safetensors", ".*")
    for path in folder.iterdir():
        is_wanted = any(fnmatch(path.name, pattern) for pattern in patterns) and not draft.is_relative_to(
            path.resolve()
        )
        if is_wanted and not any(fnmatch(path.name, pattern) for pattern in left_out):
            # File by file, since `copytree` would bring along the modes of a read-only source.
            for file in filter(Path.is_file, (path, *path.rglob("*"))):
                (copy := draft / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def warn_of_adapter(folder: Path) -> None:
    """transformers' `from_pretrained` would apply it."""
    if (folder / _ADAPTER_CONFIG).exists():
        logger.warning("%s also holds a PEFT adapter, which is left out; add it with the model's load_adapter", folder)
