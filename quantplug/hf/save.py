"""Writes a quantized transformers model as a checkpoint."""

import json
import logging
from pathlib import Path
from typing import Any

from torch import nn

from quantplug import formats
from quantplug.errors import CheckpointError, blaming
from quantplug.formats.files import SIDE_FILES, new_folder, read_json
from quantplug.hf.convert import output_head
from quantplug.layers import QuantLinear
from quantplug.weight import QuantWeight

logger = logging.getLogger(__name__)


def save_model(model: Any, folder: str | Path, format: str = "bitblas", tokenizer: Any = None) -> None:
    """Into a new or empty folder. By default the tokenizer is copied from where the model was loaded."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}
    if not layers:
        raise CheckpointError("the model has no quantized layer; call quantize_model first")
    with new_folder(Path(folder)) as draft:
        weights = {name: _only_weight(name, layer) for name, layer in layers.items()}
        head = output_head(model)
        dense = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module is not head]
        config = formats.describe(weights, format, dense)
        stored_as = formats.format_of(config)

        def is_kept(key: str) -> bool:
            module, _, leaf = key.rpartition(".")
            return module not in layers or leaf == "bias"

        tensors = {key: tensor for key, tensor in model.state_dict().items() if is_kept(key)}
        for name in layers:
            with blaming(name):
                tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored_as.encode(weights.pop(name)).items()}
        model.save_pretrained(draft, state_dict=tensors)
        model_config = read_json(draft / "config.json") | {"quantization_config": config}
        files = {"config.json": model_config} | ({SIDE_FILES[0]: config} if config["quant_method"] == "gptq" else {})
        for file, content in files.items():
            (draft / file).write_text(json.dumps(content, indent=2) + "\n")
        if (tokenizer := tokenizer or _original_tokenizer(model)) is not None:
            tokenizer.save_pretrained(draft)


def _only_weight(name: str, layer: QuantLinear) -> QuantWeight:
    first, *others = layer.weights()
    if others or not isinstance(first, QuantWeight):
        raise CheckpointError(f"{name}: a checkpoint holds one quantized weight a layer, not unlike parts")
    return first.to("cpu")


def _original_tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        if model.name_or_path:
            return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError) as error:
        logger.debug("No tokenizer at %s: %s", model.name_or_path, error)
    logger.warning("The checkpoint is saved without a tokenizer; pass tokenizer= to include one.")
    return None
