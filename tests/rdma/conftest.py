from contextlib import ExitStack

import pytest

from slotwise.rdma import ExpertClient, ExpertServer, WeightClient, WeightServer
from slotwise.rdma.client import dialer
from tests.rdma import hosts, samples


def pytest_runtest_setup(item):
    if item.get_closest_marker("verbs"):
        hosts.need_verbs()


@pytest.fixture(autouse=True)
def _nothing_was_said_yet(monkeypatch):
    monkeypatch.setattr(dialer, "_logged_fallbacks", {})


@pytest.fixture(params=["tcp", pytest.param("verbs", marks=pytest.mark.verbs)])
def transport(request):
    return request.param


def addresses(servers):
    return [each.address for each in servers] if isinstance(servers, list) else servers.address


class Peers(ExitStack):
    """Starts servers and clients on one transport, and closes them after the test."""

    def __init__(self, transport):
        super().__init__()
        self.transport = transport
        self._serving, self._reading = hosts.two_rails() if transport == "verbs" else (None, ())

    def _reserve(self):
        return hosts.address_of(self.enter_context(hosts.reserve_port()))

    def expert_server(self, store, listen=None, **options):
        listen = listen or self._reserve()
        return self.enter_context(ExpertServer(store, listen, rails=self._serving, **options))

    def weight_server(self, folders, listen=None, **options):
        listen = listen or self._reserve()
        return self.enter_context(WeightServer(folders, listen, rails=self._serving, **options))

    def experts(self, server, **options):
        options = {"transport": self.transport, "rails": self._reading} | options
        return self.enter_context(ExpertClient(addresses(server), **options))

    def weights(self, server, name, **options):
        options = {"transport": self.transport, "rails": self._reading} | options
        return self.enter_context(WeightClient(addresses(server), name, **options))


@pytest.fixture
def peers(transport):
    with Peers(transport) as peers:
        yield peers


@pytest.fixture
def tcp():
    """For what only TCP can show. Over verbs, an adapter serves even a paused process."""
    with Peers("tcp") as peers:
        yield peers


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """2 layers of 4 experts, 8 KiB a record. Tests must not change it."""
    return samples.make_store(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def records(store):
    return samples.stored_records(store)


@pytest.fixture(scope="session")
def big_store(tmp_path_factory):
    """1 layer of 4 experts, 4.5 MiB a record: more than one READ each."""
    folder = tmp_path_factory.mktemp("big")
    return samples.make_store(folder, layers=1, inter=768, hidden=1024)


@pytest.fixture(scope="session")
def big_records(big_store):
    return samples.stored_records(big_store)
