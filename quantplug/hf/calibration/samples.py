"""Get calibration samples as `[samples, length]` token ids: cut them from a file, or have the model write them."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, OptionError
from quantplug.hf.calibration.blocks import copy_to, find_blocks, intercept_calls, modules_outside, substitute_tensors
from quantplug.hf.calibration.sequential import calibration_mode
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import can_pack, matrices_of
from quantplug.hf.text import check_token_ids, max_sequence_length, tokenize, without_cudnn_attention
from quantplug.logs import warn_once
from quantplug.packing import ceil_div
from quantplug.progress import progress_bar

logger = logging.getLogger(__name__)

SELF = "self"

_SAMPLE_LENGTH = 256  # Many short samples give a better model than a few long ones.
_MIN_SAMPLES = 16
_MAX_SAMPLES = 256
_TOKENS_PER_COLUMN = 16
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Of a text that is longer than this, only evenly spaced excerpts are tokenized.
_MAX_CHARACTERS = 1 << 22
_EXCERPT_CHARACTERS = 1 << 14
# This bounds the KV cache of the samples that are written together. With more, an 8B model would not fit 16 GiB.
_KV_CACHE_BYTES = 3 << 30
# Tensors with fewer values, such as norms and routers, are not rounded: they take little room and may be sensitive.
_MIN_ROUNDED_VALUES = 1 << 20


def sample_shape(model: Any) -> tuple[int, int]:
    """Return the number of samples and their length.

    They give enough tokens for the widest layer's Hessian, as far as time and memory allow. Raise if the model's
    context has no room for a sample.
    """
    length = min(_SAMPLE_LENGTH, max_sequence_length(model.config))
    if length < 4:
        raise CheckpointError(f"the model's max_position_embeddings is {length}, which leaves no room for a sample")
    layers = [module for block in find_blocks(model) for module in block.modules() if can_pack(module)]
    columns = max(map(_columns_to_calibrate, layers), default=0)
    count = ceil_div(_TOKENS_PER_COLUMN * columns, length)
    return min(max(count, _MIN_SAMPLES), _MAX_SAMPLES), length


def _columns_to_calibrate(layer: Any) -> int:
    """Return the layer's largest input width, times the number of its experts, since each sees only some tokens."""
    columns = max(matrix.shape[1] for matrix in matrices_of(layer))
    return columns * len(layer.down_proj) if is_experts(layer) else columns


