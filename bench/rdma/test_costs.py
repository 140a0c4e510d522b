"""What a read and a client cost in CPU time and memory.

CPU time is the whole process's, from `read` to `wait` with identity checks, for 1 MiB records on
the verbs transport. pyverbs builds the real work requests and completions; only the adapter's two
calls, posting and polling, are replaced by a counter. Memory is anonymous resident memory.
"""

import statistics
import time
from contextlib import ExitStack, contextmanager

import pytest

from bench.rdma.far_end import EXPERTS, far_end, resident_bytes
from bench.rdma.rates import KEYS, MIB
from slotwise.rdma import ExpertClient, ExpertServer, pyverbs_api
from slotwise.rdma.memory import own_pages
from tests.rdma import fake_verbs, samples


class InstantAdapter(fake_verbs.Fabric):
    """Completes every READ at once, and moves no byte."""

    def __init__(self):
        super().__init__({"instant": fake_verbs.Adapter()})
        self.posted = 0
        self._completion = pytest.importorskip("pyverbs.cq").WC
        self.SGE, self.SendWR = pyverbs_api.load().SGE, pyverbs_api.load().SendWR

    def QP(self, context, setup):
        pair = super().QP(context, setup)
        pair.post_send, setup.scq.poll = self._post, self._poll
        return pair

    def _post(self, request):
        self.posted += 1

    def _poll(self, most):
        count, self.posted = self.posted, 0
        return count, [self._completion() for _ in range(count)]


@contextmanager
def instant_verbs(folder, slots):
    adapter = InstantAdapter()
    store = samples.make_store(folder, layers=1, experts=EXPERTS, inter=1365, hidden=128)
    keys = (KEYS * slots)[:slots]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyverbs_api, "load", lambda: adapter)
        with ExpertServer(store) as server, ExpertClient(server.address, "verbs") as client:
            pages = own_pages(slots * client.record_stride)
            with ExpertClient(server.address, "tcp") as filler:  # so that identity checks pass
                filler.read(keys, into=filler.register(pages)).wait()
            region = client.register(pages)
            yield lambda: client.read(keys, into=region).wait()


@pytest.mark.parametrize(("batch", "target"), [(64, 15), (8, None), (1, None)])
def test_cpu_time_a_read(report, tmp_path, batch, target):
    def microseconds(read):
        start = time.process_time()
        for _ in range(12_800 // batch):
            read()
        return (time.process_time() - start) / 12_800 * 1e6

    with instant_verbs(tmp_path, batch) as read:
        cost = statistics.median(microseconds(read) for _ in range(5))
    report(f"Client CPU time a READ, {batch} a call", cost, "µs", at_most=target)


def growth_over_a_million(read, batch):
    """In MiB, after the first 20,000 reads."""
    for _ in range(20_000 // batch):
        read()
    before = resident_bytes()
    for _ in range(1_000_000 // batch):
        read()
    return (resident_bytes() - before) / MIB


def test_client_memory_over_verbs(report, tmp_path):
    with instant_verbs(tmp_path, 64) as read:
        growth = growth_over_a_million(read, 64)
    report("Client memory growth over 1M READs, adapter left out", growth, "MiB", at_most=1)


def test_client_memory_over_tcp(report):
    with far_end() as far, ExpertClient(far.ask("experts", 4), "tcp") as client:
        region = client.register(own_pages(64 * client.record_stride))
        growth = growth_over_a_million(lambda: client.read(KEYS * 4, into=region).wait(), 64)
    report("Client memory growth over 1M reads, TCP", growth, "MiB", at_most=1)


def test_server_memory(report):
    with far_end() as far, ExitStack() as clients:
        address, sizes = far.ask("experts", 3072), []
        pages = own_pages(EXPERTS * 3 * MIB)
        for _ in range(64):
            client = clients.enter_context(ExpertClient(address))
            with client.register(pages) as region:
                client.read(KEYS, into=region).wait()
            sizes.append(far.ask("memory") / MIB)
    details = {"mib_with_1": round(sizes[0], 1), "mib_with_64": round(sizes[-1], 1)}
    work = f"Server memory with 64 clients, {client.transport}"
    report(work, sizes[-1] / sizes[0], "x", peer="1 client", at_most=1.25, **details)
