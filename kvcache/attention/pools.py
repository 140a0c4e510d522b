from slotwise.kvcache.attention.spec import Pages, Pools, token_major  # noqa: F401
