"""The tie between a model's embedding and its head, which share one matrix."""

from collections.abc import Container
from typing import Any

from torch import nn

from quantplug.hf.modules import is_transformers_model

# Each of these attributes of a transformers model maps a tied parameter's name to the name of its source.
_TIE_TABLES = ("_tied_weights_keys", "all_tied_weights_keys")


def stays_tied(tied: tuple[str, str], quantized: Container[str], is_one_matrix: bool = True) -> bool:
    """Return whether an embedding and a head stay tied once the modules named in `quantized` are quantized.

    They do if they are one matrix, and both are quantized or neither is. A checkpoint then stores only the embedding.
    Otherwise it stores both, and its config says that they are untied.
    """
    embedding, head = tied
    return is_one_matrix and (embedding in quantized) == (head in quantized)


def untie_config(config: Any) -> None:
    """Mark the head as untied in a transformers config, or in the content of a config.json.

    The text config is marked too, since readers differ in which they consult.
    """
    if isinstance(config, dict):
        for section in filter(None, (config, config.get("text_config"))):
            section["tie_word_embeddings"] = False
    else:
        config.tie_word_embeddings = False
        config.get_text_config().tie_word_embeddings = False


def forget_tie(model: Any, head: str) -> None:
    """Remove the head from transformers' tables of tied weights, because transformers can tie only parameters."""
    if not is_transformers_model(model):
        return
    tables = {attribute: getattr(model, attribute) for attribute in _TIE_TABLES}
    model.__dict__.setdefault("forgotten_ties", tables)
    for attribute, table in tables.items():
        remaining = {target: source for target, source in (table or {}).items() if not target.startswith(f"{head}.")}
        setattr(model, attribute, remaining)


def recall_tie(model: nn.Module) -> None:
    """Restore the tables that `forget_tie` changed."""
    model.__dict__.update(model.__dict__.pop("forgotten_ties", {}))
