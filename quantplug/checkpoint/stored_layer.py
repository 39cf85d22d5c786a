"""One module as a checkpoint holds it: a matrix, or a layer's experts. In vLLM, the engine reads the tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from quantplug import formats
from quantplug.checkpoint.index import keys_by_module, quantized_modules
from quantplug.checkpoint.reader import Checkpoint
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.formats.experts import StackedExperts, is_gpt_oss_stack, is_stack, shape_of, take_half
from quantplug.module_names import (
    EMBEDDING,
    EXPERT_BIASES,
    EXPERT_PROJECTIONS,
    FUSED_WEIGHTS,
    GATE,
    GATE_UP,
    HEAD,
    PROJECTIONS,
    UP,
    experts_module,
    unfused_projections,
)
from quantplug.weight import QuantWeight, by_projection, concat_rows

NONE_QUANTIZED = "The config has a quantization_config, but no layer in the files is quantized."


@dataclass(frozen=True)
class StoredLayer:
    """The name and the structure of one module in a checkpoint. With no experts, it is a single matrix."""

    name: str
    experts: int = 0
    projections: tuple[str, ...] = EXPERT_PROJECTIONS[0]  # of an expert that is a module. One may hold gate and up
    fused: bool = False  # all experts share two tensors, with gate and up in one
    has_biases: bool = False  # the experts have biases
    # For quantized experts that share tensors, the keys of each stack by their names in it.
    stacks: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # What `StackedExperts` needs to know of the model's class.
    interleaved: bool = False
    class_transposes: bool = False

    @property
    def matrix_names(self) -> list[str]:
        """Return a module name for each matrix: every gate, if there is one, then every up, then every down."""
        return self._names_for(unfused_projections(self.projections))

    @property
    def module_names(self) -> list[str]:
        """Return the names of the checkpoint's modules that hold the layer."""
        return list(self.stacks) or self._names_for(self.projections)

    def keys(self, checkpoint: Checkpoint, fmt: formats.Format | None) -> list[str]:
        """Return the keys of the layer's tensors, except its biases. With no format, the layer is dense."""
        if self.stacks:
            return [key for keys in self.stacks.values() for name, key in keys.items() if name != "bias"]
        if self.fused:
            return list(checkpoint.keys_of(self.name, FUSED_WEIGHTS).values())
        leaves = ["weight"]  # also with a format, since some experts may be dense
        if fmt:
            leaves += [tensor.name for tensor in fmt.stored_tensors()]
            leaves += fmt.unused_names
        return [key for name in self.module_names for key in checkpoint.keys_of(name, leaves).values()]

    def bias_keys(self, checkpoint: Checkpoint) -> dict[str, str]:
        """Return the key of each bias that the checkpoint has for the layer, by the name of its module."""
        if self.stacks:
            return {module: keys["bias"] for module, keys in self.stacks.items() if "bias" in keys}
        return {module: f"{module}.bias" for module in self.module_names if f"{module}.bias" in checkpoint.entries}

    def decode(
        self, checkpoint: Checkpoint, fmt: formats.Format | None, device: torch.device | str
    ) -> Sequence[QuantWeight | Tensor]:
        """Read and decode each matrix, in the order of `matrix_names`. One that was left dense is a plain tensor."""
        if self.stacks and fmt:
            experts = self._stacked(fmt, lambda _, key: checkpoint.read(key))
            places = product(experts.projections, range(experts.count))
            return [experts.decode(expert, projection, device) for projection, expert in places]
        weights: list[QuantWeight | Tensor] = []
        for name in self.module_names:
            with with_layer_name(name):
                if fmt is None or _is_dense(checkpoint, fmt, name):
                    weights.append(checkpoint.read(f"{name}.weight").to(device))
                else:
                    keys = checkpoint.packed_keys_of(name, fmt)
                    tensors = {leaf: checkpoint.read(key).to(device) for leaf, key in keys.items()}
                    weights.append(fmt.decode(tensors, name))
        return self._unfused(weights)

    def read_biases(self, checkpoint: Checkpoint, read: Callable[[str], Tensor]) -> list[Tensor]:
        """Return the bias of each of the experts' matrices, in the order of `matrix_names`. Refuse a missing one."""
        keys = self.bias_keys(checkpoint)
        biases = []
        for module in self.module_names:
            if module not in keys:
                raise CheckpointError(f"the bias of {module} is missing")
            bias = read(keys[module])
            if bias.shape[:-1] != ((self.experts,) if self.stacks else ()) or not bias.dim():
                raise CheckpointError(f"{keys[module]} is {list(bias.shape)}, which is not one row for each expert")
            biases += list(bias) if self.stacks else [bias]
        return [bias for bias in self._unfused(biases) if isinstance(bias, Tensor)]

    def read_outlines(self, checkpoint: Checkpoint, fmt: formats.Format) -> dict[str, LayerInfo]:
        """Return each quantized matrix's scheme and shape by name, for a layer that `stored_layers` gave.

        This reads only the headers, and the tiny tensors of `Format.header_names`.
        """
        if self.stacks:
            outlines = zip(self.matrix_names, self._stack_outlines(checkpoint, fmt), strict=True)
            return {name: outline for name, outline in outlines if isinstance(outline, LayerInfo)}
        keys = checkpoint.packed_keys_of(self.name, fmt)
        tensors = {leaf: _read_header(checkpoint, fmt, leaf, key) for leaf, key in keys.items()}
        with with_layer_name(self.name):
            return {self.name: fmt.layer_info(tensors, self.name)}

    def matrix_shapes(
        self, checkpoint: Checkpoint, fmt: formats.Format, layer_infos: Mapping[str, LayerInfo]
    ) -> list[tuple[int, ...]]:
        """Return the shape of each matrix, and refuse a missing one. `layer_infos` describes the quantized modules."""
        if self.stacks:
            return list(map(shape_of, self._stack_outlines(checkpoint, fmt)))
        shapes: list[tuple[int, ...]] = []
        for name in self.module_names:
            if name in layer_infos:
                shapes.append(layer_infos[name].shape)
            elif f"{name}.weight" in checkpoint.entries:
                shapes.append(checkpoint.entries[f"{name}.weight"].shape)
            else:
                raise CheckpointError(f"{name} is missing")
        return [tuple(matrix.shape) for matrix in self._unfused([torch.empty(each, device="meta") for each in shapes])]

    def encode(
        self, fmt: formats.Format, weights: Sequence[QuantWeight | Tensor], biases: Sequence[Tensor] = ()
    ) -> dict[str, Tensor]:
        """Return the layer's tensors in this format, by full key. Experts may have `biases`, one for each matrix.

        If the format cannot fuse experts, or some of them are dense, each of their matrices becomes a layer.
        """
        quantized = [weight for weight in weights if isinstance(weight, QuantWeight)]
        if (
            self.fused
            and fmt.fuses_experts
            and fmt.has_expert_biases == bool(biases)
            and len(quantized) == len(weights)
        ):
            gate, up, down = by_projection(quantized)
            with with_layer_name(self.name):
                fused = fmt.encode_experts(map(concat_rows, zip(gate, up, strict=True)), down)
            return {
                f"{experts_module(self.name)}.{leaf}": tensor for leaf, tensor in (fused | _alternate(biases)).items()
            }
        tensors = self._bias_tensors(biases)
        for name, weight in zip(self.matrix_names, weights, strict=True):
            with with_layer_name(name):
                encoded = {"weight": weight} if isinstance(weight, Tensor) else fmt.encode(fmt.as_stored(weight, name))
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in encoded.items()}
        return tensors

    def dense_tensors(self, matrices: Sequence[Tensor], biases: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return the tensors of the layer left dense, by full key. Each matrix of an expert becomes a layer."""
        weights = {f"{name}.weight": matrix for name, matrix in zip(self.matrix_names, matrices, strict=True)}
        return weights | self._bias_tensors(biases)

    def outlines(self, format: str, weights: Sequence[QuantWeight | Tensor]) -> dict[str, QuantWeight]:
        """Return the quantized weights as `formats.describe` needs them, by matrix name.

        Raise CheckpointError if the format cannot hold the layer.
        """
        cls = formats.named(format)
        if cls.has_expert_biases and not self.has_biases:
            raise CheckpointError(f"{self.name}: a {format} file cannot hold anything but fused experts with biases")
        outlines = {}
        for name, weight in zip(self.matrix_names, weights, strict=True):
            if isinstance(weight, QuantWeight):
                with with_layer_name(name):
                    outlines[name] = cls.as_stored(weight, name)
        return outlines

    def _bias_tensors(self, biases: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return a copy of each expert's bias by its key. safetensors refuses views of one tensor."""
        return {f"{name}.bias": bias.clone() for name, bias in zip(self.matrix_names, biases, strict=False)}

    def _names_for(self, projections: Sequence[str]) -> list[str]:
        if not self.experts:
            return [self.name]
        parent = experts_module(self.name) if self.stacks else self.name
        return [f"{parent}.{expert}.{leaf}" for leaf in projections for expert in range(self.experts)]

    def _unfused(self, matrices: Sequence[QuantWeight | Tensor]) -> Sequence[QuantWeight | Tensor]:
        """Return the matrices or the biases of `module_names` as those of `matrix_names`."""
        if PROJECTIONS[self.projections[0]] != GATE_UP:
            return matrices
        with with_layer_name(self.module_names[0]):
            pairs = product((GATE, UP), matrices[: self.experts])
            halves = [take_half(matrix, projection, self.interleaved) for projection, matrix in pairs]
        return [*halves, *matrices[self.experts :]]

    def _stacked(self, fmt: formats.Format, read: Callable[[str, str], Tensor]) -> StackedExperts:
        """Return the layer's stacks. `read` takes a tensor's name in its stack, and its key."""
        names = {"weight", *(tensor.name for tensor in fmt.stored_tensors())}
        stacks = {
            module: {name: read(name, key) for name, key in keys.items() if name in names}
            for module, keys in self.stacks.items()
        }
        return StackedExperts(fmt, stacks, self.interleaved, self.class_transposes)

    def _stack_outlines(self, checkpoint: Checkpoint, fmt: formats.Format) -> list[LayerInfo | tuple[int, ...]]:
        """Return the outline of each matrix in the layer's stacks, in the order of `matrix_names`."""
        experts = self._stacked(fmt, lambda name, key: _read_header(checkpoint, fmt, name, key))
        return [experts.outline(projection) for projection in experts.projections for _ in range(experts.count)]


def outline_of(weight: QuantWeight | Tensor) -> QuantWeight | Tensor:
    """Return a weight with all tensors but its group indices on the meta device, so that it takes almost no memory."""
    if isinstance(weight, Tensor):
        return weight.to("meta")
    on_meta = {field: tensor.to("meta") for field, tensor in weight.tensors().items() if not field.endswith("_group")}
    return replace(weight, **on_meta)  # type: ignore[arg-type]


def _alternate(biases: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the biases of gated experts as gpt-oss's two stacks, in which the rows of gate and up alternate."""
    if not biases:
        return {}
    gate, up, down = (torch.stack(list(projection)) for projection in by_projection(biases))
    return dict(zip(EXPERT_BIASES, (torch.stack([gate, up], 2).flatten(1), down), strict=True))


def stored_layers(checkpoint: Checkpoint, fmt: formats.Format) -> list[StoredLayer]:
    """Return the checkpoint's quantized layers.

    The model is not known here, so each matrix of an expert that is a module counts as a separate layer.
    """
    modules = keys_by_module(checkpoint.entries, fmt)
    layers = {}
    for module in quantized_modules(checkpoint.dtypes, fmt):
        parent = module.rpartition(".")[0]
        if not is_stack(module, (len(checkpoint.entries[key].shape) for key in modules[module].values())):
            layers[module] = StoredLayer(module)
        elif parent not in layers or not layers[parent].stacks:
            layers[parent] = _stacked_layer(checkpoint, fmt, parent, modules)
    return list(layers.values())


def _stacked_layer(
    checkpoint: Checkpoint, fmt: formats.Format, layer: str, modules: Mapping[str, Mapping[str, str]]
) -> StoredLayer:
    """Return the layer whose experts are in the stacks under this name, whether each is quantized or dense."""
    order = (GATE_UP, *EXPERT_PROJECTIONS[0])
    names = sorted(PROJECTIONS, key=lambda name: order.index(PROJECTIONS[name]))
    present = {name: modules.get(f"{layer}.{name}", {}) for name in names}
    present = {name: keys for name, keys in present.items() if "weight" in keys or fmt.has_marker(keys)}
    entries = [checkpoint.entries[key] for keys in present.values() for key in keys.values()]
    largest = max(entries, key=lambda entry: entry.nbytes)
    has_biases = any("bias" in keys for keys in present.values())
    return StoredLayer(
        layer,
        experts=largest.shape[0] if largest.nbytes and largest.shape else 0,
        projections=tuple(name if name in EXPERT_PROJECTIONS[1] else PROJECTIONS[name] for name in present),
        fused=any(PROJECTIONS[name] == GATE_UP for name in present),
        has_biases=has_biases,
        stacks={f"{layer}.{name}": keys for name, keys in present.items()},
        # Until a class tells. Only gpt-oss has stacks with biases.
        interleaved=has_biases or any(is_gpt_oss_stack(fmt, keys) for keys in present.values()),
    )


def dense_modules(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Return the dense layers and fused experts that a reader could take for quantized, unless a config lists them."""
    leaves = ".weight", f".{FUSED_WEIGHTS[0]}"
    modules = (key.rpartition(".")[0] for key, shape in shapes.items() if key.endswith(leaves) and len(shape) > 1)
    return [name for name in modules if not (EMBEDDING.search(name) or HEAD.search(name))]


def _read_header(checkpoint: Checkpoint, fmt: formats.Format, name: str, key: str) -> Tensor:
    """Read one of the tiny tensors of `Format.header_names`. Return any other on the meta device."""
    return checkpoint.read(key) if name in fmt.header_names else checkpoint.entries[key].on_meta_device()


def _is_dense(checkpoint: Checkpoint, fmt: formats.Format, module: str) -> bool:
    """Return whether the module has an unquantized `weight`, and no tensor that marks it as quantized."""
    entry = checkpoint.entries.get(f"{module}.weight")
    has_marker = fmt.has_marker(checkpoint.entries, f"{module}.")
    return entry is not None and fmt.is_dense("weight", entry.dtype) and not has_marker
