"""Runs the model on a step's packed tokens: eagerly if there are prompts, else in a CUDA graph."""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from slotwise.kernels.sampling.accept import accept
from slotwise.kernels.sampling.draft import draft
from slotwise.kvcache import DecodeGraph, PagedKvCache, Step
from slotwise.serving.engine.config import EngineConfig, GenerationDefaults, generation_defaults
from slotwise.serving.engine.input_batch import (
    AsyncOutput,
    InputBatch,
    SamplingMetadata,
    pack_step,
    upload,
)
from slotwise.serving.engine.request import Request, Stats, counting_experts
from slotwise.serving.engine.sampling import SamplingMode, sample_tokens
from slotwise.serving.engine.scheduler import SchedulerOutput
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import (
    PassThroughCache,
    StepAttention,
    check_attention_function,
    empty_layers,
    offsets_of,
    run_paged,
)
from slotwise.serving.hf.compile import TOKEN_COUNTS, CompiledLayers, IdleStep
from slotwise.serving.hf.cpu_linear import find_cpu_linears
from slotwise.serving.hf.inspection import ModelInfo, cache_argument, inspect_model, takes
from slotwise.serving.hf.masks import MaskCheck
from slotwise.serving.hf.recurrent import SlotStates
from slotwise.serving.hf.rope import dynamic_rope
from slotwise.serving.moe.resident_experts import experts_for_graphs, reads_routing_back

_FIRST_DUMMY_ID = 2**63  # The engine counts its own requests from 0.
_NEEDS_NEW_ENGINE = "the pool was built before it, so make a new Engine"


