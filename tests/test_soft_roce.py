"""The guest that the verbs tests run in."""

import subprocess
from pathlib import Path

import pytest

from tests.rdma.hosts import IN_GUEST


@pytest.mark.verbs
@pytest.mark.skipif(not IN_GUEST, reason="changes the kernel's settings: for the guest only")
def test_the_kernel_can_patch_code_that_its_other_cpu_is_running():
    """Every boot does so a few times. Each switch of this setting rewrites the scheduler."""
    setting = Path("/proc/sys/kernel/sched_schedstats")
    switching = ["sh", "-c", "while :; do yes | head -c 1M >/dev/null; done"]
    with subprocess.Popen(switching) as load:
        try:
            for value in ["1\n", "0\n"] * 200:
                setting.write_text(value)
                assert setting.read_text() == value
        finally:
            load.kill()
