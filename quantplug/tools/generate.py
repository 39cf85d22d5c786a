"""Build prompts for the decoder, time its runs, and report what they cost."""

import datetime
import sys
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from quantplug import settings
from quantplug.errors import CheckpointError, OptionError, as_checkpoint_error, printable
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import output_head, token_embedding
from quantplug.hf.text import check_length, tokenize
from quantplug.layers import PackedModule, QuantExperts
from quantplug.version import __version__

DEFAULT_PROMPT = "Hello, my name is"


@dataclass(frozen=True)
class Run:
    """The tokens that one run generated, and how long it took."""

    tokens: list[list[int]]  # Each sequence's new tokens go up to its end token, and include it.
    first_token_seconds: float
    seconds: float

    @property
    def steps(self) -> int:
        """Return the number of forward passes, which is the length of the longest sequence."""
        return max(map(len, self.tokens))


def prompt_tokens(
    config: Any, tokenizer: Any, prompt: str | None, is_chat: bool, random_length: int | None, seed: int
) -> list[int]:
    """Return `random_length` random tokens if that is given, and otherwise the tokens of the prompt or the default.

    Refuse a `random_length` that the model cannot take.
    """
    if random_length:
        check_length(config, random_length)
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(config.get_text_config().vocab_size, (random_length,), generator=generator).tolist()
    prompt = DEFAULT_PROMPT if prompt is None else prompt
    if is_chat:
        return chat_tokens(tokenizer, [{"role": "user", "content": prompt}])
    return tokenize(tokenizer, prompt)


