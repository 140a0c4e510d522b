"""What a quantiser's own code wrote packs to records that expand as that code expands them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from slotwise.kernels.moe.unpack import Matrices, expand
from slotwise.rdma import pack
from tests.rdma.pack.makers import BLOCK, GROUP, VECTORS
from tests.rdma.samples import stored_records
from tests.serving.shipped import (
    AWQ,
    COMPRESSED_NVFP4,
    FP8,
    GPTQ,
    compressed_fp8,
    compressed_tensors,
    modelopt,
)

CONFIGS = {
    "fp8": FP8 | {"weight_block_size": BLOCK},
    "fp8 with E8M0 scales": FP8 | {"weight_block_size": BLOCK, "scale_fmt": "ue8m0"},
    "int4": compressed_tensors(group_size=GROUP),
    "int4 with zero points": compressed_tensors(group_size=GROUP, symmetric=False),
    "nvfp4": modelopt("NVFP4"),
    "ModelOpt fp8 by tensor": modelopt("FP8"),
    "ModelOpt fp8 by channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "compressed fp8 by tensor": compressed_fp8("tensor"),
    "compressed fp8 by channel": compressed_fp8("channel"),
    "compressed fp8 by block": compressed_fp8("block", BLOCK),
    "compressed nvfp4": COMPRESSED_NVFP4,
    "fp4 in int8": FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
    "awq": AWQ | {"group_size": GROUP},
    "gptq": GPTQ | {"group_size": GROUP},
    "gptq with zero points": GPTQ | {"group_size": GROUP, "sym": False},
}


@pytest.mark.parametrize("form", CONFIGS)
def test_a_record_expands_to_its_makers_bits(tmp_path, form):
    vectors = load_file(VECTORS)
    tensors = {key.split("/")[1]: t for key, t in vectors.items() if key.startswith(f"{form}/")}
    theirs = tensors.pop("expanded")
    expert = {
        f"model.layers.0.mlp.experts.0.{role}_proj.{name}": tensor.clone()
        for role in ("up", "down")
        for name, tensor in tensors.items()
    }
    save_file(expert, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": CONFIGS[form]}))
    manifest = pack(tmp_path, tmp_path / "store")
    fields = manifest.weights(bytearray(stored_records(tmp_path / "store")[0, 0]))
    parts = {key: fields.get(f"down_{key}") for key in ("scale", "zero", "global_scale")}
    scheme = manifest.scheme
    ours = expand(Matrices(fields["down"], scheme.name, block=scheme.block, **parts))
    # We multiply by the reciprocal of a scale that compressed-tensors divides by.
    rounding = 2**-22 if form == "compressed nvfp4" else 0
    torch.testing.assert_close(ours, theirs, atol=0, rtol=rounding)
