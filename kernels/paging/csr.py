"""FlashInfer's CSR arrays, and the slot mapping, from a dense block table in one launch.

    indptr[i + 1] - indptr[i]          = ceil(length[i] / page_size)
    indices[indptr[i] : indptr[i + 1]] = request i's pages
    last_page_len[i]                   = (length[i] - 1) % page_size + 1

`PagedAttention.plan` launches it for an engine that keeps its own block table.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from slotwise.kernels.launch import Launcher, ceil_div, lanes_per_row, launch

MAX_TOKENS_PER_ROW = 64
_ROW_BLOCK = 1024
_PAGE_BLOCK = 512
_INT32_MAX = tl.constexpr(2**31 - 1)

Csr = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class DenseRows(NamedTuple):
    """A batch as an engine keeps it. The tensors may have any strides.

    Row i's page j is `page_table[row_ids[i], j * divisor] // divisor`, and its length is
    `lengths[i] + length_offset`, clamped to `capacity`. It is empty if `lengths[i]` is not
    positive, if it is shorter than its new tokens, or if its id is outside the table.

    With an `index_mapping`, each entry e of the table stands for `index_mapping[e]`, or for -1 if
    there is no such element.
    """

    page_table: torch.Tensor
    lengths: torch.Tensor
    page_size: int
    capacity: int  # tokens; at most what a row of the table holds
    row_ids: torch.Tensor | None = None
    divisor: int = 1
    length_offset: int = 0
    qo_indptr: torch.Tensor | None = None  # for rows that differ in their numbers of new tokens
    index_mapping: torch.Tensor | None = None


@triton.jit
def last_page_length(length, PAGE_SIZE: tl.constexpr):
    """length = (pages - 1) * PAGE_SIZE + this, with this in 1..PAGE_SIZE, even for length 0."""
    return (length + PAGE_SIZE - 1) % PAGE_SIZE + 1


def last_page_length_torch(lengths: torch.Tensor, page_size: int) -> torch.Tensor:
    return (lengths + page_size - 1) % page_size + 1


def ragged_arange(counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For rows of `counts` items each: every item's row, and its index within that row.

    >>> [part.tolist() for part in ragged_arange(torch.tensor([2, 0, 1]))]
    [[0, 0, 2], [0, 1, 0]]
    """
    row = torch.repeat_interleave(counts.long())
    return row, torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]


@triton.jit
def _length(
    row, wanted, lengths, length_stride, row_ids, row_id_stride, table_rows,
    capacity, length_offset, new_tokens,
):  # fmt: skip
    given = tl.load(lengths + row.to(tl.int64) * length_stride, wanted, other=0).to(tl.int64)
    length = tl.minimum(tl.minimum(given, capacity) + length_offset, capacity)
    is_live = (given > 0) & (length >= new_tokens)
    if row_ids is not None:
        row_id = tl.load(row_ids + row.to(tl.int64) * row_id_stride, wanted, other=0)
        is_live &= (row_id >= 0) & (row_id < table_rows)
    return tl.where(is_live, length, 0).to(tl.int32)


@triton.jit
def _entries(pointers, wanted, index_mapping, mapping_size, mapping_stride):
    entries = tl.load(pointers, wanted, other=-1)
    if index_mapping is not None:
        is_mapped = (entries >= 0) & (entries < mapping_size)
        entries = tl.load(index_mapping + entries.to(tl.int64) * mapping_stride, is_mapped, -1)
    return entries


