"""The classes by which vLLM calls the 4-bit KV cache: its attention back end."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, NoReturn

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
        # vLLM pads a layer's pages to the largest layer's, unless they divide those. So a head of 512 gets the room
        # of two heads of 256, which is 1.5% more than it needs. Gemma 4 has both.
        room = 2 * page_bytes(256) if spec.head_size == 512 else page_bytes(spec.head_size)
        return replace(spec, state_content_bytes=room // PAGE_TOKENS)


@dataclass
class Shared:
    """What all the layers of a worker have in common."""

    kernels: CacheKernels
    owners: Owners
    workspace: Tensor


class Decodes(NamedTuple):
    """Adjacent requests that each have at most `max_queries` new tokens."""

    batch: Batch
    max_queries: int


@dataclass(frozen=True)
class Step:
    """One step's requests, in runs of one kind. vLLM sorts them so that there is mostly one run of each."""

    batch: Batch
    slots: Tensor
    decodes: list[Decodes]
    prompts: list[Prompts]


class StepBuilder(AttentionMetadataBuilder):
    """Makes a `Step`. Without prompts, it holds only views of buffers that stay in place, as a CUDA graph needs."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = get_layers_from_vllm_config(vllm_config, AttentionLayerBase, layer_names)
        self._owners = layers[layer_names[0]].impl.shared.owners

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        batch = Batch(common.query_start_loc, common.seq_lens, common.block_table_tensor, self._owners.of_batch)
        batch = batch.of_requests(slice(0, common.num_reqs))
        if common.max_query_len <= MAX_QUERIES:
            return Step(batch, common.slot_mapping, [Decodes(batch, common.max_query_len)], [])

        step = Step(batch, common.slot_mapping, [], [])
        starts = common.query_start_loc_cpu[: common.num_reqs + 1].numpy().copy()
        counts = np.diff(starts)
        lengths = common.seq_lens_cpu_upper_bound.numpy().copy()  # Only drafts make the bound inexact.
        is_prompt = counts > MAX_QUERIES
        changes = np.flatnonzero(np.diff(is_prompt)) + 1
        for first, end in pairwise([0, *changes.tolist(), common.num_reqs]):
            run = slice(first, end)
            if is_prompt[first]:
                step.prompts.append(Prompts(batch.of_requests(run), starts[first : end + 1], lengths[run]))
            elif counts[run].any():
                step.decodes.append(Decodes(batch.of_requests(run), int(counts[run].max())))
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Do nothing, since a drafter advances the buffers that the step views."""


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

    def cache_in(self, kv_cache: Tensor) -> Cache:
        """Return the cache whose pages lie in vLLM's tensor of the shape `[blocks, KV heads, 16 tokens, bytes]`."""
        pages = kv_cache.view(*kv_cache.shape[:2], -1)[..., : page_bytes(self.head_size)]
        return Cache(pages, self.holder.recent, self.holder.statistics)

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
        cache = self.cache_in(kv_cache)
        new = None
        if self.holder is self:
            if key is None or value is None:
                self.do_kv_cache_update()
            rows = min(len(key), len(step.slots))  # Either may have padding that the other lacks.
            new = key[:rows], value[:rows]
            kernels.write(cache, step.batch, *new, step.slots[:rows])
        for decodes in step.decodes:
            kernels.decode(cache, decodes.batch, query, decodes.max_queries, self.scoring, output)
        for prompts in step.prompts:
            attend = PromptAttention(kernels, self._dense, cache, self.scoring, self.shared.workspace)
            attend(prompts, query, new, output)
            if self.moments is not None and new is not None:
                self.moments.add(query[prompts.tokens], new[0][prompts.tokens], new[1][prompts.tokens])
        return output

    def do_kv_cache_update(self, *_: Any, **__: Any) -> NoReturn:
        """Refuse a model that writes the cache by itself, which it first does while vLLM warms up."""
        raise refusal("a model that writes its cache outside of attention", DRAFT_ADVICE)
