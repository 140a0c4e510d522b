"""Each of CUDA's rules, broken and kept in a few lines."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from slotwise.kernels.attention.sinks import apply_sinks
from tests.conftest import HAS_GPU
from tests.strict_cuda import Fault, strict_device

SYNCS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "bound of a slice": lambda x: x[: x[1]],
    "index": lambda x: x[x[1]],
    "size": lambda x: torch.arange(x[2], device="cuda"),
    "repeats": lambda x: x.repeat_interleave(x),
    "upload": lambda x: torch.ones(2).to("cuda"),
    "new number": lambda x: torch.tensor(1, device="cuda"),
    "new_tensor": lambda x: x.new_tensor([1]),
    "list of indices": lambda x: x[[0, 1]],
    "one element set": lambda x: x.__setitem__(0, 5),
    "number set by indices": lambda x: x.__setitem__(x[:2] // 2, 1),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}
NO_SYNCS = {
    "arithmetic": lambda x: x * 2 + torch.tensor(1),
    "factory": lambda x: torch.full((2,), 3, device="cuda"),
    "gather": lambda x: x[x],
    "slice set": lambda x: x.__setitem__(slice(2), 1),
    "masked fill": lambda x: x.__setitem__(x > 1, 0),
    "sized repeats": lambda x: x.repeat_interleave(x, output_size=6),
    "one_hot": lambda x: torch.nn.functional.one_hot(x[:1], 4),
    "cast": lambda x: x.to("cuda", torch.float32),
}


def cases(table):
    return pytest.mark.parametrize("work", table.values(), ids=table)


def in_another_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def capturing(mode="thread_local"):
    return torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode)


@pytest.fixture
def x(strict_cuda):
    return torch.arange(4, device="cuda")


@pytest.mark.skipif(HAS_GPU, reason="needs the strict device")
def test_a_fault_that_is_caught_still_fails_the_test():
    with pytest.raises(Fault, match="same device"), strict_device(), contextlib.suppress(Fault):
        torch.ones(2, device="cuda") + torch.ones(2)
    assert not torch.cuda.is_available()


def test_an_expected_fault_must_happen(strict_cuda):
    with pytest.raises(AssertionError, match="no fault like"), strict_cuda.expecting("anything"):
        pass


def test_tensors_say_where_they_are(x):
    with torch.cuda.device(1), torch.device("cuda"):
        linear = torch.nn.Linear(4, 4)
    result = copy.deepcopy(linear(x.to("cuda:1").float()).detach())[1:]
    assert (x.device, result.device) == (torch.device("cuda:0"), torch.device("cuda:1"))
    assert (result.is_cuda, result.cpu().is_cuda, x.cpu().tolist()) == (True, False, [0, 1, 2, 3])


@cases(
    {
        "host": lambda x: x + torch.arange(4),
        "other device": lambda x: x + x.to("cuda:1"),
        "cat": lambda x: torch.cat([x.cpu(), x]),
        "out": lambda x: torch.add(x, 1, out=torch.arange(4)),
        "indices": lambda x: torch.arange(4)[x],
        "values": lambda x: x.__setitem__(x, torch.arange(4)),
        "numpy": lambda x: x.numpy(),
        "generator": lambda x: torch.rand(2, device="cuda", generator=torch.Generator()),
        "kernel": lambda x: apply_sinks(
            torch.ones(1, 4, 16, device="cuda"), torch.ones(1, 4, device="cuda"), torch.ones(4)
        ),
    }
)
def test_a_tensor_on_the_wrong_device(strict_cuda, x, work):
    with strict_cuda.expecting("same device|host's tensors|another device"):
        work(x)


@cases(SYNCS)
def test_a_sync_spoils_a_capture(strict_cuda, x, work):
    with pytest.raises(Fault, match="previous error"), capturing():  # noqa: SIM117
        with strict_cuda.expecting("not permitted when stream is capturing"):
            work(x)
    assert len(strict_cuda.spoilt_captures) == 1


@cases(SYNCS)
def test_the_debug_mode_sees_a_sync_in_any_thread(x, work):
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="called a synchronizing CUDA operation") as caught:
        work(x)
    assert caught[0].filename == __file__
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        in_another_thread(lambda: work(x))


@cases(NO_SYNCS)
def test_other_work_is_captured(strict_cuda, x, work):
    with capturing():
        work(x)
    assert strict_cuda.graphs[0].keys() & {"operators", "copies"}


@cases(
    {
        "pageable": lambda x: x.copy_(torch.arange(4), non_blocking=True),
        "pinned": lambda x: torch.ones(2).pin_memory(),
        "not captured": lambda x: torch.ones(2, device="cuda:1"),
        "other work": lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.Stream()),
        "cublasCreate": lambda x: x.float() @ x.float(),
        "synchronize": lambda x: in_another_thread(torch.cuda.synchronize),
    }
)
def test_what_else_spoils_a_capture(strict_cuda, x, work, request):
    with strict_cuda.expecting(request.node.callspec.id), capturing():
        work(x)
    assert (len(strict_cuda.spoilt_captures), strict_cuda.graphs) == (1, [])


def test_another_thread_may_wait_only_if_the_capture_is_thread_local(strict_cuda, x):
    with capturing("thread_local"):
        assert in_another_thread(x.tolist) == [0, 1, 2, 3]
    with strict_cuda.expecting("tolist"), capturing("global"):
        in_another_thread(x.tolist)


def test_a_capture_computes_nothing_and_a_replay_keeps_addresses_and_numbers(x):
    step, graph = torch.tensor(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * x.add_(step)
    assert x.tolist() == [0, 1, 2, 3]
    assert doubled.min() > 1 << 60
    step += 5
    x.data = torch.zeros_like(x)
    graph.replay()
    graph.replay()
    assert (doubled.tolist(), x.tolist()) == ([4, 6, 8, 10], [0, 0, 0, 0])


@pytest.mark.parametrize(
    ("first", "second"),
    [(torch.Tensor.zero_, torch.sum), (torch.sum, torch.Tensor.zero_), (torch.neg_, torch.neg_)],
)
def test_a_stream_must_wait_for_another(strict_cuda, x, first, second):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first(x)
    with strict_cuda.expecting("another stream"):
        second(x)
    torch.cuda.current_stream().wait_event(side.record_event())
    second(x)


def test_streams_may_share_what_they_read_and_write_different_parts(strict_cuda, x):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x[:1] += x[2:].sum()
    x[1:2] += x[2:].sum()
    torch.cuda.synchronize()
    assert x.tolist() == [5, 6, 2, 3]


def test_a_replay_must_wait_too(strict_cuda, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.sum()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.zero_()
    with strict_cuda.expecting("a replay does not wait"):
        graph.replay()


@cases({"torch": lambda pinned, _: pinned.fill_(7), "numpy": lambda _, array: array.fill(7)})
def test_pinned_memory_must_not_be_rewritten_in_flight(strict_cuda, x, work):
    pinned = torch.arange(4).pin_memory()
    array = pinned.numpy()
    x.copy_(pinned, non_blocking=True)
    with strict_cuda.expecting("pinned memory"):
        try:
            work(pinned, array)
        finally:
            torch.cuda.synchronize()
    x.copy_(pinned, non_blocking=True)
    torch.cuda.current_stream().record_event().synchronize()
    pinned.fill_(8)


def test_a_download_must_be_awaited(strict_cuda, x):
    on_host = x.to("cpu", non_blocking=True)[1:]
    with strict_cuda.expecting("pinned memory"):
        on_host.tolist()
    torch.cuda.synchronize()
    assert on_host.tolist() == [1, 2, 3]


def test_streams_come_from_a_pool_and_each_thread_has_its_own_current_one(strict_cuda):
    streams = [torch.cuda.Stream("cuda:1") for _ in range(33)]
    assert len(set(streams)) == 32
    with torch.cuda.stream(streams[0]):
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (streams[32], 1)
        assert in_another_thread(torch.cuda.current_stream) == torch.cuda.default_stream(0)
    assert torch.cuda.current_device() == 0


def test_traffic_is_counted(strict_cuda, x):
    with strict_cuda.counting() as counts:
        torch.ones(4).pin_memory().to("cuda", non_blocking=True).view(2, 2).sum().item()
    assert counts == {"uploads": 1, "allocations": 2, "operators": 1, "read_backs": 1, "waits": 1}
