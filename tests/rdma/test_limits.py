"""Input past a size limit is refused by a process that has no memory to read it into."""

import json
import os
import subprocess
import sys

import pytest

from tests.rdma import samples
from tests.rdma.raw_peers import frame, receive, scripted_server

pytestmark = pytest.mark.integration

CAPPED = """
import resource, sys, threading
import slotwise.rdma

threading.stack_size(1 << 20)  # clients dial in threads, and a default stack fills the cap
with open("/proc/self/statm") as statm:
    in_use = int(statm.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + (8 << 20),) * 2)
try:
    getattr(slotwise.rdma, sys.argv[1])(*sys.argv[2:])
except (slotwise.rdma.PeerError, ValueError) as refusal:
    print(refusal)
"""


def refusal_under_a_cap(*call):
    command = [sys.executable, "-c", CAPPED, *map(str, call)]
    return subprocess.check_output(command, text=True, timeout=60)


@pytest.mark.parametrize(
    ("call", "greeting", "limit"),
    [
        (["ExpertClient", "tcp"], b"\x01\0\0\x01", 16 << 20),
        (["ExpertClient", "tcp"], frame(samples.NVFP4_MANIFEST | {"inter": 1 << 24}), 1 << 31),
        (["WeightClient", "m", "tcp"], b"\x01\0\0\x10", 256 << 20),
    ],
    ids=["expert manifest", "record", "weight manifest"],
)
def test_from_a_server(call, greeting, limit):
    def script(sock):
        sock.sendall(greeting)
        receive(sock, 100)

    with scripted_server(script) as address:
        assert str(limit) in refusal_under_a_cap(call[0], address, *call[1:])


def test_a_stores_manifest(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps(samples.NVFP4_MANIFEST))
    os.truncate(tmp_path / "manifest.json", (16 << 20) + 1)
    assert str(16 << 20) in refusal_under_a_cap("ExpertServer", tmp_path)


def test_a_safetensors_header(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(((64 << 20) + 1).to_bytes(8, "little"))
    os.truncate(tmp_path / "model.safetensors", 65 << 20)
    assert "64 MiB" in refusal_under_a_cap("WeightServer", tmp_path)
