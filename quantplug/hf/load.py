"""Reads a checkpoint into a transformers model whose linear layers stay packed."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantplug import formats
from quantplug.errors import CheckpointError, blaming
from quantplug.formats.files import read_json, read_quantization_config, read_tensors
from quantplug.hf.convert import quantize_model
from quantplug.layers import QuantLinear
from quantplug.quantizer import parse_recipe
from quantplug.weight import FP8, QuantWeight, Scheme


def load_model(
    path_or_hub_id: str | Path,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    recipe: str | Scheme | None = None,
) -> Any:
    """A causal language model: a checkpoint in one of our formats, or a dense one, which `recipe` quantizes.

    By default the dtype is the checkpoint's, and the device is the GPU if there is one.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

    scheme = None if recipe is None else parse_recipe(recipe)
    folder = local_folder(path_or_hub_id, ["*.json", "*.safetensors"])
    config, stored_config = read_configs(folder, recipe)
    dtype = dtype or config.dtype or torch.float32
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")

    tensors = read_tensors(folder)
    weights = {} if stored_config is None else _take_weights(tensors, formats.format_of(stored_config))
    if stray := [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        raise CheckpointError(
            f"{stray[0]} is FP8, but is not a linear layer's weight with its 'weight_scale' beside it"
        )
    # Stand-ins that take no memory, so that transformers loads and checks all the rest as usual.
    stand_ins = {name: torch.zeros((), dtype=dtype).expand(weight.shape) for name, weight in weights.items()}
    tensors |= {f"{name}.weight": stand_in for name, stand_in in stand_ins.items()}
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if faults := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise CheckpointError(f"{folder}: {', '.join(faults[:3])} is missing, or does not fit the model's config")

    # By the stand-in, since transformers may have renamed the module.
    holders = {module.weight.data_ptr(): name for name, module in model.named_modules() if type(module) is nn.Linear}
    for stored_name in list(weights):
        name = holders.get(stand_ins[stored_name].data_ptr(), stored_name)
        if name not in holders.values():
            raise CheckpointError(f"{name} is quantized, but is not a linear layer of {type(model).__name__}")
        bias = model.get_submodule(name).bias
        model.set_submodule(name, QuantLinear.from_weight(weights.pop(stored_name), bias, dtype, device))
    model.to(device)
    model.name_or_path = str(path_or_hub_id)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model if scheme is None else quantize_model(model, scheme)


def local_folder(path_or_hub_id: str | Path, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(path_or_hub_id).is_dir():
        return Path(path_or_hub_id)
    try:
        return Path(snapshot_download(str(path_or_hub_id), allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path_or_hub_id} is neither a folder nor a model on the hub: {error}") from error


def read_configs(folder: Path, recipe: str | Scheme | None) -> tuple[Any, dict[str, Any] | None]:
    """The model's config, and apart from it the quantization config, which transformers must not act on."""
    from transformers import AutoConfig

    content = read_json(folder / "config.json")
    stored_config = read_quantization_config(folder, content.pop("quantization_config", None))
    if stored_config is not None and recipe is not None:
        raise CheckpointError(f"{folder} is already quantized, so it takes no recipe")
    try:
        return AutoConfig.for_model(content.pop("model_type", None), **content), stored_config
    except ValueError as error:
        raise CheckpointError(f"transformers cannot use {folder / 'config.json'}: {str(error)[:200]}") from error


def _take_weights(tensors: dict[str, Tensor], stored_as: formats.Format) -> dict[str, QuantWeight]:
    """Decodes every quantized layer, and removes its tensors."""
    weights = {}
    suffix = f".{stored_as.marker_name}"
    for module in [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]:
        names = [stored.name for stored in stored_as.stored_tensors() if f"{module}.{stored.name}" in tensors]
        with blaming(module):
            weights[module] = stored_as.decode({name: tensors.pop(f"{module}.{name}") for name in names}, module)
    return weights
