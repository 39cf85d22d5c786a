"""Writes a quantized transformers model as a checkpoint."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantplug import formats
from quantplug.checkpoint.config import read_json
from quantplug.checkpoint.writer import new_folder, write_configs
from quantplug.errors import CheckpointError
from quantplug.hf.source import load_tokenizer
from quantplug.layers import PackedModule

logger = logging.getLogger(__name__)


def save_model(model: Any, folder: str | Path, format: str = "bitblas", tokenizer: Any = None) -> None:
    """Into a new or empty folder. By default the tokenizer is copied from where the model was loaded."""
    from quantplug.hf.quantizer import attach_quantizer

    formats.named(format)
    if not any(isinstance(module, PackedModule) for module in model.modules()):
        raise CheckpointError("the model has no quantized layer; call quantize_model first")
    if not hasattr(model, "save_pretrained"):
        raise CheckpointError(f"{type(model).__name__} is no transformers model; save its state_dict()")
    if getattr(model, "peft_config", None):
        raise CheckpointError("the model has an adapter; save that with save_pretrained, or unload it first")
    attach_quantizer(model)
    quantizer = model.hf_quantizer
    with new_folder(Path(folder)) as draft:
        previous, quantizer.format = quantizer.format, format
        try:
            model.save_pretrained(draft)
        finally:
            quantizer.format = previous
        write_configs(draft, read_json(draft / "config.json"), quantizer.quantization_config.to_dict())
        if tokenizer is None and model.name_or_path:
            with suppress(CheckpointError):  # a tokenizer is not worth losing the checkpoint
                tokenizer = load_tokenizer(model.name_or_path)
        if tokenizer is None:
            logger.warning("The checkpoint is saved without a tokenizer; pass tokenizer= to include one.")
        else:
            tokenizer.save_pretrained(draft)
