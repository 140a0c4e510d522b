"""Expert records from another process into 16 registered slots, with their checksum verified. The
TCP peer sends no requests, and moves all 16 with one call at each end. Soft-RoCE runs in an
emulated guest: it shows a gross fault, such as one read in flight, and nothing about a real
adapter. `ib_read_bw`'s bytes cannot be checked.
"""

import json
import shutil
import subprocess
import sys

import pytest

from bench.compare import Comparison
from bench.rdma import rates
from bench.rdma.far_end import REMOTE
from bench.rehearsal import sized
from tests.rdma.hosts import device_names


@pytest.mark.parametrize("mib", rates.RECORD_MIB)
def test_tcp(report, mib):
    measured = rates.over_tcp(mib, mib_a_run=sized(3072, 16))
    work = f"{mib} MiB records over {'' if REMOTE else 'loopback '}TCP"
    report(measured.figure(work, "MiB/s", peer=rates.TCP_PEER, at_least=0.9))


def test_verbs(report, pytestconfig):
    pytest.importorskip("pyverbs")
    if not shutil.which("ib_read_bw"):
        pytest.skip("needs perftest")
    if device_names():
        where, by_size = "verbs", rates.over_verbs(mib_a_run=sized(8192, 16), reader=0)
    elif REMOTE or not shutil.which("qemu-system-x86_64"):
        pytest.skip("needs an RDMA device, or QEMU for Soft-RoCE")
    else:
        # `ib_read_bw` spins, so on a guest with one thread it would starve its own transfers.
        guest = ["tests/soft-roce", "--rails", "2", *sized(["--mttcg"], []), "--"]
        command = [*guest, sys.executable, "-m", "bench.rdma.rates", sized("48", "16"), "1"]
        output = subprocess.check_output(command, cwd=pytestconfig.rootpath)
        where, by_size = "Soft-RoCE", json.loads(output)
    for mib, measures in by_size.items():
        work = f"{mib} MiB records over {where}"
        report(Comparison(measures).figure(work, "MiB/s", peer=rates.VERBS_PEER, at_least=0.9))
