"""Reads a checkpoint into a transformers model whose quantized layers stay packed."""

import logging
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from quantplug.checkpoint.extra_files import warn_of_adapter
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import MODEL_FILES, Checkpoint, local_folder
from quantplug.errors import CheckpointError, printable, with_layer_name
from quantplug.formats import FORMATS, format_of
from quantplug.hf.convert import quantize_model
from quantplug.hf.modules import POOLER
from quantplug.hf.source import load_configs, load_generation_config, skeleton_of
from quantplug.kernels import requested_kernel
from quantplug.quantizers import Recipe
from quantplug.scheme import FLOAT_DTYPES, Scheme, check_activations

logger = logging.getLogger(__name__)

_displaced: list[tuple[dict[str, Any], str, Any]] = []  # by `register`


def load_model(
    path_or_hub_id: str | Path,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    recipe: str | Scheme | None = None,
    *,
    kernel: str | None = None,
    activations: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    **unknown: object,
) -> Any:
    """A transformers model: a checkpoint in one of our formats, or a dense one, which `recipe` quantizes.

    By default the dtype is the checkpoint's, and the device is the GPU if there is one. With `activations="fp8"`,
    quantized layers take their input in FP8 at the batch sizes where that is faster.
    """
    from quantplug.hf.quantizer import OWN_METHOD

    if unknown:
        raise TypeError(
            f"load_model takes no {min(unknown)}. Pass device= and dtype=, such as device='cuda:0'; "
            "for the other options of from_pretrained, use it after quantplug.hf.register()"
        )
    parsed = None if recipe is None else Recipe.parse(recipe)  # before any download
    check_activations(activations)
    requested_kernel(kernel)
    device = torch.device(default_device() if device in (None, "auto") else device)
    folder = local_folder(path_or_hub_id, MODEL_FILES, revision, token)
    config, stored_config = load_configs(folder, recipe)
    generation_config, skeleton = load_generation_config(folder), skeleton_of(config)
    if stored_config is None and activations and not parsed:
        raise CheckpointError(f"{folder} is dense, so it has no layer for activations={activations!r}; add a recipe")
    if config.architectures and config.architectures[0] != type(skeleton).__name__:
        logger.warning(
            "Loading this %s as a %s, without any parts that the latter lacks",
            config.architectures[0],
            type(skeleton).__name__,
        )
    warn_of_adapter(folder)
    dtypes = FLOAT_DTYPES if stored_config is not None or parsed else (*FLOAT_DTYPES, torch.float64)
    dtype = dtype or (config.dtype if config.dtype in dtypes else torch.float32)

    checkpoint = Checkpoint.in_folder(folder)
    with with_layer_name(str(folder)):
        tensors = _dense_tensors(skeleton, checkpoint, stored_config)
    if stored_config is not None:
        shards = list(map(str, checkpoint.shards))
        arguments = {"shards": shards, "device": str(device), "kernel": kernel, "stored": stored_config}
        skeleton.config.quantization_config = {"quant_method": OWN_METHOD, "activations": activations, **arguments}
    options = {"dtype": dtype, "output_loading_info": True, "use_kernels": False}  # those would come from the hub
    model, report = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=tensors, **options)
    for name in sorted(report["missing_keys"]):
        if not re.search(POOLER, name):
            raise CheckpointError(f"{folder}: {name} is missing")
        model.pooler = None  # rather than a random one

    model.name_or_path, model.source_revision = str(path_or_hub_id), revision
    if generation_config and model.can_generate():
        model.generation_config = generation_config
    if parsed is None:
        return model.to(device)
    parsed = replace(parsed, scheme=parsed.scheme.with_activations(activations))
    return quantize_model(model, parsed, device=device, kernel=kernel)


def _dense_tensors(skeleton: Any, checkpoint: Checkpoint, stored_config: Any) -> dict[str, torch.Tensor]:
    """What transformers is to load. It allocates whatever is missing or misshapen, so that is refused first."""
    from quantplug.hf.naming import Naming
    from quantplug.hf.validate import dense_keys, find_dense_faults, refuse_faults

    naming, fmt = Naming(skeleton), None if stored_config is None else format_of(stored_config)
    if fmt is None:
        check_dense(checkpoint.dtypes)
    layers = naming.locate_quantized(checkpoint, fmt) if fmt else {}
    keys = dense_keys(checkpoint, fmt, layers)
    shapes = {key: checkpoint.entries[key].on_meta_device() for key in keys}
    refuse_faults(find_dense_faults(skeleton, naming, shapes, layers))
    # transformers prints the names of the tensors that it does not know.
    return {printable(key): tensor for key, tensor in checkpoint.map_tensors(keys).items()}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def register(*more: str) -> None:
    """From now on, `from_pretrained` loads GPTQ, BitBLAS, HQQ and FBGEMM checkpoints through quantplug.

    So it does those of formats that you have registered. The others stay with transformers, unless named in `more`.
    """
    from quantplug.hf.quantizer import TABLES

    if unknown := [name for name in more if name not in FORMATS]:
        raise CheckpointError(f"unknown format {unknown[0]!r}; the formats are {', '.join(FORMATS)}")
    methods = [
        cls.transformers_name or name for name, cls in FORMATS.items() if name in more or not cls.transformers_name
    ]
    for (table, ours), method in product(TABLES, methods):
        if table.get(method) is not ours:  # directly, since `register_quantizer` refuses a name that is taken
            _displaced.append((table, method, table.get(method)))
            table[method] = ours


def unregister() -> None:
    """Undoes `register`. Models that are loaded keep working."""
    while _displaced:
        table, method, theirs = _displaced.pop()
        if theirs is None:
            del table[method]
        else:
            table[method] = theirs
