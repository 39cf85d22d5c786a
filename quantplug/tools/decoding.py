"""A decoding loop that keeps the GPU busy: compiled, each token is one replay of a CUDA graph."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from quantplug.errors import CheckpointError
from quantplug.hf.attention import attention_for_a_growing_cache

_WARM_STEPS = 2
_ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention", "global"}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all

    def __call__(self, logits: Tensor) -> Tensor:
        """`[batch, vocabulary]` -> `[batch, 1]`, with no wait for the device."""
        if not self.temperature:
            return logits.argmax(-1, keepdim=True)
        ids = None
        if self.top_k:
            logits, ids = logits.topk(min(self.top_k, logits.shape[-1]))
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_().log()
        chosen = (logits.float() - self.temperature * noise).argmax(-1, keepdim=True)  # Gumbel's trick
        return chosen if ids is None else ids.gather(-1, chosen)


class Decoder:
    """For prompts of equal length. `capacity` bounds the prompt and the new tokens together."""

    def __init__(
        self, model: Any, batch: int, capacity: int, sampling: Sampling, *, compile: bool = False, int8: bool = False
    ) -> None:
        self._model, self._sampling, self.capacity = model, sampling, capacity
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "past_key_values") if name in accepted), "")
        if not self._cache_name or not model._supports_default_dynamic_cache():
            raise CheckpointError(f"{type(model).__name__} takes no KV cache of the usual kind; use its own generate()")
        self._options = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in accepted else {})
        self._is_static = compile or int8
        self._cache: Any = _static_cache(model.config, capacity, int8) if self._is_static else None
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self._step: Callable[[], object] = self._compile() if compile else lambda: self._advance(self._tokens)

    @torch.no_grad()
    def stream(self, prompts: Tensor, new_tokens: int) -> Iterator[list[int]]:
        """Yields each step's tokens, one a prompt."""
        if prompts.shape[1] + new_tokens > self.capacity:
            raise ValueError(f"{prompts.shape[1]} + {new_tokens} tokens do not fit a cache of {self.capacity}")
        self._restart()
        self._advance(prompts.to(self._tokens.device))
        yield self._fetch()()  # at once, since the time to the first token counts
        pending = []
        for _ in range(new_tokens - 1):
            self._step()
            pending.append(self._fetch())
            if len(pending) > self._tokens.is_cuda:  # a GPU runs one step ahead of the reader
                yield pending.pop(0)()
        yield from (wait() for wait in pending)

    def _logits(self, ids: Tensor) -> Tensor:
        return self._model(input_ids=ids, **{self._cache_name: self._cache}, **self._options).logits[:, -1]

    def _advance(self, ids: Tensor, logits: Callable[[Tensor], Tensor] | None = None) -> None:
        with nullcontext() if self._is_static else attention_for_a_growing_cache():
            self._tokens.copy_(self._sampling((logits or self._logits)(ids)))

    def _restart(self) -> None:
        if self._is_static:
            self._cache.reset()
        else:
            self._cache = DynamicCache(config=self._model.config)

    def _fetch(self) -> Callable[[], list[int]]:
        """Starts to copy the latest tokens to the host, and gives a function that waits for them."""
        if not self._tokens.is_cuda:
            tokens = self._tokens.flatten().tolist()
            return lambda: tokens
        host, arrived = self._tokens.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(self._tokens.device))

        def wait() -> list[int]:
            arrived.synchronize()
            return host.flatten().tolist()

        return wait

    @torch.no_grad()
    def _compile(self) -> Callable[[], object]:
        # torchao's recipes turn this tuning on for the whole process, so all others get it too.
        options: dict[str, Any] = {"coordinate_descent_tuning": self._tokens.is_cuda}
        compiled = torch.compile(self._logits, fullgraph=True, dynamic=False, options=options)

        def step() -> None:
            self._advance(self._tokens, compiled)

        self._advance(self._tokens)  # the cache allocates on its first use
        for _ in range(_WARM_STEPS):
            self._restart()
            try:
                step()
            except torch._dynamo.exc.TorchDynamoException as error:
                kind, reason = type(self._model).__name__, " ".join(str(error).split())[:200]
                raise CheckpointError(f"torch cannot compile {kind}, so run it uncompiled: {reason}") from error
        if not self._tokens.is_cuda:
            return step
        self._restart()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._tokens.device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            step()
        self._compiled = compiled  # owns constants that the graph reads
        return graph.replay


class Int8Layer(StaticLayer):
    """Keeps 8-bit codes, with one scale for each token and head."""

    def __init__(self, max_cache_len: int) -> None:
        super().__init__(max_cache_len)
        self.scales = StaticLayer(max_cache_len)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        scales = [(states.abs().amax(-1, keepdim=True).float() / 127).clamp(min=1e-20) for states in (keys, values)]
        codes = [(states / scale).round().to(torch.int8) for states, scale in zip((keys, values), scales, strict=True)]
        stored = zip(super().update(*codes), self.scales.update(*scales), strict=True)
        return tuple((all_codes * all_scales).to(keys.dtype) for all_codes, all_scales in stored)

    def reset(self) -> None:
        super().reset()
        self.scales.reset()


def _static_cache(config: Any, capacity: int, int8: bool) -> Any:
    """Every layer holds all tokens, and masks make the windows: transformers' sliding layers count on the host, which
    a CUDA graph cannot replay."""
    config = config.get_text_config(decoder=True)
    # GPT-Neo's local layers count their window back from the end of the cache, filled or not.
    kinds = {*(getattr(config, "layer_types", None) or ()), *getattr(config, "attention_layers", ())}
    if others := kinds - _ATTENTION_KINDS:
        raise CheckpointError(f"a static or 8-bit cache cannot serve layers of the kind {min(others)}")
    kind = Int8Layer if int8 else StaticLayer
    return Cache(layers=[kind(capacity) for _ in range(config.num_hidden_layers)])
