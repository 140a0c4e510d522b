"""What a capture that fails, or runs beside others, must leave unharmed."""

import gc
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slotwise.kvcache.capture import CudaRecorder
from slotwise.serving import Engine
from tests.serving.architectures import build
from tests.serving.hf.test_features import ON_THE_FLOOR
from tests.serving.tiny import alone, random_prompts

pytestmark = pytest.mark.usefixtures("strict_cuda")


class Counter:
    """Work that adds one on the device, and calls `in_run[n]` in its nth run."""

    def __init__(self, device, in_run=None):
        self.value, self.runs, self._in_run = torch.zeros(1, device=device), 0, in_run or {}
        self.recorder = CudaRecorder(self.value.device)

    def __call__(self):
        self.runs += 1
        self.stream = torch.cuda.current_stream()
        self._in_run.get(self.runs, lambda: None)()
        self.value += 1

    def assert_replays(self, replay=None):
        replay = replay or self.recorder.record(self)
        before = self.value.item()
        replay()
        assert self.value.item() == before + 1


CHECK, CAPTURE = 2, 3  # The first run compiles.


def in_another_thread(work):
    with ThreadPoolExecutor() as pool:
        return pool.submit(work).result()


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_a_wait_is_found_before_it_can_spoil_a_capture(strict_cuda, device, wait):
    x = torch.ones(1, device=device)
    with pytest.raises(RuntimeError, match=r"\.py:\d+ waits for the device"):
        CudaRecorder(x.device).record(lambda: wait(x))
    assert (strict_cuda.spoilt_captures, torch.cuda.get_sync_debug_mode()) == ([], 0)


@pytest.mark.parametrize("name", ["phimoe", "aria_text" if ON_THE_FLOOR else "dbrx", "xmod"])
@pytest.mark.integration
def test_a_model_that_waits_decodes_eagerly_and_spoils_nothing(strict_cuda, device, name):
    model, (prompt,) = build(name).to(device), random_prompts(5)
    engine = Engine(model, num_pages=4, max_batch=1, max_seq_len=32)
    with pytest.warns(UserWarning, match=r"decoding eagerly: .* waits for the device"):
        assert engine.generate([prompt], 3, stop_tokens=[]) == [alone(model, prompt, 3)]
    assert strict_cuda.spoilt_captures == []


def test_a_wait_that_a_capture_skips_does_not_count(device):
    def check_values():
        assert torch.cuda.is_current_stream_capturing() or work.value.item() >= 0

    work = Counter(device, dict.fromkeys([1, CHECK, CAPTURE], check_values))
    work.assert_replays()
    assert not torch.cuda.is_current_stream_capturing()


def test_the_search_for_waits_leaves_other_threads_and_warnings_alone(device):
    other = torch.ones(1, device=device)

    def meanwhile():
        seen = in_another_thread(lambda: (other.item(), torch.cuda.is_current_stream_capturing()))
        assert seen == (1, False)
        warnings.warn("the model's own", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as caught:
        Counter(device, {CHECK: meanwhile}).assert_replays()
    assert [str(each.message) for each in caught] == ["the model's own"]


def test_a_second_thread_waits_for_its_turn_to_capture(strict_cuda, device):
    second = Counter(device)
    thread = threading.Thread(target=second.assert_replays)

    def start_the_second():
        thread.start()
        thread.join(0.5)  # Left alone, it would have spoilt this capture by now.
        assert second.runs == 0

    Counter(device, {CAPTURE: start_the_second}).assert_replays()
    thread.join()
    assert (second.runs, strict_cuda.spoilt_captures) == (3, [])


@pytest.mark.parametrize("is_torch_2_11", [True, False])
def test_a_spoilt_capture_leaves_the_allocator(strict_cuda, device, monkeypatch, is_torch_2_11):
    """torch's debug mode misses a wait for an event. Only 2.11 then stays in the graph's pool."""
    calls, event = [], torch.cuda.Event()

    def end(index, pool):
        if not is_torch_2_11:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        calls.append(("end", index, pool))

    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda *to: calls.append(("release", *to)))
    event.record()
    work = Counter(device, {CAPTURE: event.synchronize})
    place = work.value.device.index, work.recorder._memory
    with strict_cuda.expecting("Event.synchronize"):
        work.recorder.record(work)
    assert calls == [("end", *place), ("release", *place)] * is_torch_2_11
    assert work.recorder._memory != place[1]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    work.assert_replays()


@pytest.mark.parametrize("when", ["begin", "work", "end"])
def test_ctrl_c_frees_no_graph_while_another_of_its_stream_lives(device, monkeypatch, when):
    """In torch 2.13 and later, that would free the cuBLAS workspace of the one that lives."""
    graphs, begin = [], torch.cuda.CUDAGraph.capture_begin
    work = Counter(device, {2 * CAPTURE: interrupt} if when == "work" else {})

    def begin_and_note(graph, *args, **kwargs):
        graphs.append(weakref.ref(graph))
        begin(graph, *args, **kwargs)
        if len(graphs) == 2 and when == "begin":
            interrupt()
        if len(graphs) == 2 and when == "end":
            graph.capture_end = lambda: interrupt(vars(graph).pop("capture_end"))

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_note)
    replay = work.recorder.record(work)
    with pytest.raises(KeyboardInterrupt):
        work.recorder.record(work)
    work.assert_replays()
    del work.recorder
    gc.collect()
    assert [each() is not None for each in graphs] == [True] * 4
    work.assert_replays(replay)
    del replay
    gc.collect()
    assert not any(each() for each in graphs)


def test_no_two_recorders_share_a_stream(device):
    gc.collect()
    works = [Counter(device) for _ in range(65)]
    for work in works[:64]:
        work.assert_replays()
        torch.cuda.Stream(device)  # Others draw from the same pool.
    assert len({work.stream for work in works[:64]}) == 64
    with pytest.raises(RuntimeError, match="other graphs hold all of torch's streams"):
        works[64].assert_replays()
    del works[0]
    works[-1].assert_replays()
