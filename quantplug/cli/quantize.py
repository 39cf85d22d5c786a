"""The command `quantplug quantize MODEL OUT`."""

import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantplug.checkpoint.hub import ModelFiles
from quantplug.cli.options import Device, Json, Model, Revision, model_files, torch_device
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.errors import CheckpointError, printable
from quantplug.formats import written_formats
from quantplug.hf.source import load_causal_lm_configs
from quantplug.progress import track

if TYPE_CHECKING:
    from quantplug.tools.quantize import Written

_SIZE = re.compile(r"(?P<number>[0-9]{1,15}(\.[0-9]*)?|\.[0-9]+) ?((?P<prefix>[KMGT])(?P<binary>I)?)?B")
_PREFIX_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}
_WORST_LAYERS_SHOWN = 5


def _parse_size(text: str) -> int:
    """Return the bytes in a size such as 4.5GB or 7GiB."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise typer.BadParameter(f"{text!r} is no size, such as 4.5GB, 800MB or 7GiB")
    base = 1024 if match["binary"] else 1000
    return round(float(match["number"]) * base ** _PREFIX_POWERS[match["prefix"]])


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
        typer.Option(
            parser=_parse_size, metavar="SIZE", help="Such as 4.5GB. Calibrates, and chooses widths that fit."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For calibration.")] = 0,
    revision: Revision = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Quantize a dense model, or convert a quantized one to another format with no loss."""
    from quantplug.tools.calibrate import SELF, Calibration
    from quantplug.tools.quantize import quantize_checkpoint

    files = model_files(model, revision)
    options = None
    if calibration is not None or size is not None:
        options = Calibration(SELF if calibration is None else calibration, size, seed)
    written = quantize_checkpoint(files, out, recipe, format, skip or (), torch_device(device), track, options)
    if json:
        fields = asdict(written)
        fields["harm"] = fields.pop("kl_estimates")  # This is the documented key.
        print(to_json({"out": out, **fields}))
        return
    _print_summary(written, out)
    if options is None and _is_dense_causal_lm(files):
        print("With --calibration self, a model of this size stays much closer to the dense one.")


def _print_summary(written: "Written", out: Path) -> None:
    print_table(("Scheme", "Matrices"), Counter(written.schemes.values()).most_common())
    total_kl = sum(written.kl_estimates.values())
    if total_kl:
        shares = [(name, f"{kl / total_kl:.1%}") for name, kl in written.kl_estimates.items()]
        print()
        print_table(("Layers that suffer most", "Share of the divergence"), shares[:_WORST_LAYERS_SHOWN])
    sizes = f"{size_text(written.bytes)}, from {size_text(written.source_bytes)}"
    print(f"\nWrote {printable(str(out))} as {written.format}: {sizes}.")
    if written.readers:
        print(f"It opens in quantplug; {'; '.join(written.readers)}.")
    else:
        print("It opens in quantplug alone.")


def _is_dense_causal_lm(files: ModelFiles) -> bool:
    """Return whether the model is of the kind that calibration takes."""
    try:
        _, stored_config = load_causal_lm_configs(files.fetch_configs())
    except CheckpointError:
        return False
    return stored_config is None
