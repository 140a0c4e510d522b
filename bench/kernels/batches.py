"""A batch as an engine with its own pool would hold it, and what attention must make of it."""

import contextlib
import itertools

import numpy as np
import pytest
import torch

from bench.kernels.setting import COPIES
from bench.peers import DTYPE, PAGE_SIZE, pinned, scratch
from slotwise.kernels.launch import ceil_div
from slotwise.kernels.paging.csr import MAX_TOKENS_PER_ROW
from slotwise.kvcache import LayerSpec, PagedAttention
from slotwise.kvcache.testing import random_batch, reference_attention

TOLERANCE = 0.02  # of a token's norm, since a long row's output is small


def kv_lens_of(shape):
    """The first request has `kv_len` keys, and `spread` gives the others fewer."""
    longest, others = shape["kv_len"], shape["batch"] - 1
    if shape.get("spread") == "random":
        return [longest, *np.random.default_rng(0).integers(1, longest + 1, others).tolist()]
    return [longest] + [ceil_div(longest, 64 if shape.get("spread") == "skewed" else 1)] * others


class PagedBatch:
    """Random K and V on shuffled pages, in bf16. `qo_lens` stands in for the shape's `qo_len`."""

    def __init__(self, shape, device, qo_lens=None):
        self.device, self.qo_len = device, shape.get("qo_len", 1)
        self.qo_lens = qo_lens or [self.qo_len] * shape["batch"]
        self.kv_lens = np.maximum(kv_lens_of(shape), self.qo_lens).tolist()
        self.heads = qo_heads, kv_heads, head_dim = (
            shape["qo_heads"], shape["kv_heads"], shape["head_dim"],
        )  # fmt: skip
        self.spec = LayerSpec(kv_heads, head_dim)
        self.q, pages, self.metadata, self.qo_indptr = random_batch(
            self.qo_lens, self.kv_lens, num_qo_heads=qo_heads, num_kv_heads=kv_heads,
            head_dim=head_dim, page_size=PAGE_SIZE, dtype=DTYPE, device=device,
        )  # fmt: skip
        # A peer may multiply an unused slot by zero.
        self.pages = tuple(pool.contiguous() for pool in pages.nan_to_num_().unbind(1))
        self.lengths = self.metadata.lengths().int()
        counts = self.metadata.paged_kv_indptr.diff()
        used = torch.arange(int(counts.max()), device=device) < counts[:, None]
        self.page_table = counts.new_zeros(used.shape)
        self.page_table.masked_scatter_(used, self.metadata.paged_kv_indices)

    @property
    def kv_bytes(self):
        return sum(self.kv_lens) * 2 * self.pages[0][0, 0].nbytes

    @property
    def csr_bytes(self):
        """What writing the CSR arrays must read and write."""
        return 2 * sum(array.nbytes for array in self.metadata.arrays)

    @property
    def flops(self):
        pairs = zip(self.qo_lens, self.kv_lens, strict=True)
        scores = sum(qo_len * (kv_len - (qo_len - 1) / 2) for qo_len, kv_len in pairs)
        return 4 * scores * self.q[0].numel()

    def paged_attention(self, rows=None, **options):
        sizes = self.q.shape[1], PAGE_SIZE, rows or len(self.kv_lens), max(self.kv_lens)
        return PagedAttention(self.spec, *sizes, DTYPE, self.device, **options)

    def skip_if_a_prefill(self):
        if self.qo_len > MAX_TOKENS_PER_ROW:
            pytest.skip(f"a decode step has at most {MAX_TOKENS_PER_ROW} queries a request")

    def freshly_planned(self):
        """FA2's `run`, after FlashInfer's own `plan` for these very lengths."""
        import flashinfer

        plan = *self.metadata.arrays, *self.heads, PAGE_SIZE
        if max(self.qo_lens) == 1:
            kind = flashinfer.BatchDecodeWithPagedKVCacheWrapper
            wrapper = kind(scratch(self.device), use_tensor_cores=True, backend="fa2")
            wrapper.plan(*plan, q_data_type=DTYPE)
        else:
            kind = flashinfer.BatchPrefillWithPagedKVCacheWrapper
            wrapper = kind(scratch(self.device), backend="fa2")
            wrapper.plan(self.qo_indptr, *plan, causal=True, q_data_type=DTYPE)
        return wrapper.run

    def layer_by_layer(self, attend):
        """A call of `attend`, which takes q and pages, on the next of several copies of them."""
        copies = [self._copy_of_pages() for _ in range(COPIES - 1)]
        layers = itertools.cycle([self.pages, *copies])
        return lambda: attend(self.q, next(layers))

    def is_attention(self, out):
        expected = reference_attention(self.q, self._k_and_v(), self.metadata, self.qo_indptr)
        errors = (out - expected).flatten(1).norm(dim=1)
        return bool((errors <= TOLERANCE * expected.flatten(1).norm(dim=1)).all())

    def _copy_of_pages(self):
        return tuple(pool.clone() for pool in self.pages)

    def _k_and_v(self):
        return self.pages