class ModelRunner:
    def __init__(
        self,
        model: PreTrainedModel,
        info: ModelInfo,
        config: EngineConfig,
        cache: PagedKvCache,
        stats: Stats,
    ) -> None:
        self.model, self.info, self.cache, self._stats = model, info, cache, stats
        self._drafts = drafts = config.draft_tokens
        self.input_batch = InputBatch(cache.max_slots, cache.max_seq_len, drafts, cache.device)
        self._no_matches = torch.zeros_like(self.input_batch.buffers.lengths)
        self.in_flight: tuple[SchedulerOutput, AsyncOutput] | None = None  # a burst queued ahead

        self._takes_logits_to_keep = takes(model, "logits_to_keep")
        self._cache_argument, self._cache_layers = cache_argument(model), empty_layers(model.config)
        self._cpu_linears = find_cpu_linears(model)
        self._states = SlotStates(info.mixers, cache.max_slots)
        self.skips_compiled_layers = False
        self._compiled = CompiledLayers(model) if config.compile else None
        for count in TOKEN_COUNTS if self._compiled else ():  # These cover steps of every size.
            step: Any = IdleStep(count, info.layers, model.device)
            self._forward(step.positions.long(), step)

        self.eager_reason = _why_eager(model, cache)
        capture = config.capture and not self.eager_reason
        # DecodeGraph alone knows on which devices capturing is possible.
        self.captures = DecodeGraph(cache, lambda step: None, capture).captures
        self.graphs: dict[tuple[SamplingMode, int], DecodeGraph] = {}
        self._experts_in_graphs = experts_for_graphs(model)

        self.suppress_tokens: frozenset[int] = frozenset()
        self._suppressed_ids: list[int] = []  # These are the ones that the vocabulary has.
        self._suppressed: torch.Tensor | None = None
        self.configure(generation_defaults(model))

    @property
    def vocab_size(self) -> int:
        return self.model.config.get_text_config(decoder=True).vocab_size

    def execute_model(self, scheduled: SchedulerOutput) -> AsyncOutput:
        """Queues the scheduled work on the device, and does not wait for it."""
        if scheduled.num_decode_steps:
            with counting_experts(self.model, self._stats):
                steps = self._decode(scheduled)
        else:
            steps = self._prefill(scheduled.num_scheduled_tokens)[None]
        return AsyncOutput(steps, self.cache.saturated)

    def restart(self) -> None:
        self.in_flight = None
        self.input_batch.clear()

    def _prefill(self, batch: dict[Request, int]) -> torch.Tensor:
        """Runs a step that holds chunks of prompts, and samples after each row's last token."""
        self.input_batch.clear()
        requests, counts, device = list(batch), list(batch.values()), self.cache.device
        tokens: list[int] = []
        for r, count in batch.items():
            tokens += r.tokens[r.num_computed_tokens : r.num_computed_tokens + count]
        sampling = SamplingMetadata.of(requests, device)
        if any(request.repetition_penalty != 1 for request in requests):
            self._enable_penalties()
        penalties = self.input_batch.prefill_penalties(batch)

        step = self.cache.step({request.id: count for request, count in batch.items()})
        last = upload(counts, torch.int64, device).cumsum(0) - 1
        logits = self._forward(upload(tokens, torch.int64, device), step, last, counts)
        mode, positions = max(r.sampling_mode for r in requests), step.positions[last]
        sampled, logprobs = sample_tokens(
            logits, mode, *sampling, positions, self.cache.kernels, penalties, self._suppressed
        )
        return pack_step(sampled[:, None], logprobs[:, None], self._no_matches[: len(batch)])

    def _decode(self, scheduled: SchedulerOutput) -> torch.Tensor:
        """Replays a graph for each step of a burst. Nothing is uploaded unless the rows changed."""
        requests, query_len = list(scheduled.num_scheduled_tokens), scheduled.max_query_len
        num_reqs, req_ids = len(requests), [request.id for request in requests]
        if req_ids != self.input_batch.req_ids:
            self.cache.set_decoding(req_ids)
            self.input_batch.load(requests)
            self._propose_drafts(num_reqs)
        graph = self._graph(max(request.sampling_mode for request in requests), query_len)
        steps = self._no_matches.new_empty(scheduled.num_decode_steps, num_reqs, 2 * query_len + 1)
        for step in steps:
            step.copy_(graph.replay()[:num_reqs])
        self._fall_back_if_failed(graph)
        return steps

    def _decode_step(self, mode: SamplingMode, step: Step) -> torch.Tensor:
        """A graph captures this, so it has no upload, no read-back and no effect on an idle row.

        A sample depends on the seed, the position and the logits alone. So a draft that equals the
        sample before it is the very token that a step without drafts would have been given.
        """
        batch, kernels = self.input_batch, self.cache.kernels
        shape = num_reqs, query_len = step.num_rows, step.num_tokens // step.num_rows
        input_ids = batch.buffers.inputs[:num_reqs, :query_len].flatten()
        experts = self._experts_in_graphs if self.captures else None
        logits = self._forward(input_ids, step, experts=experts)
        sampling, penalties = batch.sampling_metadata(*shape), batch.decode_penalties(num_reqs)
        sampled, logprobs = sample_tokens(
            logits, mode, *sampling, step.positions, kernels, penalties, self._suppressed
        )
        accepted = accept.using(kernels)(batch.buffers, sampled.view(shape), step.active)
        if query_len > 1:
            step.rollback(accepted.counts)
        step.retire(accepted.last)
        return pack_step(accepted.tokens, logprobs.view(shape), self._propose_drafts(num_reqs))

    def _propose_drafts(self, num_reqs: int) -> torch.Tensor:
        """Writes the next drafts. Returns their match lengths, which tell if verifying will pay."""
        if not self._drafts:
            return self._no_matches[:num_reqs]
        return draft.using(self.cache.kernels)(*self.input_batch.token_history(num_reqs))

    def _forward(
        self,
        input_ids: torch.Tensor,
        step: Step,
        logits_indices: torch.Tensor | None = None,
        query_lens: Sequence[int] | None = None,
        experts: str | None = None,
    ) -> torch.Tensor:
        """Returns the logits of every token, or of those at `logits_indices`.

        query_lens: each row's number of tokens; None in a decode step.
        experts:    an experts implementation of transformers, for this pass alone.
        """
        model, info = self.model, self.info
        check_attention_function(model)
        attention = StepAttention(step, info.layers, info.expansions, self.cache.dtype)
        forward = partial(
            model, input_ids=input_ids[None], position_ids=step.positions[None].long()
        )
        if logits_indices is not None and self._takes_logits_to_keep:
            forward, logits_indices = partial(forward, logits_to_keep=logits_indices), None
        if info.needs_cache:
            past = offsets_of(step.positions) if info.counts_positions else 0
            cache = PassThroughCache(attention, self._cache_layers, past)
            forward = partial(forward, **{self._cache_argument: cache}, use_cache=True)
            if info.mixers:
                spans = self._states.spans(step, query_lens)
                forward = partial(self._states.run, forward, cache, spans)
        else:
            # With no mask, transformers would read the positions back to look for packing.
            mask = torch.ones_like(input_ids, dtype=torch.bool)[None]
            forward = partial(forward, attention_mask=mask, use_cache=False)
        if self._compiled and not self.skips_compiled_layers:
            forward = partial(self._compiled.run, forward)
        check, linears = MaskCheck.BLOCKS if query_lens else MaskCheck.CODE, self._cpu_linears
        logits = run_paged(
            model.config, attention, forward, mask_check=check, experts=experts, linears=linears
        ).logits[0]
        return logits if logits_indices is None else logits[logits_indices]

    # Graphs and warm-up

    def capture_model(self) -> None:
        for mode, query_len in itertools.product(SamplingMode, {1, 1 + self._drafts}):
            if self.captures:
                graph = self._graph(mode, query_len)
                graph.warm_up()
                self._fall_back_if_failed(graph)

    def dummy_run(self, prompt_lengths: list[int], then_decode: bool = False) -> None:
        """Prefills dummy prompts, and then runs the widest decode step if asked to."""
        dummy = partial(Request, max_new_tokens=2, temperature=1, top_p=0.9)  # the widest mode
        batch = {dummy(_FIRST_DUMMY_ID + i, [0] * n): n for i, n in enumerate(prompt_lengths)}
        for request in batch:
            self.cache.acquire(request.id)
        self.execute_model(SchedulerOutput(batch))
        if then_decode:
            for request in batch:
                request.output.append(0)
            self.execute_model(SchedulerOutput(dict.fromkeys(batch, 1 + self._drafts), 1))
        self.cache.release_many(request.id for request in batch)

    def _graph(self, mode: SamplingMode, query_len: int) -> DecodeGraph:
        if self.captures and self._drafts:
            # Drafts would double the graphs. A wider mode costs a plainer row only an idle launch.
            mode = max(mode, SamplingMode.TEMPERATURE) if query_len > 1 else SamplingMode.FILTERED
        if (mode, query_len) not in self.graphs:
            # With a cycle, the garbage collector could free graphs during another's capture.
            step = partial(ModelRunner._decode_step, weakref.proxy(self), mode)
            self.graphs[mode, query_len] = DecodeGraph(self.cache, step, self.captures, query_len)
        return self.graphs[mode, query_len]

    def _fall_back_if_failed(self, graph: DecodeGraph) -> None:
        if graph.eager_reason and self.captures:
            self.eager_reason, self.captures = graph.eager_reason, False
            self.graphs.clear()

    # Changes to the model and its generation config

    def configure(self, defaults: GenerationDefaults) -> None:
        """Applies the generation config. No request may be running."""
        if defaults.repetition_penalty != 1:
            self._enable_penalties()
        if (ids := defaults.suppressed_in(self.vocab_size)) != self._suppressed_ids:
            self.graphs.clear()
            on_device = upload(ids, torch.int64, self.cache.device) if ids else None
            self._suppressed, self._suppressed_ids = on_device, ids
        self.suppress_tokens = defaults.suppress_tokens

    def _enable_penalties(self) -> None:
        """Every later step has the penalty's launches, so that the graphs do not double."""
        if self.input_batch.repetition_penalties is None:
            self.graphs.clear()
            self.input_batch.enable_penalties()

    def inspect_again(self, has_own_code: bool) -> None:
        """Follows a model that may have changed, or refuses it if it needs another pool."""
        model, cache = self.model, self.cache
        if (model.dtype, model.device) != (cache.dtype, cache.device):
            raise UnsupportedFeature("a change of dtype or device", _NEEDS_NEW_ENGINE)
        if self.info.is_current(model) and not has_own_code:
            return
        info = inspect_model(model, packed=True, has_own_code=has_own_code)
        mixers, known = ([each[:2] for each in one.mixers] for one in (info, self.info))
        if info.layers != cache.layers[: len(info.layers)] or mixers != known:
            raise UnsupportedFeature("a change in what the layers cache", _NEEDS_NEW_ENGINE)
        self.info, self._cache_layers = info, empty_layers(model.config)


def _why_eager(model: PreTrainedModel, cache: PagedKvCache) -> str | None:
    """Says why a decode step cannot be captured, if that is known before trying."""
    if hasattr(model, "streamed_experts"):
        return "streamed experts need the host at every layer"
    if cache.device.type == "cuda" and cache.kernels == "torch":
        return "the torch kernels read back from the device"
    if dynamic_rope(model):
        return "dynamic RoPE reads positions back from the device"
    if reads_routing_back(model):
        return "these experts read their routing back from the device"
    return None
