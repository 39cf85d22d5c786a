"""Write a quantized transformers model into a folder, with its configs and its tokenizer."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantplug import formats
from quantplug.checkpoint.config import pop_quantization_config, read_json
from quantplug.checkpoint.extra_files import BESIDE_TOKENIZER, TOKENIZER, copy_extra_files
from quantplug.checkpoint.writer import new_folder
from quantplug.errors import CheckpointError, OptionError
from quantplug.hf.modules import has_quantized_layers, unwrap_model
from quantplug.hf.origin import has_own_code, origin_of
from quantplug.hf.request import requests_of
from quantplug.module_names import MTP

logger = logging.getLogger(__name__)


def save_model(model: Any, folder: str | Path, format: str | None = None, tokenizer: Any = None) -> None:
    """Save a quantized model into a new or empty folder, with a model card and all else that its source holds.

    That includes the tokenizer, and parts that the model lacks, such as a tower or MTP layers. By default the format is
    one that stock vLLM opens, if any can hold the model so. Refuse a model that has an adapter or no quantized layer,
    or is not from transformers.
    """
    from quantplug.hf.card import Card
    from quantplug.hf.encoding import plan_model
    from quantplug.hf.left_out import source_with_more
    from quantplug.hf.result import write_result

    if format is not None:
        formats.named(format)  # This refuses an unknown name.
    if not has_quantized_layers(model):
        raise OptionError("the model has no quantized layer; call quantize_model first")
    if not hasattr(model, "save_pretrained"):
        raise OptionError(f"{type(model).__name__} is no transformers model; save its state_dict()")
    if getattr(model, "peft_config", None):
        raise OptionError("the model has an adapter; save the adapter with save_pretrained, or unload it first")
    model = unwrap_model(model)
    with new_folder(Path(folder)) as draft:
        source = source_with_more(model)
        contents = plan_model(model, source)
        own_config = _save_configs_and_code(model, draft)
        contents.model_config = _whole_config(own_config, contents.model_config) if source else _without_mtp(own_config)
        written = write_result(contents, format, draft)
        _save_tokenizer_and_extra_files(model, draft, tokenizer)
        Card(draft.name, origin_of(model), requests_of(model), written, needs_own_code=has_own_code(model)).write(draft)


def _save_configs_and_code(model: Any, folder: Path) -> dict[str, Any]:
    """Save what `save_pretrained` does besides the weights, and return config.json without a quantization config."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.architectures = [type(model).__name__]
    if has_own_code(model):
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    content = read_json(folder / "config.json")
    pop_quantization_config(content, read=lambda _: None)
    return content


def _without_mtp(config: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json with no layers for multi-token prediction."""
    counts = {key: 0 for key, value in config.items() if MTP.search(key) and "layers" in key and type(value) is int}
    text = {"text_config": _without_mtp(config["text_config"])} if config.get("text_config") else {}
    return config | counts | text


def _whole_config(own_config: dict[str, Any], source_config: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a model together with the parts of its source that it lacks."""
    if "text_config" not in source_config or "text_config" in own_config:
        return own_config | {"architectures": source_config.get("architectures") or own_config["architectures"]}
    # The model is only the text part.
    text_config = {key: value for key, value in own_config.items() if key != "architectures"}
    shared = {key: own_config[key] for key in ("dtype", "tie_word_embeddings") if key in own_config}
    whole = {key: value for key, value in source_config.items() if key != "torch_dtype"}
    return whole | shared | {"text_config": text_config}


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
            copy_extra_files(source, folder, TOKENIZER)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    elif not any(folder.glob("tokenizer*")):
        logger.warning("The checkpoint is saved without a tokenizer; pass tokenizer= to include one.")


@contextmanager
def _warning_of_faults() -> Iterator[None]:
    """Log a CheckpointError from the block as a warning, instead of raising it."""
    try:
        yield
    except CheckpointError as error:
        logger.warning("Some files of the model's source are not saved: %s", error)
