"""Expert records from another process into 16 slots, over loopback TCP, against Mooncake's Transfer
Engine. We verify each record's checksum, and Mooncake verifies nothing. Both run in one network
namespace that has only loopback, with Reno. Mooncake uses its peer-to-peer handshake, serves the
same bytes from memory, and polls while it waits, which takes a core. For each row it is tried with
no connection pool, and with 1 to 8 lanes, three slice sizes and our limit on unsent bytes on and
off; streams are tried in whole and in overlapped batches. The three fastest run in turn with us,
and the row shows the best of them. Every run's bytes must be the store's.
"""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from bench.compare import Figure
from bench.rdma.far_end import REMOTE
from bench.rdma.mooncake_peer import ISOLATED, PACKAGE


def test_tcp(report, pytestconfig):
    if REMOTE or not find_spec("mooncake"):
        pytest.skip(f"needs {PACKAGE}, and runs only on loopback")
    command = [*ISOLATED, sys.executable, "-m", "bench.rdma.mooncake_peer"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as child:
        for line in child.stdout:
            report(Figure(**json.loads(line)))
    assert child.returncode == 0
