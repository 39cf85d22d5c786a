"""The command `quantplug eval MODEL... --text SOURCE`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from quantplug.cli.options import (
    Device,
    DtypeOption,
    Json,
    Revision,
    TrustRemoteCode,
    model_files,
    torch_device,
    torch_dtype,
)
from quantplug.cli.output import print_table, size_text, to_json
from quantplug.hf.kv_cache import KVCache
from quantplug.tools.evaluate import Result, evaluate_models


def evaluate(
    models: Annotated[list[str], typer.Argument(help="Folders or hub names, with the same tokenizer.")],
    text: Annotated[str, typer.Option(help="A file, a folder or a hub dataset. It may end in :column=NAME.")],
    recipe: Annotated[
        list[str] | None, typer.Option(help="Also score each model, quantized with this recipe. May be repeated.")
    ] = None,
    kv_cache: Annotated[
        list[KVCache] | None, typer.Option(help="Also score each model with this KV cache. May be repeated.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(help="The model to compare with. By default the first, if dense or with --kv-cache.")
    ] = None,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens a window. By default 2048 at most.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Use only the start of the text.")] = None,
    revision: Revision = None,
    reference_revision: Annotated[str | None, typer.Option(help="As --revision, for --reference.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = None,
    dtype: DtypeOption = None,
    json: Json = False,
) -> None:
    """Measure perplexity, and the divergence from the dense model. One model is in memory at a time."""
    if reference_revision is not None and not reference:
        raise typer.BadParameter("--reference-revision needs --reference")
    evaluation = evaluate_models(
        [model_files(model, revision, trust_remote_code) for model in models],
        text,
        torch_device(device),
        recipes=recipe or (),
        kv_caches=kv_cache or (),
        reference=model_files(reference, reference_revision, trust_remote_code) if reference else None,
        context=context,
        max_tokens=max_tokens,
        dtype=torch_dtype(dtype),
    )
    if json:
        results = [_fields(result) for result in evaluation.results]
        print(to_json({"model": models[0], "text": text} | vars(evaluation) | {"results": results}))
    else:
        print(f"{evaluation.tokens} tokens, in windows of {evaluation.context}\n")
        _print_results(evaluation.results)


def _fields(result: Result) -> dict[str, Any]:
    """Return a result as one flat JSON object."""
    fields = asdict(result)
    score = fields.pop("score")
    return fields | score


def _print_results(results: list[Result]) -> None:
    has_reference = results[0].score.kl_divergence is not None
    header = ["Model", "Size", "On disk", "Perplexity"]
    if has_reference:
        header += ["KL divergence", "Same top token"]
    rows = []
    for result in results:
        score = result.score
        on_disk = size_text(result.disk_bytes) if result.disk_bytes else ""
        row = [
            result.name,
            size_text(result.bytes),
            on_disk,
            _measured(score.perplexity, score.perplexity_error, ".3f"),
        ]
        if has_reference:
            row.append(_measured(score.kl_divergence, score.kl_divergence_error, ".4f"))
            row.append(_measured(score.same_top_token, score.same_top_token_error, ".1%"))
        rows.append(row)
    print_table(header, rows)


def _measured(value: float | None, error: float | None, spec: str) -> str:
    """Format a value, with its standard error if it has one."""
    return f"{value:{spec}} +/- {error:{spec}}" if error else f"{value:{spec}}"
