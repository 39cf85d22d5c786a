"""What a checkpoint holds, and what is wrong with it, from its configs and headers alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from quantplug import formats, kernels
from quantplug.checkpoint.config import read_configs, read_json
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import Checkpoint, HubCheckpoint, local_folder, shard_paths
from quantplug.checkpoint.stored_layer import NONE_QUANTIZED, StoredLayer, stored_layers
from quantplug.errors import CheckpointError, blaming
from quantplug.formats.base import Outline
from quantplug.hf.modules import check_shapes
from quantplug.hf.naming import Naming
from quantplug.hf.source import load_configs, skeleton_of
from quantplug.module_names import EMBEDDING, FUSED_WEIGHTS
from quantplug.quantizers import random_weight
from quantplug.scheme import FLOAT_DTYPES

_SAMPLE_ROWS = 64  # no kernel asks for a larger multiple


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    scheme: str
    bytes: int
    kernel: str | None = None


@dataclass
class Report:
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


def inspect_checkpoint(model: str | Path, device: torch.device, dtype: torch.dtype | None = None) -> Report:
    kernels.requested_kernel()
    folder, report = local_folder(model, ["*.json"]), Report()
    stated = read_json(folder / "config.json")
    stated_dtype = getattr(torch, str(stated.get("dtype") or stated.get("torch_dtype")), None)
    dtype = dtype or (stated_dtype if stated_dtype in FLOAT_DTYPES else torch.float32)
    checkpoint = _read_headers(model, folder, report)
    report.dtype, report.bytes = str(dtype).removeprefix("torch."), sum(e.nbytes for e in checkpoint.entries.values())

    outlines: dict[str, Outline] = {}
    with report.collecting():
        stored_config = read_configs(folder)[1]
        fmt = None if stored_config is None else formats.format_of(stored_config)
        report.format, report.layout = (fmt.name, fmt.config.layout) if fmt else ("dense", None)
        layers = stored_layers(checkpoint, fmt) if fmt else []
        if fmt is None:
            check_dense(checkpoint.dtypes)
        elif not layers and not report.faults:
            report.notes.append(NONE_QUANTIZED)
        for layer in layers:
            with report.collecting(layer.name):
                outlines |= _report_layer(report, checkpoint, fmt, layer, device, dtype)
    for key, entry in checkpoint.entries.items():
        name, _, leaf = key.rpartition(".")
        if len(entry.shape) > 1 and entry.dtype in FLOAT_DTYPES and leaf in ("weight", *FUSED_WEIGHTS):
            name = name if leaf == "weight" else key
            report.layers.append(LayerReport(name, entry.shape, str(entry.dtype).removeprefix("torch."), entry.nbytes))
    if not report.faults:  # or each would be reported again, as tensors that the model misses
        _compare_with_model(report, folder, checkpoint, outlines)
    return report


def _read_headers(model: str | Path, folder: Path, report: Report) -> Checkpoint:
    checkpoint, shards = Checkpoint() if Path(model).is_dir() else HubCheckpoint(str(model)), []
    with report.collecting():
        shards = checkpoint.shard_paths(folder) if isinstance(checkpoint, HubCheckpoint) else shard_paths(folder)
        if not shards:
            raise CheckpointError(f"{model} holds no safetensors file")
    for shard in shards:
        with report.collecting():
            checkpoint.add(shard)
    return checkpoint


def _report_layer(
    report: Report, checkpoint: Checkpoint, fmt: Any, layer: StoredLayer, device: torch.device, dtype: torch.dtype
) -> dict[str, Outline]:
    keys = (
        checkpoint.keys_of(layer.name, fmt.fused_names) if layer.fused else checkpoint.packed_keys_of(layer.name, fmt)
    )
    tensors = {
        leaf: checkpoint.read(key) if leaf in fmt.header_names else checkpoint.entries[key].on_meta_device()
        for leaf, key in keys.items()
    }
    if layer.fused:
        weights = layer.unfuse(fmt, tensors)
        outlines = [Outline(weight.scheme, weight.shape) for weight in weights]
    else:
        outlines = [fmt.outline(tensors, layer.name)]
    size = sum(tensor.nbytes for tensor in tensors.values()) // len(outlines)
    for matrix, outline in zip(layer.matrix_names, outlines, strict=True):
        kernel = _kernel_for(outline, device, dtype, bool(EMBEDDING.search(matrix)), ".experts." in matrix)
        scheme = f"{outline.scheme}{', act-order' * outline.act_order}{', down the columns' * outline.down_columns}"
        report.layers.append(LayerReport(matrix, outline.shape, scheme, size, kernel))
    return dict(zip(layer.matrix_names, outlines, strict=True))


@cache
def _kernel_for(outline: Outline, device: torch.device, dtype: torch.dtype, for_lookups: bool, stacked: bool) -> str:
    """Asks the kernels about a few random rows of that kind."""
    rows, columns = _SAMPLE_ROWS + outline.shape[0] % _SAMPLE_ROWS, outline.shape[1]
    form = {"act_order": outline.act_order, "down_columns": outline.down_columns}
    sample = random_weight(outline.scheme, rows, columns, dtype, device, **form)
    return kernels.likely_kernel(sample, dtype, for_lookups=for_lookups, stacked=stacked)


def _compare_with_model(report: Report, folder: Path, checkpoint: Checkpoint, outlines: dict[str, Outline]) -> None:
    try:
        skeleton = skeleton_of(load_configs(folder)[0])
    except CheckpointError as error:
        report.notes.append(f"The tensors were not compared with a model: {error}")
        return
    naming, wanted, packed = Naming(skeleton), dict(skeleton.named_parameters()), []
    for name, layer in naming.locate(checkpoint.entries).items():
        if outlines.keys() & layer.matrix_names:
            with report.collecting(layer.name):
                if absent := [matrix for matrix in layer.matrix_names if matrix not in outlines]:
                    raise CheckpointError(f"{absent[0]} is missing")
                check_shapes(skeleton.get_submodule(name), [outlines[matrix].shape for matrix in layer.matrix_names])
            packed.append(name)
            for leaf in ("weight", *FUSED_WEIGHTS):
                wanted.pop(f"{name}.{leaf}", None)
    for key, entry in checkpoint.entries.items():
        parameter, is_reshaped = naming.parameter(key)
        expected = wanted.get(parameter)
        if expected is not None and not is_reshaped and expected.shape != entry.shape:
            report.faults.append(f"{key} is {list(entry.shape)}, but the model's config has {list(expected.shape)}")
    report.faults += [f"{name} is missing" for name in naming.missing(checkpoint.entries, packed)]
