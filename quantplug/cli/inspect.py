"""The command `quantplug inspect MODEL`."""

import math
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from quantplug.cli.options import Device, DtypeOption, Json, Model, Revision, model_files, torch_device, torch_dtype
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.errors import printable

if TYPE_CHECKING:
    from quantplug.tools.inspect import LayerReport, Report

_MAX_FAULTS_SHOWN = 20


def inspect(
    model: Model,
    every_layer: Annotated[
        bool, typer.Option("--all", help="One row a layer, rather than one for like layers.")
    ] = False,
    revision: Revision = None,
    device: Device = None,
    dtype: DtypeOption = None,
    json: Json = False,
) -> None:
    """Show a checkpoint's format, schemes, size, kernels and faults. Reads no weights. Exits with 1 on a fault."""
    from quantplug.tools.inspect import inspect_checkpoint

    target_device = torch_device(device)
    report = inspect_checkpoint(model_files(model, revision), target_device, torch_dtype(dtype))
    report.layers.sort(key=lambda layer: _natural_sort_key(layer.name))
    if json:
        print(to_json({"model": model, "device": target_device, **asdict(report)}))
    else:
        layout = "" if report.layout in (None, report.format) else f" ({report.layout})"
        print(f"Format: {report.format or 'unknown'}{layout}")
        print(f"Size: {size_text(report.bytes)}\n")
        _print_layers(report.layers, every_layer, kernel_heading=f"Kernel on {target_device}, {report.dtype}")
        _print_notes_and_faults(report)
    raise typer.Exit(1 if report.faults else 0)


def _natural_sort_key(name: str) -> str:
    """Pad the numbers in a name with zeros, so that layer 10 sorts after layer 9."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _print_layers(layers: "list[LayerReport]", every_layer: bool, kernel_heading: str) -> None:
    """Print a table of the layers. Unless `every_layer`, layers that differ only in their number share a row."""
    groups: dict[tuple[object, ...], list[LayerReport]] = {}
    for layer in layers:
        pattern = layer.name if every_layer else re.sub(r"\.\d+(?=\.)", ".*", layer.name)
        groups.setdefault((pattern, tuple(layer.shape), layer.scheme, layer.kernel), []).append(layer)
    rows = []
    for (shared_name, *_), group in groups.items():
        first = group[0]
        name = shared_name if len(group) > 1 else first.name
        shape = " x ".join(map(str, first.shape))
        size = sum(layer.bytes for layer in group)
        bits = 8 * size / max(len(group) * math.prod(first.shape), 1)
        rows.append((name, len(group), shape, first.scheme, f"{bits:.2f}", size_text(size), first.kernel))
    print_table(("Layer", "Count", "Shape", "Scheme", "Bits a weight", "Size", kernel_heading), rows)


def _print_notes_and_faults(report: "Report") -> None:
    print()
    for note in report.notes:
        print(printable(note))
    for fault in report.faults[:_MAX_FAULTS_SHOWN]:
        print(f"Fault: {printable(fault)}")
    if len(report.faults) > _MAX_FAULTS_SHOWN:
        print(f"And {len(report.faults) - _MAX_FAULTS_SHOWN} more, which --json lists.")
    elif not report.faults:
        print("No fault found. The values of the weights were not read.")
