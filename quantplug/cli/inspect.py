"""`quantplug inspect MODEL`."""

import math
import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from quantplug.cli.options import Device, DtypeOption, Json, Model, torch_device, torch_dtype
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
    device: Device = None,
    dtype: DtypeOption = None,
    json: Json = False,
) -> None:
    """Show a checkpoint's format, schemes, size, kernels and faults. Reads no weights. Exits with 1 on a fault."""
    from quantplug.tools.inspect import inspect_checkpoint

    target = torch_device(device)
    report = inspect_checkpoint(model, target, torch_dtype(dtype))
    report.layers.sort(key=lambda layer: re.sub(r"\d+", lambda number: number[0].zfill(9), layer.name))
    if json:
        print(to_json({"model": model, "device": target, **asdict(report)}))
    else:
        _show(report, every_layer, f"Kernel on {target}, {report.dtype}")
    raise typer.Exit(bool(report.faults))


def _show(report: "Report", every_layer: bool, kernel_heading: str) -> None:
    groups: dict[tuple[str, str, str, str | None], list[LayerReport]] = {}
    for layer in report.layers:
        name = layer.name if every_layer else re.sub(r"\.\d+(?=\.)", ".*", layer.name)
        groups.setdefault((name, " x ".join(map(str, layer.shape)), layer.scheme, layer.kernel), []).append(layer)
    layout = f" ({report.layout})" if report.layout not in (None, report.format) else ""
    print(f"Format: {report.format or 'unknown'}{layout}\nSize: {size_text(report.bytes)}\n")
    rows = []
    for (name, shape, scheme, kernel), layers in groups.items():
        size, count = sum(layer.bytes for layer in layers), len(layers)
        bits = 8 * size / max(count * math.prod(layers[0].shape), 1)
        rows.append(
            (name if count > 1 else layers[0].name, count, shape, scheme, f"{bits:.2f}", size_text(size), kernel)
        )
    print_table(("Layer", "Count", "Shape", "Scheme", "Bits a weight", "Size", kernel_heading), rows)
    print("", *map(printable, report.notes), sep="\n")
    for fault in report.faults[:_MAX_FAULTS_SHOWN]:
        print(f"Fault: {printable(fault)}")
    if len(report.faults) > _MAX_FAULTS_SHOWN:
        print(f"And {len(report.faults) - _MAX_FAULTS_SHOWN} more, which --json lists.")
    elif not report.faults:
        print("No fault found. The values of the weights were not read.")
