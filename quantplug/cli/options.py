"""The options that several commands share."""

from enum import StrEnum
from typing import Annotated

import torch
import typer

from quantplug.checkpoint.hub import ModelFiles
from quantplug.hf.load import default_device


class Dtype(StrEnum):
    """The choices of --dtype."""

    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"


Model = Annotated[str, typer.Argument(help="A folder or a hub name.")]
Revision = Annotated[str | None, typer.Option(help="For a hub name: a branch, a tag or a commit. By default main.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the model's own Python files, if transformers lacks its class.")
]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default the GPU, if there is one.")]
DtypeOption = Annotated[Dtype | None, typer.Option(help="Of the activations. By default the checkpoint's.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, to standard output.")]


def model_files(model: str, revision: str | None, trust_remote_code: bool = False) -> ModelFiles:
    """Return the files that a model's name and revision stand for. Refuse a revision of a folder."""
    files = ModelFiles(model, revision, trust_remote_code=trust_remote_code)
    if revision is not None and files.is_local:
        raise typer.BadParameter(f"{model} is a folder, and only a model on the hub has revisions")
    return files


def torch_dtype(dtype: Dtype | None) -> torch.dtype | None:
    """Return the torch dtype that --dtype names, or None if it was not given."""
    return getattr(torch, dtype) if dtype else None


def torch_device(name: str | None) -> torch.device:
    """Return the device that --device names, or the default one, after checking that it can hold a tensor."""
    try:
        probe = torch.zeros(1, device=name or default_device())
        probe.item()  # This fails on the meta device, which holds no values.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise typer.BadParameter(f"{name} cannot be used here ({reason})", param_hint="--device") from error
