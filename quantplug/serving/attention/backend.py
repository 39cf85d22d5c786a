"""The classes by which vLLM calls the 4-bit KV cache: its attention back end."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionImpl, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheLayout, KVQuantMode

from quantplug.kernels.attention import (
    HEAD_SIZES,
    MAX_QUERIES,
    PAGE_TOKENS,
    RECENT_PAGES,
    Batch,
    Cache,
    CacheKernels,
    Scoring,
    Statistics,
    page_bytes,
    recent_page_bytes,
)
from quantplug.kernels.attention.calibration import Moments
from quantplug.serving.attention.dense import dense_attention
from quantplug.serving.attention.owners import Owners
from quantplug.serving.attention.prompts import PromptAttention, Prompts
from quantplug.serving.attention.refusals import CACHE_DTYPE, DRAFT_ADVICE, refusal


class Int4Backend(AttentionBackend):
    """Tells vLLM the size and the layout of the pages. `refusals.py` decides which layers it serves."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = [CACHE_DTYPE]

    @staticmethod
    def get_name() -> str:
        return CACHE_DTYPE.upper()

    @staticmethod
    def get_impl_cls() -> type["Int4Attention"]:
        return Int4Attention

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        """vLLM cuts its larger blocks, such as a hybrid model's, into pages of this size."""
        return [PAGE_TOKENS]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_SIZES)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """Return the layouts that keep a head's page in one piece."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec
        return replace(spec, state_content_bytes=page_bytes(spec.head_size) // PAGE_TOKENS)


@dataclass
class Shared:
    """What all the layers of a worker have in common."""

    kernels: CacheKernels
    owners: Owners
    workspace: Tensor


@dataclass(frozen=True)
class Step:
    """One step's requests. vLLM sorts those with few new tokens to the front."""

    batch: Batch
    slots: Tensor
    decodes: Batch | None
    max_queries: int
    prompts: Prompts | None


class StepBuilder(AttentionMetadataBuilder):
    """Makes a `Step`. Without prompts, it holds only views of buffers that stay in place, as a CUDA graph needs."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, AttentionLayerBase, layer_names)
        self._owners = layers[layer_names[0]].impl.shared.owners

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        requests = common.num_reqs
        batch = Batch(common.query_start_loc, common.seq_lens, common.block_table_tensor, self._owners.of_batch)
        batch = batch.of_requests(slice(0, requests))
        starts = common.query_start_loc_cpu[: requests + 1].numpy().copy()
        counts = np.diff(starts)
        is_prompt = counts > MAX_QUERIES
        if not is_prompt.any():
            return Step(batch, common.slot_mapping, batch, min(common.max_query_len, MAX_QUERIES), None)
        first = int(is_prompt.argmax())
        decodes = batch.of_requests(slice(0, first)) if first else None
        lengths = common.seq_lens_cpu_upper_bound[:requests].numpy().copy()  # For prompts the bound is exact.
        prompts = Prompts(batch, first, starts, lengths)
        return Step(batch, common.slot_mapping, decodes, int(counts[:first].max(initial=1)), prompts)


class Int4Attention(AttentionImpl):
    """One layer's attention. It writes the cache itself, since only here does it know a token's request."""

    shared: Shared
    statistics: Statistics
    recent: Tensor
    moments: Moments | None = None
    """While this is set, it records each prompt."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ):
        if alibi_slopes is not None:
            raise refusal("ALiBi")
        if others:
            raise refusal(f"attention with {', '.join(others)}")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.sinks = sinks
        self.scoring = Scoring(self.scale, sliding_window, logits_soft_cap or None)
        self.holder = self
        """The layer whose cache this one reads."""

    def attach(self, shared: Shared, holder: "Int4Attention") -> None:
        """Make the layer ready to run, once the model is on its device."""
        device = shared.workspace.device
        self.shared = shared
        self.holder = holder
        self.statistics = Statistics.neutral(self.num_kv_heads, self.head_size, device)
        self._dense = dense_attention(device, self.head_size, self.sinks is not None, bool(self.scoring.softcap))
        if self.sinks is not None:
            self.scoring = replace(self.scoring, sinks=self.sinks.detach().to(device, torch.float32, copy=True))

    def refresh_sinks(self) -> None:
        """Take over the sinks of new weights, in place."""
        if self.scoring.sinks is not None and self.sinks is not None:
            self.scoring.sinks.copy_(self.sinks.detach())

    def recent_row_shape(self) -> torch.Size:
        """Return the shape of one request's row of `Cache.recent`."""
        return torch.Size([self.num_kv_heads, RECENT_PAGES, recent_page_bytes(self.head_size)])

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:  # vLLM is measuring the memory that the other layers need.
            return output.zero_()
        kernels = self.shared.kernels
        cache = Cache(kv_cache.view(*kv_cache.shape[:2], -1), self.holder.recent, self.holder.statistics)
        new = None
        if self.holder is self and key is not None and value is not None:
            rows = min(len(key), len(step.slots))  # Either may have padding that the other lacks.
            new = key[:rows], value[:rows]
            kernels.write(cache, step.batch, *new, step.slots[:rows])
        if step.decodes is not None:
            kernels.decode(cache, step.decodes, query, step.max_queries, self.scoring, output)
        if step.prompts is not None:
            attend = PromptAttention(kernels, self._dense, cache, self.scoring, self.shared.workspace)
            attend(step.prompts, query, new, output)
            if self.moments is not None and new is not None:
                tokens = step.prompts.tokens
                self.moments.add(query[tokens], new[0][tokens], new[1][tokens])
        return output

    def do_kv_cache_update(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse a model that writes the cache by itself, which it first does while vLLM warms up."""
        raise refusal("a model that writes its cache outside of attention", DRAFT_ADVICE)