def chat_tokens(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    """Return the tokens of a chat, ending where the assistant is to answer. Raise if there is no chat template."""
    if not tokenizer.chat_template:
        raise OptionError("this model has no chat template; give it a plain --prompt")
    with as_checkpoint_error("the model's chat template fails"):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def detokenize(tokenizer: Any, tokens: list[int]) -> str:
    """Return the tokens' text, without special tokens."""
    return tokenizer.decode(tokens, skip_special_tokens=True)


def eos_token_ids(model: Any, tokenizer: Any) -> set[int]:
    """Return the tokens that end a sequence, according to the generation config or the tokenizer.

    Refuse a config whose value is no token or list of tokens.
    """
    configured = model.generation_config.eos_token_id
    tokens = configured if isinstance(configured, list) else [configured]
    tokens = [token for token in (*tokens, tokenizer.eos_token_id) if token is not None]
    if not all(isinstance(token, int) for token in tokens):
        raise CheckpointError(
            f"the model's eos_token_id is {configured!r:.80}, but must be a token or a list of tokens"
        )
    return set(tokens)


def timed_run(
    stream: Iterable[list[int]], end_tokens: Collection[int] = (), on_token: Callable[[int], object] | None = None
) -> Run:
    """Read a decoder's stream until every sequence has ended, and time it.

    `on_token` is called with each new token of the first sequence.
    """
    sequences: list[list[int]] = []
    first_token_seconds = 0.0
    start = time.perf_counter()
    for step in stream:
        if not sequences:
            first_token_seconds = time.perf_counter() - start
            sequences = [[] for _ in step]
        for sequence, token in zip(sequences, step, strict=True):
            if sequence and sequence[-1] in end_tokens:
                continue
            sequence.append(token)
            if on_token and sequence is sequences[0]:
                on_token(token)
        if all(sequence[-1] in end_tokens for sequence in sequences):
            break
    return Run(sequences, first_token_seconds, time.perf_counter() - start)


def streamed_run(stream: Iterable[list[int]], end_tokens: Collection[int], tokenizer: Any) -> Run:
    """Do a `timed_run`, and print the first sequence's text as it comes."""
    from transformers import TextStreamer

    class PrintableStreamer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    streamer = PrintableStreamer(tokenizer, skip_special_tokens=True)
    run = timed_run(stream, end_tokens, lambda token: streamer.put(torch.tensor([token])))
    streamer.end()
    return run


def build_report(runs: list[Run], model: Any, tokenizer: Any, command: str) -> dict[str, Any]:
    """Return what `generate --json` prints: the figures, the setup that gave them, and the generated text."""
    sequences = [tokens for run in runs for tokens in run.tokens]
    packed = [module for module in model.modules() if isinstance(module, PackedModule)]
    return {
        **summarize(runs, model),
        "kernels": sorted({kernel for module in packed for kernel in module.kernels}),
        "command": settings.as_shell_prefix() + command,
        "hardware": torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type,
        "versions": {"quantplug": __version__, "torch": torch.__version__},
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "tokens": sequences,
        "texts": None if tokenizer is None else [detokenize(tokenizer, tokens) for tokens in sequences],
    }


def summarize(runs: list[Run], model: Any) -> dict[str, float | None]:
    """Return the speed and memory figures over all runs. Decoding's are None if no run got past its first token."""
    sequences = [tokens for run in runs for tokens in run.tokens]
    total_tokens = sum(map(len, sequences))
    total_seconds = sum(run.seconds for run in runs)
    prefill_seconds = sum(run.first_token_seconds for run in runs)

    # A sequence's first token comes from the prefill, and so does not count as decoding.
    decode_tokens = total_tokens - len(sequences)
    decode_steps = sum(run.steps - 1 for run in runs)
    decode_seconds = total_seconds - prefill_seconds
    decode_bytes = decode_steps * weight_bytes_per_step(model, batch=len(runs[0].tokens))

    peak_bytes = peak_memory(model.device)
    return {
        "time_to_first_token_s": prefill_seconds / len(runs),
        "decode_tokens_per_s": decode_tokens / decode_seconds if decode_steps else None,
        "total_tokens_per_s": total_tokens / total_seconds,
        "achieved_gb_per_s": decode_bytes / decode_seconds / 1e9 if decode_steps else None,
        "peak_memory_gb": None if peak_bytes is None else peak_bytes / 1e9,
        "model_size_gb": size_of(model) / 1e9,
    }


def size_of(module: nn.Module) -> int:
    """Return the bytes of a module's parameters and buffers."""
    return sum(map(_stored_bytes, (*module.parameters(), *module.buffers())))


def weight_bytes_per_step(model: Any, batch: int) -> float:
    """Return the expected bytes of weights that one decoding step reads.

    An embedding is only looked up, so it counts only if the head shares it. Experts count by their chance to be used.
    """
    total = float(size_of(model))
    embedding = token_embedding(model)
    if isinstance(embedding, PackedModule) or embedding.weight is not getattr(output_head(model), "weight", None):
        total -= size_of(embedding)
    experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", 0)
    if not experts_per_token:
        return total
    for module in model.modules():
        if isinstance(module, QuantExperts) or is_experts(module):
            num_experts = module.num_experts if isinstance(module, QuantExperts) else len(module.down_proj)
            chance_unused = (1 - experts_per_token / num_experts) ** batch
            total -= size_of(module) * chance_unused
    return total


def peak_memory(device: torch.device) -> int | None:
    """Return the most bytes that torch has reserved on a GPU, or else the process's peak resident size if known."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def write_trace(path: Path, run: Callable[[], object]) -> None:
    """Call `run` under torch's profiler, and write a Chrome trace."""
    with torch.profiler.profile() as profile:
        run()
    profile.export_chrome_trace(str(path))


def write_memory_snapshot(path: Path, run: Callable[[], object]) -> None:
    """Call `run` while torch records its CUDA allocations, and write a snapshot of them."""
    torch.cuda.memory._record_memory_history()
    try:
        run()
        torch.cuda.memory._dump_snapshot(str(path))
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def _stored_bytes(tensor: Tensor) -> int:
    """Return the bytes that a tensor really takes. torchao's tensors are wrappers around those that hold the data."""
    if is_traceable_wrapper_subclass(tensor):
        inner_names, _ = tensor.__tensor_flatten__()
        return sum(_stored_bytes(getattr(tensor, name)) for name in inner_names)
    return tensor.numel() * tensor.element_size()
