"""The arrays of `PagedAttention`'s steps that a graph may hold. They never move."""

import numpy as np
import torch

from slotwise.kernels.launch import ceil_div, power_of_two
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache.attention.batch import Batch, refuse_setup_in_capture
from slotwise.kvcache.checks import INT32_MAX
from slotwise.kvcache.metadata import FlashInferKvMetadata

# Engines allow far more rows than they run, and with small pages each row's indices are many.
_INDICES_UP_FRONT = 1 << 24


class DecodeBuffers:
    def __init__(
        self, max_rows: int, max_seq_len: int, page_size: int, device: torch.device
    ) -> None:
        self._max_seq_len, self._page_size, self._device = max_seq_len, page_size, device
        self._width = ceil_div(max_seq_len, page_size)
        # FlashInfer counts a batch's pages in int32, and its keys in uint32.
        countable = min(INT32_MAX // self._width, (2**32 - 1) // (self._width * page_size))
        self._max_rows = min(max_rows, countable)
        self._sizes: dict[tuple[int, int], tuple[Batch, torch.Tensor]] = {}
        self._uniform_qo_indptrs: dict[int, torch.Tensor] = {}
        with torch.inference_mode(False):
            self.ragged_qo_indptr = self._uniform_qo_indptr(1).clone()
        self._allocate(max(_INDICES_UP_FRONT // self._width, 1))

    def for_size(self, rows: int, tokens_per_row: int) -> tuple[Batch, torch.Tensor]:
        """A batch that is right for any lengths, and its slot mapping."""
        if (rows, tokens_per_row) not in self._sizes:
            if rows > self._max_rows:
                raise ValueError(
                    f"{rows:,} rows of up to {self._max_seq_len:,} tokens are more than 32 bits "
                    "count: lower max_seq_len, or plan fewer rows"
                )
            if rows > len(self._arrays[2]):
                self._allocate(power_of_two(rows))  # the sizes made so far keep the old arrays
            indptr, indices, last_page_len, places = self._arrays
            batch = Batch(
                FlashInferKvMetadata(
                    indptr[: rows + 1], indices, last_page_len[:rows], self._page_size
                ),
                self._uniform_qo_indptr(tokens_per_row)[: rows + 1],
                np.arange(rows + 1) * tokens_per_row,
                np.full(rows, self._max_seq_len),
                exact=False,
                replayed_by="caller",
                max_kv_len=self._max_seq_len,
            )
            self._sizes[rows, tokens_per_row] = batch, places[: rows * tokens_per_row]
        return self._sizes[rows, tokens_per_row]

    def _uniform_qo_indptr(self, tokens_per_row: int) -> torch.Tensor:
        if tokens_per_row not in self._uniform_qo_indptrs:
            refuse_setup_in_capture(self._device)  # it would be filled only by a replay
            rows = torch.arange(self._max_rows + 1, dtype=torch.int32, device=self._device)
            self._uniform_qo_indptrs[tokens_per_row] = rows * tokens_per_row
        return self._uniform_qo_indptrs[tokens_per_row]

    @torch.inference_mode(False)  # or they could be written only in inference mode
    def _allocate(self, rows: int) -> None:
        rows = min(rows, self._max_rows)
        sizes = rows + 1, rows * self._width, rows
        csr = (torch.empty(size, dtype=torch.int32, device=self._device) for size in sizes)
        places = torch.empty(rows * MAX_TOKENS_PER_ROW, dtype=torch.int64, device=self._device)
        self._arrays = (*csr, places)
