"""For tests only: SGLang's CUDA graph runners on a CPU, with a recorder in the place of CUDA."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner, prefill_cuda_graph_runner
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend
from sglang.srt.speculative import eagle_worker_v2
from triton.runtime.interpreter import InterpretedFunction

from tests.emulator.ptx_emulator.graphs import Graph, capturing, submit
from tests.engines import witness


def _capture_one(backend, key, forward, capture_inputs=None, post_warmup_hook=None):
    forward()
    with (graph := Graph()).recording():
        backend._outputs[key] = forward()
    backend._graphs[key] = SimpleNamespace(replay=partial(_replay, backend, graph))


def _replay(backend, graph):
    runner = backend._cuda_graph_runner
    model = "draft" if runner.model_runner.is_draft_worker else "target"
    witness.note(f"{model} {type(runner).__name__}")
    graph.replay()


def _capture_as_on_a_gpu(capture, *, model_runner, **options):
    """SGLang chooses its runners by the device's name."""
    with mock.patch.object(model_runner, "device", "cpu:0"):
        return capture(model_runner=model_runner, **options)


def _capture_drafts(worker, capture=eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs):
    """MUSA gets CUDA's runners, without the imports of CUDA's compiled kernels."""
    as_on_musa = mock.patch.multiple(eagle_worker_v2, _is_cpu=False, _is_musa=True)
    with as_on_musa, mock.patch.object(worker.target_worker, "device", "cuda"):
        capture(worker)


def _at_each_replay(events):
    """The witness reads a plan's tensors, which a graph cannot."""

    def note(*args, **options):
        witness.note_each(events(*args, **options))

    return lambda *args, **options: submit(partial(note, *args, **options)) or {}


def record_graphs():
    witness._of_plan = _at_each_replay(witness._of_plan)
    torch.cuda.is_current_stream_capturing = capturing
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    FullCudaGraphBackend.capture_one = _capture_one
    FullCudaGraphBackend.capture_session = lambda *_: nullcontext()
    FullCudaGraphBackend.supports_shared_read_events = False
    for module in decode_cuda_graph_runner, prefill_cuda_graph_runner:
        module.get_or_create_global_graph_capture_stream = lambda: None
        module.graph_capture = lambda stream: nullcontext(SimpleNamespace(stream=None))
    for module in decode_cuda_graph_runner, prefill_cuda_graph_runner, cuda_graph_setup:
        module.get_available_gpu_memory = lambda *_, **__: 8.0
    for name in "capture_decode_graph", "capture_prefill_graph":
        for module in cuda_graph_setup, model_runner:
            setattr(module, name, partial(_capture_as_on_a_gpu, getattr(module, name)))
    eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs = _capture_drafts

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda *args, **options: submit(partial(run, *args, **options))
