"""Attention on a 4-bit KV cache: its bytes, its operations, and a reference for them in plain torch."""

from quantplug.kernels.attention.base import MAX_QUERIES, Batch, Cache, CacheKernels, Scoring
from quantplug.kernels.attention.layout import HEAD_SIZES, PAGE_TOKENS, RECENT_PAGES, page_bytes, recent_page_bytes
from quantplug.kernels.attention.reference import ReferenceKernels
from quantplug.kernels.attention.statistics import Statistics

__all__ = [
    "HEAD_SIZES",
    "MAX_QUERIES",
    "PAGE_TOKENS",
    "RECENT_PAGES",
    "Batch",
    "Cache",
    "CacheKernels",
    "ReferenceKernels",
    "Scoring",
    "Statistics",
    "page_bytes",
    "recent_page_bytes",
]
