"""The 4-bit KV cache in vLLM. Only a worker that was asked for it imports the back end."""

from typing import Any

import torch

from quantplug.serving.attention import internals
from quantplug.serving.attention.refusals import CACHE_DTYPE, check_engine


def register_kv_cache() -> None:
    """Add our value to `--kv-cache-dtype`, in a vLLM that lets plugins add one. It is safe to repeat."""
    try:
        from vllm.config.cache import KV_CACHE_DTYPES, register_kv_cache_dtype
    except ImportError:
        return
    if CACHE_DTYPE not in KV_CACHE_DTYPES and internals.watch_engines(CACHE_DTYPE, check_engine, _install):
        register_kv_cache_dtype(CACHE_DTYPE)(_CacheDtype)


class _CacheDtype:
    name = CACHE_DTYPE

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM


def _install(worker: Any) -> None:
    from quantplug.serving.attention.worker import WorkerCache

    WorkerCache(worker).install()
