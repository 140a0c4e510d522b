"""Faster fp32 linear layers on a CPU, with no copy of the weights.

MKL shares a product of few rows badly between threads, and a batch of products well. So a weight
is viewed as one slab of its rows for each thread. Where MKL runs at half of a processor's speed,
oneDNN takes over. Its packed weights are a little faster still, but double the model's memory and
go stale when it is edited.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from slotwise.serving.hf.modules import Patch, forward_patches, has_own_forward, is_patching

_SMALLEST_WEIGHT = 1 << 16  # Below this size, the extra calls cost more than they save.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_IS_INTEL = torch.cpu.get_capabilities()["cpu_name"].startswith("Intel")
# On Intel's processors, MKL has kernels for up to three rows that beat the slabs.
_FEWEST_ROWS = 4 if _IS_INTEL else 0
# On other processors, MKL gains nothing from AVX-512.
_PREFERS_ONEDNN = _HAS_AVX512 and not _IS_INTEL and torch.backends.mkldnn.is_available()


def find_cpu_linears(model: nn.Module) -> list[nn.Linear]:
    """Returns the layers that would gain. One that is added later runs torch's own code."""
    if not torch.backends.mkl.is_available():
        return []
    linears = [each for each in model.modules() if type(each) is nn.Linear]
    return [m for m in linears if _is_plain(m.weight) and m.weight.numel() >= _SMALLEST_WEIGHT]


def linear_patches(linears: Sequence[nn.Linear]) -> list[Patch]:
    return forward_patches(dict.fromkeys(filter(is_stock_linear, linears), _forward))


def is_stock_linear(module: Any) -> bool:
    """Tells whether it computes `input @ weight.T + bias`, by torch's method or by ours."""
    if type(module) is not nn.Linear:
        return False
    return not has_own_forward(module) or getattr(module.forward, "__func__", None) is _forward


def _is_plain(weight: torch.Tensor) -> bool:
    is_fp32_on_cpu = weight.dtype == torch.float32 and weight.is_cpu
    return type(weight) is nn.Parameter and is_fp32_on_cpu and weight.is_contiguous()


@torch.compiler.assume_constant_result
def _threads() -> int:
    """The compiler would end its graph at this call, and already guards on the number."""
    return torch.get_num_threads()


def _forward(self: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    weight, slabs = self.weight, _threads()
    is_ours = torch.compiler.is_compiling() or is_patching.get()
    if not is_ours or not _is_plain(weight):
        return nn.Linear.forward(self, input)
    if _suits_onednn(input):
        output = torch.ops.slotwise_internal.onednn_product(input, weight)
    elif slabs > 1 and len(weight) % slabs == 0 and not _has_fewer_rows(input, _FEWEST_ROWS):
        output = _product_in_slabs(input, weight, slabs)
    else:
        return nn.Linear.forward(self, input)
    return output if self.bias is None else output.add_(self.bias)


def _has_fewer_rows(input: torch.Tensor, rows: int) -> bool:
    """A plain comparison would compile the layer again when the rows cross the bound."""
    return statically_known_true(input.numel() < rows * input.shape[-1])


def _suits_onednn(input: torch.Tensor) -> bool:
    """oneDNN's operator supports neither gradients nor autocast, and one row is memory-bound."""
    if not _PREFERS_ONEDNN or _has_fewer_rows(input, 2):
        return False
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def _product_in_slabs(input: torch.Tensor, weight: torch.Tensor, slabs: int) -> torch.Tensor:
    outputs, inputs = weight.shape
    rows, weights = input.reshape(-1, inputs).expand(slabs, -1, -1), weight.view(slabs, -1, inputs)
    if _has_fewer_rows(input, 2):  # MKL streams a left operand faster.
        products = torch.bmm(weights, rows.mT)
    else:
        products = torch.bmm(rows, weights.mT).transpose(0, 1)
    return products.reshape(*input.shape[:-1], outputs)


# The compiler takes oneDNN's own operator only with frozen weights. `custom_op` is slower to call.
torch.library.define("slotwise_internal::onednn_product", "(Tensor input, Tensor weight) -> Tensor")


@torch.library.impl("slotwise_internal::onednn_product", "cpu")
def _onednn_product(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """oneDNN keeps 0.5 MB of code for each shape, so rows are padded to 8 sizes per doubling."""
    rows = input.flatten(0, -2)
    count = rows.shape[0]
    if padding := -count % (1 << max(0, count.bit_length() - 4)):
        rows = nn.functional.pad(rows, (0, 0, 0, padding))
    product = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product[:count].view(*input.shape[:-1], weight.shape[0])


@torch.library.register_fake("slotwise_internal::onednn_product")
def _(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return input.new_empty(*input.shape[:-1], weight.shape[0])
