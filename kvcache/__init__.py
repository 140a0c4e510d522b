"""A paged KV cache whose bookkeeping runs on the GPU."""

from slotwise.kvcache.cache import KvSlot, PagedKvCache
from slotwise.kvcache.errors import KvCacheError, OutOfPages, OutOfSlots, StaleStep
from slotwise.kvcache.graph import DecodeGraph
from slotwise.kvcache.metadata import FlashInferKvMetadata
from slotwise.kvcache.own_pool import append_kv, paged_attention
from slotwise.kvcache.prefix import PrefixIndex
from slotwise.kvcache.step import Step

__all__ = [
    "DecodeGraph",
    "FlashInferKvMetadata",
    "KvCacheError",
    "KvSlot",
    "OutOfPages",
    "OutOfSlots",
    "PagedKvCache",
    "PrefixIndex",
    "StaleStep",
    "Step",
    "append_kv",
    "paged_attention",
]
