"""`pack` of Granite 3.1 1B-A400M, once for each scheme, in a fresh process. Memory is that
process's peak resident size, mapped files included, less its size after the imports. It is counted
in layers of the checkpoint's experts, 96 MiB each. The store must then pass its checksums.
"""

import subprocess
import sys
import tempfile

import pytest

from bench.compare import OURS, compare
from bench.rehearsal import rehearsing
from slotwise.rdma.pack.checkpoint import Checkpoint, model_folder
from slotwise.rdma.store.expert_store import ExpertStore
from tests.rdma.samples import floats_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PACK = """
import sys
from pathlib import Path
from slotwise.rdma import pack

def size(key):
    return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) << 10

imported = size("VmRSS:")
pack(sys.argv[1], sys.argv[2], quantize=sys.argv[3] or None)
print(size("VmHWM:") - imported)
"""


@pytest.mark.hub
@pytest.mark.parametrize("quantize", ["", "fp8", "int4"])
def test_peak_memory(report, tmp_path, quantize):
    model = floats_model(tmp_path) if rehearsing() else model_folder(GRANITE)
    tensors = Checkpoint(model).tensors

    def side():
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", PACK, model, folder, quantize]
            peak = int(subprocess.check_output(command))
            store = ExpertStore(folder)
            store.check_records()
        experts = sum(tensors[name].len for name in store.manifest.source_tensors)
        layers = peak * store.manifest.num_moe_layers / experts
        return {"layers": layers}, store.manifest.scheme.name

    measured = compare(
        {OURS: side}, check=lambda made: made[OURS] == (quantize or "dense"), runs=1, warm_ups=0
    )
    kind = quantize or "bf16"
    report(measured.figure(f"Peak memory while packing to {kind}", "layers", at_most=2))
