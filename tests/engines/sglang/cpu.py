"""For tests only: lets SGLang's CUDA wheel run on a CPU. Import it before SGLang, in each process.

SGLang imports GPU and vision packages that a text model on a CPU never calls. They become hollow
modules, whose every name exists and raises if it is called.
"""

import os
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from transformers.utils import import_utils

from tests.engines.offline import OFFLINE

HOLLOW = (
    "sgl_kernel",
    "torchvision",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # calls torchvision as it is imported
)


class _Absent(type):
    def __getattr__(cls, name):
        return _absent(cls.__name__, name)

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is not installed in this test environment")


def _absent(owner, name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(f"{owner}.{name}", (), {})


class _Hollow(ModuleType):
    def __getattr__(self, name):
        return _absent(self.__name__, name)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{hollow}.") for hollow in HOLLOW):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Hollow(spec.name)

    def exec_module(self, module):
        pass


def speculate_in_triton():
    """An entry point. Intel GPUs get these kernels in Triton, which its interpreter can run."""
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, reconstruct_tree, spec_tree
    from sglang.srt.mem_cache import allocation

    for module in allocation, cache_locs, cache_move, eagle, reconstruct_tree, spec_tree:
        module._is_cpu, module._is_xpu = False, True
    _admit_block_drafters()
    if any(argument.startswith("--attn-dp-size") for argument in sys.argv):
        _draft_on_each_rank()
        _rotate_empty_batches()


def _draft_on_each_rank():
    """As SGLang runs an EAGLE-3 head under DP attention. Its plain head has no such layout."""
    from sglang.srt.models.llama_eagle import LlamaForCausalLMEagle
    from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3

    LlamaForCausalLMEagle.draft_parallel_spec = LlamaForCausalLMEagle3.draft_parallel_spec


def _rotate_empty_batches():
    """An idle rank has no tokens, which SGLang's rotary embedding in torch cannot reshape."""
    from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding

    rotate = RotaryEmbedding.forward_native

    def unless_empty(rope, positions, q, k, *args, **kwargs):
        return rotate(rope, positions, q, k, *args, **kwargs) if len(q) else (q, k)

    RotaryEmbedding.forward_native = unless_empty


def _admit_block_drafters():
    """SGLang's check of its arguments admits DFlash and DSpark on a GPU alone."""
    from sglang.srt.arg_groups import speculative_hook as hook
    from sglang.srt.arg_groups.model_override_base import ResolvedView

    view = hook.resolving_view

    def as_on_a_gpu(args):
        is_asked = sys._getframe(1).f_code.co_name in ("_handle_dflash", "_handle_dspark")
        return ResolvedView(view(args), {"device": "cuda"}) if is_asked else view(args)

    hook.resolving_view = as_on_a_gpu
    torch.Tensor.record_stream = lambda *_: None


def never_pin():
    """An entry point. LoRA's layers pin memory, which takes a GPU."""
    if "--enable-lora" not in sys.argv:
        return

    def unpinned(make):
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def page_experts():
    """An entry point. Host rows stay pageable, and torch stands in for the Triton MoE runner."""
    if "--enable-paged-experts" not in sys.argv:
        return
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.paged_experts import runners, store

    combined = fused_moe_native.moe_forward_native

    def one_row_a_choice(layer, x, routing, config):
        weights, experts = routing.topk_weights.reshape(-1, 1), routing.topk_ids
        x = x.repeat_interleave(experts.shape[1], 0)
        if config.apply_router_weight_on_input:
            x, weights = x * weights, torch.ones_like(weights)
        each = routing._replace(topk_weights=weights, topk_ids=experts.reshape(-1, 1))
        rows = combined(layer, x, each, replace(config, apply_router_weight_on_input=False))
        return rows.unflatten(0, experts.shape)

    fused_moe_native.moe_forward_native = one_row_a_choice
    # Without CUDA, the model applies the router's scaling factor itself.
    runners.TRITON._sum_top_k = lambda rows, out, factor: torch.sum(rows, 1, out=out)
    store.pinned_host = lambda shape, dtype: torch.empty(shape, dtype=dtype)


def run_gemma4_in_torch():
    """An entry point. That model names compiled CPU kernels as it is imported."""
    if not any("gemma4" in argument for argument in sys.argv):
        return
    norms = "qkv_rmsnorm", "rmsnorm_residual_scalar", "dual_rmsnorm_residual_scalar"
    for name in "gemma4_fused_routing", "gemma_routing_post_topk", *(f"gemma_{x}" for x in norms):
        setattr(torch.ops.sgl_kernel, f"{name}_cpu", None)
    from sglang.srt.models import gemma4_causal

    gemma4_causal._is_cpu = False


os.environ |= OFFLINE | {"SGLANG_USE_CPU_ENGINE": "1"}
import_utils.is_torchvision_available()  # transformers remembers this, the true answer
sys.meta_path.insert(0, _Finder())
