"""The part of both engines' remote experts that knows no engine: is this the model's store?"""

import time

import pytest
import torch

from slotwise.rdma import ExpertServer, PeerError, WeightServer, pack
from slotwise.rdma.transport.tls import server_context
from slotwise.serving.moe.cached_experts import ExpertShape, check_store_fits
from slotwise.serving.plugins import weights
from slotwise.serving.plugins.options import Options
from slotwise.serving.plugins.weights import Target, connect_experts, load_weights
from tests.certificates import mutual_tls
from tests.engines.outage import GOES_ON
from tests.rdma.samples import floats_model, stored_records

SHAPE = ExpertShape(experts=4, hidden=40, intermediate=24, gated=True, biased=False)


def checkpoint(folder, **settings):
    (floats_model(folder, **settings) / "config.json").write_text("{}")
    return folder


@pytest.fixture
def client(tmp_path):
    pack(checkpoint(tmp_path / "model"), tmp_path / "store")
    with (
        ExpertServer(tmp_path / "store", shard="0/2") as first,
        ExpertServer(tmp_path / "store", shard="1/2") as second,
        connect_experts(Options(experts=[first.address, second.address])) as client,
    ):
        yield client


@pytest.fixture(params=["files", "server"])
def loaded(request, client):
    """The names of the tensors that an engine is given."""

    def loaded(folder):
        given = {}

        def load(tensors):
            given.update((name, tensor.clone()) for name, tensor in tensors)

        with WeightServer(folder) as server:
            address = server.address if request.param == "server" else None
            options = Options(address, experts=client.address)
            load_weights(torch.nn.Module(), load, options, Target(str(folder)), client)
        return list(given)

    return loaded


def test_a_layer_is_found_by_its_number_in_the_model(client):
    assert [check_store_fits(client.manifest, layer, SHAPE, "") for layer in (1, 2)] == [0, 1]
    with pytest.raises(ValueError, match="nothing for layer 0"):
        check_store_fits(client.manifest, 0, SHAPE, "")


@pytest.mark.parametrize(
    ("name", "value"),
    [("experts", 8), ("hidden", 24), ("intermediate", 40), ("gated", False), ("biased", True)],
)
def test_experts_of_another_shape_are_refused(client, name, value):
    with pytest.raises(ValueError, match=f"has {name}={getattr(SHAPE, name)}, and layer 1 {value}"):
        check_store_fits(client.manifest, 1, SHAPE._replace(**{name: value}), "")


def test_the_engine_is_given_all_but_the_experts(loaded, tmp_path):
    assert loaded(tmp_path / "model") == ["model.norm.weight"]


def test_another_models_store_is_refused(loaded, tmp_path):
    with pytest.raises(ValueError, match=r"the expert store at .* their weights differ"):
        loaded(checkpoint(tmp_path / "other" / "model", byte=0x3D))


@pytest.mark.integration
def test_both_kinds_of_server_are_reached_over_mutual_tls(tmp_path):
    pack(model := checkpoint(tmp_path / "model"), store := tmp_path / "store")
    files, (cert, key, ca) = mutual_tls(tmp_path)
    tls = server_context(*files)
    with ExpertServer(store, tls=tls) as first, WeightServer(model, tls=tls) as second:
        config = {"experts": first.address, "address": second.address, "tls_ca": ca}
        options = Options.parse(config | {"tls_cert": cert, "tls_key": key})
        with connect_experts(options) as client:
            assert client.manifest.num_experts == SHAPE.experts
        with weights.connect(options, Target(str(model))) as client:
            assert "model.norm.weight" in client.tensors
        with pytest.raises(PeerError):
            connect_experts(Options.parse(config | {"timeout": 1}))


def test_an_engine_waits_out_an_outage_by_default(tmp_path, caplog):
    pack(checkpoint(tmp_path / "model"), store := tmp_path / "store")
    with ExpertServer(store) as server:
        client = connect_experts(Options.parse({"experts": server.address, "timeout": 1}))
    with client:
        region = client.register(bytearray(client.record_stride))
        transfer = client.read([(1, 3)], region)
        while GOES_ON not in caplog.text and not transfer.done():
            time.sleep(0.02)
        with ExpertServer(store, server.address):
            transfer.wait()
        assert region.record(0).tobytes() == stored_records(store)[1, 3]


def test_an_engine_does_not_wait_for_a_server_that_it_never_reached(tmp_path):
    pack(checkpoint(tmp_path / "model"), tmp_path / "store")
    with ExpertServer(tmp_path / "store") as server:
        options = Options.parse({"experts": server.address})
    with pytest.raises(PeerError, match="cannot connect"):
        connect_experts(options)
