"""What a run of the decoder cost."""

import sys
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quantplug.hf.experts import is_experts
from quantplug.hf.ties import output_head, token_embedding
from quantplug.layers import PackedModule, QuantExperts


@dataclass(frozen=True)
class Run:
    tokens: list[list[int]]  # each sequence's, up to and with its end token
    first_token_seconds: float
    seconds: float

    @property
    def steps(self) -> int:
        return max(map(len, self.tokens))


def timed_run(
    stream: Iterable[list[int]], end_tokens: Collection[int] = (), show: Callable[[list[int]], object] = len
) -> Run:
    """`show` gets the first sequence, as it grows."""
    sequences: list[list[int]] = []
    start, first = time.perf_counter(), 0.0
    for step in stream:
        first, sequences = first or time.perf_counter() - start, sequences or [[] for _ in step]
        for sequence, token in zip(sequences, step, strict=True):
            if not sequence or sequence[-1] not in end_tokens:
                sequence.append(token)
        show(sequences[0])
        if all(sequence[-1] in end_tokens for sequence in sequences):
            break
    return Run(sequences, first, time.perf_counter() - start)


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


def _stored_bytes(tensor: Tensor) -> int:
    """torchao's tensors wrap the ones that hold their bytes."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return sum(_stored_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.numel() * tensor.element_size()
