"""`PagedAttention` below `plan`: the one path from CSR arrays to FlashInfer, or to torch.

The cache and `paged_attention` enter here, with CSR arrays of their own.
"""

import math
import warnings

import torch

from slotwise.kvcache.attention.backend import Backend, is_aligned
from slotwise.kvcache.attention.batch import Batch
from slotwise.kvcache.attention.pools import Pools, token_major
from slotwise.kvcache.attention.selector import BackendChoice, Selection
from slotwise.kvcache.attention.spec import Layer, Scales, check_sinks
from slotwise.kvcache.attention.torch_attention import torch_attention
from slotwise.kvcache.checks import one_of, true_or_false

DECODE_BACKENDS = ("auto", "device", "each")
_UNALIGNED = Selection(
    reason="FlashInfer needs each head's keys to be contiguous and 16-byte aligned"
)


def runs_flashinfer(device: torch.device) -> bool:
    return device.type == "cuda"


class CsrAttention:
    """Attention on one device, for one stream at a time."""

    def __init__(self, device: torch.device, decode: str, kernels: str, cascade: bool) -> None:
        one_of("decode", decode, DECODE_BACKENDS)
        options = decode, kernels, true_or_false("cascade", cascade)
        self._choice = BackendChoice(device, *options) if runs_flashinfer(device) else None
        self._reasons_given: set[str] = set()
        self._ran: set[str] = set()

    @property
    def backends(self) -> list[str]:
        """The names of the backends that have run."""
        return sorted(self._ran)

    def may_plan_on_host(self, layer: Layer) -> bool:
        return not self._choice or self._choice.may_plan_on_host(layer)

    def reserve(self, batch: Batch, layer: Layer) -> None:
        """Build and self-test what such a batch needs, which a capture cannot."""
        if self._choice:
            self._choice.select(batch, layer)
        _start_cublas(batch.qo_indptr.device)

    def prepare(self, batch: Batch, layer: Layer) -> None:
        """Plan now. Otherwise the batch's first layer of each kind does."""
        if self._choice and (backend := self._choice.select(batch, layer).backend):
            backend.prepare(batch)

    def run(
        self,
        batch: Batch,
        layer: Layer,
        q: torch.Tensor,
        pools: Pools,
        scales: Scales,
        out: torch.Tensor | None = None,
        sinks: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`q` and `out` are `[tokens, heads, dim]`, with any strides. An empty row gets zeros.

        `lse` is fp32 and contiguous. It gets the log-sum-exp in base 2, or -inf for an empty row.
        """
        check_sinks(layer, sinks, q.device)
        scales = scales if sinks is None else scales._replace(sinks=sinks.detach())
        if backend := self._backend(batch, layer, pools):
            out = backend.run(batch, q, pools, scales, out, lse)
        else:
            _start_cublas(q.device)
            pools = token_major(pools, layer.layout)
            result = torch_attention(batch, layer.spec, q, pools, scales, layer.causal, lse)
            out = result if out is None else out.copy_(result)
        if lse is not None and scales.sinks is not None:
            with_sinks = torch.logaddexp2(lse, scales.sinks.float() * math.log2(math.e))
            lse.copy_(torch.where(lse.isneginf(), lse, with_sinks))
        return out

    def _backend(self, batch: Batch, layer: Layer, pools: Pools) -> Backend | None:
        """None stands for torch attention."""
        selected = Selection()
        if self._choice:
            aligned = is_aligned(pools[0]) and is_aligned(pools[1])
            selected = self._choice.select(batch, layer) if aligned else _UNALIGNED
        if (reason := selected.reason) and reason not in self._reasons_given:
            warnings.warn(f"using torch attention, which is slower: {reason}", stacklevel=4)
            self._reasons_given.add(reason)
        self._ran.add(selected.name)
        return selected.backend


def _start_cublas(device: torch.device) -> None:
    """A capture cannot, and torch attention may need cuBLAS in one though it did not before."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.current_blas_handle()
