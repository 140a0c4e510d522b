"""FlashInfer's own wrappers, with `plan` done on the device. Importing this imports FlashInfer."""

from slotwise.kvcache.flashinfer.fa2 import (
    BatchDecodeWithPagedKVCacheWrapper,
    BatchPrefillWithPagedKVCacheWrapper,
)
from slotwise.kvcache.flashinfer.mla import BatchMLAPagedAttentionWrapper

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
]
