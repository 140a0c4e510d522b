"""What an engine keeps for itself, round a `PagedAttention`. Every output is checked in fp64."""

import dataclasses
import itertools

import numpy as np
import torch

from slotwise.kvcache import LayerSpec, PagedAttention
from slotwise.kvcache.testing import dense_attention_and_lse
from tests.kvcache.flashinfer_harness import (
    FP8,
    HEAD_DIM,
    HEADS,
    KV_HEADS,
    assert_lse_close,
    assert_rows_close,
    capture_own_graph,
)

POISON = 2**30
LATENT = {"num_kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True, "heads": 16}


class Engine:
    """Rows have shuffled pages. What lies past a row's length is NaN, or a page that is none."""

    def __init__(self, device, lengths, width=40, page_size=16, heads=HEADS, **options):
        """`options` are fields of `LayerSpec`, and arguments of `PagedAttention`."""
        torch.manual_seed(0)
        options = {"dtype": torch.bfloat16, "max_seq_len": width * page_size} | options
        fields = {
            f.name: options.pop(f.name) for f in dataclasses.fields(LayerSpec) if f.name in options
        }
        self.spec = spec = LayerSpec(**{"num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM} | fields)
        self.attention = PagedAttention(spec, heads, page_size, device=device, **options)
        self.device, self.page_size, self.dtype = device, page_size, options["dtype"]
        self.heads = heads
        # Large enough to take much of a long row's weight.
        self.sinks = torch.linspace(-2, 7, heads, device=device) if spec.sinks else None
        self.options = {"window": spec.window, "soft_cap": spec.soft_cap, "chunk": spec.chunk}
        self.options |= {"sinks": self.sinks, "causal": options.get("causal", True)}
        self.is_fp8 = options.get("kv_dtype") == FP8
        self.scales = {"k_scale": 0.5, "v_scale": 2.0} if self.is_fp8 else {}

        rows = len(lengths)
        # As vLLM has it: K and V side by side in the last axis.
        self.sizes = [spec.head_dim] if spec.latent else [spec.head_dim, spec.v_dim]
        shape = rows * width, spec.num_kv_heads, page_size, sum(self.sizes)
        joint = torch.zeros(shape, device=device).to(options.get("kv_dtype") or self.dtype)
        self.tokens = joint.transpose(1, 2).split(self.sizes, dim=3)
        is_hnd = options.get("layout") == "HND"
        self.pages = joint.split(self.sizes, dim=3) if is_hnd else self.tokens
        if spec.latent:
            self.pages = joint[:, 0]
        self.page_table = torch.zeros(rows, width + 3, dtype=torch.int32, device=device)[:, :width]
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self.arrange(lengths)

    def arrange(self, lengths):
        """Other requests, in other pages."""
        self.lengths.copy_(torch.tensor(lengths))
        self.own_pages = torch.randperm(self.page_table.numel(), device=self.device)
        self.own_pages = self.own_pages.view(self.page_table.shape)
        positions = torch.arange(self.own_pages.shape[1] * self.page_size, device=self.device)
        unused = positions >= self.lengths[:, None]
        self.page_table.copy_(self.own_pages.masked_fill(unused[:, :: self.page_size], POISON))
        for pool in self.tokens:
            values = torch.randn(*unused.shape, *pool.shape[2:], device=self.device)
            values[unused] = torch.nan
            in_pages = values.view(-1, *pool.shape[1:])
            pool.copy_(in_pages[self.own_pages.flatten().argsort()])

    def inputs(self, tokens):
        """Views of one tensor, as a fused projection gives. New values stand out."""
        spec, counts = self.spec, [self.heads, self.spec.num_kv_heads, self.spec.num_kv_heads]
        fused = torch.randn(tokens, sum(counts), max(self.sizes), device=self.device)
        fused[:, -spec.num_kv_heads :] *= 20
        q, k, v = fused.to(self.dtype).split(counts, dim=1)
        if spec.latent:  # its values are its keys, which stand out by their scores
            return q, k.add_(q[:, :1], alpha=0.25), None
        return q[..., : spec.head_dim], k[..., : spec.head_dim], v[..., : spec.v_dim]

    def layer(self, q, k, v, out=None, **options):
        self.attention.append(k, v, self.pages, **self.scales)
        options |= self.scales
        return self.attention.run(q, self.pages, out=out, sinks=self.sinks, **options)

    def check(self, out, inputs, counts, lengths=None):
        """`out` may come with its log-sum-exp."""
        out, lse = out if isinstance(out, tuple) else (out, None)
        lengths = self.lengths.tolist() if lengths is None else lengths
        counts = [counts] * len(lengths) if isinstance(counts, int) else counts
        ends = list(itertools.accumulate(counts))
        for row, (length, count, end) in enumerate(zip(lengths, counts, ends, strict=True)):
            got, q, *new = (each[end - count : end] for each in (out, *inputs) if each is not None)
            if not length or not count:
                assert not got.any()
                assert lse is None or lse[end - count : end].isneginf().all()
                continue
            scales = list(self.scales.values()) or [1, 1]
            held = [
                pool.float()[self.own_pages[row]].flatten(0, 1)[:length] * scale
                for pool, scale in zip(self.tokens, scales, strict=False)
            ]
            for stored, given in zip(held, new, strict=True):
                assert_rows_close(stored[-count:], given, 0.07 if self.is_fp8 else 0)
            k, v = held[0], held[-1][..., : self.spec.v_dim]
            expected, expected_lse = dense_attention_and_lse(q, k, v, **self.options)
            assert_rows_close(got, expected)
            if lse is not None:
                assert_lse_close(lse[end - count : end], expected_lse)
        assert not out[ends[-1] :].any()
        assert lse is None or lse[ends[-1] :].isneginf().all()


def decode_in_a_graph(engine, tokens_per_row, steps):
    rows = len(engine.lengths)
    inputs = engine.inputs(rows * tokens_per_row)

    def step():
        engine.attention.plan(engine.page_table, engine.lengths, tokens_per_row)
        return engine.layer(*inputs)

    engine.attention.reserve(rows, tokens_per_row)
    replay, out = capture_own_graph(engine.device, step)
    for lengths in steps:
        engine.arrange(lengths)
        replay()
        engine.check(out, inputs, tokens_per_row)


def run_mixed_batch(engine, counts):
    inputs = engine.inputs(sum(counts) + 2)
    starts = np.cumsum([0, *counts])
    host = {"qo_indptr_cpu": starts, "lengths_cpu": engine.lengths.cpu()}
    engine.attention.plan(engine.page_table, engine.lengths, **host)
    engine.check(engine.layer(*inputs), inputs, counts)
