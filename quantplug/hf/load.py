"""Load a checkpoint into a transformers model whose quantized layers stay packed."""

import logging
import re
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from quantplug.checkpoint.absent import with_absent_shard_hint
from quantplug.checkpoint.extra_files import warn_of_adapter
from quantplug.checkpoint.hub import ModelFiles
from quantplug.errors import CheckpointError, OptionError, printable, with_layer_name
from quantplug.formats import FORMATS
from quantplug.hf.configs import load_generation_config
from quantplug.hf.convert import apply_request, implies_calibration
from quantplug.hf.experts import fused_parameters, is_experts, join_fused
from quantplug.hf.modules import POOLER, weights_of
from quantplug.hf.origin import set_origin
from quantplug.hf.request import Calibration, Request
from quantplug.kernels import requested_kernel
from quantplug.layers.lazy import LazyWeight, unpacked
from quantplug.module_names import EXPERT_BIASES
from quantplug.quantizers import Recipe
from quantplug.scheme import Scheme, check_activations

if TYPE_CHECKING:
    from quantplug.hf.source import Source

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")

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
    trust_remote_code: bool = False,
) -> Any:
    """Load a transformers model from a checkpoint. A `recipe` quantizes it, even if it is stored quantized.

    By default the dtype is the checkpoint's, and the device is the GPU if there is one. With `activations="fp8"`,
    quantized layers take their input in FP8 at the batch sizes where that is faster.

    `revision` and `token` are the hub's. They also apply to the files that calibration and `save_model` fetch later.
    `trust_remote_code` lets the model's own Python files run, if transformers lacks its class.

    For the other options of `from_pretrained`, call that after `quantplug.hf.register()`.
    """
    from quantplug.hf.left_out import note_left_out_parts
    from quantplug.hf.source import Source

    # Bad arguments should fail before any download.
    parsed = None if recipe is None else Recipe.parse(recipe)
    check_activations(activations)
    requested_kernel(kernel)
    device = torch.device(default_device() if device in (None, "auto") else device)

    source = Source(ModelFiles(path_or_hub_id, revision, token, trust_remote_code))
    if source.is_drafter:
        raise CheckpointError(f"{path_or_hub_id} is a drafter, which runs only in vLLM, beside its target model")
    if activations and source.format is None and parsed is None:
        raise OptionError(f"{source.folder} is dense, so it has no layer for activations={activations!r}; add a recipe")
    _warn_of_other_class(source)
    warn_of_adapter(source.folder)

    model = load_lazily(source, dtype) if parsed else _load_as_stored(source, dtype, device, kernel, activations)
    set_origin(model, source.pinned_files)
    note_left_out_parts(model, source)
    if parsed:
        parsed = replace(parsed, scheme=parsed.scheme.with_activations(activations))
        calibration = Calibration() if implies_calibration(parsed, model) else None
        apply_request(model, Request(parsed, calibration=calibration), device, kernel)
        _unpack_lazy_parameters(model)
    return model.to(device)


def load_lazily(source: "Source", dtype: torch.dtype | None = None) -> Any:
    """Return the source's model, dense and on the CPU, with almost none of its weights in memory.

    Most are mapped from their files. Quantized layers and experts have to be decoded or joined, which happens each time
    that they are read. Only the latest such layer is kept.
    """
    dtype = dtype or source.dtype
    tensors = _dense_tensors(source)

    @lru_cache(1)
    def read_layer(name: str) -> dict[str, Tensor]:
        module = source.naming.module(name)
        matrices = [matrix.to(dtype) for matrix in source.layers[name].read_matrices(dtype, "cpu")]
        return fused_parameters(module, matrices) if is_experts(module) else {"weight": matrices[0]}

    def read_parameter(name: str, leaf: str) -> Tensor:
        return read_layer(name)[leaf]

    for name, layer in source.layers.items():
        module = source.naming.module(name)
        if not (layer.is_quantized or is_experts(module)):
            continue
        for key in layer.keys:
            tensors.pop(key, None)
        for leaf, weight in weights_of(module).items():
            tensors[f"{name}.{leaf}"] = LazyWeight(weight.to(dtype), _CPU, partial(read_parameter, name, leaf))
        if biases := layer.read_biases():
            stacks = zip(EXPERT_BIASES, join_fused(module, biases), strict=True)
            tensors |= {f"{name}.{leaf}": stack for leaf, stack in stacks}
    return _from_pretrained(source, tensors, dtype)


