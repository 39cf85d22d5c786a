"""The `quantplug` command: one file a subcommand."""

import sys

import typer

from quantplug.cli.tune import tune
from quantplug.errors import CheckpointError, KernelError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(tune)


@app.callback()
def _describe() -> None:
    """Low-bit LLM checkpoints on tuned GPU kernels."""


def main() -> None:
    try:
        app()
    except (CheckpointError, KernelError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
