"""Each kind of SGLang batch, as the arguments of `PagedAttention.plan`."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch


class Step(NamedTuple):
    lengths: torch.Tensor
    tokens: int  # SGLang may pad Q, K and V beyond these after the plan
    options: dict[str, Any]


def uniform(batch: Any, draft_step: int = 0) -> Step:
    """`draft_step` counts a draft model's decode steps from 1: its rows are that much longer."""
    tokens = tokens_per_row(batch)
    # Only in verification do SGLang's lengths leave out the step's own tokens.
    offset = tokens if batch.forward_mode.is_target_verify() else draft_step
    options = {"tokens_per_row": tokens, "length_offset": offset}
    return Step(batch.seq_lens, len(batch.seq_lens) * tokens, options)


def ragged_verify(batch: Any) -> Step:
    """The device has chosen each row's number of drafts. Rows of DP padding have no layout."""
    layout = batch.ragged_verify_layout
    options = {"qo_indptr": layout.qo_indptr_device, "max_query_len": tokens_per_row(batch)}
    return Step(batch.seq_lens[: layout.bs] + layout.verify_lens, len(batch.out_cache_loc), options)


def extend_on_device(batch: Any, qo_indptr: torch.Tensor) -> Step:
    """Prompts, and then any decoding rows. `qo_indptr` is a buffer that starts with 0."""
    qo_indptr = qo_indptr[: len(batch.seq_lens) + 1]
    torch.cumsum(batch.extend_seq_lens, 0, dtype=qo_indptr.dtype, out=qo_indptr[1:])
    options = {"qo_indptr": qo_indptr, "max_query_len": max(1, *batch.extend_seq_lens_cpu)}
    return Step(batch.seq_lens, len(batch.out_cache_loc), options)


def extend_on_host(batch: Any) -> Step:
    starts = torch.tensor([0, *accumulate(batch.extend_seq_lens_cpu)], dtype=torch.int32)
    options = {"qo_indptr_cpu": starts, "lengths_cpu": batch.seq_lens_cpu}
    return Step(batch.seq_lens, len(batch.out_cache_loc), options)


def tokens_per_row(batch: Any) -> int:
    if batch.forward_mode.is_target_verify():
        return batch.spec_info.draft_token_num
    if batch.forward_mode.is_draft_extend_v2():
        return batch.spec_info.num_tokens_per_req
    return 1
