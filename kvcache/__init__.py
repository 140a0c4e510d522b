"""Paged attention that is planned on the GPU, and a KV cache whose bookkeeping runs there."""

from slotwise.kvcache.allocator import KvSlot
from slotwise.kvcache.attention.functional import append_kv, paged_attention
from slotwise.kvcache.attention.paged import PagedAttention
from slotwise.kvcache.attention.spec import LayerSpec
from slotwise.kvcache.cache import PagedKvCache
from slotwise.kvcache.errors import KvCacheError, OutOfPages, OutOfSlots, StaleStep
from slotwise.kvcache.graph import DecodeGraph
from slotwise.kvcache.metadata import FlashInferKvMetadata
from slotwise.kvcache.prefix import PrefixIndex
from slotwise.kvcache.step import Step

__all__ = [
    "DecodeGraph",
    "FlashInferKvMetadata",
    "KvCacheError",
    "KvSlot",
    "LayerSpec",
    "OutOfPages",
    "OutOfSlots",
    "PagedAttention",
    "PagedKvCache",
    "PrefixIndex",
    "StaleStep",
    "Step",
    "append_kv",
    "paged_attention",
]