def read_samples(path: Path, model: Any, tokenizer: Any) -> Tensor:
    """Return evenly spaced windows of a file's tokens. The model's weights are not used, only its shapes.

    Raise if there is no tokenizer or far too little text, and warn if more text would help.
    """
    if tokenizer is None:
        raise OptionError(f"the model has no tokenizer for {path}; calibrate on '{SELF}'")
    ids = tokenize(tokenizer, _read_text(path, tokenizer), add_special_tokens=False)

    wanted, length = sample_shape(model)
    prefix = _bos_prefix(model.config, tokenizer)
    window = length - len(prefix)
    available = len(ids) // window
    if available < _MIN_SAMPLES:
        raise OptionError(
            f"{path} has {len(ids)} tokens, but calibration needs {_MIN_SAMPLES * window}; add text, or use '{SELF}'"
        )
    if available < wanted:
        logger.warning(
            "%s has %d tokens; %d, or '%s', would give a better model", path, len(ids), wanted * window, SELF
        )
    check_token_ids(model.config, ids)

    count = min(wanted, available)
    # The windows are interleaved, so that the first batch, which some steps use alone, spans the whole file too.
    stride = count // _MIN_SAMPLES
    order = sorted(range(count), key=lambda index: index % stride)
    offsets = [(index * available // count) * window for index in order]
    return torch.tensor([prefix + ids[offset : offset + window] for offset in offsets])


def _read_text(path: Path, tokenizer: Any) -> str:
    """Return the text of a plain or JSON-lines file, cut down to excerpts if it is very long.

    Raise OptionError if it cannot be read as UTF-8.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OptionError(f"calibration takes '{SELF}' or a UTF-8 file, but cannot read {path}: {error}") from error
    if "\0" in text:
        raise OptionError(f"{path} is no UTF-8 text: it holds zero bytes")
    if path.suffix.lower() in _JSON_LINES_SUFFIXES:
        lines = enumerate(text.split("\n"), 1)
        records = (_record_text(line, tokenizer, f"{path}, line {number}") for number, line in lines if line.strip())
        text = "\n\n".join(records)
    text = text.strip()
    if len(text) <= _MAX_CHARACTERS:
        return text
    stride = len(text) * _EXCERPT_CHARACTERS // _MAX_CHARACTERS
    return "\n".join(text[start : start + _EXCERPT_CHARACTERS] for start in range(0, len(text), stride))


def _record_text(line: str, tokenizer: Any, place: str) -> str:
    """Return the text of one JSON line, which holds a text or a chat. `place` names the line in errors."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{place} is not JSON: {error}") from error
    messages = record.get("messages") if isinstance(record, dict) else record
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise OptionError(
                f"{place}: the model's chat template does not take these messages: {error!s:.300}"
            ) from error
    text = record.get("text") if isinstance(record, dict) else record
    if isinstance(text, str):
        return text
    raise OptionError(f'{place} needs "text", or "messages" that each have a "role" and a "content"')


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and ("content" in message or "tool_calls" in message)


def _bos_prefix(config: Any, tokenizer: Any) -> list[int]:
    """Return a list of the token that begins every text, or an empty list if the model has none.

    The tokenizer decides where there is one, because many configs name a token that their tokenizer never adds.
    """
    if tokenizer is not None:
        added = tokenizer("")["input_ids"]
        return added[:1] if added and added[0] == tokenizer.bos_token_id else []
    text_config = config.get_text_config()
    bos_token_id: Any = getattr(text_config, "bos_token_id", None)
    return [bos_token_id] if bos_token_id in range(text_config.vocab_size) else []


def write_samples(model: Any, tokenizer: Any, device: torch.device, seed: int) -> Tensor:
    """Return samples that the model writes at temperature 1, each continuing a random token."""
    from transformers import GenerationConfig

    count, length = sample_shape(model)
    blocks = find_blocks(model)
    config = model.config.get_text_config()
    dtype = torch.float32 if device.type == "cpu" else model.dtype  # Most CPUs only emulate 16 bits.
    cache_bytes = count * length * len(blocks) * 2 * _key_width(config) * dtype.itemsize
    batches = ceil_div(cache_bytes, _KV_CACHE_BYTES)
    prefix = torch.tensor(_bos_prefix(model.config, tokenizer), dtype=torch.long).expand(count, -1)
    new_tokens = length - prefix.shape[1] - 1
    # The model's generation config would narrow the samples, and end them early.
    settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=new_tokens)
    with (
        calibration_mode(model, device),
        without_cudnn_attention(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        patch.object(model, "generation_config", settings),
        # The experts keep their implementation. On a GPU, `generate` in transformers 5.17 to 5.25 would switch them
        # to "batched_mm", which copies an expert's matrices for each of the many tokens.
        patch.object(model, "set_experts_implementation", lambda _: None),
        substitute_tensors(modules_outside(model, blocks), partial(copy_to, device=device, dtype=dtype)),
        intercept_calls(blocks, _Int8Blocks(blocks, device, dtype).run),
        progress_bar(batches * new_tokens, "Writing samples") as advance,
    ):

        def count_step(_: Tensor, scores: Tensor) -> Tensor:
            advance()
            return scores

        torch.manual_seed(seed)
        # Vocabularies start with their frequent tokens.
        first_tokens = torch.randint(ceil_div(config.vocab_size, 6), (count, 1))
        prompts = torch.cat([prefix, first_tokens], 1).to(device)
        samples = [
            model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=[count_step])
            for ids in prompts.chunk(batches)
        ]
        return torch.cat(samples).cpu()


def _key_width(config: Any) -> int:
    """Estimate how many values one token's keys take in one block."""
    fields = config.to_dict()  # Settings that vary by layer cannot be read as attributes.
    kv_heads = fields.get("num_key_value_heads")
    if not kv_heads:
        return config.hidden_size
    head_dim = fields.get("head_dim") or config.hidden_size // fields.get("num_attention_heads", kv_heads)
    return kv_heads * head_dim


class _Int8Blocks:
    """A store of the blocks' tensors in int8: on the device as far as they fit, and otherwise on the host.

    Generating needs every block for every token, so loading them in full each time would be slow.
    """

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        largest_block = max(sum(parameter.numel() for parameter in block.parameters()) for block in blocks)
        # This much of the device stays free, for the KV cache and for a dequantized block.
        self._reserved_bytes = 3 * _KV_CACHE_BYTES // 2 + 2 * largest_block * dtype.itemsize
        self._stored: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def run(self, block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Run a block with its tensors dequantized on the device."""
        with substitute_tensors(block.modules(), self._load):
            return forward(*arguments, **options)

    def _load(self, tensor: Tensor) -> Tensor:
        """Return the tensor's stand-in on the device, and store the tensor first if it is new."""
        if tensor not in self._stored:
            self._stored[tensor] = self._quantize(tensor)
        values, scales = self._stored[tensor]
        return values if scales is None else values.to(self._device) * scales

    def _quantize(self, tensor: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return int8 codes and row scales, or a plain copy and None for a tensor that is small or no float."""
        values = copy_to(tensor, self._device, self._dtype)
        if values.numel() < _MIN_ROUNDED_VALUES or not values.is_floating_point():
            return values, None
        scales = (values.abs().amax(-1, keepdim=True) / 127).clamp(min=torch.finfo(values.dtype).tiny)
        codes = values.div_(scales).round_().clamp_(-127, 127).to(torch.int8)
        if self._device.type == "cuda" and _free_bytes(self._device) < self._reserved_bytes:
            warn_once(logger, "The model does not fit the GPU in 8 bits, so writing samples is slow. A file is faster")
            codes = codes.cpu()
        return codes, scales


def _free_bytes(device: torch.device) -> int:
    """Return how much more torch can allocate, counting its unused cache and respecting its memory fraction."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
