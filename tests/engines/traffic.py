"""Counts what the host asks of a GPU, on the emulator, where every tensor is really on the CPU.

Inside `Traffic()`, a tensor made on `DEVICE` or "cuda", or computed from one, says that it is on
`DEVICE`. So a copy between the two sides can be told from a copy within one.
"""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ptx_emulator import flashinfer_jit, launches
from ptx_emulator.graphs import is_a_launch
from slotwise.kvcache import transfer

DEVICE = torch.device("cpu", 0)
KINDS = "kernels", "operators", "uploads", "waits"

_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.nonzero, Tensor.equal, torch.equal}
_READS |= {Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__, Tensor.__contains__}


def put_on_device(values):
    for value in tree_leaves(values):
        if isinstance(value, Tensor):
            value.untyped_storage().is_on_device = True
    return values


def is_on_device(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "is_on_device")


def _side(value):
    """True if it names the device, False if the host, and None if neither."""
    if isinstance(value, str | torch.device):
        return torch.device(value) != torch.device("cpu")
    return is_on_device(value) if isinstance(value, Tensor) else None


class Traffic(contextlib.ExitStack):
    def __enter__(self):
        self._counts = counts = Counter()
        call, stage = flashinfer_jit._Module._call, transfer.upload

        def counted_call(module, name, args):
            counts["uploads"] += name == "plan"  # its C++ copies the schedule from pinned memory
            return call(module, name, args)

        def upload(values, device):
            return stage(values, device).to(device)  # Our own makes no copy for a CPU.

        def wait(*_):
            counts["waits"] += 1

        self.enter_context(mock.patch.object(flashinfer_jit._Module, "_call", counted_call))
        self.enter_context(mock.patch.object(transfer, "upload", upload))
        self.enter_context(mock.patch.object(torch.cuda.Event, "synchronize", wait))
        self.enter_context(mock.patch.object(torch.cuda, "synchronize", wait))
        self.enter_context(_Transfers(counts))
        self.enter_context(_Operators(counts))
        return self

    def of(self, work, *args):
        """Kernels are Triton's and FlashInfer's, operators torch's. A read-back is a wait."""
        self._counts.clear()
        before = launches()
        work(*args)
        self._counts["kernels"] = launches() - before
        return {kind: self._counts[kind] for kind in KINDS}


class _Transfers(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == Tensor.device.__get__ and is_on_device(args[0]):
            return DEVICE
        if func == Tensor.is_cpu.__get__:
            return not is_on_device(args[0])
        if func in (Tensor.to, Tensor.cpu, torch.tensor, torch.as_tensor):
            return self._move(func, args, kwargs)
        if _side(kwargs.get("device")):
            kwargs = kwargs | {"device": DEVICE}
        if func in _READS and is_on_device(args[0]):
            self._counts["waits"] += 1
            with _disable_current_modes():
                return func(*args, **kwargs)
        if func in (Tensor.copy_, Tensor.__setitem__):
            source = args[1 if func is Tensor.copy_ else 2]
            if isinstance(source, Tensor) and is_on_device(source) != is_on_device(args[0]):
                self._counts["waits" if is_on_device(source) else "uploads"] += 1
                with _disable_current_modes():
                    return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _move(self, func, args, kwargs):
        source, *rest = args
        named = (side for side in map(_side, [*rest, *kwargs.values()]) if side is not None)
        to_device = func is not Tensor.cpu and next(named, is_on_device(source))
        rest, kwargs = tree_map_only((str, torch.device), lambda _: "cpu", (rest, kwargs))
        if to_device == is_on_device(source):
            return func(source, *rest, **kwargs)
        self._counts["uploads" if to_device else "waits"] += 1
        with _disable_current_modes():
            copy = func(source, *rest, **kwargs).clone()
        return put_on_device(copy) if to_device else copy


class _Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        named = _side(kwargs.get("device"))
        if any(map(is_on_device, tree_leaves(args))) if named is None else named:
            put_on_device(result)
            self._counts["operators"] += op.namespace == "aten" and is_a_launch(op)
        return result
