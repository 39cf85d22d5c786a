"""Calibration samples, as token ids `[samples, length]`: cut from a file, or written by the model itself."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, as_checkpoint_error
from quantplug.hf.attention import attention_for_a_growing_cache
from quantplug.hf.calibration.blocks import copy_to, find_blocks, intercepting, outside, substituting
from quantplug.hf.calibration.sequential import evaluating
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import can_pack, matrices_of
from quantplug.hf.source import check_tokens, longest_sequence
from quantplug.logs import warn_once
from quantplug.packing import ceil_div
from quantplug.progress import progress_bar

logger = logging.getLogger(__name__)

SELF = "self"

_LENGTH = 256  # many short samples give a better model than a few long ones
_MIN_SAMPLES, _MAX_SAMPLES, _TOKENS_A_COLUMN = 16, 256, 16
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_MAX_CHARACTERS, _STRETCH = 1 << 22, 1 << 14  # of a longer text, only evenly spaced stretches are tokenized
_CACHE_BYTES = 3 << 30  # for the keys and values of the samples written together. With more, 8B would not fit 16 GiB
_MIN_ROUNDED = 1 << 20  # values. Smaller tensors, such as norms and routers, take little room and may be sensitive


def sample_shape(model: Any) -> tuple[int, int]:
    """Enough for the widest layer's Hessian, as far as time and memory allow. An expert sees only some tokens."""
    modules: list[Any] = [module for block in find_blocks(model) for module in block.modules() if can_pack(module)]
    columns = [max(w.shape[1] for w in matrices_of(m)) * (len(m.down_proj) if is_experts(m) else 1) for m in modules]
    if (length := min(_LENGTH, longest_sequence(model.config))) < 4:
        raise CheckpointError(f"the model's max_position_embeddings is {length}, which leaves no room for a sample")
    return min(max(ceil_div(_TOKENS_A_COLUMN * max(columns, default=0), length), _MIN_SAMPLES), _MAX_SAMPLES), length


