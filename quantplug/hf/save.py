"""Write a quantized transformers model into a folder, with its configs and its tokenizer."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantplug import formats
from quantplug.checkpoint.config import read_json
from quantplug.checkpoint.extra_files import BESIDE_TOKENIZER, copy_extra_files
from quantplug.checkpoint.writer import new_folder, write_configs
from quantplug.errors import CheckpointError, OptionError
from quantplug.hf.modules import has_quantized_layers
from quantplug.hf.origin import origin_of
from quantplug.hf.text import load_tokenizer

logger = logging.getLogger(__name__)


def save_model(model: Any, folder: str | Path, format: str | None = None, tokenizer: Any = None) -> None:
    """Save a quantized model into a new or empty folder, with the tokenizer and other files from its source.

    By default the format is BitBLAS. If that cannot hold the model, one that can is used, with a warning. Refuse a
    model that has an adapter or no quantized layer, or is not from transformers.
    """
    from quantplug.hf.quantizer import attach_quantizer

    if format is not None:
        formats.named(format)  # This refuses an unknown name.
    if not has_quantized_layers(model):
        raise OptionError("the model has no quantized layer; call quantize_model first")
    if not hasattr(model, "save_pretrained"):
        raise OptionError(f"{type(model).__name__} is no transformers model; save its state_dict()")
    if getattr(model, "peft_config", None):
        raise OptionError("the model has an adapter; save the adapter with save_pretrained, or unload it first")
    attach_quantizer(model)
    with new_folder(Path(folder)) as draft:
        if format is None:
            _save_in_default_format(model, draft)
        else:
            _save_as(model, draft, format)
        write_configs(draft, read_json(draft / "config.json"), _stored_config(model))
        _save_tokenizer_and_extra_files(model, draft, tokenizer)


def _save_in_default_format(model: Any, folder: Path) -> None:
    """Save in the default format, or with a warning in another if the default cannot hold the model."""
    try:
        _save_as(model, folder, formats.DEFAULT_FORMAT)
    except CheckpointError as error:  # Encoding fails before any file is written.
        _save_as(model, folder, None)
        logger.warning("Saved as %s, since %s", formats.format_of(_stored_config(model)).name, error)


def _save_as(model: Any, folder: Path, format: str | None) -> None:
    """Call `save_pretrained` with the quantizer set to `format`. None picks a format that suits the schemes."""
    quantizer = model.hf_quantizer
    previous_format = quantizer.format
    quantizer.format = format
    try:
        model.save_pretrained(folder)
    finally:
        quantizer.format = previous_format


def _stored_config(model: Any) -> dict[str, Any]:
    """Return the quantization config that the last `save_pretrained` wrote."""
    return model.hf_quantizer.quantization_config.to_dict()


def _save_tokenizer_and_extra_files(model: Any, folder: Path, tokenizer: Any) -> None:
    """Save the given tokenizer or else the source's, and copy the source's other small files.

    A fault in the source's files is only a warning, since they are not worth losing the checkpoint.
    """
    source = origin_of(model)
    if source:
        with _warning_of_faults():
            copy_extra_files(source, folder, BESIDE_TOKENIZER)
    if source and tokenizer is None:
        with _warning_of_faults():
            tokenizer = load_tokenizer(source, model.config)
    if tokenizer is None:
        logger.warning("The checkpoint is saved without a tokenizer; pass tokenizer= to include one.")
    else:
        tokenizer.save_pretrained(folder)


@contextmanager
def _warning_of_faults() -> Iterator[None]:
    """Log a CheckpointError from the block as a warning, instead of raising it."""
    try:
        yield
    except CheckpointError as error:
        logger.warning("Some files of the model's source are not saved: %s", error)