@triton.jit(
    do_not_specialize=[
        "table_rows", "row_stride", "length_stride", "row_id_stride",
        "capacity", "length_offset", "new_tokens", "qo_stride", "mapping_size", "mapping_stride",
    ],
    do_not_specialize_on_alignment=[
        "page_table", "lengths", "row_ids", "qo_indptr", "index_mapping",
    ],
)  # fmt: skip
def _write_csr(
    indptr, indices, last_page_len, slot_mapping, qo_indptr_copy,
    page_table, table_rows, row_stride, page_stride,
    lengths, length_stride, row_ids, row_id_stride,
    capacity, length_offset, new_tokens, qo_indptr, qo_stride,
    index_mapping, mapping_size, mapping_stride,
    PAGE_SIZE: tl.constexpr, DIVISOR: tl.constexpr,
    ROWS: tl.constexpr, PAGES: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    row, lane = tl.program_id(0), tl.program_id(1)
    # Each program sums the rows before its own, which spares a launch for the prefix sum.
    first_index = tl.zeros((), tl.int32)
    length = tl.zeros((), tl.int32)
    falls = tl.zeros((), tl.int32)
    first_row = tl.zeros((), tl.int32)
    while first_row <= row:
        some = first_row + tl.arange(0, ROWS)
        queries = new_tokens
        if qo_indptr is not None:
            starts = qo_indptr + some.to(tl.int64) * qo_stride
            queries = tl.load(starts + qo_stride, some <= row, 0) - tl.load(starts, some <= row, 0)
            falls += tl.sum((queries < 0).to(tl.int32))
        found = _length(
            some, some <= row, lengths, length_stride, row_ids, row_id_stride, table_rows,
            capacity, length_offset, queries,
        )  # fmt: skip
        first_index += tl.sum(tl.where(some < row, tl.cdiv(found, PAGE_SIZE), 0), 0)
        length += tl.sum(tl.where(some == row, found, 0), 0)
        first_row += ROWS

    table_row = row.to(tl.int64)
    if row_ids is not None:
        table_row = tl.load(row_ids + table_row * row_id_stride).to(tl.int64)
    row_pages = page_table + table_row * row_stride
    num_pages = tl.cdiv(length, PAGE_SIZE)
    offset = lane.to(tl.int64) * PAGES
    while offset < num_pages:
        index = offset + tl.arange(0, PAGES)
        pointers = row_pages + index * DIVISOR * page_stride
        page = _entries(pointers, index < num_pages, index_mapping, mapping_size, mapping_stride)
        tl.store(indices + first_index + index, (page // DIVISOR).to(tl.int32), index < num_pages)
        offset += tl.num_programs(1) * PAGES

    if lane == 0:
        tl.store(indptr, 0, row == 0)
        tl.store(indptr + row + 1, first_index + num_pages)
        tl.store(last_page_len + row, last_page_length(length, PAGE_SIZE))
        if qo_indptr_copy is not None:
            edge = row + tl.arange(0, 2)
            start = tl.load(qo_indptr + edge.to(tl.int64) * qo_stride).to(tl.int64)
            start = tl.where((edge > row) & (falls > 0), _INT32_MAX, start)
            start = tl.minimum(tl.maximum(start, -1), _INT32_MAX).to(tl.int32)
            tl.store(qo_indptr_copy + edge, start, (edge > row) | (edge == 0))
        if slot_mapping is not None:
            token = tl.arange(0, TOKENS).to(tl.int64)
            position = length - new_tokens + token
            stored = (token < new_tokens) & (position >= 0)
            ends = row_pages + position // PAGE_SIZE * DIVISOR * page_stride
            entry = _entries(ends, stored, index_mapping, mapping_size, mapping_stride).to(tl.int64)
            kv_slot = tl.where(entry >= 0, entry // DIVISOR * PAGE_SIZE + position % PAGE_SIZE, -1)
            target = slot_mapping + row.to(tl.int64) * new_tokens + token
            tl.store(target, kv_slot, token < new_tokens)


@Launcher
def write_csr(
    rows: DenseRows,
    csr: Csr,
    slot_mapping: torch.Tensor | None = None,
    qo_indptr: torch.Tensor | None = None,
) -> None:
    """Fill `csr`, and `slot_mapping` if rows have equally many new tokens. Empty rows map to -1.

    `qo_indptr` gets a copy of `rows.qo_indptr` in int32. From the first value that decreases, the
    copy holds INT32_MAX, so that it is sorted and those rows fit in no Q.
    """
    count, row_ids, starts = rows.lengths.shape[0], rows.row_ids, rows.qo_indptr
    mapping = rows.index_mapping
    new_tokens = 0 if slot_mapping is None else slot_mapping.shape[0] // count
    lanes = lanes_per_row(count, ceil_div(rows.capacity, rows.page_size), _PAGE_BLOCK)
    launch(
        _write_csr, (count, lanes),
        *csr, slot_mapping, qo_indptr,
        rows.page_table, rows.page_table.shape[0], *rows.page_table.stride(),
        rows.lengths, rows.lengths.stride(0), row_ids, 0 if row_ids is None else row_ids.stride(0),
        rows.capacity, rows.length_offset, new_tokens,
        starts, 0 if starts is None else starts.stride(0),
        mapping, *((0, 0) if mapping is None else (mapping.shape[0], mapping.stride(0))),
        PAGE_SIZE=rows.page_size, DIVISOR=rows.divisor,
        ROWS=_ROW_BLOCK, PAGES=_PAGE_BLOCK, TOKENS=MAX_TOKENS_PER_ROW,
    )  # fmt: skip


@write_csr.twin
def write_csr_torch(
    rows: DenseRows,
    csr: Csr,
    slot_mapping: torch.Tensor | None = None,
    qo_indptr: torch.Tensor | None = None,
) -> None:
    """No shape depends on a length, so a graph can hold the twin too."""
    indptr, indices, last_page_len = csr
    count, page_size = len(rows.lengths), rows.page_size
    table = rows.page_table[:, :: rows.divisor]

    def count_to(end: int) -> torch.Tensor:
        return torch.arange(end, device=table.device)

    def mapped(entries: torch.Tensor) -> torch.Tensor:
        if (mapping := rows.index_mapping) is None:
            return entries
        inside = entries.clamp(0, len(mapping) - 1)
        return torch.where(inside == entries, mapping[inside], -1)

    new_tokens = 0 if slot_mapping is None else len(slot_mapping) // count
    row_ids = count_to(count) if rows.row_ids is None else rows.row_ids
    lengths = rows.lengths.long().clamp(max=rows.capacity) + rows.length_offset
    lengths = lengths.clamp(max=rows.capacity)
    shortest = new_tokens if rows.qo_indptr is None else rows.qo_indptr.diff()
    lengths *= (rows.lengths > 0) & (lengths >= shortest) & (row_ids >= 0) & (row_ids < len(table))
    row_ids = row_ids.clamp(0, len(table) - 1)
    indptr[:1].zero_()
    indptr[1:] = ceil_div(lengths, page_size).cumsum(0)
    last_page_len.copy_(last_page_length_torch(lengths, page_size))

    index = count_to(min(len(indices), count * ceil_div(rows.capacity, page_size)))
    listed, row = index < indptr[-1], torch.searchsorted(indptr[1:-1], index, right=True)
    entries = mapped(table[row_ids[row], (index - indptr[row]) * listed])
    pages = entries.div(rows.divisor, rounding_mode="trunc")
    indices[: len(index)] = torch.where(listed, pages, indices[: len(index)])

    if qo_indptr is not None and rows.qo_indptr is not None:
        qo_indptr.copy_(rows.qo_indptr.clamp(-1, _INT32_MAX.value))
        qo_indptr[1:].masked_fill_((rows.qo_indptr.diff() < 0).cumsum(0) > 0, _INT32_MAX.value)
    if slot_mapping is not None:
        positions = lengths[:, None] - new_tokens + count_to(new_tokens)
        entries = mapped(table[row_ids[:, None], positions.clamp(min=0) // page_size]).long()
        found = entries // rows.divisor * page_size + positions % page_size
        slot_mapping.copy_(torch.where((positions >= 0) & (entries >= 0), found, -1).flatten())


def empty_csr(rows: int, pages: int, device: torch.device) -> Csr:
    """The indices are zeroed so that their unused end is reproducible."""
    return (
        torch.empty(rows + 1, dtype=torch.int32, device=device),
        torch.zeros(pages, dtype=torch.int32, device=device),
        torch.empty(rows, dtype=torch.int32, device=device),
    )
