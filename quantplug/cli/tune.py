"""The command `quantplug tune MODEL`."""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from quantplug import settings
from quantplug.cli.options import Revision, TrustRemoteCode, model_files
from quantplug.errors import KernelError
from quantplug.kernels.cuda.gemm.tile_choice import BATCH_BOUNDS
from quantplug.kernels.cuda.gemm.tuning import read_entries
from quantplug.tools.tune import layer_shapes, tune_layer


def tune(
    model: Annotated[str, typer.Argument(help="A folder or a hub name. Only its config is read.")],
    recipe: Annotated[str | None, typer.Option(help="How the model will be quantized.")] = None,
    tensor_parallel_size: Annotated[int, typer.Option("--tensor-parallel-size", "-tp", min=1)] = 1,
    max_batch: Annotated[int, typer.Option(min=1, help="The most tokens at once to tune for.")] = 256,
    fused: Annotated[bool, typer.Option(help="Join q, k and v, and gate and up, as vLLM does.")] = True,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Search tiles for a model's shapes on this GPU, and save them for later starts."""
    shapes, dtype = layer_shapes(model_files(model, revision, trust_remote_code), recipe, tensor_parallel_size, fused)
    read_entries(settings.tuning_file())  # A damaged tuning file should fail before the search.
    if not torch.cuda.is_available():
        raise KernelError("tuning needs a CUDA GPU, and none was found")
    bounds = _batch_bounds_up_to(max_batch)
    weights = [weight for shape in shapes for weight in shape.samples(dtype, torch.device("cuda"))]
    searches = len(weights) * len(bounds)

    console = Console()
    table = Table("Layer", "Scheme", "Tokens", "Built-in, us", "Tuned, us")
    with Progress(console=console) as progress:
        task = progress.add_task("Tuning", total=searches)
        for weight in weights:
            for found in tune_layer(weight, dtype, bounds):
                progress.advance(task)
                if found.best_microseconds < found.built_in_microseconds:
                    table.add_row(
                        " x ".join(map(str, weight.shape)),
                        str(weight.scheme),
                        str(found.tokens),
                        f"{found.built_in_microseconds:.1f}",
                        f"{found.best_microseconds:.1f}",
                    )
    if table.rows:
        console.print(table)
    console.print(f"{len(table.rows)} of {searches} tiles beat the built-in choice.")
    console.print(f"Saved in {settings.tuning_file()}", markup=False, soft_wrap=True)


def _batch_bounds_up_to(max_batch: int) -> list[int]:
    """Return the upper bounds of the ranges of batch sizes, up to the range that holds `max_batch`."""
    bounds = []
    for bound in BATCH_BOUNDS:
        bounds.append(bound)
        if bound >= max_batch:
            break
    return bounds
