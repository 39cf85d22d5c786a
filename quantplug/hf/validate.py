"""Whether a checkpoint's tensors fit the model of its config. Shapes alone tell, so nothing is allocated."""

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
from quantplug.hf.source import load_configs, load_generation_config, skeleton_of

_MAX_BUFFER_BYTES = 1 << 30  # of masks and tables, which a model computes from its config alone


def check_folder(folder: Path, checkpoint: Checkpoint) -> None:
    """Raises what `load_model` would, but for faults in the tensors' values."""
    config, stored_config = load_configs(folder)
    load_generation_config(folder)
    fmt = None if stored_config is None else formats.format_of(stored_config)
    by_layer = [layer.read_outlines(checkpoint, fmt) for layer in stored_layers(checkpoint, fmt)] if fmt else []
    outlines = {name: outline for own in by_layer for name, outline in own.items()}
    refuse_faults(find_faults(skeleton_of(config), checkpoint, fmt, outlines))


def refuse_faults(faults: Iterator[str]) -> None:
    if fault := next(faults, None):
        raise CheckpointError(fault)


def find_faults(
    skeleton: Any, checkpoint: Checkpoint, fmt: formats.Format | None, outlines: Mapping[str, LayerInfo]
) -> Iterator[str]:
    """`outlines` are those of the quantized matrices."""
    naming = Naming(skeleton)
    layers = naming.locate_quantized(checkpoint, fmt) if fmt else {}
    for name, layer in layers.items():
        try:
            with with_layer_name(layer.name):
                check_shapes(skeleton.get_submodule(name), _shapes(layer, checkpoint, outlines))
        except CheckpointError as error:
            yield str(error)
    dense = {key: checkpoint.entries[key].on_meta_device() for key in dense_keys(checkpoint, fmt, layers)}
    yield from find_dense_faults(skeleton, naming, dense, layers)


def find_dense_faults(
    skeleton: Any, naming: Naming, dense: Mapping[str, Tensor], packed: Iterable[str]
) -> Iterator[str]:
    """In all that is not the weight of one of the `packed` modules."""
    wanted = skeleton.state_dict()
    for name, tensor in naming.convert(dense).items():
        if name in wanted and tensor.shape != wanted[name].shape:
            yield f"{name} is {list(tensor.shape)}, but the model's config has {list(wanted[name].shape)}"
    yield from (f"{name} is missing" for name in naming.missing(dense, packed))
    for name, buffer in skeleton.named_buffers():
        if buffer.nbytes > _MAX_BUFFER_BYTES and name not in wanted:
            yield f"the config makes {name} {list(buffer.shape)}, past the limit of {_MAX_BUFFER_BYTES >> 30} GiB"


def dense_keys(checkpoint: Checkpoint, fmt: formats.Format | None, layers: Mapping[str, StoredLayer]) -> list[str]:
    """Of the tensors that are left to transformers."""
    ours = {key for layer in layers.values() for key in layer.keys(checkpoint, fmt)}
    return [key for key in checkpoint.entries if key not in ours]


def _shapes(layer: StoredLayer, checkpoint: Checkpoint, outlines: Mapping[str, LayerInfo]) -> list[tuple[int, ...]]:
    shapes: list[tuple[int, ...]] = []
    for name in layer.matrix_names:
        if name not in outlines and f"{name}.weight" not in checkpoint.entries:
            raise CheckpointError(f"{name} is missing")
        shapes.append(outlines[name].shape if name in outlines else checkpoint.entries[f"{name}.weight"].shape)
    return shapes
