"""Prompts for the decoder, and what a run of it cost."""

import datetime
import sys
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from quantplug import settings
from quantplug.errors import CheckpointError, as_checkpoint_error, printable
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import output_head, token_embedding
from quantplug.hf.source import check_length, tokens_of
from quantplug.layers import PackedModule, QuantExperts
from quantplug.version import __version__

DEFAULT_PROMPT = "Hello, my name is"


@dataclass(frozen=True)
class Run:
    tokens: list[list[int]]  # each sequence's, up to and with its end token
    first_token_seconds: float
    seconds: float

    @property
    def steps(self) -> int:
        return max(map(len, self.tokens))


def prompt_tokens(
    config: Any, tokenizer: Any, prompt: str | None, is_chat: bool, length: int | None, seed: int
) -> list[int]:
    if length:
        check_length(config, length)
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(config.get_text_config().vocab_size, (length,), generator=generator).tolist()
    prompt = DEFAULT_PROMPT if prompt is None else prompt
    if is_chat:
        return chat_tokens(tokenizer, [{"role": "user", "content": prompt}])
    return tokens_of(tokenizer, prompt)


def text_of(tokenizer: Any, tokens: list[int]) -> str:
    return tokenizer.decode(tokens, skip_special_tokens=True)


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    stated = model.generation_config.eos_token_id
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id]
    if not all(isinstance(token, int | None) for token in tokens):
        raise CheckpointError(f"the model's eos_token_id is {stated!r:.80}, but must be a token or a list of tokens")
    return set(tokens) - {None}


def chat_tokens(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    if not tokenizer.chat_template:
        raise CheckpointError("this model has no chat template; give it a plain --prompt")
    with as_checkpoint_error("the model's chat template fails"):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def timed_run(
    stream: Iterable[list[int]], end_tokens: Collection[int] = (), show: Callable[[int], object] = int
) -> Run:
    """`show` gets each new token of the first sequence."""
    sequences: list[list[int]] = []
    start, first = time.perf_counter(), 0.0
    for step in stream:
        first, sequences = first or time.perf_counter() - start, sequences or [[] for _ in step]
        for sequence, token in zip(sequences, step, strict=True):
            if not sequence or sequence[-1] not in end_tokens:
                sequence.append(token)
                if sequence is sequences[0]:
                    show(token)
        if all(sequence[-1] in end_tokens for sequence in sequences):
            break
    return Run(sequences, first, time.perf_counter() - start)


def streamed_run(stream: Iterable[list[int]], end_tokens: Collection[int], tokenizer: Any) -> Run:
    """As `timed_run`, and prints the first sequence's text as it comes."""
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    streamer = Streamer(tokenizer, skip_special_tokens=True)
    run = timed_run(stream, end_tokens, lambda token: streamer.put(torch.tensor([token])))
    streamer.end()
    return run


def results_of(runs: list[Run], model: Any, tokenizer: Any, command: str) -> dict[str, Any]:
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
        "texts": None if tokenizer is None else [text_of(tokenizer, tokens) for tokens in sequences],
    }


def summarize(runs: list[Run], model: Any) -> dict[str, float | None]:
    """Over all runs. The figures of decoding are None if no run got past its first token."""
    tokens, seconds = sum(len(each) for run in runs for each in run.tokens), sum(run.seconds for run in runs)
    waiting, steps = sum(run.first_token_seconds for run in runs), sum(run.steps - 1 for run in runs)
    decoded, step_bytes = tokens - sum(len(run.tokens) for run in runs), bytes_a_step(model, len(runs[0].tokens))
    peak = peak_memory(model.device)
    return {
        "time_to_first_token_s": waiting / len(runs),
        "decode_tokens_per_s": decoded / (seconds - waiting) if steps else None,
        "total_tokens_per_s": tokens / seconds,
        "achieved_gb_per_s": steps * step_bytes / (seconds - waiting) / 1e9 if steps else None,
        "peak_memory_gb": None if peak is None else peak / 1e9,
        "model_size_gb": size_of(model) / 1e9,
    }


def size_of(module: nn.Module) -> int:
    return sum(map(_stored_bytes, (*module.parameters(), *module.buffers())))


def bytes_a_step(model: Any, batch: int) -> float:
    """Of weights: not the embedding, which is only looked up, nor the experts that a step is likely to pass over."""
    embedding, head, total = token_embedding(model), output_head(model), float(size_of(model))
    if isinstance(embedding, PackedModule) or embedding.weight is not getattr(head, "weight", None):
        total -= size_of(embedding)
    routed = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
    for module in model.modules() if routed else ():
        if isinstance(module, QuantExperts) or is_experts(module):
            count = module.num_experts if isinstance(module, QuantExperts) else len(module.down_proj)
            total -= size_of(module) * (1 - routed / count) ** batch
    return total


def peak_memory(device: torch.device) -> int | None:
    """What torch has reserved on a GPU; elsewhere, the largest resident size of the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def write_trace(path: Path, run: Callable[[], object]) -> None:
    with torch.profiler.profile() as profile:
        run()
    profile.export_chrome_trace(str(path))


def write_memory_snapshot(path: Path, run: Callable[[], object]) -> None:
    torch.cuda.memory._record_memory_history()
    try:
        run()
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def _stored_bytes(tensor: Tensor) -> int:
    """torchao's tensors wrap the ones that hold their bytes."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(_stored_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.numel() * tensor.element_size()
