"""The command `quantplug generate MODEL`."""

import math
import shlex
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from quantplug.cli.chat import chat as converse
from quantplug.cli.options import (
    Device,
    DtypeOption,
    Json,
    Model,
    Revision,
    TrustRemoteCode,
    model_files,
    torch_device,
    torch_dtype,
)
from quantplug.cli.output import print_table, to_json
from quantplug.errors import as_checkpoint_error, printable
from quantplug.hf.configs import ModelConfigs
from quantplug.hf.text import check_length, check_token_ids, load_tokenizer, max_sequence_length, required_tokenizer
from quantplug.packing import round_up
from quantplug.tools.generate import (
    DEFAULT_PROMPT,
    Run,
    build_report,
    detokenize,
    eos_token_ids,
    prompt_tokens,
    streamed_run,
    timed_run,
    write_memory_snapshot,
    write_trace,
)
from quantplug.tools.loading import check_recipe, load_by_recipe

_CHAT_CONTEXT = 2048
_WARM_UP_TOKENS = 4
_CACHE_MULTIPLE = 8  # Attention kernels copy a mask whose length is no multiple of this.
_FIGURES = {
    "time_to_first_token_s": "Time to first token, s",
    "decode_tokens_per_s": "Decode tokens/s",
    "total_tokens_per_s": "Total tokens/s",
    "achieved_gb_per_s": "Achieved GB/s",
    "peak_memory_gb": "Peak memory, GB",
    "model_size_gb": "Model size, GB",
}


class KvCache(StrEnum):
    """The choices of --kv-cache."""

    auto = "auto"
    int8 = "int8"


@dataclass(frozen=True)
class _Runner:
    """A decoder, and the settings that all its runs share."""

    decoder: Any
    tokenizer: Any
    batch_size: int
    end_tokens: set[int]

    def run(self, ids: list[int], new_tokens: int, print_text: bool = False) -> Run:
        """Continue copies of one prompt. If the text is printed, the first is streamed and the others follow it."""
        stream = self.decoder.stream(torch.tensor([ids] * self.batch_size), new_tokens)
        if not print_text:
            return timed_run(stream, self.end_tokens)
        run = streamed_run(stream, self.end_tokens, self.tokenizer)
        for tokens in run.tokens[1:]:
            print(f"\n{printable(detokenize(self.tokenizer, tokens))}")
        print()
        return run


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
    recipe: Annotated[str | None, typer.Option(help="Quantize the model first. Also torchao:NAME.")] = None,
    kernel: Annotated[str | None, typer.Option(help="Force a kernel, such as dense.")] = None,
    kv_cache: Annotated[KvCache, typer.Option(help="auto is the dtype of the activations.")] = KvCache.auto,
    context: Annotated[int | None, typer.Option(min=2, help="Tokens that the cache holds.")] = None,
    compile: Annotated[bool, typer.Option("--compile", help="A static cache, torch.compile and CUDA graphs.")] = False,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
    device: Device = None,
    dtype: DtypeOption = None,
    profile: Annotated[Path | None, typer.Option(help="Write a Chrome trace of one more run.")] = None,
    memory_snapshot: Annotated[Path | None, typer.Option(help="Write a CUDA memory snapshot of one more run.")] = None,
    record: Annotated[Path | None, typer.Option(help="Append the results and the command as a JSON line.")] = None,
    json: Json = False,
) -> None:
    """Generate text, and report how fast."""
    from quantplug.tools.decoding import Decoder, Sampling

    target_device = torch_device(device)
    _check_prompt_options(prompt, prompt_length, chat, interactive)
    if interactive and (batch_size > 1 or samples > 1 or json):
        raise typer.BadParameter("--interactive takes no --batch-size, --samples or --json")
    if not math.isfinite(temperature):
        raise typer.BadParameter("--temperature must be a finite number")
    if memory_snapshot and target_device.type != "cuda":
        raise typer.BadParameter("--memory-snapshot needs a CUDA GPU")
    if recipe is not None:
        check_recipe(recipe)
    _check_writable(profile, memory_snapshot, record)

    files = model_files(model, revision, trust_remote_code)
    config = ModelConfigs(files).causal_lm_config()
    tokenizer = load_tokenizer(files, config) if prompt_length else required_tokenizer(files, config)
    ids = prompt_tokens(config, tokenizer, prompt, chat or interactive, prompt_length, seed)
    context = _checked_context(config, ids, max_new_tokens, context, interactive)

    loaded = load_by_recipe(files, torch_dtype(dtype), target_device, recipe, kernel)
    with as_checkpoint_error(f"this {type(loaded).__name__} does not run on {batch_size} x {context} tokens"):
        capacity = round_up(context, _CACHE_MULTIPLE)
        sampling = Sampling(temperature, top_k)
        decoder = Decoder(loaded, batch_size, capacity, sampling, compile=compile, int8=kv_cache is KvCache.int8)
        end_tokens = set() if ignore_eos or prompt_length else eos_token_ids(loaded, tokenizer)
        runner = _Runner(decoder, tokenizer, batch_size, end_tokens)
        runner.run(ids, min(_WARM_UP_TOKENS, max_new_tokens))
    if target_device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(target_device)

    torch.manual_seed(seed)
    answer = partial(runner.run, new_tokens=max_new_tokens, print_text=not (json or prompt_length))
    if interactive:
        runs = list(converse(tokenizer, answer, max_prompt_tokens=context - max_new_tokens))
    else:
        runs = [answer(ids) for _ in range(samples)]
    if not runs:
        return
    command = _command_line(invocation, device=target_device, dtype=str(loaded.dtype).removeprefix("torch."))
    _print_and_record(build_report(runs, loaded, tokenizer, command), json, record)
    if profile:
        write_trace(profile, partial(runner.run, ids, max_new_tokens))
    if memory_snapshot:
        write_memory_snapshot(memory_snapshot, partial(runner.run, ids, max_new_tokens))


