import json
import os
import subprocess
import sys

import pytest

KERNELS = {
    "_reserve", "_assign", "_append", "_gather", "_count_pages", "_list_pages", "_locate",
    "_truncate", "_rollback", "_retire", "_drop_pages", "_share_pages", "_replace_if_shared",
    "_copy_page",
}  # fmt: skip


@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_kernels_compile_once_without_spills_and_move_128_bits(capability, pytestconfig):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_kernels", capability],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    found = json.loads(printed)
    # The second variant of append is the one that quantises.
    assert {name: len(each) for name, each in found.items()} == dict.fromkeys(KERNELS, 1) | {
        "_append": 2
    }
    assert [name for name, each in found.items() if any(v["spilled_bytes"] for v in each)] == []
    for variant in *found["_append"], *found["_gather"], *found["_copy_page"]:
        assert {"ld128", "st128"} <= set(variant["accesses"])
        assert [access for access in variant["accesses"] if "st" in access] == ["st128"]
