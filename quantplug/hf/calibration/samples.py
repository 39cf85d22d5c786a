"""Get calibration samples as `[samples, length]` token ids: cut them from a text, or have the model write them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from quantplug.errors import CheckpointError, OptionError
from quantplug.hf.calibration.blocks import copy_to, find_blocks, intercept_calls, modules_outside, substitute_tensors
from quantplug.hf.calibration.sequential import batches_of, calibration_mode
from quantplug.hf.corpus import HUB_CHARACTERS, read_text
from quantplug.hf.corpus.tokens import first_tokens, in_chunks, leading_tokens
from quantplug.hf.experts import is_experts
from quantplug.hf.modules import can_pack, matrices_of
from quantplug.hf.request import SELF
from quantplug.hf.text import check_token_ids, max_sequence_length, without_cudnn_attention
from quantplug.logs import warn_once
from quantplug.packing import ceil_div
from quantplug.progress import progress_bar

logger = logging.getLogger(__name__)

_SAMPLE_LENGTH = 256  # Many short samples give a better model than a few long ones.
_MIN_SAMPLE_LENGTH = 4
_MIN_SAMPLES = 16
_MAX_SAMPLES = 256
_TOKENS_PER_COLUMN = 16
# Of a long text, only evenly spaced excerpts are kept and tokenized. Large samples get more and longer ones.
_EXCERPTS = 256
_EXCERPT_CHARACTERS = 1 << 14
_CHARACTERS_PER_TOKEN = 8  # This is about twice what prose has.
# This bounds the KV cache of the samples that are written together. With more, an 8B model would not fit 16 GiB.
_KV_CACHE_BYTES = 3 << 30
# Tensors with fewer values, such as norms and routers, are not rounded: they take little room and may be sensitive.
_MIN_ROUNDED_VALUES = 1 << 20


def sample_shape(model: Any, count: int | None = None, length: int | None = None) -> tuple[int, int]:
    """Return the number of samples and their length, which are `count` and `length` where those are given.

    The defaults give enough tokens for the widest layer's Hessian, as far as time and memory allow. Raise if a given
    value cannot work, or if the model's context has no room for a sample.
    """
    limit = max_sequence_length(model.config)
    if limit < _MIN_SAMPLE_LENGTH:
        raise CheckpointError(f"the model's max_position_embeddings is {limit}, which leaves no room for a sample")
    if length is None:
        length = min(_SAMPLE_LENGTH, limit)
    _check_at_least(length, _MIN_SAMPLE_LENGTH, "the sample length")
    if length > limit:
        raise OptionError(f"a sample length of {length} is more than the {limit} tokens that the model takes")
    if count is None:
        layers = [module for block in find_blocks(model) for module in block.modules() if can_pack(module)]
        columns = max(map(_columns_to_calibrate, layers), default=0)
        tokens = min(_TOKENS_PER_COLUMN * columns, _MAX_SAMPLES * _SAMPLE_LENGTH)
        count = min(max(ceil_div(tokens, length), _MIN_SAMPLES), _MAX_SAMPLES)
    _check_at_least(count, 1, "the number of samples")
    return count, length


def _check_at_least(value: object, least: int, name: str) -> None:
    if not isinstance(value, int) or value < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}")


def _columns_to_calibrate(layer: Any) -> int:
    """Return the layer's largest input width, times the number of its experts, since each sees only some tokens."""
    columns = max(matrix.shape[1] for matrix in matrices_of(layer))
    return columns * len(layer.down_proj) if is_experts(layer) else columns


def read_samples(
    source: str | Path, model: Any, tokenizer: Any, count: int | None = None, length: int | None = None
) -> Tensor:
    """Return evenly spaced windows of a text source's tokens. The model's weights are not used, only its shapes.

    Raise if there is no tokenizer, or too little text for `count`. Without a `count`, raise only if there is far too
    little, and warn if more text would help.
    """
    if tokenizer is None:
        raise OptionError(f"the model has no tokenizer for {source}; calibrate on '{SELF}'")
    least = count or _MIN_SAMPLES
    wanted, length = sample_shape(model, count, length)
    prefix = _bos_prefix(model.config, tokenizer)
    window = length - len(prefix)
    characters = wanted * length * _CHARACTERS_PER_TOKEN
    excerpt_characters = max(_EXCERPT_CHARACTERS, 4 * length * _CHARACTERS_PER_TOKEN)
    excerpts = max(_EXCERPTS, 2 * ceil_div(characters, excerpt_characters))
    pieces = read_text(source, tokenizer, hub_characters=max(HUB_CHARACTERS, characters))
    ids = first_tokens(tokenizer, [_even_excerpts(pieces, excerpts, excerpt_characters)])

    available = len(ids) // window
    if available < least:
        raise OptionError(
            f"{source} has {len(ids)} tokens, but calibration needs {least * window} for {least} samples; "
            f"add text, ask for fewer or shorter samples, or use '{SELF}'"
        )
    if available < wanted:
        logger.warning(
            "%s has %d tokens; %d, or '%s', would give a better model", source, len(ids), wanted * window, SELF
        )
    check_token_ids(model.config, [*prefix, int(ids.max())])

    count = min(wanted, available)
    windows = ids[: available * window].view(available, window)[torch.arange(count) * available // count]
    samples = torch.cat([torch.tensor(prefix, dtype=torch.long).expand(count, -1), windows], 1)
    # The windows are interleaved, so that the first batch, which some steps use alone, spans the whole text too.
    stride = count // min(_MIN_SAMPLES, len(batches_of(samples)[0]))
    return samples[sorted(range(count), key=lambda index: index % stride)]


def _even_excerpts(pieces: Iterable[str], most: int, characters: int) -> str:
    """Return the whole text if `most` excerpts hold it, and otherwise at least half as many, evenly spaced.

    The text's length is not known in advance, so every other excerpt is dropped whenever there are too many.
    """
    kept = []
    stride = 1
    for index, excerpt in enumerate(in_chunks(dropwhile(str.isspace, pieces), characters)):
        if index % stride == 0:
            kept.append(excerpt)
        if len(kept) > most:
            kept = kept[::2]
            stride *= 2
    return ("" if stride == 1 else "\n").join(kept).strip()


def _bos_prefix(config: Any, tokenizer: Any) -> list[int]:
    """Return the tokens that begin every text, which as a rule are none or BOS.

    The tokenizer decides where there is one, because many configs name a token that their tokenizer never adds.
    """
    if tokenizer is not None:
        return leading_tokens(tokenizer)
    text_config = config.get_text_config()
    bos_token_id: Any = getattr(text_config, "bos_token_id", None)
    return [bos_token_id] if bos_token_id in range(text_config.vocab_size) else []


def write_samples(
    model: Any, tokenizer: Any, device: torch.device, seed: int, count: int | None = None, length: int | None = None
) -> Tensor:
    """Return samples that the model writes at temperature 1, each continuing a random token."""
    from transformers import GenerationConfig

    count, length = sample_shape(model, count, length)
    blocks = find_blocks(model)
    config = model.config.get_text_config()
    dtype = torch.float32 if device.type == "cpu" else model.dtype  # Most CPUs only emulate 16 bits.
    cache_bytes = count * length * len(blocks) * 2 * _key_width(config) * dtype.itemsize
    batches = min(ceil_div(cache_bytes, _KV_CACHE_BYTES), count)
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
