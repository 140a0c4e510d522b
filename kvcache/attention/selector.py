"""The one way into attention: select the backend for each step and kind of layer.

`BackendSelector.run` is the door, and `_candidates` is the rule, which reads no clock and no file.
The first candidate that passes its self-test serves the step. On a GPU that is usually
`Fa2Backend`, in fa2.py. Torch attention serves a CPU, and whatever FlashInfer cannot.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import cast

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8
from slotwise.kvcache import transfer
from slotwise.kvcache.attention import fa2, mla
from slotwise.kvcache.attention.backend import (
    OFFSET_LIMIT,
    Backend,
    FlashInferBackend,
    Resources,
    is_aligned,
    load_flashinfer,
)
from slotwise.kvcache.attention.batch import AttentionMetadata, refuse_setup_in_capture
from slotwise.kvcache.attention.cascade import CascadeBackend, can_cascade
from slotwise.kvcache.attention.chunked import ChunkedBackend, cut_at_chunks
from slotwise.kvcache.attention.plan_layout import has_fa3
from slotwise.kvcache.attention.self_test import describe, failure
from slotwise.kvcache.attention.spec import PlanParams, RunParams
from slotwise.kvcache.attention.torch_attention import TorchBackend, start_cublas
from slotwise.kvcache.checks import one_of, true_or_false

# The values of `decode`. "device" plans on the device, and "auto" also lets Hopper run FA3. "each"
# prefers FlashInfer's own `plan()`, which runs on the host at each step.
DECODE_BACKENDS = ("auto", "device", "each")
_UNALIGNED = "FlashInfer needs each head's keys to be contiguous and 16-byte aligned"
# FA3 neither splits a row's keys nor packs its heads, so it gains only on full tiles of queries.
_FA3_QUERIES = 128
# Above _FA3_TILES it runs another kernel. Above _FA3_WORK_ITEMS tiles * heads, its plan overflows.
_FA3_TILES, _FA3_WORK_ITEMS = 4096, 1 << 18

BackendType = type[FlashInferBackend]
Candidate = tuple[str, BackendType]  # The name is the one that users see.


def runs_flashinfer(device: torch.device) -> bool:
    return device.type == "cuda"


def refusal(layer: PlanParams, batch: AttentionMetadata | None = None) -> str | None:
    """Why FlashInfer cannot serve such a layer at all, or cannot in this batch."""
    spec = layer.spec
    if layer.dtype not in (torch.float16, torch.bfloat16):
        return f"FlashInfer takes float16 and bfloat16, not {layer.dtype}"
    if reason := mla.refusal(layer) if spec.latent else fa2.refusal(spec):
        return reason
    if spec.chunk and spec.chunk % layer.page_size:
        return f"FlashInfer takes chunks of whole pages of {layer.page_size}, not {spec.chunk}"
    if batch is None:
        return None
    if ceil_div(batch.lengths_cpu, layer.page_size).sum() * layer.page_size >= OFFSET_LIMIT:
        return "FlashInfer counts a batch's keys in 32 bits"
    if batch.num_tokens * layer.num_qo_heads * spec.head_dim >= OFFSET_LIMIT:
        return "FlashInfer counts the numbers in a batch's queries in 32 bits"
    return None


def takes_fa3(layer: PlanParams, device: torch.device) -> bool:
    spec = layer.spec
    if spec.latent:
        return mla.takes_fa3(layer, device)
    # FA3 finds V at K's offsets, so they must be of one size.
    is_built = layer.kv_dtype != FP8 and spec.head_dim <= 256 and not spec.v_head_dim
    return is_built and has_fa3(device)


def has_long_prompts(batch: AttentionMetadata, layer: PlanParams) -> bool:
    """Whether the host knows the batch's exact lengths, and it is like FA3's self-test."""
    if not (batch.is_prefill and batch.exact):
        return False
    queries = np.diff(cast(np.ndarray, batch.qo_indptr_cpu))
    has_padding = (queries > batch.lengths_cpu).any()
    has_full_tiles = batch.num_tokens >= _FA3_QUERIES * max(int(np.count_nonzero(queries)), 1)
    tiles = ceil_div(batch.num_tokens, _FA3_QUERIES) + batch.num_rows
    fits = tiles <= min(_FA3_TILES, _FA3_WORK_ITEMS // layer.num_qo_heads)
    return has_full_tiles and fits and not has_padding


class BackendSelector:
    """The backends of one device, for one stream at a time.

    A backend is never freed, because a CUDA graph may hold its memory.
    """

    def __init__(self, device: torch.device, decode: str, kernels: str, cascade: bool) -> None:
        one_of("decode", decode, DECODE_BACKENDS)
        self._device, self._decode = device, decode
        self._cascade = true_or_false("cascade", cascade)
        self._runs_flashinfer = runs_flashinfer(device)
        self._resources = Resources(device, kernels, None if self._runs_flashinfer else 0)
        self._failures: dict[tuple[BackendType, PlanParams], str | None] = {}
        self._backends: dict[tuple[BackendType, PlanParams, bool], FlashInferBackend] = {}
        self._names_run: set[str] = set()
        self._warnings_given: set[str] = set()

    @property
    def backends(self) -> list[str]:
        """The names of the backends that have run."""
        return sorted(self._names_run)

    def may_plan_on_host(self, layer: PlanParams) -> bool:
        """Whether such a layer's prefills may get a backend that needs the lengths on the host."""
        if not self._runs_flashinfer or refusal(layer) or self._import_failure:
            return True
        return self._decode == "each" or self._may_prefill_on_fa3(layer)

    def reserve(self, batch: AttentionMetadata, layer: PlanParams) -> None:
        """Build, self-test and allocate what such a batch needs, which a capture cannot do."""
        self.select(batch, layer)
        start_cublas(self._device)

    def plan(self, batch: AttentionMetadata, layer: PlanParams) -> None:
        """Plan the step now. Otherwise its first `run` does."""
        _, backend = self.select(batch, layer)
        backend.plan(batch)

    def run(
        self,
        batch: AttentionMetadata,
        layer: PlanParams,
        params: RunParams,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attend in one layer. The backend plans first, unless its last plan was for this batch."""
        backend: Backend
        if self._runs_flashinfer and not all(map(is_aligned, params.pools)):
            name, backend = "torch", TorchBackend(layer, _UNALIGNED)
        else:
            name, backend = self.select(batch, layer)
        if isinstance(backend, TorchBackend) and backend.reason:
            self._warn_once("using torch attention, which is slower: ", backend.reason)
        self._names_run.add(name)
        return backend.run(batch, params, out)

    def select(self, batch: AttentionMetadata, layer: PlanParams) -> tuple[str, Backend]:
        """A backend and its name. They are selected once for each batch and kind of layer."""
        if (selected := batch.backends.get(layer)) is None:
            selected = batch.backends[layer] = self._select(batch, layer)
        return selected

    def _select(self, batch: AttentionMetadata, layer: PlanParams) -> tuple[str, Backend]:
        if not self._runs_flashinfer:
            return "torch", TorchBackend(layer)
        if reason := refusal(layer, batch) or self._import_failure:
            return "torch", TorchBackend(layer, reason)
        if not layer.spec.chunk:
            return self._first_to_pass(batch, layer)
        cut = cut_at_chunks(batch, layer, self._resources)
        if reason := refusal(layer, cut):
            return "torch", TorchBackend(layer, reason)
        # The inner backend ignores the layer's chunk, which only keeps its plan apart from others.
        name, backend = self._first_to_pass(cut, layer)
        if isinstance(backend, FlashInferBackend):
            backend = ChunkedBackend(layer, self._resources, cut, backend)
        return name, backend

    def _first_to_pass(self, batch: AttentionMetadata, layer: PlanParams) -> tuple[str, Backend]:
        failed = []
        for name, backend_type in self._candidates(batch, layer):
            if reason := self._self_test(backend_type, layer):
                failed.append(f"{name} ({reason})")
                continue
            if failed:
                doing = "prefilling" if batch.is_prefill else "decoding"
                self._warn_once(f"{doing} with {name}, not ", " or ".join(failed))
            self._warm_up_others(batch, layer, backend_type)
            return name, self._backend(backend_type, batch, layer)
        who = "a graph cannot decode" if batch.replayed_by else "this step cannot run"
        return "torch", TorchBackend(layer, f"{who} with {' or '.join(failed)}")

    def _candidates(self, batch: AttentionMetadata, layer: PlanParams) -> list[Candidate]:
        """The backends for this step, best first. Fallbacks come last, unless `decode="each"`."""
        resources, suffix = self._resources, "prefill" if batch.is_prefill else "device"
        on_hopper = self._decode == "auto" and takes_fa3(layer, self._device)
        ours: list[Candidate]
        fallbacks: list[Candidate] = []
        if layer.spec.latent:
            ours = [(f"flashinfer-latent-{suffix}", mla.MlaBackend)]
            if on_hopper:
                ours.insert(0, (f"flashinfer-latent-{suffix}-fa3", mla.Fa3MlaBackend))
            if not batch.replayed_by and mla.can_plan_on_host(batch, layer, resources.num_sms):
                fallbacks.append(("flashinfer-latent-each", mla.HostMlaBackend))
        else:
            is_unsplit = batch.is_decode and fa2.fills_gpu(batch, layer, resources.num_sms)
            ours = [(f"flashinfer-{'unsplit' if is_unsplit else suffix}", fa2.Fa2Backend)]
            if self._cascade and can_cascade(layer, batch, resources):
                ours.insert(0, ("flashinfer-cascade", CascadeBackend))
            if on_hopper and has_long_prompts(batch, layer):
                ours.insert(0, ("flashinfer-prefill-fa3", fa2.Fa3Backend))
            if batch.replayed_by:
                fallbacks.append(("flashinfer-unsplit", fa2.UnsplitFa2Backend))
            else:
                fallbacks.append(("flashinfer-each", fa2.HostFa2Backend))
        return fallbacks + ours if self._decode == "each" else ours + fallbacks

    def _warm_up_others(
        self, batch: AttentionMetadata, layer: PlanParams, selected: BackendType
    ) -> None:
        """Set up the backends that a later step could not set up, or should not wait for."""
        if selected.plans_on_host and batch.is_decode:
            # This step may be the warm-up for a caller's own graph.
            captured = batch.unplanned(replayed_by="caller")
            for _, backend_type in self._candidates(captured, layer):
                if not self._self_test(backend_type, layer):
                    self._backend(backend_type, captured, layer)
                    break
        if selected is CascadeBackend:  # Prefills will run on plain FA2.
            self._self_test(fa2.Fa2Backend, layer)
        # Graphs are captured before serving begins, and FA3 takes minutes to build.
        is_warm_up = batch.replayed_by and not transfer.capturing(self._device)
        if is_warm_up and self._may_prefill_on_fa3(layer):
            self._self_test(fa2.Fa3Backend, layer)

    def _may_prefill_on_fa3(self, layer: PlanParams) -> bool:
        return self._decode == "auto" and not layer.spec.latent and takes_fa3(layer, self._device)

    @cached_property
    def _import_failure(self) -> str | None:
        try:
            load_flashinfer()
        except Exception as error:  # A broken install can raise anything.
            return f"FlashInfer could not be imported ({describe(error)})"
        return None

    def _self_test(self, backend_type: BackendType, layer: PlanParams) -> str | None:
        """Why the backend failed its self-test, which runs once, or None if it passed."""
        if layer.spec.chunk:  # A backend gets rows that are already cut.
            layer = layer._replace(spec=dataclasses.replace(layer.spec, chunk=None))
        if (backend_type, layer) not in self._failures:
            with self._setting_up():
                self._failures[backend_type, layer] = failure(backend_type, layer, self._resources)
        return self._failures[backend_type, layer]

    def _backend(
        self, backend_type: BackendType, batch: AttentionMetadata, layer: PlanParams
    ) -> Backend:
        key = backend_type, layer, batch.is_prefill  # A mixed step has both plans at once.
        if key not in self._backends:
            with self._setting_up():
                self._backends[key] = backend_type(layer, self._resources)
        self._backends[key].reserve(batch)
        return self._backends[key]

    @contextlib.contextmanager
    def _setting_up(self) -> Iterator[None]:
        refuse_setup_in_capture(self._device)
        # Buffers made in inference mode could not be rewritten outside it.
        with torch.inference_mode(False), torch.cuda.device(self._device):
            yield

    def _warn_once(self, message: str, reason: str) -> None:
        if reason not in self._warnings_given:
            warnings.warn(message + reason, stacklevel=4)
            self._warnings_given.add(reason)
