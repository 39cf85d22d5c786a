"""Writes a quantized transformers model as a checkpoint."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantplug import formats
from quantplug.checkpoint.config import read_json
from quantplug.checkpoint.extra_files import BESIDE_TOKENIZER, copy_extra_files
from quantplug.checkpoint.writer import new_folder, write_configs
from quantplug.errors import CheckpointError
from quantplug.hf.source import load_tokenizer
from quantplug.layers import PackedModule

logger = logging.getLogger(__name__)


class _Preferred(str):
    """A format that the caller did not ask for, and so may give way to another."""


_PREFERRED = _Preferred(formats.DEFAULT_FORMAT)


def save_model(model: Any, folder: str | Path, format: str = _PREFERRED, tokenizer: Any = None) -> None:
    """Into a new or empty folder, with the tokenizer and the other files from where the model was loaded.

    By default the format is BitBLAS, or one that can hold the model if that cannot.
    """
    from quantplug.hf.quantizer import attach_quantizer

    formats.named(format)
    if not any(isinstance(module, PackedModule) for module in model.modules()):
        raise CheckpointError("the model has no quantized layer; call quantize_model first")
    if not hasattr(model, "save_pretrained"):
        raise CheckpointError(f"{type(model).__name__} is no transformers model; save its state_dict()")
    if getattr(model, "peft_config", None):
        raise CheckpointError("the model has an adapter; save that with save_pretrained, or unload it first")
    attach_quantizer(model)
    source, revision = model.name_or_path, getattr(model, "source_revision", None)
    with new_folder(Path(folder)) as draft:
        try:
            _save_as(model, draft, str(format))
        except CheckpointError as error:  # nothing is written yet
            if format is not _PREFERRED:
                raise
            _save_as(model, draft, None)
            logger.warning("Saved as %s, since %s", formats.format_of(_stored_config(model)).name, error)
        write_configs(draft, read_json(draft / "config.json"), _stored_config(model))
        if source:
            with suppress(CheckpointError):  # these are not worth losing the checkpoint
                copy_extra_files(source, draft, BESIDE_TOKENIZER, revision)
            with suppress(CheckpointError):
                tokenizer = load_tokenizer(source, model.config, revision) if tokenizer is None else tokenizer
        if tokenizer is None:
            logger.warning("The checkpoint is saved without a tokenizer; pass tokenizer= to include one.")
        else:
            tokenizer.save_pretrained(draft)


def _save_as(model: Any, folder: Path, format: str | None) -> None:
    previous, model.hf_quantizer.format = model.hf_quantizer.format, format
    try:
        model.save_pretrained(folder)
    finally:
        model.hf_quantizer.format = previous


def _stored_config(model: Any) -> dict[str, Any]:
    return model.hf_quantizer.quantization_config.to_dict()
