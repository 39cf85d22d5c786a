"""`quantplug generate MODEL`."""

import datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from quantplug import settings
from quantplug.cli import conversation, records
from quantplug.cli.options import Device, DtypeOption, Json, Model, torch_device, torch_dtype
from quantplug.cli.output import print_table, to_json
from quantplug.hf.measuring import Run, summarize, timed_run
from quantplug.hf.source import local_folder, read_configs
from quantplug.hf.tokens import check_length, check_tokens, load_tokenizer, longest_sequence, required_tokenizer
from quantplug.hf.torchao import check_recipe, load_by_recipe
from quantplug.layers import PackedModule
from quantplug.packing import round_up
from quantplug.version import __version__

_USUAL_PROMPT = "Hello, my name is"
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
    prompt: Annotated[str | None, typer.Option(help=f"By default, {_USUAL_PROMPT!r}.")] = None,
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
    from quantplug.hf.decoding import Decoder, Sampling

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
        (chat and prompt_length, "--chat needs a prompt of text"),
        (not temperature < float("inf"), "--temperature must be a finite number"),
        (memory_snapshot and target.type != "cuda", "--memory-snapshot needs a CUDA GPU"),
    )
    if recipe is not None:
        check_recipe(recipe)
    records.check_writable(profile, memory_snapshot, record)
    config = read_configs(local_folder(model, ["*.json"]), recipe)[0]
    tokenizer = load_tokenizer(model) if prompt_length else required_tokenizer(model)
    ids = _prompt_tokens(config, tokenizer, prompt, chat or interactive, prompt_length, seed)
    context = context or (min(_CHAT_CONTEXT, longest_sequence(config)) if interactive else len(ids) + max_new_tokens)
    _refuse((len(ids) + max_new_tokens > context, f"the prompt and --max-new-tokens exceed the context of {context}"))
    check_length(config, context)
    check_tokens(config, ids)

    loaded = load_by_recipe(model, torch_dtype(dtype), target, recipe, kernel)
    sampling, capacity = Sampling(temperature, top_k), round_up(context, _CACHE_MULTIPLE)
    decoder = Decoder(loaded, batch_size, capacity, sampling, compile=compile, int8=kv_cache is KvCache.int8)
    ends = set() if ignore_eos or prompt_length else conversation.end_tokens(loaded, tokenizer)

    def run(ids: list[int], new_tokens: int = max_new_tokens, streams: bool = not (json or prompt_length)) -> Run:
        stream = decoder.stream(torch.tensor([ids] * batch_size), new_tokens)
        if not streams:
            return timed_run(stream, ends)
        printer = conversation.Printer(tokenizer)
        result = timed_run(stream, ends, printer)
        printer(result.tokens[0], is_last=True)
        print("", *(f"\n{conversation.text_of(tokenizer, other)}" for other in result.tokens[1:]), "", sep="\n")
        return result

    run(ids, min(_WARM_TOKENS, max_new_tokens), streams=False)
    if target.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(target)
    torch.manual_seed(seed)
    room = context - max_new_tokens
    runs = list(conversation.chat(tokenizer, run, room)) if interactive else [run(ids) for _ in range(samples)]
    if not runs:
        return
    command = records.command_line(invocation, device=target, dtype=str(loaded.dtype).removeprefix("torch."))
    results = _results(runs, loaded, tokenizer, command)
    _report(results, json, record)
    for path, write in ((profile, records.write_trace), (memory_snapshot, records.write_memory_snapshot)):
        if path:
            write(path, partial(run, ids, streams=False))


def _refuse(*faults: tuple[object, str]) -> None:
    for is_present, message in faults:
        if is_present:
            raise typer.BadParameter(message)


def _prompt_tokens(
    config: Any, tokenizer: Any, prompt: str | None, is_chat: bool, length: int | None, seed: int
) -> list[int]:
    if length:
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(config.get_text_config().vocab_size, (length,), generator=generator).tolist()
    prompt = _USUAL_PROMPT if prompt is None else prompt
    if is_chat:
        return conversation.chat_tokens(tokenizer, [{"role": "user", "content": prompt}])
    ids = tokenizer(prompt)["input_ids"]
    _refuse((not ids, "the prompt has no tokens"))
    return ids


def _results(runs: list[Run], model: Any, tokenizer: Any, command: str) -> dict[str, Any]:
    sequences = [tokens for run in runs for tokens in run.tokens]
    packed = (module for module in model.modules() if isinstance(module, PackedModule))
    return {
        **summarize(runs, model),
        "kernels": sorted({kernel for module in packed for kernel in module.kernels}),
        "command": settings.as_shell_prefix() + command,
        "hardware": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
        "versions": {"quantplug": __version__, "torch": torch.__version__},
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "tokens": sequences,
        "texts": None if tokenizer is None else [conversation.text_of(tokenizer, tokens) for tokens in sequences],
    }


def _report(results: dict[str, Any], json: bool, record: Path | None) -> None:
    if json:
        print(to_json(results))
    else:
        rows = [(label, f"{results[key]:.4g}") for key, label in _FIGURES.items() if results[key] is not None]
        print_table(("Figure", "Value"), [*rows, ("Kernels", ", ".join(results["kernels"]) or "none of quantplug's")])
    if record:
        with record.open("a", encoding="utf-8") as file:
            print(to_json({key: value for key, value in results.items() if key not in ("tokens", "texts")}), file=file)
