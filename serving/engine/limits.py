"""What an engine may do with a model: the caller's wishes, checked and cut to what is right."""

import warnings
from dataclasses import dataclass, field

from transformers import PreTrainedModel

from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache.checks import true_or_false, whole_number
from slotwise.serving.hf.rope import MAX_CONTEXT, context_length, dynamic_rope, longest_context


@dataclass
class Limits:
    max_batch: int
    max_seq_len: int
    page_size: int
    prefill_tokens: int
    draft_tokens: int
    share_prefixes: bool
    rope_switch: int | None = field(init=False, default=None)  # the length at which RoPE changes

    def __post_init__(self) -> None:
        self.max_batch = whole_number("max_batch", self.max_batch, 1, 4096)
        self.page_size = whole_number("page_size", self.page_size, 1)
        self.prefill_tokens = whole_number("prefill_tokens", self.prefill_tokens, 1)
        self.share_prefixes = true_or_false("share_prefixes", self.share_prefixes)
        most_drafts = MAX_TOKENS_PER_ROW - 1
        self.draft_tokens = whole_number("draft_tokens", self.draft_tokens, 0, most_drafts)

    @property
    def pool_sizes(self) -> dict[str, int]:
        return {
            "max_slots": self.max_batch,
            "max_seq_len": self.max_seq_len,
            "page_size": self.page_size,
            "max_step_tokens": self.prefill_tokens + self.max_batch * (1 + self.draft_tokens),
        }

    def fit_rope(self, model: PreTrainedModel) -> None:
        longest = longest_context(model)
        self.max_seq_len = whole_number("max_seq_len", self.max_seq_len, 1, longest)
        rope = dynamic_rope(model)
        if rope and self.max_seq_len > rope.constant_length:
            # Frequencies follow a pass's last position, so no pass may mix or split prompts.
            drafts = ", with no drafts" if self.draft_tokens else ""
            self.max_batch, self.prefill_tokens = 1, self.max_seq_len
            self.share_prefixes, self.draft_tokens = False, 0
            self.rope_switch = rope.constant_length if rope.switches else None
            cause = f"RoPE is dynamic past {rope.constant_length:,} tokens"
            warnings.warn(f"one request at a time{drafts}: {cause}", stacklevel=3)

    def fit_recurrent_layers(self) -> None:
        """Their state can neither start from a prefix's pages nor be rolled back."""
        wishes = {"prefix sharing": self.share_prefixes, "drafts": self.draft_tokens}
        if lost := " or ".join(name for name, is_wished in wishes.items() if is_wished):
            self.share_prefixes, self.draft_tokens = False, 0
            warnings.warn(f"no {lost}: the model has recurrent layers", stacklevel=3)

    def fit_recurrent_state(self, state_bytes: int, budget: int) -> int:
        """Returns what is left of `budget`. State takes up to half, or what one request needs."""
        # Idle rows write to a slot of their own.
        batch = max(1, min(self.max_batch, budget // 2 // state_bytes - 1))
        taken = (batch + 1) * state_bytes
        if taken >= budget:
            raise MemoryError(
                f"recurrent state takes {taken:,} bytes even with max_batch=1, and it counts "
                f"towards the {budget:,} of memory: raise memory"
            )
        if batch < self.max_batch:
            self.max_batch = batch
            cause = (
                f"each has {state_bytes:,} bytes of recurrent state, which counts towards memory"
            )
            warnings.warn(f"only {batch:,} requests run at once: {cause}", stacklevel=4)
        return budget - taken


def usual_length(model: PreTrainedModel) -> int:
    rope = dynamic_rope(model)
    return min(rope.constant_length if rope else context_length(model) or 8192, MAX_CONTEXT)
