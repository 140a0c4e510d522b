"""Counts the bytes of tensors that an object keeps alive."""

import gc

import torch


def live_storages():
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return {tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)}


def bytes_held(make):
    """What `make` returns, and the bytes that remain of all the tensors that it made."""
    before = live_storages()
    made = make()
    return made, sum(storage.nbytes() for storage in live_storages() - before)
