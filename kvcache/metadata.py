"""The three CSR arrays with which FlashInfer finds a batch's pages."""

from typing import Any, Self

import torch

from slotwise.kernels import ops
from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.chunk_csr import write_chunk_csr
from slotwise.kernels.paging.csr import Csr, empty_csr
from slotwise.kvcache.checks import INDEX_DTYPES, INT32_MAX, check_tensor, whole_number
from slotwise.kvcache.errors import ClosedMetadata


class FlashInferKvMetadata:
    """Row i holds the pages `paged_kv_indices[paged_kv_indptr[i] : paged_kv_indptr[i + 1]]`.

    Its length is `(pages - 1) * page_size + paged_kv_last_page_len[i]`. The arrays are int32 and
    on one device, and the indices may run on past the last row's. An empty row has no pages and a
    last length of `page_size`, which FlashInfer's `get_seq_lens` misreports.

    >>> table, lengths = torch.tensor([[7, 2], [5, -1]]), torch.tensor([6, 4])
    >>> metadata = FlashInferKvMetadata.from_page_table(table, lengths, page_size=4)
    >>> metadata.paged_kv_indptr.tolist(), metadata.paged_kv_last_page_len.tolist()
    ([0, 2, 3], [2, 4])
    >>> metadata.paged_kv_indices[:3].tolist()
    [7, 2, 5]
    """

    def __init__(
        self,
        paged_kv_indptr: torch.Tensor,
        paged_kv_indices: torch.Tensor,
        paged_kv_last_page_len: torch.Tensor,
        page_size: int,
    ) -> None:
        indptr, indices, last_page_len = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        int32 = (torch.int32,)
        check_tensor("paged_kv_indices", indices, (None,), int32, None)
        check_tensor("paged_kv_last_page_len", last_page_len, (None,), int32, indices.device)
        check_tensor("paged_kv_indptr", indptr, (len(last_page_len) + 1,), int32, indices.device)
        if not len(last_page_len):
            raise ValueError("the metadata has no rows")
        self.page_size = whole_number("page_size", page_size, 1)
        self._arrays: Csr | None = (
            indptr.contiguous(),
            indices.contiguous(),
            last_page_len.contiguous(),
        )
        self._notes: dict[str, Any] = {}

    @classmethod
    def from_page_table(
        cls, page_table: torch.Tensor, lengths: torch.Tensor, page_size: int, kernels: str = "auto"
    ) -> Self:
        """Build the arrays beside `page_table`, `[rows, pages a row]`, without waiting for it.

        Entries past a row's length are never read. `lengths` may be on the host, which spares
        `paged_attention` its read-back and lets a length that no row can hold be refused.
        """
        page_size = whole_number("page_size", page_size, 1)
        check_tensor("page_table", page_table, (None, None), INDEX_DTYPES, None)
        rows, width = page_table.shape
        if not isinstance(lengths, torch.Tensor):
            lengths = torch.as_tensor(lengths, device="cpu")
        device = None if lengths.is_cpu else page_table.device
        check_tensor("lengths", lengths, (rows,), INDEX_DTYPES, device)
        if rows == 0:
            raise ValueError("page_table has no rows")
        if max(rows * width, (width + 1) * page_size) > INT32_MAX:
            raise ValueError(f"a page table of {rows:,} by {width:,} is too large for int32")
        indptr, indices, last_page_len = ops.build_csr(page_table, lengths, page_size, kernels)
        metadata = cls(indptr, indices, last_page_len, page_size)
        if lengths.is_cpu:
            metadata._notes["lengths_cpu"] = lengths.clone()
        return metadata

    @property
    def arrays(self) -> Csr:
        """indptr, indices and last_page_len, in the order that FlashInfer takes them."""
        return check_open(self)

    @property
    def paged_kv_indptr(self) -> torch.Tensor:
        return self.arrays[0]

    @property
    def paged_kv_indices(self) -> torch.Tensor:
        return self.arrays[1]

    @property
    def paged_kv_last_page_len(self) -> torch.Tensor:
        return self.arrays[2]

    def lengths(self) -> torch.Tensor:
        """Each row's tokens, on the device."""
        indptr, _, last_page_len = self.arrays
        pages = indptr.diff()
        return ((pages - 1) * self.page_size + last_page_len) * (pages > 0)

    def close(self) -> None:
        """Let go of the arrays. Closing twice is harmless."""
        self._arrays = None
        self._notes.clear()

    def __enter__(self) -> Self:
        check_open(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        """Compare live values, which waits for the device."""
        if not isinstance(other, FlashInferKvMetadata):
            return NotImplemented
        return self._live_values() == other._live_values()

    def __repr__(self) -> str:
        state = "closed" if self._arrays is None else f"rows={len(self.paged_kv_last_page_len)}"
        return f"FlashInferKvMetadata({state}, page_size={self.page_size})"

    def _live_values(self) -> tuple[int, list[int], list[int]]:
        indptr, indices, _ = self.arrays
        return self.page_size, self.lengths().tolist(), indices[: int(indptr[-1])].tolist()


class DraftMetadata(FlashInferKvMetadata):
    """The metadata of `requests` with a row for each draft token, which ends at that token.

    Attention never reads it, so its arrays are written on demand. Each read is one launch, since
    a graph may have been replayed since the last.
    """

    def __init__(
        self, requests: FlashInferKvMetadata, drafts: int, longest: int, kernels: str
    ) -> None:
        super().__init__(*requests.arrays, requests.page_size)
        self._drafts, self._longest, self._kernels = drafts, longest, kernels
        self._by_draft: Csr | None = None

    @property
    def arrays(self) -> Csr:
        _, indices, last_page_len = by_request = check_open(self)
        if self._by_draft is None:
            rows = len(last_page_len) * self._drafts
            if (listed := rows * ceil_div(self._longest, self.page_size)) > INT32_MAX:
                raise ValueError(f"the drafts could list {listed:,} pages, more than int32 counts")
            with torch.inference_mode(False):
                self._by_draft = empty_csr(rows, listed, indices.device)
        write_chunk_csr.using(self._kernels)(by_request, self.page_size, INT32_MAX, self._by_draft)
        return self._by_draft

    def close(self) -> None:
        super().close()
        self._by_draft = None


def check_open(metadata: FlashInferKvMetadata) -> Csr:
    """Refuse closed metadata, and return the arrays that it was made from."""
    if metadata._arrays is None:
        raise ClosedMetadata("this metadata is closed")
    return metadata._arrays


def notes_on(metadata: FlashInferKvMetadata) -> dict[str, Any]:
    """What the host has learnt and planned from these arrays, kept for the next layer."""
    return metadata._notes
