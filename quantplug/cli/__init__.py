"""The `quantplug` command. Each subcommand has a file in this package."""

import errno
import logging
import os
import signal
import sys
from typing import Annotated, Any

import torch
import typer

from quantplug.cli.doctor import doctor
from quantplug.cli.evaluate import evaluate
from quantplug.cli.generate import generate
from quantplug.cli.harness import harness
from quantplug.cli.inspect import inspect
from quantplug.cli.quantize import quantize
from quantplug.cli.tune import tune
from quantplug.errors import CheckpointError, KernelError, OptionError, printable
from quantplug.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (doctor, inspect, quantize, generate, tune):
    app.command()(_command)
app.command("eval")(evaluate)
app.command("lm-eval", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(harness)

# This is click's UsageError. Later releases of typer bundle a copy of click, so it cannot be imported by name.
_UsageError: Any = typer.BadParameter.__base__
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"quantplug {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Low-bit LLM checkpoints on tuned GPU kernels."""


class _PrintableFormatter(logging.Formatter):
    """A formatter that escapes control characters, since messages quote text from checkpoints."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def main() -> None:
    """Run the command line. An expected error is one line, with exit status 1, or 2 for a wrong option."""
    # Exiting by an exception lets the commands remove their draft folders.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(levelname)s: %(message)s"))
    logging.basicConfig(handlers=[handler])
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], "quantplug", standalone_mode=False))
    except typer.Abort:
        sys.exit(128 + signal.SIGINT)
    except _UsageError as error:
        print(_error_line(error.format_message()), file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        sys.exit(_error_line(f"{error}; install quantplug with its transformers extra"))
    except (CheckpointError, KernelError, OptionError, OSError, ImportError, torch.OutOfMemoryError) as error:
        sys.exit(_error_line(str(error)))
    except Exception as error:
        cause = _full_disk_behind(error)
        if cause is None:
            raise
        sys.exit(_error_line(str(cause)))


def _full_disk_behind(error: BaseException | None) -> BaseException | None:
    """Return the error that reports a full disk, among this one and those that led to it, or None.

    `torch.save` hides it behind a RuntimeError, and safetensors only quotes it.
    """
    while error is not None:
        if any(os.strerror(number) in str(error) for number in _NO_ROOM):
            return error
        error = error.__cause__ or error.__context__
    return None


def _error_line(message: str) -> str:
    """Return the message as one printable line that starts with "error:"."""
    return " ".join(["error:", *printable(message).split()])
