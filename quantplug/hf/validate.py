"""Check that a checkpoint's tensors fit the model of its config. Only shapes are compared, so nothing is allocated."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from quantplug import formats
from quantplug.checkpoint.reader import Checkpoint
from quantplug.checkpoint.stored_layer import StoredLayer
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.hf.experts import join_fused
from quantplug.hf.modules import biases_of, check_shapes, matrices_of
from quantplug.hf.naming import Naming
from quantplug.hf.unneeded import UnneededTensors
from quantplug.module_names import EXPERT_BIASES, PROJECTIONS
from quantplug.scheme import is_code_dtype

_MAX_BUFFER_BYTES = 1 << 30  # This bounds each mask or table that a model computes from its config alone.


def raise_first_fault(faults: Iterator[str]) -> None:
    """Raise the first of the faults as a CheckpointError, if there is any."""
    if fault := next(faults, None):
        raise CheckpointError(fault)


def find_faults(
    empty_model: Any, checkpoint: Checkpoint, fmt: formats.Format | None, layer_infos: Mapping[str, LayerInfo]
) -> Iterator[str]:
    """Yield a message for each tensor that is missing, misshapen or stray. `layer_infos` has the quantized ones."""
    naming = Naming(empty_model)
    layers = {}
    if fmt:
        layers = naming.locate_quantized(checkpoint, fmt)
        for name, layer in layers.items():
            module = empty_model.get_submodule(name)
            try:
                with with_layer_name(layer.name):
                    check_shapes(module, layer.matrix_shapes(checkpoint, fmt, layer_infos))
                    read_biases(module, name, layer, checkpoint, naming, on_meta_device=True)
            except CheckpointError as error:
                yield str(error)
    dense = {key: checkpoint.entries[key].on_meta_device() for key in dense_keys(checkpoint, fmt, layers)}
    yield from find_dense_faults(empty_model, naming, dense, layers)
    yield from find_stray_tensors(empty_model, naming, checkpoint, fmt, layers)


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
    """Return the keys that transformers is to load: all but the quantized `layers`' weights and experts' biases."""
    quantized_keys = set()
    for layer in layers.values():
        quantized_keys.update(layer.keys(checkpoint, fmt))
        if layer.experts:
            quantized_keys.update(layer.bias_keys(checkpoint).values())
    return [key for key in checkpoint.entries if key not in quantized_keys]


def read_biases(
    module: Any, name: str, layer: StoredLayer, checkpoint: Checkpoint, naming: Naming, on_meta_device: bool = False
) -> dict[str, Tensor]:
    """Return the stored biases of the quantized module `name`, by the names of its parameters.

    Refuse one that is missing or misshapen, and one that the module lacks unless it is zero, as AutoGPTQ's are.
    """

    def read(key: str) -> Tensor:
        is_present = key in checkpoint.entries
        return checkpoint.entries[key].on_meta_device() if on_meta_device and is_present else checkpoint.read(key)

    expected = biases_of(module)
    if not expected.keys() & {"bias", *EXPERT_BIASES}:
        for key in layer.bias_keys(checkpoint).values():
            if checkpoint.read(key).float().any():
                raise CheckpointError(f"{key} is not zero, but the model's config gives this layer no bias")
        return {}
    if layer.experts:
        rows = layer.read_biases(checkpoint, read)
        if [len(bias) for bias in rows] != [len(matrix) for matrix in matrices_of(module)]:
            raise CheckpointError("the experts' biases do not have one value for each row of their weights")
        return dict(zip(EXPERT_BIASES, join_fused(module, rows), strict=True))
    own_key = layer.bias_keys(checkpoint).get(layer.name)
    bias = read(own_key or naming.source_keys(checkpoint.entries).get(f"{name}.bias", f"{layer.name}.bias"))
    if bias.shape != expected["bias"].shape:
        raise CheckpointError(f"its bias has shape {list(bias.shape)}, not {list(expected['bias'].shape)}")
    return {"bias": bias}


def find_stray_tensors(
    empty_model: Any,
    naming: Naming,
    checkpoint: Checkpoint,
    fmt: formats.Format | None,
    layers: Mapping[str, StoredLayer],
) -> Iterator[str]:
    """Yield a message for each tensor outside the quantized `layers` that would be dropped, or taken for dense.

    Only a tensor that is known to be unneeded may be dropped.
    """
    state = dict(empty_model.named_parameters(remove_duplicate=False))
    state |= dict(empty_model.named_buffers(remove_duplicate=False))
    biases = {key for layer in layers.values() for key in layer.bias_keys(checkpoint).values()}
    unneeded = UnneededTensors(empty_model, fmt)
    for key in dense_keys(checkpoint, fmt, layers):
        name = naming.parameter_name(key)
        module, _, leaf = name.rpartition(".")
        dtype = checkpoint.entries[key].dtype
        if isinstance(state.get(name), Parameter) and is_code_dtype(dtype) and not is_code_dtype(state[name].dtype):
            yield f"{key} is {dtype}, but belongs to no quantized layer, so its codes would be taken for numbers"
        elif module in layers and leaf in ("weight", *PROJECTIONS):
            yield f"{key} holds {name} a second time, beside its quantized tensors; delete one of the two"
        elif name not in state and key not in biases and not unneeded.includes(key, name):
            yield (
                f"{key} has no place in the {type(empty_model).__name__} of this config. "
                "Unless the model needs it, delete it"
            )
