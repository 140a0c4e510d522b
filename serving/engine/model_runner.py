"""Queues steps on the device: eagerly when prompts are in the step, else as replays of a graph."""

import itertools
from functools import partial

import torch

from slotwise.kvcache import DecodeGraph, PagedKvCache
from slotwise.kvcache.cache import parts_of
from slotwise.serving.engine.forward import Forward
from slotwise.serving.engine.generation_config import GenerationDefaults, generation_defaults
from slotwise.serving.engine.packed import PackedModel
from slotwise.serving.engine.report import Progress, Report
from slotwise.serving.engine.request import Request
from slotwise.serving.engine.rows import Settings
from slotwise.serving.engine.sampling import SamplingMode
from slotwise.serving.engine.scheduler import ScheduledBatch
from slotwise.serving.engine.transfer import upload
from slotwise.serving.moe.resident_experts import reads_routing_back

_FIRST_MADE_UP_ID = 2**63  # an engine counts its own from 0


def why_eager(packed: PackedModel, cache: PagedKvCache) -> str | None:
    """Why the model's decode step cannot be captured, if that is known before trying."""
    model = packed.model
    if hasattr(model, "streamed_experts"):
        return "streamed experts need the host at every layer"
    if cache.device.type == "cuda" and cache.kernels == "torch":
        return "the torch kernels read back from the device"
    if packed.eager_reason:
        return packed.eager_reason
    if reads_routing_back(model):
        return "these experts read their routing back from the device"
    return None


class Runner:
    def __init__(
        self, packed: PackedModel, cache: PagedKvCache, capture: bool, draft_tokens: int
    ) -> None:
        self.model, self.cache, self.draft_tokens = packed.model, cache, draft_tokens
        self.eager_reason = why_eager(packed, cache)
        self.saturated_layers: list[int] = []
        self._forward = Forward(packed, cache, draft_tokens)
        self._graphs: dict[tuple[SamplingMode, int], DecodeGraph] = {}
        self._loaded: list[int] = []
        capture = capture and not self.eager_reason
        # Asked of a graph, which alone knows where capturing is possible.
        self.captures = DecodeGraph(cache, lambda step: None, capture).captures
        self.suppress_tokens: frozenset[int] = frozenset()
        self._suppressed: list[int] = []  # Those of them that the vocabulary has.
        self.configure(generation_defaults(self.model))

    def configure(self, defaults: GenerationDefaults) -> None:
        """Readies the steps for the generation config. No request may be running."""
        if defaults.repetition_penalty != 1:
            self._start_penalizing()
        vocabulary = self.model.config.get_text_config(decoder=True).vocab_size
        tokens = defaults.suppressed_in(vocabulary)
        if tokens != self._suppressed:
            self.forget_graphs()
            on_device = upload(tokens, torch.int64, self.cache.device) if tokens else None
            self._forward.suppressed, self._suppressed = on_device, tokens
        self.suppress_tokens = defaults.suppress_tokens

    def forget_graphs(self) -> None:
        self._graphs.clear()

    def forget_rows(self) -> None:
        self._loaded = []

    def prefill(self, batch: ScheduledBatch) -> Report:
        """A step that holds chunks of prompts."""
        self.forget_rows()
        requests, counts = list(batch), list(batch.values())
        chunks = (r.tokens[r.cached : r.cached + count] for r, count in batch.items())
        tokens, settings = list(itertools.chain(*chunks)), Settings.of(requests, self.cache.device)
        if any(request.repetition_penalty != 1 for request in requests):
            self._start_penalizing()
        penalties = self._forward.rows.prefill_penalties(batch)
        step = self.cache.step({request.id: count for request, count in batch.items()})
        packed = self._forward.prefill(_mode(requests), step, tokens, counts, settings, penalties)
        return Report(packed[None], self.cache.saturated)

    def decode(self, requests: list[Request], steps: int, draws: int) -> Report:
        """A burst. With more than one draw a row, each of its steps verifies drafts."""
        self._load(requests)
        graph = self._graph(_mode(requests), draws)
        packed = self.cache.saturated.new_empty(steps, len(requests), 2 * draws + 1)
        for one_step in packed:
            self._forward.in_graph = graph.captures
            one_step.copy_(graph.replay()[: len(requests)])
        self._note_failure(graph)
        return Report(packed, self.cache.saturated)

    def collect(self, report: Report) -> list[Progress]:
        progress, self.saturated_layers = report.collect()
        return progress

    def bound_lengths(self, at_most: dict[int, int]) -> None:
        """The cache counts on every draft being kept, and would wait to learn otherwise."""
        parts_of(self.cache)[0].tighten(at_most)

    def capture_all(self) -> None:
        for mode, draws in itertools.product(SamplingMode, {1, 1 + self.draft_tokens}):
            if self.captures:
                graph = self._graph(mode, draws)
                self._forward.in_graph = True
                graph.warm_up()
                self._note_failure(graph)

    def rehearse(self, counts: list[int], draws: int = 0) -> None:
        """Reads made-up prompts of these lengths. With `draws`, a decode step follows."""
        batch = {
            Request(_FIRST_MADE_UP_ID + row, [0] * count, 2, 1, 0.9, 0, frozenset(), None): count
            for row, count in enumerate(counts)
        }
        for request in batch:
            self.cache.acquire(request.id)
        self.prefill(batch)
        if draws:
            for request in batch:
                request.output.append(0)
            self.decode(list(batch), 1, draws)
        for request in batch:
            self.cache.release(request.id)

    def _start_penalizing(self) -> None:
        """Every step then has the penalty's launches, so that there are no more graphs to keep."""
        if not self._forward.rows.penalizes:
            self.forget_graphs()
            self.forget_rows()
            self._forward.rows.start_penalizing()

    def _load(self, requests: list[Request]) -> None:
        """Tells the device about its rows, unless they are those of the last decode."""
        ids = [request.id for request in requests]
        if ids != self._loaded:
            self.cache.set_decoding(ids)
            self._forward.rows.load(requests)
            self._forward.draft(len(ids))
            self._loaded = ids

    def _graph(self, mode: SamplingMode, draws: int) -> DecodeGraph:
        if self.captures and self.draft_tokens:
            # Drafts would double the graphs. A wider mode costs a plainer row only an idle launch.
            mode = max(mode, SamplingMode.TEMPERATURE) if draws > 1 else SamplingMode.FILTERED
        if (mode, draws) not in self._graphs:
            run_step = partial(self._forward.decode, mode)
            self._graphs[mode, draws] = DecodeGraph(self.cache, run_step, self.captures, draws)
        return self._graphs[mode, draws]

    def _note_failure(self, graph: DecodeGraph) -> None:
        if graph.eager_reason and self.captures:
            self.eager_reason, self.captures = graph.eager_reason, False
            self._graphs.clear()


def _mode(requests: list[Request]) -> SamplingMode:
    return max(request.sampling_mode for request in requests)
