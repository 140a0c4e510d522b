"""CPU time is the whole process's, from `read` to `wait`, for 3 MiB records over verbs: pyverbs
builds real work requests, and a counter stands in for the adapter, so no time goes on polling a
wire. A record's checksum is taken from main memory, and is timed apart by leaving it out. The
cache's calls are noted from `ExpertCache` itself, holding 25% of 8 layers of 32 experts under
seeded top-8 routing, and are replayed without it. With a sleep between layers, the cost of the
sleeps alone is taken off. Memory is anonymous and resident.
"""

import time
import zlib
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from bench.compare import OURS, all_equal, compare
from bench.rdma import cache_calls
from bench.rdma.far_end import EXPERTS, far_end, resident_bytes
from bench.rdma.rates import KEYS, MIB, skip_checksums
from bench.rehearsal import sized
from slotwise.rdma import ExpertClient, ExpertServer, pack
from slotwise.rdma.transport.memory import own_pages
from slotwise.rdma.transport.verbs import pyverbs_api
from tests.rdma import fake_verbs, samples

with_and_without_checksums = pytest.mark.parametrize(
    ("checksums", "note"), [(True, ""), (False, ", no checksum")]
)


class InstantAdapter(fake_verbs.Fabric):
    """Completes every READ at once, and moves no byte."""

    def __init__(self):
        super().__init__({"instant": fake_verbs.Adapter()})
        self.posted = self.completed = 0
        self._completion = pytest.importorskip("pyverbs.cq").WC
        self.SGE, self.SendWR = pyverbs_api.load().SGE, pyverbs_api.load().SendWR

    def QP(self, context, setup):
        pair = super().QP(context, setup)
        pair.post_send, setup.scq.poll = self._post, self._poll
        return pair

    def _post(self, request):
        self.posted += 1

    def _poll(self, most):
        count, self.completed = self.posted - self.completed, self.posted
        return count, [self._completion() for _ in range(count)]


@contextmanager
def instant_verbs(folder, slots, checksums=True, inter=4095):
    """The adapter, a client and its region, and a call that reads `slots` records into that."""
    adapter = InstantAdapter()
    # All experts are alike, so that a slot passes for any of them once it has that one's header.
    model = samples.floats_model(
        folder / "model", layers=1, experts=EXPERTS, inter=inter, hidden=128
    )
    pack(model, store := folder / "store")
    keys = (KEYS * slots)[:slots]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyverbs_api, "load", lambda: adapter)
        with ExpertServer(store) as server, ExpertClient(server.address, "verbs") as client:
            pages = own_pages(slots * client.record_stride)
            with ExpertClient(server.address, "tcp") as filler:  # so that identity checks pass
                filler.read(keys, into=filler.register(pages)).wait()
            region = client.register(pages)
            if not checksums:
                skip_checksums(client)
            adapter.posted = adapter.completed = 0  # connecting made a READ of its own
            yield adapter, client, region, lambda: client.read(keys, into=region).wait()


def cpu_seconds(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        fabric = fake_verbs.Fabric({"copying": fake_verbs.Adapter()})
        patch.setattr(pyverbs_api, "load", lambda: fabric)
        return cache_calls.note_calls(tmp_path_factory.mktemp("noted"), sized(150, 2), patch)


@with_and_without_checksums
@pytest.mark.parametrize(("pause", "pace"), [(0, "back to back"), (0.001, "1 ms between layers")])
def test_cpu_time_a_read_as_the_cache_sends_them(
    report, tmp_path, visits, pause, pace, checksums, note
):
    reads = sum(len(call[1]) for calls in visits for call in calls if call[0] == "read")

    def side():
        before = adapter.completed
        seconds = cpu_seconds(cache_calls.replay, bound, transfers, pause)
        seconds -= cpu_seconds(cache_calls.replay, [[]] * len(visits), [], pause)
        return {"µs": seconds / reads * 1e6}, adapter.completed - before

    with instant_verbs(tmp_path, cache_calls.SLOTS, checksums) as (adapter, client, region, _):
        transfers = []
        bound = cache_calls.bind(visits, client, region, transfers)
        measured = compare({OURS: side}, check=lambda done: done[OURS] == reads, runs=5)
    work = f"Client CPU time a READ, the expert cache's calls, {pace}{note}"
    report(measured.figure(work, "µs", at_most=20))


@with_and_without_checksums
@pytest.mark.parametrize("batch", [1, 64])
def test_cpu_time_a_read(report, tmp_path, batch, checksums, note):
    reads = sized(12_800, 128)

    def side():
        start, before = time.process_time(), adapter.completed
        for _ in range(reads // batch):
            read()
        return {"µs": (time.process_time() - start) / reads * 1e6}, adapter.completed - before

    with instant_verbs(tmp_path, batch, checksums) as (adapter, _, _, read):
        measured = compare({OURS: side}, check=lambda done: done[OURS] == reads, runs=5)
    report(measured.figure(f"Client CPU time a READ, {batch} a call{note}", "µs"))


def memory_growth(link, read, all_arrived):
    """`read` takes 64 records. `all_arrived` is told how many were read in all."""
    first, then = sized((300, 1_000_000 // 64), (1, 10))

    def side():
        for _ in range(first):
            read()
        before = resident_bytes()
        for _ in range(then):
            read()
        return {"MiB": (resident_bytes() - before) / MIB}, 64 * (first + then)

    measured = compare({OURS: side}, check=lambda n: all_arrived(n[OURS]), runs=1, warm_ups=0)
    return measured.figure(f"Client memory growth over 1M reads, {link}", "MiB", at_most=1)


def test_client_memory_over_verbs(report, tmp_path):
    with instant_verbs(tmp_path, 64, inter=5) as (adapter, _, _, read):
        report(memory_growth("verbs", read, lambda count: adapter.completed == count))


def test_client_memory_over_tcp(report):
    with far_end() as far, ExpertClient(far.ask("experts", 4), "tcp") as client:
        size = EXPERTS * client.record_stride
        region = client.register(own_pages(4 * size))

        def all_arrived(_):
            return zlib.crc32(region.buffer[-size:]) == far.ask("checksum", 4)

        report(memory_growth("TCP", lambda: client.read(KEYS * 4, region).wait(), all_arrived))


def test_server_memory(report):
    kib = sized(3072, 4)

    def side(count):
        with far_end() as far, ExitStack() as clients:
            address, checksums = far.ask("experts", kib), set()
            for _ in range(count):
                client = clients.enter_context(ExpertClient(address))
                with client.register(own_pages(EXPERTS * client.record_stride)) as region:
                    client.read(KEYS, into=region).wait()
                    checksums.add(zlib.crc32(region.buffer))
            return {"MiB": far.ask("memory") / MIB}, checksums

    sides = {OURS: partial(side, 64), "1 client": partial(side, 1)}
    measured = compare(sides, check=all_equal, runs=sized(3, 1), warm_ups=0)
    report(measured.figure("Server memory, 64 clients", "MiB", peer="1 client", at_most=1.25))
