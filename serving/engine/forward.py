"""The device's work in one step: the model, sampling, and in a decode step all that follows."""

import torch

from slotwise.kernels.sampling.accept import accept
from slotwise.kernels.sampling.draft import draft
from slotwise.kernels.sampling.penalty import Penalties
from slotwise.kvcache import PagedKvCache, Step
from slotwise.serving.engine.packed import PackedModel
from slotwise.serving.engine.report import pack_step
from slotwise.serving.engine.rows import DecodeRows, Settings
from slotwise.serving.engine.sampling import SamplingMode, sample_tokens
from slotwise.serving.engine.transfer import upload
from slotwise.serving.moe.resident_experts import experts_for_graphs


class Forward:
    """Graphs hold this and not the runner, which would make a cycle."""

    def __init__(self, packed: PackedModel, cache: PagedKvCache, draft_tokens: int) -> None:
        self.packed = packed
        self.rows = DecodeRows(cache.max_slots, cache.max_seq_len, draft_tokens, cache.device)
        self.in_graph = False
        self.suppressed: torch.Tensor | None = None
        self._experts_in_graph = experts_for_graphs(packed.model)
        self._kernels = cache.kernels

    def prefill(
        self,
        mode: SamplingMode,
        step: Step,
        tokens: list[int],
        counts: list[int],
        settings: Settings,
        penalties: Penalties | None,
    ) -> torch.Tensor:
        """Draws once a row, after its last token."""
        device = step.positions.device
        last = upload(counts, torch.int64, device).cumsum(0) - 1
        logits = self.packed.logits(upload(tokens, torch.int64, device), step, last, counts)
        drawn, logprobs = sample_tokens(
            logits, mode, *settings, step.positions[last], self._kernels, penalties, self.suppressed
        )
        return pack_step(drawn[:, None], logprobs[:, None], self.rows.no_matches[: len(counts)])

    def decode(self, mode: SamplingMode, step: Step) -> torch.Tensor:
        """What is captured: no upload, no read-back, and no effect on an idle row.

        A draw depends on the seed, the position and the logits alone. So a draft that equals the
        draw before it is the very token that a plain step would have been given.
        """
        rows, draws = step.num_rows, step.num_tokens // step.num_rows
        logits = self._decode_logits(self.rows.texts.inputs[:rows, :draws].flatten(), step)
        settings = self.rows.settings(rows, draws)
        drawn, logprobs = sample_tokens(
            logits,
            mode,
            *settings,
            step.positions,
            self._kernels,
            self.rows.penalties(rows),
            self.suppressed,
        )
        accepted = accept.using(self._kernels)(
            self.rows.texts, drawn.view(rows, draws), step.active
        )
        if draws > 1:
            step.rollback(accepted.counts)
        step.retire(accepted.last)
        return pack_step(accepted.tokens, logprobs.view(rows, draws), self.draft(rows))

    def draft(self, rows: int) -> torch.Tensor:
        """After a plain step too: the lengths of its matches tell when drafts are worth a try."""
        texts = self.rows.texts
        if texts.inputs.shape[1] == 1:
            return self.rows.no_matches[:rows]
        own = texts.seats[:rows], texts.lengths[:rows], texts.inputs[:rows]
        assert texts.history is not None
        return draft.using(self._kernels)(texts.history, *own)

    def _decode_logits(self, tokens: torch.Tensor, step: Step) -> torch.Tensor:
        experts = self._experts_in_graph if self.in_graph else None
        return self.packed.logits(tokens, step, experts=experts)