def _unpack_lazy_parameters(model: nn.Module) -> None:
    """Give each lazy parameter its values. Tied ones stay tied."""
    unpack = cache(lambda parameter: nn.Parameter(unpacked(parameter), parameter.requires_grad))
    for module in model.modules():
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, LazyWeight):
                setattr(module, leaf, unpack(parameter))


def _load_as_stored(
    source: "Source", dtype: torch.dtype | None, device: torch.device, kernel: str | None, activations: str | None
) -> Any:
    """Return the source's model. Its quantized layers are packed, and already on the device."""
    from quantplug.hf.quantizer import QUANT_METHOD

    tensors = _dense_tensors(source)
    if source.format is None:
        stays_float64 = source.config.dtype == torch.float64  # No kernel takes it, but none is needed.
        return _from_pretrained(source, tensors, dtype or (torch.float64 if stays_float64 else source.dtype))
    # `from_pretrained` hands this to our `Quantizer`, which loads the quantized layers.
    source.empty_model.config.quantization_config = {
        "quant_method": QUANT_METHOD,
        "activations": activations,
        "shards": [str(shard) for shard in source.checkpoint.shards],
        "device": str(device),
        "kernel": kernel,
        "stored": source.stored_config,
    }
    return _from_pretrained(source, tensors, dtype or source.dtype)


def default_device() -> str:
    """Return "cuda" if there is a GPU, and otherwise "cpu"."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def _warn_of_other_class(source: "Source") -> None:
    """Warn if the model's class is not the one that wrote the checkpoint."""
    class_name = type(source.empty_model).__name__
    if source.architectures and source.architectures[0] != class_name:
        logger.warning("Loading this %s as a %s", printable(source.architectures[0]), class_name)


def _dense_tensors(source: "Source") -> dict[str, Tensor]:
    """Return the tensors outside the quantized layers for which the model has a place, mapped from their files.

    Missing and misshapen tensors are refused first, because transformers would allocate them.
    """
    from quantplug.hf.validate import dense_keys, find_dense_faults, find_stray_tensors, raise_first_fault

    empty_model = source.empty_model
    checkpoint = source.checkpoint
    with with_layer_name(str(source.folder)), with_absent_shard_hint(source.folder, checkpoint.entries):
        keys = dense_keys(checkpoint, source.format, source.quantized)
        meta_tensors = {key: checkpoint.entries[key].on_meta_device() for key in keys}
        raise_first_fault(find_dense_faults(empty_model, source.naming, meta_tensors, source.quantized))
        raise_first_fault(find_stray_tensors(empty_model, source.naming, checkpoint, source.format, source.quantized))
    return checkpoint.map_tensors(filter(source.naming.has_place, keys))


def _from_pretrained(source: "Source", tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
    """Have transformers build the source's model from the tensors, and raise if it misses any."""
    generation_config = load_generation_config(source.folder)
    with with_absent_shard_hint(source.folder, source.checkpoint.entries):
        model, report = type(source.empty_model).from_pretrained(
            None,
            config=source.empty_model.config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            use_kernels=False,  # They would be fetched from the hub.
        )
        for name in sorted(report["missing_keys"]):
            if not re.search(POOLER, name):
                raise CheckpointError(f"{source.folder}: {name} is missing")
            model.pooler = None  # No pooler is better than a random one.
    if generation_config and model.can_generate():
        model.generation_config = generation_config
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
