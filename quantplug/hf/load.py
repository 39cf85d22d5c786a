"""Load a checkpoint into a transformers model whose quantized layers stay packed."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantplug.checkpoint.absent import with_absent_shard_hint
from quantplug.checkpoint.extra_files import warn_of_adapter
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import Checkpoint, fetch_model
from quantplug.errors import CheckpointError, OptionError, printable, with_layer_name
from quantplug.formats import FORMATS, format_of
from quantplug.hf.convert import quantize_model
from quantplug.hf.modules import POOLER
from quantplug.hf.origin import set_origin
from quantplug.hf.source import build_empty_model, load_configs, load_generation_config
from quantplug.kernels import requested_kernel
from quantplug.quantizers import Recipe
from quantplug.scheme import FLOAT_DTYPES, Scheme, check_activations

logger = logging.getLogger(__name__)

# For each entry that `register` has written, this holds the table, the method and the previous entry or None.
_displaced: list[tuple[dict[str, Any], str, Any]] = []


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
) -> Any:
    """Load a transformers model from a quantized checkpoint, or from a dense one, which `recipe` then quantizes.

    By default the dtype is the checkpoint's, and the device is the GPU if there is one. With `activations="fp8"`,
    quantized layers take their input in FP8 at the batch sizes where that is faster.

    `revision` and `token` are the hub's. They also apply to the files that calibration and `save_model` fetch later.

    For the other options of `from_pretrained`, call that after `quantplug.hf.register()`.
    """
    from quantplug.hf.quantizer import QUANT_METHOD

    # Bad arguments should fail before any download.
    parsed = None if recipe is None else Recipe.parse(recipe)
    check_activations(activations)
    requested_kernel(kernel)
    device = torch.device(default_device() if device in (None, "auto") else device)

    files = ModelFiles(path_or_hub_id, revision, token)
    folder = fetch_model(files)
    config, stored_config = load_configs(folder, recipe)
    generation_config = load_generation_config(folder)
    empty_model = build_empty_model(config)
    stays_dense = stored_config is None and parsed is None
    if stays_dense and activations:
        raise OptionError(f"{folder} is dense, so it has no layer for activations={activations!r}; add a recipe")
    _warn_of_other_class(config, empty_model)
    warn_of_adapter(folder)

    checkpoint = Checkpoint.in_folder(folder)
    with with_layer_name(str(folder)), with_absent_shard_hint(folder, checkpoint.entries):
        tensors = _dense_tensors(empty_model, checkpoint, stored_config)
    if stored_config is not None:
        # `from_pretrained` hands this to our `Quantizer`, which loads the quantized layers.
        empty_model.config.quantization_config = {
            "quant_method": QUANT_METHOD,
            "activations": activations,
            "shards": [str(shard) for shard in checkpoint.shards],
            "device": str(device),
            "kernel": kernel,
            "stored": stored_config,
        }
    with with_absent_shard_hint(folder, checkpoint.entries):
        model = _from_pretrained(empty_model, tensors, dtype or _default_dtype(config, stays_dense), folder)

    set_origin(model, files)
    if generation_config and model.can_generate():
        model.generation_config = generation_config
    if parsed is None:
        return model.to(device)
    parsed = replace(parsed, scheme=parsed.scheme.with_activations(activations))
    return quantize_model(model, parsed, device=device, kernel=kernel)


def default_device() -> str:
    """Return "cuda" if there is a GPU, and otherwise "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def _default_dtype(config: Any, stays_dense: bool) -> torch.dtype:
    """Return the config's dtype if the model can run in it, and otherwise float32. No kernel takes float64."""
    if config.dtype in FLOAT_DTYPES or (stays_dense and config.dtype == torch.float64):
        return config.dtype
    return torch.float32


def _warn_of_other_class(config: Any, model: Any) -> None:
    """Warn if the model's class is not the one that wrote the checkpoint."""
    class_name = type(model).__name__
    if config.architectures and config.architectures[0] != class_name:
        logger.warning(
            "Loading this %s as a %s, without any parts that the latter lacks", config.architectures[0], class_name
        )


def _dense_tensors(empty_model: Any, checkpoint: Checkpoint, stored_config: Any) -> dict[str, torch.Tensor]:
    """Return the tensors that transformers is to load, mapped from their files.

    Missing and misshapen tensors are refused first, because transformers would allocate them.
    """
    from quantplug.hf.naming import Naming
    from quantplug.hf.validate import dense_keys, find_dense_faults, find_stray_tensors, raise_first_fault

    naming = Naming(empty_model)
    if stored_config is None:
        check_dense(checkpoint.dtypes)
        fmt = None
        layers = {}
    else:
        fmt = format_of(stored_config)
        layers = naming.locate_quantized(checkpoint, fmt)
    keys = dense_keys(checkpoint, fmt, layers)
    meta_tensors = {key: checkpoint.entries[key].on_meta_device() for key in keys}
    raise_first_fault(find_dense_faults(empty_model, naming, meta_tensors, layers))
    raise_first_fault(find_stray_tensors(empty_model, naming, checkpoint, fmt, layers))
    # The keys are escaped, because transformers prints any that it does not know.
    return {printable(key): tensor for key, tensor in checkpoint.map_tensors(keys).items()}


def _from_pretrained(empty_model: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype, folder: Path) -> Any:
    """Have transformers build a model like `empty_model` from the tensors, and raise if it misses any."""
    model, report = type(empty_model).from_pretrained(
        None,
        config=empty_model.config,
        state_dict=tensors,
        dtype=dtype,
        output_loading_info=True,
        use_kernels=False,  # They would be fetched from the hub.
    )
    for name in sorted(report["missing_keys"]):
        if not re.search(POOLER, name):
            raise CheckpointError(f"{folder}: {name} is missing")
        model.pooler = None  # No pooler is better than a random one.
    return model


def register(*more: str) -> None:
    """Make `from_pretrained` load GPTQ, BitBLAS, HQQ and FBGEMM checkpoints through quantplug.

    Formats that you have registered are included too. The others stay with transformers, unless `more` names them.
    """
    from quantplug.hf.quantizer import REGISTRY_ENTRIES

    for name in more:
        if name not in FORMATS:
            raise OptionError(f"unknown format {name!r}; the formats are {', '.join(FORMATS)}")
    methods = [
        cls.transformers_name or name for name, cls in FORMATS.items() if name in more or not cls.transformers_name
    ]
    # The tables are written directly, because transformers' `register_quantizer` refuses a name that is taken.
    for table, entry in REGISTRY_ENTRIES:
        for method in methods:
            if table.get(method) is not entry:
                _displaced.append((table, method, table.get(method)))
                table[method] = entry


def unregister() -> None:
    """Undo `register`. Models that are already loaded keep working."""
    while _displaced:
        table, method, previous = _displaced.pop()
        if previous is None:
            del table[method]
        else:
            table[method] = previous