def _check_prompt_options(prompt: str | None, prompt_length: int | None, chat: bool, interactive: bool) -> None:
    """Raise if the options that give the prompt contradict each other, or the prompt is not text."""
    prompt_sources = [prompt is not None, prompt_length is not None, interactive]
    if prompt_sources.count(True) > 1:
        raise typer.BadParameter("give one of --prompt, --prompt-length, --interactive")
    # Python turns the bytes of an argument that are not UTF-8 into surrogates.
    if any("\ud800" <= character <= "\udfff" for character in prompt or ""):
        raise typer.BadParameter("--prompt is not UTF-8")
    if chat and prompt_length:
        raise typer.BadParameter("--chat needs a prompt of text")


def _check_writable(*paths: Path | None) -> None:
    """Raise now, and not after minutes of loading and compiling, if an output file cannot be written."""
    for path in filter(None, paths):
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()


def _checked_context(config: Any, ids: list[int], max_new_tokens: int, context: int | None, interactive: bool) -> int:
    """Return --context or its default, after checking that the prompt fits both the context and the model."""
    if not ids:
        raise typer.BadParameter("the prompt has no tokens")
    needed = len(ids) + max_new_tokens
    if context is None:
        context = min(_CHAT_CONTEXT, max_sequence_length(config)) if interactive else needed
    if needed > context:
        raise typer.BadParameter(f"the prompt and --max-new-tokens exceed the context of {context}")
    check_length(config, context)
    check_token_ids(config, ids)
    return context


def _command_line(invocation: typer.Context, **resolved: Any) -> str:
    """Return the command with every default spelled out, so that it means the same in a later release.

    `resolved` gives the values of the options whose defaults depend on the machine or the model.
    """
    values = invocation.params | resolved
    words = ["quantplug", str(invocation.info_name)]
    for parameter in invocation.command.params:
        value = values[parameter.name]
        flag = parameter.opts[0]
        if not flag.startswith("-"):
            words.append(str(value))
        elif value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return shlex.join(words)


def _print_and_record(report: dict[str, Any], json: bool, record: Path | None) -> None:
    """Print the report, and append it without the generated text to the file `record`, if there is one."""
    if json:
        print(to_json(report))
    else:
        rows = [(label, f"{report[key]:.4g}") for key, label in _FIGURES.items() if report[key] is not None]
        rows.append(("Kernels", ", ".join(report["kernels"]) or "none of quantplug's"))
        print_table(("Figure", "Value"), rows)
    if record:
        without_text = {key: value for key, value in report.items() if key not in ("tokens", "texts")}
        with record.open("a", encoding="utf-8") as file:
            print(to_json(without_text), file=file)
