"""Choose who computes attention: FlashInfer on a GPU, torch for the rest."""

import warnings

import numpy as np
import torch

from slotwise.kvcache.batch import AttentionOptions, Batch
from slotwise.kvcache.checks import one_of
from slotwise.kvcache.torch_attention import torch_attention

DECODE_BACKENDS = ("auto", "device", "once", "each", "xqa")


def token_major(pages: torch.Tensor, layout: str) -> torch.Tensor:
    """A view indexed `[page, offset, head, dim]`, whatever the layout."""
    return pages if layout == "NHD" else pages.transpose(1, 2)


def runs_flashinfer(device: torch.device) -> bool:
    return device.type == "cuda"


class Attention:
    """Causal attention over one device's pools."""

    def __init__(self, device: torch.device, layout: str, decode: str, kernels: str) -> None:
        one_of("layout", layout, ("NHD", "HND"))
        one_of("decode", decode, DECODE_BACKENDS)
        self._layout = layout
        self._reasons_given: set[str] = set()
        self._ran_torch = False
        self._flashinfer = None
        if runs_flashinfer(device):
            from slotwise.kvcache.flashinfer_attention import FlashInferAttention

            self._flashinfer = FlashInferAttention(device, layout, decode, kernels)

    @property
    def backends(self) -> list[str]:
        """The names of the backends that have run."""
        flashinfer = sorted(self._flashinfer.ran) if self._flashinfer else []
        return flashinfer + ["torch"] * self._ran_torch

    def attend(
        self,
        batch: Batch,
        q: torch.Tensor,
        k_pages: torch.Tensor,
        v_pages: torch.Tensor,
        options: AttentionOptions,
    ) -> torch.Tensor:
        """`q` is `[tokens, heads, dim]`, with any strides. An empty row's output is zero."""
        if self._flashinfer:
            reason = self._flashinfer.refusal(batch, q, k_pages, options)
            if reason is None:
                return self._flashinfer.attend(batch, q, k_pages, v_pages, options)
            if reason not in self._reasons_given:
                self._reasons_given.add(reason)
                warnings.warn(f"using torch attention, which is slower: {reason}", stacklevel=3)
        self._ran_torch = True
        k_pages, v_pages = token_major(k_pages, self._layout), token_major(v_pages, self._layout)
        return torch_attention(batch, q, k_pages, v_pages, options)

    def before_replay(self, captured: Batch, lengths_cpu: np.ndarray) -> None:
        """Make the captured batch's plans good for one step with these upper bounds."""
        if self._flashinfer:
            self._flashinfer.before_replay(captured, lengths_cpu)
