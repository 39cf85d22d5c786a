"""The command `quantplug lm-eval MODEL --tasks TASKS`."""

import typer

from quantplug.cli.options import (
    Device,
    DtypeOption,
    Model,
    Revision,
    TrustRemoteCode,
    model_files,
    torch_device,
    torch_dtype,
)
from quantplug.tools.harness import run_harness


def harness(
    context: typer.Context,
    model: Model,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = None,
    dtype: DtypeOption = None,
) -> None:
    """Run lm-evaluation-harness on a model. Its own options, such as --tasks, follow the model's name."""
    if model.startswith("-"):
        raise typer.BadParameter("the model's name comes first, as in `quantplug lm-eval MODEL --tasks TASKS`")
    run_harness(model_files(model, revision, trust_remote_code), torch_dtype(dtype), torch_device(device), context.args)
