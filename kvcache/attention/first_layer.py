from slotwise.kvcache.attention.batch import FirstLayer  # noqa: F401
