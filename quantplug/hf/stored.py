"""One module of a model, as a checkpoint holds it: one matrix, or three for each expert."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantplug import formats
from quantplug.errors import CheckpointError, blaming
from quantplug.formats.checkpoint import Checkpoint
from quantplug.formats.fbgemm import FUSED_TENSORS, FUSED_WEIGHTS, FbgemmFp8Format
from quantplug.formats.gptq import EMBEDDING
from quantplug.stacks import halves, projections
from quantplug.weight import FP8, QuantWeight, concat_rows

EXPERT_LEAVES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")

NONE_QUANTIZED = "The config has a quantization_config, but no layer in the files is quantized."

_HEAD = re.compile(r"(^|\.)lm_head$")


@dataclass(frozen=True)
class StoredLayer:
    name: str
    experts: int = 0
    leaves: tuple[str, ...] = EXPERT_LEAVES[0]
    fused: bool = False  # all experts share two tensors

    @property
    def pieces(self) -> list[str]:
        """A module name for each matrix: every gate, then every up, then every down projection."""
        return [f"{self.name}.{e}.{leaf}" for leaf in self.leaves for e in range(self.experts)] or [self.name]

    def keys(self, checkpoint: Checkpoint, stored_as: formats.Format | None) -> list[str]:
        """Of its tensors, biases aside. With no format, those of a dense layer."""
        if self.fused:
            return list(checkpoint.leaves(self.name, FUSED_TENSORS).values())
        names = [tensor.name for tensor in stored_as.stored_tensors()] if stored_as else ["weight"]
        return [key for piece in self.pieces for key in checkpoint.leaves(piece, names).values()]

    def decode(
        self, checkpoint: Checkpoint, stored_as: formats.Format, device: torch.device | str
    ) -> list[QuantWeight]:
        def read(keys: Mapping[str, str]) -> dict[str, Tensor]:
            return {leaf: checkpoint.read(key).to(device) for leaf, key in keys.items()}

        if self.fused:
            with blaming(self.name):
                return self.unfuse(stored_as, read(checkpoint.leaves(self.name, FUSED_TENSORS)))
        weights = []
        for piece in self.pieces:
            with blaming(piece):
                weights.append(stored_as.decode(read(checkpoint.packed_leaves(piece, stored_as)), piece))
        return weights

    @staticmethod
    def unfuse(stored_as: formats.Format, tensors: Mapping[str, Tensor]) -> list[QuantWeight]:
        gate_up, down = stored_as.decode_experts(tensors).values()
        return [half for projection in zip(*map(halves, gate_up), strict=True) for half in projection] + down

    def encode(self, stored_as: formats.Format, weights: Sequence[QuantWeight]) -> dict[str, Tensor]:
        """Only FP8 files fuse experts."""
        if self.fused and isinstance(stored_as, FbgemmFp8Format):
            gate, up, down = projections(weights)
            with blaming(self.name):
                fused = stored_as.encode_experts(map(concat_rows, zip(gate, up, strict=True)), down)
            return {f"{self.name}.{leaf}": tensor for leaf, tensor in fused.items()}
        tensors: dict[str, Tensor] = {}
        for piece, weight in zip(self.pieces, weights, strict=True):
            with blaming(piece):
                encoded = stored_as.encode(stored_as.as_stored(weight, piece))
            tensors |= {f"{piece}.{leaf}": tensor for leaf, tensor in encoded.items()}
        return tensors

    def outlines(self, format: str, weights: Sequence[QuantWeight]) -> dict[str, QuantWeight]:
        """What `formats.describe` needs of the weights, which takes no memory to speak of."""
        outlines = {}
        for piece, weight in zip(self.pieces, weights, strict=True):
            with blaming(piece):
                stored = formats.named(format).as_stored(weight, piece)
            bulk = {name: t.to("meta") for name, t in stored.tensors().items() if not name.endswith("_group")}
            outlines[piece] = replace(stored, **bulk)  # type: ignore[arg-type]
        return outlines


def stored_layers(checkpoint: Checkpoint, stored_as: formats.Format) -> list[StoredLayer]:
    """The quantized ones, with no knowledge of the model: an expert that is not fused counts as layers of its own."""
    for key, entry in checkpoint.entries.items():
        if entry.dtype == FP8 and not (isinstance(stored_as, FbgemmFp8Format) and f"{key}_scale" in checkpoint.entries):
            raise CheckpointError(f"{key} is FP8, but {key}_scale is missing, or the config is not FBGEMM's")
    suffix = f".{FUSED_TENSORS[-1]}"
    fused = [
        StoredLayer(key.removesuffix(suffix), entry.shape[0], fused=True)
        for key, entry in checkpoint.entries.items()
        if key.endswith(suffix) and entry.shape
    ]
    return [*map(StoredLayer, checkpoint.quantized_modules(stored_as)), *fused]


def check_dense(checkpoint: Checkpoint) -> None:
    """For a checkpoint whose config says that it is."""
    markers = tuple(f".{kind.marker_name}" for kind in formats.FORMATS.values())
    for key, entry in checkpoint.entries.items():
        if entry.dtype == FP8 or (key.endswith(markers) and not entry.dtype.is_floating_point):
            kind = "FP8" if entry.dtype == FP8 else "quantized"
            raise CheckpointError(f"{key} is {kind}, but config.json has no quantization_config")
        if key.endswith(".codes") and f"{key.removesuffix('.codes')}.scheme" in checkpoint.entries:
            raise CheckpointError(f"{key} is from a state dict, which is no checkpoint; save the model with save_model")


def dense_modules(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """The layers and fused experts that a reader could take for quantized unless the config says otherwise."""
    leaves = ".weight", f".{FUSED_WEIGHTS[0]}"
    modules = (key.rpartition(".")[0] for key, shape in shapes.items() if key.endswith(leaves) and shape[1:])
    return [name for name in modules if not (EMBEDDING.search(name) or _HEAD.search(name))]
