"""Runs the model on packed tokens: eagerly when prompts are in the step, else as a graph."""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from slotwise.kvcache import DecodeGraph, PagedKvCache, Step
from slotwise.serving.attention import StepAttention, UnsupportedFeature, paged_attention
from slotwise.serving.request import Request
from slotwise.serving.rope import dynamic_rope
from slotwise.serving.sampling import SamplingMode, sample
from slotwise.serving.scheduler import Plan

_NO_TOKEN = -1


class _Rows(NamedTuple):
    """What the device knows of each row's request."""

    last_token: torch.Tensor
    temperature: torch.Tensor
    top_p: torch.Tensor
    seed: torch.Tensor

    @classmethod
    def of(cls, requests: list[Request], device: torch.device) -> "_Rows":
        return cls(
            _upload([(r.output or r.prompt)[-1] for r in requests], torch.int64, device),
            _upload([r.temperature for r in requests], torch.float32, device),
            _upload([r.top_p for r in requests], torch.float32, device),
            _upload([r.seed for r in requests], torch.int64, device),
        )

    def sample(
        self, logits: torch.Tensor, mode: SamplingMode, positions: torch.Tensor
    ) -> torch.Tensor:
        temperature, top_p, seed = (column[: len(logits)] for column in self[1:])
        return sample(logits, mode, temperature, top_p, seed, positions)


def why_eager(model: PreTrainedModel, cache: PagedKvCache) -> str | None:
    """Why the model's decode step cannot be captured, if it cannot."""
    if hasattr(model, "streamed_experts"):
        return "streamed experts need the host at every layer"
    if cache.device.type == "cuda" and cache.kernels == "torch":
        return "the torch kernels read back from the device"
    if dynamic_rope(model):
        return "dynamic RoPE reads positions back from the device"
    config = model.config.get_text_config(decoder=True)
    if getattr(config, "num_experts_per_tok", None) and not model._can_set_experts_implementation():
        return "these experts read their routing back from the device"
    return None


class Runner:
    def __init__(self, model: PreTrainedModel, cache: PagedKvCache, capture: bool) -> None:
        parameters = inspect.signature(model.forward).parameters
        if "position_ids" not in parameters:
            raise UnsupportedFeature("packing tokens for a model that takes no position_ids")
        self._selects_logits = "logits_to_keep" in parameters
        self._model = model
        self._cache = cache
        self._capture = capture
        self._graphs: dict[SamplingMode, DecodeGraph] = {}
        # Graphs read these in place.
        no_rows = _Rows.of([], cache.device)
        self._rows = _Rows(*(column.new_zeros(cache.max_slots) for column in no_rows))
        self._loaded: list[int] = []

    def forget_graphs(self) -> None:
        self._graphs.clear()
        self.forget_rows()

    def forget_rows(self) -> None:
        self._loaded = []

    def prefill(self, plan: Plan) -> list[int]:
        """Runs a step that holds chunks of prompts. Samples after each row's last token."""
        self.forget_rows()
        device = self._cache.device
        chunks = (r.tokens[r.cached : r.cached + count] for r, count in plan.items())
        tokens = _upload(list(itertools.chain(*chunks)), torch.int64, device)
        last = _upload(list(itertools.accumulate(plan.values())), torch.int64, device) - 1
        rows = _Rows.of(list(plan), device)
        step = self._cache.step({request.id: count for request, count in plan.items()})
        logits = self._logits(tokens, step, last)
        return rows.sample(logits, _mode(list(plan)), step.positions[last]).tolist()

    def decode(self, requests: list[Request], steps: int) -> list[list[int]]:
        """Runs several steps before it looks. Returns the tokens of each row."""
        self._load(requests)
        graph = self._graph(_mode(requests))
        sampled = self._rows.last_token.new_empty(steps, len(requests))
        for one_step in sampled:
            one_step.copy_(graph.replay()[: len(requests)])
        rows = _collect(sampled).T.tolist()
        return [[token for token in row if token != _NO_TOKEN] for row in rows]

    def _load(self, requests: list[Request]) -> None:
        """Tells the device about its rows, unless they are those of the last decode."""
        ids = [request.id for request in requests]
        if ids == self._loaded:
            return
        self._cache.set_decoding(ids)
        for column, values in zip(self._rows, _Rows.of(requests, self._cache.device), strict=True):
            column[: len(ids)] = values
        self._loaded = ids

    def _graph(self, mode: SamplingMode) -> DecodeGraph:
        # One for each mode, so that a greedy batch does not pay for top-p's sort.
        if mode not in self._graphs:
            run_step = partial(self._decode_step, mode)
            self._graphs[mode] = DecodeGraph(self._cache, run_step, capture=self._capture)
        return self._graphs[mode]

    def _decode_step(self, mode: SamplingMode, step: Step) -> torch.Tensor:
        """What is captured: no upload, no read-back, and no effect on an idle row."""
        tokens = self._rows.last_token[: step.num_rows]
        with _batched_experts(self._model, self._graphs[mode].captures):
            logits = self._logits(tokens, step)
        sampled = self._rows.sample(logits, mode, step.positions)
        tokens.copy_(torch.where(step.active, sampled, tokens))
        result = torch.where(step.active, sampled, _NO_TOKEN)
        step.retire(sampled)
        return result

    def _logits(
        self, tokens: torch.Tensor, step: Step, wanted: torch.Tensor | None = None
    ) -> torch.Tensor:
        select = {"logits_to_keep": wanted} if wanted is not None and self._selects_logits else {}
        with paged_attention(self._model.config, StepAttention(step, self._cache.dtype)):
            logits = self._model(
                input_ids=tokens[None],
                position_ids=step.positions[None].long(),
                # With no mask, transformers would read the positions back to look for packing.
                attention_mask=torch.ones_like(tokens, dtype=torch.bool)[None],
                use_cache=False,
                **select,
            ).logits[0]
        return logits if select or wanted is None else logits[wanted]


@contextmanager
def _batched_experts(model: PreTrainedModel, wanted: bool) -> Iterator[None]:
    """transformers' other ways to run experts read the routing back, which no graph can do."""
    config = model.config.get_text_config(decoder=True)
    stock = config._experts_implementation
    if wanted and stock in ("eager", "grouped_mm"):
        config._experts_implementation = "batched_mm"
    try:
        yield
    finally:
        config._experts_implementation = stock


def _mode(requests: list[Request]) -> SamplingMode:
    return max(request.sampling_mode for request in requests)


def _upload(values: list, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    staged = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=True)


def _collect(tensor: torch.Tensor) -> torch.Tensor:
    """Queues one copy to pinned memory behind the replays, and waits for that alone."""
    on_host = tensor.to("cpu", non_blocking=True)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return on_host
