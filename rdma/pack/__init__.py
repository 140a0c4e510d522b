"""Reads checkpoints in each quantisation format, and packs their experts into a store.

The function `slotwise.rdma.pack` hides this package as an attribute of `slotwise.rdma`, so import
from it only as `from slotwise.rdma.pack.module import name`.
"""
