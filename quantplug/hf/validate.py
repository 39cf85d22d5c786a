"""Check that a checkpoint's tensors fit the model of its config. Only shapes are compared, so nothing is allocated."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from quantplug import formats
from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import StoredLayer, stored_layers
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.hf.modules import check_shapes
from quantplug.hf.naming import Naming
from quantplug.hf.source import build_empty_model, load_configs, load_generation_config

_MAX_BUFFER_BYTES = 1 << 30  # This bounds each mask or table that a model computes from its config alone.


def check_folder(folder: Path, checkpoint: Checkpoint) -> None:
    """Raise what `load_model` would raise for this folder, except for faults in the tensors' values."""
    config, stored_config = load_configs(folder)
    load_generation_config(folder)
    fmt = None
    layer_infos: dict[str, LayerInfo] = {}
    if stored_config is not None:
        fmt = formats.format_of(stored_config)
        for layer in stored_layers(checkpoint, fmt):
            layer_infos |= layer.read_outlines(checkpoint, fmt)
    raise_first_fault(find_faults(build_empty_model(config), checkpoint, fmt, layer_infos))


def raise_first_fault(faults: Iterator[str]) -> None:
    """Raise the first of the faults as a CheckpointError, if there is any."""
    if fault := next(faults, None):
        raise CheckpointError(fault)


def find_faults(
    empty_model: Any, checkpoint: Checkpoint, fmt: formats.Format | None, layer_infos: Mapping[str, LayerInfo]
) -> Iterator[str]:
    """Yield a message for each tensor that is missing or misshapen. `layer_infos` describes the quantized matrices."""
    naming = Naming(empty_model)
    layers = naming.locate_quantized(checkpoint, fmt) if fmt else {}
    for name, layer in layers.items():
        try:
            with with_layer_name(layer.name):
                check_shapes(empty_model.get_submodule(name), _matrix_shapes(layer, checkpoint, layer_infos))
        except CheckpointError as error:
            yield str(error)
    dense = {key: checkpoint.entries[key].on_meta_device() for key in dense_keys(checkpoint, fmt, layers)}
    yield from find_dense_faults(empty_model, naming, dense, layers)


def find_dense_faults(
    empty_model: Any, naming: Naming, dense: Mapping[str, Tensor], packed: Iterable[str]
) -> Iterator[str]:
    """Yield a message for each dense tensor that is missing or misshapen, and for each buffer that is too large.

    `packed` names the modules whose weights are quantized, and so are not expected in `dense`.
    """
    expected = empty_model.state_dict()
    for name, tensor in naming.convert(dense).items():
        if name in expected and tensor.shape != expected[name].shape:
            yield f"{name} is {list(tensor.shape)}, but the model's config has {list(expected[name].shape)}"
    for name in naming.missing_parameters(dense, packed):
        yield f"{name} is missing"
    for name, buffer in empty_model.named_buffers():
        if buffer.nbytes > _MAX_BUFFER_BYTES and name not in expected:
            yield f"the config makes {name} {list(buffer.shape)}, past the limit of {_MAX_BUFFER_BYTES >> 30} GiB"


def dense_keys(checkpoint: Checkpoint, fmt: formats.Format | None, layers: Mapping[str, StoredLayer]) -> list[str]:
    """Return the keys that transformers is to load, which are all but the weights of the quantized `layers`."""
    quantized_keys = {key for layer in layers.values() for key in layer.keys(checkpoint, fmt)}
    return [key for key in checkpoint.entries if key not in quantized_keys]


def _matrix_shapes(
    layer: StoredLayer, checkpoint: Checkpoint, layer_infos: Mapping[str, LayerInfo]
) -> list[tuple[int, ...]]:
    """Return the shape of each of a layer's matrices, quantized or dense, and raise if one is missing."""
    shapes: list[tuple[int, ...]] = []
    for name in layer.matrix_names:
        if name in layer_infos:
            shapes.append(layer_infos[name].shape)
        elif f"{name}.weight" in checkpoint.entries:
            shapes.append(checkpoint.entries[f"{name}.weight"].shape)
        else:
            raise CheckpointError(f"{name} is missing")
    return shapes
