"""What a checkpoint holds, and what is wrong with it, from its configs and headers alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfFileSystem

from quantplug import formats, kernels
from quantplug.errors import CheckpointError, blaming
from quantplug.formats.base import Outline
from quantplug.formats.checkpoint import Checkpoint
from quantplug.formats.fbgemm import FUSED_TENSORS, FUSED_WEIGHTS
from quantplug.formats.files import INDEX_FILE, read_json, shard_paths, without_second_copies
from quantplug.formats.gptq import EMBEDDING
from quantplug.hf.modules import check_shapes
from quantplug.hf.naming import Naming
from quantplug.hf.source import local_folder, read_configs, read_raw_configs, skeleton_of
from quantplug.hf.stored import NONE_QUANTIZED, StoredLayer, check_dense, stored_layers
from quantplug.quantizer import random_weight
from quantplug.weight import FLOAT_DTYPES

_SAMPLE_ROWS = 64  # no kernel asks for a larger multiple


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    scheme: str
    bytes: int
    kernel: str | None = None


@dataclass
class Audit:
    format: str | None = None
    layout: str | None = None
    dtype: str | None = None
    bytes: int = 0
    layers: list[LayerReport] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def collecting(self, layer: str | None = None) -> Iterator[None]:
        try:
            with blaming(layer):
                yield
        except CheckpointError as error:
            self.faults += [] if str(error) in self.faults else [str(error)]


def audit(model: str | Path, device: torch.device, dtype: torch.dtype | None = None) -> Audit:
    kernels.requested_kernel()
    folder, report = local_folder(model, ["*.json"]), Audit()
    stated = read_json(folder / "config.json")
    stated_dtype = getattr(torch, str(stated.get("dtype") or stated.get("torch_dtype")), None)
    dtype = dtype or (stated_dtype if stated_dtype in FLOAT_DTYPES else torch.float32)
    checkpoint = _read_headers(model, folder, report)
    report.dtype, report.bytes = str(dtype).removeprefix("torch."), sum(e.nbytes for e in checkpoint.entries.values())

    outlines: dict[str, Outline] = {}
    with report.collecting():
        stored_config = read_raw_configs(folder)[1]
        stored_as = None if stored_config is None else formats.format_of(stored_config)
        report.format, report.layout = (
            (formats.name_of(stored_as), stored_as.config.layout) if stored_as else ("dense", None)
        )
        layers = stored_layers(checkpoint, stored_as) if stored_as else []
        if stored_as is None:
            check_dense(checkpoint)
        elif not layers and not report.faults:
            report.notes.append(NONE_QUANTIZED)
        for layer in layers:
            with report.collecting(layer.name):
                outlines |= _report_layer(report, checkpoint, stored_as, layer, device, dtype)
    for key, entry in checkpoint.entries.items():
        name, _, leaf = key.rpartition(".")
        if len(entry.shape) > 1 and entry.dtype in FLOAT_DTYPES and leaf in ("weight", *FUSED_WEIGHTS):
            name = name if leaf == "weight" else key
            report.layers.append(LayerReport(name, entry.shape, str(entry.dtype).removeprefix("torch."), entry.nbytes))
    if not report.faults:  # or each would be reported again, as tensors that the model misses
        _compare_with_model(report, folder, checkpoint, outlines)
    return report


def _read_headers(model: str | Path, folder: Path, report: Audit) -> Checkpoint:
    checkpoint, shards = Checkpoint(), []
    with report.collecting():
        shards = shard_paths(folder)
        if not Path(model).is_dir():  # on the hub, by ranges
            hub = HfFileSystem()
            checkpoint = Checkpoint(opener=lambda shard: hub.open(shard.as_posix(), block_size=1 << 18))
            listed = (folder / INDEX_FILE).exists()
            names = [f"{model}/{shard.name}" for shard in shards] if listed else hub.glob(f"{model}/*.safetensors")
            shards = without_second_copies(map(Path, names))
        if not shards:
            raise CheckpointError(f"{model} holds no safetensors file")
    for shard in shards:
        with report.collecting():
            checkpoint.add(shard)
    return checkpoint


def _report_layer(
    report: Audit, checkpoint: Checkpoint, stored_as: Any, layer: StoredLayer, device: torch.device, dtype: torch.dtype
) -> dict[str, Outline]:
    keys = (
        checkpoint.leaves(layer.name, FUSED_TENSORS) if layer.fused else checkpoint.packed_leaves(layer.name, stored_as)
    )
    tensors = {
        leaf: checkpoint.read(key) if leaf in stored_as.header_names else checkpoint.entries[key].outline()
        for leaf, key in keys.items()
    }
    if layer.fused:
        weights = layer.unfuse(stored_as, tensors)
        outlines = [Outline(weight.scheme, weight.shape) for weight in weights]
    else:
        outlines = [stored_as.outline(tensors, layer.name)]
    size = sum(tensor.nbytes for tensor in tensors.values()) // len(outlines)
    for piece, outline in zip(layer.pieces, outlines, strict=True):
        kernel = _kernel_for(outline, device, dtype, bool(EMBEDDING.search(piece)), ".experts." in piece)
        scheme = f"{outline.scheme}{', act-order' * outline.act_order}{', down the columns' * outline.down_columns}"
        report.layers.append(LayerReport(piece, outline.shape, scheme, size, kernel))
    return dict(zip(layer.pieces, outlines, strict=True))


@cache
def _kernel_for(outline: Outline, device: torch.device, dtype: torch.dtype, for_lookups: bool, stacked: bool) -> str:
    """Asks the kernels about a few random rows of that kind."""
    rows, columns = _SAMPLE_ROWS + outline.shape[0] % _SAMPLE_ROWS, outline.shape[1]
    scheme = replace(outline.scheme, group_size=1) if outline.down_columns else outline.scheme
    sample = random_weight(scheme, rows, columns, dtype, device)
    if outline.act_order:
        sample = replace(sample, column_group=sample.column_groups()[torch.randperm(columns, device=device)])
    return kernels.likely_kernel(sample, dtype, for_lookups=for_lookups, stacked=stacked)


def _compare_with_model(report: Audit, folder: Path, checkpoint: Checkpoint, outlines: dict[str, Outline]) -> None:
    try:
        skeleton = skeleton_of(read_configs(folder)[0])
    except CheckpointError as error:
        report.notes.append(f"The tensors were not compared with a model: {error}")
        return
    naming, wanted, packed = Naming(skeleton), dict(skeleton.named_parameters()), []
    for name, layer in naming.locate(checkpoint.entries).items():
        if outlines.keys() & layer.pieces:
            with report.collecting(layer.name):
                if absent := [piece for piece in layer.pieces if piece not in outlines]:
                    raise CheckpointError(f"{absent[0]} is missing")
                check_shapes(skeleton.get_submodule(name), [outlines[piece].shape for piece in layer.pieces])
            packed.append(name)
            for leaf in ("weight", *FUSED_WEIGHTS):
                wanted.pop(f"{name}.{leaf}", None)
    for key, entry in checkpoint.entries.items():
        parameter, is_reshaped = naming.parameter(key)
        expected = wanted.get(parameter)
        if expected is not None and not is_reshaped and expected.shape != entry.shape:
            report.faults.append(f"{key} is {list(entry.shape)}, but the model's config has {list(expected.shape)}")
    report.faults += [f"{name} is missing" for name in naming.missing(checkpoint.entries, packed)]
