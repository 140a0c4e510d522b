from slotwise.kvcache.config import LayerGroups  # noqa: F401
