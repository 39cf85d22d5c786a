"""`quantplug quantize MODEL OUT`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from quantplug.cli.options import Device, Json, Model, torch_device
from quantplug.cli.output import print_table, size_text, to_json, track
from quantplug.errors import printable
from quantplug.formats import written_formats


def quantize(
    model: Model,
    out: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    recipe: Annotated[
        str | None, typer.Option(help="For a dense model. By default, one that suits the format.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(help=f"{', '.join(written_formats())}. By default, one that suits the recipe.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="Leave these layers dense, such as mlp or layers.0. May be repeated.")
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Quantize a dense model, or convert a quantized one to another format with no loss."""
    from quantplug.tools.quantize import quantize_checkpoint

    written = quantize_checkpoint(model, out, recipe, format, skip or (), torch_device(device), track)
    if json:
        print(to_json({"out": out, **asdict(written)}))
        return
    print_table(("Scheme", "Matrices"), Counter(written.schemes.values()).most_common())
    sizes = f"{size_text(written.bytes)}, from {size_text(written.source_bytes)}"
    print(f"\nWrote {printable(str(out))} as {written.format}: {sizes}.")
    print(f"It opens in {'; '.join(['quantplug', *written.readers])}{'' if written.readers else ' alone'}.")
