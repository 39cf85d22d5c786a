"""The command `quantplug quantize MODEL OUT`."""

import re
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantplug.cli.options import Device, Json, Model, Revision, TrustRemoteCode, model_files, torch_device
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.errors import printable
from quantplug.formats import written_formats

if TYPE_CHECKING:
    from quantplug.tools.quantize import Outcome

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
    recipe: Annotated[str | None, typer.Option(help="How to quantize. By default, as suits the format.")] = None,
    format: Annotated[
        str | None, typer.Option(help=f"{', '.join(written_formats())}. By default, one that stock vLLM opens.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Leave these layers dense, such as mlp or 'layers.*.o_proj'. May be repeated."),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="self|TEXT|none", help="Calibrate on the model's own samples, or on a file or dataset."),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            parser=_parse_size, metavar="SIZE", help="Such as 4.5GB. Calibrates, and chooses widths that fit."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For calibration.")] = 0,
    samples: Annotated[int | None, typer.Option(min=1, help="For calibration. By default 16 to 256.")] = None,
    sample_length: Annotated[int | None, typer.Option(min=4, help="Tokens a sample. By default 256.")] = None,
    eval_text: Annotated[
        str | None, typer.Option("--eval", metavar="TEXT", help="Measure the result on this text, for its model card.")
    ] = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = None,
    json: Json = False,
) -> None:
    """Quantize a model, or convert a quantized one to another format with no loss."""
    from quantplug.tools.quantize import Job, quantize_checkpoint

    files = model_files(model, revision, trust_remote_code)
    job = Job(recipe, format, tuple(skip or ()), calibration, size, seed, samples, sample_length, eval_text)
    outcome = quantize_checkpoint(files, out, job, torch_device(device))
    if json:
        fields: dict[str, object] = {"source_bytes": outcome.source_bytes, "harm": outcome.kl_estimates}
        fields["divergence"] = outcome.card.divergence and asdict(outcome.card.divergence)
        print(to_json({"out": out, **asdict(outcome.card.written), **fields}))
    else:
        _print_summary(outcome, out)


def _print_summary(outcome: "Outcome", out: Path) -> None:
    written = outcome.card.written
    print_table(("Scheme", "Matrices"), Counter(written.schemes.values()).most_common())
    total_kl = sum(outcome.kl_estimates.values())
    if total_kl:
        shares = [(name, f"{kl / total_kl:.1%}") for name, kl in outcome.kl_estimates.items()]
        print()
        print_table(("Layers that suffer most", "Share of the divergence"), shares[:_WORST_LAYERS_SHOWN])
    sizes = f"{size_text(written.bytes)} of weights, from {size_text(outcome.source_bytes)}"
    print(f"\nWrote {printable(str(out))} as {written.format}: {sizes}.")
    if measured := outcome.card.divergence:
        print(f"Its KL divergence from the source is {measured.kl_divergence:.4f} nats a token.")
    if written.readers:
        print(f"It opens in quantplug; {'; '.join(written.readers)}.")
    else:
        print("It opens in quantplug alone.")
    if outcome.could_be_calibrated:
        print("With --calibration self, a model of this size stays much closer to the dense one.")
