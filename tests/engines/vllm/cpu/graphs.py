"""For tests only: vLLM's CUDA graphs on a CPU, with a recorder in the place of CUDA.

Triton's launches and `PagedAttention`'s calls are recorded whole, since on a CPU they are Python.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.gpu import cudagraph_utils

from slotwise.kvcache import PagedAttention
from tests.emulator.ptx_emulator.graphs import Graph, submit
from tests.engines import witness


class WitnessedGraph(Graph):
    is_replaying = False

    def replay(self):
        witness.note("replay")
        WitnessedGraph.is_replaying = True
        super().replay()
        WitnessedGraph.is_replaying = False


def _recorded_whole(method):
    def launch(args, kwargs):
        starts = kwargs.get("qo_indptr") if WitnessedGraph.is_replaying else None
        if starts is not None and len({*starts.diff().tolist()} - {0}) > 1:
            witness.note("uneven replay")
        return method(*args, **kwargs)

    def call(*args, **kwargs):
        # Inside a call that is being recorded, there is no mode.
        if not isinstance(_get_current_dispatch_mode(), Graph):
            return method(*args, **kwargs)
        assert "lengths_cpu" not in kwargs, "a graph cannot hold a plan that the host makes"
        return submit(lambda: launch(args, kwargs))

    return call


def stand_in_for_cuda():
    torch.cuda.CUDAGraph = WitnessedGraph
    torch.cuda.graph = lambda graph, *_, **__: graph.recording()
    cudagraph_utils.graph_capture = lambda *_: nullcontext(SimpleNamespace(stream=None))
    cudagraph_utils.current_stream = lambda: None
    InterpretedFunction.run = _recorded_whole(InterpretedFunction.run)
    PagedAttention.plan = _recorded_whole(PagedAttention.plan)
    PagedAttention.run = _recorded_whole(PagedAttention.run)
