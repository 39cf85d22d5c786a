"""A model's tokenizer, and which tokens and how many the model takes."""

import sys
from pathlib import Path
from typing import Any

from quantplug.errors import CheckpointError


def required_tokenizer(path_or_hub_id: str | Path) -> Any:
    if (tokenizer := load_tokenizer(path_or_hub_id)) is None:
        raise CheckpointError(f"{path_or_hub_id} has no tokenizer that transformers can load")
    return tokenizer


def load_tokenizer(path_or_hub_id: str | Path) -> Any:
    """None if the model has none."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(path_or_hub_id, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None
    except Exception as error:  # the library `tokenizers` raises no narrower class
        raise CheckpointError(f"transformers cannot load the tokenizer of {path_or_hub_id}: {error}") from error
    # With no files, some classes make one that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def longest_sequence(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_length(config: Any, tokens: int) -> None:
    if tokens > longest_sequence(config):
        raise CheckpointError(f"{tokens} tokens are more than the {longest_sequence(config)} that the model takes")


def check_tokens(config: Any, ids: list[int]) -> None:
    if max(ids) >= (size := config.get_text_config().vocab_size):
        raise CheckpointError(f"the tokenizer gives token {max(ids)}, but the model has only {size}")
