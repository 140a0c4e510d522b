"""A CUDA graph's habits on a CPU: a replay repeats the recorded calls on the recorded tensors.

So a host value is frozen at capture, and a tensor that is replaced instead of rewritten goes stale.
Triton's launches and `PagedAttention`'s calls are recorded whole, since on a CPU they are Python.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.gpu import cudagraph_utils

from slotwise.kvcache import PagedAttention
from tests.engines import witness

_READ_BACKS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal"}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in _READ_BACKS:
            raise RuntimeError(f"{op} waits for the device, so a graph cannot hold it")
        return self.record(op, args, kwargs or {})

    def record(self, call, args, kwargs):
        result = call(*args, **kwargs)
        self._calls.append((call, args, kwargs, result))
        return result

    def replay(self):
        witness.note("replay")
        for call, args, kwargs, recorded in self._calls:
            if "qo_indptr" in kwargs and len({*kwargs["qo_indptr"].diff().tolist()} - {0}) > 1:
                witness.note("uneven replay")
            fresh = call(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _recorded_whole(method):
    def call(*args, **kwargs):
        graph = _get_current_dispatch_mode()
        if not isinstance(graph, Graph):
            return method(*args, **kwargs)
        assert "lengths_cpu" not in kwargs, "a graph cannot hold a plan that the host makes"
        with _disable_current_modes():
            return graph.record(method, args, kwargs)

    return call


def stand_in_for_cuda():
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph = lambda graph, *_, **__: graph
    cudagraph_utils.graph_capture = lambda *_: nullcontext(SimpleNamespace(stream=None))
    cudagraph_utils.current_stream = lambda: None
    InterpretedFunction.run = _recorded_whole(InterpretedFunction.run)
    PagedAttention.plan = _recorded_whole(PagedAttention.plan)
    PagedAttention.run = _recorded_whole(PagedAttention.run)
