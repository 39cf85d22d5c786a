"""One module as a checkpoint holds it: a matrix, or three for each expert. In vLLM, the engine reads the tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantplug import formats
from quantplug.checkpoint.index import quantized_modules
from quantplug.checkpoint.reader import Checkpoint
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.module_names import EMBEDDING, EXPERT_BIASES, EXPERT_PROJECTIONS, FUSED_WEIGHTS, HEAD
from quantplug.scheme import FP8
from quantplug.weight import QuantWeight, by_projection, concat_rows, split_gate_up

NONE_QUANTIZED = "The config has a quantization_config, but no layer in the files is quantized."


@dataclass(frozen=True)
class StoredLayer:
    """The name and the structure of one module in a checkpoint. With no experts, it is a single matrix."""

    name: str
    experts: int = 0
    projections: tuple[str, ...] = EXPERT_PROJECTIONS[0]
    fused: bool = False  # all experts share two tensors
    has_biases: bool = False  # the fused experts have biases

    @property
    def matrix_names(self) -> list[str]:
        """Return a module name for each matrix: every gate, then every up, then every down projection."""
        if not self.experts:
            return [self.name]
        return [f"{self.name}.{expert}.{leaf}" for leaf in self.projections for expert in range(self.experts)]

    def keys(self, checkpoint: Checkpoint, fmt: formats.Format | None) -> list[str]:
        """Return the keys of the layer's tensors, except its biases. With no format, the layer is dense."""
        if self.fused:
            return list(checkpoint.keys_of(self.name, fmt.fused_names if fmt else FUSED_WEIGHTS).values())
        leaves = ["weight"]  # also with a format, since some experts may be dense
        if fmt:
            leaves += [tensor.name for tensor in fmt.stored_tensors()]
            leaves += fmt.unused_names
        return [key for name in self.matrix_names for key in checkpoint.keys_of(name, leaves).values()]

    def decode(
        self, checkpoint: Checkpoint, fmt: formats.Format, device: torch.device | str
    ) -> Sequence[QuantWeight | Tensor]:
        """Read and decode each matrix, in the order of `matrix_names`. One that was left dense is a plain tensor."""

        def read(keys: Mapping[str, str]) -> dict[str, Tensor]:
            return {leaf: checkpoint.read(key).to(device) for leaf, key in keys.items()}

        if self.fused:
            with with_layer_name(self.name):
                return self.unfuse(fmt, read(checkpoint.keys_of(self.name, fmt.fused_names)))
        weights: list[QuantWeight | Tensor] = []
        for name in self.matrix_names:
            with with_layer_name(name):
                if _is_dense(checkpoint, fmt, name):
                    weights.append(checkpoint.read(f"{name}.weight").to(device))
                else:
                    weights.append(fmt.decode(read(checkpoint.packed_keys_of(name, fmt)), name))
        return weights

    def read_outlines(self, checkpoint: Checkpoint, fmt: formats.Format) -> dict[str, LayerInfo]:
        """Return each matrix's scheme and shape by name, for a layer that `stored_layers` gave.

        This reads only the headers, and the tiny tensors of `Format.header_names`.
        """
        if self.fused:
            keys = checkpoint.keys_of(self.name, fmt.fused_names)
        else:
            keys = checkpoint.packed_keys_of(self.name, fmt)
        tensors = {
            leaf: checkpoint.read(key) if leaf in fmt.header_names else checkpoint.entries[key].on_meta_device()
            for leaf, key in keys.items()
        }
        with with_layer_name(self.name):
            if not self.fused:
                return {self.name: fmt.layer_info(tensors, self.name)}
            infos = [LayerInfo(weight.scheme, weight.shape) for weight in self.unfuse(fmt, tensors)]
        return dict(zip(self.matrix_names, infos, strict=True))

    @staticmethod
    def unfuse(fmt: formats.Format, tensors: Mapping[str, Tensor]) -> list[QuantWeight]:
        """Decode the tensors of fused experts into every gate, then every up, then every down projection."""
        gate_up, down = fmt.decode_experts(tensors).values()
        halves = [split_gate_up(weight) for weight in gate_up]
        return [gate for gate, _ in halves] + [up for _, up in halves] + down

    def encode(self, fmt: formats.Format, weights: Sequence[QuantWeight | Tensor]) -> dict[str, Tensor]:
        """Return the layer's tensors in this format, by full key.

        If the format cannot fuse experts, or some of them are dense, each expert becomes three layers.
        """
        quantized = [weight for weight in weights if isinstance(weight, QuantWeight)]
        if self.fused and fmt.fused_names and len(quantized) == len(weights):
            gate, up, down = by_projection(quantized)
            with with_layer_name(self.name):
                fused = fmt.encode_experts(map(concat_rows, zip(gate, up, strict=True)), down)
            return {f"{self.name}.{leaf}": tensor for leaf, tensor in fused.items()}
        tensors: dict[str, Tensor] = {}
        for name, weight in zip(self.matrix_names, weights, strict=True):
            with with_layer_name(name):
                encoded = {"weight": weight} if isinstance(weight, Tensor) else fmt.encode(fmt.as_stored(weight, name))
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in encoded.items()}
        return tensors

    def outlines(self, format: str, weights: Sequence[QuantWeight | Tensor]) -> dict[str, QuantWeight]:
        """Return the quantized weights as `formats.describe` needs them, by matrix name.

        All tensors but the group indices are on the meta device, so the result takes almost no memory. Raise
        CheckpointError if the format cannot hold the layer.
        """
        if self.has_biases != formats.named(format).has_expert_biases:
            kind = "experts with biases" if self.has_biases else "anything but fused experts with biases"
            raise CheckpointError(f"{self.name}: a {format} file cannot hold {kind}")
        outlines = {}
        for name, weight in zip(self.matrix_names, weights, strict=True):
            if isinstance(weight, Tensor):
                continue
            with with_layer_name(name):
                stored = formats.named(format).as_stored(weight, name)
            on_meta = {field: t.to("meta") for field, t in stored.tensors().items() if not field.endswith("_group")}
            outlines[name] = replace(stored, **on_meta)  # type: ignore[arg-type]
        return outlines