def read_samples(path: Path, model: Any, tokenizer: Any) -> Tensor:
    """Evenly spaced windows of the file. Only the model's shapes are used."""
    if tokenizer is None:
        raise CheckpointError(f"the model has no tokenizer for {path}; calibrate on '{SELF}'")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"calibration takes '{SELF}' or a UTF-8 file, but cannot read {path}: {error}") from error
    if "\0" in text:
        raise CheckpointError(f"{path} is no UTF-8 text: it holds zero bytes")
    if path.suffix.lower() in _JSON_LINES:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        text = "\n\n".join(_document(line, tokenizer, f"{path}, line {number}") for number, line in lines)
    if len(text := text.strip()) > _MAX_CHARACTERS:
        starts = range(0, len(text), len(text) * _STRETCH // _MAX_CHARACTERS)
        text = "\n".join(text[start : start + _STRETCH] for start in starts)
    with as_checkpoint_error("the model's tokenizer fails"):
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    (count, length), start = sample_shape(model), _start(model.config, tokenizer)
    step = length - len(start)
    if (found := len(ids) // step) < _MIN_SAMPLES:
        raise CheckpointError(
            f"{path} has {len(ids)} tokens, but calibration needs {_MIN_SAMPLES * step}; add text, or use '{SELF}'"
        )
    if found < count:
        logger.warning("%s has %d tokens; %d, or '%s', would give a better model", path, len(ids), count * step, SELF)
    check_tokens(model.config, ids)
    count = min(count, found)
    spread = sorted(range(count), key=lambda index: index % (count // _MIN_SAMPLES))  # the first ones span the file too
    offsets = [index * found // count * step for index in spread]
    return torch.tensor([start + ids[offset : offset + step] for offset in offsets])


def _document(line: str, tokenizer: Any, place: str) -> str:
    with as_checkpoint_error(f"{place} is not JSON"):
        record = json.loads(line)
    match record:
        case {"messages": [_, *_] as messages} | ([_, *_] as messages) if all(map(_is_message, messages)):
            with as_checkpoint_error(f"{place}: the model's chat template does not take these messages"):
                return tokenizer.apply_chat_template(messages, tokenize=False)
        case {"text": str(text)} | str(text):
            return text
    raise CheckpointError(f'{place} needs "text", or "messages" that each have a "role" and a "content"')


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and ("content" in message or "tool_calls" in message)


def _start(config: Any, tokenizer: Any) -> list[int]:
    """The token that begins every text, if the model has one. Many configs name one that their tokenizer never adds."""
    if tokenizer is None:
        first: Any = getattr(config.get_text_config(), "bos_token_id", None)
        return [first] if first in range(config.get_text_config().vocab_size) else []
    return [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]


def write_samples(model: Any, tokenizer: Any, device: torch.device, seed: int) -> Tensor:
    """Each continues a random token, at temperature 1."""
    from transformers import GenerationConfig

    (count, length), blocks, config = sample_shape(model), find_blocks(model), model.config.get_text_config()
    dtype = torch.float32 if device.type == "cpu" else model.dtype  # most CPUs only emulate 16 bits
    batches = ceil_div(count * length * len(blocks) * 2 * _key_width(config) * dtype.itemsize, _CACHE_BYTES)
    start = torch.tensor(_start(model.config, tokenizer), dtype=torch.long).expand(count, -1)
    steps = length - start.shape[1] - 1
    # The model's own settings would narrow the samples, and end them early.
    settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=steps)
    with (
        evaluating(model, device),
        attention_for_a_growing_cache(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        patch.object(model, "generation_config", settings),
        # On a GPU, it would copy an expert's matrices for each of the many tokens.
        patch.object(model, "_optimize_model_for_decode", nullcontext, create=True),
        substituting(outside(model, blocks), partial(copy_to, device=device, dtype=dtype)),
        intercepting(blocks, _Int8Blocks(blocks, device, dtype).run),
        progress_bar(batches * steps, "Writing samples") as advance,
    ):

        def count_step(_: Tensor, scores: Tensor) -> Tensor:
            advance()
            return scores

        torch.manual_seed(seed)
        common = torch.randint(ceil_div(config.vocab_size, 6), (count, 1))  # vocabularies start with frequent tokens
        prompts = torch.cat([start, common], 1).to(device).chunk(batches)
        generate = partial(model.generate, logits_processor=[count_step])
        return torch.cat([generate(input_ids=ids, attention_mask=torch.ones_like(ids)) for ids in prompts]).cpu()


def _key_width(config: Any) -> int:
    """Of a token in one block, roughly."""
    stated = config.to_dict()  # as attributes, settings that vary by layer cannot be read
    if not (heads := stated.get("num_key_value_heads")):
        return config.hidden_size
    return heads * (stated.get("head_dim") or config.hidden_size // stated.get("num_attention_heads", heads))


class _Int8Blocks:
    """Every token needs every block. So they wait in 8 bits, on the device as far as they fit, and else on the host."""

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        largest = max(sum(each.numel() for each in block.parameters()) for block in blocks)
        self._reserve = 3 * _CACHE_BYTES // 2 + 2 * largest * dtype.itemsize
        self._stored: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def run(self, block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        with substituting(block.modules(), self._load):
            return forward(*arguments, **options)

    def _load(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stored:
            self._stored[tensor] = self._store(tensor)
        values, scales = self._stored[tensor]
        return values if scales is None else values.to(self._device) * scales

    def _store(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        values = copy_to(tensor, self._device, self._dtype)
        if values.numel() < _MIN_ROUNDED or not values.is_floating_point():
            return values, None
        scales = (values.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(values.dtype).tiny)
        codes = values.div_(scales).round_().clamp_(-127, 127).to(torch.int8)
        if self._device.type == "cuda" and _free_bytes(self._device) < self._reserve:
            warn_once(logger, "The model does not fit the GPU in 8 bits, so writing samples is slow. A file is faster")
            codes = codes.cpu()
        return codes, scales


def _free_bytes(device: torch.device) -> int:
    """With what torch holds but does not use, and within the share that it may take."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
