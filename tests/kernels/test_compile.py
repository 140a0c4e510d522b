import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.integration

KERNELS = {
    "_reserve", "_assign", "_append", "_write_csr", "_locate", "_expire",
    "_truncate", "_rollback", "_retire", "_drop_pages", "_share_pages", "_replace_if_shared",
    "_copy_if_shared", "_scan_logits", "_pick_token", "_scan_groups", "_find_cutoffs", "_accept",
    "_write_work_list", "_write_chunk_csr", "_apply_sinks", "_write_schedule", "_zero_padding",
    "_penalize", "_checksum", "_find_matches", "_write_drafts",
    "_find_groups", "_write_suffixes", "_attend_to_prefixes", "_merge_prefixes",
}  # fmt: skip


@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_kernels_compile_once_without_spills_and_move_128_bits(capability, pytestconfig):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_kernels", capability],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    found = json.loads(printed)
    # Append also quantises, and stores latents. The CSR kernel may write the slot mapping too, or
    # take a qo_indptr or an index_mapping.
    assert {name: len(each) for name, each in found.items()} == dict.fromkeys(KERNELS, 1) | {
        "_append": 3,
        "_write_csr": 4,
        "_scan_logits": 3,  # one for each mode of sampling
        "_pick_token": 2,
        "_attend_to_prefixes": 5,
        "_merge_prefixes": 3,
    }
    assert [name for name, each in found.items() if any(v["spilled_bytes"] for v in each)] == []
    movers = "_append", "_copy_if_shared", "_apply_sinks"
    for variant in (variant for name in movers for variant in found[name]):
        assert {"ld128", "st128"} <= set(variant["accesses"])
        assert [access for access in variant["accesses"] if "st" in access] == ["st128"]
    # sm_86 runs sm_80's code in 99 KiB. The later cards must have room for two blocks.
    room = 1024 * (99 if capability == "80" else 113)
    assert max(variant["shared_bytes"] for variant in found["_attend_to_prefixes"]) <= room
    readers = "_scan_logits", "_scan_groups", "_find_cutoffs", "_checksum"
    for variant in (variant for name in readers for variant in found[name]):
        assert "ld128" in variant["accesses"]
