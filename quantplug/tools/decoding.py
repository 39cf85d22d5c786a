"""Decode tokens in a loop that keeps the GPU busy. When compiled, each token is one replay of a CUDA graph."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from quantplug.errors import OptionError
from quantplug.hf.text import without_cudnn_attention

_WARM_UP_STEPS = 2
_STATIC_CACHE_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "global"}


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen."""

    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0  # 0 keeps all tokens.

    def __call__(self, logits: Tensor) -> Tensor:
        """Choose `[batch, 1]` tokens from `[batch, vocabulary]` logits, without waiting for the device."""
        if not self.temperature:
            return logits.argmax(-1, keepdim=True)
        top_ids = None
        if self.top_k:
            logits, top_ids = logits.topk(min(self.top_k, logits.shape[-1]))
        # This is the Gumbel-max trick: the largest logit after adding noise is a sample from the softmax.
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_().log()
        chosen = (logits.float() - self.temperature * noise).argmax(-1, keepdim=True)
        return chosen if top_ids is None else top_ids.gather(-1, chosen)


class Decoder:
    """A decoding loop for a batch of prompts of equal length. `capacity` bounds the prompt plus the new tokens."""

    def __init__(
        self, model: Any, batch: int, capacity: int, sampling: Sampling, *, compile: bool = False, int8: bool = False
    ) -> None:
        self._model = model
        self._sampling = sampling
        self.capacity = capacity
        parameters = inspect.signature(model.forward).parameters
        self._cache_argument = next((name for name in ("cache", "past_key_values") if name in parameters), "")
        if not self._cache_argument or not model._supports_default_dynamic_cache():
            raise OptionError(f"{type(model).__name__} takes no KV cache of the usual kind; use its own generate()")
        self._forward_options: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in parameters:
            self._forward_options["logits_to_keep"] = 1
        self._has_static_cache = compile or int8
        self._cache: Any = _static_cache(model.config, capacity, int8) if self._has_static_cache else None
        # The latest tokens stay at one address, so that a CUDA graph can read and write them.
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self._step = self._compile_step() if compile else self._eager_step

    @torch.no_grad()
    def stream(self, prompts: Tensor, new_tokens: int) -> Iterator[list[int]]:
        """Yield each step's new tokens, one for each prompt. Raise if they would not fit the cache."""
        if prompts.shape[1] + new_tokens > self.capacity:
            raise OptionError(f"{prompts.shape[1]} + {new_tokens} tokens do not fit a cache of {self.capacity}")
        self._reset_cache()
        self._advance(prompts.to(self._tokens.device), self._logits)
        wait_for_first = self._start_fetch()
        yield wait_for_first()  # The first token does not lag, since the time to it is measured.

        lag = 1 if self._tokens.is_cuda else 0  # A GPU runs one step ahead of the reader.
        pending = []
        for _ in range(new_tokens - 1):
            self._step()
            pending.append(self._start_fetch())
            if len(pending) > lag:
                wait = pending.pop(0)
                yield wait()
        for wait in pending:
            yield wait()

    def _logits(self, ids: Tensor) -> Tensor:
        """Feed `ids` to the model and its cache, and return the logits of the last position."""
        cache = {self._cache_argument: self._cache}
        return self._model(input_ids=ids, **cache, **self._forward_options).logits[:, -1]

    def _advance(self, ids: Tensor, compute_logits: Callable[[Tensor], Tensor]) -> None:
        """Sample the tokens that follow `ids` into `self._tokens`."""
        with nullcontext() if self._has_static_cache else without_cudnn_attention():
            self._tokens.copy_(self._sampling(compute_logits(ids)))

    def _eager_step(self) -> None:
        self._advance(self._tokens, self._logits)

    def _reset_cache(self) -> None:
        if self._has_static_cache:
            self._cache.reset()
        else:
            self._cache = DynamicCache(config=self._model.config)

    def _start_fetch(self) -> Callable[[], list[int]]:
        """Start to copy the latest tokens to the host, and return a function that waits for them and returns them."""
        if not self._tokens.is_cuda:
            tokens = self._tokens.flatten().tolist()
            return lambda: tokens
        on_host = self._tokens.to("cpu", non_blocking=True)
        arrived = torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(self._tokens.device))

        def wait() -> list[int]:
            arrived.synchronize()
            return on_host.flatten().tolist()

        return wait

    @torch.no_grad()
    def _compile_step(self) -> Callable[[], object]:
        """Compile one decoding step, and return a function that runs it. On a GPU, that replays a CUDA graph."""
        # torchao's recipes turn this tuning on for the whole process, so for fairness all recipes get it.
        options: dict[str, Any] = {"coordinate_descent_tuning": self._tokens.is_cuda}
        compiled = torch.compile(self._logits, fullgraph=True, dynamic=False, options=options)

        def step() -> None:
            self._advance(self._tokens, compiled)

        self._eager_step()  # The cache allocates on its first use.
        for _ in range(_WARM_UP_STEPS):
            self._reset_cache()
            try:
                step()
            except TorchDynamoException as error:
                kind = type(self._model).__name__
                reason = " ".join(str(error).split())[:200]
                raise OptionError(f"torch cannot compile {kind}, so run it uncompiled: {reason}") from error
        if not self._tokens.is_cuda:
            return step
        self._reset_cache()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._tokens.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            step()
        self._compiled = compiled  # It owns constants that the graph reads, so it must stay alive.
        return graph.replay


class Int8Layer(StaticLayer):
    """One layer of a static KV cache that holds int8 codes, with one scale for each token and head."""

    def __init__(self, max_cache_len: int) -> None:
        super().__init__(max_cache_len)
        self.scales = StaticLayer(max_cache_len)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append the new keys and values, and return the whole cache dequantized."""
        key_codes, key_scales = _quantize_int8(keys)
        value_codes, value_scales = _quantize_int8(values)
        all_key_codes, all_value_codes = super().update(key_codes, value_codes)
        all_key_scales, all_value_scales = self.scales.update(key_scales, value_scales)
        return (all_key_codes * all_key_scales).to(keys.dtype), (all_value_codes * all_value_scales).to(keys.dtype)

    def reset(self) -> None:
        """Empty the cache, and keep its memory."""
        super().reset()
        self.scales.reset()


def _quantize_int8(states: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes, and a float32 scale for each vector along the last dimension."""
    scales = (states.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-20)
    return (states / scales).round().to(torch.int8), scales


def _static_cache(config: Any, capacity: int, int8: bool) -> Any:
    """Build a KV cache of a fixed size, in which every layer holds all tokens.

    Sliding windows are left to the masks, because transformers' sliding layers count tokens on the host, which a CUDA
    graph cannot replay. Raise OptionError for a kind of layer that it cannot serve.
    """
    config = config.get_text_config(decoder=True)
    layer_types = set(getattr(config, "layer_types", None) or ())
    # GPT-Neo lists its types here. Its local layers count their window back from the end of the cache, filled or not.
    layer_types.update(getattr(config, "attention_layers", ()))
    if unsupported := layer_types - _STATIC_CACHE_LAYER_TYPES:
        raise OptionError(f"a static or 8-bit cache cannot serve layers of the kind {min(unsupported)}")
    layer_class = Int8Layer if int8 else StaticLayer
    return Cache(layers=[layer_class(capacity) for _ in range(config.num_hidden_layers)])
