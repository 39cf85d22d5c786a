"""KV caches for the decoding loop."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from quantplug.errors import CheckpointError

_ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention", "global"}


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


def static_cache(config: Any, capacity: int, int8: bool) -> Any:
    """Every layer holds all tokens, and masks make the windows: transformers' sliding layers count on the host, which
    a CUDA graph cannot replay."""
    config = config.get_text_config(decoder=True)
    # GPT-Neo's local layers count their window back from the end of the cache, filled or not.
    kinds = {*(getattr(config, "layer_types", None) or ()), *getattr(config, "attention_layers", ())}
    if others := kinds - _ATTENTION_KINDS:
        raise CheckpointError(f"a static or 8-bit cache cannot serve layers of the kind {min(others)}")
    kind = Int8Layer if int8 else StaticLayer
    return Cache(layers=[kind(capacity) for _ in range(config.num_hidden_layers)])
