"""The command `quantplug eval MODEL --text FILE`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from quantplug.checkpoint.hub import ModelFiles
from quantplug.checkpoint.reader import fetch_model, weight_files
from quantplug.cli.options import Device, DtypeOption, Json, Model, Revision, model_files, torch_device, torch_dtype
from quantplug.cli.output import print_table, size_text, to_json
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
    revision: Revision = None,
    reference_revision: Annotated[str | None, typer.Option(help="As --revision, for --reference.")] = None,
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
    if reference_revision is not None and not reference:
        raise typer.BadParameter("--reference-revision needs --reference")
    files = model_files(model, revision)
    config, stored_config = load_causal_lm_configs(files.fetch_configs(), recipes or None)
    ids, context = read_tokens(files, config, text, max_tokens, context)

    label = "dense" if stored_config is None else "as stored"
    sources = {label: files}
    if reference:
        sources = {"reference": model_files(reference, reference_revision)} | sources
        load_causal_lm_configs(sources["reference"].fetch_configs())  # This refuses other kinds of model.
    models = {name: load_by_recipe(source, target_dtype, target_device, None) for name, source in sources.items()}
    for name in track(recipes, "Quantizing"):
        models[name] = load_by_recipe(files, target_dtype, target_device, name)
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


def _disk_bytes(files: ModelFiles) -> int:
    """Return the size of a model's weight files."""
    return sum(path.stat().st_size for path in weight_files(fetch_model(files)))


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
