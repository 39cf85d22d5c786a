"""Report what a checkpoint holds, and what is wrong with it, from its configs and headers alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from quantplug import formats, kernels
from quantplug.checkpoint import mistral
from quantplug.checkpoint.absent import absent_shard_hint
from quantplug.checkpoint.config import read_configs, read_json
from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.index import check_dense
from quantplug.checkpoint.reader import Checkpoint, HubCheckpoint, hub_weight_files, weight_files
from quantplug.checkpoint.stored_layer import NONE_QUANTIZED, StoredLayer, stored_layers
from quantplug.errors import CheckpointError, with_layer_name
from quantplug.formats.base import LayerInfo
from quantplug.hf.configs import ModelConfigs
from quantplug.hf.validate import find_faults
from quantplug.module_names import EMBEDDING, PROJECTIONS, canonical_key
from quantplug.quantizers import random_weight
from quantplug.scheme import FLOAT_DTYPES

_SAMPLE_ROWS = 64  # No kernel needs its rows to be a multiple of more than this.


@dataclass(frozen=True)
class LayerReport:
    """One matrix of the checkpoint. A dense one has its dtype as the scheme, and no kernel."""

    name: str
    shape: tuple[int, ...]
    scheme: str
    bytes: int
    kernel: str | None = None


@dataclass
class Report:
    """What `inspect` has found out about a checkpoint."""

    format: str | None = None
    layout: str | None = None
    dtype: str | None = None
    bytes: int = 0
    layers: list[LayerReport] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def catching_faults(self) -> Iterator[None]:
        """Record a CheckpointError from the block as a fault, once, instead of raising it."""
        try:
            yield
        except CheckpointError as error:
            if str(error) not in self.faults:
                self.faults.append(str(error))


def inspect_checkpoint(
    model: ModelFiles | str | Path, device: torch.device, dtype: torch.dtype | None = None
) -> Report:
    """Return a report on a folder or a hub model, with the kernels that would serve it on this device and dtype."""
    kernels.requested_kernel()  # This refuses an unknown kernel in the environment.
    files = ModelFiles.of(model)
    folder = files.fetch_configs()
    config_dtype = _config_dtype(folder)
    dtype = dtype or config_dtype
    report = Report(dtype=_dtype_name(dtype))
    checkpoint = _read_headers(files, folder, report)
    report.bytes = sum(entry.nbytes for entry in checkpoint.entries.values())

    fmt = None
    layer_infos: dict[str, LayerInfo] = {}
    with report.catching_faults():
        if mistral.is_mistral_layout(folder):
            checkpoint.entries = {canonical_key(key): entry for key, entry in checkpoint.entries.items()}
            stored_config = mistral.quantization_config(read_json(folder / mistral.PARAMS_FILE))
        else:
            _, stored_config = read_configs(folder)
        if stored_config is None:
            report.format = "dense"
            check_dense(checkpoint.dtypes)
        else:
            fmt = formats.format_of(stored_config)
            layer_infos = _report_quantized_layers(report, checkpoint, fmt, device, dtype)
    _report_dense_layers(report, checkpoint, layer_infos)
    if not report.faults:  # Otherwise each fault would be reported again, as a tensor that the model misses.
        _compare_with_model(report, folder, checkpoint, fmt, layer_infos)
    if report.faults and (hint := absent_shard_hint(folder, checkpoint.entries)):
        report.faults.append(hint)
    return report


def _config_dtype(folder: Path) -> torch.dtype:
    """Return the dtype that the config names if our layers take it, and otherwise float32."""
    config = read_json(folder / (mistral.PARAMS_FILE if mistral.is_mistral_layout(folder) else "config.json"))
    name = str(config.get("dtype") or config.get("torch_dtype"))
    dtype = getattr(torch, name, None)
    return dtype if dtype in FLOAT_DTYPES else torch.float32


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _read_headers(files: ModelFiles, folder: Path, report: Report) -> Checkpoint:
    """Read the header of every shard that can be read, from the hub if the shards are not on disk."""
    checkpoint = Checkpoint()
    shards = []
    with report.catching_faults():
        shards = weight_files(folder) if files.is_local else hub_weight_files(files, folder)
    if not files.is_local:
        if all((folder / shard).exists() for shard in shards):
            shards = [folder / shard for shard in shards]
        else:
            checkpoint = HubCheckpoint(files, folder)
    for shard in shards:
        with report.catching_faults():
            checkpoint.add(shard)
    return checkpoint


def _report_quantized_layers(
    report: Report, checkpoint: Checkpoint, fmt: formats.Format, device: torch.device, dtype: torch.dtype
) -> dict[str, LayerInfo]:
    """Add the format and the quantized layers to the report, and return the description of each sound matrix."""
    report.format = fmt.name
    report.layout = fmt.config.layout
    layers = stored_layers(checkpoint, fmt)
    if not layers and not report.faults:
        report.notes.append(NONE_QUANTIZED)
    report.notes += fmt.config.notes
    layer_infos: dict[str, LayerInfo] = {}
    for layer in layers:
        with report.catching_faults():
            layer_infos |= _report_layer(report, checkpoint, fmt, layer, device, dtype)
    return layer_infos


def _report_layer(
    report: Report,
    checkpoint: Checkpoint,
    fmt: formats.Format,
    layer: StoredLayer,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, LayerInfo]:
    """Add each matrix of one quantized layer to the report, and return their descriptions by name."""
    layer_infos = layer.read_outlines(checkpoint, fmt)
    layer_bytes = sum(checkpoint.entries[key].nbytes for key in layer.keys(checkpoint, fmt))
    for name, info in layer_infos.items():
        with with_layer_name(name):
            kernel = _kernel_for(info, device, dtype, bool(EMBEDDING.search(name)), is_expert=".experts." in name)
        scheme = str(info.scheme)
        if info.act_order:
            scheme += ", act-order"
        if info.down_columns:
            scheme += ", down the columns"
        report.layers.append(LayerReport(name, info.shape, scheme, layer_bytes // len(layer_infos), kernel))
    return layer_infos


@cache
def _kernel_for(info: LayerInfo, device: torch.device, dtype: torch.dtype, is_embedding: bool, is_expert: bool) -> str:
    """Return the name of the kernel that would serve such a matrix, by asking about a few random rows of its kind."""
    rows = _SAMPLE_ROWS + info.shape[0] % _SAMPLE_ROWS
    sample = random_weight(
        info.scheme, rows, info.shape[1], dtype, device, act_order=info.act_order, down_columns=info.down_columns
    )
    return kernels.likely_kernel(sample, dtype, for_lookups=is_embedding, stacked=is_expert)


def _report_dense_layers(report: Report, checkpoint: Checkpoint, quantized: dict[str, LayerInfo]) -> None:
    """Add the checkpoint's dense matrices to the report."""
    for key, entry in checkpoint.entries.items():
        module, _, leaf = key.rpartition(".")
        is_matrix = len(entry.shape) > 1 and leaf in ("weight", *PROJECTIONS)
        if is_matrix and entry.dtype in FLOAT_DTYPES and module not in quantized:
            name = module if leaf == "weight" else key
            report.layers.append(LayerReport(name, entry.shape, _dtype_name(entry.dtype), entry.nbytes))


def _compare_with_model(
    report: Report, folder: Path, checkpoint: Checkpoint, fmt: formats.Format | None, layer_infos: dict[str, LayerInfo]
) -> None:
    """Add a fault for each tensor that does not fit the model, or a note if transformers cannot build the model."""
    try:
        empty_model = ModelConfigs(ModelFiles(folder)).empty_model
    except CheckpointError as error:
        report.notes.append(f"The tensors were not compared with a model: {error}")
        return
    with report.catching_faults():
        report.faults += find_faults(empty_model, checkpoint, fmt, layer_infos)
