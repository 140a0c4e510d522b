"""Saved models rewritten as quantisers ship them, each with a twin whose weights are expanded.

Codes and scales are random, so that every code occurs and no two scales are alike.
"""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
BLOCK, GROUP = (32, 16), 32
EXPERTS = r"\.experts\..*(_proj|_proj\.weight|\.w[123]\.weight)$"
OTHERS = r"([qo]_proj|\.wq_[ab]|\.wo_[ab]|shared_experts?\.(w[123]|\w+_proj))\.weight$"


def spread(scales, rows, columns, like):
    wide = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return wide[: like.shape[0], : like.shape[1]]


def scales_for(shape, rows, columns, size):
    return size * (0.5 + torch.rand(-(-shape[0] // rows), -(-shape[1] // columns)))


def words(nibbles):
    """Eight to an int32, the first lowest."""
    eights = pad(nibbles, (0, -nibbles.shape[1] % 8)).unflatten(1, (-1, 8))
    return (eights << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def fp4(shape):
    codes = torch.randint(16, shape)
    values = E2M1[codes % 8] * (1 - 2 * (codes // 8))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), values


def fp8(shape, block=BLOCK):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = scales_for(shape, *block, 2e-3)
    return {"": codes, "_scale_inv": scales}, codes.float() * spread(scales, *block, codes)


def fp8_with_scale(shape, block=(1, None), scale_shape=None):
    """A side of None is the whole matrix's."""
    block = [side or whole for side, whole in zip(block, shape, strict=True)]
    tensors, values = fp8(shape, block)
    scales = tensors["_scale_inv"]
    scales = scales if scale_shape is None else scales.view(scale_shape)
    return {"": tensors[""], "_scale": scales, ".input_scale": torch.tensor(3.0)}, values


def fp8_with_e8m0(shape):
    codes, powers = fp8(shape)[0][""], torch.randint(-11, -8, scales_for(shape, 32, 32, 1).shape)
    scales = (powers + 127).byte().view(torch.float8_e8m0fnu)
    return {"": codes, ".scale": scales}, codes.float() * spread(2.0**powers, 32, 32, codes)


def random_int4(shape, group, symmetric, dtype):
    """Nibbles, zero points, scales, and the weights that they stand for."""
    group = shape[1] if group == -1 else group
    nibbles, scales = torch.randint(16, shape), scales_for(shape, 1, group, 0.03).to(dtype)
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    steps = nibbles - spread(zeros, 1, group, nibbles)
    return nibbles, zeros, scales, steps * spread(scales, 1, group, nibbles)


def int4(shape, symmetric=True, group=GROUP, with_shape=True):
    nibbles, zeros, scales, values = random_int4(shape, group, symmetric, torch.bfloat16)
    tensors = {"_packed": words(nibbles), "_scale": scales}
    if with_shape:
        tensors["_shape"] = torch.tensor(shape)
    if not symmetric:
        tensors["_zero_point"] = words(zeros.T).T
    return tensors, values


def awq(shape, group=GROUP):
    def interleaved(nibbles):
        return words(nibbles.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    nibbles, zeros, scales, values = random_int4(shape, group, False, torch.float16)
    tensors = {".qweight": interleaved(nibbles), ".qzeros": interleaved(zeros), ".scales": scales.T}
    return tensors, values


def gptq(shape, group=GROUP, symmetric=True, version=1):
    nibbles, zeros, scales, values = random_int4(shape, group, symmetric, torch.float16)
    # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next one.
    stored = words(zeros.T) - (0x11111111 if version == 1 else 0)
    tensors = {".qweight": words(nibbles).T, ".qzeros": stored, ".scales": scales.T}
    order = torch.arange(shape[1], dtype=torch.int32) // (shape[1] if group == -1 else group)
    return tensors | {".g_idx": order, ".bias": torch.zeros(shape[0]).half()}, values


def nvfp4(shape, overall=None):
    packed, values = fp4(shape)
    scales = scales_for(shape, 1, 16, 100).to(torch.float8_e4m3fn)
    overall = 7e-4 * (0.5 + torch.rand(())) if overall is None else overall
    tensors = {"": packed, "_scale": scales, "_scale_2": overall, ".input_scale": torch.tensor(3.0)}
    return tensors, values * (spread(scales, 1, 16, values) * overall)


def packed_nvfp4(shape):
    (packed, values), divisor = fp4(shape), 1000 + 1000 * torch.rand(1)
    scales = scales_for(shape, 1, 16, 100).to(torch.float8_e4m3fn)
    tensors = {"_packed": packed, "_scale": scales, "_global_scale": divisor}
    tensors[".input_global_scale"] = torch.tensor([3.0])
    return tensors, values * (spread(scales, 1, 16, values) / divisor)


def fp4_in_int8(shape):
    tensors, values = mxfp4(shape)
    codes, scales = tensors["_blocks"].flatten(1), tensors["_scales"]
    return {"": codes.view(torch.int8), ".scale": scales.view(torch.float8_e8m0fnu)}, values


def mxfp4(shape):
    packed, values = fp4(shape)
    scales = torch.randint(121, 125, (shape[0], shape[1] // 32), dtype=torch.uint8)
    tensors = {"_blocks": packed.unflatten(1, (-1, 16)), "_scales": scales}
    return tensors, values * spread(2.0 ** (scales.float() - 127), 1, 32, values)


def compressed_tensors(format="pack-quantized", **weights):
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
    usual |= {"symmetric": True, "actorder": None, "block_structure": None, "dynamic": False}
    group = {"targets": ["Linear"], "input_activations": None, "weights": usual | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*[kv]_proj", "re:.*gate$"],
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
    }


def compressed_fp8(strategy, block=None):
    weights = {"num_bits": 8, "type": "float", "group_size": None, "block_structure": block}
    return compressed_tensors("float-quantized", strategy=strategy, **weights)


def in_groups(*configs):
    groups = [each["config_groups"]["group_0"] | {"format": each["format"]} for each in configs]
    named = {f"group_{number}": group for number, group in enumerate(groups)}
    return configs[0] | {"format": "mixed-precision", "config_groups": named}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def modelopt_file(algorithm, **more):
    """This goes in hf_quant_config.json."""
    settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head"]} | more
    return {"producer": {"name": "modelopt", "version": "0.33.0"}, "quantization": settings}


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}
COMPRESSED_NVFP4 = compressed_tensors(
    "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
)
MIXED = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
}
fp8_by_tensor = partial(fp8_with_scale, block=(None, None), scale_shape=())
# A name begins with the store's scheme. Of several makers, the first whose pattern matches is used.
FORMS = {
    "fp8": (fp8, FP8 | {"weight_block_size": BLOCK}),
    "fp8 in squares": (partial(fp8, block=(32, 32)), FP8 | {"weight_block_size": [32, 32]}),
    "fp8 with E8M0 scales": (fp8_with_e8m0, FP8 | {"weight_block_size": [32, 32]}),
    "fp8 with no blocks": (fp8_by_tensor, FP8),
    "fp8 compressed by channel": (fp8_with_scale, compressed_fp8("channel")),
    "fp8 compressed by tensor": (partial(fp8_by_tensor, scale_shape=1), compressed_fp8("tensor")),
    "fp8 compressed by block": (
        partial(fp8_with_scale, block=BLOCK),
        compressed_fp8("block", BLOCK),
    ),
    "fp8 in blocks and channels": (
        {r"experts\.\d\.down": partial(fp8_with_scale, block=(32, 64)), "": fp8_with_scale},
        in_groups(compressed_fp8("channel"), compressed_fp8("block", (32, 64))),
    ),
    "fp8 from ModelOpt": (fp8_by_tensor, modelopt("FP8")),
    "fp8 with its own file": (fp8_by_tensor, modelopt_file("FP8")),
    "fp8 from ModelOpt by channel": (fp8_with_scale, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "int4": (int4, compressed_tensors()),
    "int4 with zero points": (
        partial(int4, symmetric=False),
        compressed_tensors(symmetric=False, actorder="weight"),
    ),
    "int4 with no shape": (
        partial(int4, symmetric=False, with_shape=False),
        compressed_tensors(symmetric=False),
    ),
    "int4 in groups of three sizes": (
        {r"layers\.1\..*down": partial(int4, group=16), EXPERTS: int4, "": partial(int4, group=-1)},
        in_groups(
            compressed_tensors(),
            compressed_tensors(group_size=16),
            compressed_tensors(strategy="channel", group_size=None),
        ),
    ),
    "int4 from AWQ": (awq, AWQ),
    "int4 from AWQ by row": (partial(awq, group=-1), AWQ | {"group_size": -1}),
    "int4 from GPTQ": (gptq, GPTQ),
    "int4 from GPTQ with zero points": (partial(gptq, symmetric=False), GPTQ | {"sym": False}),
    "int4 from GPTQ 2 by row": (
        partial(gptq, group=-1, symmetric=False, version=2),
        GPTQ | {"group_size": -1, "sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"},
    ),
    "int4 from GPTQ with overrides": (
        {r"\.w2": partial(gptq, group=16, symmetric=False), "": gptq},
        GPTQ
        | {"dynamic": {r"+:.*\.w2": {"group_size": 16, "sym": False}, "-:.*gate": {"bits": 16}}},
    ),
    "nvfp4": (nvfp4, modelopt("NVFP4")),
    "nvfp4 with its own file": (nvfp4, modelopt_file("NVFP4", group_size=16)),
    "nvfp4 in mixed precision": (
        {EXPERTS: nvfp4, "": fp8_by_tensor},
        modelopt_file("MIXED_PRECISION", quantized_layers=MIXED),
    ),
    "nvfp4 compressed": (packed_nvfp4, COMPRESSED_NVFP4),
    "nvfp4 compressed beside fp8": (
        {EXPERTS: packed_nvfp4, "": fp8_with_scale},
        in_groups(compressed_fp8("channel"), COMPRESSED_NVFP4),
    ),
    "nvfp4 but for the first layer": (
        {r"layers\.0\.": fp8_by_tensor, "": nvfp4},
        modelopt("MIXED_PRECISION", quantized_layers=MIXED),
    ),
    "mxfp4": ({EXPERTS: mxfp4}, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    "mxfp4 beside fp8": (
        {EXPERTS: fp4_in_int8, "": fp8_with_e8m0},
        FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"},
    ),
}


def stack(make, shape, transposed):
    """gpt-oss leaves a transposed stack's codes as they were made, and the others turn them too."""
    shared = {"overall": torch.tensor(7e-4)} if make is nvfp4 else {}
    made = [make(shape[:0:-1] if transposed else shape[1:], **shared) for _ in range(shape[0])]
    tensors = {key: torch.stack([own[key] for own, _ in made]) for key in made[0][0]}
    values = torch.stack([values for _, values in made])
    if transposed and make is not mxfp4:
        tensors = {key: t.mT if t.ndim == 3 else t for key, t in tensors.items()}
    if tensors.pop(".input_scale", None) is not None:  # as ModelOpt names them
        tensors = {key and f"_weight{key}": tensor for key, tensor in tensors.items()}
        tensors["_input_scale"] = torch.tensor(3.0)
    if shared:
        tensors["_weight_scale_2"] = shared["overall"]
    return tensors, values.mT if transposed else values


def layer_tensors(name, tensors):
    """A key that begins with a dot stands beside the layer's `weight`, and any other extends it."""
    layer = name.removesuffix(".weight")
    return {(layer if key[:1] == "." else name) + key: tensor for key, tensor in tensors.items()}


def unstacked(make, name, shape, transposed):
    """As a quantiser saves a stack once it has made a linear layer of each expert's matrices."""
    module, _, leaf = name.rpartition(".")
    roles = leaf.split("_")[:-1]
    rows, columns = shape[:0:-1] if transposed else shape[1:]
    shipped, values = {}, []
    for expert in range(shape[0]):
        for role in roles:
            tensors, matrix = make((rows // len(roles), columns))
            shipped |= layer_tensors(f"{module}.{expert}.{role}_proj.weight", tensors)
            values.append(matrix)
    whole = torch.cat(values).view(-1, rows, columns)
    return shipped, whole.mT if transposed else whole


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def ship(twin, folder, form, transposed=False, unstack=False):
    """Writes the quantised model to `folder`, and its expanded weights over those of `twin`."""
    torch.manual_seed(0)
    makers, quantization = FORMS[form]
    makers = makers if isinstance(makers, dict) else {"": makers}
    expanded, shipped = load_file(twin / "model.safetensors"), {}
    for name, weight in expanded.items():
        make = next((make for pattern, make in makers.items() if re.search(pattern, name)), None)
        shape = tuple(weight.shape)
        if not (make and re.search(f"{EXPERTS}|{OTHERS}", name)):
            tensors, values = {name: weight}, weight
        elif weight.ndim == 3 and unstack:
            tensors, values = unstacked(make, name, shape, transposed)
        else:
            tensors, values = make(shape) if weight.ndim == 2 else stack(make, shape, transposed)
            tensors = layer_tensors(name, tensors)
        shipped |= {key: tensor.contiguous() for key, tensor in tensors.items()}
        expanded[name] = values.contiguous()
    shutil.copytree(twin, folder)
    save_file(shipped, folder / "model.safetensors")
    save_file(expanded, twin / "model.safetensors")
    if "quant_method" in quantization:
        edit_config(folder, quantization_config=quantization)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps(quantization))
    return folder
