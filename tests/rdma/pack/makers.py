"""Writes makers.safetensors: python -m tests.rdma.pack.makers

For each form it holds a matrix as its makers' own code quantises it, and as that code expands it
again. It was last run with transformers 5.27, compressed-tensors 0.21, nvidia-modelopt 0.49,
AutoAWQ 0.2.9 and AutoGPTQ 0.7.1.
"""

import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

VECTORS = Path(__file__).with_suffix(".safetensors")
SIZE, BLOCK, GROUP = 32, (8, 16), 16


def fp8(weight, scale_fmt):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=BLOCK, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"weight": weight}).values()
    expanded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, expanded


def int4(weight, symmetric):
    from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(num_bits=4, strategy="group", group_size=GROUP, symmetric=symmetric)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    scale, zero = calculate_qparams(*weight.unflatten(1, (-1, GROUP)).aminmax(dim=-1), args)
    plain = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    tensors = PackedQuantizationCompressor.compress(plain, scheme)
    return tensors, PackedQuantizationCompressor.decompress(tensors, scheme)["weight"]


def nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scale, overall = NVFP4QTensor.quantize(weight, GROUP)
    expanded = codes.dequantize(scale=scale, double_scale=overall, block_sizes={-1: GROUP})
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
    return tensors, expanded


def modelopt_fp8(weight, axis=None):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    codes, scale = FP8QTensor.quantize(weight, axis=axis)
    expanded = codes.dequantize(scale=scale)
    return {"weight": codes._quantized_data, "weight_scale": scale}, expanded


def compressed_fp8(weight, strategy, extremes, block=None):
    from compressed_tensors.compressors import FloatQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(num_bits=8, type="float", strategy=strategy, block_structure=block)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    scale, _ = calculate_qparams(-extremes, extremes, args)
    tensors = FloatQuantizationCompressor.compress(
        {"weight": weight, "weight_scale": scale}, scheme
    )
    return tensors, FloatQuantizationCompressor.decompress(tensors, scheme)["weight"]


def compressed_nvfp4(weight):
    from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor, unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    overall = generate_gparam(*weight.aminmax())
    extremes = weight.unflatten(1, (-1, GROUP)).aminmax(dim=-1)
    scale, _ = calculate_qparams(*extremes, scheme.weights, overall)
    plain = {"weight": weight, "weight_scale": scale, "weight_global_scale": overall}
    tensors = NVFP4PackedCompressor.compress(plain, scheme)
    # These are the steps of its `decompress`, which would round to bfloat16.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], SIZE, SIZE, torch.float32)
    scale = tensors["weight_scale"].float()
    return tensors, dequantize(codes, scale, args=scheme.weights, global_scale=overall)


def fp4_in_int8(weight):
    """ModelOpt rounds it, and transformers expands it as it does DeepSeek-V4's experts."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, scale = MXFP4QTensor.quantize(weight, 32)
    codes = codes._quantized_data.view(torch.int8)
    scale = scale.view(SIZE, -1).view(torch.float8_e8m0fnu)
    expanded = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    return {"weight": codes, "scale": scale}, expanded


def skip_initialisers(*packages):
    """Those of AutoAWQ and AutoGPTQ import models that transformers no longer has."""
    for package in packages:
        sys.modules[package] = module_from_spec(find_spec(package))


def rounded_layer(weight, symmetric):
    """A linear layer whose weights lie on an INT4 grid, with that grid's scales and zero points."""
    groups = weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 5).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else torch.randint_like(scales, 5, 11)
    layer = torch.nn.Linear(SIZE, SIZE, bias=False)
    layer.weight.data = ((groups / scales[..., None]).round() * scales[..., None]).flatten(1)
    return layer, scales, zeros


def awq(weight):
    skip_initialisers("awq", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros = rounded_layer(weight, symmetric=False)
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    expanded = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict(), expanded.T


def gptq(weight, symmetric):
    skip_initialisers("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    packed = QuantLinear(4, GROUP, SIZE, SIZE, bias=True, weight_dtype=torch.float32)
    packed.pack(*rounded_layer(weight, symmetric), g_idx=None)
    return packed.state_dict(), packed(torch.eye(SIZE)).T


if __name__ == "__main__":
    torch.manual_seed(0)
    weight = torch.randn(SIZE, SIZE) * torch.randn(SIZE, 1).exp()
    sizes = weight.abs()
    blocks = sizes.view(SIZE // BLOCK[0], BLOCK[0], -1, BLOCK[1])
    forms = {
        "fp8": fp8(weight, "float"),
        "fp8 with E8M0 scales": fp8(weight, "ue8m0"),
        "int4": int4(weight, symmetric=True),
        "int4 with zero points": int4(weight, symmetric=False),
        "nvfp4": nvfp4(weight),
        "ModelOpt fp8 by tensor": modelopt_fp8(weight),
        "ModelOpt fp8 by channel": modelopt_fp8(weight, axis=0),
        "compressed fp8 by tensor": compressed_fp8(weight, "tensor", sizes.amax()),
        "compressed fp8 by channel": compressed_fp8(weight, "channel", sizes.amax(1, True)),
        "compressed fp8 by block": compressed_fp8(weight, "block", blocks.amax((1, 3)), BLOCK),
        "compressed nvfp4": compressed_nvfp4(weight),
        "fp4 in int8": fp4_in_int8(weight),
        "awq": awq(weight),
        "gptq": gptq(weight, symmetric=True),
        "gptq with zero points": gptq(weight, symmetric=False),
    }
    vectors = {
        f"{form}/{name}": tensor.contiguous().clone()
        for form, (tensors, expanded) in forms.items()
        for name, tensor in (tensors | {"expanded": expanded}).items()
    }
    save_file(vectors, VECTORS)