class SharedPrefixBatch(PagedBatch):
    """Decoding requests, in groups. Only whole pages are shared.

    A request's keys are the root that all share, its group's prefix, and its own suffix.
    """

    def __init__(self, shape, device, shuffled):
        groups, requests = shape["groups"], shape["requests"]
        root_len, prefix_len = shape.get("root_len", 0), shape.get("prefix_len", 0)
        kv_len = root_len + prefix_len + shape["suffix_len"]
        super().__init__(shape | {"batch": groups * requests, "kv_len": kv_len}, device)
        self.root_pages = root_len // PAGE_SIZE
        self._shared_pages, self._requests = (root_len + prefix_len) // PAGE_SIZE, requests
        table = self.page_table.view(groups, requests, -1)
        table[:, 1:, : self._shared_pages] = table[:, :1, : self._shared_pages].clone()
        table[1:, :, : self.root_pages] = table[:1, :, : self.root_pages].clone()
        if shuffled:
            order = np.random.default_rng(0).permutation(groups * requests)
            self.page_table = self.page_table[order.tolist()]
        self.metadata.paged_kv_indices.copy_(self.page_table.flatten())
        self._page_ids = [self.page_table]

    @property
    def kv_bytes(self):
        return len(self.page_table.unique()) * 2 * self.pages[0][0].nbytes

    def levels(self, with_root):
        """`qo_indptr` and the CSR arrays of each level of a cascade, if the rows are not shuffled.

        FlashInfer's `plan` reads all but the indices on the host, so those are there, and pinned.
        """
        rows, width = self.page_table.shape
        spans = itertools.pairwise([0, self.root_pages * with_root, self._shared_pages, width])
        cuts = zip([rows, self._requests, 1], spans, strict=True)
        return [self._level(sharers, start, end) for sharers, (start, end) in cuts if start < end]

    @contextlib.contextmanager
    def on_one_page(self):
        """The page table and the levels name only page 0, so a plan made here is a wrong one."""
        kept = [ids.clone() for ids in self._page_ids]
        for ids in self._page_ids:
            ids.zero_()
        yield
        for ids, before in zip(self._page_ids, kept, strict=True):
            ids.copy_(before)

    def _level(self, sharers, start, end):
        """These columns of the page table, which each run of so many rows has in common."""
        pages = self.page_table[::sharers, start:end]
        self._page_ids.append(indices := pages.flatten().clone())
        nth = torch.arange(len(pages) + 1)
        qo_indptr, indptr = (pinned(len(nth)).copy_(nth * step) for step in (sharers, end - start))
        last_page_len = min(self.kv_lens[0] - (end - 1) * PAGE_SIZE, PAGE_SIZE)
        return qo_indptr, indptr, indices, pinned(len(pages)).fill_(last_page_len)
