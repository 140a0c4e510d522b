import itertools
import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.integration

CAPABILITIES = ["80", "90", "100"]
QUICK = [("80", "fp8"), ("90", "dense"), ("100", "nvfp4")]
SCHEMES = ["dense", "fp8", "int4", "nvfp4", "mxfp4"]
EVERY_TILING = [
    (1,),
    (2, 8),
    (9, 32, 100),
    (256,),
    (2048,),
]  # batches, grouped by the tiling they share


@pytest.mark.parametrize(
    ("capability", "scheme", "tilings"),
    [
        *((*case, [(1,), (2, 3, 8)]) for case in QUICK),
        *(
            pytest.param(capability, scheme, EVERY_TILING, marks=pytest.mark.slow)
            for capability in CAPABILITIES
            for scheme in SCHEMES
        ),
    ],
)
def test_a_tiling_compiles_once_without_spills(capability, scheme, tilings, pytestconfig):
    found = compiled(capability, scheme, itertools.chain(*tilings), pytestconfig.rootpath)
    assert (len(found["_project"]), len(found["_weighted_sum"])) == (2 * len(tilings), 1)
    assert [name for name, each in found.items() if any(v["spilled_bytes"] for v in each)] == []
    if capability == "80":  # sm_86 and sm_89 get the same code, and have less room
        assert max(variant["shared_bytes"] for variant in found["_project"]) <= 99 * 1024


@pytest.mark.parametrize("scheme", ["fp8", "fp8 in odd blocks", "fp8 by channel"])
def test_many_scales_still_fit_in_a_small_cards_shared_memory(scheme, pytestconfig):
    found = compiled("89", scheme, [2, 256], pytestconfig.rootpath)
    assert max(variant["shared_bytes"] for variant in found["_project"]) <= 99 * 1024


@pytest.mark.parametrize("capability", ["90", "100"])
def test_four_bits_compile_for_the_tensor_cores_of_a_large_batch(capability, pytestconfig):
    assert len(compiled(capability, "int4", [32], pytestconfig.rootpath)["_project"]) == 2


def test_a_transposed_matrix_is_not_read_one_number_at_a_time(pytestconfig):
    found = compiled("90", "dense transposed", [1], pytestconfig.rootpath)
    assert ["ld16" in variant["accesses"] for variant in found["_project"]] == [False, False]


def test_biases_zero_points_limits_and_ungated_experts_compile(pytestconfig):
    found = compiled("90", "variants", [], pytestconfig.rootpath)
    assert len(found["_project"]) == 2 * 4


def compiled(capability, scheme, batches, root):
    printed = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "tests.kernels.moe.compile_moe",
            capability,
            scheme,
            *map(str, batches),
        ],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=root,
    )
    return json.loads(printed)
