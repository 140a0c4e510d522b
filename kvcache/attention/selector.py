"""The rule that selects a backend for each step and layer. It reads no clock and no file."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.append import FP8
from slotwise.kvcache import transfer
from slotwise.kvcache.attention import cascade, fa2, mla
from slotwise.kvcache.attention.backend import (
    OFFSET_LIMIT,
    Backend,
    Resources,
    load_flashinfer,
)
from slotwise.kvcache.attention.batch import Batch, refuse_setup_in_capture
from slotwise.kvcache.attention.chunked import Chunked, cut_at_chunks
from slotwise.kvcache.attention.plan_layout import has_fa3
from slotwise.kvcache.attention.self_test import describe, failure
from slotwise.kvcache.attention.spec import Layer

# FA3 neither splits a row's keys nor packs its heads, so it gains only on full tiles of queries.
_FA3_QUERIES = 128
# With more tiles it runs another kernel, and with more tiles of all heads its plan does not fit.
_FA3_TILES, _FA3_WORK_ITEMS = 4096, 1 << 18

Candidate = tuple[str, type[Backend]]  # with the name that `attention_backends` gives it


class Selection(NamedTuple):
    name: str = "torch"
    backend: Backend | None = None
    reason: str | None = None  # why FlashInfer does not serve


def refusal(layer: Layer, batch: Batch | None = None) -> str | None:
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


def candidates(
    decode: str, cascades: bool, layer: Layer, batch: Batch, resources: Resources
) -> list[Candidate]:
    """The backend that the rule gives this step, then its fallbacks."""
    step = "prefill" if batch.is_prefill else "device"
    on_hopper = decode == "auto" and takes_fa3(layer, resources.device)
    ours: list[Candidate]
    fallbacks: list[Candidate] = []
    if layer.spec.latent:
        ours = [(f"flashinfer-latent-{step}", mla.DevicePlanned)]
        if on_hopper:
            ours.insert(0, (f"flashinfer-latent-{step}-fa3", mla.Fa3DevicePlanned))
        if not batch.replayed_by and mla.can_plan_on_host(batch, layer, resources):
            fallbacks.append(("flashinfer-latent-each", mla.HostPlanned))
    else:
        is_unsplit = batch.is_decode and fa2.fills_gpu(batch, layer, resources)
        ours = [(f"flashinfer-{'unsplit' if is_unsplit else step}", fa2.DevicePlanned)]
        if cascades and cascade.serves(layer, batch, resources):
            ours.insert(0, ("flashinfer-cascade", cascade.Cascade))
        if on_hopper and has_long_prompts(batch, layer):
            ours.insert(0, ("flashinfer-prefill-fa3", fa2.Fa3))
        if batch.replayed_by:
            fallbacks.append(("flashinfer-unsplit", fa2.Unsplit))
        else:
            fallbacks.append(("flashinfer-each", fa2.HostPlanned))
    return fallbacks + ours if decode == "each" else ours + fallbacks


def takes_fa3(layer: Layer, device: torch.device) -> bool:
    spec = layer.spec
    if spec.latent:
        return mla.takes_fa3(layer, device)
    # FA3 finds V at K's offsets, so they must be of one size.
    is_built = layer.kv_dtype != FP8 and spec.head_dim <= 256 and not spec.v_head_dim
    return is_built and has_fa3(device)


def has_long_prompts(batch: Batch, layer: Layer) -> bool:
    """Whether the host knows all about this batch, and it is like those that FA3 was tested on."""
    if not (batch.is_prefill and batch.exact):
        return False
    queries = np.diff(cast(np.ndarray, batch.qo_indptr_cpu))
    has_padding = (queries > batch.lengths_cpu).any()
    has_full_tiles = batch.num_tokens >= _FA3_QUERIES * max(int(np.count_nonzero(queries)), 1)
    tiles = ceil_div(batch.num_tokens, _FA3_QUERIES) + batch.num_rows
    fits = tiles <= min(_FA3_TILES, _FA3_WORK_ITEMS // layer.num_qo_heads)
    return has_full_tiles and fits and not has_padding


class BackendChoice:
    """Applies the rule. It keeps each backend for good, since a graph may hold its memory."""

    def __init__(self, device: torch.device, decode: str, kernels: str, cascades: bool) -> None:
        self._device, self._decode, self._resources = device, decode, Resources(device, kernels)
        self._candidates = partial(candidates, decode, cascades, resources=self._resources)
        self._failures: dict[tuple[type[Backend], Layer], str | None] = {}
        self._backends: dict[tuple[type[Backend], Layer, bool], Backend] = {}
        self._warnings_given: set[str] = set()

    @cached_property
    def _import_failure(self) -> str | None:
        try:
            load_flashinfer()
        except Exception as error:  # a broken install can raise anything
            return f"FlashInfer could not be imported ({describe(error)})"
        return None

    def may_plan_on_host(self, layer: Layer) -> bool:
        """Whether the rule can give such a layer's prompts to a backend that needs the lengths."""
        if refusal(layer) or self._import_failure or self._decode == "each":
            return True
        return self._may_prefill_on_fa3(layer)

    def _may_prefill_on_fa3(self, layer: Layer) -> bool:
        return self._decode == "auto" and not layer.spec.latent and takes_fa3(layer, self._device)

    def select(self, batch: Batch, layer: Layer) -> Selection:
        if layer not in batch.plans:
            if reason := refusal(layer, batch) or self._import_failure:
                batch.plans[layer] = Selection(reason=reason)
            else:
                select = self._select_for_chunks if layer.spec.chunk else self._select
                batch.plans[layer] = select(batch, layer)
        return batch.plans[layer]

    def _select_for_chunks(self, batch: Batch, layer: Layer) -> Selection:
        cut = cut_at_chunks(batch, layer, self._resources)
        if reason := refusal(layer, cut):
            return Selection(reason=reason)
        # Backends ignore the layer's chunk, but it keeps their plans apart from other layers'.
        inner = self._select(cut, layer)
        if inner.backend is None:
            return inner
        return inner._replace(backend=Chunked(layer, self._resources, cut, inner.backend))

    def _select(self, batch: Batch, layer: Layer) -> Selection:
        passed_over = []
        for name, backend_type in self._candidates(layer, batch):
            if reason := self._failure(backend_type, layer):
                passed_over.append(f"{name} ({reason})")
                continue
            if passed_over:
                doing = "prefilling" if batch.is_prefill else "decoding"
                self._warn_once(f"{doing} with {name}, not ", " or ".join(passed_over))
            self._look_ahead(batch, layer, backend_type)
            return Selection(name, self._backend(backend_type, batch, layer))
        who = "a graph cannot decode" if batch.replayed_by else "this step cannot run"
        return Selection(reason=f"{who} with {' or '.join(passed_over)}")

    def _look_ahead(self, batch: Batch, layer: Layer, selected: type[Backend]) -> None:
        """Set up now what a later step could not, or should not wait for."""
        if selected.plans_on_host and batch.is_decode:
            # This step may be the warm-up for a caller's own graph.
            captured = batch.unplanned(replayed_by="caller")
            for _, backend_type in self._candidates(layer, captured):
                if not self._failure(backend_type, layer):
                    self._backend(backend_type, captured, layer)
                    break
        if selected is cascade.Cascade:  # It leaves prompts to the plain schedule.
            self._failure(fa2.DevicePlanned, layer)
        # Graphs are made before serving begins, and FA3 takes minutes to build.
        is_warm_up = batch.replayed_by and not transfer.capturing(self._device)
        if is_warm_up and self._may_prefill_on_fa3(layer):
            self._failure(fa2.Fa3, layer)

    def _warn_once(self, message: str, reasons: str) -> None:
        if reasons not in self._warnings_given:
            warnings.warn(message + reasons, stacklevel=3)
            self._warnings_given.add(reasons)

    def _failure(self, backend_type: type[Backend], layer: Layer) -> str | None:
        key = backend_type, _unchunked(layer)
        if key not in self._failures:
            with self._setting_up():
                self._failures[key] = failure(*key, self._resources)
        return self._failures[key]

    def _backend(self, backend_type: type[Backend], batch: Batch, layer: Layer) -> Backend:
        key = backend_type, layer, batch.is_prefill  # a mixed step has a plan of each kind at once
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


def _unchunked(layer: Layer) -> Layer:
    """What a backend computes, since rows come to it already cut."""
    if layer.spec.chunk is None:
        return layer
    return layer._replace(spec=dataclasses.replace(layer.spec, chunk=None))
