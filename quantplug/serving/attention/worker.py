"""Sets the 4-bit KV cache up in one of vLLM's workers: its back end, its memory and its statistics."""

import logging
import time
from typing import Any

import torch
from vllm.config import get_layers_from_vllm_config, set_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from quantplug.kernels.attention import CacheKernels, ReferenceKernels
from quantplug.kernels.attention.calibration import Moments, random_prompts
from quantplug.kernels.cuda.attention import CudaCacheKernels
from quantplug.logs import warn_once
from quantplug.serving.attention import internals
from quantplug.serving.attention.backend import Int4Attention, Int4Backend, Shared
from quantplug.serving.attention.owners import Owners
from quantplug.serving.attention.refusals import CACHE_DTYPE, check_engine, check_layer, refusal

logger = logging.getLogger(__name__)

# The shares of the cache's memory that are not pages. With heads of 128, the rest holds 3.6 times as many tokens as
# a 16-bit cache.
_RECENT_SHARE = 0.032
_WORKSPACE_SHARE = 0.004


def cache_kernels(device: torch.device) -> CacheKernels:
    """Return the implementation for this device. The reference never stands in on a GPU."""
    return ReferenceKernels() if device.type == "cpu" else CudaCacheKernels()


class WorkerCache:
    """The cache's state in one worker, which calls these methods as it starts, serves, sleeps and reloads."""

    def __init__(self, worker: Any):
        self._worker = worker
        self._config = worker.vllm_config
        check_engine(self._config)
        owners = Owners(self._config.scheduler_config.max_num_seqs, worker.device)
        workspace = torch.empty(0, dtype=self._config.model_config.dtype, device=worker.device)
        self._shared = Shared(cache_kernels(worker.device), owners, workspace)
        self._layers: list[Int4Attention] = []
        self._holders: list[Int4Attention] = []
        self._target_holders: dict[str, Int4Attention] = {}
        self._is_empty = True
        self._has_new_weights = False

    def install(self) -> None:
        """Have the worker choose our back end, and tell us of all that concerns the cache."""
        path = f"{Int4Backend.__module__}.{Int4Backend.__name__}"
        if Int4Backend.get_name() not in AttentionBackendEnum.__members__:
            register_backend(Int4Backend.get_name(), path)
        internals.choose_attention_backend(CACHE_DTYPE, path, check_layer)
        internals.watch_start_up(self._worker, self._attach_layers, self._take_memory, self._warm_up)
        internals.watch_requests(self._worker, self._shared.owners.admit, self._shared.owners.release, self._begin_step)
        internals.watch_reloads(self._worker, self._note_empty, self._note_new_weights, self._measure_again)

    def _attach_layers(self) -> None:
        """Find the layers that were built for this cache, and refuse those that brought a back end of their own."""
        layers = get_layers_from_vllm_config(self._config, AttentionLayerBase)
        for name, layer in layers.items():
            if getattr(layer, "kv_cache_dtype", None) != CACHE_DTYPE:
                continue
            if layer.get_attn_backend() is not Int4Backend:
                raise refusal(f"{name}, a {type(layer).__name__} on {layer.get_attn_backend().__name__}")
            if layer.head_size_v != layer.head_size:
                raise refusal(f"{name}, whose keys and values differ in size")
            holder = layers[layer.kv_sharing_target_layer_name or name].impl
            with set_current_vllm_config(self._config):
                layer.impl.attach(self._shared, holder)
            self._layers.append(layer.impl)
            if holder is layer.impl and not layer.is_draft_layer:
                self._target_holders[name] = holder
        self._holders = [layer for layer in self._layers if layer.holder is layer]
        self._allocate(0)  # vLLM may run attention before it knows how much memory there is.

    def _take_memory(self, available: int) -> int:
        """Allocate all that the cache needs beside its pages, and return the bytes that are left for those."""
        with internals.offloaded_during_sleep(self._worker):
            self._allocate(available)
        taken = self._shared.workspace.nbytes + sum(layer.recent.nbytes for layer in self._holders)
        if self._holders:
            logger.info(
                "The 4-bit KV cache keeps the last tokens of up to %d requests in 8 bits. With its workspace, that "
                "takes %.1f MiB",
                len(self._holders[0].recent),
                taken / 2**20,
            )
        return available - taken

    def _allocate(self, available: int) -> None:
        row_bytes = sum(layer.recent_row_shape().numel() for layer in self._holders)
        affordable = int(available * _RECENT_SHARE) // max(row_bytes, 1)
        rows = min(max(affordable, 1), self._config.scheduler_config.max_num_seqs)
        for layer in self._holders:
            layer.recent = torch.zeros(rows, *layer.recent_row_shape(), dtype=torch.uint8, device=self._worker.device)
        self._shared.owners.set_rows(rows)

        workspace = self._shared.workspace
        head_size = max((layer.head_size for layer in self._layers), default=0)
        one_head = 2 * head_size * self._config.model_config.max_model_len
        share = int(available * _WORKSPACE_SHARE) // workspace.itemsize
        self._shared.workspace = workspace.new_empty(max(one_head, share))

    def _warm_up(self, vllm_warm_up: Any) -> Any:
        """Measure the statistics, and then let vLLM warm up and capture its graphs."""
        if self._config.load_config.load_format != "dummy":  # Their statistics would not suit the real weights.
            self._measure()
        result = vllm_warm_up()
        self._is_empty = True
        return result

    @torch.inference_mode()
    def _measure(self) -> None:
        """Run the model on random tokens, and replace each layer's statistics in place. The cache must be empty."""
        started = time.perf_counter()
        model = self._config.model_config
        bos = getattr(model.hf_text_config, "bos_token_id", None)
        longest = internals.longest_prompt(self._config)
        for layer in self._holders:
            layer.moments = Moments()
        for prompt in random_prompts(model.get_vocab_size(), bos, model.max_model_len - 1, longest):
            internals.run_prompt(self._worker, prompt.ids, prompt.skip)
        for name, layer in self._target_holders.items():
            if not layer.moments:
                raise refusal(f"{name}, which the model does not run through vLLM's attention back end")
        for layer in self._holders:
            if layer.moments:
                layer.statistics.copy_(layer.moments.statistics())
            layer.moments = None
        self._is_empty = True
        self._has_new_weights = False
        logger.info("Measured the 4-bit KV cache's statistics in %.1f s", time.perf_counter() - started)

    def _begin_step(self, requests: Any) -> None:
        self._shared.owners.begin_step(requests)
        self._is_empty = False

    def _note_empty(self) -> None:
        self._is_empty = True

    def _note_new_weights(self) -> None:
        self._has_new_weights = True
        for layer in self._layers:
            layer.refresh_sinks()

    def _measure_again(self, has_requests: bool) -> None:
        """Measure the statistics of new weights, unless pages that were written with the old ones may yet be read."""
        if not self._has_new_weights:
            return
        is_unused = self._is_empty or not (has_requests or self._config.cache_config.enable_prefix_caching)
        # Data-parallel ranks must run their steps together, but each reloads by itself.
        if is_unused and self._config.parallel_config.data_parallel_size == 1:
            self._measure()
        else:
            warn_once(
                logger,
                "The 4-bit KV cache keeps the statistics of the old weights. They are measured again only while the "
                "cache is empty, as after a sleep, and never with data parallelism",
            )
