from slotwise.kvcache.attention.selector import runs_flashinfer  # noqa: F401
