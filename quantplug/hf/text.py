"""Prepare to run a model on text: load its tokenizer, check tokens against its limits, and pick attention kernels."""

import logging
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from quantplug.checkpoint.extra_files import TOKENIZER
from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import CheckpointError, OptionError, as_checkpoint_error

logger = logging.getLogger(__name__)

# If a model has one of these files, its tokenizer differs without it. The others are mostly the same in older forms.
_MAIN_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def load_tokenizer(files: ModelFiles, config: Any) -> Any:
    """Return the model's tokenizer, or None if it has none. If its files cannot be fetched, warn and return None."""
    try:
        folder = _fetch_tokenizer(files)
    except CheckpointError as error:
        logger.warning("Going on without a tokenizer: %s", error)
        return None
    return _tokenizer_in(folder, config, files.trust_remote_code)


def required_tokenizer(files: ModelFiles, config: Any) -> Any:
    """Return the model's tokenizer, or raise if it has none or its files cannot be fetched."""
    tokenizer = _tokenizer_in(_fetch_tokenizer(files), config, files.trust_remote_code)
    if tokenizer is None:
        raise CheckpointError(f"{files.name} has no tokenizer that transformers can load")
    return tokenizer


def _fetch_tokenizer(files: ModelFiles) -> Path:
    """Return a folder with the tokenizer's files, and with the model's Python files if those may run."""
    code = ["*.py"] if files.trust_remote_code else []
    return files.fetch([*_MAIN_TOKENIZER_FILES, *code], wanted=TOKENIZER)


def _tokenizer_in(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    """Return the tokenizer in a folder, or None. Given a hub name, transformers would pass over a failed download."""
    from transformers import AutoTokenizer

    with as_checkpoint_error(f"transformers cannot load the tokenizer of {folder}"):
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, TypeError):
            return None
        # With no files, some classes make a tokenizer that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def tokenize(tokenizer: Any, text: str, **options: Any) -> list[int]:
    """Return the text's token ids. `options` go to the tokenizer."""
    with as_checkpoint_error("the model's tokenizer fails"):
        return tokenizer(text, verbose=False, **options)["input_ids"]


def max_sequence_length(config: Any) -> int:
    """Return the most tokens that the model takes, or `sys.maxsize` if its config states no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_length(config: Any, tokens: int) -> None:
    """Raise if the model does not take a sequence of this many tokens."""
    limit = max_sequence_length(config)
    if tokens > limit:
        raise OptionError(f"{tokens} tokens are more than the {limit} that the model takes")


def check_token_ids(config: Any, ids: list[int]) -> None:
    """Raise if an id is beyond the model's vocabulary."""
    vocab_size = config.get_text_config().vocab_size
    if max(ids) >= vocab_size:
        raise CheckpointError(f"the tokenizer gives token {max(ids)}, but the model has only {vocab_size}")


def without_cudnn_attention() -> AbstractContextManager[object]:
    """Return a context in which attention does not run on cuDNN, for decoding with a KV cache that grows.

    torch picks cuDNN on Hopper, and cuDNN takes longer to plan for each new length than a whole step takes.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
