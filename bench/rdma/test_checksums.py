"""What it costs a client to check every byte: the same client with and without its CRC-32, reading
from another process over TCP. The peer still compares each record's header. Every run's bytes must
be the server's.
"""

import zlib
from functools import partial

import pytest

from bench.compare import OURS, compare, timed
from bench.rdma import rates
from bench.rdma.far_end import EXPERTS, REMOTE, TENSOR_BYTES, far_end
from bench.rehearsal import sized
from slotwise.rdma import ExpertClient, WeightClient
from slotwise.rdma.transport.memory import own_pages

PEER = "no checksums"
LINK = "TCP" if REMOTE else "loopback TCP"


@pytest.mark.parametrize("mib", rates.RECORD_MIB)
def test_records(report, mib):
    rounds = max(sized(3072, 16) // (mib * EXPERTS), 1)
    with far_end() as far:
        address, stored = far.ask("experts", mib << 10), far.ask("checksum", mib << 10)
        with ExpertClient(address, "tcp") as ours, ExpertClient(address, "tcp") as peer:
            rates.skip_checksums(peer)
            pages, sides = own_pages(EXPERTS * ours.record_stride), {}
            for name, client in {OURS: ours, PEER: peer}.items():
                fill = partial(rates.with_client, client)
                sides[name] = partial(rates.filling, client.register(pages), rounds, fill)
            measured = compare(
                sides, check=lambda got: {*got.values()} == {stored}, runs=sized(9, 1)
            )
    report(measured.figure(f"{mib} MiB records over {LINK}", "MiB/s", peer=PEER, at_least=0.8))


def load(client):
    seconds, tensors = timed(client.load)
    return {"MiB/s": tensors["t0"].nbytes / rates.MIB / seconds}, zlib.crc32(tensors["t0"].numpy())


def test_weights(report):
    mib = sized(1024, 1)
    with far_end() as far:
        address, stored = far.ask("weights", mib * rates.MIB // TENSOR_BYTES)
        with (
            WeightClient(address, "one", "tcp") as ours,
            WeightClient(address, "one", "tcp") as peer,
        ):
            peer.checksums = None
            sides = {OURS: partial(load, ours), PEER: partial(load, peer)}
            measured = compare(
                sides, check=lambda got: {*got.values()} == {stored}, runs=sized(9, 1)
            )
    report(measured.figure(f"A tensor of {mib} MiB over {LINK}", "MiB/s", peer=PEER, at_least=0.8))