def stored_layers(checkpoint: Checkpoint, fmt: formats.Format) -> list[StoredLayer]:
    """Return the checkpoint's quantized layers.

    The model is not known here, so each matrix of an expert that is not fused counts as a separate layer. Refuse an FP8
    tensor that belongs to no such layer.
    """
    quantized = quantized_modules(checkpoint.dtypes, fmt)
    for key, entry in checkpoint.entries.items():
        if entry.dtype == FP8 and key.rpartition(".")[0] not in quantized:  # transformers would drop its scale
            raise CheckpointError(f"{key} is FP8, but no layer of a {fmt.name} file; is the config another model's?")
    layers = []
    for module, is_fused in quantized.items():
        shape = checkpoint.entries[f"{module}.{fmt.fused_names[-1]}"].shape if is_fused else ()
        experts = shape[0] if shape else 0
        has_biases = f"{module}.{EXPERT_BIASES[0]}" in checkpoint.entries
        layers.append(StoredLayer(module, experts, fused=is_fused, has_biases=has_biases))
    return layers


def dense_modules(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """Return the dense layers and fused experts that a reader could take for quantized, unless a config lists them."""
    leaves = ".weight", f".{FUSED_WEIGHTS[0]}"
    modules = (key.rpartition(".")[0] for key, shape in shapes.items() if key.endswith(leaves) and len(shape) > 1)
    return [name for name in modules if not (EMBEDDING.search(name) or HEAD.search(name))]


def _is_dense(checkpoint: Checkpoint, fmt: formats.Format, module: str) -> bool:
    """Return whether the module has an unquantized `weight`, and no tensor that marks it as quantized."""
    entry = checkpoint.entries.get(f"{module}.weight")
    has_marker = fmt.has_marker(checkpoint.entries, f"{module}.")
    return entry is not None and fmt.is_dense("weight", entry.dtype) and not has_marker
