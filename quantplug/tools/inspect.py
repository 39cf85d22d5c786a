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
from quantplug.checkpoint.reader import Checkpoint, HubCheckpoint, local_folder, weight_files
from quantplug.checkpoint.stored_layer import NONE_QUANTIZED, StoredLayer, stored_layers
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.hf.source import load_configs, skeleton_of
from quantplug.hf.validate import find_faults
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
    def collecting(self) -> Iterator[None]:
        try:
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

    outlines: dict[str, LayerInfo] = {}
    with report.collecting():
        stored_config = read_configs(folder)[1]
        fmt = None if stored_config is None else formats.format_of(stored_config)
        report.format, report.layout = (fmt.name, fmt.config.layout) if fmt else ("dense", None)
        layers = stored_layers(checkpoint, fmt) if fmt else []
        if fmt is None:
            check_dense(checkpoint.dtypes)
        elif not layers and not report.faults:
            report.notes.append(NONE_QUANTIZED)
        report.notes += fmt.config.notes if fmt else ()
        for layer in layers:
            with report.collecting():
                outlines |= _report_layer(report, checkpoint, fmt, layer, device, dtype)
    for key, entry in checkpoint.entries.items():
        name, _, leaf = key.rpartition(".")
        is_matrix = len(entry.shape) > 1 and leaf in ("weight", *FUSED_WEIGHTS)
        if is_matrix and entry.dtype in FLOAT_DTYPES and name not in outlines:
            name = name if leaf == "weight" else key
            report.layers.append(LayerReport(name, entry.shape, str(entry.dtype).removeprefix("torch."), entry.nbytes))
    if not report.faults:  # or each would be reported again, as tensors that the model misses
        _compare_with_model(report, folder, checkpoint, fmt, outlines)
    return report


def _read_headers(model: str | Path, folder: Path, report: Report) -> Checkpoint:
    checkpoint, shards = Checkpoint() if Path(model).is_dir() or _is_cached(folder) else HubCheckpoint(str(model)), []
    with report.collecting():
        shards = checkpoint.shard_paths(folder) if isinstance(checkpoint, HubCheckpoint) else weight_files(folder)
    for shard in shards:
        with report.collecting():
            checkpoint.add(shard)
    return checkpoint


def _is_cached(folder: Path) -> bool:
    try:
        return all(shard.exists() for shard in weight_files(folder))
    except CheckpointError:
        return False


def _report_layer(
    report: Report, checkpoint: Checkpoint, fmt: Any, layer: StoredLayer, device: torch.device, dtype: torch.dtype
) -> dict[str, LayerInfo]:
    outlines = layer.read_outlines(checkpoint, fmt)
    size = sum(checkpoint.entries[key].nbytes for key in layer.keys(checkpoint, fmt)) // len(outlines)
    for matrix, outline in outlines.items():
        with with_layer_name(matrix):
            kernel = _kernel_for(outline, device, dtype, bool(EMBEDDING.search(matrix)), ".experts." in matrix)
        scheme = f"{outline.scheme}{', act-order' * outline.act_order}{', down the columns' * outline.down_columns}"
        report.layers.append(LayerReport(matrix, outline.shape, scheme, size, kernel))
    return outlines


@cache
def _kernel_for(outline: LayerInfo, device: torch.device, dtype: torch.dtype, for_lookups: bool, stacked: bool) -> str:
    """Asks the kernels about a few random rows of that kind."""
    rows, columns = _SAMPLE_ROWS + outline.shape[0] % _SAMPLE_ROWS, outline.shape[1]
    form = {"act_order": outline.act_order, "down_columns": outline.down_columns}
    sample = random_weight(outline.scheme, rows, columns, dtype, device, **form)
    return kernels.likely_kernel(sample, dtype, for_lookups=for_lookups, stacked=stacked)


def _compare_with_model(
    report: Report, folder: Path, checkpoint: Checkpoint, fmt: formats.Format | None, outlines: dict[str, LayerInfo]
) -> None:
    try:
        skeleton = skeleton_of(load_configs(folder)[0])
    except CheckpointError as error:
        report.notes.append(f"The tensors were not compared with a model: {error}")
        return
    with report.collecting():
        report.faults += find_faults(skeleton, checkpoint, fmt, outlines)
