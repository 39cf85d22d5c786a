"""A model's token embedding and its output head, which may be one matrix."""

from typing import Any

from torch import nn


def output_head(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def token_embedding(model: Any) -> Any:
    if hasattr(model, "get_input_embeddings"):
        return model.get_input_embeddings()
    return next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)


def tied_pair(model: nn.Module) -> tuple[str, str] | None:
    """The names of the embedding and the head, if they are one matrix."""
    if (head := output_head(model)) is None:
        return None
    embedding, names = token_embedding(model), {module: name for name, module in model.named_modules()}
    is_tied = getattr(head, "weight", 0) is getattr(embedding, "weight", 1) or getattr(head, "is_tied", False)
    return (names[embedding], names[head]) if is_tied else None


def forget_tie(model: Any, head: str) -> None:
    """transformers can tie only parameters."""
    ties = {name: getattr(model, name, None) for name in ("_tied_weights_keys", "all_tied_weights_keys")}
    model.__dict__.setdefault("forgotten_ties", ties)
    for name, targets in ties.items():
        setattr(model, name, {key: source for key, source in (targets or {}).items() if not key.startswith(f"{head}.")})


def recall_tie(model: nn.Module) -> None:
    """Undoes `forget_tie`."""
    model.__dict__.update(model.__dict__.pop("forgotten_ties", {}))


def untie_config(config: Any) -> None:
    """Readers differ in which of the two they go by."""
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
