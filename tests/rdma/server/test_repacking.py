"""Whatever reads a store gets one whole store, though `pack` replaces it at the worst moment."""

import pytest

from slotwise.rdma import ExpertClient, ExpertServer
from slotwise.rdma.store import expert_store as stores
from slotwise.rdma.store.expert_store import ExpertStore
from slotwise.rdma.store.shards import Shard
from slotwise.serving.cli.stores import verify
from tests.rdma import samples

# A function of the store's module, and the call of it before which the store is packed again.
MOMENTS = {
    "before any file is open": (stores, "make_room_for_files", 1),
    "between two files": (stores, "FileIO", 2),
    "before records are read": (ExpertStore, "damage", 1),
}


@pytest.fixture(params=MOMENTS)
def repacked(request, tmp_path, monkeypatch):
    """A store, and the records that its reader must get."""
    owner, name, call = MOMENTS[request.param]
    store, original, calls = samples.make_store(tmp_path), getattr(owner, name), []
    is_open = owner is ExpertStore
    expected = samples.stored_records(
        store if is_open else samples.make_store(tmp_path / "twin", seed=1)
    )
    files = set(store.glob("*.xpr"))

    def pack_first(*arguments):
        calls.append(token := object())
        if calls.index(token) == call - 1:
            samples.make_store(tmp_path, seed=1)
        return original(*arguments)

    monkeypatch.setattr(owner, name, pack_first)
    yield store, expected
    assert not any(file.exists() for file in files)


def test_a_server_starts(repacked):
    store, expected = repacked
    with ExpertServer(store, rails=None) as server, ExpertClient(server.address, "tcp") as client:
        assert {key: client.fetch(*key) for key in expected} == expected


def test_verify_passes(repacked, capsys):
    verify(repacked[0])
    assert capsys.readouterr().out == "all 8 records match their checksums\n"


def test_split_copies_one_store(repacked, tmp_path):
    store, expected = repacked
    ExpertStore(store, Shard(1, 2)).split(tmp_path / "half")
    half = ExpertStore(tmp_path / "half")
    half.check_records()
    assert half.files[1].read_bytes() == expected[1, 2] + expected[1, 3]


def test_a_store_that_is_replaced_and_then_put_back(records, tmp_path, monkeypatch):
    """Its manifest reads the same afterwards, though a file was missing in between."""
    store, original = samples.make_store(tmp_path), stores.FileIO

    def open_during_another_store(path):
        monkeypatch.undo()
        samples.make_store(tmp_path, seed=1)
        try:
            return original(path)
        finally:
            samples.make_store(tmp_path)

    monkeypatch.setattr(stores, "FileIO", open_during_another_store)
    with ExpertServer(store, rails=None) as server, ExpertClient(server.address, "tcp") as client:
        assert client.fetch(0, 3) == records[0, 3]
