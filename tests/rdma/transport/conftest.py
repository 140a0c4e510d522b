import pytest

from slotwise.rdma.transport.verbs import devices, pyverbs_api
from tests.rdma.fake_verbs import Adapter, Fabric


@pytest.fixture
def fabric(monkeypatch):
    """Stands in for pyverbs, and fails a test that leaves anything open."""
    fabric = Fabric({"near": Adapter(), "far": Adapter()})
    monkeypatch.setattr(pyverbs_api, "load", lambda: fabric)
    monkeypatch.setattr(devices, "in_our_namespace", lambda *_: True)
    yield fabric
    assert not fabric.pairs
    assert not fabric.regions
    assert not fabric.queues
    assert not fabric.contexts
