"""`quantplug eval MODEL --text FILE`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from quantplug.checkpoint.reader import MODEL_FILES, local_folder, weight_files
from quantplug.cli.options import Device, DtypeOption, Json, Model, torch_device, torch_dtype
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.hf.load import load_model
from quantplug.hf.source import load_text_configs
from quantplug.progress import track
from quantplug.tools.generate import size_of
from quantplug.tools.score import read_tokens, score, windows_of
from quantplug.tools.torchao import check_recipe, load_by_recipe


def evaluate(
    model: Model,
    text: Annotated[Path, typer.Option(help="A UTF-8 text file.")],
    recipe: Annotated[list[str] | None, typer.Option(help="For a dense model. May be repeated.")] = None,
    reference: Annotated[str | None, typer.Option(help="For a quantized model: the dense one to compare with.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens a window. By default 2048 at most.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Use only the start of the text.")] = None,
    device: Device = None,
    dtype: DtypeOption = None,
    json: Json = False,
) -> None:
    """Measure perplexity, and the divergence from the dense model. All the models are in memory at once."""
    recipes, target, activations = list(dict.fromkeys(recipe or ())), torch_device(device), torch_dtype(dtype)
    for each in recipes:
        check_recipe(each)
    config, stored_config = load_text_configs(local_folder(model, ["*.json"]), recipes or None)
    ids, context = read_tokens(model, config, text, max_tokens, context)

    models = {"dense" if stored_config is None else "as stored": load_model(model, activations, target)}
    if reference:
        load_text_configs(local_folder(reference, ["*.json"]))
        models = {"reference": load_model(reference, activations, target)} | models
    models |= {each: load_by_recipe(model, activations, target, each) for each in track(recipes, "Quantizing")}
    baseline = models.get("reference", models.get("dense"))
    scores = score(models, baseline, track(windows_of(ids, context), "Scoring"))

    sources = {"reference": reference, "dense": model, "as stored": model}
    on_disk = {name: _disk_bytes(source) if (source := sources.get(name)) else None for name in models}
    results = [
        {"name": name, "bytes": size_of(models[name]), "disk_bytes": on_disk[name], **asdict(own)}
        for name, own in scores.items()
    ]
    if json:
        print(to_json({"model": model, "text": text, "tokens": len(ids), "context": context, "results": results}))
        return
    print(f"{len(ids)} tokens, in windows of {context}\n")
    rows = [
        (
            name,
            size_text(size_of(models[name])),
            size_text(size) if (size := on_disk[name]) else "",
            f"{own.perplexity:.3f}",
        )
        + (() if baseline is None else (f"{own.kl_divergence:.4f}", f"{own.same_top_token:.1%}"))
        for name, own in scores.items()
    ]
    print_table(("Model", "Size", "On disk", "Perplexity", "KL divergence", "Same top token")[: len(rows[0])], rows)


def _disk_bytes(model: str) -> int:
    return sum(path.stat().st_size for path in weight_files(local_folder(model, MODEL_FILES)))
