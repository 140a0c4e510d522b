"""Batches as FlashInfer's wrappers take them, and what attention must make of them in fp64."""

import contextlib
import functools
import itertools
import random
from unittest import mock

import torch

from slotwise.kvcache.attention.backend import load_flashinfer
from slotwise.kvcache.testing import dense_attention_and_lse
from tests.kernels.planning.planners import running_total
from tests.kvcache.flashinfer_harness import assert_lse_close, assert_rows_close

DECODE = "BatchDecodeWithPagedKVCacheWrapper"
PREFILL = "BatchPrefillWithPagedKVCacheWrapper"
MLA = "BatchMLAPagedAttentionWrapper"


def ours(kind):
    from slotwise.kvcache import flashinfer  # only once the emulator has imported FlashInfer

    return getattr(flashinfer, kind)


def theirs(kind):
    return getattr(load_flashinfer(), kind)


def scratch(device):
    """Uninitialised, so that the operating system backs only what is used."""
    return torch.empty(1 << 30, dtype=torch.uint8, device=device)


@contextlib.contextmanager
def host_plans(kind):
    """Counts the calls of FlashInfer's own `plan`."""
    plan = theirs(kind).plan
    with mock.patch.object(theirs(kind), "plan", autospec=True, side_effect=plan) as counted:
        yield counted


class Requests:
    """Arrays, queries and a pool that stay in place. Pages are shuffled, and NaN where unused."""

    def __init__(
        self, kind, device, batch_size, tokens, heads=6, kv_heads=2, page_size=16, layout="NHD",
        most_keys=700, dtype=torch.bfloat16, kv_dtype=None, **options,
    ):  # fmt: skip
        """`options` are for `plan`."""
        torch.manual_seed(0)
        self.kind, self.device, self.page_size, self.layout = kind, device, page_size, layout
        kv_heads, head_dim = (1, 576) if kind == MLA else (kv_heads, 64)
        pages = batch_size * -(-most_keys // page_size)
        sizes = batch_size + 1, batch_size + 1, pages, batch_size
        self.all_arrays = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        self.q = torch.randn(tokens, heads, head_dim, device=device).to(dtype)
        page = (page_size, kv_heads) if layout == "NHD" else (kv_heads, page_size)
        shape = pages, 1 if kind == MLA else 2, *page, head_dim
        self.pool = torch.zeros(shape, device=device).to(kv_dtype or dtype)
        self.options = {"q_data_type": dtype, "kv_data_type": self.pool.dtype} | options
        self.shape = heads, kv_heads, head_dim, page_size
        if kind == MLA:
            sizes = {"num_heads": heads, "head_dim_ckv": 512, "head_dim_kpe": 64}
            usual = {"page_size": page_size, "causal": True, "sm_scale": 0.05, "lse_mode": "base2"}
            self.options = sizes | usual | self.options

    @property
    def arrays(self):
        return self.all_arrays[self.kind == DECODE :]

    @property
    def by_token(self):
        return self.pool if self.layout == "NHD" else self.pool.transpose(2, 3)

    def arrange(self, queries, lengths):
        self.queries, self.lengths, size = list(queries), list(lengths), self.page_size
        qo_indptr, indptr, indices, last = self.all_arrays
        qo_indptr.copy_(running_total(queries))
        indptr.copy_(running_total(-(-length // size) for length in lengths))
        indices.copy_(torch.randperm(len(indices)))
        last.copy_(torch.tensor([n if self.kind == MLA else (n - 1) % size + 1 for n in lengths]))
        values = torch.full(self.by_token.shape, torch.nan, device=self.device)
        for pages, length in zip(self.pages(), lengths, strict=True):
            own = torch.randn(len(pages) * size, *values.shape[1:2], *values.shape[3:])
            own[length:] = torch.nan
            values[pages] = own.unflatten(0, (len(pages), size)).transpose(1, 2).to(self.device)
        self.by_token.copy_(values)
        return self

    def pages(self):
        indptr, indices = self.all_arrays[1].tolist(), self.all_arrays[2].long()
        return [indices[start:end] for start, end in itertools.pairwise(indptr)]

    def wrapper(self, whose=ours, graph=True, buffers=None, **options):
        """FlashInfer's own is asked for FA2. Ours gets the constructor's defaults."""
        buffers = buffers or [torch.zeros_like(array) if graph else None for array in self.arrays]
        make = functools.partial(whose(self.kind), scratch(self.device))
        options = ({"backend": "fa2"} if whose is theirs else {}) | options
        if self.kind == MLA:
            return make(graph, *buffers, **options)
        if self.kind == PREFILL:
            return make(self.layout, graph, *buffers, **options)
        tensor_cores = whose is theirs or self.options.get("q_len_per_req", 1) > 1
        tensor_cores = options.pop("use_tensor_cores", tensor_cores)
        return make(self.layout, graph, tensor_cores, *buffers, **options)

    def plan(self, wrapper, arrays=None, **changes):
        arrays, options = arrays or self.arrays, self.options | changes
        if self.kind == MLA:
            wrapper.plan(metadata=load_flashinfer().mla.MLAPlanMetadata.csr(*arrays), **options)
        else:
            wrapper.plan(*arrays, *self.shape, **options)
        return wrapper

    def run(self, wrapper, tokens=None, **options):
        """The output and its log-sum-exp, for so many rows of Q."""
        q, options = self.q[:tokens], {"return_lse": True} | options
        if self.kind == MLA:
            return wrapper.run(query=q, kv_cache=self.pool[:, 0, :, 0], **options)
        return wrapper.run(q, self.pool, **options)

    def check(self, result, queries=None, k_scale=1, v_scale=1, **changes):
        """Tokens past these numbers of queries must have got zeros."""
        out, lse = result if isinstance(result, tuple) else (result, None)
        options, end = self.options | changes, 0
        kind = {
            "scale": options.get("sm_scale"),
            "window": options.get("window_left", -1) + 1,
            "soft_cap": options.get("logits_soft_cap"),
            "causal": options.get("causal", self.kind == DECODE),
        }
        has_keys = torch.zeros(len(out), dtype=torch.bool, device=self.device)
        for pages, count, length in zip(
            self.pages(), queries or self.queries, self.lengths, strict=True
        ):
            own = slice(end, end := end + count)
            if count and length:
                stored = self.by_token.float()[pages].transpose(0, 1).flatten(1, 2)[:, :length]
                k, v = stored[0] * k_scale, stored[-1][..., :512] * v_scale
                expected, expected_lse = dense_attention_and_lse(self.q[own], k, v, **kind)
                assert_rows_close(out[own], expected)
                if lse is not None:
                    assert_lse_close(lse[own], expected_lse)
                has_keys[own] = True
        assert not out[~has_keys].any()
        assert lse is None or lse[~has_keys].isneginf().all()


def seeded_grid(count, **axes):
    """So many cases from the grid, among which every value of each axis comes up."""
    rng = random.Random(0)
    columns = [rng.sample((values * count)[:count], count) for values in axes.values()]
    return [dict(zip(axes, case, strict=True)) for case in zip(*columns, strict=True)]
