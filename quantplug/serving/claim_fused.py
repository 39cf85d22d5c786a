"""Finds layers that vLLM fuses, but that a checkpoint stores differently. Stock vLLM reads them all in one way."""

import json
from collections.abc import Collection
from pathlib import Path

from vllm.transformers_utils.config import get_safetensors_params_metadata

from quantplug.checkpoint.index import keys_by_module
from quantplug.checkpoint.reader import INDEX_FILE, Checkpoint
from quantplug.errors import CheckpointError
from quantplug.formats import Format
from quantplug.module_names import fused_name
from quantplug.serving import internals
from quantplug.serving.files import config_reader

_DENSE = "dense"


def fused_layer_fault(fmt: Format) -> str | None:
    """Return which fused layer stock vLLM could not serve in the model that it is choosing a method for, or None.

    The config alone does not tell, since it may name layers that the model lacks, and omit layers that are dense.
    """
    model_config = internals.model_config_choosing_method()
    if model_config is None:
        return None
    try:
        return _unlike_parts(_tensor_keys(model_config.model, model_config.revision), fmt)
    except CheckpointError:
        return None  # we could not serve it either, and the loader will say what is wrong with its files


def _unlike_parts(keys: Collection[str], fmt: Format) -> str | None:
    """Return a sentence on the first two parts of one fused layer that are stored differently, or None."""
    first_parts: dict[str, tuple[str, str]] = {}
    for module, names in keys_by_module(keys, fmt).items():
        storage = _storage(module, names, fmt)
        if storage is None:
            continue
        first, first_storage = first_parts.setdefault(fused_name(module), (module, storage))
        if storage != first_storage:
            return f"stock vLLM needs {first} and {module} to be alike, but they are {first_storage} and {storage}"
    return None


def _storage(module: str, tensor_names: Collection[str], fmt: Format) -> str | None:
    """Return the name of a module's scheme, or "dense". None if it has no weight, or the config does not name it."""
    if not fmt.has_marker(tensor_names):
        return _DENSE if "weight" in tensor_names else None
    scheme = fmt.scheme_for(module)
    return None if scheme is None else str(scheme)


def _tensor_keys(model: str, revision: str | None) -> Collection[str]:
    """Return the keys of a model's tensors, without downloading its weights."""
    if Path(model).exists():
        return Checkpoint.in_folder(Path(model)).entries
    index = config_reader(model, revision)(INDEX_FILE)  # one cached file, in place of a request for each shard
    if index is None:
        return get_safetensors_params_metadata(model, revision=revision)
    try:
        return list(json.loads(index)["weight_map"])
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"cannot read {INDEX_FILE} of {model} ({error!r})") from error
