"""`quantplug generate MODEL`."""

import shlex
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from quantplug.checkpoint.reader import local_folder
from quantplug.cli.chat import chat as converse
from quantplug.cli.options import Device, DtypeOption, Json, Model, torch_device, torch_dtype
from quantplug.cli.output import print_table, to_json
from quantplug.errors import as_checkpoint_error, printable
from quantplug.hf.source import (
    check_length,
    check_tokens,
    load_text_configs,
    load_tokenizer,
    longest_sequence,
    required_tokenizer,
)
from quantplug.packing import round_up
from quantplug.tools.generate import (
    DEFAULT_PROMPT,
    Run,
    end_tokens,
    prompt_tokens,
    results_of,
    streamed_run,
    text_of,
    timed_run,
    write_memory_snapshot,
    write_trace,
)
from quantplug.tools.torchao import check_recipe, load_by_recipe

_CHAT_CONTEXT = 2048
_WARM_TOKENS = 4
_CACHE_MULTIPLE = 8  # attention kernels copy a mask of any other length
_FIGURES = {
    "time_to_first_token_s": "Time to first token, s",
    "decode_tokens_per_s": "Decode tokens/s",
    "total_tokens_per_s": "Total tokens/s",
    "achieved_gb_per_s": "Achieved GB/s",
    "peak_memory_gb": "Peak memory, GB",
    "model_size_gb": "Model size, GB",
}


class KvCache(StrEnum):
    auto = "auto"
    int8 = "int8"


def generate(
    invocation: typer.Context,
    model: Model,
    prompt: Annotated[str | None, typer.Option(help=f"By default, {DEFAULT_PROMPT!r}.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt through the chat template.")] = False,
    interactive: Annotated[bool, typer.Option("--interactive", help="Chat, a line at a time.")] = False,
    prompt_length: Annotated[int | None, typer.Option(min=1, help="Use this many random tokens as the prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 200,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end token.")] = False,
    batch_size: Annotated[int, typer.Option(min=1, help="Copies of the prompt. The first is streamed.")] = 1,
    samples: Annotated[int, typer.Option(min=1, help="Timed runs, after the warm-up.")] = 1,
    top_k: Annotated[int, typer.Option(min=0, help="0 keeps all tokens.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    recipe: Annotated[str | None, typer.Option(help="Quantize a dense model first. Also torchao:NAME.")] = None,
    kernel: Annotated[str | None, typer.Option(help="Force a kernel, such as dense.")] = None,
    kv_cache: Annotated[KvCache, typer.Option(help="auto is the dtype of the activations.")] = KvCache.auto,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens that the cache holds.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="A static cache, torch.compile and CUDA graphs.")] = False,
    device: Device = None,
    dtype: DtypeOption = None,
    profile: Annotated[Path | None, typer.Option(help="Write a Chrome trace of one more run.")] = None,
    memory_snapshot: Annotated[Path | None, typer.Option(help="Write a CUDA memory snapshot of one more run.")] = None,
    record: Annotated[Path | None, typer.Option(help="Append the results and the command as a JSON line.")] = None,
    json: Json = False,
) -> None:
    """Generate text, and report how fast."""
    from quantplug.tools.decoding import Decoder, Sampling

    target = torch_device(device)
    _refuse(
        (
            interactive + (prompt is not None) + bool(prompt_length) > 1,
            "give one of --prompt, --prompt-length, --interactive",
        ),
        (
            interactive and (batch_size > 1 or samples > 1 or json),
            "--interactive takes no --batch-size, --samples or --json",
        ),
        (any("\ud800" <= character <= "\udfff" for character in prompt or ""), "--prompt is not UTF-8"),
        (chat and prompt_length, "--chat needs a prompt of text"),
        (not temperature < float("inf"), "--temperature must be a finite number"),
        (memory_snapshot and target.type != "cuda", "--memory-snapshot needs a CUDA GPU"),
    )
    if recipe is not None:
        check_recipe(recipe)
    _check_writable(profile, memory_snapshot, record)
    config = load_text_configs(local_folder(model, ["*.json"]), recipe)[0]
    tokenizer = load_tokenizer(model, config) if prompt_length else required_tokenizer(model, config)
    ids = prompt_tokens(config, tokenizer, prompt, chat or interactive, prompt_length, seed)
    _refuse((not ids, "the prompt has no tokens"))
    context = context or (min(_CHAT_CONTEXT, longest_sequence(config)) if interactive else len(ids) + max_new_tokens)
    _refuse((len(ids) + max_new_tokens > context, f"the prompt and --max-new-tokens exceed the context of {context}"))
    check_length(config, context)
    check_tokens(config, ids)

    loaded = load_by_recipe(model, torch_dtype(dtype), target, recipe, kernel)
    sampling, capacity = Sampling(temperature, top_k), round_up(context, _CACHE_MULTIPLE)
    failure = f"this {type(loaded).__name__} does not run on {batch_size} x {context} tokens"
    with as_checkpoint_error(failure):
        decoder = Decoder(loaded, batch_size, capacity, sampling, compile=compile, int8=kv_cache is KvCache.int8)
    ends = set() if ignore_eos or prompt_length else end_tokens(loaded, tokenizer)

    def run(ids: list[int], new_tokens: int = max_new_tokens, streams: bool = not (json or prompt_length)) -> Run:
        stream = decoder.stream(torch.tensor([ids] * batch_size), new_tokens)
        if not streams:
            return timed_run(stream, ends)
        result = streamed_run(stream, ends, tokenizer)
        print(*(f"\n{printable(text_of(tokenizer, other))}" for other in result.tokens[1:]), "", sep="\n")
        return result

    with as_checkpoint_error(failure):
        run(ids, min(_WARM_TOKENS, max_new_tokens), streams=False)
    if target.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(target)
    torch.manual_seed(seed)
    room = context - max_new_tokens
    runs = list(converse(tokenizer, run, room)) if interactive else [run(ids) for _ in range(samples)]
    if not runs:
        return
    command = _command_line(invocation, device=target, dtype=str(loaded.dtype).removeprefix("torch."))
    results = results_of(runs, loaded, tokenizer, command)
    _report(results, json, record)
    for path, write in ((profile, write_trace), (memory_snapshot, write_memory_snapshot)):
        if path:
            write(path, partial(run, ids, streams=False))


def _refuse(*faults: tuple[object, str]) -> None:
    for is_present, message in faults:
        if is_present:
            raise typer.BadParameter(message)


def _check_writable(*paths: Path | None) -> None:
    """Before minutes of loading and compiling."""
    for path in filter(None, paths):
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()


def _command_line(context: typer.Context, **settled: Any) -> str:
    """With every default spelled out, so that it means the same in a later release."""
    words, values = ["quantplug", str(context.info_name)], context.params | settled
    for parameter in context.command.params:
        value, flag = values[parameter.name], parameter.opts[0]
        if not flag.startswith("-"):
            words.append(str(value))
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return shlex.join(words)


def _report(results: dict[str, Any], json: bool, record: Path | None) -> None:
    if json:
        print(to_json(results))
    else:
        rows = [(label, f"{results[key]:.4g}") for key, label in _FIGURES.items() if results[key] is not None]
        print_table(("Figure", "Value"), [*rows, ("Kernels", ", ".join(results["kernels"]) or "none of quantplug's")])
    if record:
        with record.open("a", encoding="utf-8") as file:
            print(to_json({key: value for key, value in results.items() if key not in ("tokens", "texts")}), file=file)
