"""The command `quantplug eval MODEL --text FILE`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from quantplug.checkpoint.reader import MODEL_FILES, local_folder, weight_files
from quantplug.cli.options import Device, DtypeOption, Json, Model, torch_device, torch_dtype
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.hf.load import load_model
from quantplug.hf.source import load_causal_lm_configs
from quantplug.progress import track
from quantplug.tools.generate import size_of
from quantplug.tools.loading import check_recipe, load_by_recipe
from quantplug.tools.score import read_tokens, score, windows_of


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
    recipes = list(dict.fromkeys(recipe or ()))
    target_device = torch_device(device)
    target_dtype = torch_dtype(dtype)
    for name in recipes:
        check_recipe(name)
    config, stored_config = load_causal_lm_configs(local_folder(model, ["*.json"]), recipes or None)
    ids, context = read_tokens(model, config, text, max_tokens, context)

    label = "dense" if stored_config is None else "as stored"
    models = {label: load_model(model, target_dtype, target_device)}
    sources = {label: model}
    if reference:
        load_causal_lm_configs(local_folder(reference, ["*.json"]))  # This refuses other kinds of model.
        models = {"reference": load_model(reference, target_dtype, target_device)} | models
        sources["reference"] = reference
    for name in track(recipes, "Quantizing"):
        models[name] = load_by_recipe(model, target_dtype, target_device, name)
    baseline = models["reference"] if reference else models.get("dense")
    scores = score(models, baseline, track(windows_of(ids, context), "Scoring"))

    results = []
    for name, model_score in scores.items():
        disk_bytes = _disk_bytes(sources[name]) if name in sources else None
        results.append({"name": name, "bytes": size_of(models[name]), "disk_bytes": disk_bytes, **asdict(model_score)})
    if json:
        print(to_json({"model": model, "text": text, "tokens": len(ids), "context": context, "results": results}))
    else:
        print(f"{len(ids)} tokens, in windows of {context}\n")
        _print_results(results, has_baseline=baseline is not None)


def _disk_bytes(model: str) -> int:
    """Return the size of a model's weight files."""
    return sum(path.stat().st_size for path in weight_files(local_folder(model, MODEL_FILES)))


def _print_results(results: list[dict[str, Any]], has_baseline: bool) -> None:
    header = ["Model", "Size", "On disk", "Perplexity"]
    if has_baseline:
        header += ["KL divergence", "Same top token"]
    rows = []
    for result in results:
        on_disk = size_text(result["disk_bytes"]) if result["disk_bytes"] else ""
        row = [result["name"], size_text(result["bytes"]), on_disk, f"{result['perplexity']:.3f}"]
        if has_baseline:
            row += [f"{result['kl_divergence']:.4f}", f"{result['same_top_token']:.1%}"]
        rows.append(row)
    print_table(header, rows)
