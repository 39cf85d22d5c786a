"""`quantplug quantize MODEL OUT`."""

import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from quantplug.checkpoint.reader import local_folder
from quantplug.cli.options import Device, Json, Model, torch_device
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.errors import CheckpointError, printable
from quantplug.formats import written_formats
from quantplug.hf.source import load_text_configs
from quantplug.progress import track

_SIZE = re.compile(r"(?P<number>[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B")
_WORST_LAYERS = 5


def _bytes(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().upper())):
        raise typer.BadParameter(f"{text!r} is no size, such as 4.5GB, 800MB or 7GiB")
    return round(float(match["number"]) * (1024 if match["binary"] else 1000) ** " KMGT".index(match["prefix"] or " "))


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
    calibration: Annotated[
        str | None,
        typer.Option(metavar="self|FILE", help="Calibrate on the model's own samples, or on text or JSON lines."),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(parser=_bytes, metavar="SIZE", help="Such as 4.5GB. Calibrates, and chooses widths that fit."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For calibration.")] = 0,
    device: Device = None,
    json: Json = False,
) -> None:
    """Quantize a dense model, or convert a quantized one to another format with no loss."""
    from quantplug.tools.calibrate import SELF, Calibration
    from quantplug.tools.quantize import quantize_checkpoint

    is_calibrated = calibration is not None or size is not None
    options = Calibration(SELF if calibration is None else calibration, size, seed) if is_calibrated else None
    written = quantize_checkpoint(model, out, recipe, format, skip or (), torch_device(device), track, options)
    if json:
        print(to_json({"out": out, **asdict(written)}))
        return
    print_table(("Scheme", "Matrices"), Counter(written.schemes.values()).most_common())
    if total := sum(written.harm.values()):
        print()
        worst = [(name, f"{harm / total:.1%}") for name, harm in written.harm.items()][:_WORST_LAYERS]
        print_table(("Layers that suffer most", "Share of the divergence"), worst)
    sizes = f"{size_text(written.bytes)}, from {size_text(written.source_bytes)}"
    print(f"\nWrote {printable(str(out))} as {written.format}: {sizes}.")
    print(f"It opens in {'; '.join(['quantplug', *written.readers])}{'' if written.readers else ' alone'}.")
    if not is_calibrated and _is_dense_decoder(model):
        print("With --calibration self, a model of this size stays much closer to the dense one.")


def _is_dense_decoder(model: str) -> bool:
    try:
        return load_text_configs(local_folder(model, ["*.json"]))[1] is None
    except CheckpointError:
        return False
