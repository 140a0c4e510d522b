"""vLLM's description of a batch, as `PagedAttention.plan` takes it."""

from functools import cached_property
from typing import Any

import numpy as np
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata, max_decode_query_len

from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.serving import UnsupportedFeature


class Step:
    """A batch's first `rows`. Nothing is worked out until a layer asks, so a step costs nothing
    before a replay, when vLLM builds one and drops it.
    """

    def __init__(self, vllm_config: Any, common: CommonAttentionMetadata, rows: int) -> None:
        if not isinstance(common.causal, bool):
            raise UnsupportedFeature("attention that is causal in only some of a batch's requests")
        self.causal, self.max_query_len = common.causal, common.max_query_len
        self.is_captured = False
        self._config, self._common, self._rows = vllm_config, common, rows

    @cached_property
    def num_tokens(self) -> int:
        """vLLM may pad a batch with tokens that belong to no row."""
        if self._counts is None:
            return self._common.num_actual_tokens
        return int(self._counts.sum())

    @cached_property
    def on_device(self) -> dict[str, Any]:
        """A plan that needs nothing of the host."""
        counts = self._counts
        if counts is not None and (counts == self._tokens_per_row(counts)).all():
            return self._first(len(counts)) | {"tokens_per_row": int(counts[0])}
        return self._first(self._rows) | {
            "qo_indptr": self._common.query_start_loc[: self._rows + 1],
            "max_query_len": self.max_query_len,
        }

    @cached_property
    def on_host(self) -> dict[str, Any] | None:
        """A plan from the host's lengths, if the step has prompts and the host knows them all."""
        counts, bounds = self._counts, self._common.seq_lens_cpu_upper_bound
        if counts is None or bounds is None or self.is_captured:
            return None
        rows, tokens = len(counts), self._tokens_per_row(counts)
        is_decoding = np.logical_and.accumulate(counts == tokens)
        if is_decoding.all() or not (is_decoding | self._has_exact_length(counts)).all():
            return None
        return self._first(rows) | {
            "tokens_per_row": tokens,
            "qo_indptr_cpu": self._common.query_start_loc_cpu[: rows + 1],
            "lengths_cpu": bounds[:rows],
        }

    @cached_property
    def _counts(self) -> np.ndarray | None:
        """Each row's tokens, less the padding rows. None if the device may have other counts."""
        starts = self._common.query_start_loc_cpu.numpy()[: self._rows + 1]
        counts = np.trim_zeros(np.diff(starts), "b")
        # A graph for mixed batches is captured on equal rows, and then replayed on any.
        mode, speculation = self._config.compilation_config.cudagraph_mode, self._speculation
        is_mixed_graph = self.is_captured and mode.mixed_mode() == CUDAGraphMode.FULL
        # Adaptive verification deals the drafts out on the device. The host has only their sum.
        is_adaptive = speculation is not None and speculation.enable_adaptive_verification
        may_be_trimmed = is_adaptive and not self._are_prompts(counts).all()
        return None if (is_mixed_graph or may_be_trimmed) and self.max_query_len > 1 else counts

    @property
    def _speculation(self) -> Any:
        return self._config.speculative_config

    def _first(self, rows: int) -> dict[str, Any]:
        common = self._common
        return {"page_table": common.block_table_tensor[:rows], "lengths": common.seq_lens[:rows]}

    def _tokens_per_row(self, counts: np.ndarray) -> int:
        """Of the decoding rows, which vLLM puts first."""
        most = min(max_decode_query_len(self._config), MAX_TOKENS_PER_ROW)
        return int(counts[0]) if counts[0] <= most else 1

    def _are_prompts(self, counts: np.ndarray) -> np.ndarray:
        return counts > max_decode_query_len(self._config)

    def _has_exact_length(self, counts: np.ndarray) -> np.ndarray:
        """vLLM's bounds assume that every draft was accepted. A draft model is told that no row
        is prefilling, so there only its count shows that a row has no drafts.
        """
        is_exact = self._are_prompts(counts) | (self._speculation is None)
        if (is_prefilling := self._common.is_prefilling) is not None:
            is_exact |= is_prefilling.numpy()[: len(counts)]
        return is_exact
