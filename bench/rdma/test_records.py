"""Expert records from a server in another process into a registered region of 16 slots.

Each figure is the median of 5 ratios, from runs of slotwise and of the peer taken in turn. The TCP
peer streams the same records with `sendall` and `recv_into`, and sends no requests; on loopback
both use Reno, and the ratio needs two free cores, as it halves when they share one. The verbs peer
is `ib_read_bw` on the same rail with the same size. With no adapter, both run on Soft-RoCE in an
emulated guest: that shows a gross fault, such as one read in flight, and says nothing about a real
adapter. To measure between two hosts, see bench/rdma/far_end.py.
"""

import json
import shutil
import subprocess
import sys

import pytest

from bench.rdma import rates
from bench.rdma.far_end import EXPERTS, REMOTE, far_end
from slotwise.rdma import ExpertClient
from slotwise.rdma.memory import own_pages
from tests.rdma.hosts import device_names


@pytest.mark.parametrize("mib", rates.RECORD_MIB)
def test_tcp(report, mib):
    rounds = 96 // mib
    with far_end() as far, ExpertClient(far.ask("experts", mib << 10), "tcp") as client:
        region = client.register(own_pages(EXPERTS * client.record_stride))
        result = rates.compare(
            lambda: rates.slotwise_rate(client, region, rounds),
            lambda: rates.bare_tcp_rate(far, region, rounds),
        )
    work = f"{mib} MiB records over {'' if REMOTE else 'loopback '}TCP"
    report(work, result.pop("ratio"), "x", peer="sendall and recv_into", at_least=0.9, **result)


def test_verbs(report, pytestconfig):
    pytest.importorskip("pyverbs")
    if not shutil.which("ib_read_bw"):
        pytest.skip("needs perftest")
    if device_names():
        where, results = "verbs", rates.verbs_rates(mib_a_run=8192, reader=0)
    elif REMOTE or not shutil.which("qemu-system-x86_64"):
        pytest.skip("needs an RDMA device, or QEMU for Soft-RoCE")
    else:
        guest = ["tests/soft-roce", "--rails", "2", "--"]
        command = [*guest, sys.executable, "-m", "bench.rdma.rates", "48", "1"]
        output = subprocess.check_output(command, cwd=pytestconfig.rootpath)
        where, results = "Soft-RoCE (emulated)", json.loads(output)
    for mib, result in results.items():
        work = f"{mib} MiB records over {where}"
        report(work, result.pop("ratio"), "x", peer="ib_read_bw", at_least=0.9, **result)
