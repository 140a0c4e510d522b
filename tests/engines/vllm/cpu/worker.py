"""vLLM's CPU worker, which drives the same model runner as a GPU, and the few kernels it lacks."""

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm import _custom_ops
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.engines.vllm.cpu import graphs


class Worker(CPUWorker):
    def compile_or_warm_up_model(self):
        if self.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
            graphs.stand_in_for_cuda()
            self.model_runner.capture_model(profile_only=True)  # a CPU has no workspace to lock
        if adaptive := self.model_runner.adaptive_verification:
            # vLLM would time steps on a GPU. At this price a token, only likely drafts are kept.
            adaptive.set_cost_curves([(1, 1.0)], [(1, 1.0), (2, 1.25)])
        return super().compile_or_warm_up_model()


def _route(weights, experts, _, logits, renormalize, is_padding=None):
    best = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    experts.copy_(best.indices)


def _store_latents(latent, rotary, pool, slots, **_):
    k = torch.cat([latent, rotary], dim=-1)[: len(slots), None]
    torch.ops.slotwise.append(k, None, slots[: len(k)], pool[:, :, None], None, 1.0, 1.0, "auto")


def _normalize(out, x, weight, epsilon):
    """A matrix of weights has a row for each entry of the first axis."""
    weight = weight[:, None, None] if weight.ndim == 2 else weight
    out.copy_(torch.nn.functional.rms_norm(x, x.shape[-1:], eps=epsilon) * weight)


def _rotate(positions, q, k, head_size, cos_sin, is_neox):
    rotated, _ = RotaryEmbedding.forward_static(
        positions, q, k, head_size, cos_sin.shape[1], cos_sin, is_neox
    )
    q.copy_(rotated)


def _with_boolean_mask(access, position):
    """Triton's interpreter holds some masks as integers, and then refuses them."""

    def call(*args):
        mask = TensorHandle(args[position].data.astype(bool), args[position].dtype)
        return access(*args[:position], mask, *args[position + 1 :])

    return call


torch.ops._C.init_cpu_memory_env = lambda nodes: None  # would bind memory to a NUMA node
_custom_ops.topk_softmax = _route
_custom_ops.rms_norm = _normalize
_custom_ops.rotary_embedding = _rotate
_custom_ops.concat_and_cache_mla = _store_latents
InterpreterBuilder.create_masked_load = _with_boolean_mask(InterpreterBuilder.create_masked_load, 2)
