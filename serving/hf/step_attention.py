"""A forward pass's attention, served from one step of the paged cache."""

import torch
from torch.nn.functional import pad

from slotwise.kvcache import Step
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import TURN, Options, current_attention
from slotwise.serving.hf.mla import Expansion, expand_output, fold_queries
from slotwise.serving.hf.shape import KvShape


class StepAttention:
    """Serves one forward pass from one step, a layer a call.

    `real_tokens` indexes the flattened batch where it holds padding. Padding is neither stored nor
    attended from, and its output is zero.
    """

    def __init__(
        self,
        step: Step,
        shape: KvShape,
        dtype: torch.dtype,
        real_tokens: torch.Tensor | None = None,
    ) -> None:
        self._step = step
        self._shape = shape
        self._dtype = dtype
        self._real_tokens = real_tokens
        self._layer = 0
        self._mixes_latents = None in shape.expansions and any(shape.expansions)
        self._latent: torch.Tensor  # from `update`, for the `attend` that follows

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, number: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # A compiled layer that read its own number could not share its code with the others.
        if self._shape.expansions[self._layer if self._mixes_latents else 0] is None:
            return keys, values
        latent = torch.cat([keys, values], -1).transpose(1, 2)
        if torch.compiler.is_compiling():
            _hand_over(latent, TURN)
        else:
            self._latent = latent
        # The layer expands what it gets back, to no use here. It cannot expand less than a token.
        return keys[:1, :, :1], values[:1, :, :1]

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
    ) -> torch.Tensor:
        layer = self._layer
        spec, expansion = self._shape.layers[layer], self._shape.expansions[layer]
        if (spec.window, spec.chunk) not in options.reaches or spec.soft_cap != options.soft_cap:
            raise UnsupportedFeature("a window, chunk or soft cap that changes between passes")
        stores = spec.shares_kv_with is None
        if not stores and (dropped := k.shape[1] - q.shape[1]):
            # The layer kept only its last queries, but the step is planned for all of them.
            return self.attend(pad(q, (0, 0, 0, 0, dropped, 0)), k, v, options)[:, dropped:]
        if expansion is not None:
            out = self._attend_latent(self._pack(q), expansion, options)
        else:
            keys, values = (self._pack(k), self._pack(v)) if stores else (None, None)
            out = self._step.attend(
                layer, self._pack(q), keys, values, options.scale, sinks=options.sinks
            )
        self._layer += 1
        rows, tokens = q.shape[:2]
        if self._real_tokens is not None:
            padded = out.new_zeros(rows * tokens, *out.shape[1:])
            out = padded.index_copy_(0, self._real_tokens, out)
        return out.view(rows, tokens, *out.shape[1:]).to(v.dtype)

    def _attend_latent(
        self, q: torch.Tensor, expansion: Expansion, options: Options
    ) -> torch.Tensor:
        to_key, to_value = expansion.matrices(q.shape[1], like=q)
        scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
        folded, latent = fold_queries(q, to_key).to(self._dtype), self._pack(self._latent)
        out = self._step.attend(self._layer, folded, latent, None, scale, sinks=options.sinks)
        return expand_output(out, to_value)

    def _pack(self, states: torch.Tensor) -> torch.Tensor:
        # Under autocast, states come in another dtype than the model's.
        states = states.flatten(0, 1).to(self._dtype)
        return states if self._real_tokens is None else states[self._real_tokens]


@torch.library.custom_op("slotwise_internal::hand_over_latent", mutates_args=("turn",))
def _hand_over(latent: torch.Tensor, turn: torch.Tensor) -> None:
    """Compiled code would set an attribute only at its end, and reuses its tensors' memory."""
    attention = current_attention()
    assert isinstance(attention, StepAttention)
    attention._latent = latent.clone()


class PaddingAttention:
    """Serves a pass that holds nothing but padding, and so takes no step."""

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, number: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: Options
    ) -> torch.Tensor:
        return v.new_zeros(*q.shape[:-1], v.shape[-1])
